"""Metrics of trained models, and comparisons between them."""
