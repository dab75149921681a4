"""The CPU's stream of random numbers, which `cpu/random/random_words.pxi` defines."""

from __future__ import annotations

import math

import numpy as np

from ...arrays.launch import Launch
from ..common.aliases import Pointer, Real
from ..common.lanes import lanes, width_for
from ..language import (
    Program,
    device_function,
    grid_thread,
    grid_threads,
    low_word,
    maths,
    registers,
    rotate_word,
    rounded,
    scale_bits,
    specialised,
    stored,
)
from ..runtime.costs import Work, bytes_of
from ..runtime.gpu import Gpu, variant

_WORD = 0xFFFFFFFF
_PER_WORD = 50  # instructions, to make one and use it


@device_function
def _mix(x: int, y: int, rotation: int) -> tuple[int, int]:
    x = low_word(x + y)
    return x, low_word(rotate_word(y, rotation) ^ x)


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
    return (number & -bit) << 1 | number & (bit - 1)


@device_function
def _wide_circle(turns: Real) -> tuple[Real, Real]:
    return maths.cos(turns * (2 * math.pi)), maths.sin(turns * (2 * math.pi))


@device_function
def _narrow_circle(turns: Real) -> tuple[Real, Real]:
    """The cosine and sine of less than a turn, by Taylor's series around the nearest quarter.

    NVIDIA's functions would each reduce the angle, and be ready for a huge one.
    """
    real = np.float32
    quarters = real(maths.floor(turns * real(4) + real(0.5)))
    angle = rounded(turns * real(2 * math.pi))  # as on the CPU
    r = angle - quarters * real(1.5703125) - quarters * real(math.pi / 2 - 1.5703125)
    s = r * r
    odd = real(-1 / 6) + s * (real(1 / 120) + s * (real(-1 / 5040) + s * real(1 / 362880)))
    even = real(1 / 24) + s * (real(-1 / 720) + s * real(1 / 40320))
    cosine, sine = real(1) + s * (real(-0.5) + s * even), r + r * s * odd
    if abs(quarters - real(2)) == real(1):
        cosine, sine = -sine, cosine
    return (-cosine, -sine) if abs(quarters - real(2.5)) < real(1) else (cosine, sine)


@specialised
def random_reals(kind: str, dtype: str, width: int) -> Program:
    """A thread makes `width` neighbours, and all the elements that share their words."""
    real, normal, dropout = np.dtype(dtype).type, kind == "normal", kind == "dropout"
    zero, one, parts = real(0), real(1), 4 if normal else 2
    unit = real(1 if dropout else 2.0 ** -(np.finfo(real).nmant + 1))
    apart = 16 if dropout or dtype == "float32" else 8

    def narrow(key: tuple[int, int], index: int) -> tuple[Real, Real]:
        x, y = _words_at(key, index)
        return real(low_word(x >> 8)) * unit, real(low_word(y >> 8)) * unit

    def wide(key: tuple[int, int], index: int) -> tuple[Real, Real]:
        high, low = _words_at(key, 2 * index), _words_at(key, 2 * index + 1)
        return real(high[0] << 21 | low[0] >> 11) * unit, real(high[1] << 21 | low[1] >> 11) * unit

    fractions = device_function(narrow if apart == 16 else wide)
    circle = _narrow_circle if dtype == "float32" else _wide_circle
    (read, write, _), room = lanes(width), 4 * width

    def kernel(
        out: Pointer, draw: Pointer, x: Pointer, count: int, groups: int, a: Real, b: Real, c: Real
    ) -> None:
        key, made = key_of(draw), registers(real, room)
        for group in range(grid_thread(), groups, grid_threads()):
            index = _with_gap(group * width, apart)
            index = _with_gap(index, 128) if normal else index
            if dropout:  # the loads are under way while the words are made
                for half in range(2):
                    given = read(x, min(index + half * apart, count - width))
                    for lane in range(width):
                        made[half * width + lane] = given[lane]
            for lane in range(width):
                drawn = fractions(key, index | lane)
                angles = fractions(key, index | lane | 128) if normal else drawn
                for half in range(2):
                    at = half * width + lane
                    if dropout:
                        made[at] = made[at] * b if drawn[half] >= a else zero
                    elif normal:  # Box and Muller's method, on the two halves of each 256 elements
                        radius = maths.sqrt(real(-2) * maths.log(one - drawn[half]))
                        cosine, sine = circle(angles[half])
                        made[at] = a + b * (radius * cosine)
                        made[2 * width + at] = a + b * (radius * sine)
                    else:
                        made[at] = min(a + b * drawn[half], c)
            for part in range(parts):
                at = index + (part & 1) * apart + (part >> 1) * 128
                if at < count:
                    write(out, at, made, part * width)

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
    if not (count := out.size):
        return
    x, kind = gpu.resident(x), launch.kernel.name
    width = width_for(gpu, *(y.view((count,), (1,)) for y in (out, x) if y is not None))
    program = random_reals(kind, stored(out.dtype), width)
    groups = (-(-count // 256) * 64 if kind == "normal" else -(-count // 32) * 16) // width
    words = count * (2 if out.dtype == np.float64 and kind != "dropout" else 1)
    work = Work(program.name, bytes_of(out, x), words * _PER_WORD * (2 if kind == "normal" else 1))
    gpu.launch_over(program, groups, out, draw, x, count, groups, a, b, c, work=work)


@variant("random", "integers")
def _integers(gpu: Gpu, launch: Launch) -> None:
    (out, draw), lowest, highest = launch.operands, launch.settings.lowest, launch.settings.highest
    span = (highest - lowest + 1 + 2**63) % 2**64 - 2**63
    work = Work(random_integers().name, bytes_of(out), 8 * _PER_WORD * out.size)
    gpu.launch_over(random_integers(), out.size, out, draw, out.size, lowest, span, work=work)
