"""The inputs and outputs of an exported model: their names, and which of their axes are free."""

import contextlib
import inspect
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...core.containers import AttributeKey
from ...core.promotion import as_tensor
from ...core.structure import flatten, has_children, open_level, unflatten
from ...core.tensor import Tensor
from ...core.typing import TensorSpec
from ...kernels.arrays.array import normalize_axis
from ...nn._module import Module
from ...ops.arguments import integer
from .exploring import names_in, resized
from .recording import Call, record
from .sizes import SizeTrial, free_size

Axes = dict[tuple[str, int], str]  # the name of each free axis, by its input and its place there


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{place}" for place in range(len(names), count))][:count]


def _paths(name: str, tree: Any) -> Iterator[str]:
    """The name of each leaf, in the order of `flatten`."""
    if not has_children(tree):
        yield name
        return
    keys, children, _ = open_level(tree)
    for place, child in enumerate(children):
        key = place if keys is None else keys[place]
        if isinstance(tree, UserDict) and child is tree.data:  # as in a tokenizer's batch
            yield from _paths(name, child)
            continue
        if isinstance(key, AttributeKey):
            key = key.name
        elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
            key = tree._fields[place]
        yield from _paths(f"{name}.{key}" if name else str(key), child)


def _by_name(names: Sequence[str], leaves: Sequence[Any]) -> dict[str, Any]:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"export_onnx: two tensors would both be named {repeated[0]!r}")
    return dict(zip(names, leaves, strict=True))


def _outputs(result: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    leaves = flatten("export_onnx", result)[0]
    tensors = [x for x in leaves if x is not None]
    if not tensors or not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError("export_onnx: the function must return tensors, and nothing else")
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        names = [name for name, x in zip(_paths("", result), leaves, strict=True) if x is not None]
    else:
        names = ["output"] if len(tensors) == 1 else [f"output_{n}" for n in range(len(tensors))]
    return _by_name([name + "_out" * (name in inputs) for name in names], tensors)


@contextlib.contextmanager
def _attributes_restored(f: object) -> Iterator[None]:
    """A layer that keeps a result, such as its last attention weights, would keep one of ours."""
    owner = getattr(f, "__self__", f)
    layers = owner.modules() if isinstance(owner, Module) else ()
    saved = [(vars(layer), dict(vars(layer))) for layer in layers]
    try:
        yield
    finally:
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)


def bind(f: Callable[..., Any], args: Sequence[Any]) -> tuple[Call, dict[str, TensorSpec]]:
    """`f` as a function from named inputs to named outputs, and the examples of the inputs."""
    leaves, structure = flatten("export_onnx", tuple(args))
    named = zip(_parameter_names(f, len(args)), args, strict=True)
    paths = [path for name, arg in named for path in _paths(name, arg)]
    places = [at for at, x in enumerate(leaves) if hasattr(x, "shape") and hasattr(x, "dtype")]
    tensors = [as_tensor("export_onnx", leaves[at]) for at in places]
    specs = _by_name([paths[at] for at in places], [TensorSpec(x.shape, x.dtype) for x in tensors])

    def call(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        given = dict(zip(places, inputs.values(), strict=True))
        with _attributes_restored(f):
            result = f(*unflatten(structure, [given.get(at, x) for at, x in enumerate(leaves)]))
        return _outputs(result, inputs)

    return call, specs


def named_axes(dynamic_axes: Any, examples: Mapping[str, TensorSpec]) -> Axes:
    """The `dynamic_axes` of `export_onnx`, checked."""
    given = {} if dynamic_axes is None else dynamic_axes
    if not (isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values())):
        raise TypeError(
            f"export_onnx: dynamic_axes must be like {{'ids': {{1: 'length'}}}}, not {given!r}"
        )
    axes: Axes = {}
    for owner, names in given.items():
        if owner not in examples:
            raise ValueError(
                f"export_onnx: dynamic_axes has {owner!r}, but the inputs are {list(examples)}"
            )
        for axis, name in names.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"export_onnx: the name of an axis must be a string, not {name!r}")
            axis = integer("export_onnx: an axis", axis)
            at = normalize_axis(f"export_onnx: {owner}", axis, len(examples[owner].shape))
            if axes.setdefault((owner, at), name) != name:
                raise ValueError(f"export_onnx: axis {at} of {owner} has two names")
    return axes


def with_free_axes(
    examples: Mapping[str, TensorSpec], axes: Axes
) -> tuple[dict[str, TensorSpec], dict[str, int]]:
    """The inputs with those axes free, and the size that each name has in the example."""
    sizes: dict[str, int] = {}
    for (owner, at), name in axes.items():
        if sizes.setdefault(name, size := examples[owner].shape[at]) != size:
            raise ValueError(
                f"export_onnx: the axes named {name!r} have sizes {sizes[name]} and {size} in the "
                "example"
            )
        if not size:
            raise ValueError(f"export_onnx: axis {at} of {owner} is free, so it cannot be empty")
    specs = {}
    for owner, (shape, dtype) in examples.items():
        free: list[Any] = [
            free_size(axes[owner, at]) if (owner, at) in axes else n for at, n in enumerate(shape)
        ]
        specs[owner] = TensorSpec(tuple(free), dtype)
    return specs, sizes


def with_batch_axes(call: Call, examples: Mapping[str, TensorSpec], named: Axes) -> Axes:
    """The batch is the first axis of the first input, and maybe of others that have its size.

    Another input may have that size by chance. If the function never compares the two, that input's
    axis is free by itself, or is fixed if the function takes no other size there.
    """
    firsts = {(owner, 0): x.shape[0] for owner, x in examples.items() if x.shape}
    if not firsts:
        return named
    first = next(iter(firsts))
    axes = {first: named.get(first, "batch")} | named
    unsure = {x: f"{x[0]}_batch" for x, n in firsts.items() if n == firsts[first] and x not in axes}
    if not unsure:
        return axes
    specs, sizes = with_free_axes(examples, axes | unsure)
    trial = SizeTrial(sizes)
    with contextlib.suppress(Exception):  # the export itself reports what is wrong
        record(call, specs, trial)
    compared = [names_in(condition.size) for condition in trial.conditions.values()]
    for axis, own in unsure.items():
        if any(own in names and len(names) > 1 for names in compared):
            axes[axis] = axes[first]
        elif _works(call, resized(specs, sizes | {own: 2 * sizes[own] + 2})):
            axes[axis] = own
        elif _works(
            call,
            resized(specs, sizes | dict.fromkeys([axes[first], *unsure.values()], 2 * sizes[own])),
        ):
            axes[axis] = axes[first]
    return axes


def _works(call: Call, specs: Mapping[str, TensorSpec]) -> bool:
    try:
        record(call, specs, SizeTrial({}))
    except Exception:
        return False
    return True
