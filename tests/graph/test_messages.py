"""A trace sums the rows that it gathers without storing them."""

import numpy as np
import pytest
from op_table import checks

import hotgrad as hg

NODES = 37


def passing(x, scales, sources, targets):
    """A graph layer, and its gradients."""
    out, pull_back = hg.vjp(lambda x, s: (x * 2).at[targets].add(x[sources] * s), x, scales)
    return [out, *pull_back(hg.cos(out))]


def passing_in_numpy(x, scales, sources, targets):
    out = x * 2
    np.add.at(out, targets, x[sources] * scales)
    g = np.cos(out)
    x_gradient = 2 * g
    np.add.at(x_gradient, sources, g[targets] * scales)
    shared = tuple(axis for axis, size in enumerate(scales.shape) if size == 1)
    return out, x_gradient, (g[targets] * x[sources]).sum(shared, keepdims=True)


def operands(row, scale, edges=50, dtype="float64"):
    rng = np.random.default_rng(0)
    x, scales = (rng.standard_normal(shape) for shape in ((NODES, *row), (edges, *scale)))
    return x.astype(dtype), (scales / 8).astype(dtype), *rng.integers(-NODES, NODES, (2, edges))


def listing(function, *arrays):
    return str(hg.function(function).graph(*map(hg.asarray, arrays)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 1e-4)])
@pytest.mark.parametrize("edges", [50, 2500])
@pytest.mark.parametrize(
    ("row", "scale", "is_fused"),
    [
        ((8,), (1,), True),
        ((39,), (1,), True),
        ((3, 4), (3, 1), True),
        ((2, 16), (2, 1), True),
        ((2, 7), (1, 1), True),
        ((3, 4), (1, 4), False),
        ((9,), (9,), False),
    ],
)
def test_values_and_gradients(row, scale, is_fused, edges, dtype, tolerance):
    arrays = operands(row, scale, edges, dtype)
    found = checks.replayed(passing)(*map(hg.asarray, arrays))
    for ours, theirs in zip(found, passing_in_numpy(*arrays), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs, tolerance, tolerance)
    assert ("= take" not in listing(passing, *arrays)) == is_fused


def test_rows_that_are_also_returned_are_kept():
    def function(x, _, sources, targets):
        rows = x[sources]
        return [rows, x.at[targets].add(rows)]

    x, _, sources, targets = arrays = operands((8,), (1,))
    rows, out = checks.replayed(function)(*map(hg.asarray, arrays))
    np.testing.assert_array_equal(rows.numpy(), x[sources])
    np.testing.assert_allclose(
        out.numpy(), passing_in_numpy(x, np.ones((50, 1)), sources, targets)[0] - x
    )


@pytest.mark.parametrize("end", [2, 3])
@pytest.mark.parametrize("index", [NODES, -NODES - 1])
def test_a_replay_checks_the_indices(end, index):
    arrays, traced = operands((8,), (1,)), hg.function(passing)
    for _ in range(3):
        traced(*map(hg.asarray, arrays))
    arrays[end][7] = index
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        traced(*map(hg.asarray, arrays))


def test_a_bag_of_embeddings_stores_no_rows():
    def function(table, ids):
        return hg.grad(lambda w: hg.embedding_bag(ids, w, [0, 2], padding_idx=1).sum())(table)

    arrays = np.ones((4, 8)), np.array([0, 1, 3, 3, 0])
    found = checks.replayed(lambda *given: [function(*given)])(*map(hg.asarray, arrays))[0]
    np.testing.assert_allclose(found.numpy(), np.repeat([[4 / 3], [0], [0], [2 / 3]], 8, 1))
    assert "= embedding" not in listing(function, *arrays)
    assert "= take" not in listing(function, *arrays)
