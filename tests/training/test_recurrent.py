"""Recurrent layers over whole sequences, beside PyTorch's packed sequences."""

import numpy as np
import pytest
from numpy_device import NumPyDevice
from test_layers import assert_same, flatten, pair

import hotgrad as hg
from hotgrad import nn

torch = pytest.importorskip("torch")
each_layer = pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])


def their_results(layer, x, states, lengths, seeds):
    """The outputs and last states, and the gradients of x, the first states and the weights."""
    x, *states = sources = [torch.tensor(each, requires_grad=True) for each in (x, *states)]
    rnn = torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    out, last = layer(packed, tuple(states) if len(states) == 2 else states[0])
    results = flatten((rnn.pad_packed_sequence(out, True, total_length=x.shape[1])[0], last))
    upstream = list(map(torch.tensor, seeds))
    return *results, *torch.autograd.grad(results, [*sources, *layer.parameters()], upstream)


def our_results(layer, x, states, lengths, seeds):
    with hg.GradientTape() as tape:
        tape.watch([x, *states])
        results = flatten(layer(x, states if len(states) == 2 else states[0], lengths=lengths))
    gradients = tape.gradient(results, [x, *states, *layer.parameters()], output_gradients=seeds)
    return *results, *gradients


def draw(name, batch, length, hidden, stacked):
    """Sequences of three features with NaN in their padding, states, lengths and seeds."""
    rng = np.random.default_rng(0)
    lengths, x = rng.integers(1, length + 1, batch), rng.normal(size=(batch, length, 3))
    out_seed = rng.normal(size=(batch, length, 2 * hidden))
    x[np.arange(length) >= lengths[:, None]] = np.nan
    states, seeds = rng.normal(size=(2, 2 if name == "LSTM" else 1, stacked, batch, hidden))
    return x, list(states), lengths, [out_seed, *seeds]


def as_tensors(x, states, lengths, seeds, device="cpu"):
    x, lengths = hg.tensor(x, device=device), hg.tensor(lengths, device=device)
    states, seeds = ([hg.tensor(each, device=device) for each in part] for part in (states, seeds))
    return x, states, lengths, seeds


@each_layer
@pytest.mark.parametrize(
    ("batch", "length", "hidden"),
    [(1, 1, 1), (2, 1, 256), (5, 6, 4), (3, 5, 150), (61, 4, 19), (57, 3, 345)],
)
def test_lengths_give_what_packed_sequences_do(name, batch, length, hidden):
    layers = 2 if hidden < 300 else 1
    ours, theirs = pair(name, 3, hidden, layers, batch_first=True, bidirectional=True)
    data = draw(name, batch, length, hidden, 2 * layers)
    assert_same(our_results(ours, *as_tensors(*data)), their_results(theirs, *data))


@each_layer
def test_a_trace_reads_the_lengths_again_and_checks_them(name):
    ours, theirs = pair(name, 3, 4, batch_first=True, bidirectional=True)
    data = draw(name, 5, 6, 4, 2)
    x, states, lengths, seeds = as_tensors(*data)
    traced = hg.function(lambda lengths: our_results(ours, x, states, lengths, seeds))
    traced(hg.ones_like(lengths))
    assert_same(traced(lengths), their_results(theirs, *data))
    assert traced.cache_info().hits == 1
    with pytest.raises(ValueError, match=f"{name}: each length must be from 1 to 6"):
        traced(lengths + 6)


@each_layer
def test_a_device_with_only_the_primitives_goes_step_by_step(name):
    ours, theirs = pair(name, 3, 4, batch_first=True, bidirectional=True)
    data, device = draw(name, 5, 6, 4, 2), NumPyDevice()
    results = our_results(ours.to(device), *as_tensors(*data, device))
    assert_same(results, their_results(theirs, *data))


@each_layer
def test_a_traced_gradient_is_differentiated_under_a_tape(name):
    layer, x = (
        pair(name, 3, 4, batch_first=True)[0],
        hg.tensor(np.linspace(-1, 1, 30).reshape(2, 5, 3)),
    )
    slope = hg.function(hg.grad(lambda x: hg.sum(layer(x, lengths=[5, 2])[0] ** 2)))
    slope(x)
    curvature = hg.grad(lambda x: hg.sum(slope(x)))(x)
    differences = (slope(x + 1e-6) - slope(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(curvature.numpy(), differences.numpy(), atol=1e-8)


@each_layer
def test_a_persistent_tape_keeps_the_gates_for_a_second_gradient(name):
    layer, x = getattr(nn, name)(3, 4), hg.Variable(np.ones((2, 5, 3), np.float32))
    with hg.GradientTape(persistent=True) as tape:
        loss = hg.sum(layer(x)[0])
    first = tape.gradient(loss, x).numpy()
    np.testing.assert_array_equal(tape.gradient(loss, x).numpy(), first)


def test_one_sequence_takes_one_length_and_no_sequences_take_none():
    layer, x = nn.GRU(3, 4), np.linspace(-1, 1, 15).reshape(5, 3)
    (out, last), (short, short_last) = layer(x, lengths=2), layer(x[:2])
    np.testing.assert_allclose(out.numpy(), np.pad(short.numpy(), [(0, 3), (0, 0)]), atol=1e-6)
    np.testing.assert_allclose(last.numpy(), short_last.numpy(), atol=1e-6)
    assert layer(np.ones((0, 5, 3)), lengths=[])[0].shape == (0, 5, 4)


@pytest.mark.parametrize(
    ("lengths", "error", "says"),
    [
        ([0, 3], ValueError, "from 1 to 5, not 0"),
        ([6, 3], ValueError, "from 1 to 5, not 6"),
        ([3], ValueError, r"shape \(1,\)"),
        (3, ValueError, r"shape \(\)"),
        ([2.0, 3.0], TypeError, "integers"),
        ([True, True], TypeError, "integers"),
    ],
)
def test_bad_lengths_are_refused(lengths, error, says):
    with pytest.raises(error, match=f"LSTM: .*{says}"):
        nn.LSTM(3, 4)(np.ones((2, 5, 3)), lengths=lengths)


def test_a_replaced_weight_of_another_shape_is_refused():
    layer = nn.GRU(3, 4)
    layer.weight_hh_l0 = hg.Variable(np.ones((12, 3), np.float32))
    with pytest.raises(ValueError, match=r"GRU: weight_hh has shape \(12, 3\)"):
        layer(np.ones((2, 5, 3)))


def test_dropout_acts_between_the_layers_of_an_rnn_while_training():
    (ours, theirs), x = pair("RNN", 3, 4, 2, batch_first=True, dropout=1.0), np.ones((2, 5, 3))
    assert_same(ours(x), theirs(torch.tensor(x)))
    assert_same(ours.eval()(x), theirs.eval()(torch.tensor(x)))


@pytest.mark.parametrize("name", ["RNN", "LSTMCell", "GRUCell"])
def test_bfloat16_weights_give_bfloat16(name):
    layer, x = pair(name, 3, 4)[0].to("bfloat16"), np.linspace(-1, 1, 15).reshape(5, 3)
    narrow, wide = flatten(layer(x)), flatten(layer.to("float64")(x))
    for found, expected in zip(narrow, wide, strict=True):
        assert found.dtype == hg.bfloat16
        np.testing.assert_allclose(found.astype("float64"), expected, atol=0.02)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), ValueError, "RNN: .*'gelu'"),
        (lambda: nn.GRUCell(3, 4)(hg.ones((2, 5, 3))), ValueError, r"GRUCell: .*\(2, 5, 3\)"),
        (lambda: nn.GRUCell(3, 4)(hg.ones((2, 3)), hg.ones((1, 4))), ValueError, r"\(1, 4\)"),
        (lambda: nn.LSTMCell(3, 4)(hg.ones((2, 3)), hg.ones((2, 4))), TypeError, "a pair"),
    ],
)
def test_bad_options_and_states_are_refused(call, error, says):
    with pytest.raises(error, match=says):
        call()
