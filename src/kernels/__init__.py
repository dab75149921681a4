"""The hot kernels, usable alone: NumPy arrays or any other buffer in, NumPy arrays out."""

from .._public import publish
from ._standalone import bias_add, bias_add_grad, broadcast_mul, matmul, softmax_cross_entropy

__all__ = ["bias_add", "bias_add_grad", "broadcast_mul", "matmul", "softmax_cross_entropy"]
publish(globals())
