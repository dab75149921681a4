"""Translate the elementwise definitions in src/ops into vector code and GPU code.

The build runs this. It reads the sources as text, so hotgrad need not be built yet.
src/ops/formulas.py says what a definition may contain.

Usage: generate_formulas.py HAND_WRITTEN.pxi [VECTOR_LIBRARY.pxi]... SOURCE.py... OUTPUT_FOLDER
"""

from __future__ import annotations

import ast
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NoReturn

DECORATORS = ("formula", "float_function", "loop_only", "inlined")
NOTICE = "# Made by tools/generate_formulas.py from the definitions in src/ops. Do not edit.\n"
OPERANDS = ("a", "b", "c")  # Every loop hands its formula three values, needed or not.
# Above this cost a formula has a polynomial or the like, and joins the family that is compiled to
# run long chains of arithmetic side by side.
MOST_ARITHMETIC_COST = 3
ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}

Constants = dict[str, float | tuple[float, ...]]  # a tuple holds a polynomial's coefficients


@dataclass
class Definition:
    """A decorated function, as its source gives it."""

    name: str
    inputs: list[str]
    attributes: list[str]
    cost: int | None  # None for an inlined function, which has no loop of its own
    body: list[ast.stmt]  # empty where each back end must have its own
    constants: Constants
    path: Path
    node: ast.FunctionDef

    @property
    def parameters(self) -> list[str]:
        return self.inputs + self.attributes

    def refuse(self, node: ast.expr | ast.stmt, reason: str) -> NoReturn:
        raise SystemExit(f"{self.path}:{node.lineno}: in the formula {self.name}: {reason}")


def formula_name(identifier: str) -> str:
    """The op `_SQUARE` and its public function `square` stand for the same formula."""
    return identifier.strip("_").lower()


def constant_value(node: ast.expr, constants: Constants) -> float | None:
    """The value of an expression of numbers, named constants and `math`, or else None."""
    known = {"math": math, **constants}
    if any(isinstance(part, ast.Name) and part.id not in known for part in ast.walk(node)):
        return None
    value = eval(compile(ast.Expression(node), "<constant>", "eval"), known)
    return float(value) if type(value) in (int, float) else None


def read_definitions(path: Path) -> Iterator[Definition]:
    constants: Constants = {}
    for node in ast.parse(path.read_text("utf-8"), path).body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Tuple(items)):
                values = [constant_value(item, constants) for item in items]
                if None not in values:
                    constants[name] = tuple(value for value in values if value is not None)
            case ast.Assign([ast.Name(name)], expression):
                if (value := constant_value(expression, constants)) is not None:
                    constants[name] = value
            case ast.FunctionDef(decorator_list=[ast.Name(kind) | ast.Call(ast.Name(kind))]) if (
                kind in DECORATORS
            ):
                yield read_definition(node, constants, path)


def read_definition(node: ast.FunctionDef, constants: Constants, path: Path) -> Definition:
    body = node.body[1:] if ast.get_docstring(node) else node.body
    if list(map(ast.unparse, body)) == ["return hand_written()"]:
        body = []
    names = [each.arg for each in node.args.args]
    definition = Definition(formula_name(node.name), names, [], None, body, constants, path, node)
    decorator = node.decorator_list[0]
    if not isinstance(decorator, ast.Call):
        return definition
    match [each.value for each in decorator.keywords if each.arg == "cost"]:
        case [ast.Constant(int(cost))] if cost > 0:
            definition.cost = cost
        case _:
            definition.refuse(node, "its cost must be written as a positive whole number")
    numbers = [
        each.arg
        for each in node.args.args
        if each.annotation and ast.unparse(each.annotation) == "float"
    ]
    if numbers not in ([], names[-1:]) or not len(numbers) < len(names) <= len(OPERANDS):
        definition.refuse(node, "it may take up to three tensors, or up to two and then a float")
    definition.inputs, definition.attributes = names[: len(names) - len(numbers)], numbers
    return definition


class Translator:
    """Turns one body into lines of code. A subclass gives a back end's spellings.

    A value is either a number or a condition. Local names gain a trailing underscore, and
    functions the suffix `_of`, so that neither can meet a name of the back end's.
    """

    SPELLINGS: ClassVar[dict[object, str]]

    def __init__(self, definition: Definition, definitions: dict[str, Definition]) -> None:
        self.definition, self.definitions = definition, definitions
        self.kinds = dict.fromkeys(definition.parameters, "number")

    def lines(self) -> Iterator[str]:
        *steps, last = self.definition.body
        for step in steps:
            match step:
                case ast.Assign([ast.Name(name)], value):
                    kind = self.kinds.get(name) or self.kind_of(value)
                    declared = "" if name in self.kinds else self.SPELLINGS[f"new {kind}"]
                    yield f"{declared}{name}_ = {self.code(value, kind)}"
                    self.kinds[name] = kind
                case _:
                    self.definition.refuse(step, "only `name = value` may come before the return")
        if not isinstance(last, ast.Return) or last.value is None:
            self.definition.refuse(last, "it must end by returning a value")
        yield f"return {self.code(last.value)}"

    def kind_of(self, node: ast.expr) -> str:
        match node:
            case ast.Compare() | ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                return "condition"
            case ast.UnaryOp(ast.Invert()):
                return "condition"
            case ast.Name(name):
                return self.kinds.get(name, "number")
        return "number"

    def code(self, node: ast.expr, kind: str = "number") -> str:
        if self.kind_of(node) != kind:
            self.definition.refuse(node, f"`{ast.unparse(node)}` is not a {kind}")
        constants = {k: v for k, v in self.definition.constants.items() if k not in self.kinds}
        if (value := constant_value(node, constants)) is not None:
            text = repr(value).replace("inf", self.SPELLINGS["inf"])
            return self.spell("constant", text.replace("nan", self.SPELLINGS["nan"]))
        match node:
            case ast.Name(name) if name in self.kinds:
                return f"{name}_"
            case ast.UnaryOp(ast.USub(), operand):
                return f"(-{self.code(operand)})"
            case ast.UnaryOp(ast.Invert(), operand):
                return self.spell(ast.Invert, self.code(operand, kind))
            case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC:
                return f"({self.code(left)} {ARITHMETIC[type(operator)]} {self.code(right)})"
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as operator, right):
                return self.spell(type(operator), self.code(left, kind), self.code(right, kind))
            case ast.Compare(left, [relation], [right]) if type(relation) in self.SPELLINGS:
                return self.spell(type(relation), self.code(left), self.code(right))
            case ast.Call(ast.Name("where"), [condition, if_true, if_false], []):
                choices = self.code(if_true), self.code(if_false)
                return self.spell("where", self.code(condition, "condition"), *choices)
            case ast.Call(ast.Name("polynomial"), [ast.Name() as x, wide], []):
                return self.polynomial(x, wide)
            case ast.Call(ast.Name("polynomial"), [ast.Name() as x, wide, narrow], []):
                return self.spell("by dtype", self.polynomial(x, wide), self.polynomial(x, narrow))
            case ast.Call(ast.Name(name), arguments, []) if formula_name(name) in self.definitions:
                called = self.definitions[formula_name(name)]
                if len(arguments) != len(called.parameters):
                    self.definition.refuse(node, f"{name} takes {', '.join(called.parameters)}")
                return f"{called.name}_of({', '.join(map(self.code, arguments))})"
        self.definition.refuse(node, f"`{ast.unparse(node)}` is not in the vocabulary of formulas")

    def polynomial(self, x: ast.expr, series: ast.expr) -> str:
        """Horner's rule, unrolled."""
        coefficients = self.definition.constants.get(ast.unparse(series))
        if not isinstance(coefficients, tuple):
            self.definition.refuse(series, f"`{ast.unparse(series)}` is not a constant tuple")
        *others, total = (self.spell("constant", repr(each)) for each in coefficients)
        for coefficient in reversed(others):
            total = self.spell("multiply-add", total, self.code(x), coefficient)
        return total

    def spell(self, what: object, *parts: str) -> str:
        return self.SPELLINGS[what].format(*parts)


class VectorTranslator(Translator):
    SPELLINGS: ClassVar[dict[object, str]] = {
        "new number": "cdef vec ",
        "new condition": "cdef mask ",
        "constant": "splat({})",
        "inf": "libm.INFINITY",
        "nan": "libm.NAN",
        "multiply-add": "fma({}, {}, {})",
        "by dtype": "({1} if BITS == 32 else {0})",
        "where": "select({}, {}, {})",
        ast.Invert: "(~{})",
        ast.BitAnd: "({} & {})",
        ast.BitOr: "({} | {})",
        ast.Eq: "equal({}, {})",
        ast.NotEq: "not_equal({}, {})",
        ast.Lt: "less({}, {})",
        ast.LtE: "less_equal({}, {})",
        ast.Gt: "less({1}, {0})",
        ast.GtE: "less_equal({1}, {0})",
    }


class ScalarTranslator(Translator):
    SPELLINGS: ClassVar[dict[object, str]] = {
        "new number": "",
        "new condition": "",
        "constant": "real({})",
        "inf": "math.inf",
        "nan": "math.nan",
        "multiply-add": "({} * {} + {})",  # a device function for each would compile slowly
        "by dtype": "({1} if is_float32 else {0})",
        "where": "({1} if {0} else {2})",
        ast.Invert: "(not {})",
        ast.BitAnd: "({} & {})",
        ast.BitOr: "({} | {})",
        ast.Eq: "({} == {})",
        ast.NotEq: "({} != {})",
        ast.Lt: "({} < {})",
        ast.LtE: "({} <= {})",
        ast.Gt: "({} > {})",
        ast.GtE: "({} >= {})",
    }


def vector_functions(
    definitions: dict[str, Definition], hand_written: Path, libraries: list[Path]
) -> Iterator[str]:
    """Cython: an inline function on vectors for each definition that is not written by hand."""
    written = re.findall(r"^cdef inline vec (\w+)_of\(", hand_written.read_text("utf-8"), re.M)
    library = "".join(path.read_text("utf-8") for path in libraries)
    provided = re.findall(r"^(?:cdef inline| {3}) vec v(\w+)", library, re.M)
    for name, definition in definitions.items():
        if name in written:
            continue
        parameters = ", ".join(f"vec {each}_" for each in definition.parameters)
        yield f"\ncdef inline vec {name}_of({parameters}) noexcept nogil:"
        if name in provided:
            yield f"    return v{name}({', '.join(f'{each}_' for each in definition.parameters)})"
        elif definition.body:
            yield from (f"    {line}" for line in VectorTranslator(definition, definitions).lines())
        else:
            definition.refuse(definition.node, f"{hand_written.name} has no {name}_of")


def vector_loops(definitions: list[Definition]) -> Iterator[str]:
    """Cython: a loop for each definition, and the table that the launcher finds it in."""
    yield "FORMULAS = {}  # name: (loop, number of inputs, cost)"
    for each in definitions:
        name, arity = each.name, len(each.inputs)
        yield f"\ncdef inline vec {name}_lanes(vec a, vec b, vec c) noexcept nogil:"
        yield f"    return {name}_of({', '.join(OPERANDS[: len(each.parameters)])})"
        yield f"\ncdef void {name}_rows(const Block* block) noexcept nogil:"
        yield f"    map_rows(block, {name}_lanes, {arity})"
        yield f'\nFORMULAS["{name}"] = <size_t>{name}_rows, {arity}, {each.cost}'


def scalar_module(definitions: dict[str, Definition]) -> Iterator[str]:
    """Python, for Numba. src/kernels/cuda/kernels/generated.pyi describes the module."""
    loops = [each for each in definitions.values() if each.cost]
    yield "import math\n"
    yield f"TAKE_A_PARAMETER = {tuple(each.name for each in loops if each.attributes)}\n"
    yield "def float_formulas(real, device_function, hand_written):"
    yield '    is_float32 = real.__name__ == "float32"\n'
    for name, definition in definitions.items():
        if not definition.body:
            yield f'    {name}_of = device_function(hand_written["{name}"])\n'
            continue
        yield f"    def {name}_of({', '.join(f'{each}_' for each in definition.parameters)}):"
        yield from (f"        {line}" for line in ScalarTranslator(definition, definitions).lines())
        yield f'    {name}_of = device_function(hand_written.get("{name}", {name}_of))\n'
    yield "    return {"
    for each in loops:
        arguments = [*OPERANDS[: len(each.inputs)], *["p"] * len(each.attributes)]
        yield f'        "{each.name}": lambda a, b, c, p: {each.name}_of({", ".join(arguments)}),'
    yield "    }"


def write(path: Path, lines: Iterable[str]) -> None:
    """Leave an unchanged file alone, so that an edit to a docstring compiles nothing again."""
    text = "\n".join([NOTICE, *lines, ""])
    if not path.exists() or path.read_text("utf-8") != text:
        path.write_text(text, "utf-8")


def main() -> None:
    hand_written, *paths, folder = map(Path, sys.argv[1:])
    sources = [path for path in paths if path.suffix == ".py"]
    libraries = [path for path in paths if path not in sources]
    definitions: dict[str, Definition] = {}
    for source in sorted(sources):
        for each in read_definitions(source):
            if (first := definitions.setdefault(each.name, each)) is not each:
                each.refuse(each.node, f"{first.path.name} has a formula of that name already")
    loops = [each for each in definitions.values() if each.cost]
    cheap = [each for each in loops if each.cost <= MOST_ARITHMETIC_COST]
    costly = [each for each in loops if each.cost > MOST_ARITHMETIC_COST]
    write(folder / "generated_vectors.pxi", vector_functions(definitions, hand_written, libraries))
    write(folder / "generated_cheap_loops.pxi", vector_loops(cheap))
    write(folder / "generated_costly_loops.pxi", vector_loops(costly))
    write(folder / "generated.py", scalar_module(definitions))


if __name__ == "__main__":
    main()
