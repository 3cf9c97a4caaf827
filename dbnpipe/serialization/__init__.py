"""The saved-model format: its schema, its reader and writer, and migrations of older formats."""
