"""Activation functions as modules."""

from __future__ import annotations

from .. import ops
from ..core.promotion import default_dtype, promote_floats
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..ops.nn.activations import PRELU, glu
from ._common import check_sizes, like_weights
from ._module import Module


class ReLU(Module):
    """`max(x, 0)`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `relu`."""
        return ops.relu(x)


class LeakyReLU(Module):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `leaky_relu`."""
        return ops.leaky_relu(x, self.negative_slope)


class ReLU6(Module):
    """`min(max(x, 0), 6)`, with a gradient of zero at both corners."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `relu6`."""
        return ops.relu6(x)


class PReLU(Module):
    """A leaky relu whose slope is learned: one for all, or one for each channel (axis 1)."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        check_sizes(self, num_parameters=num_parameters)
        self.num_parameters = num_parameters
        self.weight = Variable(ops.full(num_parameters, init, default_dtype()))

    def forward(self, x: TensorLike) -> Tensor:
        """`x` where it is positive, and `weight * x` elsewhere."""
        x, count = like_weights(x, self.weight), self.num_parameters
        if count > 1 and x.shape[1:2] != (count,):
            raise ValueError(f"PReLU: expected {count} channels on axis 1, got shape {x.shape}")
        slopes = ops.reshape(self.weight, (count, *[1] * (x.ndim - 2)) if count > 1 else ())
        return PRELU(*promote_floats("PReLU", x, slopes))


class ELU(Module):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `elu`."""
        return ops.elu(x, self.alpha)


class Hardswish(Module):
    """`x * clip(x + 3, 0, 6) / 6`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `hardswish`."""
        return ops.hardswish(x)


class Mish(Module):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `mish`."""
        return ops.mish(x)


class GELU(Module):
    """`x` times the normal distribution function of `x`; `approximate="tanh"` is GPT-2's form."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"GELU: approximate must be 'none' or 'tanh', got {approximate!r}")
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `gelu`."""
        return ops.gelu(x, approximate=self.approximate)


class GLU(Module):
    """The first half of axis `dim`, times the sigmoid of its second half."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        """Halve that axis, whose size must be even."""
        return glu("GLU", x, self.dim)


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `sigmoid`."""
        return ops.sigmoid(x)


class SiLU(Module):
    """`x * sigmoid(x)`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `silu`."""
        return ops.silu(x)


class Softplus(Module):
    """`log(1 + exp(x))`."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `softplus`."""
        return ops.softplus(x)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `tanh`."""
        return ops.tanh(x)


class Softmax(Module):
    """Turns scores along axis `dim` into probabilities."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `softmax`."""
        return ops.softmax(x, axis=self.dim)


class LogSoftmax(Module):
    """Turns scores along axis `dim` into the logarithms of probabilities."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `log_softmax`."""
        return ops.log_softmax(x, axis=self.dim)
