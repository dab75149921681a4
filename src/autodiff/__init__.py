"""Tensors, the one dispatch, and every mode of differentiation. Private: use `hotgrad`."""

from . import methods as methods
from ._context import guard_attribute
from ._placement import device
from ._tensor import Tensor, Variable
from .anomaly import detect_anomaly
from .checking import check_gradients, numerical_gradient
from .custom import NOT_DIFFERENTIABLE, custom_gradient, register_op
from .live import set_live
from .making import asarray, from_dlpack, tensor
from .ops import stop_gradient
from .recompute import checkpoint
from .tape import GradientTape
from .transforms import grad, hessian, hvp, jacobian, jvp, value_and_grad, vjp

__all__ = [
    "NOT_DIFFERENTIABLE",
    "GradientTape",
    "Tensor",
    "Variable",
    "asarray",
    "check_gradients",
    "checkpoint",
    "custom_gradient",
    "detect_anomaly",
    "device",
    "from_dlpack",
    "grad",
    "guard_attribute",
    "hessian",
    "hvp",
    "jacobian",
    "jvp",
    "numerical_gradient",
    "register_op",
    "set_live",
    "stop_gradient",
    "tensor",
    "value_and_grad",
    "vjp",
]
