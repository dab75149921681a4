"""The CPU kernels: one extension for each family, instruction set and float type."""
