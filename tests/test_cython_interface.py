"""An outside Cython module builds against the one public .pxd."""

import hashlib
import importlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import hotgrad as hg

pytest.importorskip("Cython")

OUTSIDE = """
# cython: freethreading_compatible=True
from cython cimport floating
from libc.stdint cimport int64_t
from hotgrad.kernels cimport v1

def layer(
    const floating[:, :] x, floating[:, :] w, floating[:] bias, const floating[:, :] scale,
    const int64_t[:] labels, floating[:] loss, floating[:, :] out,
):
    with nogil:
        v1.matmul[floating](x, w, out)
        v1.bias_add[floating](out, bias, out)
        v1.softmax_cross_entropy[floating](out, labels, loss, out)
        v1.broadcast_mul[floating](scale, out, out)

def square(double[:, ::1] x, double[:, ::1] out):
    v1.matmul[double](x, x, out)
"""


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    (folder / "outside.pyx").write_text(OUTSIDE.lstrip())
    subprocess.run([sys.executable, "-m", "cython", "-3", "outside.pyx"], cwd=folder, check=True)
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-ooutside.so", "outside.c"]
    flags += ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("outside")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [0, 5])
def test_the_four_kernels_without_the_gil(outside, rows, dtype):
    rng = np.random.default_rng(0)
    x, w, bias, scale = (rng.random(s, dtype) for s in [(4, rows), (4, 6), 3, (rows, 1)])
    x, w, labels = x.T, w[::-1, ::2], np.arange(rows) % 3
    loss, out = np.empty(rows, dtype), np.empty((rows, 3), dtype)
    outside.layer(x, w, bias, scale, labels, loss, out)
    logs, wanted = scipy.special.log_softmax(x @ w + bias, 1) if rows else out, np.eye(3)[labels]
    np.testing.assert_allclose(loss, -(logs * wanted).sum(1), 1e-5)
    np.testing.assert_allclose(out, scale * (np.exp(logs) - wanted), 1e-5, 1e-7)


def test_bad_input_raises(outside):
    with pytest.raises(ValueError, match=r"matmul: out must have shape \(2, 2\)"):
        outside.square(np.ones((2, 2)), np.ones((2, 3)))
    x, loss = np.ones((2, 2)), np.zeros(2)
    with pytest.raises(ValueError, match="label 2 in row 1"):
        outside.layer(x, x, x[0], x, np.array([0, 2]), loss, x.copy())
    with pytest.raises(ValueError, match=r"must have shapes \(2,\) and \(2, 2\)"):
        outside.layer(x, x, x[0], x, np.array([0, 1]), loss[:1], x.copy())
    assert not loss.any()


def test_it_is_the_only_pxd_that_ships_and_it_never_changes():
    (shipped,) = Path(hg.__file__).parent.rglob("*.pxd")
    assert shipped.name == "v1.pxd"
    assert hashlib.sha256(shipped.read_bytes()).hexdigest()[:12] == "bb21915217d8"
