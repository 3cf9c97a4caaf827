"""Recurrent networks over sequences: tagging, classification and the RNN-RBM."""
