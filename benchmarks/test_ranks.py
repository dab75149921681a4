"""Data-parallel training on MPI."""

import shutil
from importlib.util import find_spec

import pytest

from .cases.ranks import step_seconds


@pytest.mark.skipif(
    not (shutil.which("mpiexec") and find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)
@pytest.mark.parametrize("name", ["cnn", "gpt"])
def test_ranks(bench, name):
    rounds = [[step_seconds(name, n) for n in (1, 2)] for _ in range(1 if bench.quick else 6)]
    alone, together = map(min, zip(*rounds, strict=True))
    bench.row("two ranks, for each batch", name, together / 2, {"One rank": alone})
