"""One definition gives the CPU's loop, the GPU's function and the fallback, or a clear error."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.core.op import all_ops
from hotgrad.kernels.launchers.elementwise import Formula

GENERATOR = Path(__file__).parents[2] / "tools" / "generate_formulas.py"
VALUES = [0.0, -0.0, 0.3, -0.5, 1.5, -2.5, 7, 30, -30, 1e3, -1e3, np.inf, -np.inf, np.nan]
DEFINED = [
    op
    for op in all_ops()
    if type(op.cpu) is Formula and op.decomposition is not None and op.jvp != "linear"
    if not op.name.startswith("bitwise")  # those take integers
]


@pytest.mark.parametrize("op", DEFINED, ids=lambda op: op.name)
def test_the_loop_agrees_with_the_body_run_on_tensors(op):
    inputs = [hg.tensor(each) for each in np.meshgrid(*[np.array(VALUES)] * op.arity)]
    arguments = *inputs, *[0.7] * len(op.attributes)
    fused, unfused = op(*arguments).numpy(), op.decomposition(*arguments).numpy()
    # Far below zero the fallback's normal distribution is zero, and inf times that is NaN.
    compared = np.isfinite(inputs[0].numpy()) if op.name == "gelu_grad" else ...
    np.testing.assert_allclose(fused[compared], unfused[compared], rtol=1e-12, atol=1e-12)


def generate(folder, source):
    (folder / "family.py").write_text(textwrap.dedent(source))
    (folder / "own.pxi").write_text("")
    command = [sys.executable, GENERATOR, folder / "own.pxi", folder / "family.py", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_generated_scalar_function_computes_the_body(tmp_path):
    source = """
        _LIMIT = 2 * math.pi

        @inlined
        def _twice(x): return x + x

        @formula(cost=1, vjp=None)
        def _ODD(x: Tensor, y: Tensor, slope: float) -> Tensor:
            inside = ~(x >= _LIMIT) & (x > -math.inf) | (y == 3)
            x = twice(x) - (y - 1)
            return where(inside, x / (2 * slope), -y)
    """
    assert generate(tmp_path, source).stderr == ""
    module = runpy.run_path(str(tmp_path / "generated.py"))
    odd = module["float_formulas"](float, lambda function: function, {})["odd"]
    assert module["TAKE_A_PARAMETER"] == ("odd",)
    assert [odd(x, y, None, 2) for x, y in [(6, 5), (7, 5), (7, 3), (-np.inf, 1)]] == [2, -5, 3, -1]


def test_a_polynomial_is_unrolled_with_its_constant_first(tmp_path):
    source = """
        _SERIES = 1, -1 / 2, 3

        @formula(cost=1, vjp=None)
        def _CURVE(x): return polynomial(x, _SERIES)
    """
    assert generate(tmp_path, source).stderr == ""
    formulas = runpy.run_path(str(tmp_path / "generated.py"))["float_formulas"]
    assert formulas(float, lambda function: function, {})["curve"](10, None, None, None) == 296


def test_float32_may_have_a_shorter_polynomial(tmp_path):
    source = """
        _LONG = 1, 2, 3
        _SHORT = 4, 5

        @formula(cost=1, vjp=None)
        def _CURVE(x): return polynomial(x, _LONG, _SHORT)
    """
    assert generate(tmp_path, source).stderr == ""
    make = runpy.run_path(str(tmp_path / "generated.py"))["float_formulas"]
    curves = [make(real, lambda f: f, {})["curve"] for real in (np.float64, np.float32)]
    assert [curve(10, None, None, None) for curve in curves] == [321, 54]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("return x ** 2", "`x ** 2` is not in the vocabulary"),
        ("return gamma(x)", "`gamma(x)` is not in the vocabulary"),
        ("return f(x, x)", "f takes x"),
        ("return x * (x > 0)", "`x > 0` is not a number"),
        ("return where(x, 1, 2)", "`x` is not a condition"),
        ("x += 1; return x", "only `name = value`"),
        ("return polynomial(x, x)", "`x` is not a constant tuple"),
        ("y = x", "must end by returning"),
        ("return hand_written()", "own.pxi has no f_of"),
    ],
)
def test_a_body_outside_the_vocabulary_fails_the_build_at_its_line(body, says, tmp_path):
    result = generate(tmp_path, f"@formula(cost=1)\ndef f(x): {body}")
    assert result.returncode == 1
    assert "family.py:2: in the formula f: " in result.stderr and says in result.stderr
