"""A step that touches one row of a large tensor costs one row, however many there are."""

import numpy as np
import pytest
from assertions import assert_close
from test_control_flow import InPython

import hotgrad as hg
from hotgrad.control import branches, loops, running

WIDTH = 8


def fill(m, rows, ids):
    return m.scan(lambda c, i: (c.at[i].set(hg.sin(rows[i])), i), rows * 0, ids)[0]


def fill_from_the_last_row(m, rows, ids):
    return m.scan(lambda c, i: (c.at[i].set(hg.tanh(c[i - 1] + c[0])), i), rows, ids)[0]


def read_the_old_row(m, rows, ids):
    return m.scan(lambda c, i: (c.at[i].add(1.0).at[0].set(2.0), c[i] * c[1]), rows, ids)[1]


def fill_pairs(m, rows, ids):
    return m.scan(lambda c, i: (c.at[hg.stack([i, i // 2])].set(rows[:2] * rows[i]), i), rows, ids)[
        0
    ]


def fill_elements(m, rows, ids):
    return m.scan(lambda c, i: (c.at[i, i % WIDTH].set(rows[i, 0] ** 2), i), rows, ids)[0]


def look_up(m, rows, ids):
    return m.scan(lambda h, i: (hg.tanh(h + rows[i] * rows[i // 2]), h), rows[0], ids)[1]


def look_up_by_a_carry(m, rows, ids):
    return m.scan(
        lambda c, _: ((c[0] + 1, hg.sin(c[1] + rows[c[0]])), c[1]), (ids[0], rows[0]), ids
    )[1]


def fill_some(m, rows, ids):
    def step(c, i):
        return m.cond(i % 3 > 0, lambda c: c.at[i].set(c[i - 1] + 1), lambda c: c, c), i

    return m.scan(step, rows, ids)[0]


def fill_in_two_loops(m, rows, ids):
    def step(c, i):
        return m.scan(lambda c, j: (c.at[i, j].add(c[i - 1, j]), j), c, ids[:WIDTH])[0], i

    return m.scan(step, rows, ids)[0]


def fill_while(m, rows, ids):
    return m.while_loop(
        lambda v: v[0] < len(ids),
        lambda v: (v[0] + 1, v[1].at[v[0]].set(v[1][v[0] - 1] * 0.5)),
        (ids[0], rows),
    )[1]


TRANSFORMS = {
    "values": lambda f: f,
    "tangents": lambda f: lambda rows: hg.jvp(f, [rows], [hg.cos(rows)])[1],
    "gradient": lambda f: hg.grad(lambda rows: hg.sin(f(rows)).sum()),
}
PROGRAMS = fill, fill_from_the_last_row, read_the_old_row, fill_pairs, fill_elements
LINEAR = [(x, name) for x in (*PROGRAMS, look_up, look_up_by_a_carry) for name in TRANSFORMS]
LINEAR += [(x, "values") for x in (fill_some, fill_in_two_loops, fill_while)]
LINEAR += [(fill_while, "tangents")]
NESTED = [(x, name) for x in (fill_some, fill_in_two_loops) for name in ("tangents", "gradient")]


def run(m, program, transform, count):
    rows = hg.tensor(np.random.default_rng(0).standard_normal((count, WIDTH)))
    found = TRANSFORMS[transform](lambda rows: program(m, rows, hg.arange(count)))(rows)
    assert rows.tolist() == np.random.default_rng(0).standard_normal((count, WIDTH)).tolist()
    return found


@pytest.mark.parametrize(("program", "transform"), LINEAR + NESTED)
def test_it_gives_what_python_does(program, transform):
    assert_close(
        run(hg, program, transform, 20), run(InPython, program, transform, 20).numpy(), 1e-12
    )


@pytest.mark.parametrize(("program", "transform"), LINEAR)
def test_the_work_is_linear(program, transform, monkeypatch):
    """It counts the elements that the launches of the loops' bodies write."""
    sizes, work, make_plan, make_loop = {}, [], running.Plan, loops.Loop

    def counted_plan(lowered):
        # A scatter's first operand is what it reads, and that of a nested loop is its workspace.
        steps = [x for x in lowered.steps if x.op_name not in ("scan", "cond")]
        sizes[plan := make_plan(lowered)] = sum(x.operands[0].size for x in steps)
        return plan

    def counted_loop(plan, in_place, sequences, length, reverse, *condition):
        is_nested = condition or length == WIDTH or length < 0
        work.append(sizes[plan] * (count if is_nested else length))
        return make_loop(plan, in_place, sequences, length, reverse, *condition)

    monkeypatch.setattr(running, "Plan", counted_plan)
    for module in loops, branches:
        monkeypatch.setattr(module, "Loop", counted_loop)
    totals = []
    for count in 500, 2000:
        work.clear()
        run(hg, program, transform, count)
        totals.append(sum(work))
    assert 0 < totals[1] < 4.1 * totals[0]
