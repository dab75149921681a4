"""Numba variants of the CPU's kernels, and what runs them. Imported when a GPU is first used."""
