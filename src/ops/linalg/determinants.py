"""Determinants, whose first two derivatives hold at singular matrices too."""

from collections.abc import Sequence

import numpy as np

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.tensor import Tensor
from ...core.typing import NumpyArray
from ...kernels.launchers import linalg as _linalg
from ..basic import RESHAPE
from .factorizations import lapack_op
from .linear_systems import INVERSE
from .matrix_products import MATMUL


def _as_matrices(numbers: Tensor) -> Tensor:
    return RESHAPE(numbers, (*numbers.shape, 1, 1))


def _slogdet_backward(g: Sequence[Tensor | None], x: Tensor) -> list[Tensor | None]:
    _, by_logarithm = g
    if by_logarithm is None:
        return [None]
    return [_as_matrices(by_logarithm) * INVERSE(x.mT, "the gradient of slogdet")]


def _change_of_cofactors(x: NumpyArray, direction: NumpyArray) -> NumpyArray:
    """Seen from the singular vectors, each term is a product of all but two singular values."""
    u, values, vh = np.linalg.svd(x.astype(np.float64))
    diagonal = np.eye(x.shape[-1], dtype=bool)
    terms = np.where(diagonal, 0, np.log(values)[..., None, :])
    sums = np.zeros_like(terms)
    sums[..., 1:] += terms[..., :-1].cumsum(-1)
    sums[..., :-1] += terms[..., :0:-1].cumsum(-1)[..., ::-1]
    others, turned = np.where(diagonal, 0, np.exp(sums)), u.mT @ direction @ vh.mT
    change = np.where(diagonal, others @ np.linalg.diagonal(turned)[..., None], -others * turned.mT)
    sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
    result: NumpyArray = (sign * u @ change @ vh).astype(x.dtype)
    return result


def _third_derivative(g: Tensor, x: Tensor, direction: Tensor) -> Tensor:
    inverse = INVERSE(x, "the third derivative of det")
    a, b = MATMUL(inverse, direction), MATMUL(inverse, g)
    of_a, of_b, of_both = (
        (y * z.mT).sum((-2, -1), True) for y, z in ((inverse, direction), (inverse, g), (a, b))
    )
    middle = MATMUL(a, b) + MATMUL(b, a) - of_b * a - of_a * b
    return _as_matrices(DET(x)) * ((of_a * of_b - of_both) * inverse + MATMUL(middle, inverse)).mT


_SECOND_DERIVATIVE: Op = lapack_op(
    "det_second_derivative",
    _change_of_cofactors,
    lambda n, _: [(n, n)],
    "x direction",
    vjp=[_third_derivative, lambda g, x: _SECOND_DERIVATIVE(x, g)],
    module=__name__,
)
_COFACTORS = Op(
    "cofactors",
    _linalg.cofactors,
    vjp=[lambda g, x: _SECOND_DERIVATIVE(x, g)],
    batch=with_leading_axis,
    module=__name__,
)
DET: Op = Op(
    "det",
    _linalg.determinant,
    vjp=[lambda g, x: _as_matrices(g) * _COFACTORS(x)],
    module=__name__,
    batch=with_leading_axis,
)
SLOGDET = Op(
    "slogdet",
    _linalg.sign_and_log_determinant,
    backward=_slogdet_backward,
    module=__name__,
    batch=with_leading_axis,
)
