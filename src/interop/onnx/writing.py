"""From a recorded graph to an ONNX model."""

import onnx
from onnx import helper

from ...core.ragged import identity_of
from ...core.typing import TensorSpec
from ...kernels._version import VERSION
from .builder import OPSET, Builder, Value, type_code
from .exploring import Conditions, names_in
from .recording import ExportGraph, Refusal
from .rules import rule_for
from .sizes import FreeSize, Size

# These give values that they were given, so a bfloat16 result needs no rounding.
_MOVING = "reshape", "permute_dims", "broadcast_to", "concat", "index", "take", "embedding"


def _dimension(size: Size) -> int | str | None:
    if not isinstance(size, FreeSize):
        return int(size)
    return str(size) if names_in(size) == [str(size)] else None


def _described(name: str, spec: TensorSpec) -> onnx.ValueInfoProto:
    shape = list(map(_dimension, spec.shape))
    return helper.make_tensor_value_info(name, type_code(spec.dtype), shape)


def _start_graph(recording: ExportGraph, accepted: list[Conditions]) -> Builder:
    """With the checks of the sizes. Runtimes do not see to it that axes of one name are equal."""
    axes: dict[str, list[tuple[str, int]]] = {}
    for name, number in recording.inputs.items():
        for axis, size in enumerate(recording.specs[number].shape):
            if isinstance(size, FreeSize):
                axes.setdefault(str(size), []).append((name, axis))
    graph = Builder({name: places[0] for name, places in axes.items()})
    for name, (first, *others) in axes.items():
        for other in others:
            is_equal = graph("Equal", graph.length(*first), graph.length(*other))
            graph.fail_if(graph("Not", is_equal), f"{first[0]} and {other[0]} differ in {name}")
    if all(accepted):
        options = [graph.fold("And", list(map(graph.holds, each))) for each in accepted]
        demand = ", or ".join(" and ".join(map(str, each)) for each in accepted)
        graph.fail_if(graph("Not", graph.fold("Or", options)), f"the model needs {demand}")
    graph.check_sizes_first()
    return graph


def write_model(recording: ExportGraph, accepted: list[Conditions], title: str) -> onnx.ModelProto:
    """The model fails unless its sizes meet all the conditions of one of the `accepted` lists."""
    specs, graph = recording.specs, _start_graph(recording, accepted)
    names = {at: graph.rounded(name, specs[at].dtype) for name, at in recording.inputs.items()}

    def value(number: int) -> Value:
        if number not in names:
            known, dtype = recording.constants[number], specs[number].dtype
            if isinstance(known, FreeSize):
                names[number] = graph.rounded(graph.number(known, dtype), dtype)
            else:
                names[number] = graph.constant(known.numpy(), dtype)
        return Value(names[number], *specs[number])

    needed = {*recording.outputs.values(), *(x for node in recording.nodes for x in node.inputs)}
    for op, inputs, attrs, outputs, _ in recording.nodes:
        rule = rule_for(op)
        assert rule is not None
        out = Value("", *specs[outputs[0]])
        made: str | list[str]
        if len(outputs) == 1 and 0 in map(identity_of, out.shape):
            # ONNX Runtime's optimiser mistakes a size of zero for one that is to be kept.
            made = graph.cast(graph("ConstantOfShape", graph.sizes(out.shape)), out.dtype)
        else:
            made = rule(graph, out, *(x if x is None else value(x) for x in inputs), *attrs)
        if not isinstance(made, list):
            made = [made if op.name in _MOVING else graph.rounded(made, out.dtype)]
        names.update({at: name for at, name in zip(outputs, made, strict=False) if name})
        if not needed.intersection(outputs) <= names.keys():
            raise Refusal(f"the gradient of {op.label!r} has no form in ONNX")
    for name, number in recording.outputs.items():
        graph.after_checks(value(number))
        graph.nodes[-1].output[0] = name
    inputs_, outputs_ = (
        [_described(name, specs[number]) for name, number in named.items()]
        for named in (recording.inputs, recording.outputs)
    )
    # ONNX Runtime warns of each constant that no node reads.
    read = {name for node in graph.nodes for name in node.input}
    constants = [x for x in graph.initializers if x.name in read]
    return helper.make_model_gen_version(
        helper.make_graph(graph.nodes, title, inputs_, outputs_, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="hotgrad",
        producer_version=VERSION,
    )
