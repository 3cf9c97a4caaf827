"""The recurrent models: their speed against JAX and PyTorch, and their recipes' results."""
