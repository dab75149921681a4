"""Row-sparse gradients of embeddings."""

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg
from hotgrad import optim

torch = pytest.importorskip("torch")

TABLE = np.random.default_rng(0).standard_normal((50, 70))


def gradient(table, ids, sparse, also_dense=False):
    with hg.GradientTape() as tape:
        rows = [hg.embedding(part, table, sparse=sparse, padding_idx=7) for part in (ids, ids[::2])]
        loss = sum(hg.sum(hg.sin(each)) for each in rows) + (hg.sum(table) if also_dense else 0)
    return tape.gradient(loss, table)


@pytest.mark.parametrize("also_dense", [False, True])
def test_a_sparse_gradient_is_the_dense_one_to_any_op(also_dense):
    table, ids = hg.Variable(TABLE), np.array([3, 7, 3, 49, 0, 3])
    sparse, dense = (gradient(table, ids, flag, also_dense) for flag in (True, False))
    assert (sparse.shape, sparse.dtype) == (dense.shape, dense.dtype)
    assert_close(sparse, dense.numpy(), 1e-12)
    assert_close(2 * sparse, 2 * dense.numpy(), 1e-12)
    (clipped,), norm = optim.clip_by_global_norm([sparse], 1.0)
    assert_close(norm, np.linalg.norm(dense.numpy()), 1e-12)
    assert_close(clipped, dense.numpy() / norm.item(), 1e-12)


def test_fifty_steps_match_sparse_adam_and_leave_other_rows():
    table, theirs = hg.Variable(TABLE), torch.tensor(TABLE, requires_grad=True)
    # The two differ only in where epsilon goes.
    opt, their_opt = (
        optim.Adam([table], 0.01, eps=1e-30),
        torch.optim.SparseAdam([theirs], 0.01, eps=1e-30),
    )
    for ids in np.random.default_rng(1).integers(30, size=(50, 12)):
        opt.step([gradient(table, ids, True)])
        their_opt.zero_grad()
        for part in (ids, ids[::2]):
            torch.nn.functional.embedding(
                torch.tensor(part), theirs, 7, sparse=True
            ).sin().sum().backward()
        their_opt.step()
    assert_close(table, theirs.detach().numpy(), 1e-9)
    np.testing.assert_array_equal(table.numpy()[[7, *range(30, 50)]], TABLE[[7, *range(30, 50)]])


def test_a_table_that_lies_by_columns_moves_the_same_rows():
    table, ids = hg.Variable(np.asfortranarray(TABLE)), np.array([3, 49, 0])
    expected = TABLE - 0.5 * gradient(table, ids, False).numpy()
    optim.SGD([table], 0.5).step([gradient(table, ids, True)])
    assert_close(table, expected, 1e-12)
