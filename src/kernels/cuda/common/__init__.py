"""What the kernels share: ways to walk arrays, and to work as a team of threads."""
