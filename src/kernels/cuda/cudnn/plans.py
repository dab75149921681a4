"""Describing a convolution or an attention to cuDNN, which makes a plan for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...arrays.array import Array, is_bfloat16

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    shape: Sizes
    strides: Sizes
    in_bfloat16: bool  # or else in float32


def layout_of(x: Array, order: Sizes) -> Layout:
    """cuDNN also reads the stride of an axis of size one. It gets the one that `order` implies.

    That lists the axes from the innermost out.
    """
    strides, reach = list(x.strides), 1
    for axis in order:
        strides[axis] = strides[axis] if x.shape[axis] > 1 else reach
        reach = max(reach, strides[axis] * x.shape[axis])
    return Layout(x.shape, tuple(strides), is_bfloat16(x.dtype))


class Problem(NamedTuple):
    """All that a plan depends on. `operation` names a method of cuDNN's graphs."""

    operation: str
    precision: str
    results: tuple[Layout, ...]
    operands: tuple[Layout, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        shapes = ", ".join(str(x.shape) for x in self.operands)
        return f"{self.operation} of {shapes} in {self.precision}"


class Plan(NamedTuple):
    graph: Any
    tensors: list[Any]  # those of the results, and then of the operands
    workspace_bytes: int


def _convolution(method: Any, *operands: Any, **window: Sizes) -> Sequence[Any]:
    return [method(*operands, **{name: list(sizes) for name, sizes in window.items()})]


def _attention(method: Any, q: Any, k: Any, v: Any, *mask: Any, **options: Any) -> Any:
    return method(q, k, v, generate_stats=True, **options, **({"bias": mask[0]} if mask else {}))


def _attention_grad(method: Any, *operands: Any, **options: Any) -> Any:
    """The operands are q, k, v, the output, its gradient, the log-sum-exps and perhaps a mask."""
    return method(*operands[:6], **options, **({"bias": operands[6]} if operands[6:] else {}))


_CALLS: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(["conv_fprop", "conv_dgrad", "conv_wgrad"], _convolution),
    "sdpa": _attention,
    "sdpa_backward": _attention_grad,
}


def described(cudnn: Any, problem: Problem, **where: Any) -> tuple[Any, list[Any]]:
    """A graph and its tensors. `where` has a handle, or the description of a GPU."""
    wide = cudnn.data_type.FLOAT
    types = {False: wide, True: cudnn.data_type.BFLOAT16}
    graph = cudnn.pygraph(
        io_data_type=types[problem.precision == "bfloat16"],
        intermediate_data_type=wide,
        compute_data_type=wide,
        **where,
    )
    operands = [
        graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=types[x.in_bfloat16])
        for x in problem.operands
    ]
    method, options = getattr(graph, problem.operation), dict(problem.options)
    results = _CALLS[problem.operation](method, *operands, **options)
    for tensor, x in zip(results, problem.results, strict=True):
        tensor.set_output(True).set_dim(list(x.shape)).set_stride(list(x.strides))
        tensor.set_data_type(types[x.in_bfloat16])
    return graph, [*results, *operands]


def build(cudnn: Any, problem: Problem, **where: Any) -> Plan:
    """Raises cuDNN's error if it has no plan."""
    (graph, tensors), note = described(cudnn, problem, **where), cudnn.numerical_note
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    if problem.precision == "float32":
        # Otherwise cuDNN rounds to TF32 unasked, or takes a transform that errs as much.
        notes = [note.TENSOR_CORE, note.DOWN_CONVERT_INPUTS, note.WINOGRAD, note.FFT]
        graph.deselect_numeric_notes(notes)
        graph.deselect_engines(["eng17_"])  # it has none of those notes, and errs by up to 6e-4
    elif problem.operation.startswith("conv"):
        graph.deselect_numeric_notes([note.REDUCED_PRECISION_REDUCTION])  # sums stay float32
    graph.check_support()
    graph.build_plans()
    return Plan(graph, tensors, graph.get_workspace_size())
