"""Inference in a stack of trained machines: features, samples, imputation and likelihoods."""
