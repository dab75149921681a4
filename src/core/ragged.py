"""Sizes that differ among the components of a parallel tensor.

Ops work out their attributes from shapes, so a ragged size goes through arithmetic as a number
does, and each component is given its own in the end. In an array's layout it is a negative code.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class SymbolicSize:
    """A symbolic size, such as an export's dynamic axis. Ops pass it on unchanged."""

    __array_ufunc__ = None

    def identity(self) -> Hashable:
        """A key that is equal only for sizes that are certainly equal."""
        raise NotImplementedError


_codes: dict[Hashable, int] = {}
_coded: list[SymbolicSize] = []
_lock = threading.Lock()


def _arithmetic(combine: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Ragged, other: Any) -> Any:
        if hasattr(other, "device"):
            own = self.device._pack_numbers(self.values, other.dtype)
            return combine(other, own) if reflected else combine(own, other)
        pairs = self._beside(other)
        return joined(
            self.device, [combine(b, a) if reflected else combine(a, b) for a, b in pairs]
        )

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., bool]:
    def method(self: Ragged, other: Any) -> bool:
        answers = {bool(compare(a, b)) for a, b in self._beside(other)}
        if len(answers) > 1:
            raise self._refusal()
        return answers.pop()

    return method


class Ragged(SymbolicSize):
    """A size for each component of a device. It is a whole shape for each if their ranks differ."""

    def __init__(self, device: Any, values: Sequence[Any]) -> None:
        self.device, self.values = device, tuple(values)

    def identity(self) -> Hashable:
        return id(self.device), identity_of(self.values)

    def _beside(self, other: Any) -> list[tuple[Any, Any]]:
        return [(own, resolved(other, self.device, at)) for at, own in enumerate(self.values)]

    def _refusal(self) -> TypeError:
        return TypeError(
            f"this needs one size, and the components on {self.device} have {self}. "
            "Use unpack() and treat each on its own"
        )

    def __index__(self) -> int:
        raise self._refusal()

    def __bool__(self) -> bool:
        return bool(self > 0)

    def __eq__(self, other: object) -> bool:
        return all(a == b for a, b in self._beside(other))

    def __hash__(self) -> int:
        return hash(self.values)

    def __neg__(self) -> Any:
        return self * -1

    def __repr__(self) -> str:
        return f"<{'|'.join(map(str, self.values))}>"

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


def joined(device: Any, values: Sequence[Any]) -> Any:
    """The one value that all the components have, or else a Ragged."""
    same = all(type(value) is not Ragged and value == values[0] for value in values)
    return values[0] if same else Ragged(device, values)


def resolved(value: Any, device: Any, component: int) -> Any:
    """An op's attribute, as one component of a device sees it."""
    if type(value) is Ragged and value.device is device:
        return value.values[component]
    if type(value) is slice:
        return slice(*resolved((value.start, value.stop, value.step), device, component))
    if type(value) is tuple:
        return tuple([resolved(each, device, component) for each in value])
    return value


def identity_of(size: Any) -> Hashable:
    """Of a size of any kind, or of a tuple of them."""
    if isinstance(size, SymbolicSize):
        return size.identity()
    return tuple(map(identity_of, size)) if type(size) is tuple else size


def code_of(size: Any) -> int:
    """The integer that encodes a size in an array's layout."""
    if not isinstance(size, SymbolicSize):
        return int(size)
    with _lock:
        code = _codes.setdefault(size.identity(), ~len(_coded))
        if ~code == len(_coded):
            _coded.append(size)
    return code


def encoded(device: Any, layouts: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """The layout's shape for components whose layouts have these shapes."""
    shapes = [decoded(shape) for shape in layouts]
    if any(type(shape) is Ragged for shape in shapes) or len(set(map(len, shapes))) > 1:
        return (code_of(Ragged(device, shapes)),)
    return tuple([code_of(joined(device, sizes)) for sizes in zip(*shapes, strict=True)])


def decoded(shape: tuple[int, ...]) -> Any:
    sizes = tuple([_coded[~size] if size < 0 else size for size in shape])
    return sizes[0] if len(sizes) == 1 and _is_whole_shape(sizes[0]) else sizes


def _is_whole_shape(size: Any) -> bool:
    return type(size) is tuple or (type(size) is Ragged and _is_whole_shape(size.values[0]))


def rank_of(shape: Any) -> Any:
    if type(shape) is Ragged:
        return joined(shape.device, [rank_of(each) for each in shape.values])
    return len(shape)


def size_of(shape: Any) -> Any:
    if type(shape) is Ragged:
        return joined(shape.device, [size_of(each) for each in shape.values])
    return math.prod(shape)
