"""The CPU's stream of random numbers, which `cpu/random/random_words.pxi` defines."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...arrays.launch import Launch
from ..common.aliases import Pointer, Real
from ..language import (
    Program,
    device_function,
    grid_thread,
    grid_threads,
    low_word,
    maths,
    scale_bits,
    specialised,
    stored,
)
from ..runtime.gpu import Gpu, variant

_WORD = 0xFFFFFFFF


@device_function
def _mix(x: int, y: int, rotation: int) -> tuple[int, int]:
    x = low_word(x + y)
    return x, low_word(low_word(y << rotation | y >> (32 - rotation)) ^ x)


@device_function
def _threefry(low: int, high: int, counter: int) -> tuple[int, int]:
    a, b, c = low_word(low), low_word(high), low_word(low ^ high ^ 0x1BD11BDA)
    x, y = low_word(counter + a), low_word((counter >> 32) + b)
    for number in range(1, 6):
        odd = number & 1
        x, y = _mix(x, y, 13 if odd else 17)
        x, y = _mix(x, y, 15 if odd else 29)
        x, y = _mix(x, y, 26 if odd else 16)
        x, y = _mix(x, y, 6 if odd else 24)
        a, b, c = b, c, a
        x, y = low_word(x + a), low_word(y + low_word(b + number))
    return x & _WORD, y & _WORD


@device_function
def key_of(draw: Pointer) -> tuple[int, int]:
    return _threefry(draw[0] & _WORD, draw[0] >> 32 & _WORD, 16 * draw[1])


@device_function
def _words_at(key: tuple[int, int], number: int) -> tuple[int, int]:
    """A word of the first half of some 32, and the one that comes 16 later."""
    return _threefry(key[0], key[1], (number >> 5 << 4) + (number & 15))


@device_function
def word_at(key: tuple[int, int], number: int) -> int:
    x, y = _words_at(key, number)
    return y if number & 16 else x


@device_function
def _with_gap(number: int, bit: int) -> int:
    """Count upwards, skipping the numbers that have a given bit set."""
    return 2 * number - (number & (bit - 1))


@specialised
def random_reals(kind: str, dtype: str) -> Program:
    """A thread makes all the elements that share its words."""
    real, normal, dropout = np.dtype(dtype).type, kind == "normal", kind == "dropout"
    zero, one, turn = real(0), real(1), real(2 * math.pi)
    unit = real(1 if dropout else 2.0 ** -(np.finfo(real).nmant + 1))
    apart = 16 if dropout or dtype == "float32" else 8

    def narrow(key: tuple[int, int], index: int) -> tuple[Real, Real]:
        x, y = _words_at(key, index)
        return real(low_word(x >> 8)) * unit, real(low_word(y >> 8)) * unit

    def wide(key: tuple[int, int], index: int) -> tuple[Real, Real]:
        high, low = _words_at(key, 2 * index), _words_at(key, 2 * index + 1)
        return real(high[0] << 21 | low[0] >> 11) * unit, real(high[1] << 21 | low[1] >> 11) * unit

    fractions = device_function(narrow if apart == 16 else wide)

    @device_function
    def put(
        out: Pointer, x: Pointer, count: int, at: int, drawn: Real, angle: Real, p: Any
    ) -> None:
        if at >= count:
            return
        if dropout:
            out[at] = x[at] * p[1] if drawn >= p[0] else zero
        elif normal:  # Box and Muller's method, on the two halves of each 256 elements
            radius = maths.sqrt(real(-2) * maths.log(one - drawn))
            out[at] = p[0] + p[1] * (radius * maths.cos(angle * turn))
            if at + 128 < count:
                out[at + 128] = p[0] + p[1] * (radius * maths.sin(angle * turn))
        else:
            out[at] = min(p[0] + p[1] * drawn, p[2])

    def kernel(
        out: Pointer, draw: Pointer, x: Pointer, count: int, groups: int, a: Real, b: Real, c: Real
    ) -> None:
        key = key_of(draw)
        for group in range(grid_thread(), groups, grid_threads()):
            index = _with_gap(_with_gap(group, apart), 128) if normal else _with_gap(group, apart)
            drawn = fractions(key, index)
            angles = fractions(key, index + 128) if normal else drawn
            put(out, x, count, index, drawn[0], angles[0], (a, b, c))
            put(out, x, count, index + apart, drawn[1], angles[1], (a, b, c))

    return Program(kernel, f"*{dtype} *int64 *{dtype} int64 int64", f"{dtype} " * 3)


@specialised
def random_integers() -> Program:
    def kernel(out: Pointer, draw: Pointer, count: int, lowest: int, span: int) -> None:
        key = key_of(draw)
        for index in range(grid_thread(), count, grid_threads()):
            high = word_at(key, 4 * index) << 32 | word_at(key, 4 * index + 1)
            low = word_at(key, 4 * index + 2) << 32 | word_at(key, 4 * index + 3)
            out[index] = lowest + (scale_bits(high, low, span) if span else high)

    return Program(kernel, "*int64 *int64 int64 int64 int64")


def dropout_rates(p: float) -> tuple[float, float]:
    """The least 24 bits that keep an element, and the factor of those that are kept."""
    return math.ceil(p * 2**24), 1 / (1 - p) if p < 1 else 0


@variant("random", "uniform", "normal", "dropout")
def _reals(gpu: Gpu, launch: Launch) -> None:
    (out, draw, x, *_), settings = (*launch.operands, None), launch.settings
    if launch.kernel.name == "dropout":
        a, b, c = *dropout_rates(settings.p), 0
    elif launch.kernel.name == "normal":
        a, b, c = settings.mean, settings.std, 0
    else:
        a, b, c = settings.low, settings.width, settings.largest
    program = random_reals(launch.kernel.name, stored(out.dtype))
    groups = -(-out.size // 256) * 64 if launch.kernel.name == "normal" else -(-out.size // 32) * 16
    gpu.launch_over(program, groups, out, draw, x, out.size, groups, a, b, c)


@variant("random", "integers")
def _integers(gpu: Gpu, launch: Launch) -> None:
    (out, draw), lowest, highest = launch.operands, launch.settings.lowest, launch.settings.highest
    span = (highest - lowest + 1 + 2**63) % 2**64 - 2**63
    gpu.launch_over(random_integers(), out.size, out, draw, out.size, lowest, span)
