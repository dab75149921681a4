"""Writing a model or a function as an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._replacing import replacing
from ...core.tensor import Tensor

_LARGEST_FILE = 2**31 - 1  # protobuf's limit


def export_onnx(
    f: Callable[..., Any],
    args: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    dynamic_batch: bool = True,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
) -> None:
    """Write `f(*args)` as an ONNX model, whose inputs are named after the parameters of `f`.

    Tensors and arrays among `args` are examples of the inputs, and anything else is fixed. Those
    inside structures are named by their path, as `batch.ids` or `hx.0`. With `dynamic_batch`, their
    first axis may have any size. `dynamic_axes` frees more, as in `{"ids": {1: "length"}}`, and
    axes of one name have one size. An export that fails leaves no file.
    """
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export_onnx needs ONNX: pip install 'hotgrad[onnx]'") from error
    from .exploring import generalize
    from .recording import record
    from .signature import bind, named_axes, with_batch_axes, with_free_axes
    from .sizes import SizeTrial
    from .writing import write_model

    if not callable(f):
        raise TypeError(f"export_onnx: expected a module or a function, got {type(f).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"export_onnx: args must be a tuple, as in (x,), got {type(args).__name__}")
    target, (call, examples) = Path(os.path.realpath(path)), bind(f, args)
    axes = named_axes(dynamic_axes, examples)
    record(call, examples, SizeTrial({}))  # to raise the function's own errors, and fill its caches
    if dynamic_batch:
        axes = with_batch_axes(call, examples, axes)
    recording, accepted = generalize(call, *with_free_axes(examples, axes))
    weights = [x for x in recording.constants.values() if isinstance(x, Tensor)]
    if sum(x.size * max(x.dtype.itemsize, 4) for x in weights) > _LARGEST_FILE:
        raise ValueError("export_onnx: the weights take more than the 2 GB that one file can hold")
    model = write_model(recording, accepted, getattr(f, "__name__", type(f).__name__))
    onnx.checker.check_model(model, full_check=True)
    with replacing(target) as partial:
        partial.write_bytes(model.SerializeToString())
