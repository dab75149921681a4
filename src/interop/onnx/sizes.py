"""Sizes that an export leaves free, and the questions that a function asks about them.

A free size is a formula in the names of the free axes. It goes through arithmetic as a number does.
A comparison gives the answer for the sizes of one `SizeTrial`, which notes the `Condition` under
which that holds. So nothing that the function does can depend on a size unseen.
"""

from __future__ import annotations

import linecache
import math
import operator
import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ...core.promotion import promote
from ...core.ragged import SymbolicSize, identity_of
from ...core.tensor import Tensor
from ...kernels.arrays.array import is_bfloat16
from ...ops.basic import FULL

Size = Any  # an int or a FreeSize, which stands in for one
Point = Mapping[str, Any]  # a number for each name, or an array of them

_LONGEST_FORMULA = 1000  # in characters, since a loop over sizes can double one at each step


@dataclass(frozen=True, order=True)
class Atom:
    """The name of a free axis, or else "//", "%" or "min" of two sizes."""

    text: str
    kind: str = "name"
    operands: tuple[Size, ...] = field(default=(), compare=False)
    low: float = field(default=1, compare=False)  # sizes of zero are tried apart, as numbers
    high: float = field(default=math.inf, compare=False)


Terms = dict[tuple[Atom, ...], int]  # a polynomial: each product of atoms, and its coefficient


class Condition(NamedTuple):
    """That `size == 0` or `size >= 0`, as `relation` says, has this `answer`."""

    size: Size
    relation: str
    answer: bool
    place: str = ""  # where the function asked

    @property
    def question(self) -> Hashable:
        return identity_of(self.size), self.relation

    def holds(self, point: Point) -> Any:
        value = evaluated(self.size, point)
        return (value == 0 if self.relation == "==" else value >= 0) == self.answer

    def opposite(self) -> Condition:
        return self._replace(answer=not self.answer)

    def __str__(self) -> str:
        left = _from_terms({atoms: n for atoms, n in terms_of(self.size).items() if n > 0})
        relation = self.relation if self.answer else {"==": "!=", ">=": "<"}[self.relation]
        return f"{left} {relation} {left - self.size}"


class SizeTrial:
    """One run of a function, with the free axes at the sizes of `point`."""

    def __init__(self, point: Point) -> None:
        self.point = point
        self.conditions: dict[Hashable, Condition] = {}
        self.needed_number: tuple[FreeSize, str] | None = None  # the first such size, and where

    def ask(self, size: FreeSize, relation: str) -> bool:
        question = Condition(size, relation, True)
        if question.question not in self.conditions:
            answer = bool(question.holds(self.point))
            self.conditions[question.question] = Condition(size, relation, answer, _caller())
        return self.conditions[question.question].answer


TRIAL = ContextVar[SizeTrial | None]("trial", default=None)


def _trial() -> SizeTrial:
    if (trial := TRIAL.get()) is None:
        raise ValueError("export_onnx: a free size was kept, or given to another thread")
    return trial


def _caller() -> str:
    """The innermost line that is not hotgrad's, and the function of ours that it called."""
    frame: FrameType | None = sys._getframe()
    called = ""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("hotgrad."):
        if not frame.f_globals["__name__"].startswith("hotgrad.interop."):
            name = frame.f_code.co_qualname.partition(".<locals>")[0]
            is_wrapper = name.startswith("_") or frame.f_code.co_name == "call"
            called = called if is_wrapper else f", in {name}"
        frame = frame.f_back
    return (
        "" if frame is None else f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}{called}"
    )


def _only_shows_text(frame: FrameType) -> bool:
    """Whether the code is hotgrad's own, or a statement that prints or logs."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    is_trusted = frame.f_globals.get("__name__", "").partition(".")[0] in ("hotgrad", "logging")
    return is_trusted or bool(re.match(r"\s*(print|[\w.]+\.(debug|info|warning))\(", line))


# Formulas.


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, FreeSize) else {(): size}


def _from_terms(terms: Terms) -> Size:
    kept = {atoms: n for atoms, n in sorted(terms.items(), reverse=True) if n}
    return FreeSize(kept) if any(kept) else kept.get((), 0)


def free_size(name: str) -> FreeSize:
    return FreeSize({(Atom(name),): 1})


def _atom(kind: str, a: Size, b: Size, low: float, high: float) -> Size:
    left, right = (f"({x})" if " " in str(x) else x for x in (a, b))
    text = f"min({a}, {b})" if kind == "min" else f"({left} {kind} {right})"
    size = FreeSize({(Atom(text, kind, (a, b), low, high),): 1})
    return size if len(text) <= _LONGEST_FORMULA else int(size)


def _bounds(size: Size) -> tuple[float, float]:
    """The least and the most that it can be, or limits beyond those."""
    low = high = 0.0
    for atoms, coefficient in terms_of(size).items():
        ends: list[float] = [coefficient]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(ends), max(ends)]
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _add(a: Size, b: Size) -> Size:
    total = Counter(terms_of(a))
    total.update(terms_of(b))
    return _from_terms(total)


def _multiply(a: Size, b: Size) -> Size:
    product = Counter[tuple[Atom, ...]]()
    for left, m in terms_of(a).items():
        for right, n in terms_of(b).items():
            product[tuple(sorted(left + right))] += m * n
    return _from_terms(product)


def _long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomials `whole` and `rest`, with `a == whole * b + rest`."""

    def leading(size: Size) -> tuple[tuple[Atom, ...], int]:
        return max(terms_of(size).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    if b == 0:
        raise ZeroDivisionError("division of a size by zero")
    if not isinstance(b, FreeSize):
        whole = _from_terms({atoms: n // b for atoms, n in terms_of(a).items() if not n % b})
        return whole, a - whole * b
    whole, rest, (divisor, n) = 0, a, leading(b)
    while isinstance(rest, FreeSize):
        atoms, m = leading(rest)
        if m % n or Counter(divisor) - Counter(atoms):
            break
        term = _from_terms({tuple((Counter(atoms) - Counter(divisor)).elements()): m // n})
        whole, rest = whole + term, rest - term * b
    return (whole, 0) if identity_of(rest) == 0 else (0, a)


def _floor_divide(a: Size, b: Size) -> Size:
    whole, rest = _long_division(a, b)
    if identity_of(rest) == 0 or not (isinstance(rest, FreeSize) or isinstance(b, FreeSize)):
        return whole + (rest and rest // b)
    low, high = _bounds(rest)
    if isinstance(b, FreeSize) or b < 0:
        low, high = 0 if min(low, _bounds(b)[0]) >= 0 else -math.inf, math.inf
    else:
        low, high = (end if math.isinf(end) else end // b for end in (low, high))
    return whole + _atom("//", rest, b, low, high)


def _remainder(a: Size, b: Size) -> Size:
    _, rest = _long_division(a, b)
    if identity_of(rest) == 0 or not (isinstance(rest, FreeSize) or isinstance(b, FreeSize)):
        return rest and rest % b
    low, high = _bounds(b)
    return _atom("%", rest, b, min(low + 1, 0), max(high - 1, 0))


def smaller(a: Size, b: Size) -> Size:
    """`min`, which asks no question."""
    low, high = _bounds(a - b)
    if high <= 0 or low >= 0:
        return a if high <= 0 else b
    a, b = sorted((a, b), key=str)
    return _atom("min", a, b, *map(min, _bounds(a), _bounds(b)))


def larger(a: Size, b: Size) -> Size:
    return -smaller(-a, -b)


def evaluated(size: Size, point: Point) -> Any:
    """A size at a point, whose values may also be other sizes."""
    known: dict[Atom, Any] = {}

    def of_atom(atom: Atom) -> Any:
        if atom.kind == "name":
            return point[atom.text]
        a, b = map(of_size, atom.operands)
        is_free = isinstance(a, FreeSize) or isinstance(b, FreeSize)
        if atom.kind == "min":
            return smaller(a, b) if is_free else a - (a - b) * (a > b)
        b = b if isinstance(b, FreeSize) else b + (b == 0)  # some condition rules zero out
        return a // b if atom.kind == "//" else a % b

    def of_size(part: Size) -> Any:
        for atom in (atom for atoms in terms_of(part) for atom in atoms if atom not in known):
            known[atom] = of_atom(atom)
        return sum(n * math.prod(map(known.__getitem__, x)) for x, n in terms_of(part).items())

    return of_size(size)


def parts_of(size: Size) -> Iterator[str | int]:
    """The names and the numbers in a formula."""
    for atoms, coefficient in terms_of(size).items():
        yield coefficient
        for atom in atoms:
            if atom.kind == "name":
                yield atom.text
            for operand in atom.operands:
                yield from parts_of(operand)


def with_sizes(value: Any, change: Callable[[FreeSize], Size]) -> Any:
    """An op's attributes, or a shape, with each free size changed."""
    if isinstance(value, FreeSize):
        return change(value)
    if isinstance(value, slice):
        return slice(*with_sizes((value.start, value.stop, value.step), change))
    if not isinstance(value, tuple | list):
        return value
    parts = [with_sizes(each, change) for each in value]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


# What Python code can do with one.


def _is_zero(size: Size) -> bool:
    low, high = _bounds(size)
    if low == high or low > 0 or high < 0:
        return low == 0
    return _trial().ask(size if next(iter(size.terms.values())) > 0 else -size, "==")


def _is_at_least_zero(size: Size) -> bool:
    low, high = _bounds(size)
    return low >= 0 if low >= 0 or high < 0 else _trial().ask(size, ">=")


def _beside(size: FreeSize, tensor: Tensor, is_divided: bool) -> Tensor | int:
    """The size as a tensor, of the dtype that a Python int would get there."""
    dtype = promote("export_onnx", tensor, 1.0 if is_divided else 1)[0].dtype
    if dtype.kind in "iu" and dtype.itemsize < 8:
        if not np.iinfo(dtype).min <= size <= np.iinfo(dtype).max:
            raise ValueError(f"{size} does not fit in {dtype}")
    elif is_bfloat16(dtype):  # the op depends on whether bfloat16 can hold the number
        return int(size)
    return FULL((), size, dtype)


def _method(
    usual: Callable[[Any, Any], Any], on_sizes: Callable[[Size, Size], Any] | None, swap: bool
) -> Callable[[FreeSize, Any], Any]:
    def method(self: FreeSize, other: Any) -> Any:
        own: Any = self
        combine = usual
        if isinstance(other, Tensor):
            own = _beside(self, other, usual is operator.truediv)
        elif not isinstance(other, int | float | np.number | np.ndarray):
            return NotImplemented
        elif on_sizes is not None and isinstance(other, FreeSize):
            combine = on_sizes
        elif on_sizes is not None and not np.ndim(other) and float(other).is_integer():
            combine, other = on_sizes, int(other)
        else:
            own = int(self)
        return combine(other, own) if swap else combine(own, other)

    return method


def _both_ways(
    usual: Callable[[Any, Any], Any], on_sizes: Callable[[Size, Size], Any] | None = None
) -> tuple[Callable[[FreeSize, Any], Any], Callable[[FreeSize, Any], Any]]:
    return _method(usual, on_sizes, swap=False), _method(usual, on_sizes, swap=True)


def _power(base: Size, exponent: Size) -> Any:
    if isinstance(exponent, FreeSize) or not 0 <= exponent <= 8:
        return int(base) ** int(exponent)
    return math.prod([base] * exponent)


class FreeSize(SymbolicSize):
    """A polynomial in atoms that is not a constant."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code that checks `isinstance(size, int)` takes its usual branch."""
        return int

    def identity(self) -> Hashable:
        return tuple(self.terms.items())

    def __index__(self) -> int:
        """The number goes where it cannot be followed, so the trial ends in a refusal."""
        trial = _trial()
        trial.needed_number = trial.needed_number or (self, _caller())
        return int(evaluated(self, trial.point))

    def __hash__(self) -> int:
        return hash(self.__index__())

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __abs__(self) -> Size:
        return larger(self, -self)

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __deepcopy__(self, _: object = None) -> FreeSize:
        return self

    def __repr__(self) -> str:
        """Text could decide a branch too, so it counts as needing the number."""
        if TRIAL.get() is not None and not _only_shows_text(sys._getframe(1)):
            return str(int(self))
        products = (
            " * ".join([str(n)] * (n != 1 or not atoms) + [atom.text for atom in atoms])
            for atoms, n in self.terms.items()
        )
        return " + ".join(products).replace("+ -", "- ")

    __pos__ = __copy__ = __ceil__ = __floor__ = __deepcopy__
    __add__, __radd__ = _both_ways(operator.add, _add)
    __sub__, __rsub__ = _both_ways(operator.sub, lambda a, b: _add(a, -b))
    __mul__, __rmul__ = _both_ways(operator.mul, _multiply)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, _floor_divide)
    __mod__, __rmod__ = _both_ways(operator.mod, _remainder)
    __pow__, __rpow__ = _both_ways(operator.pow, _power)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __ge__, __le__ = _both_ways(operator.ge, lambda a, b: _is_at_least_zero(a - b))
    __lt__, __gt__ = _both_ways(operator.lt, lambda a, b: not _is_at_least_zero(a - b))
    __eq__ = _method(operator.eq, lambda a, b: _is_zero(a - b), swap=False)
    __ne__ = _method(operator.ne, lambda a, b: not _is_zero(a - b), swap=False)
