"""One or more elementwise formulas as a kernel, whose source is written from the formula table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .. import language
from ..common.divisors import divide_by
from ..common.formulas import formulas_for
from ..common.tables import HEADER, own_row
from ..language import Program, device_function, specialised

_WORDS = "bfloat16_at divide grid_thread grid_threads load4 load8 pointer_at rounded store_vector"
_NAMES: dict[str, Any] = {
    **{name: getattr(language, name) for name in _WORDS.split()},
    **{name: getattr(np, name) for name in "float32 float64 int32 int64 uint8".split()},
    "bfloat16": language.to_bfloat16,
    "divide_by": divide_by,
    "own_row": own_row,
}


class Operand(NamedTuple):
    """`walk` says where the neighbouring elements that one thread takes lie.

    They are a vector if it is "dense", which is in the order of the threads, or "rows". They are
    one value if it is "single", which all threads share, or "column". Otherwise it is "strided".
    """

    dtype: str
    walk: str

    @property
    def has_steps(self) -> bool:
        return self.walk not in ("dense", "single")


class Statement(NamedTuple):
    """`formula` in `dtype`, of some values, which gives one of `result`.

    A value is named "x3" if it is read from that operand, and "v3" if that line makes it.
    """

    formula: str
    dtype: str
    values: tuple[str, ...]
    result: str


class Chain(NamedTuple):
    """`stores` pairs operands with values. A thread takes `width` elements of the last axis.

    With more than one axis that must divide its size, and with one the rest is taken singly.
    It `is_huge` if it has too many elements for `divide_by`.
    """

    operands: tuple[Operand, ...]
    lines: tuple[Statement, ...]
    stores: tuple[tuple[int, str], ...]
    rank: int
    width: int
    is_huge: bool = False

    @property
    def read(self) -> list[int]:
        taken = {value for line in self.lines for value in line.values}
        return [at for at in range(len(self.operands)) if f"x{at}" in taken]

    @property
    def sizes(self) -> list[str]:
        """The count of elements, a `divisor` for each axis but the first, and operands' steps."""
        axes, parts = range(self.rank), ("size", "factor", "shift")
        divisors = [f"{part}{axis}" for axis in axes[1:] for part in parts]
        stepping = [at for at, operand in enumerate(self.operands) if operand.has_steps]
        return ["count", *divisors, *(f"step{at}_{axis}" for at in stepping for axis in axes)]

    @property
    def parameters(self) -> dict[str, str]:
        wide = [line.dtype == "float64" for line in self.lines]
        return {f"p{at}": "float64" if x else "float32" for at, x in enumerate(wide)}


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _one_element(form: Chain) -> list[str]:
    """A function from the values that are read to those that are stored. It is typed only once."""
    taken, body = {value for line in form.lines for value in line.values}, []
    for at, line in enumerate(form.lines):
        values = [x if line.dtype.startswith("float") else f"int({x}) + 0" for x in line.values]
        call = f"formula{at}({', '.join((values + values[-1:] * 2)[:3])}, p{at})"
        is_passed_on = f"v{at}" in taken and line.result != "uint8"
        body.append(f"v{at} = " + (f"rounded({line.result}({call}))" if is_passed_on else call))
    given = [*(f"x{at}" for at in form.read), *form.parameters]
    body.append(f"return ({', '.join(value for _, value in form.stores)},)")
    return [f"def one({', '.join(given)}):", *_indented(body)]


def _offsets(form: Chain) -> list[str]:
    """From `index`, which counts elements, to where each operand has that one."""
    lines, axes = ["i0 = index"], range(form.rank)
    for axis in reversed(axes[1:]) if any(x.has_steps for x in form.operands) else ():
        quick = f"divide_by(i0, size{axis}, factor{axis}, shift{axis})"
        lines.append(f"i0, i{axis} = " + (f"divide(i0, size{axis})" if form.is_huge else quick))
    for at, operand in enumerate(form.operands):
        offset = " + ".join(f"i{axis} * step{at}_{axis}" for axis in axes)
        lines.append(f"at{at} = " + {"dense": "index", "single": "0"}.get(operand.walk, offset))
    return lines


def _neighbours(form: Chain, width: int) -> list[str]:
    """The work on `width` elements from `index` on. All is read before anything is written."""
    lines, lanes, last = _offsets(form), range(width), form.rank - 1
    is_vector = [width > 1 and x.walk in ("dense", "rows") for x in form.operands]

    def element(at: int, lane: int) -> str:
        return f"array{at}[at{at}" + (f" + {lane} * step{at}_{last}]" if lane else "]")

    taken = list[list[str]]()
    for at in form.read:
        if form.operands[at].walk == "strided":
            taken.append([element(at, lane) for lane in lanes])
        elif is_vector[at]:
            lines.append(f"vector{at} = load{width}(array{at}, at{at})")
            taken.append([f"vector{at}[{lane}]" for lane in lanes])
        else:
            lines.append(f"x{at} = {element(at, 0)}")
            taken.append([f"x{at}"] * width)
    for lane in lanes:
        given = [*(values[lane] for values in taken), *form.parameters]
        lines.append(f"made{lane} = one({', '.join(given)})")
    for number, (at, _) in enumerate(form.stores):
        made = [f"made{lane}[{number}]" for lane in lanes]
        if is_vector[at]:
            lines.append(f"store_vector(array{at}, at{at}, ({', '.join(made)}))")
        else:
            lines += [f"{element(at, lane)} = {made[lane]}" for lane in lanes]
    return lines


def _program(form: Chain, parameters: dict[str, str], start: list[str]) -> Program:
    """`start` defines the arrays, the sizes, and this thread's number `first` among `stride`."""
    width, parameters = form.width, parameters | form.parameters
    body = [*start, f"index, whole = {width} * first, count & {-width}", "while index < whole:"]
    body += _indented([*_neighbours(form, width), f"index += {width} * stride"])
    if form.rank == 1 and width > 1:
        body += ["index = whole + first", "while index < count:"]
        body += _indented([*_neighbours(form, 1), "index += stride"])
    source = [*_one_element(form), f"def chained({', '.join(parameters)}):", *_indented(body)]
    names = {f"formula{at}": formulas_for(x.dtype)[x.formula] for at, x in enumerate(form.lines)}
    exec("\n".join(source), scope := _NAMES | names)
    scope["one"] = device_function(scope["one"])
    return Program(scope["chained"], *parameters.values(), most_threads=256, least_blocks=1)


@specialised
def chain(form: Chain) -> Program:
    """It takes the operands, a tuple of `form.sizes`, and each line's parameter."""
    kinds = ["float32" if x.dtype == "bfloat16" else x.dtype for x in form.operands]
    parameters = {f"array{at}": f"*{kind}" for at, kind in enumerate(kinds)}
    start = [f"{', '.join(form.sizes)}, = sizes", "first, stride = grid_thread(), grid_threads()"]
    return _program(form, parameters | {"sizes": f"int64[{len(form.sizes)}]"}, start)


@specialised
def chains(form: Chain) -> Program:
    """The same chain for each row of a table, which has the operands' addresses and the sizes."""
    values = [
        (
            f"array{at}",
            "bfloat16_at({})" if x.dtype == "bfloat16" else f"pointer_at({x.dtype}, {{}})",
        )
        for at, x in enumerate(form.operands)
    ] + [(name, "{}") for name in form.sizes]
    start = [f"row, first, stride = own_row(table, rows, {HEADER + len(values)})"]
    for column, (name, value) in enumerate(values, HEADER):
        start.append(f"{name} = " + value.format(f"table[row + {column}]"))
    return _program(form, {"table": "*int64", "rows": "int64"}, start)
