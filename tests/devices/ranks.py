"""What the ranks of test_distributed.py run: `ranks.py SCENARIO [ARGUMENT...]`."""

import itertools
import os
import sys
import time

import numpy as np
import pytest
import small_models

import hotgrad as hg
from hotgrad import _mpi, distributed


def train(folder, mode):
    rank, size = distributed.rank(), distributed.size()
    model = small_models.made("sparse" if mode == "sparse" else "mlp", seed=rank)
    opt = distributed.DistributedOptimizer(hg.optim.SGD(model.parameters(), 0.1))
    step = small_models.training_step(model, opt, mode == "traced")
    for batch in small_models.batches("sparse" if mode == "sparse" else "mlp", 5, rows=8):
        step(*(x[rank::size] for x in batch))
        opt.lr *= 0.5
    np.savez(f"{folder}/{size}-{rank}.npz", **small_models.weights(model))


def collectives(threads):
    rank = distributed.rank()
    given = {"a": [np.float64([1, 2]) * (rank + 1), None], "b": hg.full((2, 3), rank).T}
    for op, a, b in [("mean", 1.5, 0.5), ("sum", 3, 1), ("max", 2, 1), ("min", 1, 0)]:
        result = distributed.all_reduce(given, op)
        assert (result["a"][0].tolist(), result["a"][1]) == ([a, 2 * a], None)
        assert result["b"].tolist() == [[b, b]] * 3
    large = distributed.all_reduce([hg.full(3 << 20, rank + at / 1) for at in range(4)])
    assert [(x.min().item(), x.max().item()) for x in large] == [(x + 0.5,) * 2 for x in range(4)]
    assert hg.grad(lambda x: distributed.all_reduce(x * x, "sum"))(3.0).item() == 12

    pairs = np.array([[1, np.nan], [-np.nan, 1], [-2, -1], [np.inf, -np.inf], [-1e-40, 3]])
    for op, dtype in itertools.product(["max", "min"], ["float32", "float64", "bfloat16"]):
        result = distributed.all_reduce(hg.tensor(pairs[:, rank], dtype), op)
        expected = getattr(np, op)(pairs, 1).astype(result.dtype)
        np.testing.assert_array_equal(result.numpy().astype(float), expected.astype(float))

    norm = hg.nn.BatchNorm1d(2)
    norm(hg.full((2, 2), 10.0 * rank))
    distributed.broadcast(norm, root=1)
    assert norm.running_mean.tolist() == [1, 1]

    for unequal in (hg.ones(1 + rank), [None, 1.0][:: 1 - 2 * rank]):
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            distributed.all_reduce(unequal)
    assert hg.get_num_threads() == int(threads)


def rank_one_leaves(how):
    distributed.all_reduce(1.0)
    if distributed.rank() == 1:
        raise {"error": KeyError("rank one's fault"), "exit": SystemExit(0)}[how]
    distributed.all_reduce(1.0)


def rank_one_exits_at_once(started):
    if started == "started":
        distributed.rank()
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        # Open MPI overlooks a status of 0 from before any rank joined, and then waits for ever.
        sys.exit(0 if started == "started" else 3)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="another rank has exited"):
            distributed.all_reduce(1.0)
    print("rank zero carried on")


def rank_one_exits_long_before():
    if distributed.rank() == 1:
        sys.exit()
    time.sleep(_mpi._PATIENCE_SECONDS + 0.5)
    rank_one_exits_at_once("started")


def no_collective():
    if distributed.rank() == 0:
        print(f"a world of {distributed.size()}")


def bound_to_few_cores():
    launcher = os.getppid()
    os.sched_getaffinity = lambda process: set(range(8)) if process == launcher else {0}
    hg.set_num_threads(1)
    distributed.all_reduce(1.0)


def unequal_shards():
    """Least squares on nine rows, beside its gradient in closed form."""
    rank, rng = distributed.rank(), np.random.default_rng(0)
    x, y = rng.normal(size=(9, 3)), rng.normal(size=9)
    for wrap, kind in itertools.product([lambda f: f, hg.function], [int, hg.tensor]):
        w, unused, expected = hg.Variable(np.ones(3)), hg.Variable(1.0), np.ones(3)
        opt = distributed.DistributedOptimizer(hg.optim.SGD([w, unused], 0.1))

        @wrap
        def step(mine, weight, w=w, opt=opt):
            with hg.GradientTape() as tape:
                loss = hg.sum(mine * (x @ w - y) ** 2) / hg.sum(mine)  # NaN for an empty shard
            opt.step([tape.gradient(loss, w), None], weight=weight)

        for cut in (8, 8, 8, 3, 9):
            mine = (np.arange(9) >= cut) == rank
            step(mine * 1.0, kind(mine.sum()))
            expected -= 0.1 * 2 * x.T @ (x @ expected - y) / 9
        for weights in [(1, -1), (0, 0)]:
            with pytest.raises(ValueError, match="weights"):
                step(np.ones(9), kind(weights[rank]))
        np.testing.assert_allclose(w.numpy(), expected, rtol=1e-12)


def plateau():
    """Rank zero's own metric improves, but the mean does not."""
    opt = distributed.DistributedOptimizer(hg.optim.SGD([hg.Variable(0.0)], 1.0))
    lowering = hg.optim.ReduceLROnPlateau(opt, factor=0.5, patience=0)
    for metrics in (4, 4), (3, 6), (2, 5):
        lowering.step(metrics[distributed.rank()])
    assert (opt.lr, lowering.best) == (0.5, 3.5)


def rank_one_fails_at_once():
    if distributed.rank() == 1:
        raise KeyError("rank one's fault")
    distributed.all_reduce(1.0)


def remote():
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor(1) as executor, hg.devices.RemoteDevice(executor) as device:
        small_models.check_training("mlp", device, traced=True)
        x = hg.tensor([[1, 2], [3, 4.0]], device=device)
        print((x @ x).tolist())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
