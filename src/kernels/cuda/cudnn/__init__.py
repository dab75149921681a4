"""Convolution and attention through cuDNN, whose plans are checked against our own kernels."""
