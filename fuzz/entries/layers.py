"""The layers of `hotgrad.nn`, beside PyTorch's of the same name, with the same weights."""

import copy
import math

import torch
from torch.nn.utils import rnn

import hotgrad as hg

from ..cases import Case, entry
from ..operands import Operand, constant, distinct, integers, positive, real, spread
from .images import convolution_shapes, pooling_shape
from .norms import batch_shape, epsilon


def with_weights(layer, weights):
    """A copy of a layer that holds tensors in place of its Variables, for forward mode's sake."""
    twin = copy.copy(layer)
    for name, tensor in weights.items():
        child, _, rest = name.partition(".")
        vars(twin)[child] = with_weights(vars(twin)[child], {rest: tensor}) if rest else tensor
    return twin


def layer_case(draw, name, inputs, *arguments, call=None, training=False, unit=1, **options):
    """Both layers are made from `arguments` and `options`, and their weights become operands.

    `call(layer, *inputs)` runs either, where that takes more than passing the inputs on.
    """
    name, call = name.removeprefix("nn."), call or (lambda layer, *inputs: layer(*inputs))
    ours = getattr(hg.nn, name)(*arguments, **options).to(draw.dtype).train(training)
    theirs = getattr(torch.nn, name)(*arguments, **options).double().train(training)
    weights = {}
    for key, weight in theirs.named_parameters():
        reach = 1 / math.sqrt(weight[0].numel())  # which keeps the outputs near 1
        weights[key] = real(tuple(weight.shape), -reach, reach)
    for key, buffer in theirs.named_buffers():
        if buffer.is_floating_point():
            weights[key] = constant(positive(tuple(buffer.shape)))

    def run_ours(*operands):
        given = dict(zip(weights, operands[len(inputs) :], strict=True))
        return call(with_weights(ours, given), *operands[: len(inputs)])

    def run_theirs(*operands):
        given = dict(zip(weights, operands[len(inputs) :], strict=True))
        return call(
            lambda *args, **kwargs: torch.func.functional_call(theirs, given, args, kwargs),
            *operands[: len(inputs)],
        )

    return Case(run_ours, run_theirs, [*inputs, *weights.values()], unit=unit)


@entry("nn.ReLU nn.Sigmoid nn.SiLU nn.Softplus nn.Tanh nn.Identity nn.Dropout")
def without_options(draw, name):
    draw.budget = min(draw.budget, 1000)  # the ops' own entries try the large sizes
    return layer_case(draw, name, [distinct(draw.shape())])


@entry("nn.LeakyReLU nn.GELU nn.Softmax nn.LogSoftmax nn.Flatten")
def with_one_option(draw, name):
    draw.budget = min(draw.budget, 1000)
    shape = draw.shape(1, may_be_empty=False)
    special = {"nn.LeakyReLU": 0.2, "nn.GELU": draw.pick("none", "tanh")}
    return layer_case(draw, name, [distinct(shape)], special.get(name, draw.axis(shape)))


@entry("nn.Linear")
def linear(draw, name):
    *rows, inputs, outputs = draw.sizes(4)
    return layer_case(draw, name, [real((*rows, inputs))], inputs, outputs, bias=draw.chance())


@entry("nn.Embedding")
def embedding(draw, name):
    count, rows, width = draw.sizes(3)
    padding = draw.maybe(draw.integer(-rows, rows - 1))
    return layer_case(draw, name, [integers((count,), 0, rows)], rows, width, padding)


@entry("nn.Conv1d nn.Conv2d", weight=2)
def convolution(draw, name):
    x, (outputs, _, *taps), options = convolution_shapes(draw, 1 if name == "nn.Conv1d" else 2)
    if draw.chance(0.2):
        options |= {"stride": 1, "padding": "same"}
    return layer_case(draw, name, [real(x)], x[1], outputs, taps, bias=draw.chance(), **options)


@entry("nn.MaxPool2d nn.AvgPool2d")
def pooling(draw, name):
    shape, size, options = pooling_shape(draw)
    return layer_case(draw, name, [distinct(shape)], size, **options)


@entry("nn.LayerNorm nn.RMSNorm")
def row_norm(draw, name):
    shape = draw.shape(1, may_be_empty=False)
    last = shape[-draw.integer(1, len(shape)) :]
    options = {"eps": epsilon(draw, math.prod(last)), "elementwise_affine": draw.chance(0.7)}
    return layer_case(draw, name, [spread(shape)], last, unit=4, **options)


@entry("nn.BatchNorm1d nn.BatchNorm2d", weight=2)
def batch_norm(draw, name):
    shape = batch_shape(draw, 4 if name == "nn.BatchNorm2d" else draw.integer(2, 3))
    if draw.chance():
        options = {"affine": draw.chance(), "track_running_stats": draw.chance()}
        return layer_case(draw, name, [spread(shape)], shape[1], **options)

    def training(nn, dtype):
        def start():
            layer = getattr(nn, name.removeprefix("nn."))(shape[1], momentum=0.3).to(dtype)
            return lambda x: (layer(x), layer.running_mean * 1, layer.running_var * 1)

        return start

    ours, theirs = training(hg.nn, draw.dtype), training(torch.nn, torch.float64)
    return Case(ours, theirs, [spread(shape)], stateful=True)


@entry("nn.LSTM nn.GRU", weight=4)
@entry("nn.RNN")
def recurrent(draw, name):
    batch, inputs, hidden = (draw.size(20 if draw.budget < 10_000 else 70) for _ in range(3))
    hidden = draw.size(300, least=65) if draw.budget > 100_000 else hidden  # several blocks
    layers, bidirectional = draw.pick(1, 1, 2), draw.chance(0.3)
    length = draw.integer(1, 6 // (layers + bidirectional))
    x, lengths = real((batch, length, inputs)), draw.maybe(integers((batch,), 1, length + 1))
    state = real((layers * (1 + bidirectional), batch, hidden), -1, 1)
    states = [state] * (2 if name == "nn.LSTM" else 1) * draw.chance()

    def call(layer, x, lengths, *states):
        first = states if len(states) == 2 else states[0] if states else None
        if lengths is None:
            return layer(x, first)
        if not isinstance(x, torch.Tensor):
            return layer(x, first, lengths=lengths)
        out, last = layer(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False), first)
        return rnn.pad_packed_sequence(out, True, total_length=length)[0], last

    options = {"bias": draw.chance(0.7), "batch_first": True, "bidirectional": bidirectional}
    operands = [x, lengths, *states]
    return layer_case(draw, name, operands, inputs, hidden, layers, call=call, **options)


@entry("nn.LSTMCell nn.GRUCell")
def recurrent_cell(draw, name):
    def call(layer, x, *states):
        return layer(x, states if len(states) == 2 else states[0] if states else None)

    batch, inputs, hidden = draw.pick((), (draw.size(20),)), draw.size(40), draw.size(40)
    states = [real((*batch, hidden), -1, 1)] * (2 if name == "nn.LSTMCell" else 1) * draw.chance()
    operands = [real((*batch, inputs)), *states]
    return layer_case(draw, name, operands, inputs, hidden, call=call, bias=draw.chance(0.7))


@entry("nn.GLU")
def gated_linear_unit(draw, name):
    shape = list(draw.shape(1, may_be_empty=False))
    axis = draw.axis(shape)
    shape[axis] += shape[axis] % 2
    return layer_case(draw, name, [real(tuple(shape))], axis)


@entry("nn.MultiheadAttention", weight=3)
def multihead_attention(draw, name):
    def padding(rng):
        hidden = rng.random((batch, keys)) < 0.3
        hidden[:, 0] = False  # PyTorch gives NaN for a query that sees no key
        return hidden

    def call(layer, query, key, value, mask):
        key = query if key is None else key
        # Without weights, PyTorch takes a kernel that has no second derivative.
        weighs = need_weights or isinstance(query, torch.Tensor)
        out = layer(query, key, key if value is None else value, mask, weighs)
        return out if need_weights else out[0]

    batch, heads, need_weights = draw.integer(1, 3), draw.integer(1, 4), draw.chance(0.3)
    width, queries = heads * draw.size(16), draw.size(min(draw.budget // 8, 150))
    keys, kdim, vdim, others = queries, None, None, [None, None]
    if draw.chance():
        keys, kdim, vdim = draw.size(150), draw.maybe(draw.size(20)), draw.maybe(draw.size(20))
        others = [real((batch, keys, size or width)) for size in (kdim, vdim)]
    inputs = [real((batch, queries, width)), *others, draw.maybe(Operand(padding, False))]
    options = {"bias": draw.chance(0.7), "kdim": kdim, "vdim": vdim, "batch_first": True}
    return layer_case(draw, name, inputs, width, heads, call=call, **options)
