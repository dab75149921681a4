"""Spectrograms, by NumPy's FFT. A spectrum is two tensors: its real and imaginary parts."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.batching import with_leading_axis
from ...core.dispatch import Op
from ...core.promotion import promote_optional
from ...core.tensor import Tensor, wrap
from ...core.typing import DType, NumpyArray, TensorLike, TensorSpec
from ...kernels.arrays.array import Array, empty, from_numpy
from ...kernels.arrays.planning import alias
from ..arguments import flag, integer, named, real
from ..basic import filled_like
from ..linalg.matrix_products import MATMUL
from ..math.arithmetic import hypot, square
from ..math.logic import where
from ..math.transcendental import cos, sin
from ..precision import rounded_once
from ..shape.creation import arange, full
from ..shape.indexing import take
from ..shape.manipulation import concat

__all__ = ["spectrogram"]

_BLOCK = 2**15  # elements to transform at once, so that the complex ones stay in the cache
_MOST_SLICES = 16  # that a frame is joined from. With more, gathering it is faster


def _blocks(size: int, *arrays: NumpyArray) -> Iterator[list[NumpyArray]]:
    """The same few rows of each array, for transforms of `size` points."""
    matrices, rows = [x.reshape(-1, x.shape[-1]) for x in arrays], max(_BLOCK // size, 16)
    for start in range(0, len(matrices[0]), rows):
        yield [x[start : start + rows] for x in matrices]


def _spectrum_specs(x: Array) -> list[TensorSpec]:
    return [TensorSpec((*x.shape[:-1], x.shape[-1] // 2 + 1), x.dtype)] * 2


def _rfft(x: Array) -> tuple[Array, ...]:
    size, parts = x.shape[-1], tuple(empty(*spec) for spec in _spectrum_specs(x))
    with np.errstate(all="ignore"):
        for rows, re, im in _blocks(size, x.numpy(), *(y.numpy(writable=True) for y in parts)):
            # Unless it is asked to scale, NumPy converts float32 to float64, and is far slower.
            spectrum = np.fft.rfft(rows, norm="forward")
            np.multiply(spectrum.real, size, out=re)
            np.multiply(spectrum.imag, size, out=im)
    return parts


def _rfft_grad(by_re: Array, by_im: Array, size: int) -> Array:
    """The inverse transform, less its scaling, and its doubling of the mirrored frequencies."""
    out = empty((*by_re.shape[:-1], size), by_re.dtype)
    weights = np.full(by_re.shape[-1], size, by_re.dtype)
    weights[1 : (size + 1) // 2] /= 2
    with np.errstate(all="ignore"):
        for rows, re, im in _blocks(size, out.numpy(writable=True), by_re.numpy(), by_im.numpy()):
            spectrum = np.empty(re.shape, np.result_type(re, 1j))
            np.multiply(re, weights, out=spectrum.real)
            np.multiply(im, weights, out=spectrum.imag)
            np.fft.irfft(spectrum, size, out=rows)
    return out


def _waves(size: int, dtype: DType) -> tuple[Tensor, Tensor]:
    """The transform as two matrices. The angles are reduced as integers, which is exact."""
    steps = (arange(size)[:, None] * arange(size // 2 + 1) + size // 2) % size - size // 2
    angles = steps.astype(dtype) * (-2 * math.pi / size)
    return cos(angles), sin(angles)


def _rfft_grad_in_ops(by_re: Tensor, by_im: Tensor, size: int) -> Tensor:
    cosines, sines = _waves(size, by_re.dtype)
    return MATMUL(by_re, cosines.mT) + MATMUL(by_im, sines.mT)


def _rfft_rule(g: Sequence[Tensor | None], abstract_x: Tensor) -> list[Tensor]:
    given = next(each for each in g if each is not None)
    parts = [filled_like(given, 0) if each is None else each for each in g]
    return [_RFFT_GRAD(*parts, abstract_x.shape[-1])]


_RFFT: Op = Op(
    "rfft",
    _rfft,
    backward=_rfft_rule,
    jvp="linear",
    batch=with_leading_axis,
    decomposition=lambda x: [MATMUL(x, wave) for wave in _waves(x.shape[-1], x.dtype)],
    result_specs=_spectrum_specs,
    on_host=True,
    keeps_inputs=False,
)
_RFFT_GRAD: Op = Op(
    "rfft_grad",
    _rfft_grad,
    "by_re by_im",
    "size",
    backward=lambda g: list(_RFFT(g)),
    jvp="linear",
    batch=with_leading_axis,
    decomposition=_rfft_grad_in_ops,
    result_specs=lambda by_re, _, size: TensorSpec((*by_re.shape[:-1], size), by_re.dtype),
    on_host=True,
    keeps_inputs=False,
)


def _frames(x: Tensor, size: int, hop: int, margin: int) -> Tensor:
    """(..., frames, size), after reflecting `margin` samples at each end.

    No choice of ops depends on the length, so that an export can leave it free.
    """
    *leading, length = x.shape
    count, slices = (length + 2 * margin - size) // hop + 1, -(-size // hop)
    is_gathered = slices > _MOST_SLICES or hop > size
    pieces = [x[..., margin:0:-1], x, x[..., -2 : -2 - margin : -1]] if margin else [x]
    if not is_gathered and size % hop:  # to complete the last frame's last row
        pieces.append(full((*leading, -size % hop), 0, x.dtype))
    x = concat(pieces, -1) if len(pieces) > 1 else x
    if is_gathered:
        return take(x, arange(count)[:, None] * min(hop, sys.maxsize) + arange(size), -1)
    # Cut into rows of one hop each, a frame is a few rows that follow each other.
    rows = x[..., : (count - 1 + slices) * hop].reshape((*leading, count - 1 + slices, hop))
    return concat([rows[..., at : at + count, : size - at * hop] for at in range(slices)], -1)


@functools.lru_cache(8)
def _hann(size: int, dtype: DType) -> Array:
    window = np.sin(np.arange(size) * (math.pi / size)) ** 2 if size > 1 else np.ones(1)
    return from_numpy(window.astype(dtype))


def _raised(re: Tensor, im: Tensor, power: float) -> Tensor:
    """The magnitude to a power. Where it is zero, so is its gradient."""
    if power == 2:
        return square(re) + square(im)
    magnitude = hypot(re, im)
    if power == 1:
        return magnitude
    is_silent = magnitude == 0
    return where(is_silent, 0, where(is_silent, 1, magnitude) ** power)


@named
@rounded_once
def spectrogram(
    x: TensorLike,
    n_fft: int,
    hop_length: int | None = None,
    *,
    window: TensorLike | None = None,
    center: bool = True,
    power: float = 2.0,
) -> Tensor:
    """The magnitude of the short-time Fourier transform along the last axis, raised to `power`.

    The result is (..., n_fft // 2 + 1, frames). Frames are `hop_length` apart, which by default is
    `n_fft // 4`. `window` has `n_fft` elements, and by default is a periodic Hann window. With
    `center`, the signal is first extended by reflecting `n_fft // 2` samples at each end.
    """
    x, window = promote_optional("spectrogram", x, window)
    size, power = integer("n_fft", n_fft, 1), real("power", power)
    hop = max(size // 4, 1) if hop_length is None else integer("hop_length", hop_length, 1)
    margin = size // 2 if flag("center", center) else 0
    if not 0 < power < math.inf:
        raise ValueError(f"power must be positive and finite, not {power}")
    if not x.ndim or x.shape[-1] < (least := margin + 1 if margin else size):
        needs = f", which needs {least} samples" if x.ndim else ""
        raise ValueError(f"a signal of shape {x.shape} is too short for n_fft={size}{needs}")
    if window is None:
        window = wrap(alias(_hann(size, x.dtype)))
    elif window.shape != (size,):
        raise ValueError(f"a window of shape {window.shape} does not fit n_fft={size}")
    re, im = _RFFT(_frames(x, size, hop, margin) * window)
    return _raised(re, im, power).mT
