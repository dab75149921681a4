"""Unit vectors, and the cosine between two."""

from __future__ import annotations

from ..core.promotion import as_float, promote_floats
from ..core.tensor import Tensor
from ..core.typing import TensorLike
from .arguments import integer, named, real
from .basic import BROADCAST
from .elementwise import maximum
from .precision import rounded_once
from .reductions import sum
from .spreads import norm

__all__ = ["cosine_similarity", "normalize"]


@named
@rounded_once
def normalize(x: TensorLike, axis: int = -1, *, ord: float = 2, eps: float = 1e-12) -> Tensor:
    """Divide each vector along an axis by its norm, or by `eps` if that is more."""
    x = as_float("normalize", x)
    return x / maximum(norm(x, integer("axis", axis), True, ord=ord), real("eps", eps))


@named
@rounded_once
def cosine_similarity(a: TensorLike, b: TensorLike, axis: int = -1, *, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along an axis. A norm counts as at least `eps`."""
    a, b = promote_floats("cosine_similarity", a, b)
    products = a * b
    # Dividing by one norm at a time keeps their product from overflowing.
    cosines = sum(products, integer("axis", axis))
    for each in a, b:
        whole = each if each.shape == products.shape else BROADCAST(each, products.shape)
        cosines = cosines / maximum(norm(whole, axis), real("eps", eps))
    return cosines
