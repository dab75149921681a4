"""What each line of a code object names, and how it uses each name, read off its bytecode.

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
    LENGTH = enum.auto()  # `len(name)`
    IDENTITY = enum.auto()  # `isinstance(x, name)`, which neither calls it nor looks inside it
    ANY_NAME = enum.auto()  # `getattr(name, computed)`, where that starts from a global
    PRINT = enum.auto()  # `print(x, file=name)`
    STORE = enum.auto()  # assigns or deletes it
    MEMBERS = enum.auto()  # looks through it for layers and Variables, as `parameters()` does
    COPY = enum.auto()  # carries it over to a copy of a structure


@dataclass(frozen=True)
class Dot:
    """`x.name`, and what is done with that."""

    name: str
    use: AnyUse


class Subscript(NamedTuple):
    """`x[key]`, with a constant key."""

    key: Hashable
    use: Use


AnyUse = Use | Dot | Subscript


@dataclass
class SourceLine:
    """All that one line names."""

    globals: list[tuple[str, AnyUse]] = field(default_factory=list)
    closure: list[tuple[str, AnyUse]] = field(default_factory=list)
    attributes: list[Dot] = field(default_factory=list)  # of anything else
    imports: list[str] = field(default_factory=list)  # relative ones start with dots
    texts: list[str] = field(default_factory=list)
    computes_names: bool = False  # as `getattr(x, name)` and `vars(x)` do
    compares: bool = False  # two values, of which neither need be a constant
    formats: bool = False  # it makes text of a value, and not for `print`
    handles_errors: bool = False  # the code has a `try`


class _Instruction(NamedTuple):
    name: str
    argument: Any = None
    line: int | None = None


_SPELLINGS = {
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_DEREF": "LOAD_DEREF",
    "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_GLOBAL",
    "CALL_KW": "CALL",
    "LOAD_SUPER_ATTR": "LOAD_ATTR",
    "IMPORT_FROM": "LOAD_ATTR",
}
_LOADS = "LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST"
_SCOPES = {"GLOBAL": "globals", "NAME": "globals", "DEREF": "closure"}
_SUBSCRIPTS = {"BINARY_SUBSCR": Use.WHOLE, "STORE_SUBSCR": Use.STORE}
_TAKE_A_NAME = "getattr", "hasattr", "setattr", "delattr", "__getattribute__", "__setattr__"
_TAKE_ANY_NAME = "vars", "dir", "__dict__", "__getstate__", "__reduce__", "__reduce_ex__"
# What is taken for granted of these holds only where no global hides them.
KNOWN_BUILTINS = frozenset({"len", "isinstance", "print", *_TAKE_A_NAME[:4]})


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, spelt alike for every Python, without those that compute nothing."""
    for each in dis.get_instructions(code):
        name, values = _SPELLINGS.get(each.opname, each.opname), [each.argval]
        if name == "LOAD_ATTR" and "NULL|self" in each.argrepr:
            name = "LOAD_METHOD"
        elif name == "BINARY_OP" and each.argrepr == "[]":
            name = "BINARY_SUBSCR"
        elif name == "KW_NAMES":
            name, values = "LOAD_CONST", [code.co_consts[each.arg or 0]]
        elif name.startswith("LOAD_FAST"):
            name, values = "LOAD_FAST", [None] * name.count("LOAD_FAST")
        elif name in ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"):
            values = []
        # No pattern spans two branches, nor takes what these two read for the value before them.
        if each.is_jump_target or each.opname in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            yield _Instruction("LABEL")
        for value in values:
            yield _Instruction(name, value, each.positions.lineno if each.positions else None)


def _end_of_path(code: list[_Instruction], start: int) -> int:
    """Where the `.attribute.attribute` that follows the instruction at `start` ends."""
    end = start + 1
    while code[end].name == "LOAD_ATTR":
        end += 1
    return end


def _arguments(code: list[_Instruction], callee: int) -> list[int]:
    """Where each argument starts, if `callee` is called with only paths and constants."""
    starts, at = [], callee + 1
    while code[at].name in _LOADS:
        starts.append(at)
        at = _end_of_path(code, at)
    count = len(starts)
    if code[at].name == "BUILD_TUPLE" and code[at].argument == count - 1:  # `f(x, (a, b))`
        count, at = 2, at + 1
    return starts if code[at][:2] == ("CALL", count) else []


def _use_of_loaded(code: list[_Instruction], at: int, last: Use) -> tuple[AnyUse, int]:
    """What the instructions from `at` on do with the value before them, and where they end."""
    name, argument, _ = code[at]
    if name == "LOAD_ATTR":
        use, end = _use_of_loaded(code, at + 1, last)
        return Dot(argument, use), end
    if name in ("LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
        return Dot(argument, Use.CALL if name == "LOAD_METHOD" else Use.STORE), at + 1
    if (
        name == "LOAD_CONST"
        and isinstance(argument, str | int)
        and code[at + 1].name in _SUBSCRIPTS
    ):
        return Subscript(argument, _SUBSCRIPTS[code[at + 1].name]), at
    return last, at


def _is_passed_as_file(code: list[_Instruction], end: int) -> bool:
    """Whether the value that ends at `end` is a call's `file=`, with only constants after it."""
    at = end
    while code[at].name == "LOAD_CONST":
        at += 1
    keywords = code[at - 1].argument if at > end and code[at].name == "CALL" else None
    return isinstance(keywords, tuple) and keywords[::-1][at - end - 1 : at - end] == ("file",)


def inner_code(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that are defined directly in it."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _note_call(
    line: SourceLine, code: list[_Instruction], at: int, is_builtin: bool
) -> dict[int, Use]:
    """Note what a callee does with its arguments. The result has their uses, by position."""
    name, starts = code[at].argument, _arguments(code, at)
    if is_builtin and name == "len" and len(starts) == 1:
        return {starts[0]: Use.LENGTH}
    if is_builtin and name == "isinstance":
        return dict.fromkeys(starts[1:], Use.IDENTITY)
    has_owner = len(starts) > 1 + (name == "__setattr__")
    if name in _TAKE_A_NAME and has_owner and code[starts[1]].name == "LOAD_CONST":
        line.attributes.append(Dot(code[starts[1]].argument, Use.WHOLE))
    elif name in _TAKE_A_NAME and is_builtin and has_owner and code[at + 1].name == "LOAD_GLOBAL":
        return {starts[0]: Use.ANY_NAME}
    else:
        line.computes_names |= name in (*_TAKE_A_NAME, *_TAKE_ANY_NAME)
    return {}


@functools.lru_cache(maxsize=4096)
def lines_of(code: CodeType, hidden: frozenset[str]) -> dict[int | None, SourceLine]:
    """By number, with None for what belongs to no line. Globals hide the builtins in `hidden`.

    The result is shared, and must not be changed.
    """
    lines, narrowed, followed = defaultdict[int | None, SourceLine](SourceLine), dict[int, Use](), 0
    listed = [*_instructions(code), _Instruction("END"), _Instruction("END")]
    prints = "print" in code.co_names and "print" not in hidden
    printing = {each.line for each in listed if prints and each[:2] == ("LOAD_GLOBAL", "print")}
    for at, (name, argument, number) in enumerate(listed[:-2]):
        line, (verb, _, scope) = lines[number], name.partition("_")
        if verb == "LOAD" and scope not in ("FAST", "CONST"):
            narrowed |= _note_call(line, listed, at, scope == "GLOBAL" and argument not in hidden)
        if at < followed:  # it is part of a path that an earlier instruction began
            continue
        last = narrowed.get(at, Use.WHOLE)
        if prints and _is_passed_as_file(listed, _end_of_path(listed, at)):
            last = Use.PRINT
        if scope in _SCOPES and verb in ("LOAD", "STORE", "DELETE"):
            use, followed = (
                _use_of_loaded(listed, at + 1, last) if verb == "LOAD" else (Use.STORE, 0)
            )
            getattr(line, _SCOPES[scope]).append((argument, use))
        elif scope in ("ATTR", "METHOD") or name == "LOAD_FAST":
            use, followed = _use_of_loaded(listed, at + (scope == "FAST"), last)
            line.attributes += [use] if isinstance(use, Dot) else []
        elif name == "LOAD_CONST" and isinstance(argument, str):
            line.texts.append(argument)
        elif name == "IMPORT_NAME":
            level = listed[at - 2].argument
            line.imports.append("." * (level if isinstance(level, int) else 0) + argument)
        elif name == "PUSH_EXC_INFO":
            lines[None].handles_errors |= listed[at + 1].name != "WITH_EXCEPT_START"
        line.computes_names |= name == "MATCH_CLASS"
        line.compares |= (
            name in ("COMPARE_OP", "CONTAINS_OP") and listed[at - 1].name != "LOAD_CONST"
        )
        makes_text = verb == "FORMAT" or (scope == "GLOBAL" and argument in ("str", "repr"))
        line.formats |= makes_text and last is Use.WHOLE and number not in printing
    return {None: SourceLine(), **lines}
