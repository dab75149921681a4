"""Wrapping a function changes none of its tensors.

Each scenario is a generator that takes the wrapper. What it yields under `hg.function` must be what
it yields as plain code, with no warning.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
import types
import weakref

import numpy as np
import pytest
from small_net import LABELS, Net, X, thrice, train_step

import hotgrad as hg
from hotgrad import nn, optim

SETTINGS = {"scale": 2.0}
SCENARIOS = []
scenario = SCENARIOS.append
pytestmark = pytest.mark.filterwarnings("error")


def frozen(value):
    """Plain data that compares by value and by type."""
    if isinstance(value, hg.Tensor | np.ndarray):
        return str(value.dtype), np.round(np.array(value.tolist(), float), 5).tolist()
    if isinstance(value, dict):
        return type(value), [(repr(key), frozen(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(frozen, value)]
    return value


def run(script, wrap):
    hg.random.seed(0)
    return [frozen(each) for each in script(wrap)]


@scenario
def a_model_that_is_changed(wrap):
    model = Net()
    f = wrap(lambda x: model(x))
    for change in (
        lambda: setattr(model, "head", nn.Linear(4, 3)),
        lambda: setattr(model.dropout, "p", 0.0),
        lambda: model.body.append(nn.Tanh()),
        lambda: setattr(model.head, "bias", None),
        lambda: setattr(model.head, "weight", hg.Variable(hg.ones((3, 4)))),
        lambda: setattr(model, "forward", hg.square),
    ):
        yield thrice(f, X)
        change()
    yield thrice(f, X)


@scenario
def an_optimiser_that_is_replaced(wrap):
    class Trainer:
        @wrap
        def step(self):
            return train_step(self.model, self.opt)

    trainer = Trainer()
    trainer.model = Net()
    for kind in (optim.SGD, optim.Adam, optim.SGD):
        trainer.opt = kind(trainer.model.parameters(), lr=0.1)
        yield thrice(trainer.step)


@scenario
def a_recurrent_weight_with_a_computed_name(wrap):
    lstm = nn.LSTM(2, 2)
    f = wrap(lambda x: lstm(x)[0])
    yield thrice(f, X)
    lstm.weight_hh_l0 = hg.Variable(hg.ones((8, 2)))
    yield thrice(f, X)


@scenario
def a_parameter_that_only_parameters_finds(wrap):
    model = Net()
    f = wrap(lambda: sum(hg.sum(each) for each in model.parameters()))
    yield thrice(f)
    model.extra = [hg.Variable(5.0)]
    yield thrice(f)
    model.extra.append(hg.Variable(7.0))
    yield thrice(f)


def _scaled(x):
    return x * SETTINGS["scale"]


@scenario
def a_helper_s_global(wrap):
    f = wrap(lambda x: _scaled(x) + 1)
    for SETTINGS["scale"] in (2.0, 3.0, 2, 2.0):
        yield thrice(f, X)


@scenario
def captured_arrays(wrap):
    array, holder = np.float32([1, 2]), types.SimpleNamespace(rows=np.eye(2, dtype="f4")[::-1])
    f = wrap(lambda x: x * array + float(array.sum()) + x @ (2 * holder.rows))
    yield thrice(f, X)
    array[1] = 5
    yield thrice(f, X)
    holder.rows[0, 0] = -0.5
    yield thrice(f, X)


class Slotted:
    __slots__ = ("value",)


class Configured:
    value = 1.0

    @property
    def doubled(self):
        return 2 * self.value

    @classmethod
    def tripled(cls):
        return 3 * cls.value


def _holders():
    """Pairs of a function that reads a number, and one that changes it."""
    slotted, local, listed, nested = Slotted(), threading.local(), [0, 1.0], {"a": [{"b": 1.0}]}
    mapping, chain = collections.UserDict(k=1.0), collections.ChainMap({}, {"k": 1.0})
    queue, members, proxied = collections.deque([1.0], 1), {1.0}, {"k": 1.0}
    variable, subclass = contextvars.ContextVar("v", default=1.0), type("Sub", (Configured,), {})
    instance, shadowed, named, target = subclass(), Configured(), Configured(), Configured()
    slotted.value = local.value = named.value = 1.0
    reference, proxy, name = weakref.ref(target), types.MappingProxyType(proxied), "value"
    partial, module = functools.partial(lambda box: box[0], [1.0]), types.ModuleType("settings")
    module.value = 1.0

    def with_default(box=[1.0]):  # noqa: B006
        return box[0]

    return {
        "slot": (lambda: slotted.value, lambda v: setattr(slotted, "value", v)),
        "thread-local": (lambda: local.value, lambda v: setattr(local, "value", v)),
        "list": (lambda: listed[-1], listed.append),
        "length": (lambda: len(listed), listed.append),
        "nested": (lambda: nested["a"][0]["b"], lambda v: nested["a"][0].update(b=v)),
        "missing key": (lambda: nested.get("c", 1.0), lambda v: nested.update(c=v)),
        "UserDict": (lambda: mapping["k"], lambda v: mapping.update(k=v)),
        "ChainMap": (lambda: chain["k"], lambda v: chain.update(k=v)),
        "proxy": (lambda: proxy["k"], lambda v: proxied.update(k=v)),
        "deque": (lambda: queue[0], queue.append),
        "set": (lambda: max(members), members.add),
        "context": (lambda: variable.get(), variable.set),
        "property": (lambda: instance.doubled, lambda v: setattr(subclass, "value", v)),
        "classmethod": (lambda: subclass.tripled(), lambda v: setattr(subclass, "value", v)),
        "shadowed": (lambda: shadowed.value, lambda v: setattr(shadowed, "value", v)),
        "getattr": (lambda: getattr(named, name), lambda v: setattr(named, "value", v)),
        "default": (lambda: getattr(named, "other", 1.0), lambda v: setattr(named, "other", v)),
        "vars": (lambda: vars(named)["value"], lambda v: setattr(named, "value", v)),
        "weakref": (lambda: reference().value, lambda v: setattr(target, "value", v)),
        "partial": (partial, lambda v: partial.args[0].insert(0, v)),
        "module": (lambda: module.value, lambda v: setattr(module, "value", v)),
        "argument's default": (with_default, lambda v: with_default.__defaults__[0].insert(0, v)),
        "environment": (
            lambda: float(os.getenv("HOTGRAD_TEST_VALUE", "1")),
            lambda v: os.environ.update(HOTGRAD_TEST_VALUE=str(v)),
        ),
    }


@pytest.mark.parametrize("kind", _holders())
def test_a_number_is_followed_wherever_it_is_kept(kind, monkeypatch):
    monkeypatch.setenv("HOTGRAD_TEST_VALUE", "1")
    read, change = _holders()[kind]
    traced = hg.function(lambda x: x * read())
    for value in (5.0, 7.0, 9.0):
        assert [y.tolist() for y in thrice(traced, X)] == [(X * read()).tolist()] * 3
        change(value)
    assert traced.cache_info().hits == 6


@scenario
def a_nonlocal_tensor(wrap):
    h = hg.tensor(0.0)

    @wrap
    def advance():
        nonlocal h
        h = h + 1
        return h

    yield thrice(advance), h
    h = hg.tensor(10.0)
    yield thrice(advance), h


@scenario
def a_recurrent_state_in_an_attribute(wrap):
    model = nn.LSTM(2, 3)
    model.state = None

    @wrap
    def feed(x):
        y, model.state = model(x, model.state)
        return y

    for _ in range(2):
        yield thrice(feed, X), model.state
        model.state = None


@scenario
def stores_in_containers(wrap):
    log, latest, pair = [], {}, [hg.zeros(2), hg.ones(2)]

    @wrap
    def f(x):
        log.append((hg.sum(x), "sum"))
        latest["x"], latest["both"] = x, [x * 2, {"x": x}]
        pair[0], pair[1] = pair[1], pair[0] + x

    for number in range(5):
        f(X[0] * number)
        yield log, latest, pair


@scenario
def arguments_that_are_changed(wrap):
    @wrap
    def f(cache, batch):
        cache["total"] = cache["total"] + batch.pop("x")
        batch["y"] = cache["total"] * 2

    for make in (hg.tensor, np.float32):
        cache = {"total": hg.tensor(0.0)}
        for number in range(3):
            f(cache, batch := {"x": make([number])[0:1], "id": np.arange(2)})
            yield cache, batch, type(batch["id"])
            cache["total"] = cache["total"][0]


class Penalised(nn.Module):
    def __init__(self):
        self.w = hg.Variable(3.0)

    def forward(self):
        self.penalty = self.w**2
        return +self.w


@scenario
def a_stored_tensor_is_differentiable(wrap):
    model = Penalised()
    forward = wrap(model.forward)

    def gradient():
        with hg.GradientTape() as tape:
            total = forward() + model.penalty
        return tape.gradient(total, model.w)

    yield thrice(forward), thrice(gradient)
    assert gradient().item() == 7
    yield thrice(wrap(gradient)), model.penalty


@scenario
def freezing_inside_under_an_outer_tape(wrap):
    w = hg.Variable(3.0)

    @wrap
    def f():
        w.trainable = False
        constant = +w
        w.trainable = True
        return constant * w

    for _ in range(3):
        with hg.GradientTape() as tape:
            y = f()
        assert tape.gradient(y, w).item() == 3
        yield f()


@scenario
def one_tensor_in_two_places(wrap):
    captured = hg.tensor(3.0)

    @wrap
    def f(a, b):
        with hg.GradientTape() as tape:
            tape.watch(a)
            y = a * b * captured
        return tape.gradient(y, a)

    x, other = hg.tensor(3.0), hg.tensor(3.0)
    yield [f(*pair) for pair in [(x, other), (x, x), (captured, x), (x, captured)] * 2]
    assert f(x, x).item() == 18


@contextlib.contextmanager
def evaluating(model):
    model.eval()
    try:
        yield
    finally:
        model.train()


@scenario
def cleaning_up_after_an_error(wrap):
    model = Net()

    def with_finally(labels):
        model.eval()
        try:
            return hg.softmax_cross_entropy(model(X), labels)
        finally:
            model.train()

    def with_manager(labels):
        with evaluating(model):
            return hg.softmax_cross_entropy(model(X), labels)

    for f in map(wrap, (with_finally, with_manager)):
        yield thrice(f, LABELS)
        with pytest.raises(ValueError, match="label 5"):
            f(LABELS + 5)
        assert model.dropout.training


@scenario
def an_error_that_is_first_met_in_a_replay(wrap):
    model, count, seen = Net(), hg.Variable(0), []
    opt = optim.Adam(model.parameters())
    noted = hg.register_op(f"noted_{id(wrap)}_{hg.zeros(0).id}", lambda x: (seen.append(1), x)[1])

    @wrap
    def f(index):
        count.assign_add(1)
        loss = noted(train_step(model, opt))
        try:
            return hg.take(X, index, 0) * loss
        except IndexError:
            return -loss

    for index in (0, 1, 7, 0, 7):
        yield f(hg.tensor(index)), count, len(seen), model.state_dict(), hg.random.get_state()


@scenario
def a_store_before_an_error(wrap):
    box = {}

    @wrap
    def f(index):
        box["before"] = index + 1
        box["after"] = hg.take(X, index, 0)

    for index in (0, 1, 7):
        with contextlib.suppress(IndexError):
            f(hg.tensor(index))
        yield box


@scenario
def sparse_gradients_in_and_out(wrap):
    layer = nn.Embedding(4, 2, sparse=True)
    opt = optim.AdamW(layer.parameters(), lr=0.1)

    @wrap
    def gradients(ids):
        with hg.GradientTape() as tape:
            loss = hg.sum(layer(ids) ** 2)
        return tape.gradient(loss, opt.params)

    apply, unused = wrap(opt.step), layer.weight[3].tolist()
    for ids in ([0, 1], [1, 1], [2, 0]):
        apply(gradients(hg.tensor(ids)))
        yield layer.weight
    assert layer.weight[3].tolist() == unused


@dataclasses.dataclass
class Output(collections.OrderedDict):
    loss: object = None
    logits: object = None

    def __post_init__(self):
        self.update(loss=self.loss, logits=self.logits)


@dataclasses.dataclass
class Batch:
    x: object
    scale: float = 1.0


@scenario
def structures_come_back_whole(wrap):
    f = wrap(lambda table, batch: Output(hg.sum(batch.x) * table["missing"], batch.x * batch.scale))
    for number in (1.0, 1.0, 2.0, 2.0):
        table = collections.defaultdict(lambda: 3.0, x=X)
        out = f(table, Batch(hg.tensor(X) + number, number))
        yield out, out.loss, out.logits, table, out.loss is out["loss"]


@scenario
def a_list_that_contains_itself(wrap):
    looped = [X]
    looped += [looped, looped]
    f = wrap(lambda given: (given[1][0] * 2, given))
    yield [(y, same is looped) for y, same in thrice(f, looped)]


@scenario
def keys_that_are_equal_but_not_the_same(wrap):
    f = wrap(lambda table: [x / key for key, x in table.items()])
    for key in (0.0, -0.0, 1, 1.0, True, 0.0):
        yield f({key: hg.tensor(1)}), f({key: hg.tensor(2)})


@scenario
def functions_behind_transforms(wrap):
    scale = 2.0
    cubed = hg.custom_gradient(lambda x: (x**3, lambda g: g * scale))
    sine = hg.register_op(f"sine_{hg.zeros(0).id}", np.sin, lambda x, y, g: g * scale)
    inner = wrap(hg.checkpoint(lambda x: hg.sum(cubed(x) + sine(x) * x * scale)))
    f = wrap(hg.grad(inner))
    for scale in (2.0, 3.0):  # noqa: B007
        yield thrice(f, X), thrice(inner, X)


@scenario
def a_setup_on_first_use(wrap):
    class Lazy(nn.Module):
        table, length = None, 0

        @functools.cached_property
        def offset(self):
            return hg.ones(1)

        def forward(self, x):
            if len(x) > self.length:
                self.table, self.length = hg.arange(len(x)), len(x)
            return x + self.table[: len(x)] + self.offset + remembered(len(x))

    remembered = functools.lru_cache(lambda n: hg.full(n, n))
    f = wrap(Lazy())
    for length in (1, 2, 3, 1, 1, 3, 3):
        yield f(hg.ones(length))


@scenario
def a_constant_that_is_looked_at(wrap):
    lengths = hg.tensor([1, 2])
    f = wrap(lambda x: x[: int(hg.max(lengths))])
    yield thrice(f, X)
    lengths = hg.tensor([1, 1])
    yield thrice(f, X)


@scenario
def a_python_value_that_is_only_stored(wrap):
    holder = types.SimpleNamespace(phase="train")

    @wrap
    def f(x):
        holder.phase = "train"
        return -x

    for _ in range(3):
        yield f(X), holder.phase
        holder.phase = "eval"


@pytest.mark.parametrize("script", SCENARIOS, ids=lambda script: script.__name__)
def test_traced_code_gives_what_plain_code_gives(script):
    made = []

    def tracing(f):
        made.append(hg.function(f))
        return made[-1]

    assert run(script, tracing) == run(script, lambda f: f)
    assert sum(each.cache_info().hits for each in made) > 0
