"""From the same weights, twenty steps of each layer give PyTorch's losses."""

import numpy as np
import pytest

import hotgrad as hg

torch = pytest.importorskip("torch")


def values(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def encoder_layer(nn, **options):
    return nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, **options)


def decoder_layer(nn, **options):
    return nn.TransformerDecoderLayer(8, 2, 12, 0.0, batch_first=True, **options)


def after_a_convolution(make, axes=2):
    """So that a layer without weights has something to train."""
    return lambda nn: nn.Sequential(getattr(nn, f"Conv{axes}d")(4, 4, 1), make(nn))


def around(nn, layer, forward):
    module = type("Around", (nn.Module,), {"forward": forward})()
    module.layer = layer
    return module


def outputs_of(nn, layer):
    return around(nn, layer, lambda self, x: self.layer(x)[0])


def unrolled(nn, cell):
    def forward(self, x):
        state = None
        for step in range(x.shape[1]):
            state = self.layer(x[:, step], state)
        return state[0] * state[1] if isinstance(state, tuple) else state

    return around(nn, cell, forward)


IMAGES, SEQUENCES, WORDS = [values(3, 4, 7, 6)], [values(3, 4, 9)], values(3, 5, 8)
PADDING = np.arange(5) >= np.array([[5], [2], [4]])
LATER = ~np.tri(5, dtype=bool)
IDS, OFFSETS = np.array([1, 2, 4, 5, 4, 3, 2, 9]), np.array([0, 3, 3, 7])
LAYERS = {
    "ConvTranspose1d": (lambda nn: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, 2), SEQUENCES),
    "ConvTranspose2d": (lambda nn: nn.ConvTranspose2d(4, 5, 4, 2, 1), IMAGES),
    "Conv3d": (lambda nn: nn.Conv3d(2, 3, 3, padding=1), [values(2, 2, 4, 5, 3)]),
    "reflect": (lambda nn: nn.Conv2d(4, 3, 3, padding=2, padding_mode="reflect"), IMAGES),
    "circular": (lambda nn: nn.Conv1d(4, 3, 4, padding="same", padding_mode="circular"), SEQUENCES),
    "GroupNorm": (after_a_convolution(lambda nn: nn.GroupNorm(2, 4)), IMAGES),
    "InstanceNorm2d": (
        after_a_convolution(lambda nn: nn.InstanceNorm2d(4, 1e-5, 0.1, True, True)),
        IMAGES,
    ),
    "nearest": (after_a_convolution(lambda nn: nn.Upsample(scale_factor=2)), IMAGES),
    "bilinear": (after_a_convolution(lambda nn: nn.Upsample((9, 4), mode="bilinear")), IMAGES),
    "AdaptiveAvgPool2d": (after_a_convolution(lambda nn: nn.AdaptiveAvgPool2d((3, None))), IMAGES),
    "AdaptiveAvgPool1d": (after_a_convolution(lambda nn: nn.AdaptiveAvgPool1d(4), 1), SEQUENCES),
    "long windows": (
        after_a_convolution(lambda nn: nn.AdaptiveAvgPool1d(3), 1),
        [values(25, 4, 1000)],
    ),
    "GLU": (after_a_convolution(lambda nn: nn.GLU(1)), IMAGES),
    "LSTMCell": (lambda nn: unrolled(nn, nn.LSTMCell(8, 6)), [WORDS]),
    "GRUCell": (lambda nn: unrolled(nn, nn.GRUCell(8, 6)), [WORDS]),
    **{
        f"RNN {kind}": (
            lambda nn, kind=kind: outputs_of(
                nn, nn.RNN(8, 6, 2, kind, batch_first=True, bidirectional=True)
            ),
            [WORDS],
        )
        for kind in ("tanh", "relu")
    },
    "MaxPool2d": (after_a_convolution(lambda nn: nn.MaxPool2d(3, 2, ceil_mode=True)), IMAGES),
    "AvgPool2d": (after_a_convolution(lambda nn: nn.AvgPool2d(3, 2, 1, ceil_mode=True)), IMAGES),
    "MaxPool1d": (after_a_convolution(lambda nn: nn.MaxPool1d(2), 1), SEQUENCES),
    "AvgPool1d": (after_a_convolution(lambda nn: nn.AvgPool1d(3, 2), 1), SEQUENCES),
    **{
        name: (after_a_convolution(lambda nn, name=name: getattr(nn, name)()), [5 * IMAGES[0]])
        for name in ("ELU", "Hardswish", "Mish", "ReLU6", "PReLU")
    },
    "PReLU by channel": (after_a_convolution(lambda nn: nn.PReLU(4)), IMAGES),
    **{
        f"EmbeddingBag {mode}": (
            lambda nn, mode=mode: nn.EmbeddingBag(10, 3, mode=mode, padding_idx=2),
            [IDS, OFFSETS],
        )
        for mode in ("sum", "mean", "max")
    },
    "EmbeddingBag of rows": (lambda nn: nn.EmbeddingBag(10, 3), [IDS.reshape(2, 4)]),
    "EmbeddingBag with weights": (
        lambda nn: nn.EmbeddingBag(10, 3, mode="sum", include_last_offset=True),
        [IDS, np.array([0, 3, 8]), values(8)],
    ),
    "TransformerEncoderLayer": (encoder_layer, [WORDS, LATER, PADDING]),
    "TransformerEncoder": (
        lambda nn: nn.TransformerEncoder(
            encoder_layer(nn, norm_first=True, activation="gelu"), 2, nn.LayerNorm(8)
        ),
        [WORDS, None, PADDING],
    ),
    "TransformerDecoderLayer": (
        lambda nn: decoder_layer(nn, bias=False),
        [WORDS, values(3, 4, 8), LATER],
    ),
    "TransformerDecoder": (
        lambda nn: nn.TransformerDecoder(decoder_layer(nn, norm_first=True), 2),
        [WORDS, WORDS[::-1].copy(), LATER, None, None, PADDING],
    ),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["plain", "traced"])
@pytest.mark.parametrize("name", LAYERS)
def test_twenty_steps(name, wrap):
    torch.manual_seed(0)
    make, inputs = LAYERS[name]
    ours, theirs = make(hg.nn).to("float64"), make(torch.nn).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    our_optimizer = hg.optim.SGD(ours.parameters(), 0.05, momentum=0.5)
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.05, momentum=0.5)

    @wrap
    def step(*inputs):
        with hg.GradientTape() as tape:
            loss = hg.mean(hg.sin(ours(*inputs) + 1))
        our_optimizer.step(tape.gradient(loss, our_optimizer.params))
        return loss

    for _ in range(20):
        loss = (theirs(*(x if x is None else torch.tensor(x) for x in inputs)) + 1).sin().mean()
        their_optimizer.zero_grad()
        loss.backward()
        their_optimizer.step()
        assert step(*inputs).item() == pytest.approx(loss.item(), abs=1e-10)
    for key, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], value, atol=1e-9, err_msg=key)


def test_dropout2d_drops_whole_channels():
    hg.random.seed(0)
    layer, x = hg.nn.Dropout2d(0.25), hg.ones((40, 50, 2, 3))
    planes = layer(x).numpy().reshape(2000, 6)
    assert (planes == planes[:, :1]).all()
    assert set(planes[:, 0]) == {0, np.float32(4 / 3)}
    assert np.mean(planes == 0) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(layer.eval()(x), x)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9]])
def test_bad_offsets_of_bags(offsets):
    with pytest.raises(ValueError, match=r"embedding_bag.*offset"):
        hg.nn.EmbeddingBag(10, 3)(IDS, offsets)


def tree(nn):
    shared = nn.BatchNorm1d(2)
    return nn.ModuleDict(
        {"a": nn.ModuleList([nn.Linear(2, 2), shared]), "b": nn.Sequential(shared, nn.ReLU())}
    )


def test_containers_and_listings_have_pytorch_s_names():
    ours, theirs = tree(hg.nn), tree(torch.nn)
    for each, nn in (ours, hg.nn), (theirs, torch.nn):
        each.a.insert(0, nn.Linear(1, 1))
        each["c"] = nn.ModuleList().extend([nn.PReLU(), nn.PReLU()])
        del each["c"][0]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for listing in "named_modules", "named_children", "named_buffers", "named_parameters":
        our_names, their_names = (
            [x for x, _ in getattr(each, listing)()] for each in (ours, theirs)
        )
        assert our_names == their_names
    assert len(ours.buffers()) == 3 and len(ours["a"][1:]) == 2 and "b" in ours
    visited = []
    assert ours["a"].apply(lambda module: visited.append(type(module).__name__)) is ours["a"]
    assert visited == ["Linear", "Linear", "BatchNorm1d", "ModuleList"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0, "b": 5}),
        ("constant_", {"val": 0.5}),
        ("zeros_", {}),
        ("ones_", {}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_initialisers_have_pytorch_s_distributions(name, options):
    hg.random.seed(0)
    torch.manual_seed(0)
    weight, shares = hg.Variable(hg.full((120, 60, 3, 3), 7.0)), np.linspace(0.05, 0.95, 19)
    assert getattr(hg.nn.init, name)(weight, **options) is weight
    theirs = getattr(torch.nn.init, name)(torch.empty(weight.shape), **options).numpy()
    ours = weight.numpy()
    np.testing.assert_allclose(
        np.quantile(ours, shares), np.quantile(theirs, shares), atol=0.05 * theirs.std()
    )
    if name == "orthogonal_":
        rows = ours.reshape(120, -1)
        np.testing.assert_allclose(rows @ rows.T, 9 * np.eye(120), atol=1e-4)
    with pytest.raises(TypeError, match="expected a Variable"):
        getattr(hg.nn.init, name)(+weight, **options)
