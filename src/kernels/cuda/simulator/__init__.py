"""Stand-ins for the driver and the GPU's threads, used if NUMBA_ENABLE_CUDASIM is 1."""
