"""Other frameworks: running the graphs of PyTorch's compiler."""
