"""Dataclasses, mappings, subclasses of containers and registered classes hold tensors."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from assertions import assert_close

import hotgrad as hg


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: object


@dataclasses.dataclass
class Doubling:
    w: object

    def __post_init__(self):
        self.w, self.note = self.w * 2, "kept"


class Named(list):
    def __init__(self, note, items):
        super().__init__(items)
        self.note = note


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Registered:
    def __init__(self, w, note):
        self.w, self.note = w, note


hg.register_structure(Registered, lambda x: ([x.w], x.note), lambda note, w: Registered(*w, note))
Point = collections.namedtuple("Point", "w")

# How to make one around a value, and how to find the value in it.
KINDS = {
    "dataclass with slots": (Frozen, lambda s: s.w),
    "dataclass with __post_init__": (lambda w: Doubling(w / 2), lambda s: s.w),
    "namedtuple": (Point, lambda s: s.w),
    "list subclass": (lambda w: Named("kept", [w]), lambda s: s[0]),
    "tuple subclass": (lambda w: Pair(w, None), lambda s: s[0]),
    "dict with attributes for items": (lambda w: Dotted(w=w), lambda s: s.w),
    "defaultdict": (lambda w: collections.defaultdict(list, w=w), lambda s: s["w"]),
    "OrderedDict": (lambda w: collections.OrderedDict(w=w), lambda s: s["w"]),
    "UserDict": (lambda w: collections.UserDict(w=w), lambda s: s["w"]),
    "ChainMap": (lambda w: collections.ChainMap({}, {"w": w}), lambda s: s["w"]),
    "mapping proxy": (lambda w: types.MappingProxyType({"w": w}), lambda s: s["w"]),
    "registered": (lambda w: Registered(w, "kept"), lambda s: s.w),
}
every_kind = pytest.mark.parametrize(("make", "find"), KINDS.values(), ids=KINDS)


def assert_whole(result, like):
    assert type(result) is type(like)
    for name in ("note", "default_factory"):
        assert getattr(result, name, None) == getattr(like, name, None)


@every_kind
def test_a_gradient_has_the_structure_of_its_argument(make, find):
    given = make(hg.tensor([1.0, 2.0]))
    gradient = hg.grad(lambda s: hg.sum(find(s) ** 2))(given)
    assert_whole(gradient, given)
    assert_close(find(gradient), [2, 4])
    tangent = hg.jvp(lambda s: find(s) ** 2, [given], [make(hg.ones(2))])[1]
    assert_close(tangent, [2, 4])


@every_kind
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("as_data", [hg.tensor, np.float32])
def test_a_traced_function_takes_and_returns_it(make, find, as_data):
    traced = hg.function(lambda s: make(hg.square(find(s))))
    for number in range(3):
        result = traced(given := make(as_data([number, 1.0])))
        assert_whole(result, given)
        assert_close(find(result), [number**2, 1])
    assert traced.cache_info().hits == 2


def test_a_model_that_is_a_dataclass_is_passed_as_it_is():
    @dataclasses.dataclass
    class Model(hg.nn.Module):
        table: np.ndarray

    model = Model(np.ones(2))
    assert all(hg.function(lambda given: given)(model) is model for _ in range(2))


def test_a_custom_gradient_still_counts_a_dataclass_as_one_input():
    scaled = hg.custom_gradient(lambda x, s: (x * s.w[0], lambda g: (g * s.w[1], None)))
    assert_close(hg.grad(lambda x: scaled(x, Frozen((2.0, 5.0))))(1.0), 5)


def test_bad_registrations_are_refused():
    class Careless:
        pass

    with pytest.raises(TypeError, match="register_structure: expected a class"):
        hg.register_structure(Careless(), vars, vars)
    with pytest.raises(ValueError, match="dict cannot be changed"):
        hg.register_structure(dict, vars, vars)
    hg.register_structure(Careless, lambda x: [], vars)
    with pytest.raises(TypeError, match=r"Careless must return \(children, extra\)"):
        hg.identity_n(Careless())
