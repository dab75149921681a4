"""Several elementwise formulas as one kernel, whose source is written from the formula table."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays.array import Array, is_bfloat16
from ...arrays.buffers import Storage
from ..common.axes import columns, merged, steps_in
from ..common.formulas import formulas_for
from ..language import (
    Program,
    divide,
    grid_thread,
    grid_threads,
    rounded,
    specialised,
    stored,
    to_bfloat16,
)
from ..runtime.gpu import Gpu
from .mapping import Link, apply_formula


class Elements(NamedTuple):
    """Which elements of its storage an array has, for each index of a chain's shape."""

    storage: Storage
    start: int
    steps: tuple[int, ...]


def place_of(array: Array, shape: Sequence[int]) -> Elements:
    return Elements(array.storage, array.start, steps_in(array, shape))


class Operand(NamedTuple):
    dtype: str
    walk: str  # "dense" in the order of the threads, "single" for one value, or "strided"


class Statement(NamedTuple):
    """`formula` in `dtype`, of some values, which gives one of `result`.

    A value is named "x3" if it is read from that operand, and "v3" if that line makes it.
    """

    formula: str
    dtype: str
    values: tuple[str, ...]
    result: str


def _index_lines(operands: Sequence[Operand], rank: int) -> list[str]:
    strided = [at for at, operand in enumerate(operands) if operand.walk == "strided"]
    if not strided:
        return []
    lines = [
        "i0 = index",
        *(f"i0, i{axis} = divide(i0, shape[{axis}])" for axis in range(rank - 1, 0, -1)),
    ]
    for at in strided:
        lines.append(f"at{at} = " + " + ".join(f"i{i} * steps{at}[{i}]" for i in range(rank)))
    return lines


@specialised
def chain(
    operands: tuple[Operand, ...],
    lines: tuple[Statement, ...],
    stores: tuple[tuple[int, str], ...],
    rank: int,
) -> Program:
    """`stores` pairs operands with values. All is read before anything is written."""
    names: dict[str, Any] = {"float32": np.float32, "float64": np.float64, "rounded": rounded}
    names["bfloat16"] = to_bfloat16
    names |= {"divide": divide, "grid_thread": grid_thread, "grid_threads": grid_threads}
    elements = [
        f"array{at}[{ {'dense': 'index', 'single': '0', 'strided': f'at{at}'}[operand.walk] }]"
        for at, operand in enumerate(operands)
    ]
    taken = {value for line in lines for value in line.values}
    body = _index_lines(operands, rank)
    body += [f"x{at} = {element}" for at, element in enumerate(elements) if f"x{at}" in taken]
    for at, line in enumerate(lines):
        names[f"formula{at}"] = formulas_for(line.dtype)[line.formula]
        values = (*line.values, *line.values[-1:] * 2)[:3]
        call = f"formula{at}({', '.join(values)}, p{at})"
        body.append(
            f"v{at} = " + (call if line.result == "uint8" else f"rounded({line.result}({call}))")
        )
    body += [f"{elements[at]} = {value}" for at, value in stores]
    parameters = {f"array{at}": f"*{operand.dtype}" for at, operand in enumerate(operands)}
    parameters |= {"count": "int64", "shape": f"int64[{rank}]"}
    parameters |= {
        f"steps{at}": f"int64[{rank}]" for at, x in enumerate(operands) if x.walk == "strided"
    }
    parameters |= {f"p{at}": line.dtype for at, line in enumerate(lines)}
    source = [
        f"def chained({', '.join(parameters)}):",
        "    for index in range(grid_thread(), count, grid_threads()):",
        *(f"        {line}" for line in body),
    ]
    exec("\n".join(source), names)
    return Program(names["chained"], *parameters.values())


def run_chain(gpu: Gpu, links: Sequence[Link], dying: Collection[Storage]) -> None:
    """The links' outputs have one shape. What is written to `dying` storage stays in registers."""
    shape = links[0].out.shape
    if len(links) == 1:
        return apply_formula(gpu, links[0])
    arrays, numbers = list[Array](), dict[Elements, int]()
    latest, outputs, lines = dict[Elements, str](), dict[Elements, Array](), []

    def number_of(array: Array) -> int:
        if (place := place_of(array, shape)) not in numbers:
            numbers[place] = len(arrays)
            arrays.append(array)
        return numbers[place]

    for at, link in enumerate(links):
        values = tuple(latest.get(place_of(x, shape)) or f"x{number_of(x)}" for x in link.inputs)
        result = "bfloat16" if is_bfloat16(link.out.dtype) else stored(link.out.dtype)
        lines.append(Statement(link.formula, stored(link.inputs[-1].dtype), values, result))
        place = place_of(link.out, shape)
        latest[place], outputs[place] = f"v{at}", link.out
    stores = tuple(
        (number_of(out), latest[place])
        for place, out in outputs.items()
        if out.storage not in dying
    )
    if not stores or 0 in shape:
        return None
    steps = zip(*(steps_in(array, shape) for array in arrays), strict=True)
    # In the order of an output's memory, so that the writes are coalesced.
    ordered = sorted(zip(shape, steps, strict=True), key=lambda axis: -abs(axis[1][stores[0][0]]))
    sizes, *walks = columns(merged(ordered, len(arrays)))
    dense = tuple(math.prod(sizes[at + 1 :]) * (size > 1) for at, size in enumerate(sizes))
    kinds = ["dense" if x == dense else "strided" if any(x) else "single" for x in walks]
    operands = tuple(Operand(stored(x.dtype), kind) for x, kind in zip(arrays, kinds, strict=True))
    strided = [walk for walk, kind in zip(walks, kinds, strict=True) if kind == "strided"]
    program, count = chain(operands, tuple(lines), stores, len(sizes)), math.prod(shape)
    parameters = [link.parameter for link in links]
    return gpu.launch_over(program, count, *arrays, count, sizes, *strided, *parameters)
