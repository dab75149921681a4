"""Stand-ins for the driver and the GPU's threads, on Numba's simulator."""
