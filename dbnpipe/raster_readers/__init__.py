"""Readers of images and signals with their masks, for segmentation."""
