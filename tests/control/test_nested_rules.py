"""Custom gradients inside vmap, loops and branches."""

import numpy as np
import pytest
from test_nesting import both_ways, gradient_of

import hotgrad as hg

UNCHANGED = hg.register_op("unchanged", np.copy)  # a body with it runs in Python


@hg.custom_gradient
def product(a, b):
    return a * b, lambda g: (g * b, g * a)


def test_a_custom_gradient_under_two_vmaps():
    table = hg.vmap(hg.vmap(product, (None, 0)), (0, None))
    by_a, by_b = hg.grad(lambda a, b: table(a, b).sum(), (0, 1))(
        hg.tensor([1.0, 2.0]), hg.tensor([10.0, 20.0])
    )
    assert (by_a.tolist(), by_b.tolist()) == ([30, 30], [3, 3])


def test_a_rule_that_alone_differs_among_the_examples():
    def scaled(w, scale):
        return hg.custom_gradient(lambda w: (w, lambda g: g * scale))(w) * scale

    assert (
        hg.grad(lambda w: hg.vmap(scaled, (None, 0))(w, hg.tensor([1.0, 3.0])).sum())(5.0).item()
        == 10
    )


@both_ways
@pytest.mark.parametrize("as_variable", [False, True])
def test_a_custom_gradient_on_an_outer_tensor_in_a_scan_in_a_cond(wrap, as_variable):
    w = hg.Variable(3.0)

    def f(x):
        outer = w if as_variable else w * 1
        return hg.cond(
            x > 0,
            lambda: hg.scan(
                lambda c, _: (product(c, outer) + product(outer, outer), None), x, length=2
            )[0],
            lambda: x,
        )

    slope = wrap(lambda x: gradient_of(lambda: f(x), w))
    # The result is x w^2 + w^3 + w^2.
    assert [slope(hg.tensor(x)).item() for x in (1.0, 2.0, -1.0)] == [39, 45, 0]


@both_ways
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("tape_is_inside", [False, True])
@pytest.mark.parametrize("factor", ["shared", "own", "inner"])
def test_a_rule_that_closes_over_a_tensor_where_each_example_runs_alone(
    factor, tape_is_inside, order, wrap
):
    xs, ks = np.array([1.0, -2.0, 3.0]), np.array([0.5, 4.0])

    def f(w, x):
        def for_one(k):
            outer = {"own": x, "inner": k * x}.get(factor, w)
            custom = hg.custom_gradient(lambda v: (v, lambda g: g * outer * w))
            return hg.cond(x > 0, lambda: custom(w) + UNCHANGED(hg.ones(())), lambda: w * 0)

        return hg.vmap(for_one)(ks).sum()

    def slope(w):
        if tape_is_inside:
            return hg.vmap(hg.grad(f), (None, 0))(w, xs).sum()
        return hg.grad(lambda w: hg.vmap(f, (None, 0))(w, xs).sum())(w)

    # Two examples take the branch, each for two `ks`. These are the slope at 5, and its own slope.
    wanted = {"shared": (100, 40), "own": (40, 8), "inner": (90, 18)}[factor]
    found = wrap(slope if order == 1 else hg.grad(slope))
    assert [found(hg.tensor(5.0, "float64")).item() for _ in range(2)] == [wanted[order - 1]] * 2


def test_a_callback_in_a_rule_runs_only_for_the_examples_that_take_its_branch():
    seen = []
    noted = hg.register_op("noted_upstream", lambda g: seen.append(g.item()) or g.copy())
    custom = hg.custom_gradient(lambda x: (UNCHANGED(x), lambda g: noted(g)))

    def f(x):
        return hg.cond(x > 0, custom, lambda x: x, x) * hg.stop_gradient(x)

    xs = hg.tensor([1.0, -2.0, 3.0])
    for slope in hg.vmap(hg.grad(f)), hg.grad(lambda xs: hg.vmap(f)(xs).sum()):
        seen.clear()
        assert (slope(xs).tolist(), sorted(seen)) == ([1, -2, 3], [1, 3])


def test_a_rule_that_reads_values_under_vmap_has_no_second_derivative():
    def f(w, x):
        return hg.custom_gradient(lambda w, x: (w * x, lambda g: (g * w.item(), None)))(w, x)

    slope = hg.grad(lambda w: hg.vmap(f, (None, 0))(w, hg.ones(2)).sum())
    assert slope(3.0).item() == 6
    with pytest.raises(TypeError, match="read no values"):
        hg.grad(lambda w: slope(w) * w)(3.0)


def test_a_rule_that_reads_values_in_a_scan():
    clipped = hg.custom_gradient(lambda x: (x, lambda g: np.clip(g.numpy(), -3, 3)))
    assert (
        hg.grad(lambda x: hg.scan(lambda c, _: (clipped(c) * 2, None), x, length=4)[0])(1.0).item()
        == 3
    )


def test_a_rule_in_a_scan_is_told_of_an_unused_output():
    @hg.custom_gradient(materialize=False)
    def pair(x):
        return (x, x), lambda first, second: first * (2 if second is None else 7)

    assert (
        hg.grad(lambda x: hg.scan(lambda c, _: (pair(c)[0], None), x, length=2)[0])(1.0).item() == 4
    )
