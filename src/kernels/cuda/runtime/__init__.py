"""The driver, the compiler, GPU memory, cuBLAS, and launching kernels."""
