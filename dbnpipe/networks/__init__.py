"""Losses, data augmentation and training objectives for feed-forward networks."""
