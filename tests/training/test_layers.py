"""Every layer beside PyTorch's layer of the same name."""

import numpy as np
import pytest
from scipy import stats

import hotgrad as hg
from hotgrad import nn

torch = pytest.importorskip("torch")

SEQUENCE, IMAGES = (3, 5, 6), (3, 4, 7, 6)
BATCH_FIRST = {"batch_first": True}
# The layer's name, its arguments, and the shape of its input.
LAYERS = [
    ("Linear", (6, 4), {}, SEQUENCE),
    ("Linear", (6, 4), {"bias": False}, (6,)),
    ("Conv1d", (5, 4, 3), {"stride": 2, "padding": 1}, SEQUENCE),
    ("Conv1d", (5, 4, 2), {"padding": "same"}, (5, 6)),
    ("Conv2d", (4, 5, 3), {"padding": "valid"}, IMAGES),
    ("Conv2d", (4, 6, (3, 2)), {"stride": (2, 1), "padding": (1, 2), "groups": 2}, IMAGES),
    ("Conv2d", (4, 3, (2, 3)), {"padding": "same", "dilation": (1, 2), "bias": False}, IMAGES),
    ("MaxPool2d", (2,), {}, IMAGES),
    ("MaxPool2d", (3,), {"stride": (1, 2), "padding": 1}, IMAGES[1:]),
    ("AvgPool2d", ((3, 2),), {"stride": 2, "padding": 1}, IMAGES),
    ("Flatten", (), {}, IMAGES),
    ("Flatten", (-3, 2), {}, IMAGES),
    ("Embedding", (9, 4), {}, (3, 5)),
    ("Embedding", (9, 4), {"padding_idx": -2}, (3, 5)),
    ("LayerNorm", (6,), {}, SEQUENCE),
    ("LayerNorm", ((5, 6),), {"bias": False, "eps": 0.1}, SEQUENCE),
    ("LayerNorm", (6,), {"elementwise_affine": False}, SEQUENCE),
    ("RMSNorm", (6,), {}, SEQUENCE),
    ("RMSNorm", ((5, 6),), {"elementwise_affine": False, "eps": 0.1}, SEQUENCE),
    ("BatchNorm1d", (5,), {"momentum": 0.3}, SEQUENCE),
    ("BatchNorm1d", (4,), {"affine": False}, (7, 4)),
    ("BatchNorm2d", (4,), {}, IMAGES),
    ("BatchNorm2d", (4,), {"track_running_stats": False}, IMAGES),
    ("MultiheadAttention", (6, 2), BATCH_FIRST, SEQUENCE),
    ("MultiheadAttention", (6, 3), BATCH_FIRST | {"bias": False}, (5, 6)),
    ("LSTM", (6, 4), BATCH_FIRST, SEQUENCE),
    ("LSTM", (6, 4, 2), BATCH_FIRST | {"bidirectional": True, "bias": False}, (3, 6)),
    ("GRU", (6, 4), BATCH_FIRST, SEQUENCE),
    ("GRU", (6, 4, 2), BATCH_FIRST | {"bidirectional": True}, (2, 3, 6)),
    ("RNN", (6, 4), BATCH_FIRST, SEQUENCE),
    ("RNN", (6, 4, 2, "relu", False), BATCH_FIRST | {"bidirectional": True}, (3, 6)),
    ("LSTMCell", (6, 4), {}, (3, 6)),
    ("GRUCell", (6, 4, False), {}, (6,)),
    ("GLU", (), {}, SEQUENCE),
    *(("AdaptiveAvgPool1d", (size,), {}, (5, 6)) for size in (1, 3, 4)),
    ("Conv3d", (3, 2, 2), {"padding": 1, "padding_mode": "replicate"}, IMAGES),
    ("ConvTranspose1d", (5, 4, 3), {"stride": 2}, SEQUENCE),
    ("ConvTranspose2d", (4, 6, 2), {"stride": 2, "groups": 2}, IMAGES),
    ("MaxPool1d", (4,), {"ceil_mode": True}, SEQUENCE),
    ("AvgPool1d", (4,), {"ceil_mode": True}, SEQUENCE),
    ("AdaptiveAvgPool2d", (2,), {}, IMAGES),
    ("Upsample", (9,), {"mode": "linear", "align_corners": True}, SEQUENCE),
    ("GroupNorm", (2, 4), {}, IMAGES),
    ("InstanceNorm2d", (4,), {"track_running_stats": True}, IMAGES),
    ("TransformerEncoderLayer", (6, 2, 5, 0.0), BATCH_FIRST, SEQUENCE),
    ("Dropout2d", (0.0,), {}, IMAGES),
    *((name, (), {}, SEQUENCE) for name in ("ELU", "Hardswish", "Mish", "PReLU", "ReLU6")),
    ("Dropout", (0.0,), {}, SEQUENCE),
    ("LeakyReLU", (0.2,), {}, SEQUENCE),
    ("GELU", ("tanh",), {}, SEQUENCE),
    ("Softmax", (1,), {}, SEQUENCE),
    ("LogSoftmax", (1,), {}, SEQUENCE),
    *(
        (name, (), {}, SEQUENCE)
        for name in ("ReLU", "GELU", "Sigmoid", "SiLU", "Softplus", "Tanh", "Identity")
    ),
]


def pair(name, *args, **kwargs):
    """Our layer and PyTorch's, in float64 and with the same weights."""
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*args, **kwargs).double()
    ours = getattr(nn, name)(*args, **kwargs).to(np.float64)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def flatten(result):
    if isinstance(result, tuple):
        return [leaf for item in result for leaf in flatten(item)]
    return [] if result is None else [result]


def assert_same(ours, theirs):
    for our, their in zip(flatten(ours), flatten(theirs), strict=True):
        expected = their.detach().numpy()
        np.testing.assert_allclose(our.numpy(), expected, rtol=1e-8, atol=1e-10, strict=True)


def test_the_table_covers_every_layer():
    """The others take several inputs or other layers, and have tests of their own."""
    others = """
        Module ModuleDict ModuleList Sequential init CosineSimilarity KLDivLoss L1Loss NLLLoss
        BCELoss BCEWithLogitsLoss CrossEntropyLoss CTCLoss HuberLoss MSELoss SmoothL1Loss
        EmbeddingBag TransformerDecoder TransformerDecoderLayer TransformerEncoder
    """
    assert {name for name, *_ in LAYERS} == set(nn.__all__) - set(others.split())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS)
def test_fifty_steps_match_pytorch(name, args, kwargs, shape):
    ours, theirs = pair(name, *args, **kwargs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    rng = np.random.default_rng(0)
    # A trained offset on the input checks the gradient that the layer passes back.
    offset, their_offset = hg.Variable(np.zeros(shape)), torch.zeros(shape).double()
    opt = hg.optim.SGD([*ours.parameters(), offset], lr=0.1)
    their_opt = torch.optim.SGD([*theirs.parameters(), their_offset.requires_grad_()], lr=0.1)

    def run(layer, x, offset):
        x = x if name == "Embedding" else x + offset
        return layer(x, x, x, need_weights=False) if name == "MultiheadAttention" else layer(x)

    def draw():
        return rng.integers(9, size=shape) if name == "Embedding" else rng.normal(size=shape)

    for _ in range(50):
        x = draw()
        their_outputs = flatten(run(theirs, torch.tensor(x), their_offset))
        targets = [rng.normal(size=output.shape) for output in their_outputs]
        their_loss = sum(
            map(torch.nn.functional.mse_loss, their_outputs, map(torch.tensor, targets))
        )
        their_opt.zero_grad()
        their_loss.backward()
        their_opt.step()
        with hg.GradientTape() as tape:
            loss = sum(map(hg.mse_loss, flatten(run(ours, hg.tensor(x), offset)), targets))
        opt.step(tape.gradient(loss, opt.params))
        assert float(loss) == pytest.approx(their_loss.item(), rel=1e-9)

    assert_same(
        (*ours.state_dict().values(), offset), (*theirs.state_dict().values(), their_offset)
    )
    x = draw()
    assert_same(run(ours.eval(), x, offset), run(theirs.eval(), torch.tensor(x), their_offset))


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("Linear", (30, 400), {}),
        ("Conv1d", (6, 400, 3), {"groups": 2}),
        ("Conv2d", (3, 400, (2, 5)), {}),
        ("ConvTranspose2d", (6, 400, 3), {"groups": 2}),
        ("Embedding", (100, 30), {"padding_idx": 3}),
        ("LayerNorm", (5,), {}),
        ("RMSNorm", (5,), {}),
        ("BatchNorm2d", (5,), {}),
        ("MultiheadAttention", (48, 4), {}),
        ("MultiheadAttention", (48, 4), {"kdim": 20, "vdim": 200}),
        ("LSTM", (10, 60, 2), {}),
        ("GRU", (10, 60), {"bidirectional": True}),
    ],
)
def test_initial_weights_are_distributed_as_pytorch_s(name, args, kwargs):
    hg.random.seed(0)
    torch.manual_seed(0)
    ours = getattr(nn, name)(*args, **kwargs).state_dict()
    theirs = getattr(torch.nn, name)(*args, **kwargs).state_dict()
    assert list(ours) == list(theirs)
    for key in ours:
        our, their = ours[key].numpy(), theirs[key].numpy()
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        assert np.array_equal(our == 0, their == 0), key
        assert stats.ks_2samp(our.ravel(), their.ravel(), method="asymp").statistic < 2 * np.sqrt(
            2 / our.size
        ), key
        assert our.std() == pytest.approx(their.std(), rel=0.15), key


@pytest.mark.parametrize("widths", [{}, {"kdim": 3, "vdim": 7}])
@pytest.mark.parametrize("mask_shape", [(5, 4), (6, 5, 4)])
@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("weights", [None, "mean", "each"])
def test_attention_masks_mean_what_they_do_in_pytorch(widths, mask_shape, boolean, weights):
    ours, theirs = pair("MultiheadAttention", 6, 2, batch_first=True, **widths)
    rng = np.random.default_rng(0)
    shapes = [SEQUENCE, (3, 4, widths.get("kdim", 6)), (3, 4, widths.get("vdim", 6))]
    inputs = [rng.normal(size=shape) for shape in shapes]
    masks = {"key_padding_mask": rng.normal(size=(3, 4)), "attn_mask": rng.normal(size=mask_shape)}
    if boolean:
        masks = {name: (mask > 0) & (np.arange(4) > 0) for name, mask in masks.items()}
    options = {"need_weights": weights is not None, "average_attn_weights": weights == "mean"}
    their_masks = {name: torch.tensor(mask) for name, mask in masks.items()}
    assert_same(
        ours(*inputs, **masks, **options),
        theirs(*map(torch.tensor, inputs), **their_masks, **options),
    )


def test_causal_self_attention_needs_no_mask():
    ours, theirs = pair("MultiheadAttention", 6, 2, batch_first=True)
    x = torch.randn(SEQUENCE, dtype=torch.float64)
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_same(ours(x.numpy(), is_causal=True)[0], theirs(x, x, x, attn_mask=later)[0])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_recurrent_layer_starts_from_a_given_state(name):
    ours, theirs = pair(name, 6, 4, 2, batch_first=True, bidirectional=True)
    x, h, c = (torch.randn(shape).double() for shape in (SEQUENCE, (4, 3, 4), (4, 3, 4)))
    if name == "LSTM":
        assert_same(ours(x.numpy(), (h.numpy(), c.numpy())), theirs(x, (h, c)))
    else:
        assert_same(ours(x.numpy(), h.numpy()), theirs(x, h))
