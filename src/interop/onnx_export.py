"""Writing a model or a function as an ONNX file."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._replacing import replacing
from ..core.promotion import as_tensor
from ..core.typing import TensorLike

_LARGEST_FILE = 2**31 - 1  # protobuf's limit


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    """Those of its parameters, where it has them."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{place}" for place in range(len(names), count))][:count]


def export_onnx(
    f: Callable[..., Any],
    args: Sequence[TensorLike | None],
    path: str | os.PathLike[str],
    *,
    dynamic_batch: bool = True,
) -> None:
    """Write `f(*args)` as an ONNX model, whose inputs are named after the parameters of `f`.

    Tensors and arrays among `args` are examples of the inputs, and anything else is fixed. With
    `dynamic_batch`, their first axis may have any size. An export that fails leaves no file.
    """
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export_onnx needs ONNX: pip install 'hotgrad[onnx]'") from error
    from .onnx_recording import record
    from .onnx_writing import write_model

    if not callable(f):
        raise TypeError(f"export_onnx: expected a module or a function, got {type(f).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"export_onnx: args must be a tuple, as in (x,), got {type(args).__name__}")
    target, names = Path(os.path.realpath(path)), _input_names(f, len(args))
    examples = {
        name: as_tensor("export_onnx", x)
        for name, x in zip(names, args, strict=True)
        if hasattr(x, "shape")
    }

    def call(inputs: dict[str, Any]) -> Any:
        return f(*(inputs.get(name, x) for name, x in zip(names, args, strict=True)))

    recording = record(call, examples, dynamic_batch)
    if sum(x.size * max(x.dtype.itemsize, 4) for x in recording.constants.values()) > _LARGEST_FILE:
        raise ValueError("export_onnx: the weights take more than the 2 GB that one file can hold")
    model = write_model(recording, getattr(f, "__name__", type(f).__name__))
    onnx.checker.check_model(model, full_check=True)
    with replacing(target) as partial:
        partial.write_bytes(model.SerializeToString())
