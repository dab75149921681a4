"""bfloat16 weights and autocast, beside our own float32 and PyTorch's bfloat16."""

import pytest

from .cases.bfloat16 import NarrowProduct
from .cases.training import ALL_MODELS, Step
from .harness.arena import STEADY, Entry, Pace

PRODUCTS = [NarrowProduct(1024, 1024), NarrowProduct(2048, 2048), NarrowProduct(1, 4096, True)]


def entries(bench, case, ours):
    libraries = [f"{ours}-bf16", ours, *["torch-bf16"] * ("torch" in bench.peers)]
    return {library: Entry(library, case) for library in libraries}


@pytest.mark.parametrize("case", PRODUCTS, ids=lambda case: case.name.replace(", ", "-"))
def test_bfloat16_products(bench, case):
    bench.race("products in bfloat16", entries(bench, case, "hotgrad"), STEADY)


@pytest.mark.parametrize("name", ALL_MODELS)
def test_autocast_steps(bench, name):
    bench.race("steps under autocast", entries(bench, Step(name), "traced"), Pace(4, 0.25))
