"""bfloat16 storage, and the tile under autocast. Their operands are ones that it holds exactly."""

import contextlib

import torch
from torch.nn import functional

import hotgrad as hg
from hotgrad.kernels.launchers.microkernels import available, force
from hotgrad.ops.nn.recurrent import Inputs, recur

from ..cases import Case, entry
from ..operands import constant, grid, integers, real
from .images import convolution_shapes
from .products import product_sizes

MICROKERNELS = available()
_COARSE = 2.0**12  # the unit that takes the bound of float32 to that of bfloat16


@contextlib.contextmanager
def _rounding_everything(microkernel):
    force(microkernel)
    try:
        with hg.autocast():
            yield
    finally:
        force(None)


@entry("bfloat16_product", weight=10)
def bfloat16_product(draw, name):
    """bfloat16 holds the grid's values exactly, so rounding them leaves the usual bound."""
    rows, depth, columns = product_sizes(draw)
    if draw.chance(0.05):  # several blocks of columns, over which the packed rows are kept
        rows, depth, columns = draw.size(60), draw.size(60), draw.integer(1030, 2500)
    # Deep and wide enough that transposed rows are turned as they are packed.
    if transposed := draw.chance(0.1):
        rows, depth, columns = draw.size(60, 2), draw.integer(300, 500), draw.integer(130, 200)
    tiled, relu, flipped = draw.chance(), draw.chance(0.3), draw.chance(0.3)
    microkernel = draw.pick(*MICROKERNELS)

    def ours(x, weight, addend):
        x, narrow = x.mT if transposed else x, weight.astype(hg.bfloat16)
        with _rounding_everything(microkernel) if tiled else contextlib.nullcontext():
            y = ((narrow.mT @ x.mT).mT if flipped else x @ narrow) + addend
        return hg.relu(y) if relu else y

    def theirs(x, weight, addend):
        x = x.mT if transposed else x
        return torch.relu(x @ weight + addend) if relu else x @ weight + addend

    batch = draw.sizes(draw.pick(0, 0, 1), 3)
    matrix = (depth, rows) if transposed else (rows, depth)
    shapes = (*batch, *matrix), (depth, columns), draw.broadcastable((rows, columns))
    x, weight, addend = map(grid, shapes)
    # The tile would round the upstream gradient, which is not on the grid.
    return Case(ours, theirs, [constant(x) if tiled else x, constant(weight), addend])


@entry("bfloat16_result", weight=3)
def bfloat16_result(draw, name):
    """So shallow a sum of the grid's values is exact, and both libraries round it once."""
    rows, depth, columns = draw.size(100), draw.size(40), draw.size(150)
    microkernel = draw.pick(None, *MICROKERNELS)

    def ours(a, b):
        with _rounding_everything(microkernel):
            return (a.astype(hg.bfloat16) @ b.astype(hg.bfloat16)).astype(a.dtype)

    @torch.compiler.disable
    def theirs(a, b):
        return (a @ b).bfloat16().to(a.dtype)

    return Case(ours, theirs, [constant(grid((rows, depth))), constant(grid((depth, columns)))])


@entry("bfloat16_elementwise", weight=4)
def bfloat16_elementwise(draw, name):
    """Both libraries work in float32 and round once, so they agree to the bit."""
    shape = draw.shape()
    operands = [constant(real(each)) for each in (shape, draw.broadcastable(shape))]

    def ours(a, b):
        product = a.astype(hg.bfloat16) * b.astype(hg.bfloat16)
        return hg.where(product > 0, product, -product).astype(a.dtype)

    @torch.compiler.disable  # the back end may keep the product in float32
    def theirs(a, b):
        return (a.bfloat16() * b.bfloat16()).abs().to(a.dtype)

    return Case(ours, theirs, operands)


@entry("bfloat16_convolution", weight=6)
def bfloat16_convolution(draw, name):
    """Its results are all three passes, so that the upstream gradient is on the grid too."""
    x, weight, options = convolution_shapes(draw, 2)
    examples = (torch.empty(each, device="meta") for each in (x, weight))
    shape = functional.conv2d(*examples, **options).shape
    microkernel = draw.pick(*MICROKERNELS)

    def ours(x, weight, upstream, **options):
        with _rounding_everything(microkernel):
            y, pull_back = hg.vjp(lambda x, weight: hg.conv2d(x, weight, **options), x, weight)
            return y, *pull_back(upstream)

    def theirs(x, weight, upstream, **options):
        return (
            functional.conv2d(x, weight, **options),
            torch.nn.grad.conv2d_input(x.shape, weight, upstream, **options),
            torch.nn.grad.conv2d_weight(x, weight.shape, upstream, **options),
        )

    return Case(ours, theirs, [constant(grid(each)) for each in (x, weight, tuple(shape))], options)


@entry("bfloat16_attention", weight=3)
def bfloat16_attention(draw, name):
    """Each query is its key's code, scaled until the softmax is exactly zeros and a one."""
    queries, keys, features = draw.size(150), draw.size(200), draw.size(70)
    bits = torch.arange(keys)[:, None] >> torch.arange(draw.integer(8, 40)).clamp(max=8) & 1
    codes, picked = 2.0 * bits.numpy() - 1, draw.rng.integers(0, keys, queries)
    microkernel = draw.pick(*MICROKERNELS)

    def ours(v):
        q, k = (hg.tensor(each[None], v.dtype) for each in (codes[picked], codes))
        with _rounding_everything(microkernel):
            return hg.attention(q, k, v, scale=512.0)

    return Case(ours, lambda v: v[:, picked], [constant(grid((1, keys, features)))])


@entry("bfloat16_linear_loss", weight=2)
def bfloat16_linear_loss(draw, name):
    rows, features, classes = draw.size(100), draw.size(100), draw.size(900, draw.pick(1, 512))
    microkernel = draw.pick(*MICROKERNELS)

    def ours(x, weight, labels):
        with _rounding_everything(microkernel):
            return hg.linear_cross_entropy(x, weight, labels, reduction="none")

    def theirs(x, weight, labels):
        return functional.cross_entropy(x @ weight.T, labels, reduction="none")

    factors = [constant(grid((count, features))) for count in (rows, classes)]
    return Case(ours, theirs, [*factors, integers((rows,), 0, classes)], unit=features**0.5)


@entry("bfloat16_linear_loss_gradients", weight=2)
def bfloat16_linear_loss_gradients(draw, name):
    """The logits' gradient is rounded, so these are held only to bfloat16's precision."""
    rows, features, classes = draw.size(100), draw.size(100), draw.size(900, 512)
    microkernel = draw.pick(*MICROKERNELS)

    def ours(x, weight, labels):
        with _rounding_everything(microkernel):
            return hg.grad(hg.linear_cross_entropy, (0, 1))(x, weight, labels, reduction="sum")

    def theirs(x, weight, labels):
        slopes = (x @ weight.T).softmax(1) - functional.one_hot(labels.long(), classes)
        return slopes @ weight, slopes.T @ x

    factors = [constant(grid((count, features))) for count in (rows, classes)]
    unit = features**0.5 if draw.dtype == "float64" else _COARSE
    return Case(ours, theirs, [*factors, integers((rows,), 0, classes)], unit=unit)


@entry("bfloat16_recurrence", weight=2)
def bfloat16_recurrence(draw, name):
    """One step of a GRU, since the next would round its result."""
    batch, features, units = draw.size(30, 4), draw.size(50), draw.size(60)
    microkernel = draw.pick(*MICROKERNELS)

    def ours(x, hidden, weight_ih, weight_hh):
        with _rounding_everything(microkernel):
            inputs = Inputs(x[:, None], weight_ih, weight_hh, None, None, hidden, None, None)
            return recur("GRU", inputs, False)[0][:, 0]

    shapes = (batch, features), (batch, units), (3 * units, features), (3 * units, units)
    return Case(ours, torch.gru_cell, [constant(grid(shape)) for shape in shapes])


@entry("bfloat16_layers", weight=3)
def bfloat16_layers(draw, name):
    """Attention, a GRU's step and the fused loss on bfloat16 tensors, which round their results."""
    rows, features, units = draw.size(40), draw.size(50), draw.size(60)
    microkernel, labels = draw.pick(None, *MICROKERNELS), draw.rng.integers(0, 512, rows)

    def gru(x, hidden, weight_ih, weight_hh):
        inputs = Inputs(x[:, None], weight_ih, weight_hh, None, None, hidden, None, None)
        return recur("GRU", inputs, False)[0][:, 0]

    layer, theirs, shapes = draw.pick(
        (gru, torch.gru_cell, [(n, d) for n in (rows, 3 * units) for d in (features, units)]),
        (
            hg.attention,
            functional.scaled_dot_product_attention,
            [(2, rows, features), (2, units, features), (2, units, 5)],
        ),
        (
            lambda x, weight: hg.linear_cross_entropy(x, weight, labels),
            lambda x, weight: functional.cross_entropy(x @ weight.T, torch.tensor(labels)),
            [(rows, features), (512 + units, features)],
        ),
    )

    def ours(*operands):
        with _rounding_everything(microkernel):
            return layer(*(x.astype(hg.bfloat16) for x in operands)).astype(operands[0].dtype)

    unit = _COARSE * (2.0**29 if draw.dtype == "float64" else 1)
    return Case(ours, theirs, [constant(grid(shape)) for shape in shapes], unit=unit)
