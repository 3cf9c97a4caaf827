"""The initial parameters of networks and energies: random, from PCA, or from a fitted model."""
