"""The kernels behind the other ops, beside the CPU's."""

import numpy as np
import pytest
import small_models
from gpu_arrays import assert_as_on_cpu, each_float, normal, sized

import hotgrad as hg

SPECIAL = [0.0, -0.0, 0.5, -1.5, 2.5, 30, -30, 1e3, -1e3, np.inf, -np.inf, np.nan]
UNARY = """
    negative square abs sign floor ceil round isnan isfinite relu leaky_relu gelu
"""
FLOAT_FUNCTIONS = [name for name in hg.ops.__all__ if hasattr(getattr(hg, name), "op")]
# For gradients that are sums of thousands of terms, in another order than the CPU's.
SUM_TOLERANCE = {"float32": 1e-4, "float64": 1e-12}
BINARY = """
    add subtract multiply divide div_no_nan pow logaddexp maximum minimum equal less greater_equal
    floor_divide remainder
"""


def with_gradients(function):
    def both(*inputs):
        result, pull_back = hg.vjp(function, *inputs)
        return [
            result,
            *pull_back(
                hg.cos(hg.arange(1.0 * result.size, dtype=result.dtype)).reshape(result.shape)
            ),
        ]

    return both


@each_float
def test_formulas_on_special_values(dtype):
    x = np.array(SPECIAL, dtype)
    for name in UNARY.split() + FLOAT_FUNCTIONS:
        assert_as_on_cpu(getattr(hg, name), x)
    for name in BINARY.split():
        assert_as_on_cpu(getattr(hg, name), x[:, None], x)
    for name in ("relu", "leaky_relu", "tanh", "sigmoid", "silu", "gelu"):
        assert_as_on_cpu(with_gradients(getattr(hg, name)), x)
    assert_as_on_cpu(with_gradients(lambda x: hg.gelu(x, approximate="tanh")), x)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_formulas_on_integers(dtype):
    x = np.array([0, 1, -1, 7, -7, np.iinfo(dtype).max]).astype(dtype)
    for name in "add subtract multiply maximum less floor_divide remainder".split():
        assert_as_on_cpu(getattr(hg, name), x[:, None], x)
    assert_as_on_cpu(lambda x: [x**3, -x, abs(x), x.astype(bool), x.astype("float64")], x)
    assert_as_on_cpu(lambda a, b: [a & b, a | b, a ^ b, ~a, a << b, a >> b], x[:, None], x)


@each_float
@pytest.mark.parametrize(
    ("shape", "axis"),
    sized(
        [((3, 5), 0), ((3, 5), 1), ((2, 3, 2), (0, 2)), ((2100,), None), ((4, 8), 0), ((4, 8), 1)],
        [
            ((1 << 24,), None),
            ((4097, 1001), 0),
            ((4097, 1001), 1),
            ((33, 65, 129), (0, 2)),
            ((601, 1004), 0),
            ((601, 1004), 1),
            ((33, 65, 132), (0, 2)),
            ((33, 65, 132), 1),
        ],
    ),
)
def test_reductions(shape, axis, dtype):
    x = 1 + normal(shape, dtype) / np.prod(shape).astype(dtype) ** 0.5
    for name in ["sum", "max", "min", "var"] + ["prod"] * (x.size < 100):
        assert_as_on_cpu(lambda x: getattr(hg, name)(x, axis), x, tolerance=1e-4)  # noqa: B023
    if not isinstance(axis, tuple):
        x.flat[[1, -1]] = 9
        assert_as_on_cpu(lambda x: [hg.argmax(x, axis), hg.sum(x > 1, axis)], x)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", sized([(35, 2), (300, 1)], [(100_001, 3), (1 << 22, 1)]))
def test_running_sums(shape, dtype):
    assert_as_on_cpu(lambda x: hg.cumulative_sum(x, axis=0), (9 + normal(shape)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bool"])
@pytest.mark.parametrize("shape", sized([(2, 9, 33)], [(3, 70, 5, 45), (1000, 517)]))
def test_copies_that_transpose(shape, dtype):
    def turned(x):
        views = hg.moveaxis(x, -1, 0), hg.moveaxis(x[::-1, ..., 1:], -1, 1)
        return [view.reshape(-1) for view in views]

    assert_as_on_cpu(turned, normal(shape).clip(0).astype(dtype), tolerance=0)


ROWS = pytest.mark.parametrize(
    "shape",
    sized(
        [(3, 35), (2, 8), (1, 1025), (1, 2050)], [(4099, 768), (65, 50257), (2, 300_001), (9, 2052)]
    ),
)


@each_float
@ROWS
def test_softmax(shape, dtype):
    x = 3 * normal(shape, dtype)
    x[0, 1] = -np.inf
    assert_as_on_cpu(lambda x: [hg.softmax(x), hg.log_softmax(x), hg.logsumexp(x, -1)], x)


@each_float
@ROWS
def test_row_norms(shape, dtype):
    x, weight = 5 + normal(shape, dtype), normal(shape[-1], dtype, 1)
    assert_as_on_cpu(
        with_gradients(hg.layer_norm), x, weight, weight, tolerance=SUM_TOLERANCE[dtype]
    )
    assert_as_on_cpu(with_gradients(hg.rms_norm), x, weight, tolerance=SUM_TOLERANCE[dtype])


@each_float
@pytest.mark.parametrize("channels", [1, -1])
@pytest.mark.parametrize(
    "shape",
    sized([(3, 2, 2, 2), (9, 4)], [(64, 33, 14, 14), (7, 5, 9, 140), (1, 3, 501), (5001, 24)]),
)
def test_batch_norm(shape, channels, dtype):
    def normalized(x, weight, bias):
        return hg.batch_norm(hg.moveaxis(x, channels, 1), None, None, weight, bias, training=True)

    weight = normal(shape[channels], dtype, 1)
    assert_as_on_cpu(
        with_gradients(normalized),
        normal(shape, dtype),
        weight,
        weight,
        tolerance=SUM_TOLERANCE[dtype],
    )


@pytest.mark.parametrize("outlier", [5, 30, 1e4])
def test_batch_norm_is_accurate_when_its_guess_of_the_mean_is_far_off(outlier):
    x = normal((sized([300], [200_000])[-1], 1))
    x[0] = outlier
    found = hg.batch_norm(hg.tensor(x, device="cuda"), None, None, training=True, eps=0)
    expected = (x - x.mean(dtype="float64")) / x.std(dtype="float64")
    np.testing.assert_allclose(found.numpy(), expected, 5e-6, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    sized(
        [((5, 1), 1), ((11, 3), 0), ((2, 80), 1)],
        [((700, 19), 1), ((3, 4608), 1), ((4609, 2), 0), ((2, 30_011), 1)],
    ),
)
def test_sorting_is_stable_and_puts_nan_last(shape, axis, dtype):
    x = np.random.default_rng(0).integers(0, shape[axis] // 2 + 2, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[::4] = np.resize([np.nan, -0.0, np.inf, -np.inf, 0.0], x.flat[::4].size)

    def orders(x):
        counts = {1, shape[axis] // 7, shape[axis] // 2}
        firsts = [hg.top_k(x, k, axis, largest)[1] for k in counts for largest in (False, True)]
        return [hg.sort(x, axis), hg.argsort(x, axis), hg.argsort(x, axis, True), *firsts]

    assert_as_on_cpu(orders, x)


@each_float
@pytest.mark.parametrize("shape", sized([(4, 3), (3, 8)], [(5000, 129), (999, 132)]))
def test_gathers_and_scatters_with_repeated_indices(shape, dtype):
    ids = np.random.default_rng(0).integers(-shape[0], shape[0], 2 * shape[0])
    assert_as_on_cpu(with_gradients(lambda x: hg.take(x, ids, axis=0)), normal(shape, dtype))
    assert_as_on_cpu(with_gradients(lambda x: x[ids, ids % 3]), normal(shape, dtype))


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_raises_the_cpu_s_error_at_the_next_read(bad):
    errors = []
    for device in ("cpu", "cuda"):
        with pytest.raises(IndexError, match=str(bad)) as raised:
            hg.take(hg.ones((4, 2), device=device), [1, bad, 99], axis=0).numpy()
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


@each_float
@pytest.mark.parametrize("count", sized([261], [1_000_003]))
def test_random_numbers_are_the_cpu_s_stream(count, dtype):
    def draws(x):
        hg.random.seed(2**40 + 3)
        made = [hg.random.uniform(count, dtype=dtype), hg.random.normal(count, dtype=dtype)]
        return [*made, hg.dropout(x, 0.3), hg.random.randint(count, low=-5, high=2**62)]

    assert_as_on_cpu(draws, normal(count, dtype))


@each_float
@pytest.mark.parametrize(("name", "options"), small_models.OPTIMIZERS)
def test_an_optimiser_s_step_is_one_launch(name, options, dtype, driver_calls):
    shapes = sized([(3, 2), (), (515,)], [(2049, 1025)])

    def steps(*starts):
        opt = getattr(hg.optim, name)(list(map(hg.Variable, starts)), **options)
        opt.step([starts[0], None, *starts[2:]])
        opt.step(starts)
        driver_calls.clear()
        opt.step(starts)
        assert [call[0] for call in driver_calls].count("cuLaunchKernel") <= 1
        return opt.params

    assert_as_on_cpu(steps, *(normal(shape, dtype) for shape in shapes))
