"""Plots of fitted models, and the HTML page that gathers them."""
