"""Convolution, pooling and resizing of channels-last images."""
