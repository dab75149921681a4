"""Sums, extremes, products and running sums."""
