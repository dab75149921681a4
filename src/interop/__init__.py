"""Other frameworks: running the graphs of PyTorch's compiler, and export to ONNX."""
