"""scan, cond and while_loop, beside the same code written with Python's `for`, `if` and `while`."""

import re
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from assertions import assert_close
from numpy_device import NumPyDevice
from python_loops import InPython

import hotgrad as hg
from hotgrad.control import fission
from hotgrad.core.structure import flatten

RNG = np.random.default_rng(0)
W, XS = hg.tensor(RNG.standard_normal((3, 3)) / 2), hg.tensor(RNG.standard_normal((5, 3)))


def recurrence(m, w, xs, reverse=False):
    def step(carry, x):
        count, (h, previous) = carry["count"], carry["state"]
        new = hg.tanh(h @ w + x * hg.cos(w[0])) + previous / 2
        return {"count": count + 1, "state": (new, h)}, new[:2] * count.astype("float64")

    last, ys = m.scan(step, {"count": hg.tensor(0), "state": (xs[0], w[1])}, xs, reverse=reverse)
    return hg.sum(last["state"][0] ** 2) + hg.sum(hg.sin(ys))


def nested(m, w, xs):
    def outer(h, x):
        total, ys = m.scan(lambda total, row: (total * hg.sin(row @ h), total), x[0], w)
        return hg.tanh(ys + x), total

    return hg.sum(m.scan(outer, w[0], xs)[1])


def branching(m, w, xs):
    def step(h, x):
        # Each branch would give NaN where it is not taken.
        y = m.cond(x[0] > 0, lambda h: hg.sqrt(x[0]) * h @ w, lambda h: hg.log(-x[0]) + h, h)
        return hg.sin(y), y

    return hg.sum(m.scan(step, w[0], xs)[1] ** 2)


def calling_back(m, w, xs):
    return hg.sum(m.scan(lambda h, x: (hg.sort(hg.sin(h @ w + x)), h * x), w[0], xs)[1])


def with_a_gradient_inside(m, w, xs):
    def step(h, x):
        return h - 0.1 * hg.grad(lambda h: hg.sum(hg.sin(h @ w) * x))(h), hg.vmap(hg.sum)(w * h)

    return hg.sum(m.scan(step, w[0], xs)[1] ** 2)


@hg.custom_gradient
def halved_gradient(x):
    y = hg.sin(x)
    return y, lambda g: g * y / 2


def with_a_custom_rule(m, w, xs):
    return hg.sum(m.scan(lambda h, x: (halved_gradient(h @ w + x), h), w[0], xs)[0])


def growing(m, w, xs):
    def body(value):
        return value[0] + 1, value[1] * 1.3 + hg.sin(value[1] @ w) / 9

    return hg.sum(m.while_loop(lambda v: hg.sum(v[1] ** 2) < 20, body, (hg.tensor(0), xs[0]))[1])


def looped(f, w, xs):
    return hg.stack([f(w, xs * scale) for scale in (1.0, -0.5, 2.0)])


def mapped(f, w, xs):
    return hg.vmap(lambda scale: f(w, xs * scale))(np.array([1.0, -0.5, 2.0]))


def gradients(f):
    return hg.grad(f, (0, 1))


def tangent(f):
    return lambda w, xs: hg.jvp(f, (w, xs), (hg.cos(w), hg.sin(xs)))[1]


def squared(derivatives):
    return lambda w, xs: sum(hg.sum(x**2) for x in derivatives(w, xs))


FORWARD = {
    "values": lambda f, over: f,
    "tangents": lambda f, over: tangent(f),
    "second tangents": lambda f, over: tangent(tangent(f)),
    "mapped": lambda f, over: lambda w, xs: over(f, w, xs),
    "mapped tangents": lambda f, over: lambda w, xs: over(tangent(f), w, xs),
    "jacfwd": lambda f, over: hg.jacfwd(f),
}
REVERSE = {
    "gradients": lambda f, over: gradients(f),
    "second order": lambda f, over: gradients(squared(gradients(f))),
    "third order": lambda f, over: tangent(gradients(squared(gradients(f)))),
    "mapped gradients": lambda f, over: lambda w, xs: over(hg.grad(f), w, xs),
    "gradients of mapped": lambda f, over: gradients(lambda w, xs: hg.sum(over(f, w, xs))),
    "hessian": lambda f, over: hg.hessian(f),
}
SCANS = {
    "recurrence": recurrence,
    "reverse": lambda *arguments: recurrence(*arguments, reverse=True),
    "nested": nested,
    "branching": branching,
    "calling back": calling_back,
    "gradient inside": with_a_gradient_inside,
    "custom rule": with_a_custom_rule,
}


def assert_same(actual, expected):
    for ours, theirs in zip(flatten("", actual)[0], flatten("", expected)[0], strict=True):
        assert np.isfinite(theirs.numpy()).all()
        assert_close(ours, theirs.numpy(), 1e-9)


def check(program, transform):
    expected = transform(lambda w, xs: program(InPython, w, xs), looped)(W, XS)
    ours = transform(lambda w, xs: program(hg, w, xs), mapped)
    assert_same(ours(W, XS), expected)
    return ours, expected


@pytest.mark.parametrize("transform", FORWARD | REVERSE)
@pytest.mark.parametrize("program", SCANS)
def test_scan_and_cond_under_each_transform(program, transform):
    check(SCANS[program], (FORWARD | REVERSE)[transform])


@pytest.mark.parametrize("most", [3, 1024])
@pytest.mark.parametrize("transform", FORWARD | REVERSE)
@pytest.mark.parametrize("program", SCANS)
def test_with_ops_taken_out_of_the_loop(program, transform, most, monkeypatch):
    monkeypatch.setattr(fission, "FEWEST_STEPS", 1)
    monkeypatch.setattr(fission, "MOST_PER_STEP", most)
    check(SCANS[program], (FORWARD | REVERSE)[transform])


def test_only_what_waits_for_a_carry_stays_in_a_long_loop():
    def program(m, xs):
        return m.scan(lambda c, x: (hg.tanh(c + hg.exp(x)), hg.sin(c) * x), xs[0], xs)

    xs = hg.tensor(RNG.standard_normal((40, 3)))
    assert_same(program(hg, xs), program(InPython, xs))
    listing = repr(hg.function(partial(program, hg)).graph(xs))
    assert re.findall(r"exp|scan|add|tanh|sin", listing) == ["exp", "scan", "add", "tanh", "sin"]


@pytest.mark.parametrize("transform", FORWARD)
def test_while_loop_under_each_transform(transform):
    check(growing, FORWARD[transform])


@pytest.mark.parametrize("program", [*SCANS, "while"])
def test_a_trace_replays_it_on_other_data(program):
    transform = FORWARD["tangents"] if program == "while" else REVERSE["gradients"]
    ours, expected = check(SCANS.get(program, growing), transform)
    traced = hg.function(ours)
    for _ in range(2):
        traced(W * 0.7, XS[::-1] * 1.5)
    assert_same(traced(W, XS), expected)
    assert traced.cache_info().hits


FIRST_LOOP = """
import typing_extensions, hotgrad as hg
total = hg.function(lambda xs: hg.scan(lambda c, x: (c + x, None), xs[0], xs)[0])
assert [total(hg.ones(3)).item() for _ in range(2)] == [4, 4] and total.cache_info().hits == 1
"""


def test_a_process_s_first_loop_is_traced_though_typing_is_patched():
    pytest.importorskip("typing_extensions")
    subprocess.run([sys.executable, "-c", FIRST_LOOP], check=True)


def test_a_traced_loop_under_a_tape():
    traced = hg.function(lambda w, xs: recurrence(hg, w, xs))
    for _ in range(3):
        assert_same(gradients(traced)(W, XS), gradients(lambda *x: recurrence(InPython, *x))(W, XS))


@pytest.mark.parametrize("program", [recurrence, branching, growing])
def test_on_another_device(program):
    device = NumPyDevice()
    result = program(hg, W.to(device), XS.to(device))
    assert result.device is device
    assert_same(result, program(InPython, W, XS))


def test_the_body_s_python_runs_once_and_the_loop_is_one_op():
    calls = []

    def step(total, _):
        calls.append(total.shape)
        return total + 1, None

    assert hg.scan(step, 0, length=10_001)[0].item() == 10_001
    assert calls == [()]
    listing = repr(hg.function(lambda xs: hg.scan(lambda c, x: (c + x, c), xs[0], xs)).graph(XS))
    assert listing.count("add") == listing.count("scan {") == 1


def test_a_module_s_variables_get_their_gradients():
    cell = hg.nn.Linear(3, 3).to("float64")

    def found(m):
        with hg.GradientTape() as tape:
            loss = hg.sum(m.scan(lambda h, x: (hg.tanh(cell(h) + x), h), XS[0], XS)[0])
        return tape.gradient(loss, cell.parameters())

    assert_same(found(hg), found(InPython))


def test_a_scan_draws_what_a_python_loop_would():
    def noisy(m):
        def loss(w):
            def step(h, x):
                return hg.dropout(h @ w + x, 0.3) + hg.random.normal(3, dtype="float64"), h

            return hg.sum(m.scan(step, w[0], XS)[0])

        hg.random.seed(5)
        return hg.value_and_grad(loss)(W), hg.random.uniform(2, dtype="float64")

    assert_same(noisy(hg), noisy(InPython))


def test_each_step_and_example_of_a_while_loop_draws_anew():
    def throws_until_a_six(_):
        def throw(value):
            return value[0] + 1, hg.random.randint((), low=1, high=7)

        return hg.while_loop(lambda value: value[1] != 6, throw, (0, 0))[0]

    hg.random.seed(0)
    assert hg.vmap(throws_until_a_six)(hg.zeros(4000)).numpy().mean() == pytest.approx(6, abs=0.4)


def test_no_steps():
    last, ys = hg.scan(lambda c, x: (c + x, [c, None]), XS[0], XS[:0])
    assert (last.tolist(), ys[0].shape, ys[1]) == (XS[0].tolist(), (0, 3), None)
    assert hg.while_loop(lambda i: i < 0, lambda i: i + hg.take(XS, 99).astype(int), 3).item() == 3
    slope = hg.grad(lambda x: hg.scan(lambda c, _: (c * hg.log(x - 2), c), x, length=0)[0])(2.0)
    assert slope.item() == 1


def test_only_the_branch_that_is_taken_can_raise():
    def safely(i):
        return hg.cond(i < 5, lambda: hg.take(XS[:, 0], i), lambda: 0.0)

    assert hg.vmap(safely)(np.array([1, 9])).tolist() == [XS[1, 0].item(), 0]
    with pytest.raises(IndexError, match="take: index -9"):
        hg.scan(lambda c, i: (c + safely(i), None), np.float64(0), hg.tensor([1, 9, -9]))


@pytest.mark.posix
def test_an_endless_loop_can_be_interrupted():
    usual = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt):
            hg.while_loop(lambda x: x == x, hg.sin, 1.0)
    finally:
        signal.signal(signal.SIGALRM, usual)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: hg.scan(lambda c, x: (c + x, c), 0.0, XS), TypeError, r"float64 of shape \(3,\)"),
        (lambda: hg.scan(lambda c, x: ((c, c), c), 0.0, XS), ValueError, "structure of the next"),
        (lambda: hg.scan(lambda c, x: c, 0.0, XS), TypeError, r"return \(carry, y\)"),
        (lambda: hg.scan(lambda c, x: (c, c), 0.0), ValueError, "one length"),
        (lambda: hg.scan(lambda c, x: (c, c), 0.0, XS, length=2), ValueError, r"\[2, 5\]"),
        (lambda: hg.scan(lambda c, x: (c, c), 0.0, 1.0), ValueError, "no axis"),
        (lambda: hg.scan(lambda c, x: (c, c.item()), 0.0, XS), TypeError, "no values"),
        (
            lambda: hg.scan(lambda c, x: (c, hg.Variable(1.0).assign(2.0)), 0.0, XS),
            TypeError,
            "Variable",
        ),
        (lambda: hg.cond(XS > 0, hg.exp, hg.exp, 1.0), TypeError, "one boolean"),
        (lambda: hg.cond(True, hg.exp, hg.sum, XS), TypeError, "result of if_false"),
        (lambda: hg.cond(True, 1, 2), TypeError, "expected a function"),
        (lambda: hg.while_loop(hg.exp, hg.exp, 1.0), TypeError, "one boolean"),
        (lambda: hg.grad(lambda w: growing(hg, w, XS * w[0, 0]))(W), TypeError, "no reverse-mode"),
    ],
)
def test_bad_input(call, error, says):
    with pytest.raises(error, match=says):
        call()
