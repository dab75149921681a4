"""Gathers, scatters and sorting."""
