from ...core.dispatch import Op
from ...core.tensor import Tensor
from ...core.typing import TensorLike

__all__ = ["bias_add", "broadcast_mul", "linear", "matmul"]

BIAS_ADD: Op
BROADCAST_MUL: Op
LINEAR: Op
MATMUL: Op
PRODUCT: Op

def matmul(a: TensorLike, b: TensorLike) -> Tensor: ...
def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor: ...
def bias_add(x: TensorLike, bias: TensorLike, axis: int = -1) -> Tensor: ...
def broadcast_mul(a: TensorLike, b: TensorLike) -> Tensor: ...
