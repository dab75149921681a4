"""The GPU's Numba kernels, each with the variants or the launchers that use it."""
