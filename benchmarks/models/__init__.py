"""The speed of models other than the plain RBM and MLP, against JAX, PyTorch or NumPy."""
