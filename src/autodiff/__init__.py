"""Tensors, the one dispatch, and every mode of differentiation. Private: use `hotgrad`."""

from . import methods as methods
from ._context import guard_attribute
from ._placement import device
from ._tensor import Tensor, Variable
from .live import set_live
from .making import asarray, from_dlpack, tensor
from .ops import stop_gradient
from .tape import GradientTape

__all__ = [
    "GradientTape",
    "Tensor",
    "Variable",
    "asarray",
    "device",
    "from_dlpack",
    "guard_attribute",
    "set_live",
    "stop_gradient",
    "tensor",
]
