"""What the kernels need from the operating system: threads, atomics and cache sizes."""
