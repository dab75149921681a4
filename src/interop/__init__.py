"""Other frameworks: running the graphs of PyTorch's compiler, export to ONNX, and Numba."""
