from ..arrays.array import Array

def matmul(a: Array, b: Array, autocast: bool = False) -> Array: ...
def integer_matmul(a: Array, b: Array) -> Array: ...
def fused_product(
    addend: Array | None,
    a: Array,
    b: Array,
    mask: Array | None,
    flip_a: bool,
    flip_b: bool,
    flip_out: bool,
    relu: bool,
    autocast: bool = False,
    dtype: object = None,
    packed: Array | None = None,
) -> Array: ...
def pack(b: Array, rows: int, autocast: bool) -> Array: ...
def linear(x: Array, weight: Array, bias: Array | None, autocast: bool = False) -> Array: ...
