"""A traced function may itself set and read the rate, a mode and `trainable`."""

import pytest
from assertions import assert_close

import hotgrad as hg


@pytest.fixture(params=["traced", "nested", "on a device"])
def setting(request):
    """How to trace, and a weight of 1 with its optimiser."""
    device = hg.devices.LoggingDevice() if request.param == "on a device" else None
    w = hg.Variable(hg.tensor(1.0, device=device))
    nested = request.param == "nested"
    return lambda f: hg.function(hg.function(f) if nested else f), w, hg.optim.SGD([w], 0.1)


def unkept_calls(w):
    """The first step on a device makes the optimiser's count there, so its trace is not kept."""
    return int(w.device != "cpu")


def test_a_rate_that_is_an_argument(setting):
    trace, w, opt = setting

    @trace
    def step(rate):
        opt.lr = rate
        opt.step([1.0])

    for rate in (0.1, 0.2, 0.1, 0.2, 0.1):
        step(rate)
    assert_close(w, 0.3)
    assert (opt.lr, step.cache_info().currsize) == (0.1, 2)
    assert step.cache_info().misses == 2 + unkept_calls(w)


def test_two_rates_in_one_call(setting):
    trace, w, opt = setting

    @trace
    def step():
        opt.step([1.0])
        opt.lr = 0.01
        opt.step([1.0])
        opt.lr = 0.2

    for _ in range(4):
        step()
    assert_close(w, 1 - 0.1 - 3 * 0.2 - 4 * 0.01)


@pytest.mark.filterwarnings("ignore:halve runs eagerly")
def test_a_rate_that_is_read(setting):
    trace, w, opt = setting

    @trace
    def halve():
        w.assign_sub(opt.lr)
        opt.lr /= 2

    with pytest.warns(RuntimeWarning, match="changes SGD.rate, which it also reads"):
        halve(), halve(), halve()
    opt.lr = 0.1
    halve()
    assert_close(w, 1 - 0.1 - 0.05 - 0.025 - 0.1)
    assert opt.lr == 0.05


def test_a_mode_that_is_set_and_set_back(setting):
    trace, w, _ = setting
    dropout = hg.nn.Dropout(1.0)

    @trace
    def evaluate():
        y = dropout.eval()(w)
        dropout.train()
        return y

    for mode in (True, True, False):
        dropout.train(mode)
        assert_close(evaluate(), 1)
        assert dropout.training
    assert evaluate.cache_info().misses == 1


def test_a_weight_that_is_frozen_between_calls(setting):
    trace, w, opt = setting

    @trace
    def step():
        w.trainable = True
        with hg.GradientTape() as tape:
            y = w * w
        opt.step(tape.gradient(y, [w]))
        w.trainable = False

    for _ in range(3):
        step()
    assert_close(w, 0.8**3)
    assert (w.trainable, step.cache_info().currsize) == (False, 1)
    assert step.cache_info().misses == 1 + unkept_calls(w)
