"""Normalisation layers, variances and vector norms."""
