"""Convolution on arrays."""

from .depthwise import convolve, convolve_input_grad, convolve_weight_grad

__all__ = ["convolve", "convolve_input_grad", "convolve_weight_grad"]
