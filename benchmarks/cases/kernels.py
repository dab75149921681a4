"""The four hot kernels, as each library does them best."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..harness.timing import Case
from .data import Operand, integers


def _numpy_cross_entropy(logits, labels):
    rows = np.arange(len(labels))
    shifted = logits - logits.max(axis=1, keepdims=True)
    picked = shifted[rows, labels]
    gradient = np.exp(shifted, out=shifted)
    totals = gradient.sum(axis=1)
    gradient *= (1 / totals)[:, None]
    gradient[rows, labels] -= 1
    return np.log(totals) - picked, gradient


def _torch_cross_entropy(logits, labels):
    # Written out, because going through autograd is slower.
    log_probabilities, column = logits.log_softmax(1), labels.unsqueeze(1)
    loss = log_probabilities.gather(1, column).neg_().squeeze(1)
    minus_ones = logits.new_full(column.shape, -1)
    return loss, log_probabilities.exp_().scatter_add_(1, column, minus_ones)


def _jax_cross_entropy(logits, labels):
    import jax

    shifted = logits - logits.max(axis=1, keepdims=True)
    exponentials = jax.numpy.exp(shifted)
    totals = exponentials.sum(axis=1, keepdims=True)
    loss = jax.numpy.log(totals) - jax.numpy.take_along_axis(shifted, labels[:, None], axis=1)
    hot = jax.nn.one_hot(labels, logits.shape[1], dtype=logits.dtype)
    return loss[:, 0], exponentials / totals - hot


PEER_FUNCTIONS = {"matmul": "matmul", "bias_add": "add", "broadcast_mul": "multiply"}


def _peer_function(kernel, module, cross_entropy):
    return getattr(module, PEER_FUNCTIONS[kernel]) if kernel in PEER_FUNCTIONS else cross_entropy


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
        function = _peer_function(self.kernel, np, _numpy_cross_entropy)
        return partial(function, self.a.view(a), self.b.view(b))

    def _in_torch(self, a, b):
        import torch

        function = _peer_function(self.kernel, torch, _torch_cross_entropy)
        a, b = torch.tensor(a), torch.tensor(b)
        flip_a, flip_b = self.a.layout == "reversed", self.b.layout == "reversed"
        a, b = a if flip_a else self.a.view(a), b if flip_b else self.b.view(b)
        if flip_a or flip_b:  # PyTorch has no negative strides, so it must copy
            return lambda: function(a.flip(0) if flip_a else a, b.flip(0) if flip_b else b)
        return partial(function, a, b)

    def _in_jax(self, a, b):
        from ..frameworks.jax_side import jax

        function = _peer_function(self.kernel, jax.numpy, _jax_cross_entropy)
        # JAX has no views: the compiler gets the same memory, and the slicing to fuse.
        compiled = jax.jit(lambda a, b: function(self.a.view(a), self.b.view(b)))
        a, b = jax.device_put(a), jax.device_put(b)
        if self.kernel == "softmax_cross_entropy":
            return lambda: [result.block_until_ready() for result in compiled(a, b)]
        return lambda: compiled(a, b).block_until_ready()


def product(m, k, n, a="plain", b="plain", batch=(), **options):
    return Kernel("matmul", Operand((*batch, m, k), a), Operand((*batch, k, n), b), **options)


def bias_add(shape, layout="plain", **options):
    return Kernel("bias_add", Operand(shape, layout), Operand(shape[-1:]), **options)


def broadcast_mul(a, b, layout="plain", **options):
    return Kernel("broadcast_mul", Operand(a, layout), Operand(b), **options)


def cross_entropy(rows, classes, layout="plain", **options):
    logits = Operand((rows, classes), layout)
    return Kernel("softmax_cross_entropy", logits, Operand((rows,)), **options)
