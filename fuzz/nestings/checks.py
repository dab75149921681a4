"""What is checked of a nested program, as it is and under `hg.function`.

1. Its value, and its gradients by its inputs and by the Variables, are those of Python's loops.
2. An embedding's gradient is sparse, and a bfloat16 one is rounded once.
3. It leaves the random generator where Python's loops do.
4. A registered op sees only the values that it does in Python's loops, and as often.
"""

import warnings
from unittest import mock

import numpy as np
import torch

import hotgrad as hg
from hotgrad.control import fission

from ..draws import Draw
from . import libraries
from .programs import Program

NAME = "nesting"
# All is float64, and a fault in a transform loses or doubles whole terms.
TOLERANCE = 1e-9
BFLOAT16_ROUNDOFF, FLOAT32_ROUNDOFF = 2.0**-8, 2.0**-24


def _compiled(program, library):
    scope = {"m": library}
    exec(program.source, scope)
    return scope["program"]


def _sources(library, inputs):
    return dict(zip("xy", inputs, strict=True)) | {
        x: getattr(library, x) for x in libraries.VARIABLES
    }


def _expected(program, library, arrays, taped):
    inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    found = {"value": (value := _compiled(program, library)(*inputs))}
    for name, source in _sources(library, inputs).items() if taped else ():
        found[name] = libraries.pulled(value, source, library.WEIGHTS)
    return {name: x.numpy(force=True) for name, x in found.items()}


def _function(program, library, taped):
    function = _compiled(program, library)

    def with_gradients(*inputs):
        with hg.GradientTape() as tape:
            tape.watch(inputs)
            value = function(*inputs)
        return {"value": value} | tape.gradient(value, _sources(library, inputs), library.WEIGHTS)

    return with_gradients if taped else lambda *inputs: {"value": function(*inputs)}


def _compare(what, found, expected, reference):
    shares, scale = [], 1 + max(np.abs(x).max() for x in expected.values())
    assert np.isfinite(scale), "the reference is not finite, so mend the program"
    for name, wanted in expected.items():
        actual, bound = found[name], TOLERANCE * scale
        if name == "EMBEDDINGS" and actual is not None:
            assert hasattr(actual, "ids"), f"{what}: the embedding's gradient is dense"
            rows = set(actual.ids.tolist()) - {-1}
            assert rows <= reference.rows_looked_up, f"{what}: rows {rows} would be updated"
        if name == "NARROW" and actual is not None:
            assert actual.dtype == "bfloat16", f"{what}: a bfloat16 gradient is {actual.dtype}"
            bound = BFLOAT16_ROUNDOFF * np.abs(wanted) + 64 * FLOAT32_ROUNDOFF * scale
        actual = 0 * wanted if actual is None else hg.astype(actual, "float64").numpy()
        shares.append((np.abs(actual - wanted) / bound).max())
        assert shares[-1] <= 1, f"{what}: {name} is {actual}, not {wanted}"
    return max(shares[:-1] or shares)  # not the last, whose rounding can come near its bound


def _compare_calls(what, program, real):
    seen = libraries.seen_by_registered_op
    for x in seen:
        is_real = any(np.allclose(x, y, 0, 1e-6) for y in real)
        assert is_real, f"{what}: a registered op saw {x}, which no Python loop gives it"
    if "jacfwd" not in program.used:  # which calls its function again
        assert len(seen) == len(real), (
            f"{what}: a registered op ran {len(seen)} times, not {len(real)}"
        )


def _check(draw, program, taped):
    variables = {x: draw.rng.uniform(-1, 1, shape) for x, shape in libraries.VARIABLES.items()}
    variables["NARROW"] = np.round(variables["NARROW"] * 64) / 64  # exact in bfloat16
    (point, decoy), seed = draw.rng.uniform(-1, 1, (2, 2, 3)), draw.integer(0, 2**31)
    reference = libraries.InPython(variables)
    hg.random.seed(seed)
    expected, state = _expected(program, reference, point, taped), hg.random.get_state().tolist()
    function, what = _function(program, libraries.Hotgrad(variables), taped), "eagerly"
    if draw.chance(0.3):
        function, what = hg.function(function), "traced"
        function(*map(hg.tensor, decoy))
    libraries.seen_by_registered_op.clear()
    hg.random.seed(seed)
    share = _compare(what, function(*map(hg.tensor, point)), expected, reference)
    assert hg.random.get_state().tolist() == state, f"{what}: the random state is another"
    _compare_calls(what, program, reference.seen_by_registered_op)
    return share


def check_nesting(seed):
    """Raise unless a random program passes. Give its largest error, as a share of the bound."""
    draw = Draw(NAME, seed)
    program = Program(draw, taped := draw.chance(0.65))
    # So that short loops on small tensors take the paths of long ones, and of large ones.
    limits = {"FEWEST_STEPS": draw.pick(1, 16), "MOST_PER_STEP": draw.pick(3, 1024)}
    try:
        with mock.patch.multiple(fission, **limits), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* runs eagerly", RuntimeWarning)
            return _check(draw, program, taped)
    except Exception as error:
        error.add_note(f"{program.source}\nUnder a tape: {taped}. Limits of fission: {limits}")
        raise
