"""A slice of `python -m fuzz.operator_database`, and checks that it would see a fault."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

import hotgrad as hg  # noqa: E402
from fuzz import operator_database  # noqa: E402
from hotgrad.interop.aten_rules import RULES  # noqa: E402

WITH_CORNERS = "cat clamp_min gather index_select pow sinc xlogy nn.functional.hardswish".split()
WITH_CORNERS += [f"nn.functional.{name}" for name in ("binary_cross_entropy", "celu", "nll_loss")]


@pytest.mark.parametrize("name", sorted({*list(operator_database.OPS)[::12], *WITH_CORNERS}))
def test_a_few_samples(name):
    assert operator_database.check_op(name, limit=3)[1] == []


@pytest.mark.parametrize(
    ("name", "faulty", "says"),
    [
        ("exp", lambda x: hg.exp(hg.clip(x, -50, 50)), "times 100: result 0"),
        ("abs", lambda x: hg.where(x < 0, -x, x), "rounded: gradient 0"),
        ("index_select", lambda x, axis, at: hg.take(x, at, axis), "integers negated: no error"),
    ],
)
def test_a_faulty_rule_is_caught(name, faulty, says, monkeypatch):
    monkeypatch.setitem(RULES, name, RULES[name]._replace(function=faulty))
    assert any(says in line for line in operator_database.check_op(name, limit=3)[1])
