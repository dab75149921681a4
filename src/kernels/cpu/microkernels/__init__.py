"""The microkernels of matrix products. Each .pyx here fills in one descriptor."""
