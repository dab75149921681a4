"""Elementwise functions, reductions and sorting."""
