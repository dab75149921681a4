"""The kernels of `hotgrad.kernels` that write to an `out` of any layout."""

import numpy as np
import torch

import hotgrad as hg

from ..cases import Case, entry
from ..operands import constant, laid_out, real
from .products import product_sizes


def call_with_out(a, b, *, kernel, shape, layout_seed):
    out = np.full(shape, np.nan, a.dtype)
    out = laid_out(out, np.random.default_rng(layout_seed), may_repeat=False)
    return np.array(getattr(hg.kernels, kernel)(a, b, out=out))


# As an op, so that a trace can call it.
CALL_WITH_OUT = hg.register_op("fuzz_call_with_out", call_with_out, hg.NOT_DIFFERENTIABLE)
REFERENCES = {"matmul": torch.matmul, "broadcast_mul": torch.multiply, "bias_add": torch.add}


@entry("kernels.bias_add kernels.broadcast_mul", weight=2)
@entry("kernels.matmul", weight=6)
def with_out(draw, name):
    kernel = name.removeprefix("kernels.")
    if kernel == "matmul":
        rows, depth, columns = product_sizes(draw)
        a, b, shape = (rows, depth), (depth, columns), (rows, columns)
    else:
        a = shape = draw.shape(1)
        b = shape[-1:] if kernel == "bias_add" else draw.broadcastable(shape)
    return Case(
        CALL_WITH_OUT,
        lambda a, b, **_: REFERENCES[kernel](a, b),
        [constant(real(a, -1, 1)), constant(real(b, -1, 1))],
        {"kernel": kernel, "shape": shape, "layout_seed": draw.integer(0, 2**31)},
    )
