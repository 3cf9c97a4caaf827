"""Segmentation networks, their training on random crops, and prediction in tiles."""
