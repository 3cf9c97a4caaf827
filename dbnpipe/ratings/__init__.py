"""Collaborative filtering: user and item biases, and an RBM of what they leave unexplained."""
