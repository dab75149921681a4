"""Exported models pass ONNX's checker, and ONNX Runtime gives our outputs."""

import builtins
from collections import UserDict, namedtuple
from dataclasses import dataclass, replace

import numpy as np
import pytest
from onnx_running import RUNTIME_ERRORS, assert_agrees, leaves, load, onnx, run

import hotgrad as hg
from benchmarks.cases.networks import HEADLINE, UNET
from benchmarks.frameworks import hotgrad_networks
from hotgrad import nn


def floats(*shape):
    return lambda batch: np.random.default_rng(batch).standard_normal((batch, *shape), np.float32)


def with_trained_norms(model):
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.assign(hg.random.uniform(buffer.shape, low=0.5, high=1.5))
    return model


class Tagger(nn.Module):
    def __init__(self, kind):
        self.embedding, self.layers = nn.Embedding(20, 6), kind(6, 7, 2, bidirectional=True)

    def forward(self, ids, lengths):
        return self.layers(self.embedding(ids), lengths=lengths)


WORDS = {
    "ids": lambda batch: np.arange(batch * 9).reshape(batch, 9) % 20,
    "lengths": lambda batch: 8 - np.arange(batch),
}
MODELS = {
    "resnet18": (
        lambda: with_trained_norms(
            hotgrad_networks.ResNet(replace(HEADLINE["resnet18"], large_stem=True))
        ),
        {"images": floats(3, 32, 32)},
    ),
    "mobile": (lambda: hotgrad_networks.Mobile(HEADLINE["mobile"]), {"images": floats(3, 32, 32)}),
    "unet": (lambda: hotgrad_networks.UNet(UNET), {"images": floats(3, 16, 16)}),
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, activation="gelu"), 2),
        {
            "src": floats(7, 16),
            "mask": None,
            "src_key_padding_mask": lambda batch: np.arange(7) > 5 - np.arange(batch)[:, None],
        },
    ),
    "lstm": (lambda: Tagger(nn.LSTM), WORDS),
    "gru": (lambda: Tagger(nn.GRU), WORDS),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("example_batch", [1, 4])
def test_a_model_at_other_batch_sizes(name, example_batch, tmp_path):
    hg.random.seed(0)
    (make, makers), path = MODELS[name], tmp_path / "model.onnx"
    model = make().eval()
    hg.export_onnx(model, tuple(f and f(example_batch) for f in makers.values()), path)
    onnx.checker.check_model(path, full_check=True)
    first = onnx.load(path).graph.input[0]
    assert (first.name, first.type.tensor_type.shape.dim[0].dim_param) == (
        next(iter(makers)),
        "batch",
    )
    for batch in 1, 5:
        inputs = {key: f and f(batch) for key, f in makers.items()}
        for theirs, ours in zip(run(path, **inputs), leaves(model(*inputs.values())), strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4, strict=True)


def test_sizes_that_follow_the_batch_and_named_outputs(tmp_path):
    def f(x, scale):
        rows = hg.concat([x, x[:1]]).reshape(-1) * scale
        return {"rows": rows + hg.arange(len(rows)), "mean": hg.mean(x, 0), "last": x[len(x) - 1]}

    hg.export_onnx(f, (floats(3)(2), 2.0), tmp_path / "f.onnx")
    assert [x.name for x in onnx.load(tmp_path / "f.onnx").graph.output] == ["rows", "mean", "last"]
    x = floats(3)(5)
    for theirs, ours in zip(
        run(tmp_path / "f.onnx", x=x), f(hg.tensor(x), 2.0).values(), strict=True
    ):
        np.testing.assert_allclose(theirs, ours, atol=1e-6)


@pytest.mark.parametrize(
    ("f", "error", "says"),
    [
        (nn.Dropout(), ValueError, r"random numbers.*eval\(\)"),
        (nn.BatchNorm1d(3), ValueError, r"changes a Variable.*eval\(\)"),
        (lambda x: x if x.sum() > 0 else -x, ValueError, "reads a tensor's values"),
        (hg.register_op("mish", np.sin), NotImplementedError, "'mish' has no form"),
        (lambda x: hg.cond(x.sum() > 0, hg.sin, hg.cos, x), ValueError, "reads a tensor's values"),
        (lambda x: x[x > 0], ValueError, "reads a tensor's values"),
        (
            lambda x: hg.gelu(x.astype("float64")),
            NotImplementedError,
            "no form in ONNX for float64",
        ),
        (lambda x: x / min(len(x), 8), ValueError, r"whether 8 < batch \(test_onnx.py:\d+\)"),
        (lambda x: x / len(x) ** 0.5, ValueError, r"needs batch as a number \(test_onnx.py:\d+\)"),
        (lambda x: x.reshape(6), ValueError, "dynamic_batch=False"),
        (lambda x: hg.add_n(list(x)), ValueError, "dynamic_batch=False"),
        (lambda x: hg.exp(x) if len(x) < 10 else hg.sin(x), ValueError, "dynamic_batch=False"),
        (lambda x: "done", TypeError, "must return tensors"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_old_file(f, error, says, tmp_path):
    (path := tmp_path / "model.onnx").write_text("old")
    before = builtins.len, repr(hg.random.get_state())
    with pytest.raises(error, match=says):
        hg.export_onnx(f, (floats(3)(2),), path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["old"]
    assert (builtins.len, repr(hg.random.get_state())) == before


def exported(f, args, folder, **options):
    hg.export_onnx(f, args, folder / "f.onnx", **options)
    return load(folder / "f.onnx")


def input_shapes(folder):
    inputs = onnx.load(folder / "f.onnx").graph.input
    return {
        x.name: [n.dim_param or n.dim_value for n in x.type.tensor_type.shape.dim] for x in inputs
    }


@dataclass
class Options:
    scale: float
    shift: object


def test_tensors_inside_structures_are_inputs(tmp_path):
    def f(batch, pair, options):
        total = batch["ids"] * batch["masks"][0] + pair.left
        return {"sum": {"of": total * options.scale + options.shift}, "none": None}

    def arguments(a, b, c, d):
        pair = namedtuple("Pair", "left right")(c, None)
        return UserDict(ids=a, masks=[b], text="fixed"), pair, Options(2.0, d)

    model = exported(f, arguments(*[floats(3)(2)] * 4), tmp_path)
    names = "batch.ids", "batch.masks.0", "pair.left", "options.shift"
    assert input_shapes(tmp_path) == {name: ["batch", 3] for name in names}
    assert [x.name for x in onnx.load(tmp_path / "f.onnx").graph.output] == ["sum.of"]
    a, b, c, d = floats(5, 3)(4)
    np.testing.assert_allclose(model(a, b, c, d)[0], (a * b + c) * 2 + d, atol=1e-6)
    with pytest.raises(RUNTIME_ERRORS, match=r"batch\.ids and pair\.left differ in batch"):
        model(a, b, c[:1], d)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (2, 2), (3, 4)])
def test_the_state_of_an_lstm(batch, length, tmp_path):
    """Its first axis counts layers, even if there are as many as sequences in the example."""
    lstm, state = nn.LSTM(3, 256, 2), floats(batch, 256)(2)
    axes = {"x": {1: "length"}, "hx.0": {1: "batch"}, "hx.1": {-2: "batch"}}
    model = exported(lstm, (floats(length, 3)(batch), (state, state)), tmp_path, dynamic_axes=axes)
    assert input_shapes(tmp_path)["hx.1"] == [2, "batch", 256]
    for rows, steps in (1, 1), (4, 2), (2, 9):
        arrays = floats(steps, 3)(rows), *floats(2, rows, 256)(2)
        assert_agrees(model, lambda x, *hx: lstm(x, hx), arrays)


def test_an_input_that_has_the_size_of_the_batch_by_chance(tmp_path):
    def f(x, table, weight):
        return x @ weight + table.mean()

    model = exported(f, (floats(3)(3), floats(4)(3), floats(2)(3)), tmp_path)
    assert [shape[0] for shape in input_shapes(tmp_path).values()] == ["batch", "table_batch", 3]
    for batch, rows in (5, 3), (1, 3), (2, 7):
        assert_agrees(model, f, [floats(3)(batch), floats(4)(rows), floats(2)(3)])


@pytest.mark.parametrize(
    ("axes", "error", "says"),
    [
        ({"y": {1: "n"}}, ValueError, r"'y', but the inputs are \['x'\]"),
        ({"x": {2: "n"}}, (ValueError, IndexError), "export_onnx: x.*2"),
        ({"x": {1: 5}}, TypeError, "must be a string, not 5"),
        ({"x": [1]}, TypeError, "dynamic_axes must be like"),
        ({"x": {1: "batch"}}, ValueError, "'batch' have sizes 2 and 3"),
        ({"x": {1: "n", -1: "m"}}, ValueError, "two names"),
        ({"x": {1: "n"}}, ValueError, "works only with n = 3.*take 'n' out of dynamic_axes"),
    ],
)
def test_bad_dynamic_axes(axes, error, says, tmp_path):
    with pytest.raises(error, match=says):
        exported(nn.Linear(3, 2), (floats(3)(2),), tmp_path, dynamic_axes=axes)
    assert not list(tmp_path.iterdir())


def test_what_a_layer_keeps_is_still_usable(tmp_path):
    class Keeping(nn.Module):
        def forward(self, x):
            self.last = x * 2
            return self.last + cache.setdefault("steps", hg.arange(3) / 2)

    layer, cache = Keeping(), {}
    model = exported(layer, (floats(3)(2),), tmp_path)
    assert not hasattr(layer, "last")
    assert cache["steps"].tolist() == [0, 0.5, 1]
    assert_agrees(model, layer, [floats(3)(4)])


def test_a_bad_index_is_an_error_as_it_is_here(tmp_path):
    table = hg.tensor(floats(4)(3))
    for f in (
        lambda ids: hg.embedding(ids, table),
        lambda ids: hg.one_hot(ids, 3),
        lambda ids: table[ids % 2, ids + 3],
        lambda ids: hg.softmax_cross_entropy(table[ids % 3], ids),
    ):
        model = exported(f, (np.zeros(2, int),), tmp_path)
        for ids in [0, 0, 0], [0, -1], [1], [3]:
            assert_agrees(model, f, [np.array(ids)])


def test_nan_wins_a_maximum_and_bfloat16_rounds(tmp_path):
    x = np.array([1, np.nan, 2], np.float32)
    found = exported(lambda x: (x.max(), x.min(), x.argmax()), (x,), tmp_path)(x)
    np.testing.assert_array_equal(found, [np.nan, np.nan, 1])
    x = np.array([1.001, 257], np.float32)
    assert exported(lambda x: x.astype("bfloat16"), (x,), tmp_path)(x)[0].tolist() == [1, 256]


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d])
def test_a_convolution_whose_weights_are_not_finite_is_refused(kind, junk, tmp_path):
    layer = kind(4, 4, 3, padding=1, groups=4)
    layer.weight.assign(layer.weight.at[0].set(junk))
    with pytest.raises(ValueError, match="weights of a convolution hold NaN or an infinity"):
        exported(layer, (hg.ones((2, 4, *layer.weight.shape[2:])),), tmp_path)


@pytest.mark.parametrize("key", [-np.inf, -1e4])
@pytest.mark.parametrize("options", [{"causal": True}, {"mask": np.tri(3, dtype=bool)}])
def test_an_infinite_value_with_a_weight_of_zero_is_nan_unless_hidden(options, key, tmp_path):
    q, k, v = np.ones((3, 1, 1, 3, 2), "float32")
    k[..., 1, 0], v[..., 1, 0] = key, np.inf
    model = exported(lambda q, k, v: hg.attention(q, k, v, **options), (q, k, v), tmp_path)
    np.testing.assert_array_equal(np.squeeze(model(q, k, v)), [[1, 1], [np.nan, 1], [np.nan, 1]])


def test_a_float64_convolution_and_a_norm_of_huge_values(tmp_path):
    weight = floats(2, 3, 3)(4).astype(float)
    for f, x in [
        (lambda x: hg.conv2d(x, weight, padding=1), floats(2, 5, 5)(3).astype(float)),
        (hg.layer_norm, floats(8)(3) * 1e25),
    ]:
        assert_agrees(exported(f, (x[:2],), tmp_path), f, [x])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_nan_spreads_through_a_recurrent_layer(kind, tmp_path):
    layer, x, lengths = kind(3, 4, 2, bidirectional=True), floats(5, 3)(3), np.array([5, 4, 2])
    x[1, 2, 0] = x[2, 3, 1] = np.nan  # the second is in the padding
    for f in (lambda x, _: layer(x)), lambda x, n: layer(x, lengths=n):
        model = exported(f, (x, lengths), tmp_path)
        assert_agrees(model, f, [x, lengths])
        assert_agrees(model, f, [x, lengths - 2])
    with pytest.raises(RUNTIME_ERRORS, match="is given an infinity"):
        model(np.full_like(x, np.inf), lengths)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_model_has_no_constant_that_nothing_reads(kind, tmp_path):
    layer, path = kind(3, 4, bidirectional=True), tmp_path / "model.onnx"
    hg.export_onnx(
        lambda x, n: layer(x, lengths=n)[0], (hg.ones((2, 5, 3)), np.array([5, 2])), path
    )
    graph = onnx.load(path).graph
    read = {name for node in graph.node for name in node.input}
    assert [x.name for x in graph.initializer if x.name not in read] == []
