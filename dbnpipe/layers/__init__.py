"""Couplings (dense, tiled and convolutional weights), and feed-forward networks built from them."""
