"""The four hot kernels, through the public `hotgrad.kernels` calls."""

import dataclasses
import platform
import re

import pytest

from .cases.kernels import KernelInLoop, bias_add, broadcast_mul, cross_entropy, product
from .cases.shapes import AWKWARD, LISTED, STRIDED, sweep
from .harness.arena import BRISK, STEADY, Entry

PEERS = ["numpy", "torch", "jax"]


def case_id(value):
    """A name that `-k` can match, so without brackets, commas or spaces."""
    name = getattr(value, "name", value).replace(",", "x").replace("cross-", "cross_")
    return re.sub("[()]", "", name).replace(" ", "-")


@pytest.mark.parametrize(
    ("group", "case"), [(group, case) for group in LISTED for case in LISTED[group]], ids=case_id
)
def test_listed(bench, group, case):
    bench.race_peers(group, case, PEERS, STEADY)


@pytest.mark.parametrize("case", list(sweep()), ids=case_id)
def test_sweep(bench, case):
    bench.race_peers("sweep", case, PEERS, BRISK)


@pytest.mark.parametrize("case", AWKWARD, ids=case_id)
def test_awkward(bench, case):
    bench.race_peers("awkward kinds", case, PEERS, BRISK._replace(seconds=0.02))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 needs an x86-64 processor")
@pytest.mark.parametrize("case", LISTED["matmul"], ids=case_id)
def test_avx2(bench, case):
    entries = {"hotgrad": Entry("hotgrad", case, (("HOTGRAD_ISA", "avx2"),))}
    if "numpy" in bench.peers:
        entries["numpy"] = Entry("numpy", case, (("OPENBLAS_CORETYPE", "Haswell"),))
    times = bench.times(entries, STEADY)
    # With no share of the limit, which was measured on the processor's widest vectors.
    bench.row("AVX2 beside OpenBLAS's Haswell kernel", case.name, times.pop("hotgrad"), times)


@pytest.mark.parametrize("case", STRIDED, ids=case_id)
def test_strided(bench, case):
    entries = {
        "hotgrad": Entry("hotgrad", case),
        "Copy first": Entry("hotgrad", dataclasses.replace(case, copy_first=True)),
    }
    bench.race("strided operands beside a copy", entries, STEADY)


@pytest.mark.parametrize(
    "case",
    [product(8, 8, 8), bias_add((8, 16)), broadcast_mul((8, 16), (8, 1)), cross_entropy(8, 10)],
    ids=case_id,
)
def test_in_numba(bench, case):
    pytest.importorskip("numba")
    entries = {
        "hotgrad": Entry("hotgrad", KernelInLoop(**vars(case))),
        "From Python": Entry("hotgrad", KernelInLoop(**vars(case), compiled=False)),
    }
    times = bench.times(entries, STEADY)  # with no release, since 0.2.0 cannot be compiled
    bench.row("in numba.njit beside Python", case.name, times.pop("hotgrad"), times)
