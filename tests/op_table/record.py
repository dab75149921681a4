"""What a row of the op table is made of."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import hotgrad as hg

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64", "uint8")
DISCRETE = (*INTEGERS, "bool")


@dataclass(frozen=True)
class Operand:
    """An array argument, drawn when a check runs. Without `dtype` it takes the one under test."""

    shape: tuple[int, ...]
    draw: Callable
    dtype: str | None = None
    differentiable: bool = True

    def make(self, rng, dtype):
        values = np.asarray(self.draw(rng, self.shape))
        if self.dtype is not None or dtype in FLOATS:
            return values.astype(self.dtype or dtype)
        if dtype == "bfloat16":
            return values.astype(hg.bfloat16)
        if dtype == "bool":
            return np.asarray(values > 0)
        whole = np.asarray(np.ceil(2 * np.nan_to_num(values, posinf=9, neginf=-9)))
        return np.asarray(np.abs(whole) if dtype == "uint8" else whole).astype(dtype)

    def __repr__(self):
        return f"{self.dtype or 'array'}{list(self.shape)}"


def real(*shape):
    """Standard normal values."""
    return Operand(shape, lambda rng, shape: rng.standard_normal(shape))


def between(low, high):
    """Return a maker of operands that are uniform on an interval."""
    return lambda *shape: Operand(shape, lambda rng, shape: rng.uniform(low, high, shape))


positive = between(0.3, 2.5)


def index(bound, *shape, low=0, dtype="int64"):
    """Integers in ``[low, bound)``, with repeats."""
    return Operand(shape, lambda rng, shape: rng.integers(low, bound, shape), dtype, False)


def mask(*shape):
    """Random booleans."""
    return Operand(shape, lambda rng, shape: rng.random(shape) < 0.5, "bool", False)


def fixed(values, dtype=None):
    """These very values, which no derivative is taken by."""
    values = np.asarray(values)
    return Operand(values.shape, lambda rng, shape: values, dtype, False)


def _substitute(value, replace):
    if isinstance(value, Operand):
        return replace(value)
    if isinstance(value, list | tuple):
        return type(value)(_substitute(item, replace) for item in value)
    if isinstance(value, dict):
        return {key: _substitute(item, replace) for key, item in value.items()}
    return value


class Call:
    """The arguments of one call. Operands may sit inside lists, tuples and keywords."""

    def __init__(self, *args, **kwargs):
        self.arguments = (args, kwargs)
        self.operands = []
        _substitute(self.arguments, self.operands.append)

    def rng(self):
        """A generator whose seed depends on this call alone."""
        return np.random.default_rng(zlib.crc32(repr(self).encode()))

    def draw(self, dtype):
        rng = self.rng()
        return [operand.make(rng, dtype) for operand in self.operands]

    def bind(self, function):
        """Return `function` as a function of the operands alone, giving a list of outputs."""

        def bound(*operands):
            remaining = iter(operands)
            args, kwargs = _substitute(self.arguments, lambda _: next(remaining))
            result = function(*args, **kwargs)
            return list(result) if isinstance(result, list | tuple) else [result]

        return bound

    def __repr__(self):
        args, kwargs = self.arguments
        words = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
        return f"({', '.join(words)})"


@dataclass(frozen=True)
class Bad:
    """A call that must raise `error`, with a message that names the op and matches `says`."""

    call: Call
    error: type[Exception] | tuple[type[Exception], ...] = ValueError
    says: str = ""


@dataclass(frozen=True)
class Row:
    """An op, a NumPy or SciPy `reference` with the same arguments, and calls to try.

    `large` calls reach the vectorised and threaded paths; only their values are checked.
    `keeps` lists the discrete dtypes that the op computes in, as its reference does, and
    `promotes` those that give float32. `op` defaults to the exported function called `name`.
    """

    name: str
    reference: Callable
    samples: Sequence[Call]
    bad: Sequence[Bad]
    large: Sequence[Call] = ()
    keeps: Sequence[str] = ()
    promotes: Sequence[str] = ()
    differentiable: bool = True
    op: Callable | None = None

    @property
    def function(self):
        return self.op or getattr(hg, self.name)

    def __str__(self):
        return self.name


BAD_AXIS = (ValueError, IndexError)
