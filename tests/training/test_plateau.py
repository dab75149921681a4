"""`ReduceLROnPlateau`: PyTorch's rates, resuming, and traced steps."""

import math
import pickle

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.optim import SGD, ReduceLROnPlateau

METRICS = (1 + np.cumsum(np.random.default_rng(0).normal(0, 0.2, 40))).tolist()
METRICS[7] = math.nan
OPTIONS = [
    {},
    {"patience": 0, "eps": 1e-3},
    {"patience": 1, "factor": 0.5, "cooldown": 2, "min_lr": [0.2, 0.0]},
    {"patience": 2, "threshold": 0.3, "min_lr": 0.5},
    {"patience": 2, "threshold": 0.3, "threshold_mode": "abs"},
    {"mode": "max", "patience": 1, "factor": 0.7, "threshold": 0.2},
    {"mode": "max", "patience": 1, "factor": 0.7, "threshold": 0.2, "threshold_mode": "abs"},
]


def two_groups():
    return SGD([{"params": [hg.Variable(0.0)], "lr": rate} for rate in (1.0, 0.1)], 1.0)


def in_pytorch(options):
    torch = pytest.importorskip("torch")
    opt = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in (1.0, 0.1)])
    return torch.optim.lr_scheduler.ReduceLROnPlateau(opt, **options)


def rates(plateau, metrics):
    seen = []
    for metric in metrics:
        plateau.step(metric)
        seen.append([group["lr"] for group in plateau.optimizer.param_groups])
        assert plateau.get_last_lr() == seen[-1]
    return seen


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_rates_are_pytorch_s(options):
    expected = rates(in_pytorch(options), METRICS)
    assert expected[-1] != expected[0]
    assert rates(ReduceLROnPlateau(two_groups(), **options), METRICS) == expected


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("done", [0, 11, 12])
def test_resuming(options, done, tmp_path):
    pytest.importorskip("safetensors")
    plateau, theirs = ReduceLROnPlateau(two_groups(), **options), in_pytorch(options)
    rates(plateau, METRICS[:done]), rates(theirs, METRICS[:done])
    hg.save(tmp_path / "state", {"opt": plateau.optimizer.state_dict(), "lr": plateau.state_dict()})
    state, resumed = hg.load(tmp_path / "state"), [pickle.loads(pickle.dumps(plateau))]
    for own in state["lr"], theirs.state_dict():
        resumed.append(ReduceLROnPlateau(two_groups()))
        resumed[-1].optimizer.load_state_dict(state["opt"])
        resumed[-1].load_state_dict(own)
    expected = rates(plateau, METRICS[done:])
    for each in resumed:
        assert rates(each, METRICS[done:]) == expected
        assert each.state_dict() == plateau.state_dict()


@pytest.mark.parametrize("wrap", [lambda opt: opt, hg.distributed.DistributedOptimizer])
def test_a_step_is_traced_once_and_uses_the_new_rates(wrap):
    opt = wrap(two_groups())
    plateau = ReduceLROnPlateau(opt, factor=0.5, patience=0)

    @hg.function
    def step():
        opt.step([-1.0, -1.0])
        return hg.ones(())

    for _ in range(5):
        plateau.step(step())
    assert [x.item() for x in opt.params] == pytest.approx([2.875, 0.2875])
    assert step.cache_info()[:2] == (4, 1)


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("metric", [lambda: 1.0, lambda: hg.ones(())], ids=["number", "tensor"])
def test_a_call_inside_a_traced_function_still_counts(metric):
    opt = two_groups()
    plateau = ReduceLROnPlateau(opt, factor=0.5, patience=1)

    @hg.function
    def step():
        opt.step([-1.0, -1.0])
        plateau.step(metric())

    for _ in range(7):
        step()
    assert (opt.params[0].item(), opt.lr) == (4.5, 0.125)


def test_lbfgs_and_a_group_that_is_added():
    lbfgs, opt = hg.optim.LBFGS([hg.Variable(0.0)]), two_groups()
    plateaus = [ReduceLROnPlateau(each, factor=0.5, patience=0) for each in (lbfgs, opt)]
    opt.add_param_group({"params": [hg.Variable(0.0)], "lr": 4.0})
    for plateau in plateaus * 2:
        plateau.step(np.float32([1]))
    assert (lbfgs.lr, plateaus[1].get_last_lr()) == (0.5, [0.5, 0.05, 2.0])


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "least"},
        {"factor": 1},
        {"patience": -1},
        {"threshold": math.nan},
        {"threshold_mode": "both"},
        {"cooldown": 0.5},
        {"min_lr": [0.1]},
        {"eps": "small"},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=f"ReduceLROnPlateau: {next(iter(options))}"):
        ReduceLROnPlateau(two_groups(), **options)


def test_what_is_refused_changes_nothing():
    plateau = ReduceLROnPlateau(opt := two_groups(), patience=0)
    plateau.step(1.0)
    state = plateau.state_dict()
    for metric in [1.0, 2.0], None, "0.5":
        with pytest.raises((TypeError, ValueError), match="the metric"):
            plateau.step(metric)
    for key, value in {"last_epoch": -1, "best": math.nan, "min_lr": [0.0], "other": 1}.items():
        with pytest.raises(ValueError, match=key):
            plateau.load_state_dict(state | {"factor": 0.9, key: value})
    opt.param_groups[1]["lr"] = hg.optim.cosine_decay(0.1, 10)
    for call in lambda: plateau.step(2.0), lambda: ReduceLROnPlateau(opt):
        with pytest.raises(ValueError, match="is a schedule"):
            call()
    assert (plateau.state_dict(), opt.lr) == (state, 1.0)
