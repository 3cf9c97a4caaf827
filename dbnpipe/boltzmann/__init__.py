"""Boltzmann machines: their units, samplers, likelihood estimators and training objective.

Start with `machine`, which defines the energy, and `objective`, which computes one training step.
"""
