"""A slice of `python -m fuzz.operator_database`, and checks that it would see a fault.

Importing the database changes PyTorch's global settings, so each test has a process of its own.
"""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

SLICE = """
from fuzz.operator_database import OPS, main

names = [*list(OPS)[::12], *"cat clamp_min gather index_select pow sinc xlogy".split()]
names += [f"nn.functional.{x}" for x in "binary_cross_entropy celu hardswish nll_loss".split()]
raise SystemExit(main(["--samples", "3", "--only", *names]))
"""
WITH_FAULTY_RULES = """
import hotgrad as hg
from fuzz.operator_database import main
from hotgrad.interop.torch.aten_rules import RULES

faulty = {
    "exp": lambda x: hg.exp(hg.clip(x, -50, 50)),
    "abs": lambda x: hg.where(x < 0, -x, x),
    "sin": lambda x: hg.sin(held := hg.stop_gradient(x)) + hg.cos(held) * (x - held),
    "index_select": lambda x, axis, indices: hg.take(x, indices, axis),
}
for name, function in faulty.items():
    RULES[name] = RULES[name]._replace(function=function)
raise SystemExit(main(["--samples", "3", "--only", *faulty]))
"""


def run(program):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True)


def test_a_few_samples_of_some_ops():
    done = run(SLICE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 0  differences" in done.stdout


def test_faulty_rules_are_caught():
    done = run(WITH_FAULTY_RULES)
    assert done.returncode == 1 and "FAILED: exp abs sin index_select" in done.stdout, done.stderr
    for says in (
        "100, planned: result 0",
        "rounded, planned: gradient 0",
        "negated, planned: no error",
    ):
        assert says in done.stdout
    assert "sin, torch.float32 sample 0, as given, planned: second derivative 0" in done.stdout
