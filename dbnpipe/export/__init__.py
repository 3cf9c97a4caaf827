"""Exporting fitted estimators to ONNX, with their preprocessing inside the graph."""
