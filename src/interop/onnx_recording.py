"""Recording a function's ops for export, and finding which of their sizes follow the batch's.

Ops hold sizes as plain numbers. So the function is run on arrays without memory at several batch
sizes, and a number that differs between the runs must be a linear function of that size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..core.context import changed
from ..core.dispatch import Op, Runner, peek
from ..core.structure import flatten
from ..core.tensor import Tensor, Variable, wrap
from ..core.typing import Attributes, DType, Inputs, Results
from ..kernels.arrays.planning import Planning, planned
from ..ops.host import CHECKING_VALUES
from .onnx_builder import BatchSize
from .onnx_rules import rule_for

# Unlike any size of a layer, since code may take a short cut where two sizes happen to be equal.
_BATCHES = 1009, 1013, 1021
_HINT = "A model in training mode does that, so call eval() first"


class Spec(NamedTuple):
    shape: tuple[int | BatchSize, ...]
    dtype: DType


class Step(NamedTuple):
    """An op, on values that are known by their numbers."""

    op: Op
    inputs: tuple[int | None, ...]
    attrs: Attributes
    outputs: tuple[int, ...]


class Recording(NamedTuple):
    steps: list[Step]
    specs: list[Spec]
    inputs: dict[str, int]
    outputs: dict[str, int]
    constants: dict[int, Tensor]


class _Recorder(Runner):
    """Notes each op that has an ONNX form, and takes any other apart."""

    def __init__(self) -> None:
        super().__init__()
        self.recording = Recording([], [], {}, {}, {})
        self._numbers: dict[int, int] = {}

    def add(self, tensor: Tensor) -> int:
        self._numbers[tensor.id] = len(self.recording.specs)
        self.recording.specs.append(Spec(tensor.shape, tensor.dtype))
        return self._numbers[tensor.id]

    def number_of(self, tensor: Tensor) -> int:
        if tensor.id not in self._numbers:
            self.recording.constants[self.add(tensor)] = tensor
        return self._numbers[tensor.id]

    def run(self, op: Op, inputs: Inputs, attrs: Attributes) -> Results:
        if op.name in ("random_state", "set_random_state"):
            raise ValueError(f"export_onnx: the function draws random numbers. {_HINT}")
        if any(x is not None and peek(x).device is not None for x in inputs):
            raise ValueError("export_onnx: the model and its inputs must be on the CPU")
        results: Results
        if rule_for(op) is not None:
            numbers = tuple(x if x is None else self.number_of(x) for x in inputs)
            results = super().run(op, inputs, attrs)
            made = results if isinstance(results, tuple) else (results,)
            self.recording.steps.append(Step(op, numbers, attrs, tuple(map(self.add, made))))
        elif op.decomposition is None:
            raise NotImplementedError(f"export_onnx: the op {op.label!r} has no form in ONNX")
        else:
            if not op.on_host:
                super().run(op, inputs, attrs)  # for its checks of the shapes
            results = op.decomposition(*inputs, *attrs)
        return tuple(results) if isinstance(results, list) else results

    def update(self, op: Op, variables: Any, inputs: Inputs, attrs: Attributes) -> None:
        raise ValueError("export_onnx: the function changes a Variable, which ONNX cannot hold")

    def assign(self, variable: Variable, value: Tensor) -> None:
        raise ValueError(f"export_onnx: the function changes a Variable. {_HINT}")

    def reading(self, tensor: Tensor, how: str) -> None:
        if peek(tensor).storage.planned or how == "x[mask]":
            raise ValueError(
                f"export_onnx: {how or 'an op'} reads a tensor's values, which an exported model "
                "could not follow. Choose with hotgrad.where instead of `if` or a mask"
            )


def _output_names(result: Any, count: int) -> list[str]:
    keys = result if isinstance(result, Mapping) else getattr(result, "_fields", ())
    if len(keys) == count:
        return list(map(str, keys))
    return ["output"] if count == 1 else [f"output_{place}" for place in range(count)]


def _record(call: Callable[[dict[str, Tensor]], Any], specs: Mapping[str, Spec]) -> Recording:
    checking = CHECKING_VALUES.set(False)
    try:
        with changed(recorders=(), runner=None, device=None, autocast=False), Planning():
            recorder = _Recorder()
            inputs = {name: wrap(planned(*spec)) for name, spec in specs.items()}  # type: ignore[arg-type]
            recorder.recording.inputs.update({name: recorder.add(x) for name, x in inputs.items()})
            with changed(runner=recorder):
                result = call(inputs)
    finally:
        CHECKING_VALUES.reset(checking)
    results = [x for x in flatten("export_onnx", result)[0] if x is not None]
    if not results or not all(isinstance(x, Tensor) for x in results):
        raise TypeError("export_onnx: the function must return tensors, and nothing else")
    for name, tensor in zip(_output_names(result, len(results)), results, strict=True):
        recorder.recording.outputs[name + "_out" * (name in inputs)] = recorder.number_of(tensor)
    return recorder.recording


def _generalized(versions: list[Any], what: str) -> Any:
    """What gives each of the versions, at its own batch size."""
    first = versions[0]
    if all(type(x) is type(first) for x in versions):
        if isinstance(first, tuple | list) and len(set(map(len, versions))) == 1:
            parts = [_generalized(list(each), what) for each in zip(*versions, strict=True)]
            return first._make(parts) if hasattr(first, "_make") else type(first)(parts)
        if isinstance(first, slice):
            return slice(*_generalized([(x.start, x.stop, x.step) for x in versions], what))
        if isinstance(first, Tensor):
            if all(x is first or np.array_equal(x.numpy(), first.numpy(), True) for x in versions):
                return first
        elif all(x == first or x != x for x in versions):
            return first
        elif type(first) is int:
            times = (versions[1] - first) // (_BATCHES[1] - _BATCHES[0])
            size = BatchSize(times, first - times * _BATCHES[0])
            if [size.times * batch + size.plus for batch in _BATCHES] == versions:
                return size
    raise ValueError(
        f"export_onnx: {what} changes with the batch size, in a way that ONNX cannot follow. "
        "Export with dynamic_batch=False"
    )


def _free_batch(runs: list[Recording]) -> Recording:
    _generalized([[step.op for step in run.steps] for run in runs], "which ops run")
    steps = [
        _generalized(list(versions), f"an argument of {versions[0].op.label}")
        for versions in zip(*(run.steps for run in runs), strict=True)
    ]
    constants = {
        number: _generalized([run.constants[number] for run in runs], "a number or an array")
        for number in runs[0].constants
    }
    specs = _generalized([run.specs for run in runs], "a shape")
    return runs[0]._replace(steps=steps, specs=specs, constants=constants)


def record(
    call: Callable[[dict[str, Tensor]], Any], examples: Mapping[str, Tensor], dynamic_batch: bool
) -> Recording:
    """With `dynamic_batch`, the batch is the first axis of each input that has the first's size."""
    specs = {name: Spec(x.shape, x.dtype) for name, x in examples.items()}
    own = _record(call, specs)
    batch = next((spec.shape[0] for spec in specs.values() if spec.shape), None)
    if not dynamic_batch or batch is None:
        return own

    def at_size(size: int) -> Recording:
        resized = {
            name: x._replace(shape=(size, *x.shape[1:])) if x.shape[:1] == (batch,) else x
            for name, x in specs.items()
        }
        try:
            return _record(call, resized)
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"export_onnx: the function fails at another batch size ({error}). If its batch "
                "size is fixed, export with dynamic_batch=False"
            ) from error

    general = _free_batch([at_size(size) for size in _BATCHES])
    _generalized([_arithmetic(each) for each in (own, general, general)], "which ops run")
    return general


def _arithmetic(recording: Recording) -> list[Op]:
    """The ops other than views, of which a batch of one may need fewer."""
    views = "reshape", "broadcast_to", "identity", "index", "permute_dims"
    return [step.op for step in recording.steps if step.op.name not in views]
