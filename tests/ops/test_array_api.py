"""The namespace against array-api-strict, and other libraries running on it."""

import inspect
import itertools
import json
import operator
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from numpy_device import NumPyDevice

import hotgrad as hg

strict = pytest.importorskip("array_api_strict")
xp = hg.ones(1).__array_namespace__()

# Its own settings, the names of 2025.12, and what is about dtypes that tensors lack.
NOT_OURS = """
    ArrayAPIStrictFlags Device __version__ get_array_api_strict_flags reset_array_api_strict_flags
    set_array_api_strict_flags broadcast_shapes isin
    fft complex64 complex128 int8 int16 uint16 uint32 uint64
""".split()
NAMES = sorted(set(strict.__all__) - set(NOT_OURS))
FUNCTIONS = [name for name in NAMES if inspect.isfunction(getattr(strict, name))]
DTYPES = "bool", "uint8", "int32", "int64", "float32", "float64"


@pytest.fixture(autouse=True)
def version_of_2024():
    with strict.ArrayAPIStrictFlags(api_version="2024.12"), np.errstate(all="ignore"):
        yield


def test_it_has_the_standard_s_names_and_no_others():
    assert sorted([*xp.__all__, "__array_api_version__", "__array_namespace_info__"]) == NAMES
    for name in "e", "inf", "nan", "pi", "newaxis", "__array_api_version__":
        np.testing.assert_equal(getattr(xp, name), getattr(strict, name))
    assert xp.linalg is hg.linalg
    assert hg.Variable(1.0).__array_namespace__(api_version="2024.12") is xp
    with pytest.raises(ValueError, match=r"2030\.12"):
        hg.ones(1).__array_namespace__(api_version="2030.12")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    def parameters(module):
        listed = inspect.signature(getattr(module, name)).parameters.values()
        # It has a marker of its own for None, to tell the versions apart.
        return [(x.name, x.kind, None if "UNDEF" in repr(x.default) else x.default) for x in listed]

    ours, theirs = parameters(xp), parameters(strict)
    if name == "expand_dims":  # 2024.12 has a default axis, which 2025.12 dropped
        theirs[1] = (*theirs[1][:2], 0)
    assert ours == theirs


def assert_same(ours, theirs):
    if isinstance(theirs, tuple | list):
        assert isinstance(ours, list) == isinstance(theirs, list)
        assert getattr(ours, "_fields", None) == getattr(theirs, "_fields", None)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
        return
    actual, expected = ours.to("cpu").numpy(), np.from_dlpack(theirs)
    expected = expected.astype(np.int64) if expected.dtype == np.uint64 else expected
    if expected.dtype.kind == "f":
        tolerance = 8 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, tolerance, tolerance / 8, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def values_of(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "int" in dtype:
        info = np.iinfo(dtype)
        return np.array(
            [0, 1, 2, 5, 7, 31, 63, 100, info.max, *[-1, -6, info.min] * (info.min < 0)], dtype
        )
    sizes = np.array([0, 0.3, 0.5, 1, 1.5, 2.5, 7, 40, np.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def operands(dtype, count):
    values = values_of(dtype)
    return [values] if count == 1 else [values[:, None], values]


ELEMENTWISE = [
    name for name in FUNCTIONS if getattr(strict, name).__module__.endswith("elementwise_functions")
]


@pytest.mark.parametrize("name", sorted(set(ELEMENTWISE) - {"imag", "clip"}))
def test_elementwise_on_every_dtype_that_the_standard_allows(name):
    ours, theirs, compared = getattr(xp, name), getattr(strict, name), 0
    for dtype in DTYPES:
        arrays = operands(dtype, len(inspect.signature(theirs).parameters))
        if "shift" in name or (name == "pow" and "int" in dtype):
            arrays[1] = arrays[1][arrays[1] >= 0]
        try:
            expected = theirs(*map(strict.asarray, arrays))
        except TypeError:
            continue
        compared += 1
        assert_same(ours(*map(xp.asarray, arrays)), expected)
    assert compared


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nextafter_and_signs_to_the_last_bit(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp)).astype(dtype)
    sizes = np.concatenate([powers, np.nextafter(powers, 0), powers * 1.37, [0, info.max, np.inf]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)[:, None]
    goals = np.array([-np.inf, -0.0, 0.0, 1, np.inf], dtype)
    for name in "nextafter", "copysign":
        assert (
            getattr(xp, name)(x, goals).numpy().tobytes() == getattr(np, name)(x, goals).tobytes()
        )
    np.testing.assert_allclose(xp.hypot(x, x).numpy(), np.hypot(x, x), info.eps * 2, info.tiny)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("device", ["cpu", NumPyDevice()], ids=["cpu", "primitives"])
def test_bitwise_operators(dtype, device):
    a, b = operands(dtype, 2)
    for op in operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift:
        x, y = hg.tensor(a, device=device), hg.tensor(b, device=device)
        for ours, expected in (op(x, y), op(a, b)), (op(x, 3), op(a, 3)), (op(3, y), op(3, b)):
            np.testing.assert_array_equal(ours.numpy(), expected, strict=True)
        np.testing.assert_array_equal(op(a, y).numpy(), op(a, b), strict=True)
    np.testing.assert_array_equal((~x).numpy(), ~a, strict=True)


def calls(xp):
    """Each other function, on the arrays of either namespace."""
    x = xp.asarray(np.array([[3.0, -1.0, 0.0, 3.0], [0.5, 2.0, -4.0, 2.0], [1.0, 0.0, 7.0, -2.0]]))
    v, n = x[0, :], xp.asarray(np.array([[2, 0, 1], [1, 1, 90]], np.int32))
    places, wide = xp.asarray([2, 0, 1]), {"dtype": xp.float64}
    holes = xp.asarray(np.array([[np.nan, 1.0], [np.nan, 1.0], [-2.0, np.inf]]))
    ordered = xp.sort(xp.reshape(holes, (-1,)))
    return {
        "all": lambda f: [f(x), f(x, axis=1, keepdims=True)],
        "any": lambda f: [f(x), f(x > 5, axis=(0,))],
        "arange": lambda f: [f(5), f(1, stop=2, step=0.25, **wide), f(3, dtype=xp.int32)],
        "argmax": lambda f: [f(x), f(x, axis=0, keepdims=True)],
        "argmin": lambda f: [f(x), f(x, axis=-1)],
        "argsort": lambda f: [f(x), f(x, descending=True), f(n, axis=0)],
        "asarray": lambda f: [f([1, 2]), f(True), f(n, **wide), f(x, copy=True), f(x, copy=False)],
        "astype": lambda f: [f(x, xp.int32), f(n, xp.bool, copy=False, device=n.device)],
        "broadcast_arrays": lambda f: f(v, n[:, :1]),
        "broadcast_to": lambda f: f(v, shape=(2, 4)),
        "clip": lambda f: [f(x), f(x, min=0.5), f(xp.astype(x, xp.float32), 0.0, 1.0), f(n, 1, 5)],
        "concat": lambda f: [f([x, x], axis=1), f((x, v), axis=None)],
        "count_nonzero": lambda f: [f(holes), f(x, axis=1, keepdims=True)],
        "cumulative_prod": lambda f: [
            f(v),
            f(n, axis=1, include_initial=True),
            f(n, axis=0, dtype=xp.uint8),
        ],
        "cumulative_sum": lambda f: [f(v), f(n, axis=1, include_initial=True, dtype=xp.int32)],
        "diff": lambda f: [f(x), f(x, axis=0, n=2, prepend=x[:1, :], append=x)],
        "empty": lambda f: xp.zeros_like(f((2, 3), dtype=xp.int32)),
        "empty_like": lambda f: xp.zeros_like(f(n)),
        "expand_dims": lambda f: f(x, axis=-2),
        "eye": lambda f: f(2, 3, k=1, **wide),
        "flip": lambda f: [f(x), f(x, axis=1)],
        "from_dlpack": lambda f: f(np.arange(3.0), copy=True),
        "full": lambda f: [f((2,), 3), f(2, fill_value=True), f(2, 0.1, **wide)],
        "full_like": lambda f: f(n, 7),
        "linspace": lambda f: f(0, 1, num=4, endpoint=False, **wide),
        "matmul": lambda f: f(x, v),
        "matrix_transpose": lambda f: f(x[None, ...]),
        "max": lambda f: [f(n), f(x, axis=0)],
        "mean": lambda f: f(x, axis=1, keepdims=True),
        "meshgrid": lambda f: [f(), f(v), f(v, x[:, 0], v[:2]), f(v, x[:, 0], indexing="ij")],
        "min": lambda f: f(x, axis=(0, 1), keepdims=True),
        "moveaxis": lambda f: f(x[None, ...], 0, -1),
        "nonzero": lambda f: [f(x), f(v > 9)],
        "ones": lambda f: f((2, 1), **wide),
        "ones_like": lambda f: f(x, dtype=xp.uint8),
        "permute_dims": lambda f: f(x, axes=(1, 0)),
        "prod": lambda f: [f(x, axis=0), f(n, axis=1), f(n, axis=1, dtype=xp.int32)],
        "repeat": lambda f: [f(x, 2), f(x, places, axis=0)],
        "reshape": lambda f: f(x, shape=(2, -1), copy=True),
        "result_type": lambda f: xp.zeros(1, dtype=f(n, xp.uint8, 1)),
        "roll": lambda f: [f(x, 1), f(x, shift=(1, 2), axis=(0, 1))],
        "searchsorted": lambda f: [
            *(
                f(ordered[:size], holes, side=side)
                for size in range(7)
                for side in ("left", "right")
            ),
            f(v, x, sorter=xp.argsort(v)),
        ],
        "sort": lambda f: [f(x), f(x, axis=0, descending=True, stable=False)],
        "squeeze": lambda f: f(x[:1, :], axis=0),
        "stack": lambda f: f([x, x], axis=-1),
        "std": lambda f: f(x, axis=0, correction=1),
        "sum": lambda f: [f(n), f(n, axis=1, dtype=xp.uint8), f(n, keepdims=True, **wide)],
        "take": lambda f: [f(v, places), f(x, places, axis=1)],
        "take_along_axis": lambda f: f(x, places[:, None]),
        "tensordot": lambda f: [f(x, x), f(x, v, axes=([1], [0]))],
        "tile": lambda f: f(v, (2, 2)),
        "tril": lambda f: f(x, k=-1),
        "triu": lambda f: f(x, k=1),
        "unique_all": lambda f: [f(x), f(holes), f(n), f(v[0]), f(v[:0])],
        "unique_counts": lambda f: f(holes),
        "unique_inverse": lambda f: f(x > 0),
        "unique_values": lambda f: xp.sort(f(n)),
        "unstack": lambda f: f(x, axis=1),
        "var": lambda f: f(x, keepdims=True),
        "vecdot": lambda f: [f(x, v), f(x, x[:, :1], axis=-2), f(n, n)],
        "where": lambda f: [f(x > 0, x, v), f(n > 0, n, 5)],
        "zeros": lambda f: f(3, dtype=xp.bool),
        "zeros_like": lambda f: f(x),
    }


@pytest.mark.parametrize("name", calls(xp))
def test_results(name):
    expected = calls(strict)[name](getattr(strict, name))
    assert_same(calls(xp)[name](getattr(xp, name)), expected)
    if name not in ("asarray", "from_dlpack"):
        with hg.device(NumPyDevice()):
            assert_same(calls(xp)[name](getattr(xp, name)), expected)


def test_every_function_is_compared():
    rest = set(FUNCTIONS) - set(ELEMENTWISE) - set(calls(xp))
    assert rest == {"__array_namespace_info__", "can_cast", "finfo", "iinfo", "isdtype"}


def test_questions_about_dtypes():
    kinds = "bool,signed integer,unsigned integer,integral,real floating,complex floating,numeric"
    info, their_info = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    for kind in (*kinds.split(","), ("bool", "real floating")):
        assert info.dtypes(kind=kind).keys() == their_info.dtypes(kind=kind).keys() & DTYPES
    for a, b in itertools.product(DTYPES, repeat=2):
        ours, theirs = ([getattr(module, a), getattr(module, b)] for module in (xp, strict))
        assert xp.can_cast(*ours) == strict.can_cast(*theirs)
        assert xp.isdtype(*ours) == strict.isdtype(*theirs)
        assert xp.result_type(*ours) == hg.where(True, hg.ones(1, a), hg.ones(1, b)).dtype
    for dtype in DTYPES[1:]:
        name = "finfo" if "float" in dtype else "iinfo"
        ours, theirs = (
            getattr(xp, name)(hg.ones(1, dtype)),
            getattr(strict, name)(getattr(strict, dtype)),
        )
        assert ours._asdict() == vars(theirs) | {"dtype": dtype}
    assert (xp.result_type(xp.bool, 1), xp.result_type(xp.int32, 0.5)) == (xp.int64, xp.float32)
    assert info.capabilities().keys() == their_info.capabilities().keys()
    assert hg.ones((1,) * info.capabilities()["max dimensions"]).ndim == 16
    assert info.default_dtypes()["real floating"] == xp.asarray(0.5).dtype
    assert info.default_device() is hg.ones(1).device is info.devices()[0]


def test_copies_and_devices():
    array, device = np.arange(3.0), NumPyDevice()
    for copy, is_shared in (None, True), (False, True), (True, False):
        assert np.shares_memory(xp.asarray(array, copy=copy).numpy(), array) == is_shared
    x = xp.asarray(array)
    assert xp.astype(x, xp.float64, copy=False) is x is not xp.astype(x, xp.float64)
    moved = x.to_device(device)
    for result in moved, xp.astype(x, xp.int32, device=device), *xp.nonzero(moved):
        assert result.device is device
    assert xp.imag(x).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("name", "call", "error", "says"),
    [
        ("asarray", lambda f: f([1.0], copy=False), ValueError, "list"),
        ("asarray", lambda f: f(np.ones(2), dtype=xp.float32, copy=False), ValueError, "float32"),
        ("bitwise_or", lambda f: f(hg.ones(2), 1), TypeError, "float32"),
        ("bitwise_left_shift", lambda f: f([1, 2], [1, 2, 3]), ValueError, r"\(2,\).*\(3,\)"),
        ("broadcast_arrays", lambda f: f(hg.ones(2), hg.ones(3)), ValueError, r"\(2,\).*\(3,\)"),
        ("cumulative_prod", lambda f: f(hg.ones((2, 3))), ValueError, r"\(2, 3\)"),
        ("finfo", lambda f: f(xp.int32), TypeError, "int32"),
        ("iinfo", lambda f: f(xp.bool), TypeError, "bool"),
        ("isdtype", lambda f: f(xp.bool, "truth"), ValueError, "truth"),
        ("matrix_transpose", lambda f: f(hg.ones(2)), ValueError, r"\(2,\)"),
        ("meshgrid", lambda f: f(hg.ones(2), indexing="yx"), ValueError, "yx"),
        ("nonzero", lambda f: f(hg.ones(())), ValueError, "no axes"),
        ("result_type", lambda f: f(1.0), ValueError, "at least one"),
        ("searchsorted", lambda f: f(hg.ones(2), 1, side="up"), ValueError, "up"),
        ("searchsorted", lambda f: f(hg.ones((2, 3)), 1), ValueError, r"\(2, 3\)"),
        ("vecdot", lambda f: f(hg.ones(3), hg.ones(1)), ValueError, r"\(3,\).*\(1,\)"),
    ],
)
def test_bad_input(name, call, error, says):
    with pytest.raises(error, match=f"{name}: .*{says}"):
        call(getattr(xp, name))


def test_the_functions_that_only_the_namespace_has_differentiate_and_replay():
    def f(a, b):
        grid = xp.meshgrid(a, b)[0] * xp.take(a, xp.searchsorted(xp.sort(b), a) & 1)
        return xp.vecdot(grid, xp.hypot(a, b)) + xp.copysign(a, b) * xp.cumulative_prod(
            b + xp.trunc(a)
        )

    a, b = np.array([0.3, -1.2, 2.4]), np.array([-0.7, 1.1, 0.5])
    hg.check_gradients(f, [a, b])
    hg.check_gradients(hg.grad(lambda a, b: f(a, b).sum()), [a, b])
    hg.check_gradients(xp.unique_values, [a])
    traced = hg.function(f)
    for pair in (a, b), (b, a):
        assert_same(traced(*map(hg.tensor, pair)), f(*map(hg.tensor, pair)))
    assert traced.cache_info().hits == 1


def test_einops():
    einops = pytest.importorskip("einops.array_api")
    array = np.arange(24.0).reshape(2, 3, 4)
    x = hg.tensor(array)
    assert_same(einops.rearrange(x, "b c w -> w (b c)"), array.transpose(2, 0, 1).reshape(4, 6))
    assert_same(einops.repeat(x[0], "c w -> c w 2"), np.repeat(array[0, ..., None], 2, -1))
    packed, shapes = einops.pack([x, x[:, 0]], "b * w")
    assert_same(einops.unpack(packed, shapes, "b * w"), [array, array[:, 0]])
    gradient = hg.grad(lambda x: einops.reduce(x, "b c w -> c", "mean").sum())(x)
    assert_same(gradient, np.full(array.shape, 1 / 8))


def test_the_manual_says_which_calls_of_scipy_and_scikit_learn_work():
    command = [sys.executable, Path(__file__).with_name("library_calls.py")]
    variables = os.environ | {"SCIPY_ARRAY_API": "1"}
    run = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr  # no value or gradient is wrong, with any version
    found = json.loads(run.stdout)

    page = (Path(__file__).parents[2] / "docs/array-api.md").read_text("utf-8")
    rows = page.split("| What happens |")[1].splitlines()[2:6]
    listed = {
        name: outcome
        for outcome, row in zip(["gradients", "values", "assigns", "fails"], rows, strict=True)
        for name in re.findall("`(.*?)`", row.split("|", 2)[2])
    }
    assert listed.keys() == found.keys()
    assert found["special.softmax"] == found['PCA(svd_solver="full")'] == "gradients"
    for library in "SciPy", "scikit-learn":
        described = re.search(rf"{library} (\d+\.\d+)", page)[1]
        if metadata.version(library).startswith(f"{described}."):
            names = [name for name in found if ("." in name) == (library == "SciPy")]
            assert {x: found[x] for x in names} == {x: listed[x] for x in names}
