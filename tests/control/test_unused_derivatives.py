"""What a Python loop or `if` would not differentiate gives no NaN, whatever its slope is."""

from types import SimpleNamespace

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg


def python_scan(step, carry, xs):
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def python_while(keep_going, body, value):
    while keep_going(value):
        value = body(value)
    return value


PYTHON = SimpleNamespace(
    scan=python_scan, while_loop=python_while, cond=lambda p, a, b, *x: (a if p else b)(*x)
)
ZERO = hg.zeros((), "float64")


def root_outside(m, xs):
    root = hg.sqrt(xs[0]) * xs[1] + 1
    return m.cond(xs[0] > 0, lambda: root * root, lambda: xs[2] ** 3)


def root_in_two_conds(m, xs):
    root = hg.sqrt(xs[0])
    first = m.cond(xs[0] > 0, lambda: hg.sin(root), lambda: xs[1] ** 2)
    return first * m.cond(xs[0] > 1, lambda: root, lambda: xs[2])


def root_from_another_cond(m, xs):
    root, other = m.cond(xs[1] > -1, lambda: (hg.sqrt(xs[0]), xs[1] ** 2), lambda: (xs[1], xs[2]))
    return other * m.cond(xs[0] > 0, lambda: root, lambda: xs[2])


def root_of_a_constant_branch(m, xs):
    return hg.sqrt(m.cond(xs[0] > 0, lambda: xs[0], lambda: ZERO)) * xs[1] + xs[2] ** 2


def root_in_each_step(m, xs):
    def step(c, x):
        return m.cond(x > 0, lambda root: hg.sin(c) + root, lambda _: c * 0.9, hg.sqrt(x)), None

    return m.scan(step, xs[1], xs)[0]


def root_for_the_next_step(m, xs):
    def step(c, x):
        return (m.cond(c[1] > 0, lambda: hg.sin(c[0]) + c[1], lambda: c[0]), hg.sqrt(x)), None

    return m.scan(step, (xs[1], ZERO), xs)[0][0]


def roots_that_a_loop_captures(m, xs):
    small, large = hg.sqrt(xs[0]), hg.sqrt(xs[0] * hg.ones(2000, "float64"))

    def step(c, x):
        return m.cond(xs[0] * x > 0, lambda: c * small + large[7], lambda: hg.sin(c + x)), None

    return m.scan(step, xs[1], xs)[0]


def swapping(m, xs):
    last = m.scan(lambda c, x: ((hg.sqrt(c[1]), hg.sqrt(c[0])), None), (xs[0], xs[1]), xs)[0]
    return last[(len(xs) + 1) % 2]


def rotating_a_constant(m, xs):
    def step(c, x):
        return (hg.sqrt(c[2]), c[0], c[1]), None

    return sum(m.scan(step, (xs[1], ZERO, xs[2]), xs)[0]) ** 2


PROGRAMS = [
    root_outside,
    root_in_two_conds,
    root_from_another_cond,
    root_of_a_constant_branch,
    root_in_each_step,
    root_for_the_next_step,
    roots_that_a_loop_captures,
    swapping,
    rotating_a_constant,
]


def inputs(length):
    """The first has a zero where the root is taken."""
    return [np.array([first, *np.linspace(0.5, 2, length - 1)]) for first in (0.0, 1.5, 0.0)]


def expected(derivative, program, xs):
    found = derivative(lambda xs: program(PYTHON, xs))(xs).numpy()
    assert np.isfinite(found).all()
    return found


def along_ones(f):
    return lambda xs: hg.jvp(f, [xs], [hg.ones_like(xs)])[1]


def under_a_tape(f):
    def gradient(xs):
        with hg.GradientTape() as tape:
            tape.watch(xs := hg.asarray(xs))
            y = f(xs)
        return tape.gradient(y, xs)

    return gradient


@pytest.mark.parametrize("length", [4, 19])
@pytest.mark.parametrize("derivative", [under_a_tape, along_ones])
@pytest.mark.parametrize("program", PROGRAMS)
def test_first_derivatives(program, derivative, length):
    eager = derivative(lambda xs: program(hg, xs))
    traced, wanted = hg.function(eager), [expected(derivative, program, x) for x in inputs(length)]
    for xs, each in zip(inputs(length), wanted, strict=True):
        assert_close(eager(xs), each, 1e-12)
        assert_close(traced(xs), each, 1e-12)
    assert traced.cache_info().hits == 2
    assert_close(hg.vmap(eager)(np.stack(inputs(length))), np.stack(wanted), 1e-12)


@pytest.mark.parametrize("outer", [hg.grad, along_ones])
@pytest.mark.parametrize("inner", [under_a_tape, along_ones])
@pytest.mark.parametrize("program", PROGRAMS)
def test_second_derivatives(program, inner, outer):
    def derivative(f):
        return outer(lambda xs: inner(f)(xs).sum())

    for xs in [*inputs(4)[:2], np.array([0.0, 1, 0.5] * 6)]:
        found = derivative(lambda xs: program(hg, xs))(xs)
        assert_close(found, expected(derivative, program, xs), 1e-12)


def test_a_traced_cond_under_a_tape():
    choose = hg.function(lambda x, root: hg.cond(x > 0, lambda: root, lambda: x * 3))
    slope = under_a_tape(lambda x: choose(x, hg.sqrt(x)))
    assert [slope(x).item() for x in (0.0, 4.0, 0.0)] == [3, 0.25, 3]
    assert choose.cache_info().hits == 2


def test_a_traced_value_whose_tangent_may_not_exist():
    both = hg.function(lambda xs: hg.jvp(lambda xs: root_of_a_constant_branch(hg, xs), [xs], [xs]))
    for _ in range(2):
        assert [x.item() for x in both(np.array([0.0, 1, 3]))] == [9, 18]
    assert both.cache_info().hits == 1


def test_carries_that_swap_in_a_while_loop():
    def f(m, x, count):
        def body(v):
            return v[0] + 1, hg.sqrt(v[2]), hg.sqrt(v[1])

        last = m.while_loop(lambda v: v[0] < count, body, (0, x, ZERO))
        return last[1] + hg.sqrt(last[2])

    for count in range(4):
        found, wanted = (hg.jvp(lambda x: f(m, x, count), [ZERO + 4], [1])[1] for m in (hg, PYTHON))  # noqa: B023
        assert found.item() == pytest.approx(wanted.item())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_only_the_other_branch_uses_stay_as_they_are(dtype):
    table = hg.Variable(hg.ones((3, 2)).astype(dtype))
    with hg.GradientTape() as tape:
        unused, used = (hg.embedding(at, table, sparse=True) for at in (0, 1))
        loss = hg.cond(used[0] > 0, lambda: used, lambda: unused).sum()
    hg.optim.AdamW([table], lr=0.5).step(tape.gradient(loss, [table]))
    assert (table[:, 0] == 1).tolist() == [True, False, True]


ROWS = np.array([[0.0, 4, 9], [1, 2, 3], [0, 0, 1], [5, 1, 2]])  # the odd ones take the branch
AFTER_THE_ROOT = {
    "nothing": lambda y: y,
    "elementwise": lambda y: hg.tanh(y * y + 1) - y,
    "sum": lambda y: y.sum() * hg.ones(3, "float64"),
    "views": lambda y: hg.concat([y[::-1].reshape(3, 1)[1:, 0], y[:1]]),
    "product": lambda y: y @ np.tri(3),
    "gather": lambda y: y[hg.tensor([0, 0, 2])],
}
DOUBLED = hg.register_op("doubled", lambda x: 2 * x, lambda inputs, output, g: 2 * g)
BRANCHES = {
    "registered": DOUBLED,
    "harmless": lambda y: y * y,
    "may fail": lambda y: y * y[(y[0] > 9).astype("int64")],
    "nested": lambda y: hg.cond(y[1] > 1.2, hg.sin, hg.zeros_like, y),
}


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("after", "taken", "derivative"),
    [(after, "harmless", hg.grad) for after in AFTER_THE_ROOT]
    + [("elementwise", taken, d) for taken in BRANCHES for d in (hg.grad, hg.jacfwd, hg.hessian)],
)
def test_a_root_of_zero_outside_the_branch_that_an_example_skips(after, taken, derivative, wrap):
    def example(scale, x, choose):
        y = AFTER_THE_ROOT[after](hg.sqrt(x * scale))
        return choose(x[0] > 0, lambda: BRANCHES[taken](y), lambda: x * scale).sum()

    def looped(scale):
        return sum(example(scale, x, lambda p, a, b: a() if p else b()) for x in hg.tensor(ROWS))

    def mapped(scale):
        return hg.vmap(lambda x: example(scale, x, hg.cond))(hg.tensor(ROWS)).sum()

    def mapped_twice(scale):
        rows = hg.tensor(ROWS).reshape(2, 2, 3)
        return hg.vmap(hg.vmap(lambda x: example(scale, x, hg.cond)))(rows).sum()

    scale = hg.tensor([1.0, 2, 3], "float64")
    expected = derivative(looped)(scale).numpy()
    assert np.isfinite(expected).all()
    for function in mapped, mapped_twice:
        found = wrap(derivative(function))
        for _ in range(2):
            np.testing.assert_allclose(found(scale), expected, 1e-12, 1e-12)


def test_a_shared_root_of_zero_counts_only_if_some_example_takes_its_branch():
    def loss(w, xs):
        root = hg.sqrt(w)
        return hg.vmap(lambda x: hg.cond(x > 0, lambda: root * x, lambda: w * x))(xs).sum()

    assert hg.grad(loss)(0.0, hg.tensor([-1.0, -2])).item() == -3
    assert hg.grad(loss)(0.0, hg.tensor([-1.0, 2])).item() == np.inf


def test_an_example_that_takes_the_branch_keeps_its_nan():
    def square_of_root(x):
        root = hg.sqrt(x[0])
        return hg.cond(x[1] > 0, lambda: root * root, lambda: x[1])

    found = hg.grad(lambda xs: hg.vmap(square_of_root)(xs).sum())(hg.tensor([[0.0, 1], [0, -1]]))
    np.testing.assert_array_equal(found, [[np.nan, 0], [0, 1]])


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["eager", "traced"])
def test_a_variable_of_the_branch_not_taken_gets_zeros_and_decays(wrap):
    used, unused = hg.Variable(1.0), hg.Variable(1.0)
    optimizer = hg.optim.AdamW([used, unused], lr=0.5, weight_decay=1)

    @wrap
    def step(x):
        with hg.GradientTape() as tape:
            loss = hg.cond(x > 0, lambda: used * x, lambda: unused * x)
        optimizer.step(gradients := tape.gradient(loss, optimizer.params))
        return gradients[1]

    assert [step(hg.tensor(2.0)).item() for _ in range(3)] == [0, 0, 0]
    assert unused.item() == 1 / 8
