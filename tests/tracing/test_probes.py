"""Wherever a function keeps its state, and however it reads that, it gives what eager code gives.

A probe is a few lines that define `read()`, which gives a number, and `change(v)`. Those in
REPLAYED must be replayed between changes. Those in EAGER must run eagerly, with one warning.
"""

import inspect
import sys
import types
import warnings

import pytest

import hotgrad as hg
from hotgrad.tracing import budget

PRELUDE = """
import abc, array, builtins, collections, contextlib, copy, ctypes, dataclasses, datetime, decimal
import enum, fractions, functools, heapq, importlib, io, itertools, json, logging, math, operator
import os, pathlib, pickle, queue, random, re, sys, threading, time, types, typing, weakref
import numpy as np
import hotgrad as hg
from functools import partial
from operator import attrgetter, itemgetter, methodcaller

class Box:
    pass

def change(v):
    box.value = cell[0] = v

box, cell, name, ONE = Box(), [1.0], "value", hg.ones(())
box.value = 1.0
"""

REPLAYED = {
    # What the bytecode seems to say
    "len, mapped": """
        rows = [[1], [2, 3]]
        read, change = lambda: sum(map(len, rows)), lambda v: rows[1].append(v)""",
    "len, as a key": """
        rows = [[1], [2, 3]]
        read, change = lambda: max(rows, key=len)[-1], lambda v: rows[1].append(v)""",
    "len, in a choice": "read = lambda: (sum if name else len)(cell)",
    "len, redefined": "len = sum; read = lambda: len(cell)",
    "len, as an attribute": "box.len = sum; read = lambda: box.len(cell)",
    "isinstance, redefined": "isinstance = lambda a, b: b[0]; read = lambda: isinstance(box, cell)",
    "a key in a choice": """
        table = {"a": 1.0, "b": 1.0}
        read, change = lambda: table["a" if name else "b"], lambda v: table.update(a=v)""",
    "a size that is no size": "box.size = cell; read = lambda: box.size[0]",
    "a file that is no file": """
        def first(file): return file[0]
        read = lambda: first(file=cell) if name else print()""",
    "the text of a namespace, beside a print": """
        settings = types.SimpleNamespace(size="")
        def read():
            print(end="")
            return len(str(settings))
        change = lambda v: setattr(settings, "size", "x" * int(v))""",
    "an array as a recurrent layer's weight": """
        layer = hg.nn.LSTM(1, 1)
        for each in layer.parameters(): each.assign(hg.ones_like(each))
        read = lambda: layer(hg.ones((1, 1, 1)))[0][0, 0, 0]
        change = lambda v: vars(layer).update(bias_hh_l0=np.full(4, -v, np.float32))
        change(0)""",
    "a later branch": """
        def read():
            if cell[0] > 4:
                return box.value
            return 0.5""",
    "a handler": """
        def read():
            try:
                return {}[name]
            except KeyError:
                return box.value""",
    "a generator": """
        def values():
            yield 1.0
            yield box.value
        read = lambda: sum(values())""",
    "an error that is thrown into a generator": """
        def values():
            try:
                yield
            except KeyError:
                yield box.value
        def read():
            next(running := values())
            found = running.throw(KeyError())
            return found + cell[0]""",
    "a closure's closure": """
        def make(kept):
            return lambda: (lambda: sum(kept[i] for i in range(1)))()
        read = make(cell)""",
    "a class pattern": """
        Box.__match_args__ = ("value",)
        def read():
            match box:
                case Box(found): return found""",
    # Names that hotgrad or Python also use
    "_training": """
        box._training = 1.0
        read, change = lambda: box._training, lambda v: setattr(box, "_training", v)""",
    "_training, added later": """
        read = lambda: getattr(box, "_training", 1)
        change = lambda v: setattr(box, "_training", v)""",
    "a layer's _training": """
        layer = hg.nn.ReLU()
        read, change = lambda: 1 + layer._training, lambda v: layer.train(not layer.training)""",
    **{
        f"a package named {package}": f"""
            module = types.ModuleType("{package}")
            exec("value = 1.0\\ndef read(): return value", vars(module))
            read, change = module.read, lambda v: setattr(module, "value", v)"""
        for package in ("code", "queue.tools", "logging", "test")
    },
    # Where the walk must get to
    "a layer as a key": """
        layer = hg.nn.Dropout(0.0); table = {layer: 1}
        read, change = lambda: sum(x.p for x in table), lambda v: setattr(layer, "p", v)""",
    "an object in a key": "table = {(0, box): 1}; read = lambda: next(iter(table))[1].value",
    "a weak key": """
        table = weakref.WeakKeyDictionary({box: 1.0})
        read, change = lambda: table[box], lambda v: table.update({box: v})""",
    "an object in a set": "boxes = {box}; read = lambda: sum(x.value for x in boxes)",
    "a view of a dict": "view = {0: box}.values(); read = lambda: [*view][0].value",
    "a named tuple": "p = collections.namedtuple('P', 'a')(cell); read = lambda: p.a[0]",
    "an enum's value": "Kind = enum.Enum('Kind', {'A': cell}); read = lambda: Kind.A.value[0]",
    "a member of an enum": """
        Kind = enum.IntEnum('Kind', 'A B C D E F G H I'); box.kind = Kind.A
        read, change = lambda: int(box.kind), lambda v: setattr(box, "kind", Kind(v))""",
    "a number with attributes": """
        @dataclasses.dataclass(init=False)
        class Rate(float): pass
        box.rate = Rate(1)
        read, change = lambda: float(box.rate), lambda v: setattr(box, "rate", Rate(v))""",
    "a metaclass": """
        class Meta(type): value = 1.0
        class Kind(metaclass=Meta): pass
        read, change = lambda: Kind.value, lambda v: setattr(Meta, "value", v)""",
    "a descriptor": """
        class Field:
            def __get__(self, owner, kind): return self.kept[0]
        field = Box.field = Field(); field.kept = cell
        read = lambda: box.field""",
    "an operator that is replaced": """
        def change(v): Box.__float__ = eval(f"lambda self: {v}")
        class Box:
            def __float__(self): return 1.0
        box = Box(); read = lambda: float(box)""",
    "a function's attribute": """
        def read(): return getattr(read, "value", 1.0)
        change = lambda v: setattr(read, "value", v)""",
    "a function's default": """
        def read(value=1.0): return value
        change = lambda v: setattr(read, "__defaults__", (v,))""",
    "a default factory": """
        table = collections.defaultdict(partial(sum, cell))
        read = lambda: table.default_factory()""",
    "a cached object": "get = functools.cache(lambda: box); read = lambda: get().value",
    "a cached object, of a few": """
        get = functools.lru_cache(2)(lambda key: Box()); get(0).value = 1.0
        read, change = lambda: get(0).value, lambda v: setattr(get(0), "value", v)""",
    "a cache that is cleared": """
        get = functools.lru_cache(lambda: hg.tensor(cell[0]))
        def change(v): cell[0] = v; get.cache_clear(); get()
        read = get""",
    "a builtin of the user's": """
        __builtins__ = {**vars(builtins), "value": 1.0}
        read, change = lambda: value, lambda v: __builtins__.update(value=v)""",
    "an import": """
        module = sys.modules["probed"]; module.value = 1.0
        def read():
            from probed import value
            return value
        change = lambda v: setattr(module, "value", v)""",
    "a gradient that is a method": """
        Box.rule = lambda self, x, y, g: g * self.value
        op = hg.register_op(f"probe_{hg.zeros(0).id}", np.copy, box.rule)
        read = lambda: hg.grad(op)(ONE)""",
    "a list of layers that is filled": """
        model = hg.nn.Module(); model.extra = []
        read = lambda: len(model.parameters())
        change = lambda v: model.extra.append(hg.Variable(v))""",
    "a number that becomes a parameter": """
        model = hg.nn.Module(); model.w = 1.0
        read = lambda: sum(model.parameters(), ONE)
        change = lambda v: setattr(model, "w", hg.Variable(v))""",
    "parameters in a UserDict": """
        model = hg.nn.Module(); model.table = collections.UserDict()
        read = lambda: len(model.parameters())
        change = lambda v: model.table.update({v: hg.Variable(v)})""",
    "two names for one object": """
        first, second = types.SimpleNamespace(), types.SimpleNamespace()
        def change(v):
            global second
            second = types.SimpleNamespace() if second is first else first
        read = lambda: 1 + (first is second)""",
    # Reads that happen in compiled code
    "attrgetter": "get = attrgetter('value'); read = lambda: get(box)",
    "attrgetter, made inside": "get = attrgetter; read = lambda: get(name)(box)",
    "attrgetter, as a property": "Box.kept = property(attrgetter(name)); read = lambda: box.kept",
    "attrgetter, in a partial": "read = partial(attrgetter('value'), box)",
    "itemgetter": "get = itemgetter(0); read = lambda: get(cell)",
    "methodcaller": "call = methodcaller('get', 0, cell); read = lambda: call({})[0]",
    "getattr, renamed": "get = getattr; read = lambda: get(box, name)",
    "getattr, in a partial": "read = partial(getattr, box, name)",
    "getattr, mapped": "read = lambda: sum(map(getattr, [box], [name]))",
    "getattr of a sum": "tail = 'ue'; read = lambda: getattr(box, 'val' + tail)",
    "__getattribute__": "read = lambda: object.__getattribute__(box, name)",
    "a renaming __getattribute__": """
        class Renaming:
            def __getattribute__(self, key): return super().__getattribute__(key.lower())
        box = Renaming(); box.value = 1.0
        read = lambda: box.VALUE""",
    "a template": "read = lambda: float('{0.value}'.format(box))",
    "a template in a variable": "text = '{b.value}'; read = lambda: float(text.format(b=box))",
    "namespaces that are compared": """
        box, other = types.SimpleNamespace(value=1.0), types.SimpleNamespace(value=5.0)
        read = lambda: 1 + (box == other)""",
    "a namespace as text": """
        box = types.SimpleNamespace(value=1.0)
        read = lambda: float(f"{box}"[-4:-1])""",
    "a tuple of classes": """
        read = lambda: 1 + isinstance(name, box.kinds)
        change = lambda v: setattr(box, "kinds", (str if v == 5 else int,)); change(1)""",
    "an average's decay": """
        w = hg.Variable(0.0); average = hg.optim.EMA([w], decay=0.5)
        def read():
            w.assign_add(1); average.update()
            with average.applied(): return +w
        change = lambda v: setattr(average, "decay", v / 10)""",
    "a bound method of a list": "read = partial(cell.__getitem__, 0)",
    "a computed name in a module": """
        module = types.ModuleType("installed"); module.__file__ = "site-packages/installed.py"
        module.value = 1.0
        read, change = lambda: getattr(module, name), lambda v: setattr(module, "value", v)""",
    "a polynomial": """
        p = np.polynomial.Polynomial([1.0])
        read, change = lambda: p(0.0), lambda v: p.coef.fill(v)""",
    "a byte array": """
        data = bytearray(1)
        read, change = lambda: data[0], lambda v: data.__setitem__(0, int(v))""",
    # Reads that happen in Python's library
    "an event": """
        event = threading.Event()
        read = lambda: 1 + event.is_set()
        change = lambda v: event.clear() if v == 7 else event.set()""",
    "a fraction": """
        box.part = fractions.Fraction(1)
        read = lambda: float(box.part)
        change = lambda v: setattr(box, "part", fractions.Fraction(v))""",
    "a path": """
        def change(v): box.path = pathlib.PurePath(str(v)); box.path.name
        change(1); read = lambda: float(box.path.name)""",
    "a copy": "read = lambda: copy.copy(box).value",
    "a deep copy": "read = lambda: copy.deepcopy(cell)[0]",
    "asdict": """
        box = dataclasses.make_dataclass("Config", ["value"])(1.0)
        read = lambda: dataclasses.asdict(box)["value"]""",
    "a dataclass's repr": """
        box = dataclasses.make_dataclass("Config", ["value"])(1.0)
        read = lambda: float(repr(box)[-4:-1])""",
    "replace": """
        box = dataclasses.make_dataclass("Config", ["value", "other"])(1.0, 2)
        read = lambda: dataclasses.replace(box, other=3).value""",
    "singledispatch": """
        get = functools.singledispatch(lambda x: x.value); get(box)
        read = lambda: get(box)""",
    "argparse": "import argparse; box = argparse.Namespace(value=1.0); read = lambda: box.value",
    "errstate": """
        def read():
            with np.errstate(all="ignore"): return np.float64(1) / box.value""",
    "a pattern": "read = lambda: float(re.match(r'[0-9]+', str(box.value)).group())",
    "a heap": "read = lambda: heapq.nlargest(1, cell)[0]",
    "a counter": "read = lambda: collections.Counter(cell).most_common(1)[0][0]",
    "a context manager": """
        @contextlib.contextmanager
        def opened(): yield box.value
        def read():
            with opened() as value, contextlib.nullcontext(): return value""",
    # What does no harm
    "pure functions": """
        read = lambda: math.sqrt(np.add.reduce(np.float32(cell))) + sys.float_info.epsilon""",
    "limits of a dtype": "read = lambda: box.value + np.finfo(np.float32).eps + np.r_[1, 2].sum()",
    "annotations": """
        def read():
            def inner(x: typing.Optional[list[float]]) -> int | float: return x[0]
            return typing.cast(float, inner(cell))""",
    "hotgrad's random beside NumPy": "read = lambda: box.value * np.pi + hg.random.normal(())",
    "a clock in a branch not taken": """
        def read():
            if not name:
                return time.time()
            return box.value""",
    "a test for an unknown class": """
        read = lambda: box.value + isinstance(box, (io.FileIO, datetime.date))""",
    "an op by a computed name": """
        box.lock, name = threading.Lock(), "square"
        read = lambda: getattr(hg, name)(box.value)""",
    "an unknown object that is not read": "box.lock = threading.Lock(); read = lambda: box.value",
    "print to a stream": """
        box.log = io.StringIO()
        def read():
            print("tracing", file=sys.stderr)
            print("tracing", box.value, file=box.log, flush=True)
            return box.value""",
    **{
        question: f"""
            log, parent = logging.getLogger("probe.levels.child"), logging.getLogger("probe.levels")
            read, change = lambda: 1 + {question}, lambda v: parent.setLevel(int(v))
            change(1)"""
        for question in (
            "log.isEnabledFor(2)",
            "log.getEffectiveLevel()",
            "logging.getLogger('probe.levels').level",
            "parent.level",
        )
    },
    "a class that is registered with an ABC": """
        class Kind(abc.ABC): pass
        read, change = lambda: 1 + isinstance(box, Kind), lambda v: Kind.register(Box)""",
    "a protocol's method": """
        @typing.runtime_checkable
        class Scaled(typing.Protocol):
            def scale(self): ...
        read, change = lambda: 1 + isinstance(box, Scaled), lambda v: setattr(box, "scale", id)""",
    "logging": """
        box.log = logging.getLogger("probe")
        read = lambda: box.log.info("%s", box) or logging.debug("tracing") or getattr(box, name)""",
}

_RANDOM = "random.seed(0); np.random.seed(0); "
_TICKS = "ticks = itertools.count(); "
_FILE = "path = pathlib.Path('value'); change = lambda v: path.write_text(str(v)); change(1); "
_LOG = "log = io.StringIO(); observe = log.getvalue; "
_SEEN = "seen = []; observe = lambda: len(set(seen)) > 8; "
EAGER = {
    # Random numbers, behind every kind of call
    "a partial": _RANDOM + "read = partial(random.random)",
    "a partial, made inside": _RANDOM + "read = lambda: partial(random.random)()",
    "starmap": _RANDOM + "read = lambda: sum(itertools.starmap(random.random, [()]))",
    "iter with a sentinel": _RANDOM + "read = lambda: next(iter(random.random, None))",
    "a default factory": _RANDOM + "read = lambda: collections.defaultdict(random.random)[0]",
    "an operator": _RANDOM + "Box.__float__ = random.random; read = lambda: float(box)",
    "a static method": _RANDOM
    + "Box.draw = staticmethod(random.random); read = lambda: box.draw()",
    "a computed name": _RANDOM + "name = 'rand'; read = lambda: getattr(np.random, name)()",
    "NumPy, in a variable": _RANDOM + "\ndef read(xp=np): return xp.random.rand()",
    "NumPy, imported inside": _RANDOM
    + "\ndef read():\n from numpy.random import rand\n return rand()",
    "a shuffle": _RANDOM + "read = lambda: random.sample(range(99), 1)[0]",
    "a ufunc of the user's": _TICKS
    + "f = np.frompyfunc(partial(next, ticks), 1, 1); read = lambda: f(0)",
    "vectorize": _TICKS + "f = np.vectorize(partial(next, ticks), 'd'); read = lambda: f(0)",
    # The clock and the system
    **{
        clock: _SEEN + f"read = lambda: seen.append({clock}) or 1"
        for clock in (
            "time.perf_counter_ns()",
            "os.urandom(8)",
            "sum(map(time.clock_gettime_ns, [0]))" if sys.platform == "linux" else "time.time_ns()",
            "importlib.import_module('time').perf_counter_ns()",
            "__import__('time').perf_counter_ns()",
            "random.Random().random()",
        )
    },
    "the time": "read = lambda: time.time() > 0",
    "the date": "read = lambda: datetime.datetime.now().year > 0",
    "the date, from a date": "day = datetime.date(2000, 1, 1); read = lambda: day.today() > day",
    "hotgrad's threads": "read = lambda: hg.get_num_threads()",
    # Files
    "a file's text": _FILE + "read = lambda: float(path.read_text())",
    "open, mapped": _FILE
    + "\ndef read():\n with next(map(open, ['value'])) as f: return float(*f)",
    "a class that opens": _FILE + "\ndef read():\n with io.FileIO('value') as f: return float(*f)",
    "a file's size": _FILE + "read = lambda: os.path.getsize('value')",
    "loadtxt": _FILE + "read = lambda: np.loadtxt('value')",
    "fromfile": _FILE + "read = lambda: np.fromfile('value', sep=' ')[0]",
    "a checkpoint": """
        change = lambda v: hg.save("state", {"w": ONE * v}); change(1)
        read = lambda: hg.load("state")["w"]""",
    "a line of a file": "lines = io.StringIO('1\\n2\\n' * 9); read = lambda: float(next(lines))",
    "write": _LOG + "read = lambda: log.write('a')",
    "write, mapped": _LOG + "read = lambda: sum(map(log.write, 'ab'))",
    "write, after print": _LOG + "read = lambda: print(end='', file=log) or log.write('a')",
    "json.dump": _LOG + "read = lambda: json.dump([1], log) or 1",
    "tofile": """
        observe = lambda: os.remove("data")
        read = lambda: np.ones(1).tofile("data") or 1""",
    # State in compiled objects
    "an iterator's method": _TICKS + "read = ticks.__next__",
    "a generator from outside": "values = (v for v in range(99)); read = lambda: next(values)",
    "a property in C": """
        number = ctypes.c_double(1)
        read, change = lambda: number.value, lambda v: setattr(number, "value", v)""",
    "an operator in C": """
        numbers = (ctypes.c_double * 1)(1)
        read, change = lambda: numbers[0], lambda v: numbers.__setitem__(0, v)""",
    "a proxy": "proxy = weakref.proxy(box); read = lambda: proxy.value",
    "a lock": """
        lock = threading.Lock()
        read, change = lambda: 1 + lock.locked(), lambda v: lock.acquire(False)""",
    "a decimal": "read = lambda: float(decimal.Decimal(box.value) / 3)",
    "pickle": "read = lambda: pickle.loads(pickle.dumps(cell))[0]",
    "an array of objects": "boxes = np.array([box]); read = lambda: boxes[0].value",
    "a record": """
        table = np.ones(1, [("a", "f8")]); row = table[0]
        read, change = lambda: row["a"], lambda v: table.fill(v)""",
    "a mask": """
        data = np.ma.array([1.0, 2.0], mask=[0, 0])
        read, change = lambda: data.sum(), lambda v: data.mask.__setitem__(0, v != 7)""",
    # Python's own internals
    "eval": "read = lambda: eval('box.value')",
    "globals": "read = lambda: globals()['box'].value",
    "a function's globals": "read = lambda: change.__globals__['box'].value",
    "a frame": "read = lambda: sys._getframe().f_globals['box'].value",
    "a gradient with a list": """
        rule = partial(lambda kept, x, y, g: g * kept[0], cell)
        op = hg.register_op(f"probe_{hg.zeros(0).id}", np.copy, rule)
        read = lambda: hg.grad(op)(ONE)""",
}
OF_PACKAGES = {
    "torch.rand": "import torch; torch.manual_seed(0); read = lambda: torch.rand(()).item()",
    "a PyTorch tensor": "import torch; t = torch.ones(()); read, change = lambda: t, t.fill_",
    "a PyTorch layer": """
        import torch; layer = torch.nn.PReLU()
        read, change = lambda: layer.weight.item(), lambda v: layer.weight.data.fill_(v)""",
    "a DataFrame": """
        import pandas; table = pandas.DataFrame({"a": [1.0]})
        read = lambda: table["a"].sum()
        def change(v): table["a"] = v""",
    "a ufunc of SciPy's": "import scipy.special; read = lambda: scipy.special.gammaln(box.value)",
}


@pytest.fixture(autouse=True)
def _surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "probed", types.ModuleType("probed"))
    monkeypatch.setattr(budget, "_GRACE_SECONDS", 1.0)


def run(source, wrap):
    """What the calls gave, the warnings, and the function."""
    scope = {"__name__": "probe", "observe": lambda: None}
    exec(PRELUDE + inspect.cleandoc("\n" + source.lstrip("\n")), scope)
    read, seen = scope["read"], []
    function = wrap(lambda x: x * read())
    hg.random.seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (3.0, 5.0, 7.0, 9.0):
            seen += [(function(hg.ones(())).item(), scope["observe"]()) for _ in range(4)]
            scope["change"](value)
    return seen, [str(each.message) for each in caught], function


@pytest.mark.parametrize("name", REPLAYED)
def test_a_change_is_noticed_and_the_rest_is_replayed(name):
    expected, _, _ = run(REPLAYED[name], lambda f: f)
    seen, caught, function = run(REPLAYED[name], hg.function)
    assert len(set(expected)) > 1, "the probe's change has no effect"
    assert (seen, caught) == (expected, [])
    assert function.cache_info().hits >= 8


@pytest.mark.parametrize("name", EAGER | OF_PACKAGES)
def test_what_is_not_understood_runs_eagerly(name):
    source = (EAGER | OF_PACKAGES)[name]
    if name in OF_PACKAGES:
        pytest.importorskip(source.split()[1].rstrip(";"))
    expected, _, _ = run(source, lambda f: f)
    seen, caught, function = run(source, hg.function)
    assert seen == expected
    assert ["runs eagerly" in each for each in caught] == [True]
    assert function.cache_info().hits == 0


def test_the_warning_says_where_a_generator_was_found():
    source = "table = {'a': 1, 'rng': np.random.default_rng()}; read = lambda: table.get('a')"
    _, [warning], _ = run(source, hg.function)
    assert "numpy.random (table['rng'])" in warning
