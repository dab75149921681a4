"""A trace multiplies a small embedding's table, and not each row that was looked up in it."""

import json
import re

import numpy as np
import pytest
from op_table import checks

import hotgrad as hg
from hotgrad import nn

torch = pytest.importorskip("torch")

TOKENS, FEATURES, OUTPUTS, IDS_SHAPE = 7, 32, 5, (4, 9)
UNUSED = TOKENS - 1


def linear(ops, x, table, weight, bias):
    return ops.linear(x, weight, bias)


# What is done with the rows that were looked up.
LAYERS = {
    "linear": linear,
    "relu": lambda ops, x, table, weight, bias: ops.relu(ops.linear(x, weight, bias)),
    "matmul": lambda ops, x, table, weight, bias: x @ weight.mT + bias,
    "flattened": lambda ops, x, *others: linear(ops, x.reshape((-1, FEATURES)), *others),
    "rows joined": lambda ops, x, table, weight, bias: (
        x.reshape((-1, FEATURES // 2)) @ weight[:, ::2].mT + bias
    ),
    "residual": lambda ops, x, *others: linear(ops, x, *others) + x[..., :OUTPUTS],
    "tied": lambda ops, x, table, weight, bias: ops.linear(x, weight, bias) * table.sum(),
}


def operands(ids_shape=IDS_SHAPE):
    rng = np.random.default_rng(0)
    shapes = (TOKENS, FEATURES), (OUTPUTS, FEATURES), (OUTPUTS,)
    return [rng.integers(0, UNUSED, ids_shape), *map(rng.standard_normal, shapes)]


def with_gradients(layer, padding=None):
    def both(ids, *weights):
        def run(table, weight, bias):
            return layer(hg, hg.embedding(ids, table, padding_idx=padding), table, weight, bias)

        out, pull_back = hg.vjp(run, *weights)
        return [out, *pull_back(hg.cos(out))]

    return both


def assert_as_in_pytorch(layer, arrays, padding=None):
    found = checks.replayed(with_gradients(layer, padding))(*map(hg.asarray, arrays))
    ids, *weights = map(torch.tensor, arrays)
    leaves, ops = [x.requires_grad_() for x in weights], torch.nn.functional
    out = layer(ops, ops.embedding(ids, weights[0], padding), *weights)
    expected = out, *torch.autograd.grad(out, leaves, out.cos())
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), 1e-11, 1e-11)


def product_shapes(function, *arrays):
    """Of the result of each matrix product that a trace of the function plans."""
    listing = str(hg.function(function).graph(*map(hg.asarray, arrays)))
    return [tuple(json.loads(shape)) for shape in re.findall(r"(\[.*\]) = matmul", listing)]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("padding", [None, 2])
def test_values_and_gradients_are_pytorch_s(name, padding):
    assert_as_in_pytorch(LAYERS[name], operands(), padding)


@pytest.mark.parametrize("name", ["linear", "matmul"])
def test_a_nan_in_an_unused_row_reaches_nothing(name):
    arrays = operands()
    arrays[1][UNUSED] = np.nan
    assert_as_in_pytorch(LAYERS[name], arrays)


def test_a_nan_in_the_weight_does_not_reach_an_unused_row():
    arrays = operands()
    arrays[2][0, 0] = np.nan
    assert_as_in_pytorch(linear, arrays)


def test_only_a_table_that_the_ids_outnumber_is_multiplied():
    by_weight, both = (OUTPUTS, FEATURES), with_gradients(linear)
    on_table = {(TOKENS, OUTPUTS), (TOKENS, FEATURES), by_weight}
    assert set(product_shapes(both, *operands())) == on_table
    on_rows = {(2, 3, OUTPUTS), (2, 3, FEATURES), by_weight}
    assert set(product_shapes(both, *operands((2, 3)))) == on_rows


def test_a_bad_id_is_refused_in_a_replay():
    traced, (ids, *weights) = hg.function(with_gradients(linear)), map(hg.asarray, operands())
    traced(ids, *weights)
    with pytest.raises(IndexError, match="embedding"):
        traced(ids + TOKENS, *weights)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_recurrent_layer_is_as_in_pytorch(kind, bidirectional):
    options = {"batch_first": True, "bidirectional": bidirectional}
    ours, theirs = (getattr(module, kind)(FEATURES, 6, **options) for module in (nn, torch.nn))
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    names, (ids, table, *_) = list(theirs.state_dict()), operands()
    table = table.astype(np.float32)

    def gradients(ids, table):
        with hg.GradientTape() as tape:
            tape.watch(table)
            loss = hg.sin(ours(hg.embedding(ids, table))[0]).sum()
        return tape.gradient(loss, [table, *(getattr(ours, name) for name in names)])

    found = checks.replayed(gradients)(hg.asarray(ids), hg.asarray(table))
    assert all(len(shape) == 2 for shape in product_shapes(gradients, ids, table))
    leaf = torch.tensor(table, dtype=torch.float64, requires_grad=True)
    loss = theirs.double()(leaf[torch.tensor(ids)])[0].sin().sum()
    expected = torch.autograd.grad(loss, [leaf, *(getattr(theirs, name) for name in names)])
    for gradient, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(gradient.numpy(), wanted, 0, 1e-5 * wanted.abs().max().item())


def test_a_recurrent_layer_without_its_weight_is_refused():
    layer = nn.LSTM(4, 3, 2)
    layer.weight_ih_l1 = None
    with pytest.raises(TypeError, match="LSTM: a weight is None"):
        layer(hg.zeros((2, 5, 4)))
