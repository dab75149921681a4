"""A call that a released version took is still taken, and means the same."""

import inspect
import re
from inspect import Parameter
from pathlib import Path

import pytest
from interface import interface

import hotgrad as hg

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def parsed(parameters):
    return list(inspect.signature(eval(f"lambda {parameters[1:-1]}: None")).parameters.values())


def breaks(released, present):
    """How a parameter list fails to take the calls that the released one took."""
    old, new = parsed(released), parsed(present)
    by_name, kept = {each.name: each for each in new}, []
    for place, was in enumerate(old):
        if was.kind in VARIADIC:
            now = next((each for each in new if each.kind == was.kind), None)
        elif was.kind == Parameter.KEYWORD_ONLY:
            now = by_name.get(was.name)
        else:
            now = new[place] if place < len(new) else None
        kept.append(now)
        has_name = was.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} is gone, or is passed in another way"
        elif has_name and now.name != was.name:
            yield f"{was.name} has moved, or has another name"
        elif was.default is not was.empty and repr(now.default) != repr(was.default):
            yield f"{was.name} has another default"
    for now in new:
        if now not in kept and now.default is now.empty and now.kind not in VARIADIC:
            yield f"{now.name} is new, and has no default"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_keeps_its_parameters(release):
    present, faults = interface(), []
    for line in release.read_text("utf-8").splitlines():
        name, bracket, rest = line.partition("(")
        if name not in present:
            faults.append(f"{name} is gone")
        elif bracket:
            faults += [f"{name}: {fault}" for fault in breaks(bracket + rest, present[name])]
    assert faults == []


@pytest.mark.parametrize(
    ("present", "count"),
    [
        ("(x, axis=0, *, keep=False)", 0),
        ("(x, axis=0, keep=False, more=1, **options)", 0),
        ("(y, axis=0, *, keep=False)", 1),
        ("(x, axis=1, *, keep=False)", 1),
        ("(x, *, axis=0, keep=False)", 1),
        ("(x, /, axis=0, *, keep=False)", 1),
        ("(x, axis=0)", 1),
        ("(x, axis=0, *, keep=False, needed)", 1),
    ],
)
def test_a_break_is_told_from_an_addition(present, count):
    assert len([*breaks("(x, axis=0, *, keep=False)", present)]) == count


def test_a_name_that_was_free_can_still_be_registered(monkeypatch):
    monkeypatch.setattr("hotgrad.autodiff.custom._registered", {})
    released = (Path(__file__).parent / "0.1.0.txt").read_text()
    new = [name for name in hg.__all__ if not re.search(rf"^hotgrad\.{name}\b", released, re.M)]
    assert "sinh" in new
    for name in new:
        assert hg.register_op(name, lambda x: x + 1)([1.0]).tolist() == [2]
