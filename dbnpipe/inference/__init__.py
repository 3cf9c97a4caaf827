"""Applying a saved model to a file, block by block: the back end of the inference commands."""
