"""The ops behind `hotgrad.linalg` that call NumPy's LAPACK: eigh, svd, qr and pinv."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.op import BY_DECOMPOSITION
from ...core.tensor import Tensor
from ...core.typing import NumpyArray, Sizes, TensorSpec
from ...kernels.arrays.array import Array, from_numpy
from ..basic import filled_like
from ..shape.manipulation import concat
from .linear_systems import SOLVE_TRIANGULAR, mirror_lower
from .matrix_products import MATMUL
from .spectral_gaps import checked, over_gaps, over_sizes, over_sums, perturb_ties

_Upstream = Sequence[Tensor | None]


def _with_nan_spread(function: Callable[..., Any], x: NumpyArray, *others: Any) -> Any:
    """LAPACK may ignore a NaN or an infinity, fail, or hang. Such a matrix gets results of NaN."""
    bad = np.asarray(~np.isfinite(x).all((-2, -1)))
    made = function(np.where(bad[..., None, None], 0, x), *others)
    for result in made if isinstance(made, tuple) else [made]:
        result[bad] = np.nan
    return made


def lapack_op(
    name: str,
    function: Callable[..., Any],
    shapes: Callable[..., list[Sizes]],
    inputs: str = "x",
    attributes: str = "",
    *,
    symmetric: bool = False,
    module: str = __name__,
    **rules: Any,
) -> Op:
    """`shapes(rows, columns, *attributes)` gives the shape of each result for one matrix.

    Of a `symmetric` matrix, only the lower triangle is read.
    """
    count = len(inputs.split())

    def cpu(*arguments: Any) -> Array | tuple[Array, ...]:
        x, *others = (each.numpy() for each in arguments[:count])
        try:
            with np.errstate(all="ignore"):
                if np.count_nonzero(np.isfinite(x)) == x.size:  # quicker than `all`
                    made = function(x, *others, *arguments[count:])
                else:
                    x = np.tril(x) if symmetric else x
                    made = _with_nan_spread(function, x, *others, *arguments[count:])
        except np.linalg.LinAlgError as error:
            raise np.linalg.LinAlgError(f"{name}: {error}") from None
        return tuple(map(from_numpy, made)) if isinstance(made, tuple) else from_numpy(made)

    def specs(*arguments: Any) -> TensorSpec | list[TensorSpec]:
        x = arguments[0]
        each = shapes(*x.shape[-2:], *arguments[count:])
        found = [TensorSpec(x.shape[:-2] + shape, x.dtype) for shape in each]
        return found if len(found) > 1 else found[0]

    return Op(
        name,
        cpu,
        inputs,
        attributes,
        batch=with_leading_axis,
        result_specs=specs,
        on_host=True,
        keeps_inputs=False,
        module=module,
        **rules,
    )


def _spin(basis: Tensor, g: Tensor) -> Tensor:
    """The gradient by the angle between each pair of a basis's columns, given that by the basis."""
    inside = MATMUL(basis.mT, g)
    return inside - inside.mT


def _eigh(x: NumpyArray, perturb: bool) -> tuple[NumpyArray, ...]:
    values, vectors = np.linalg.eigh(x)
    if perturb:
        perturb_ties(values, vectors)
    return values, vectors


def _eigh_backward(g: _Upstream, out: Sequence[Tensor]) -> list[Tensor]:
    (values, vectors), (by_values, by_vectors) = out, g
    terms = []
    if by_values is not None:
        terms.append(vectors * by_values[..., None, :])
    if by_vectors is not None:
        turns = over_gaps(_spin(vectors, by_vectors), values) / 2
        terms.append(MATMUL(vectors, checked("eigh", turns, values, by_values, [by_vectors])))
    return [MATMUL(sum(terms[1:], terms[0]), vectors.mT)]


EIGH = lapack_op(
    "eigh",
    _eigh,
    lambda n, *_: [(n,), (n, n)],
    "x",
    "perturb",
    symmetric=True,
    backward=_eigh_backward,
)
EIGVALSH = lapack_op(
    "eigvalsh",
    np.linalg.eigvalsh,
    lambda n, _: [(n,)],
    symmetric=True,
    vjp=BY_DECOMPOSITION,
    decomposition=lambda x: EIGH(x, False)[0],
)


def _leading_gradient(g: Tensor, basis: Tensor, count: int) -> Tensor:
    """The gradient of the first `count` columns of an orthonormal basis, given that of them all.

    The other columns are not unique. They count as turning only to stay at right angles to those.
    """
    if basis.shape[-1] == count:
        return g
    turn = MATMUL(g[..., count:].mT, basis[..., :count])
    return g[..., :count] - MATMUL(basis[..., count:], turn)


def _out_of_span(g: Tensor, basis: Tensor, values: Tensor) -> Tensor:
    """What the singular vectors of the longer side add, by leaving the space that they span."""
    return over_sizes(g - MATMUL(basis, MATMUL(basis.mT, g)), values[..., None, :])


def _svd_backward(g: _Upstream, out: Sequence[Tensor]) -> list[Tensor]:
    (whole_u, values, whole_vh), (by_u, by_values, by_vh) = out, g
    count = values.shape[-1]
    u, v = whole_u[..., :count], whole_vh.mT[..., :count]
    total = None if by_values is None else u * by_values[..., None, :]
    if total is not None and by_u is None and by_vh is None:
        return [MATMUL(total, v.mT)]
    by_u = filled_like(u, 0) if by_u is None else _leading_gradient(by_u, whole_u, count)
    by_v = filled_like(v, 0) if by_vh is None else _leading_gradient(by_vh.mT, whole_vh.mT, count)
    left, right = _spin(u, by_u), _spin(v, by_v)
    turns = (over_gaps(left + right, values) + over_sums(left - right, values)) / 2
    turned = MATMUL(u, checked("svd", turns, values, by_values, [by_u, by_v]))
    total = turned if total is None else total + turned
    if u.shape[-2] > count:
        total = total + _out_of_span(by_u, u, values)
    gradient = MATMUL(total, v.mT)
    if v.shape[-2] > count:
        gradient = gradient + MATMUL(u, _out_of_span(by_v, v, values).mT)
    return [gradient]


def _svd(x: NumpyArray, full: bool, perturb: bool) -> tuple[NumpyArray, ...]:
    u, values, vh = np.linalg.svd(x, full)
    if perturb:
        perturb_ties(values, u, vh.mT)
    return u, values, vh


def _svd_shapes(rows: int, columns: int, full: bool, _: bool) -> list[Sizes]:
    count = min(rows, columns)
    return [(rows, rows if full else count), (count,), (columns if full else count, columns)]


SVD = lapack_op("svd", _svd, _svd_shapes, "x", "full perturb", backward=_svd_backward)
SVDVALS = lapack_op(
    "svdvals",
    np.linalg.svdvals,
    lambda rows, columns: [(min(rows, columns),)],
    vjp=BY_DECOMPOSITION,
    decomposition=lambda x: SVD(x, False, False)[1],
)


def _tall_qr_gradient(by_q: Tensor, by_r: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """For a square `r`."""
    middle = mirror_lower(MATMUL(r, by_r.mT) - MATMUL(by_q.mT, q))
    return SOLVE_TRIANGULAR(r, (by_q + MATMUL(q, middle)).mT, False).mT


def _qr_backward(g: _Upstream, out: Sequence[Tensor]) -> list[Tensor]:
    q, r = out
    by_q, by_r = (filled_like(y, 0) if x is None else x for x, y in zip(g, out, strict=True))
    rows, columns = q.shape[-2], r.shape[-1]
    if rows >= columns:
        by_q, by_r = _leading_gradient(by_q, q, columns), by_r[..., :columns, :]
        return [_tall_qr_gradient(by_q, by_r, q[..., :columns], r[..., :columns, :])]
    # The first columns of a wide matrix decide q, and the rest are q times their part of r.
    by_rest = by_r[..., rows:]
    by_q = by_q + MATMUL(MATMUL(q, r[..., rows:]), by_rest.mT)
    first = _tall_qr_gradient(by_q, by_r[..., :rows], q, r[..., :rows])
    return [concat([first, MATMUL(q, by_rest)], -1)]


def _qr_shapes(rows: int, columns: int, mode: str) -> list[Sizes]:
    count = rows if mode == "complete" else min(rows, columns)
    return [(rows, count), (count, columns)]


QR = lapack_op("qr", np.linalg.qr, _qr_shapes, "x", "mode", backward=_qr_backward)


def _pinv_gradient(g: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """At a constant rank. Unlike the gradient of svd, it holds where singular values repeat."""
    if x.shape[-2] < x.shape[-1]:  # so that each square product has the shorter side
        return _pinv_gradient(g.mT, x.mT, out.mT).mT
    left, right = MATMUL(g.mT, MATMUL(out, out.mT)), MATMUL(out.mT, MATMUL(out, g.mT))
    left, right = left - MATMUL(x, MATMUL(out, left)), right - MATMUL(right, MATMUL(out, x))
    return left + right - MATMUL(out.mT, MATMUL(g, out.mT))


# `rtol` has the shape of the batch.
PINV = lapack_op(
    "pinv",
    lambda x, rtol: np.linalg.pinv(x, rtol=rtol),
    lambda rows, columns: [(columns, rows)],
    "x rtol",
    vjp=[_pinv_gradient, None],
)
