"""Activation functions as modules."""

from __future__ import annotations

from .. import ops
from ..core.tensor import Tensor
from ..core.typing import TensorLike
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


class GELU(Module):
    """`x` times the normal distribution function of `x`; `approximate="tanh"` is GPT-2's form."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"GELU: approximate must be 'none' or 'tanh', got {approximate!r}")
        self.approximate = approximate

    def forward(self, x: TensorLike) -> Tensor:
        """Apply `gelu`."""
        return ops.gelu(x, approximate=self.approximate)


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
