"""The kernels' tests again, on the other instruction sets and on an emulated old processor."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hotgrad as hg

TESTS = Path(__file__).parent
CONFIG = hg.get_config()
# A processor that runs an instruction set runs the narrower ones too, whether built or not.
NARROWER = {"neon": ["generic"], "avx2": ["generic"], "avx512": ["generic", "avx2"]}
WIDEST = CONFIG["available_isas"][-1]
RUNNABLE = [*NARROWER.get(WIDEST, []), WIDEST]
# Tests that reach every family of kernels, and need no PyTorch.
ON_EVERY_TARGET = [
    TESTS / "kernels",
    *(
        f"{TESTS}/ops/test_op_table.py::test_{name}"
        for name in (
            "values_in_every_dtype_and_layout",
            "values_on_large_operands",
            "first_derivatives",
        )
    ),
]


def passes(*arguments, emulator=(), **variables):
    command = [*emulator, sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    return " passed" in done.stdout


def skip_unless_built(isa):
    if isa not in CONFIG["available_isas"]:
        pytest.skip(f"the {isa} kernels were not built: use make test BUILD_FOR=all")


@pytest.mark.parametrize("isa", [isa for isa in RUNNABLE if isa != CONFIG["isa"]])
def test_another_instruction_set(isa, pytestconfig):
    skip_unless_built(isa)
    asking = [sys.executable, "-c", "import hotgrad; hotgrad.show_config()"]
    assert f"set: {isa} " in subprocess.check_output(
        asking, env=os.environ | {"HOTGRAD_ISA": isa}, text=True
    )
    others = TESTS / "ops/test_fused_layers.py", TESTS / "training/test_random.py"
    chosen = "-k", "not decompositions and not any_microkernel", "-m", pytestconfig.option.markexpr
    assert passes(*ON_EVERY_TARGET, *others, *chosen, HOTGRAD_ISA=isa)


@pytest.mark.unsanitized
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates an older x86-64 processor")
def test_a_processor_without_avx():
    skip_unless_built("generic")
    if not (qemu := shutil.which("qemu-x86_64")):
        pytest.skip("qemu-user is not installed")
    chosen = "known or shape_of_tile or reused_memory or kept_rows or large_equal or lane"
    assert passes(
        TESTS / "kernels",
        "-k",
        chosen,
        emulator=[qemu, "-cpu", "Nehalem"],
        OPENBLAS_CORETYPE="Nehalem",
    )
