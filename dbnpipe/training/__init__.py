"""The training loop that all models share. Start reading at `loop.fit`."""
