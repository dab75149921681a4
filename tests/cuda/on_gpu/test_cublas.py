"""What cuBLAS is asked to do, by a stand-in that follows its column-major definition."""

import ctypes
import itertools

import numpy as np
import pytest
from gpu_arrays import SIMULATED, assert_within, each_float, normal, on_gpu

import hotgrad as hg
from hotgrad import kernels
from hotgrad.kernels.cuda.planning import templates_of
from hotgrad.kernels.cuda.runtime import cublas, driver
from hotgrad.kernels.cuda.runtime.gpu import gpu_at

pytestmark = pytest.mark.skipif(not SIMULATED, reason="the stand-in reads the simulator's memory")


class ColumnMajor:
    def __init__(self):
        self.products, self.rounded, self.modes = 0, 0, []

    def cublasCreate_v2(self, handle):
        ctypes.c_uint64.from_address(handle).value = 77

    def cublasSetStream_v2(self, handle, stream):
        self.stream = stream if handle == 77 else None

    def cublasSetMathMode(self, handle, mode):
        self.modes.append(mode)

    def cublasSgemmStridedBatched(self, *arguments):
        self._queue(ctypes.c_float, *arguments)

    def cublasDgemmStridedBatched(self, *arguments):
        self._queue(ctypes.c_double, *arguments)

    def cublasGemmStridedBatchedEx(self, *arguments):
        *usual, c_type, ldc, c_step, count, compute_type, algorithm = arguments
        b_type, a_type = usual.pop(12), usual.pop(8)
        assert (a_type, b_type, c_type, compute_type, algorithm) == (0, 0, 0, 75, -1)
        self.rounded += 1
        self._queue(ctypes.c_float, *usual, ldc, c_step, count)

    def _queue(self, *arguments):
        self.products += 1
        driver.load().library.enqueue(self.stream, lambda: self._multiply(*arguments))

    def _multiply(self, real, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        from hotgrad.kernels.cuda.simulator.threads import pointer_at

        (*operands, beta), (*c, count) = rest[:7], rest[7:]
        alpha, beta = real.from_address(alpha).value, real.from_address(beta).value

        def places(rows, columns, address, leading, batch_step, batch):
            assert leading >= max(rows, 1)
            start = pointer_at(real, address)
            inside = np.arange(rows)[:, None] + leading * np.arange(columns)
            return start.values, start.first + batch * batch_step + inside

        def operand(flipped, rows, columns, *where):
            values, at = places(*((columns, rows) if flipped else (rows, columns)), *where)
            return values[at].T if flipped else values[at]

        for batch in range(count):
            a = operand(flip_a, m, k, *operands[:3], batch)
            b = operand(flip_b, k, n, *operands[3:], batch)
            values, at = places(m, n, *c, batch)
            values[at] = alpha * (a @ b) + (beta * values[at] if beta else 0)


@pytest.fixture
def library(monkeypatch):
    stand_in = ColumnMajor()
    monkeypatch.setattr(cublas, "library", lambda: stand_in)
    cublas._handle_of.cache_clear()
    templates_of(gpu_at(0)).clear()  # or they would be those of the Numba kernel
    yield stand_in
    templates_of(gpu_at(0)).clear()


@each_float
@pytest.mark.parametrize(
    ("left", "right"),
    [
        *[((m, k), (k, n)) for m, k, n in itertools.product((1, 3), (1, 4), (1, 5))],
        ((2, 3, 4), (2, 4, 5)),
        ((2, 3, 4), (4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
    ],
    ids=str,
)
def test_every_transpose_and_batch(left, right, dtype, library):
    a, b = normal(left, dtype, 1), normal(right, dtype, 2)
    for layouts in itertools.product(["plain", "transposed"], repeat=2):
        library.products = 0
        result = kernels.matmul(*map(on_gpu, (a, b), layouts))
        assert_within(result, a.astype(float) @ b, np.abs(a) @ np.abs(b), dtype)
        assert library.products or left[-1] == 1  # an outer product is elementwise


def test_layouts_that_it_cannot_take_go_to_the_numba_kernel(library):
    a = normal((3, 4))
    assert_within(kernels.matmul(on_gpu(a, "reversed"), a.T), a @ a.T, 10, "float32")
    assert not library.products


def test_gradients_accumulate_in_its_result(library):
    def gradient(device):
        x, w = (hg.tensor(normal((3, 3), seed=seed), device=device) for seed in (1, 2))
        return hg.grad(lambda w: hg.sum(hg.square(x @ w @ w @ w)))(w)

    assert_within(gradient("cuda"), gradient("cpu").numpy(), 1e3, "float32")


def test_tf32_is_opt_in_and_a_setting_selects_the_numba_kernel(library, configure):
    x = on_gpu(normal((2, 2)))
    for settings in ({}, {"tf32": True}, {"matmul": "numba"}):
        configure(**settings)
        kernels.matmul(x, x)
    assert (library.modes, library.products) == ([0, 3], 2)


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
def test_autocast_lets_it_round_a_product_and_its_gradient(wrap, library):
    x, w = normal((3, 4), seed=1), normal((4, 5), seed=2)
    gradient = wrap(hg.grad(lambda w, x: hg.sum(hg.square(x @ w))))
    operands = [hg.tensor(each, device="cuda") for each in (w, x)]
    with hg.autocast():
        for _ in range(2):
            assert_within(gradient(*operands), 2 * x.T @ (x @ w), 1e2, "float32")
    assert library.rounded == library.products == 4
