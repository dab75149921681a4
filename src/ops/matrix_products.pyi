from typing import Any

from ..core.dispatch import Op
from ..core.tensor import Tensor

__all__ = ["bias_add", "broadcast_mul", "linear", "matmul"]

BIAS_ADD: Op
BROADCAST_MUL: Op
INTEGER_MATMUL: Op
LINEAR: Op
MATMUL: Op
PRODUCT: Op

def matmul(a: Any, b: Any) -> Tensor: ...
def linear(x: Any, weight: Any, bias: Any = None) -> Tensor: ...
def bias_add(x: Any, bias: Any, axis: int = -1) -> Tensor: ...
def broadcast_mul(a: Any, b: Any) -> Tensor: ...
