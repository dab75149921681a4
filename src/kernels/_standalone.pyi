from typing import Any

from numpy.typing import ArrayLike, NDArray

def matmul(a: ArrayLike, b: ArrayLike, *, out: NDArray[Any] | None = None) -> NDArray[Any]: ...
def bias_add(
    x: ArrayLike, bias: ArrayLike, *, axis: int = -1, out: NDArray[Any] | None = None
) -> NDArray[Any]: ...
def bias_add_grad(grad: ArrayLike, *, axis: int = -1) -> NDArray[Any]: ...
def broadcast_mul(
    a: ArrayLike, b: ArrayLike, *, out: NDArray[Any] | None = None
) -> NDArray[Any]: ...
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> tuple[NDArray[Any], NDArray[Any]]: ...
