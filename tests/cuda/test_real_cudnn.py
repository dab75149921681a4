"""The real cuDNN accepts the problems that hotgrad gives it. That needs no GPU."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(not find_spec("cudnn"), reason="needs the cuda-checks extra"),
    pytest.mark.unsanitized,
]
HERE = Path(__file__).parent


def accepted(kind, **variables):
    variables |= {"NUMBA_ENABLE_CUDASIM": "0", "PYTHONPATH": str(HERE.parents[1])}
    command = [sys.executable, HERE / "real_cudnn.py", kind]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout.splitlines()


def test_it_has_a_plan_for_every_convolution_of_the_benchmarks_in_each_precision():
    problems = accepted("convolutions")
    assert len({(line.split()[0], line.split()[-1]) for line in problems}) == 3 * 3
    assert "conv_fprop of (512, 8, 32, 32), (64, 8, 3, 3) in bfloat16" in problems


def test_it_takes_the_graphs_of_attention_and_its_gradient(tmp_path):
    runtime = tmp_path / "libcudart.so.13"
    flags = "-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", "-o", runtime
    subprocess.run(["cc", *flags, HERE / "described_runtime.c"], check=True)
    problems = accepted("attentions", LD_PRELOAD=str(runtime))
    assert [line.split()[0] for line in problems].count("sdpa_backward") == 9
    assert "sdpa of (8, 12, 1024, 64), (8, 4, 1024, 64), (8, 4, 1024, 64) in bfloat16" in problems
