"""The NumPy functions that run our ops only on tensors that are differentiated or traced.

On any other tensor NumPy runs them, and gives an array. `protocols.py` has the NumPy functions that
always run our ops.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import ops
from ..core.tensor import Tensor
from .math import arithmetic
from .shape.manipulation import moveaxis

# Each has NumPy's name, and takes its arguments in its order, or those of them that we have.
EQUIVALENTS: dict[Any, Callable[..., Any]] = {
    getattr(np, op.__name__): op
    for op in (
        *(ops.acos, ops.acosh, ops.asin, ops.asinh, ops.atan, ops.atan2, ops.atanh),
        *(ops.log2, ops.log10, arithmetic.copysign, arithmetic.hypot),
        *(ops.cumprod, ops.diff, ops.diag, ops.trace, ops.median, ops.nan_to_num),
        *(ops.array_split, ops.atleast_2d, ops.hstack, ops.vstack),
    )
}


@functools.cache
def _linalg_ops(linalg: Any) -> dict[Any, Callable[..., Any]]:
    """Those of `numpy.linalg`. One that gives NotImplemented leaves the call to NumPy."""

    def of_triangle(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(a: Any, UPLO: str = "L") -> Any:
            if UPLO.upper() not in ("L", "U"):
                return NotImplemented
            return function(a if UPLO.upper() == "L" else a.mT)

        return call

    def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
        return linalg.svd(a, full_matrices=bool(full_matrices)) if compute_uv else linalg.svdvals(a)

    def qr(a: Any, mode: str = "reduced") -> Any:
        if mode == "raw":
            return NotImplemented
        return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)

    def pinv(a: Any, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
        return linalg.pinv(a, rtol=rtol if rcond is None else rcond)

    def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
        """Matrix norms only, since `protocols.py` handles those of vectors."""
        if (x.ndim if axis is None else np.size(axis)) != 2:
            return NotImplemented
        axes = (0, 1) if axis is None else tuple(axis)
        norms = linalg.matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=bool(keepdims), ord=ord)
        return moveaxis(norms, (-2, -1), axes) if keepdims else norms

    alike = """
        cholesky cross diagonal matmul matrix_norm matrix_transpose svdvals tensordot trace vecdot
        vector_norm
    """
    ours: dict[str, Any] = {name: getattr(linalg, name) for name in alike.split()}
    ours |= {
        "det": lambda a: linalg.det(a),
        "eigh": of_triangle(linalg.eigh),
        "eigvalsh": of_triangle(linalg.eigvalsh),
        "inv": lambda a: linalg.inv(a),
        "matrix_power": lambda a, n: linalg.matrix_power(a, n),
        "matrix_rank": lambda A, *, rtol=None: (
            linalg.matrix_rank(A, rtol=rtol) if np.ndim(A) > 1 else NotImplemented
        ),
        "norm": norm,
        "pinv": pinv,
        "qr": qr,
        "slogdet": lambda a: linalg.slogdet(a),
        "solve": lambda a, b: linalg.solve(a, b),
        "svd": svd,
    }
    return {getattr(np.linalg, name): op for name, op in ours.items()}


def op_for(function: Callable[..., Any], operand: Tensor) -> Callable[..., Any] | None:
    """What takes the place of a function that was called on this tensor, if anything does."""
    if getattr(function, "__module__", None) == "numpy.linalg":
        # `hotgrad.linalg` lies in a layer above this one.
        return _linalg_ops(operand.__array_namespace__().linalg).get(function)
    return EQUIVALENTS.get(function)
