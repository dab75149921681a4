"""Small independent launches that share one job."""

import numpy as np
import pytest

import hotgrad as hg
from benchmarks.cases import networks
from benchmarks.frameworks import hotgrad_side
from hotgrad.tracing import replay

pytestmark = pytest.mark.filterwarnings("error")
SIDE = 48


def matrices(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, SIDE, SIDE)) / SIDE**0.5


def groups_run(function, *args):
    with hg.profile() as profile:
        function(*args)
    return sum(row.calls for row in profile.totals() if row.name == replay.GROUP_NAME)


def random_program(seed, count):
    """Many short runs of small ops that cross now and then, with large ones between them."""
    rng = np.random.default_rng(seed)
    targets, others = rng.integers(count, size=(2, 120))
    others = np.where(rng.random(120) < 0.2, others, targets)
    kinds = rng.choice(5, 120, p=[0.3, 0.25, 0.25, 0.15, 0.05])
    return tuple(zip(kinds.tolist(), targets.tolist(), others.tolist(), strict=True))


def run_program(program, xp, values):
    values = list(values)
    for kind, target, other in program:
        values[target] = [
            lambda x, y: x @ y.T,
            lambda x, y: xp.tanh(x) + y,
            lambda x, y: x * 0.5 - xp.mean(y, axis=0),
            lambda x, y: -x.T,
            lambda x, y: xp.mean(x[:, :, None] * y, axis=1) + x,
        ][kind](values[target], values[other])
    return values


def test_random_programs(thread_counts):
    given = matrices(24)
    programs = [random_program(seed, len(given)) for seed in range(12)]
    traced = [hg.function(lambda xs, p=p: run_program(p, hg, xs)) for p in programs]
    tensors = [hg.tensor(x) for x in given]

    def results():
        return np.array([[x.numpy() for x in each(tensors)] for each in traced])

    results()
    runs = [results() for _ in thread_counts]
    np.testing.assert_allclose(runs[0], [run_program(p, np, given) for p in programs], 1e-9, 1e-9)
    assert len({run.tobytes() for run in runs}) == 1
    assert sum(groups_run(each, tensors) for each in traced) >= len(traced)


def test_launches_that_depend_on_each_other_are_no_group():
    @hg.function
    def power(x):
        y = x
        for _ in range(30):
            y = y @ x
        return y

    x = hg.tensor(matrices(1)[0])
    power(x)
    assert groups_run(power, x) == 0


def test_a_failure_comes_after_the_assignments_before_it_and_before_the_later_ones():
    start = matrices(16)
    variables = [hg.Variable(x) for x in start]

    @hg.function
    def step(x, index):
        for variable in variables[:8]:
            variable.assign(variable @ x)
        picked = x[index]
        for variable in variables[8:]:
            variable.assign(variable @ x)
        return picked

    x = hg.tensor(2 * np.eye(SIDE))
    step(x, hg.tensor([0]))
    assert groups_run(step, x, hg.tensor([1])) == 2
    with pytest.raises(IndexError):
        step(x, hg.tensor([SIDE]))
    np.testing.assert_array_equal([each.numpy() for each in variables[:8]], 8 * start[:8])
    np.testing.assert_array_equal([each.numpy() for each in variables[8:]], 4 * start[8:])


def test_a_launch_reads_a_variable_before_the_optimiser_changes_it():
    start = matrices(8)
    variables, ones = [hg.Variable(x) for x in start], hg.ones((SIDE, SIDE), "float64")
    optimizer = hg.optim.SGD(variables, lr=1.0)

    @hg.function
    def step():
        squares = [variable @ variable for variable in variables]
        optimizer.step([ones] * len(variables))
        return squares

    step(), step()
    assert groups_run(step) == 1
    np.testing.assert_allclose([x.numpy() for x in step()], (start - 3) @ (start - 3), 1e-12)


def test_a_loop_s_body_may_have_a_group(thread_counts):
    start, x = matrices(8), matrices(1, 1)[0]
    for _ in thread_counts:
        last, _ = hg.scan(
            lambda carries, x: ([each @ x for each in carries], None),
            [hg.tensor(each) for each in start],
            hg.tensor(np.stack([x] * 3)),
        )
        np.testing.assert_allclose([each.numpy() for each in last], start @ x @ x @ x, 1e-9, 1e-12)


def test_groups_do_not_change_the_bits_of_training(thread_counts, monkeypatch):
    sizes = networks.Mobile(batch=8, side=32, classes=10)
    runs = []
    for _ in thread_counts:
        step = hotgrad_side.network_step(sizes, traced=True)
        runs.append([step() for _ in range(4)])
    assert groups_run(step) >= 2
    monkeypatch.setattr(replay, "group_small_launches", lambda steps, _: (steps, {}))
    step = hotgrad_side.network_step(sizes, traced=True)
    assert all(run == runs[0] for run in [*runs, [step() for _ in range(4)]])
    assert groups_run(step) == 0
