"""Recording a function's ops for export, on tensors without values whose sizes may be free."""

from __future__ import annotations

import builtins
import math
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ...core.context import changed
from ...core.device import CPU
from ...core.dispatch import ASTYPE, NoValues, Op, apply
from ...core.execution import decompose
from ...core.op import find_op
from ...core.ragged import code_of
from ...core.tensor import Tensor, Transformed, Variable, wrap
from ...core.transform import Transform, as_tuple, described
from ...core.typing import Attributes, DType, Inputs, Results, TensorSpec
from ...graph.builder import GraphBuilder
from ...graph.graph import Graph
from ...graph.liveness import live_nodes
from ...kernels.arrays.planning import Planning, planned
from ...ops.basic import FULL
from ...ops.host import EXPORTED_CHECK
from ...ops.precision import widened
from . import layer_rules  # noqa: F401 (it adds to the rules)
from .rules import rule_for
from .shapes import result_shapes
from .sizes import TRIAL, FreeSize, Size, SizeTrial, evaluated, with_sizes

_HINT = "A model in training mode does that, so call eval() first"
_MOST_COMPUTED = 1 << 22  # elements of a result that needs no input, and is worked out at once
_CHECK = Op("check", None, "bad")
# Python may turn a comparison round, depending on the classes of its operands.
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_replacing_len = threading.RLock()


class Refusal(ValueError):
    """The function works, but cannot be exported."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason if reason.startswith("export_onnx") else f"export_onnx: {reason}")


@dataclass(repr=False, eq=False)
class ExportGraph(Graph):
    """A graph whose sizes may be free, and whose arguments and results have names."""

    constants: dict[int, Any] = field(default_factory=dict)  # tensors, and free sizes
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)


Call = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]


class _Exported(Transformed):
    def __init__(self, transform: _Exporter, shape: tuple[Size, ...], dtype: DType) -> None:
        super().__init__(described(tuple(map(code_of, shape)), dtype, CPU))
        self.transform = transform

    def __repr__(self) -> str:
        return f"Tensor(being exported, shape={self.shape}, dtype={self.dtype})"


class _Exporter(Transform):
    """Records each op that has an ONNX form, and decomposes any other."""

    def __init__(self, trial: SizeTrial) -> None:
        self.graph, self._trial = ExportGraph(), trial
        self.builder = GraphBuilder(self.graph)

    def value_of(self, tensor: Tensor) -> int:
        if isinstance(tensor, Transformed) and not self.owns(tensor):
            raise Refusal("the function keeps a tensor from one call to the next")
        return self.builder.value_of(tensor)

    def takes(self, op: Op, inputs: Inputs) -> bool:
        return True

    def assigning(self, variable: Variable) -> None:
        raise Refusal(f"the function changes a Variable. {_HINT}")

    def rewrite(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        if op.name in ("random_state", "set_random_state"):
            raise Refusal(f"the function draws random numbers. {_HINT}")
        places = [x.device for x in inputs if x is not None] + [*attrs] * op.handles_devices
        if any(place is not CPU for place in places):
            raise Refusal("the model and its inputs must be on the CPU")
        if op is FULL and not attrs[0] and isinstance(attrs[1], FreeSize):
            size = _Exported(self, (), attrs[2])
            self.graph.constants[self.builder.new_value(size)] = attrs[1]
            return size
        if op.name in _MIRRORED and not op.on_host:
            op, inputs = cast(Op, find_op(_MIRRORED[op.name])), inputs[::-1]
        if rule_for(op, inputs) is not None:
            return self._record(op, inputs, attrs)
        if op.decomposition is None:
            floats = {x.dtype.name for x in inputs if x is not None and x._is_float}
            which = " for float64" if "float64" in floats and not op.on_host else ""
            raise NotImplementedError(
                f"export_onnx: the op {op.label!r} has no form in ONNX{which}"
            )
        with self.active():
            return self._decompose(op, inputs, attrs)

    def _decompose(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        given = inputs
        if op.jvp == "elementwise":  # a formula rounds only its result to bfloat16
            given = tuple(widened(x) for x in inputs)
        try:
            made = decompose(op, given, attrs)
        finally:  # last, so that the sizes have been compared even if the op refuses them
            expected = () if op.on_host else self._planned(op, inputs, attrs)
        if op.jvp == "elementwise" and made.dtype != expected[0].dtype:
            made = ASTYPE(made, expected[0].dtype)
        results = list(as_tuple(made))
        # Tapes tell tensors apart by their ids, and a decomposition may give its input back.
        for place, x in enumerate(results):
            if self.owns(x) and any(x is each for each in inputs):
                results[place] = _Exported(self, x.shape, x.dtype)
                self.builder.alias(results[place], self.value_of(x))
        return tuple(results) if isinstance(made, tuple) else results[0]

    def _at_trial(self, value: Any) -> Any:
        return with_sizes(value, lambda size: evaluated(size, self._trial.point))

    def _planned(self, op: Op, inputs: Inputs, attrs: Attributes) -> tuple[Tensor, ...]:
        """The op's own results, or its error, at the sizes of the trial."""
        if op is _CHECK:
            return (wrap(planned((), np.int64)),)
        with changed(transform=None), Planning():
            arrays = [x if x is None else planned(self._at_trial(x.shape), x.dtype) for x in inputs]
            made = op.cpu(*arrays, *self._at_trial(attrs))
        return tuple(map(wrap, made if isinstance(made, tuple) else (made,)))

    def _record(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        try:
            shapes = result_shapes(op.name, inputs, attrs)
        finally:
            expected = self._planned(op, inputs, attrs)
        listed = shapes if isinstance(shapes, list) else [shapes]
        if self._at_trial(listed) != [x.shape for x in expected]:
            raise Refusal(f"the shape of the result of {op.label!r} cannot be worked out")
        values = tuple(x if x is None else self.value_of(x) for x in inputs)
        free: list[FreeSize] = []
        with_sizes(attrs, free.append)
        is_known = not (free or op is _CHECK or any(map(self.owns, inputs)))
        results: tuple[Tensor, ...]
        if is_known and math.prod(listed[0]) <= _MOST_COMPUTED:
            # The function may read such a result, or keep it for its next call.
            results = as_tuple(apply(op, inputs, attrs))
            if op is FULL and not attrs[0]:
                return results[0]
        else:
            pairs = zip(listed, expected, strict=True)
            results = tuple(_Exported(self, shape, x.dtype) for shape, x in pairs)
        self.builder.add_node(op, values, attrs, results)
        return results if isinstance(shapes, list) else results[0]


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def _len_of_free_sizes() -> Iterator[None]:
    """Python's own `len` makes a number of whatever `__len__` gives, which would fix the size."""
    with _replacing_len:
        usual = builtins.len

        def length(x: Any, /) -> Any:
            return x.shape[0] if isinstance(x, Transformed) and x.ndim else usual(x)

        try:
            builtins.len = length
            yield
        finally:
            builtins.len = usual


def _refusal_for(error: NoValues) -> Refusal:
    raisers = {frame.name.rpartition(".")[2] for frame in traceback.extract_tb(error.__traceback__)}
    if not raisers.isdisjoint(("assign", "update")):
        return Refusal(f"the function changes a Variable. {_HINT}")
    return Refusal(
        "the function reads a tensor's values, which an exported model could not follow. Choose "
        "with hotgrad.where instead of `if` or a mask"
    )


def record(call: Call, specs: Mapping[str, TensorSpec], trial: SizeTrial) -> ExportGraph:
    """The ops that `call` needs for its results. `trial` is told what it asks about free sizes."""
    exporter = _Exporter(trial)
    graph, inputs = exporter.graph, {name: _Exported(exporter, *x) for name, x in specs.items()}
    graph.inputs = {name: exporter.builder.new_value(x) for name, x in inputs.items()}
    with ExitStack() as stack:
        stack.enter_context(
            changed(recorders=(), runner=None, transform=None, device=None, autocast=False)
        )
        stack.enter_context(_setting(TRIAL, trial))
        stack.enter_context(_setting(EXPORTED_CHECK, _CHECK))
        if trial.point:
            stack.enter_context(_len_of_free_sizes())
        stack.enter_context(exporter.active())
        try:
            outputs = call(dict(inputs))
        except NoValues as error:
            raise _refusal_for(error) from error
    graph.outputs = {name: exporter.value_of(x) for name, x in outputs.items()}
    checks = [node.output for node in graph.nodes if node.op is _CHECK]
    graph.nodes = live_nodes(graph.nodes, [*graph.outputs.values(), *checks], effects=False)
    return graph
