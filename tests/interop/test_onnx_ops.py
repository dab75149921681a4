"""Every op of the table is right when ONNX Runtime runs it, or is refused at export."""

import numpy as np
import pytest
from onnx_running import assert_agrees, load
from op_table import TABLE

import hotgrad as hg

NOT_EXPORTED = """
    dropout cholesky det eigh eigvalsh inv matrix_norm matrix_power matrix_rank pinv qr slogdet
    solve solve_triangular svd svdvals
""".split()
CORNERS = {"f": [[np.nan], [np.inf, -np.inf, 0]], "i": [[-1], [0], [2**40 + 1, -(2**62) - 1]]}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def with_corners(arrays, rng):
    """The operands as they are, and then with each kind of awkward value among them."""
    yield arrays
    kinds = ["i" if x.dtype.kind in "iu" else "f" if x.dtype != bool else "" for x in arrays]
    for kind in sorted(set(kinds) & set(CORNERS)):
        for values in CORNERS[kind]:
            yield [
                np.where(rng.random(x.shape) < 0.25, rng.choice(values, x.shape), x).astype(x.dtype)
                if own == kind
                else x
                for x, own in zip(arrays, kinds, strict=True)
            ]


def attempt(function, arrays, path, axes=None):
    """The model, or None if the export is refused."""
    try:
        hg.export_onnx(function, arrays, path, dynamic_batch=False, dynamic_axes=axes)
    except (ValueError, NotImplementedError) as error:
        if "export_onnx" not in str(error):
            raise
        return None
    return load(path)


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_at_fixed_sizes(row, tmp_path):
    """Every sample in float32, and the first in the other dtypes."""
    others = "float64", "bfloat16", *row.keeps
    cases = [(call, "float32") for call in row.samples] + [(row.samples[0], x) for x in others]
    for call, dtype in cases:
        arrays, function = call.draw(dtype), call.bind(row.function)
        model = attempt(function, arrays, tmp_path / "op.onnx")
        if model is None:
            has_mask = row.name == "index" and any(
                x in repr(call) for x in ("bool", "True", "False")
            )
            assert row.name in NOT_EXPORTED or dtype == "float64" or has_mask, (call, dtype)
            continue
        for operands in with_corners(arrays, call.rng()):
            if "conv" in row.name:  # whether a weight of NaN meets the padding is left open
                operands = [operands[0], *arrays[1:]]
            elif row.name == "attention":  # as is an infinite value whose score is minus infinity
                assert_agrees(model, function, [*arrays[:2], *operands[2:]], repr(call))
                operands = [*operands[:2], *arrays[2:]]
            elif row.name == "spectrogram":  # and which frequencies of an infinity are NaN
                operands = [np.where(np.isinf(x), np.nan, x).astype(x.dtype) for x in operands]
            assert_agrees(model, function, operands, f"{call} on {operands}")


@pytest.mark.parametrize("row", [row for row in TABLE if row.name not in NOT_EXPORTED], ids=str)
def test_at_other_sizes(row, tmp_path):
    """Every axis that has the size of the first one is free."""
    for call in row.samples[:2]:
        arrays, function = call.draw("float32"), call.bind(row.function)
        size = next((len(x) for x in arrays if x.ndim and x.size), None)
        free = [[axis for axis, n in enumerate(x.shape) if n == size] for x in arrays]
        axes = {f"input_{at}": dict.fromkeys(own, "n") for at, own in enumerate(free)}
        if size is None or (model := attempt(function, arrays, tmp_path / "op.onnx", axes)) is None:
            continue
        for other in 0, 1, 2, 9:
            resized = list(arrays)
            for at, own in enumerate(free):
                for axis in own:
                    resized[at] = np.take(resized[at], np.arange(other), axis, mode="wrap")
            assert_agrees(model, function, resized, f"{call} at {other}")


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, labels: hg.nll_loss(x, labels, ignore_index=-100, weight=x[0] ** 2),
        lambda x, labels: hg.sum(hg.embedding(hg.maximum(labels, 0), x, padding_idx=0) ** 2),
    ],
    ids=["ignored labels", "padding"],
)
def test_a_gradient_that_skips_indices(loss, tmp_path):
    arrays = [np.float32([[-1, -2, -3], [4, 5, 6], [-7, -8, -9]]), np.int64([2, -100, 1])]
    function = hg.value_and_grad(loss)
    assert_agrees(attempt(function, arrays, tmp_path / "op.onnx"), function, arrays)
