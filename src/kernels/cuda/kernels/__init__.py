"""The Numba variants of the CPU's kernels."""
