"""Running exported models in ONNX Runtime, beside the functions that they came from."""

import numpy as np
import pytest

import hotgrad as hg

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
_state = onnxruntime.capi.onnxruntime_pybind11_state
RUNTIME_ERRORS = _state.Fail, _state.InvalidArgument, _state.RuntimeException


def load(path):
    """A function from inputs, in order or by name, to the list of outputs."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)
    names = [x.name for x in session.get_inputs()]

    def call(*arrays, **named):
        named |= zip(names, arrays, strict=False)
        return session.run(None, {name: stored(named[name]) for name in names})

    return call


def run(path, **inputs):
    return load(path)(**inputs)


def stored(x):
    """A file has float32 in place of bfloat16."""
    x = x.numpy() if isinstance(x, hg.Tensor) else np.asarray(x)
    return np.asarray(x, np.float32 if x.dtype.name == "bfloat16" else None, order="C")


def leaves(result):
    if isinstance(result, dict):
        result = list(result.values())
    is_leaf = not isinstance(result, tuple | list)
    return [result] if is_leaf else [x for part in result for x in leaves(part)]


TOLERANCES = {"float32": (1e-4, 1e-5), "float64": (1e-9, 1e-10), "bfloat16": (2**-7, 1e-5)}


def assert_agrees(model, f, arrays, note=""):
    """The model gives what `f` gives, or fails where `f` does. It may refuse an empty input."""
    try:
        expected = leaves(f(*map(hg.asarray, arrays)))
    except (ValueError, IndexError, ZeroDivisionError):
        with pytest.raises(RUNTIME_ERRORS):
            model(*arrays)
        return
    try:
        found = model(*arrays)
    except RUNTIME_ERRORS as error:
        if all(x.size for x in arrays) or "the model needs" not in str(error):
            raise
        return
    for theirs, ours in zip(found, expected, strict=True):
        if ours.dtype.name in TOLERANCES:
            limits = TOLERANCES[ours.dtype.name]
            np.testing.assert_allclose(theirs, stored(ours), *limits, err_msg=note, strict=True)
        else:
            np.testing.assert_array_equal(theirs, ours.numpy(), note, strict=True)
