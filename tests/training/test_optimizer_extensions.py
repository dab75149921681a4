"""Subclasses of Optimizer, added groups, PyTorch's states, L-BFGS, averages and one cycle."""

import copy
import pickle
import warnings

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import optim

torch = pytest.importorskip("torch")
both_ways = pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
pytestmark = pytest.mark.filterwarnings("error")


def values(seed, size=5):
    return np.random.default_rng(seed).standard_normal(size)


def step_in_pytorch(optimizer, seed, count=None):
    for at, param in enumerate(x for group in optimizer.param_groups for x in group["params"]):
        param.grad = torch.tensor(values(seed + at)) if count is None or at < count else None
    optimizer.step()


class Adagrad(optim.Optimizer):
    moments = ("sum",)

    def __init__(self, params, lr, lr_decay):
        super().__init__(params, {"lr": lr, "lr_decay": lr_decay})

    def update(self, param, grad, moments, options):
        moments["sum"] += grad * grad
        rate = options["lr"] / (1 + (options["step"] - 1) * options["lr_decay"])
        return param - rate * grad / (hg.sqrt(moments["sum"]) + 1e-10)


@both_ways
def test_a_subclass_follows_changed_options_and_saves_its_state(wrap):
    ours, theirs = hg.Variable(values(0)), torch.tensor(values(0))
    mine, other = Adagrad([ours], 0.1, 0.5), torch.optim.Adagrad([theirs], 0.1, 0.5)
    step = wrap(lambda g: mine.step([g]))
    for seed in range(9):
        if seed in (3, 5):
            mine.lr = other.param_groups[0]["lr"] = 0.01 * seed
        if seed == 6:
            mine.param_groups[0]["lr_decay"] = other.param_groups[0]["lr_decay"] = 0.1
        step(values(seed))
        step_in_pytorch(other, seed)
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    assert wrap is not hg.function or step.cache_info().misses == 2
    fresh = Adagrad([hg.Variable(ours)], 1, 1)
    fresh.load_state_dict(mine.state_dict())
    for each in fresh, mine:
        each.step([values(9)])
    np.testing.assert_array_equal(fresh.params[0], ours)


def test_a_faulty_update_changes_nothing(monkeypatch):
    weights = [hg.Variable(values(0)), hg.Variable(values(1, 3))]
    optimizer = Adagrad(weights, 0.1, 0)
    monkeypatch.setattr(Adagrad, "update", lambda *_: hg.ones(5))
    with pytest.raises(ValueError, match=r"Adagrad.update: expected a tensor of shape \(3,\)"):
        optimizer.step([values(0), values(1, 3)])
    np.testing.assert_array_equal(weights[0], values(0))
    assert optimizer.state_dict()["steps"] == 0


@both_ways
def test_a_group_that_is_added_later(wrap):
    ours, theirs = ([make(values(at)) for at in range(2)] for make in (hg.Variable, torch.tensor))
    mine, other = optim.Adam(ours[:1], 0.1), torch.optim.Adam(theirs[:1], 0.1)
    step = wrap(lambda gradients: mine.step(gradients[: len(mine.params)]))
    for seed in range(6):
        if seed == 3:
            with pytest.raises(ValueError, match="given twice"):
                mine.add_param_group({"params": ours})
            mine.add_param_group({"params": ours[1], "weight_decay": 0.5})
            other.add_param_group({"params": theirs[1], "weight_decay": 0.5})
        step([values(seed), values(seed + 1)])
        step_in_pytorch(other, seed)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_run_carries_on_from_pytorch_s_state(name, options):
    theirs = [torch.tensor(values(at)) for at in range(2)]
    other = getattr(torch.optim, name)(theirs, lr=0.03, **options)
    for seed in range(3):
        step_in_pytorch(other, seed, count=1)  # the second has no state yet
    ours = [hg.Variable(each.numpy()) for each in theirs]
    mine = getattr(optim, name)(ours, **options)
    mine.load_state_dict(other.state_dict())
    for seed in range(3, 6):
        mine.step([values(seed), values(seed + 1)])
        step_in_pytorch(other, seed)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "says"),
    [
        ("AdamW", {}, "another optimiser"),
        ("SGD", {}, "another"),
        ("Adam", {"maximize": True}, "maximize"),
    ],
)
def test_a_state_of_pytorch_s_that_means_something_else(name, options, says):
    state = getattr(torch.optim, name)([torch.ones(5)], **options).state_dict()
    with pytest.raises(ValueError, match=says):
        optim.Adam([hg.Variable(values(0))]).load_state_dict(state)


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_takes_pytorch_s_steps_and_its_state():
    options = {"lr": 0.2, "max_iter": 4, "history_size": 3}
    ours, theirs = hg.Variable(values(0) / 4), torch.tensor(values(0) / 4, requires_grad=True)
    mine, other = optim.LBFGS([ours], **options), torch.optim.LBFGS([theirs], **options)

    def closure():
        other.zero_grad()
        (loss := rosenbrock(theirs)).backward()
        return loss.detach()

    for step in range(4):
        state = other.state_dict() if step == 2 else mine.state_dict()
        mine = optim.LBFGS([ours], **options)
        mine.load_state_dict(copy.deepcopy(state))
        loss = mine.step(lambda: rosenbrock(ours))
        assert loss.item() == pytest.approx(other.step(closure).item(), rel=1e-9)
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-8)


@both_ways
def test_lbfgs_with_a_line_search_finds_the_minimum(wrap):
    x = hg.Variable(np.array([-1.2, 1.0, -0.5, 2.0]))
    optimizer = optim.LBFGS(
        [x], max_iter=100, tolerance_change=1e-14, line_search_fn="strong_wolfe"
    )
    optimizer.step(wrap(lambda: rosenbrock(x)))
    np.testing.assert_allclose(x, 1, atol=1e-5)


def test_a_closure_that_raises_leaves_lbfgs_as_it_was():
    x, losses = hg.Variable(values(0)), iter([rosenbrock] * 3)
    optimizer = optim.LBFGS([x])
    with pytest.raises(StopIteration):
        optimizer.step(lambda: next(losses)(x))
    np.testing.assert_array_equal(x, values(0))
    assert optimizer.state_dict()["iterations"] == 0


@both_ways
def test_moving_averages(wrap):
    weight, expected = hg.Variable(values(0)), values(0)
    ema = optim.EMA([weight], 0.9)
    update = wrap(ema.update)
    for seed in range(1, 5):
        weight.assign(values(seed))
        update()
        expected = 0.9 * expected + 0.1 * values(seed)
    fresh = optim.EMA([weight], 0.9)
    fresh.load_state_dict(ema.state_dict())
    with fresh.applied():
        np.testing.assert_allclose(weight, expected, rtol=1e-12)
    np.testing.assert_array_equal(weight, values(4))


@pytest.mark.parametrize(
    "options", [{}, {"pct_start": 0.15, "div_factor": 4, "final_div_factor": 9}]
)
def test_one_cycle_has_pytorch_s_rates(options):
    schedule = pickle.loads(pickle.dumps(optim.one_cycle(0.5, 37, **options)))
    optimizer = torch.optim.SGD([torch.ones(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 37, **options)
    for step in range(37):
        assert schedule(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        theirs.step()
    assert schedule(1000) == schedule(36)


def slow_average(dtype="float32"):
    weight = hg.Variable([1.0, -3.0], dtype=dtype)
    ema = optim.EMA([weight], 0.99999)
    weight.assign([1.004, -3.016])
    return ema


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slow_average_converges(dtype):
    ema = slow_average(dtype)
    update, start = hg.function(ema.update), ema.averages[0].numpy()
    for _ in range(50_000):
        update()
    target = ema.params[0].numpy().astype(float)
    np.testing.assert_allclose(ema.averages[0], target + (start - target) * 0.99999**50_000, 1e-7)


def test_a_slow_average_resumes_to_the_same_bits():
    unbroken, broken = slow_average(), slow_average()
    for _ in range(10):
        unbroken.update(), broken.update()
        state, broken = broken.state_dict(), slow_average()
        broken.load_state_dict(state)
    assert broken.averages[0].tolist() == unbroken.averages[0].tolist() != [1, -3]


def test_an_average_that_is_replaced_owes_nothing():
    for replace in (
        lambda ema: ema.load_state_dict({"0": [1e-9, 0.0]}),  # a state of 0.2.0
        lambda ema: ema.averages[0].assign([1e-9, 0.0]),
    ):
        ema = slow_average()
        ema.update()
        replace(ema)
        ema.params[0].assign(ema.averages[0])
        ema.update()
        assert ema.averages[0].tolist() == np.float32([1e-9, 0]).tolist()


@pytest.mark.parametrize("kind", [hg.nn.BatchNorm2d, hg.nn.InstanceNorm2d])
@pytest.mark.parametrize(
    ("dtype", "momentum", "start"), [("bfloat16", 0.1, 0.5), ("float32", 1e-5, 0.99999)]
)
def test_running_statistics_reach_their_targets(kind, dtype, momentum, start):
    layer = kind(1, momentum=momentum, track_running_stats=True).to(dtype)
    layer.running_mean.assign([3 * start])
    layer.running_var.assign([2 / start])
    for _ in range(200):
        layer(hg.tensor([[[[2.0, 4.0]]]]))
    assert (layer.running_mean.item(), layer.running_var.item()) == (3, 2)


def test_a_state_that_had_a_schedule_warns_an_optimiser_without_one():
    params, schedule = [hg.Variable(1.0)], optim.cosine_decay(0.1, 10)
    theirs = torch.optim.SGD([torch.ones(())], 0.1)
    torch.optim.lr_scheduler.StepLR(theirs, 5)
    for state in optim.SGD(params, schedule).state_dict(), theirs.state_dict():
        with pytest.warns(UserWarning, match="saved with a learning rate schedule") as seen:
            optim.SGD(params, 0.1).load_state_dict(state)
        assert seen[0].filename == __file__
        with warnings.catch_warnings(action="error"):
            optim.SGD(params, schedule).load_state_dict(state)
            optim.SGD(params, 0.1).load_state_dict(optim.SGD(params, 0.2).state_dict())


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("decay", [0.0, 0.9, 0.9999])
def test_an_average_follows_a_moving_weight_to_its_last_places(dtype, decay):
    walk = hg.tensor(4 + np.random.default_rng(0).normal(0, 0.01, (300, 20)).cumsum(0), dtype=dtype)
    weight = hg.Variable(walk[0])
    averages = hg.optim.EMA([weight], decay)
    exact = walk.astype("float64").numpy()
    expected = exact[0].astype(np.longdouble)
    for row, values in zip(walk, exact, strict=True):
        weight.assign(row)
        averages.update()
        expected += (values - expected) * (1 - decay)
    found = averages.averages[0].numpy()
    np.testing.assert_allclose(found, expected.astype(float), 1e-14 if dtype == "float64" else 2e-7)


@pytest.mark.parametrize("wrap", [lambda function: function, hg.function], ids=["eager", "traced"])
def test_an_average_in_any_layout_leaves_earlier_reads_alone(wrap, thread_counts):
    start, target = np.random.default_rng(0).normal(size=(2, 301, 403)).astype("float32")
    for _ in thread_counts:
        weight = hg.Variable(start)
        ema = optim.EMA([weight], 0.75)
        ema.averages[0].assign(hg.asarray(start.repeat(2, 1))[:, ::2])
        weight.assign(hg.asarray(target.T.copy()).T)
        update, seen = wrap(ema.update), []
        for _ in range(3):
            update()
            seen.append(ema.state_dict()["0"])
        for steps, found in enumerate(seen, start=1):
            np.testing.assert_allclose(found, target + (start - target) * 0.75**steps, 0, 1e-6)
