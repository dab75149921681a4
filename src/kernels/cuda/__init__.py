"""The GPU's Numba kernels, launchers and runtime. Imported when a GPU is first used."""
