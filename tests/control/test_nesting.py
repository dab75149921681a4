"""Where loops and branches meet other features, they give what Python's own would."""

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg

both_ways = pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
short_and_long = pytest.mark.parametrize("steps", [3, 40])


def python_scan(f, carry, xs=None, length=None):
    ys = []
    for x in [None] * length if xs is None else xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, None if ys[0] is None else hg.stack(ys)


def gradient_of(f, source):
    with hg.GradientTape() as tape:
        loss = hg.sum(f())
    return tape.gradient(loss, source)


@both_ways
def test_a_variable_that_only_an_inner_gradient_reads(wrap):
    matrix = hg.Variable([[1.0, 2.0], [3.0, 4.0]])

    def step(c, _):
        return c + hg.jacrev(lambda x: x @ matrix)(c).sum(0), None

    found = wrap(lambda c: gradient_of(lambda: hg.scan(step, c, length=2)[0], matrix))
    for _ in range(2):
        assert found(hg.ones(2)).tolist() == [[2, 2], [2, 2]]


def test_steps_that_follow_the_gradient_of_a_network():
    net = hg.nn.Sequential(hg.nn.Linear(3, 4), hg.nn.Tanh(), hg.nn.Linear(4, 1)).to("float64")

    def found(scan):
        def step(x, _):
            return x - hg.grad(lambda x: net(x).sum())(x), None

        return gradient_of(lambda: scan(step, hg.ones(3, "float64"), length=3)[0], net.parameters())

    *ours, unused = found(hg.scan)
    assert unused is None
    for actual, expected in zip(ours, found(python_scan), strict=False):
        assert_close(actual, expected.numpy(), 1e-12)


def test_a_body_tells_a_variable_from_a_tape_s_earlier_copy():
    w = hg.Variable([2.0])
    pull_back = hg.vjp(lambda x: x * w, hg.ones(1))[1]
    w.assign([5.0])
    assert hg.scan(lambda c, _: (pull_back(c * w)[0], None), hg.ones(1), length=2)[0].item() == 100


def test_vmap_gives_a_variable_s_value():
    w = hg.Variable([1.0])
    results = (
        hg.vmap(lambda x: w, out_axes=None)(hg.ones(2)),
        hg.scan(lambda c, _: (c, None), w, length=2)[0],
    )
    w.assign([7.0])
    assert [x.item() for x in results] == [1, 1]


# Random numbers


def with_jacfwd(x):
    return hg.jacfwd(hg.dropout)(x).sum(0) + hg.random.uniform(4)


def twice(while_loop, body, x):
    return while_loop(lambda v: v[0] < 2, lambda v: (v[0] + 1, body(v[1])), (0, x))[1]


def python_while(keep_going, body, value):
    while keep_going(value):
        value = body(value)
    return value


def nested_whiles(scan, while_loop, x):
    def inner(x):
        return twice(while_loop, lambda x: x + hg.random.uniform(4), x)

    return scan(lambda c, _: (twice(while_loop, inner, c), None), x, length=300)[0]


@both_ways
@pytest.mark.parametrize(
    ("ours", "in_python"),
    [
        (
            lambda x: hg.scan(lambda c, _: (with_jacfwd(c), None), x, length=2)[0],
            lambda x: with_jacfwd(with_jacfwd(x)),
        ),
        (lambda x: hg.cond(x[0] > 0, with_jacfwd, hg.sin, x), with_jacfwd),
        (lambda x: hg.cond(x[0] < 0, with_jacfwd, hg.sin, x), hg.sin),
        (lambda x: twice(hg.while_loop, with_jacfwd, x), lambda x: with_jacfwd(with_jacfwd(x))),
        (
            lambda x: nested_whiles(hg.scan, hg.while_loop, x),
            lambda x: nested_whiles(python_scan, python_while, x),
        ),
    ],
)
def test_draws_are_those_of_python_s_loops(ours, in_python, wrap):
    def drawn(f):
        hg.random.seed(3)
        return [f(hg.ones(4)).tolist() for _ in range(3)], hg.random.get_state().tolist()

    assert drawn(wrap(ours)) == drawn(in_python)


def test_a_gradient_has_its_own_example_s_mask_in_a_branch():
    def kept(x):
        return hg.cond(x[0] > 0, lambda: hg.dropout(x[np.arange(64)]), lambda: hg.dropout(x))

    def both(x):
        y, pull_back = hg.vjp(kept, x)
        return y, pull_back(x)[0]

    y, pulled = hg.vmap(both)(np.array([[1.0], [-1.0], [1.0]]) * np.ones(64))
    assert y.tolist() == pulled.tolist()
    assert len({tuple(row) for row in abs(y).tolist()}) == 3


# Registered ops

seen = []


def _inverse(x):
    seen.append(x.tolist())
    return np.linalg.inv(x)


def _noisy(x):
    seen.append(factor := len(seen) + 2.0)
    return x * factor


inverse = hg.register_op("noted_inverse", _inverse, lambda _, y, g: -y.T @ g @ y.T)
noisy = hg.register_op("noted_noise", _noisy, lambda inputs, y, g: g * y / inputs[0])


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.clear()


@both_ways
def test_a_registered_op_sees_each_real_value_once(wrap):
    f = wrap(lambda xs: hg.scan(lambda c, x: (c + inverse(x), None), hg.zeros((1, 1)), xs)[0])
    for _ in range(3):
        assert f(hg.tensor([[[2.0]], [[4.0]]])).item() == 0.75
    assert seen == [[[2]], [[4]]] * 3


@both_ways
def test_a_registered_op_runs_only_in_the_branch_that_is_taken(wrap):
    f = wrap(lambda x: hg.cond(x[0, 0] != 0, lambda: inverse(x)[0, 0], lambda: 9.0))
    found = [f(hg.tensor(np.full((1, 1), x))) for x in (0.0, 2.0, 4.0, 0.0, 0.0, 8.0)]
    assert [(y.item(), y.dtype) for y in found] == [
        (y, "float64") for y in (9, 0.5, 0.25, 9, 9, 0.125)
    ]
    assert seen == [[[2]], [[4]], [[8]]]


def test_a_replay_that_takes_another_path_changes_nothing_twice():
    count = hg.Variable(0.0)

    @hg.function
    def f(x):
        count.assign(count + 1)
        return hg.while_loop(lambda x: x < 100, noisy, noisy(x))

    for start, expected in (10.0, [2, 3, 4]), (1.0, [2, 3, 4, 5]), (60.0, [2]), (10.0, [2, 3, 4]):
        seen.clear()
        assert f(hg.tensor(start)).item() == start * np.prod(expected)
        assert seen == expected
    assert (count.item(), f.cache_info().misses) == (4, 1)


def test_a_registered_op_does_not_run_again_for_the_gradient():
    value, slope = hg.value_and_grad(
        lambda x: hg.scan(lambda c, _: (noisy(c), None), x, length=3)[0]
    )(1.0)
    assert (value.item(), slope.item(), seen) == (24, 24, [2, 3, 4])


def test_under_vmap_a_registered_op_runs_for_each_example_of_a_shared_input():
    assert hg.vmap(lambda x: x + noisy(1.0))(hg.zeros(3)).tolist() == [2, 3, 4]


def test_under_vmap_a_registered_op_sees_only_the_examples_that_reach_it():
    def f(x, w):
        return hg.cond(x != 0, lambda: inverse((x * w)[None, None])[0, 0], lambda: x * w)

    by_x, by_w = hg.vmap(hg.grad(f, (0, 1)), (0, None))(hg.tensor([1.0, 0.0, 2.0]), 2.0)
    assert (by_x.tolist(), by_w.tolist()) == ([-0.5, 2, -0.125], [-0.25, 0, -0.125])
    assert seen == [[[2]], [[4]]]


def test_a_registered_op_with_nothing_to_run_on():
    none = hg.ones((0, 7, 7))
    assert hg.scan(lambda c, x: (c @ inverse(x), None), hg.eye(7), none)[0].sum().item() == 7
    for call in (
        lambda: hg.scan(lambda c, x: (c, inverse(x)), 0, none)[1],
        lambda: hg.vmap(inverse)(none),
    ):
        inverse(hg.eye(2))
        with pytest.raises(TypeError, match="nothing to run noted_inverse on"):
            call()
        inverse(hg.eye(7))
        assert call().shape == (0, 7, 7)
    assert len(seen) == 4


def test_a_body_with_a_registered_op_cannot_assign_either():
    w = hg.Variable(1.0)
    with pytest.raises(TypeError, match="cannot change a Variable"):
        hg.scan(lambda c, _: (c, w.assign(noisy(c))), 1.0, length=1)
    assert w.item() == 1


# Gradients that are absent, sparse or narrow


@short_and_long
@pytest.mark.parametrize(
    "step",
    [
        lambda c, x: ((c[0] + x, hg.sqrt(x)), c[0]),  # the second is never used
        lambda c, x: ((c[0] + c[1], hg.sqrt(x)), c[0]),  # its last value is not
        lambda c, x: ((c[0] + hg.sqrt(c[1]), x + 1), c[0]),  # it starts as a constant zero
    ],
)
@pytest.mark.parametrize(
    "derivative", [hg.grad, hg.jacfwd, hg.hessian, lambda f: hg.jacfwd(hg.grad(f))]
)
def test_a_carry_with_an_infinite_slope_that_does_not_count(step, derivative, steps):
    def found(scan):
        return derivative(lambda xs: scan(step, (xs[0], np.float64(0)), xs)[0][0] ** 2)(
            np.arange(steps)[::-1] / 9
        )

    expected = found(python_scan).numpy()
    assert np.isfinite(expected).all()
    assert_close(found(hg.scan), expected, 1e-12)


def test_a_while_loop_that_starts_from_a_constant_zero():
    def f(x, count):
        return hg.while_loop(
            lambda v: v[0] < count, lambda v: (v[0] + 1, hg.sqrt(v[1]) + x), (0, 0.0)
        )[1]

    assert [hg.jacfwd(f)(4.0, count).item() for count in range(3)] == [0, 1, 1.25]


def scanned(table, ids):
    return hg.scan(lambda c, i: (c + table(i), None), hg.zeros(2), ids)[0]


def in_a_carry(table, ids):
    def step(carry, i):
        return (carry[0] + hg.embedding(i, carry[1], sparse=True), carry[1]), None

    return hg.scan(step, (hg.zeros(2), table.weight), ids)[0][0]


def in_branches(table, ids):
    return hg.vmap(lambda i: hg.cond(i < 50, table, lambda i: hg.zeros(2), i))(
        hg.concat([ids, ids + 50])
    )


@both_ways
@pytest.mark.parametrize("looked_up", [scanned, in_a_carry, in_branches])
def test_a_sparse_embedding_moves_only_the_rows_that_were_used(looked_up, wrap):
    table = hg.nn.Embedding(100, 2, sparse=True)
    optimizer, before = hg.optim.AdamW(table.parameters(), 0.1), table.weight.numpy().copy()
    step = wrap(
        lambda ids: optimizer.step([gradient_of(lambda: looked_up(table, ids), table.weight)])
    )
    step(hg.tensor([3, 7, 3]))
    step(hg.tensor([3, 9, 9]))
    assert np.flatnonzero((table.weight.numpy() != before).any(1)).tolist() == [3, 7, 9]


def passed_on(w, use):
    return hg.scan(
        lambda c, _: ((c[0] + use(c[1]).sum().astype("float32"), c[1]), None), (0.0, w), length=1000
    )[0][0]


REPEATS = {
    "python": lambda w, use: hg.stack([use(w) for _ in range(1000)]),
    "traced calls": lambda w, use: hg.stack([f(w) for f in [hg.function(use)] * 1000]),
    "scan": lambda w, use: hg.scan(lambda c, x: (c, use(w * x)), 0, hg.ones(1000, "bfloat16"))[1],
    "carry": passed_on,
    "vmap": lambda w, use: hg.vmap(lambda x: hg.cond(x > 0, use, use, w))(hg.ones(1000)),
}
USES = {
    "sum": lambda w: w + 1,
    "float32": lambda w: w * hg.ones(()),
    "product": lambda w: hg.ones((1, len(w)), "bfloat16") @ w,
    "slices": lambda w: hg.concat([w[:1], w[1:]]),
    "gather": lambda w: w[np.arange(len(w))],
}


@pytest.mark.parametrize("rows", [2, 600])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("repeat", REPEATS)
def test_a_bfloat16_gradient_is_rounded_once(repeat, use, rows):
    w = hg.Variable(hg.ones((rows, 2), "bfloat16"))
    found = gradient_of(lambda: REPEATS[repeat](w, USES[use]), w)
    assert found.dtype == "bfloat16"
    assert (found == 1000).all()


# Branches and updates


def until_100(x):
    return hg.while_loop(lambda x: x < 100, lambda x: 2 * x, x)


@both_ways
def test_an_example_never_enters_a_loop_that_it_would_not_leave(wrap):
    doubled = wrap(hg.vmap(lambda x: hg.cond(x > 0, until_100, lambda x: x, x)))
    repeated = wrap(
        hg.vmap(lambda x: hg.while_loop(lambda x: x > 0, lambda x: until_100(x) - 128, x))
    )
    for _ in range(2):
        assert doubled(hg.tensor([1.0, 0.0])).tolist() == [128, 0]
        assert repeated(hg.tensor([1.0, 0.0, 130.0])).tolist() == [0, 0, 0]
    assert doubled(hg.zeros(0)).shape == (0,)


@pytest.mark.parametrize("ids", [[0, 1, 0], [[0, 0], [1, 2]]])
def test_a_traced_scan_that_multiplies_in_place_under_a_tape(ids):
    traced = hg.function(
        lambda x, ids: hg.scan(lambda c, i: (c.at[i].multiply(2.0), None), x, ids)[0]
    )
    for _ in range(3):
        slope = hg.grad(lambda x: traced(x, hg.tensor(ids)).sum())(hg.ones(3))
        assert slope.tolist() == (2 ** np.bincount(np.ravel(ids), minlength=3)).tolist()


@short_and_long
def test_a_body_with_no_results_still_checks_its_indices(steps):
    def check(i):
        hg.take(hg.ones(3), i)

    with pytest.raises(IndexError, match="index 9"):
        hg.scan(lambda c, i: (c, check(i)), 0, hg.full(steps, 9))
    with pytest.raises(IndexError, match="index 9"):
        hg.scan(lambda c, i: (c, hg.cond(i > 0, check, lambda i: None, i)), 0, hg.full(steps, 9))
    assert hg.cond(False, check, lambda i: None, 9) is None


def sorted_in_a_cond(x):
    return hg.cond(x[0] > 0, lambda: hg.sort(x * x), lambda: x)


@both_ways
@pytest.mark.parametrize("block", [hg.checkpoint, lambda f: hg.checkpoint(hg.checkpoint(f))])
@pytest.mark.parametrize("whole", [lambda x: x, lambda x: x[:], lambda x: x[[2, 0, 1]]])
def test_a_checkpoint_around_a_gradient_with_a_term_made_in_python(whole, block, wrap):
    """The checkpoint keeps that term, so the next one must not be added to it in place."""
    slope = hg.grad(lambda x: hg.sin(whole(x)).sum() + sorted_in_a_cond(x).sum())
    found = wrap(hg.grad(lambda x: block(lambda x: hg.sin(slope(x)))(x).sum()))
    x = np.array([0.9, -0.4, 0.6])
    for _ in range(2):
        assert_close(found(hg.tensor(x)), np.cos(np.cos(x) + 2 * x) * (2 - np.sin(x)), 1e-12)
