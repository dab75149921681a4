"""The tests of everything that multiplies matrices, again on a microkernel of another shape."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.test_targets import passes

pytest.importorskip("Cython")
pytestmark = [pytest.mark.posix, pytest.mark.unsanitized]

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def microkernel(tmp_path_factory):
    """Built from one file, which is put beside the others in a copy of the source."""
    folder = tmp_path_factory.mktemp("square")
    cpu = shutil.copytree(TESTS.parent / "src", folder / "hotgrad") / "kernels/cpu"
    source = shutil.copy(TESTS / "kernels/square_microkernel.pyx", cpu / "microkernels")
    subprocess.run(
        [sys.executable, "-m", "cython", "-3", "-Xcdivision=True", source, "-osquare.c"],
        cwd=folder,
        check=True,
    )
    flags = ["-O3", "-w", "-shared", "-fPIC", "-DHG_GENERIC", "-DHG_BITS=32", f"-I{cpu}"]
    flags += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    built = folder / "square_microkernel.so"
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["cc", *flags, include, folder / "square.c", "-o", built], check=True)
    return built


def test_products_convolution_attention_recurrence_and_the_fused_loss(microkernel):
    files = "matmul", "convolution", "awkward_shapes", "many_threads", "packed"
    assert passes(
        *(TESTS / f"kernels/test_{name}.py" for name in files),
        *(TESTS / f"ops/test_{name}.py" for name in ("fused_layers", "linear_cross_entropy")),
        TESTS / "training/test_recurrent.py",
        f"--microkernel={microkernel}",
        "-k",
        "not no_barrier",  # a strip of 32 rows leaves a small batch no other way to be split
    )
