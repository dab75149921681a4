"""The table of dtypes, and that no other source depends on the order of its rows."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.kernels.arrays.array import DTYPE_NAMES, dtype_named, empty, promote_types

SOURCE = Path(__file__).parents[2] / "src"
CODE = "(?:<int>)?(?:" + "|".join(name.upper() for name in DTYPE_NAMES) + r")\b"
DTYPE = r"[\w.]*\bdtype\b(?!\.)"
BY_ORDER = re.compile(
    rf" [<>]=? (?:{CODE}|{DTYPE})|(?:\b{CODE}|{DTYPE}) [<>]=? "
    rf"|\b(?:max|min)\((?:[^()]*, )?\(?(?:{CODE}|{DTYPE})"
)


@pytest.mark.parametrize(
    "line", ["x.layout.dtype >= FLOAT32", "UINT8 <= code", "max(code, a.layout.dtype)"]
)
def test_the_pattern_finds_a_comparison_by_order(line):
    assert BY_ORDER.search(line)


def test_no_source_compares_dtypes_by_order():
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*")
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi") and path.name != "_dtypes.pxi"
        for line in path.read_text().splitlines()
        if BY_ORDER.search(line)
    ]
    assert found == []


def test_no_source_asks_numpy_whether_a_tensor_is_a_float():
    """NumPy's `kind` of bfloat16 is "V". A tensor has `_is_float` for this."""
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        if "kernels" not in path.relative_to(SOURCE).parts
        for line in path.read_text().splitlines()
        if re.search(r'dtype\.kind [!=]= "f"', line)
    ]
    assert found == []


@pytest.mark.parametrize(("a", "b"), list(itertools.product(DTYPE_NAMES, repeat=2)))
def test_promotion_is_numpys_except_that_integers_never_widen_floats(a, b):
    floats = [name for name in (a, b) if "float" in name]
    assert promote_types(a, b) == np.result_type(*map(dtype_named, floats or (a, b)))


@pytest.mark.parametrize("name", DTYPE_NAMES)
def test_sizes_and_weak_numbers(name):
    assert empty((3,), name).numpy().strides == (np.dtype(name).itemsize,)
    x = hg.ones(2, dtype=name)
    assert (x * 2).dtype == ("int64" if name == "bool" else name)
    assert (x * 0.5).dtype == (name if "float" in name else "float32")


@pytest.mark.parametrize("name", ["float16", "uint32", "complex64", "U1"])
def test_an_unknown_dtype_is_refused(name):
    with pytest.raises(TypeError, match="is none of float32, float64"):
        empty((3,), name)
