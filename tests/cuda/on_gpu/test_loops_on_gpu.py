"""Loops and branches in a traced step, beside Python's own on the CPU."""

from functools import partial

import numpy as np
import pytest
from gpu_arrays import normal
from python_loops import InPython

import hotgrad as hg
from hotgrad.control import fission, loops
from hotgrad.core.structure import flatten

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_scan_is_unrolled(monkeypatch):
    monkeypatch.setattr(loops, "FEWEST_REPEATED", 1)


def recurrence(m, w, xs, reverse=False):
    def step(carry, x):
        count, h, previous = carry
        new = hg.tanh(h @ w + x) + previous / 2
        return (count + 1, new, h), new[:2] * count.astype("float64")

    last, ys = m.scan(step, (hg.tensor(0), xs[0], w[1]), xs, reverse=reverse)
    return hg.sum(last[1] ** 2) + hg.sum(hg.sin(ys))


def shuffling(m, w, xs):
    """Carries that swap, turn over, or are the slice, and outputs that are the old carries."""

    def step(carry, x):
        a, b, square, _ = carry
        return (b, a + x, square.T, x), a

    last, ys = m.scan(step, (w[0], w[1], w, xs[0]), xs[:, ::-1])
    return hg.sum(hg.cumulative_sum(ys, axis=0) ** 2) + sum(hg.sum(hg.sin(x) * w[0]) for x in last)


def nested(m, w, xs):
    def outer(h, x):
        total, ys = m.scan(lambda total, row: (total * hg.sin(row @ h), total), x[0], w)
        return hg.tanh(ys + x), total

    return hg.sum(m.scan(outer, w[0], xs)[1])


def branching(m, w, xs):
    def step(h, x):  # each branch would give NaN where it is not taken
        y = m.cond(x[0] > 0, lambda h: hg.sqrt(x[0]) * h @ w, lambda h: hg.log(-x[0]) + h, h)
        return hg.sin(y), y

    return hg.sum(m.scan(step, w[0], xs)[1] ** 2)


def buffered(m, w, xs):
    def step(carry, x):
        at, table = carry
        row = hg.sort(hg.sin(table[at - 1] @ w + x))
        return (at + 1, table.at[at].set(row)), row

    return hg.sum(m.scan(step, (hg.tensor(0), xs * 2), xs)[0][1] ** 2 * xs)


def dropping(m, w, xs):
    last, ys = m.scan(lambda h, x: (hg.dropout(hg.sin(h @ w + x), 0.3), h), w[0], xs)
    return hg.sum(hg.dropout(ys, 0.5) * last)


def growing(m, w, xs):
    def body(value):
        return value[0] + 1, value[1] * 1.5 + hg.sin(value[1] @ w) / 9

    return m.while_loop(lambda v: hg.sum(v[1] ** 2) < 20, body, (hg.tensor(0), xs[0]))


def wandering(m, w, xs):
    """How many draws it makes depends on values, and more follow."""

    def body(h):
        noisy = m.cond(h[0] > 0, lambda: hg.dropout(h, 0.2), lambda: h)
        return noisy + abs(h) * hg.random.uniform(3, dtype="float64") + 0.5

    return hg.dropout(xs, 0.5) * m.while_loop(lambda h: hg.sum(h) < 9, body, xs[0])


def flags(m, w, xs):
    """Slices whose sizes are no multiple of four bytes."""
    return m.scan(lambda seen, x: (seen ^ x, seen & x), w[0] > 0, xs > 0)


def with_gradients(program, m, w, xs):
    return hg.value_and_grad(partial(program, m), (0, 1))(w, xs)


DIFFERENTIABLE = {
    "recurrence": recurrence,
    "reverse": partial(recurrence, reverse=True),
    **{f.__name__: f for f in (shuffling, nested, branching, buffered, dropping)},
}
PROGRAMS = {name: partial(with_gradients, f) for name, f in DIFFERENTIABLE.items()}
PROGRAMS |= {f.__name__: f for f in (growing, wandering, flags)}
PROGRAMS["mapped"] = lambda m, w, xs: hg.vmap(lambda w: recurrence(m, w, xs))(hg.stack([w, w.T]))
PROGRAMS["second order"] = lambda m, w, xs: hg.grad(
    lambda w: hg.sum(hg.grad(partial(branching, m))(w, xs) ** 2)
)(w)


def check(program, length=4):
    traced = hg.function(partial(program, hg))
    for seed in range(3):
        w, xs = normal((3, 3), "float64", seed), normal((length, 3), "float64", 7 + seed)
        found = []
        for function, device in ((partial(program, InPython), "cpu"), (traced, "cuda")):
            hg.random.seed(seed)
            made = function(hg.tensor(w, device=device), hg.tensor(xs, device=device))
            found.append([*flatten("", made)[0], hg.random.uniform(2)])
        for theirs, ours in zip(*found, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-9, 1e-12, strict=True)
    assert traced.cache_info().hits == 2
    return made


@pytest.mark.parametrize(
    "name", [x if x in ("flags", "growing") else pytest.param(x, marks=slow) for x in PROGRAMS]
)
def test_a_replay_gives_what_python_s_loops_do(name):
    check(PROGRAMS[name])


@slow
@pytest.mark.parametrize("name", ["recurrence", "branching", "dropping"])
def test_with_ops_taken_out_of_the_loop_and_without_graphs(name, configure, monkeypatch):
    monkeypatch.setattr(fission, "FEWEST_STEPS", 1)
    configure(graphs=False)
    check(PROGRAMS[name])


def test_a_carry_from_the_cpu_comes_back_there():
    assert [x.device for x in check(growing)] == ["cpu", "cuda"]


def calls_of_a_replay(function, driver_calls, *arrays):
    traced, given = hg.function(function), [hg.tensor(x, device="cuda") for x in arrays]
    for _ in range(3):
        driver_calls.clear()
        traced(*given)
    names = [call[0] for call in driver_calls]
    return [names.count(x) for x in ("cuGraphLaunch", "cuLaunchKernel", "cuMemcpyDtoH_v2")]


@slow
def test_a_scan_and_its_gradient_are_one_graph_whose_ops_do_not_grow_with_its_length(driver_calls):
    step, sizes = partial(PROGRAMS["dropping"], hg), set()
    for length in 20, 60:
        arrays = normal((3, 3)), normal((length, 3))
        assert calls_of_a_replay(step, driver_calls, *arrays) == [1, 0, 0]
        graph = hg.function(step).graph(*[hg.tensor(x, device="cuda") for x in arrays])
        sizes.add(len(repr(graph).splitlines()))
    assert len(sizes) == 1


def test_the_host_reads_only_a_loop_s_condition(driver_calls):
    def step(x):
        y = hg.while_loop(lambda x: hg.sum(x) < 8, lambda x: x + x, hg.cumulative_sum(x))
        return hg.cumulative_sum(y * y)

    graphs, _, reads = calls_of_a_replay(step, driver_calls, np.float32([0, 1]))
    assert (graphs, reads) == (1 + 3 + 1, 3 + 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_fault_ends_a_loop_and_only_earlier_assignments_take_effect(device):
    before, after = (hg.Variable(hg.zeros((), device=device)) for _ in range(2))

    @hg.function
    def follow(links):
        before.assign(before + 1)
        end = hg.while_loop(lambda at: at != 3, lambda at: links[at], links[0])
        after.assign(after + end.astype("float32"))

    good, bad = (hg.tensor(x, device=device) for x in ([1, 2, 3, 0], [1, 2, 7, 0]))
    follow(good), follow(good)
    with pytest.raises(IndexError, match="7"):
        follow(bad)
    follow(good)
    assert (before.item(), after.item()) == (4, 9)


def test_a_branch_that_is_not_taken_has_no_fault():
    pick = hg.function(lambda x, at: hg.cond(at < 2, lambda: x[at], lambda: -x[0]))
    x = hg.tensor([1.0, 2.0], device="cuda")
    assert [pick(x, hg.tensor(at, device="cuda")).item() for at in (1, 9, 0, 9)] == [2, -1, 1, -1]


def test_a_fault_in_a_scan_is_raised_at_the_next_read():
    total = hg.function(lambda x, ids: hg.scan(lambda c, at: (c + x[at], None), x[0], ids)[0])
    x = hg.tensor([1.0, 2.0], device="cuda")
    assert [total(x, hg.tensor([1, 0], device="cuda")).item() for _ in range(2)] == [4, 4]
    with pytest.raises(IndexError, match="5"):
        total(x, hg.tensor([5, 6], device="cuda")).item()


@slow
@pytest.mark.filterwarnings("ignore:.*runs on the host")
def test_an_op_of_the_host_leaves_the_rest_recorded(driver_calls):
    def program(m, w, xs):
        last, _ = m.scan(lambda h, x: (hg.linalg.solve(w, h + x), h), xs[0], hg.sin(xs))
        return m.scan(lambda h, x: (hg.sin(h * x), h), last, xs)

    check(program)
    arrays = normal((3, 3)), normal((4, 3))
    assert calls_of_a_replay(partial(program, hg), driver_calls, *arrays)[0] == 2


@slow
def test_training_through_a_scan_under_autocast_follows_the_unrolled_one(monkeypatch, library):
    weights = []
    for fewest in 1, 99:
        monkeypatch.setattr(loops, "FEWEST_REPEATED", fewest)
        w = hg.Variable(hg.tensor(normal((40, 40)) / 7, device="cuda"))
        optimizer = hg.optim.SGD([w], lr=0.1)

        @hg.function
        def step(xs, w=w, optimizer=optimizer):
            with hg.GradientTape() as tape, hg.autocast():
                loss = hg.mean(hg.scan(lambda h, x: (hg.tanh(h @ w + x), h), xs[0], xs)[1] ** 2)
            optimizer.step(tape.gradient(loss, [w]))

        for seed in range(4):
            step(hg.tensor(normal((5, 32, 40), seed=seed), device="cuda"))
        assert step.cache_info().hits
        weights.append(w.numpy() - normal((40, 40)) / 7)
    np.testing.assert_allclose(*weights, atol=0.02 * np.abs(weights[1]).max())


@slow
def test_a_loop_s_weights_are_rounded_before_it(library, driver_calls):
    def run(w, xs):
        with hg.autocast():
            return hg.scan(lambda h, x: (h + x @ w[8:].T, None), xs[0, :, :32], xs)[0]

    launches = []
    for length in 3, 4:
        w, xs = normal((40, 40)), normal((length, 32, 40))
        traced, given = hg.function(run), [hg.tensor(x, device="cuda") for x in (w, xs)]
        traced(*given)
        driver_calls.clear()
        found = traced(*given).numpy()
        launches.append([call[0] for call in driver_calls].count("cuLaunchKernel"))
        np.testing.assert_allclose(found, xs[0, :, :32] + xs.sum(0) @ w[8:].T, atol=0.3)
    # Each step rounds its slice, adds its product, and moves on.
    assert launches[1] - launches[0] <= 3


@slow
def test_a_short_scan_is_unrolled_around_its_branches(monkeypatch):
    monkeypatch.undo()
    check(PROGRAMS["branching"], 2)
