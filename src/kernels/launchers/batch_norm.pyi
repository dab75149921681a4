from typing import overload

from numpy.typing import DTypeLike

from ..arrays.array import Array

ACTIVATIONS: tuple[str | None, ...]

@overload
def as_planes(x: Array, array: Array) -> Array: ...
@overload
def as_planes(x: Array, array: Array | None) -> Array | None: ...
def channel_moments(x: Array, eps: float) -> tuple[Array, Array, Array]: ...
def batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    dtype: DTypeLike | None = None,
) -> Array: ...
def activated_batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    addend: Array | None,
    eps: float,
    activation: str | None,
    dtype: DTypeLike | None = None,
) -> Array: ...
def batch_norm_sums(
    g: Array,
    gate: Array | None,
    offset: Array | None,
    rectified: Array | None,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    activation: str | None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]: ...
def batch_norm_input_grad(
    g: Array,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    by_weight: Array,
    by_bias: Array,
    eps: float,
    dtype: DTypeLike | None = None,
) -> Array: ...
def batch_norm_grad(
    g: Array,
    x: Array,
    mean: Array,
    variance: Array,
    own: Array | None,
    weight: Array | None,
    eps: float,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array, Array]: ...
