"""The four hot kernels, as each library does them best."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..harness.timing import Case, fastest
from .cross_entropy import CROSS_ENTROPIES
from .data import Operand, integers

PEER_NAMES = {"matmul": "matmul", "bias_add": "add", "broadcast_mul": "multiply"}


def _peer_spellings(kernel, module):
    """The ways to write `kernel` in a peer's module. Which is fastest depends on the shape."""
    if kernel == "softmax_cross_entropy":
        return CROSS_ENTROPIES[module.__name__]
    return [getattr(module, PEER_NAMES[kernel])]


@dataclass(frozen=True)
class Kernel(Case):
    """One call of a function in `hotgrad.kernels`. For cross-entropy, `b` is the labels."""

    kernel: str
    a: Operand
    b: Operand
    dtype: str = "float32"
    label: str = ""
    copy_first: bool = False

    @property
    def name(self):
        width = " f64" if self.dtype == "float64" else ""
        kernel = self.kernel.removeprefix("softmax_")
        return (self.label or f"{kernel} {self.a} {self.b}") + width

    @property
    def tolerance(self):
        return 1e-3 if self.dtype == "float32" else 1e-10

    @property
    def _result_size(self):
        a, b = self.a.shape, self.b.shape
        if self.kernel == "matmul":
            return math.prod(np.broadcast_shapes(a[:-2], b[:-2])) * a[-2] * b[-1]
        if self.kernel == "softmax_cross_entropy":
            return self.a.size
        return math.prod(np.broadcast_shapes(a, b))

    @property
    def flops(self):
        products = self._result_size * self.a.shape[-1] if self.kernel == "matmul" else 0
        return products * (2 if self.dtype == "float32" else 4)

    @property
    def bytes_moved(self):
        return (self.a.size + self.b.size + self._result_size) * np.dtype(self.dtype).itemsize

    def prepare(self, library):
        a = self.a.stored(1, self.dtype)
        if self.kernel == "softmax_cross_entropy":
            b = integers(self.b.shape, 2, below=self.a.shape[-1])
        else:
            b = self.b.stored(2, self.dtype)
        return getattr(self, f"_in_{library}")(a, b)

    def _in_hotgrad(self, a, b):
        from hotgrad import kernels

        function, a, b = getattr(kernels, self.kernel), self.a.view(a), self.b.view(b)
        if self.copy_first:
            return lambda: function(np.ascontiguousarray(a), np.ascontiguousarray(b))
        return partial(function, a, b)

    def _in_numpy(self, a, b):
        a, b = self.a.view(a), self.b.view(b)
        return fastest([partial(function, a, b) for function in _peer_spellings(self.kernel, np)])

    def _in_torch(self, a, b):
        import torch

        a, b = torch.tensor(a), torch.tensor(b)
        flip_a, flip_b = self.a.layout == "reversed", self.b.layout == "reversed"
        a, b = a if flip_a else self.a.view(a), b if flip_b else self.b.view(b)

        def bound(function):
            if flip_a or flip_b:  # PyTorch has no negative strides, so it must copy
                return lambda: function(a.flip(0) if flip_a else a, b.flip(0) if flip_b else b)
            return partial(function, a, b)

        return fastest([bound(function) for function in _peer_spellings(self.kernel, torch)])

    def _in_jax(self, a, b):
        from ..frameworks.jax_side import jax

        a, b = jax.device_put(a), jax.device_put(b)

        def bound(function):
            # JAX has no views: the compiler gets the same memory, and the slicing to fuse.
            compiled = jax.jit(lambda a, b: function(self.a.view(a), self.b.view(b)))
            if self.kernel == "softmax_cross_entropy":
                return lambda: [result.block_until_ready() for result in compiled(a, b)]
            return lambda: compiled(a, b).block_until_ready()

        return fastest([bound(function) for function in _peer_spellings(self.kernel, jax.numpy)])


@dataclass(frozen=True)
class KernelInLoop(Kernel):
    """A loop of such calls, in Python or compiled by Numba."""

    compiled: bool = True
    units = 200

    def _in_hotgrad(self, a, b):
        import numba

        from hotgrad import kernels

        function, count = getattr(kernels, self.kernel), self.units

        def loop(a, b):
            for _ in range(count):
                result = function(a, b)
            return result

        return partial(numba.njit(loop) if self.compiled else loop, self.a.view(a), self.b.view(b))


def product(m, k, n, a="plain", b="plain", batch=(), **options):
    return Kernel("matmul", Operand((*batch, m, k), a), Operand((*batch, k, n), b), **options)


def bias_add(shape, layout="plain", **options):
    return Kernel("bias_add", Operand(shape, layout), Operand(shape[-1:]), **options)


def broadcast_mul(a, b, layout="plain", **options):
    return Kernel("broadcast_mul", Operand(a, layout), Operand(b), **options)


def cross_entropy(rows, classes, layout="plain", **options):
    logits = Operand((rows, classes), layout)
    return Kernel("softmax_cross_entropy", logits, Operand((rows,)), **options)
