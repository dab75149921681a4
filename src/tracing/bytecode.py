"""What a code object names, and how it uses each name, read off its bytecode.

An instruction that is not understood here makes a use count as WHOLE, which only adds guards.
"""

from __future__ import annotations

import dis
import enum
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


class Use(enum.Enum):
    """What code does with a variable or an attribute."""

    WHOLE = enum.auto()  # anything at all
    CALL = enum.auto()  # `x.name(...)`, so a value that cannot be called was not the one used
    SIZE = enum.auto()  # `len(name)` or `name.shape`
    APPEND = enum.auto()  # `name.append(...)`
    STORE = enum.auto()  # assigns or deletes it
    MEMBERS = enum.auto()  # looks through it for layers and Variables, as `parameters()` does


class ItemUse(NamedTuple):
    """`name[key]`, with a constant key."""

    key: Hashable
    use: Use


Uses = frozenset[Use | ItemUse]
WHOLE: Uses = frozenset({Use.WHOLE})
_Table = defaultdict[str, set[Use | ItemUse]]


@dataclass
class Names:
    """All that one code object names."""

    attributes: _Table = field(default_factory=lambda: defaultdict(set))
    globals: _Table = field(default_factory=lambda: defaultdict(set))
    closure: _Table = field(default_factory=lambda: defaultdict(set))  # its inner functions' too
    imports: list[str] = field(default_factory=list)  # relative ones start with dots
    computes_names: bool = False  # as `getattr(x, name)` and `vars(x)` do
    handles_errors: bool = False  # it has a `try`


class _Instruction(NamedTuple):
    name: str
    argument: Any


_LOAD_CONSTANT = "LOAD_CONST", "LOAD_SMALL_INT"
_LOAD_VARIABLE = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"
_TABLES = {"ATTR": "attributes", "GLOBAL": "globals", "NAME": "globals", "DEREF": "closure"}
_SIZE_ATTRIBUTES = "shape", "ndim", "size", "dtype"
_TAKE_A_NAME = "getattr", "hasattr", "setattr", "delattr"
_TAKE_ANY_NAME = "vars", "dir", "__dict__", "attrgetter", "methodcaller", "__getstate__"
_END = _Instruction("END", None)


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, spelt as in Python 3.11, without those that compute nothing."""
    for each in dis.get_instructions(code):
        name = each.opname
        if name == "LOAD_ATTR" and "NULL|self" in each.argrepr:
            name = "LOAD_METHOD"
        elif name == "BINARY_OP" and each.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            name = "LOAD_ATTR"
        elif name in ("LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            name = "LOAD_DEREF"
        elif name.startswith("LOAD_FAST") and isinstance(each.argval, str):
            name = "LOAD_FAST"
        elif name in _LOAD_CONSTANT:
            name = "LOAD_CONST"
        if name not in ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"):
            yield _Instruction(name, each.argval)


def _end_of_path(code: list[_Instruction], start: int) -> int:
    """Where `variable.attribute.attribute` ends, if one begins at `start`, or else `start`."""
    end = start + (code[start].name in _LOAD_VARIABLE)
    while end > start and code[end].name == "LOAD_ATTR":
        end += 1
    return end


def _names_a_constant(code: list[_Instruction], at: int) -> bool:
    """Whether the `getattr` that is loaded at `at` is called as `getattr(x.y, "z", None)`."""
    end = _end_of_path(code, at + 1)
    names = [each.name for each in code[end : end + 3]]
    return end > at + 1 and (
        names[:2] == ["LOAD_CONST", "CALL"] or names == ["LOAD_CONST", "LOAD_CONST", "CALL"]
    )


def _use_of_loaded(following: _Instruction, after: _Instruction) -> Use | ItemUse:
    if following == ("LOAD_METHOD", "append"):
        return Use.APPEND
    if following.name == "LOAD_ATTR" and following.argument in _SIZE_ATTRIBUTES:
        return Use.SIZE
    if following.name == "LOAD_CONST" and isinstance(following.argument, str | int):
        if after.name == "BINARY_SUBSCR":
            return ItemUse(following.argument, Use.WHOLE)
        if after.name == "STORE_SUBSCR":
            return ItemUse(following.argument, Use.STORE)
    return Use.WHOLE


def inner_code(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that are defined directly in it."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """The names that `code` uses. The result is shared, and must not be changed."""
    names, measured = Names(), -1
    listed = [*_instructions(code), _END, _END]
    for at, (name, argument) in enumerate(listed[:-2]):
        verb, _, kind = name.partition("_")
        if name == "LOAD_METHOD":
            names.attributes[argument].add(Use.CALL)
        elif kind in _TABLES and verb in ("LOAD", "STORE", "DELETE"):
            use = Use.SIZE if at == measured else _use_of_loaded(*listed[at + 1 : at + 3])
            getattr(names, _TABLES[kind])[argument].add(use if verb == "LOAD" else Use.STORE)
        elif name == "IMPORT_NAME":
            level = listed[at - 2].argument
            names.imports.append("." * (level if isinstance(level, int) else 0) + argument)
        elif name == "PUSH_EXC_INFO":
            names.handles_errors |= listed[at + 1].name != "WITH_EXCEPT_START"
        names.computes_names |= name == "MATCH_CLASS"
        if verb != "LOAD" or kind in ("CONST", "FAST"):
            continue
        if argument == "len" and listed[end := _end_of_path(listed, at + 1)].name == "CALL":
            measured = end - 1
        elif argument in _TAKE_A_NAME and _names_a_constant(listed, at):
            names.attributes[listed[_end_of_path(listed, at + 1)].argument].add(Use.WHOLE)
        elif argument in (*_TAKE_A_NAME, *_TAKE_ANY_NAME):
            names.computes_names = True
    for inner in inner_code(code):
        for variable, uses in names_in(inner).closure.items():
            names.closure[variable] |= uses
    for variable in names.closure.keys() - code.co_freevars:
        del names.closure[variable]
    return names
