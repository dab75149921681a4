"""Noticing when a closure or global variable that a function names is rebound."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any

_UNBOUND = object()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _functions(fn: Any) -> Iterator[Any]:
    """The Python functions behind a callable: through partials, methods and decorators."""
    for _ in range(100):
        if hasattr(fn, "__code__"):
            yield fn
        if isinstance(fn, functools.partial):
            fn = fn.func
        elif (fn := getattr(fn, "__wrapped__", None)) is None:
            return


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


class Bindings:
    """`version` goes up whenever one of the variables is found to have a new value."""

    def __init__(self, fn: Any) -> None:
        self._cells: list[tuple[str, Any]] = []
        self._globals: list[tuple[str, dict[str, Any]]] = []
        for each in _functions(fn):
            self._cells += zip(each.__code__.co_freevars, each.__closure__ or (), strict=False)
            self._globals += [(name, each.__globals__) for name in dict.fromkeys(_names(each.__code__))]
        self._version, self.changed = 0, ""
        self.settle()

    def _present(self) -> list[Any]:
        values = [_content(cell) for _, cell in self._cells]
        return values + [scope.get(name, _UNBOUND) for name, scope in self._globals]

    def settle(self) -> None:
        """Accept what the function itself has rebound."""
        self._values = self._present()

    @property
    def version(self) -> int:
        present = self._present()
        if [*map(id, present)] != [*map(id, self._values)]:
            names = [name for name, _ in self._cells + self._globals]
            for name, old, new in zip(names, self._values, present, strict=True):
                plain = type(old) is type(new) and type(new) in (int, float, str)
                if old is not new and not (plain and repr(old) == repr(new)):
                    self._version, self.changed = self._version + 1, name
            self._values = present
        return self._version
