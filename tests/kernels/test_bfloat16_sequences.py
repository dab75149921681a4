"""Attention, recurrences and the fused loss in bfloat16, on every microkernel."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.core.op import find_op
from hotgrad.kernels.arrays.array import from_numpy
from hotgrad.kernels.launchers import attention, recurrent
from hotgrad.kernels.launchers.linear_loss import linear_loss
from hotgrad.kernels.launchers.microkernels import available, force
from hotgrad.kernels.system import debug
from hotgrad.ops.nn.recurrent import Inputs, recur

torch = pytest.importorskip("torch")


@pytest.fixture(params=[None, *available()])
def rounds(request):
    force(request.param)
    yield request.param is not None
    force(None)


def drawn(*shape, scale=1.0):
    """In float64, with values that bfloat16 holds."""
    return (
        (np.random.default_rng(shape).standard_normal(shape) * scale).astype(bfloat16).astype(float)
    )


def array(x, dtype=np.float32):
    return from_numpy(x.astype(dtype))


def leaves(*arrays):
    return [torch.tensor(x, requires_grad=True) for x in arrays]


def assert_near(ours, theirs, rounded=True):
    """Within a few roundings to bfloat16, or else to float32, of the largest value."""
    for our, their in zip(ours, theirs, strict=True):
        their = their.detach().numpy()
        bound = (2**-6 if rounded else 2**-17) * np.abs(their).max()
        np.testing.assert_allclose(our.numpy().astype(float), their, 0, bound)


def exact_attention(q, k, v, g, seen):
    q, k, v = leaves(q, k, v)
    each_k, each_v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    seen = torch.tensor(seen)
    out = ((0.3 * q @ each_k.mT).masked_fill(~seen, -1e30).softmax(-1) * seen) @ each_v
    return out, *torch.autograd.grad(out, (q, k, v), torch.tensor(g.copy()))


@pytest.mark.parametrize(
    ("given", "made"), [(np.float32, np.float32), (bfloat16, np.float32), (bfloat16, bfloat16)]
)
@pytest.mark.parametrize(
    ("key_heads", "queries", "keys", "features", "values", "offset"),
    [
        (2, 5, 3, 7, 1, None),
        (1, 70, 150, 33, 20, 60),
        (2, 64, 160, 32, 64, None),
        (1, 90, 40, 1, 5, -50),
    ],
)
def test_attention(key_heads, queries, keys, features, values, offset, given, made, rounds):
    q, g = drawn(2, 2, queries, features), drawn(2, 2, queries, values)[::-1]
    k, v = drawn(2, key_heads, keys, features), drawn(2, key_heads, values, keys).swapaxes(2, 3)
    causal = offset is not None
    rest = None, None, from_numpy(np.array(offset)) if causal else None, causal, 0.3, 0.0, rounds
    inputs = [array(x, given) for x in (q, k, v)]
    out, statistics = attention.attend(*inputs, *rest, dtype=made)
    gradients = attention.attend_grad(array(g, given), out, statistics, *inputs, *rest, dtype=made)
    assert {x.dtype for x in (out, *gradients)} == {np.dtype(made)}
    assert statistics.dtype == np.float32
    seen = np.tri(queries, keys, offset if causal else keys, bool)
    rounded = rounds or bfloat16 in (given, made)
    assert_near((out, *gradients), exact_attention(q, k, v, g, seen), rounded)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_attention_leaves_out_a_hidden_nan(dtype, rounds):
    q, g, (k, v) = drawn(1, 2, 40, 20), drawn(2, 1, 40, 20)[None, :, 0], drawn(2, 1, 1, 140, 20)
    seen = np.tile(np.arange(140) != 7, (40, 1))
    expected = exact_attention(q, k, v, g, seen)
    k[..., 7, :] = v[..., 7, :] = np.nan
    with hg.autocast(rounds):
        inputs = (hg.asarray(x.astype(dtype)) for x in (q, k, v))
        out, pull_back = hg.vjp(lambda *x: hg.attention(*x, mask=seen, scale=0.3), *inputs)
    assert_near((out, *pull_back(g.astype(dtype))), expected)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    ("rows", "features", "classes"), [(3, 1, 2), (590, 9, 700), (40, 1030, 300)]
)
def test_the_fused_loss(rows, features, classes, dtype, rounds):
    x, weight = drawn(rows, features), drawn(classes, features, scale=features**-0.5)
    bias, scales, labels = drawn(classes), drawn(rows), np.arange(rows) * 7 % classes
    ours = linear_loss(
        *(array(x, dtype), array(weight, dtype), array(bias), from_numpy(labels), array(scales)),
        *(1, 0.1, (True, True, True), "loss", rounds),
    )
    x, weight, bias = sources = leaves(x, weight, bias)
    losses = torch.nn.functional.cross_entropy(
        x @ weight.T + bias,
        torch.tensor(labels),
        ignore_index=1,
        label_smoothing=0.1,
        reduction="none",
    )
    assert_near(ours[:1], [losses], rounded=False)
    gradients = torch.autograd.grad(losses, sources, torch.tensor(scales))
    assert_near(ours[1:], gradients, rounds or dtype is bfloat16)


def test_a_confident_row_keeps_its_small_gradient(rounds):
    weight = np.zeros((600, 1))
    weight[5] = 13
    with hg.autocast(rounds):
        ours = hg.grad(hg.linear_cross_entropy, 1)(np.ones((1, 1), "f"), weight.astype("f"), [5])
    np.testing.assert_allclose(ours[5], np.exp(13) / (np.exp(13) + 599) - 1, rtol=2**-7)


def run_recurrence(layer, x, g, lengths, narrow, rounds):
    """The outputs, and the gradients of x, the hidden weight and the biases."""
    weights = [each.detach().numpy() for each in layer.parameters()]
    state = array(np.zeros((len(x), layer.hidden_size)))
    cell = state if isinstance(layer, torch.nn.LSTM) else None
    x_type, out_type, gates_type, slopes_type = (
        bfloat16 if each else np.float32 for each in narrow
    )
    inputs = array(x, x_type), *map(array, weights), state, cell, from_numpy(lengths), False, rounds
    out, gates, memory, *_ = recurrent.recur(*inputs, dtype=out_type, gates_dtype=gates_type)
    previous, slopes, hidden_slopes, *others = recurrent.recur_grad(
        *(gates, memory, out, array(g, out_type), None, None, *inputs),
        dtype=slopes_type,
        previous_dtype=x_type,
    )
    made = [each.dtype for each in (previous, out, gates, slopes, memory)]
    assert made == [x_type, out_type, gates_type, slopes_type, np.float32]
    previous, slopes, hidden_slopes = (
        x.numpy().astype(float) for x in (previous, slopes, hidden_slopes)
    )
    by_weight = np.einsum("bli,blj->ij", hidden_slopes, previous)
    return out, from_numpy(slopes @ weights[0]), from_numpy(by_weight), *others[:2]


def exact_recurrence(layer, x, g, lengths):
    (x,) = leaves(x)
    out = layer(x)[0] * torch.tensor(np.arange(x.shape[1]) < lengths[:, None])[..., None]
    return out, *torch.autograd.grad(out, [x, *list(layer.parameters())[1:]], torch.tensor(g))


@pytest.mark.parametrize("narrow", [(1, 1, 1, 1), (0, 1, 0, 1), (1, 0, 1, 0)], ids=str)
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize(("batch", "units"), [(5, 7), (16, 96)])
def test_recurrences(batch, units, kind, narrow, rounds):
    torch.manual_seed(0)
    layer = kind(9, units, batch_first=True).double()
    problem = layer, drawn(batch, 5, 9), drawn(batch, 5, units), np.arange(batch) * 3 % 5 + 1
    assert_near(run_recurrence(*problem, narrow, rounds), exact_recurrence(*problem))


def test_a_nearly_open_forget_gate_keeps_its_effect_over_many_steps():
    """Rounded as it is, a gate of 0.999 would be one, and would neither forget nor have a slope."""
    torch.manual_seed(0)
    layer = torch.nn.LSTM(2, 4, batch_first=True).double()
    with torch.no_grad():
        layer.bias_hh_l0[:8] = torch.tensor([-5.0] * 4 + [7.0] * 4)
    g = np.zeros((1, 600, 4))
    g[:, -1] = 1
    problem = layer, drawn(1, 600, 2), g, np.array([600])
    ours, exact = run_recurrence(*problem, (0, 0, 1, 0), False), exact_recurrence(*problem)
    assert_near(ours, exact)
    np.testing.assert_allclose(ours[-1].numpy()[4:8], exact[-1][4:8], rtol=2**-5)


def gru(x, weight_ih, weight_hh):
    hidden = hg.zeros((len(x), weight_hh.shape[1]), x.dtype)
    return recur("GRU", Inputs(x, weight_ih, weight_hh, None, None, hidden, None, None), False)[0]


def exact_gru(x, weight_ih, weight_hh):
    layer = torch.nn.GRU(x.shape[2], weight_hh.shape[1], bias=False, batch_first=True).double()
    weights = {"weight_ih_l0": weight_ih, "weight_hh_l0": weight_hh}
    return torch.func.functional_call(layer, weights, x)[0]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, hg.function, hg.vmap], ids=["plain", "traced", "vmap"]
)
@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (hg.attention, torch.nn.functional.scaled_dot_product_attention, [(2, 40, 8)] * 3),
        (gru, exact_gru, [(5, 4, 9), (21, 9), (21, 7)]),
        (
            lambda x, weight, bias: hg.linear_cross_entropy(x, weight, np.arange(5), bias),
            lambda *x: torch.nn.functional.cross_entropy(
                torch.nn.functional.linear(*x), torch.arange(5)
            ),
            [(5, 9), (520, 9), (520,)],
        ),
    ],
    ids=["attention", "gru", "loss"],
)
def test_bfloat16_tensors_are_not_copied(ours, theirs, shapes, wrap, rounds):
    def with_gradients(*operands):
        out, pull_back = hg.vjp(ours, *operands)
        return out, *pull_back(out)

    arrays = [np.roll(drawn(*shape, scale=0.5), at) for at, shape in enumerate(shapes)]
    out = theirs(*(sources := leaves(*arrays)))
    expected = [out, *torch.autograd.grad(out, sources, out.detach())]
    if wrap is hg.vmap:
        arrays, expected = [x[None] for x in arrays], [x[None] for x in expected]
    run, operands = wrap(with_gradients), [hg.tensor(x, bfloat16) for x in arrays]
    for _ in range(2):
        results = run(*operands)
        assert all(x.dtype == bfloat16 for x in results)
        assert_near(results, expected)
    if wrap is hg.function:
        graph = run.graph(*operands)._graph
        casts = [node.inputs[0] for node in graph.nodes if node.op.name == "astype"]
        widened = {graph.specs[x].shape for x in casts if graph.specs[x].dtype == bfloat16}
        assert not widened & set(shapes[:2])


@pytest.mark.parametrize("is_lstm", [False, True])
def test_the_backward_pass_in_simple_ops_understands_bfloat16_gates(is_lstm):
    torch.manual_seed(0)
    layer = (torch.nn.LSTM if is_lstm else torch.nn.GRU)(9, 7, batch_first=True).double()
    x, g, state = drawn(5, 3, 9), drawn(5, 3, 7), np.zeros((5, 7))
    inputs = [x, *(each.detach().numpy() for each in layer.parameters()), *[state] * (1 + is_lstm)]
    absent = [None] * (2 - is_lstm)
    made = recurrent.recur(*map(array, inputs), *absent, False, False, gates_dtype=bfloat16)
    out, gates, memory = (each.numpy() for each in made[:3])
    saved = (hg.tensor(each, "float32") for each in (gates, memory, out, g))
    inputs = (hg.tensor(each, "float32") for each in inputs)
    ours = find_op("recurrent_grad").decomposition(
        *saved, None, None, *inputs, *absent, False, False
    )
    assert_near(ours[3:5], exact_recurrence(layer, x, g, np.full(5, 3))[3:])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_traced_recurrence_under_autocast(kind, monkeypatch):
    monkeypatch.setattr("hotgrad.graph.activations.FEWEST_ELEMENTS", 0)
    torch.manual_seed(0)
    exact = getattr(torch.nn, kind)(32, 32, 2, batch_first=True, bidirectional=True).double()
    layer = getattr(hg.nn, kind)(32, 32, 2, bidirectional=True)
    layer.load_state_dict({key: x.float().numpy() for key, x in exact.state_dict().items()})
    x, g = drawn(16, 3, 32), drawn(16, 3, 64)

    @hg.function
    def run(x, g):
        with hg.autocast():
            out, pull_back = hg.vjp(lambda x: hg.tanh(layer(x)[0]), x)
        return out, *pull_back(g)

    out = exact(*(sources := leaves(x)))[0].tanh()
    expected = out, *torch.autograd.grad(out, sources, torch.tensor(g))
    force("dot_pairs model")
    debug.set_path_counting(True)
    try:
        for _ in range(3):
            assert_near(run(hg.tensor(x, "float32"), hg.tensor(g, "float32")), expected)
    finally:
        debug.set_path_counting(False)
        force(None)
    assert "recurrent: a bfloat16 operand" in debug.take_path_counts()


def test_a_bfloat16_head_is_read_in_place_beside_float32_rows():
    x, weight, labels = drawn(5, 300) / 3, drawn(600, 300, scale=0.1), np.arange(5)
    operands = hg.tensor(x, "float32"), hg.tensor(weight, bfloat16), labels
    assert "astype" not in str(hg.function(hg.linear_cross_entropy).graph(*operands))
    expected = torch.nn.functional.cross_entropy(torch.tensor(x @ weight.T), torch.tensor(labels))
    assert_near([hg.linear_cross_entropy(*operands)], [expected], rounded=False)


def test_the_same_bits_at_any_thread_count(thread_counts, rounds):
    hg.random.seed(0)
    layer, (x, weight) = hg.nn.GRU(3, 100), (drawn(n, 270).astype("f") for n in (280, 520))
    q, k = drawn(1, 2, 140, 8).astype("f"), drawn(1, 1, 140, 8).astype("f")

    def gradients():
        with hg.autocast(rounds):
            yield from hg.grad(hg.linear_cross_entropy, (0, 1))(x, weight, np.arange(280))
            yield from hg.vjp(lambda *x: hg.attention(*x, causal=True), q, k, k)[1](q)
            with hg.GradientTape() as tape:
                y = layer(x[:12, :9].reshape(12, 3, 3))[0]
            yield from tape.gradient(y, list(layer.parameters()))

    assert len({b"".join(x.numpy().tobytes() for x in gradients()) for _ in thread_counts}) == 1
