"""Every kind of step that the benchmarks trace is replayed, here at a tiny size."""

import pytest

import hotgrad as hg
from benchmarks.cases import models, networks, numerics
from benchmarks.frameworks import hotgrad_side

pytestmark = pytest.mark.filterwarnings("error")
IMAGES, TEXT = {"batch": 2, "side": 8, "classes": 3}, {"length": 4, "tokens": 9, "width": 8}
MODELS = [
    models.Perceptron(batch=2, widths=(3, 4, 2)),
    models.Recurrent(batch=2, length=3, features=2, hidden=4),
    models.Convolutional(batch=2, channels=(1, 2, 2), side=12),
    models.Transformer(batch=2, heads=2, layers=1, **TEXT),
]
NETWORKS = [
    networks.ResNet(widths=(4, 8), **IMAGES),
    networks.Mobile(channels=(4, 4), windows=(3, 5), strides=(1, 2), **IMAGES),
    networks.UNet(widths=(8, 16), **IMAGES),
    networks.Lstm(batch=2, layers=1, **TEXT),
    networks.Llama(batch=2, layers=1, heads=2, key_heads=1, hidden=8, **TEXT),
]


def _steps():
    for autocast in (False, True):
        for make, kinds in (
            (hotgrad_side.training_step, MODELS),
            (hotgrad_side.network_step, NETWORKS),
            (hotgrad_side.inference, NETWORKS[:1]),
        ):
            for sizes in kinds:
                name = f"{make.__name__}-{type(sizes).__name__}-{autocast}"
                yield pytest.param(make, sizes, autocast, id=name)


@pytest.fixture
def traced(monkeypatch):
    """The functions that `hg.function` has made."""
    made, function = [], hg.function
    monkeypatch.setattr(hg, "function", lambda f: made.append(function(f)) or made[-1])
    return made


@pytest.mark.parametrize(("make", "sizes", "autocast"), [*_steps()])
def test_a_model(make, sizes, autocast, traced):
    step = make(sizes, traced=True, autocast=autocast)
    step(), step()
    assert [each.cache_info()[:2] for each in traced] == [(1, 1)]


@pytest.mark.parametrize("build", dict(numerics.PROGRAMS.values()))
def test_a_numerical_program(build, traced, monkeypatch):
    monkeypatch.setitem(numerics.PROGRAMS, "tiny", (build, 4))
    work = numerics.Program("tiny").prepare("hotgrad")
    work(), work()
    assert [each.cache_info()[:2] for each in traced] == [(1, 1)]
