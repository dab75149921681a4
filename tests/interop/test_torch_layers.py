"""PyTorch's layers and losses run wholly on hotgrad, with eager PyTorch's values and gradients."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch_steps import compiled  # noqa: E402

from hotgrad.torch import explain  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("error:hotgrad left"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]
ROWS, SEQUENCES, IMAGES, VOLUMES = (5, 4), (3, 4, 9), (3, 4, 7, 6), (2, 4, 5, 6, 7)
LABELS = torch.arange(3 * 7 * 6).view(3, 7, 6) % 4
SIGNS = LABELS[:, None] % 2 * 2.0 - 1
WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 0.25])


class Twice(nn.Module):
    """A cell's first step, from zeros, and then another."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell(x * 2, self.cell(x))


LAYERS = [
    (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3), SEQUENCES),
    (lambda: nn.Conv2d(4, 6, (2, 3), padding="same", groups=2), IMAGES),
    (lambda: nn.Conv2d(4, 6, 2, padding="same"), IMAGES[1:]),
    (lambda: nn.Conv2d(4, 6, 3, stride=2, padding="valid"), IMAGES),
    (lambda: nn.Conv3d(4, 6, (2, 3, 1), padding="same"), VOLUMES),
    (lambda: nn.ConvTranspose1d(4, 6, 3, 2, 1, 1), SEQUENCES),
    (lambda: nn.ConvTranspose2d(4, 6, 4, 2, 1, groups=2), IMAGES),
    (lambda: nn.ConvTranspose3d(4, 3, 2, 2), VOLUMES),
    (lambda: nn.ConvTranspose3d(4, 3, (5, 2, 3), (2, 1, 2), (2, 0, 1), (1, 0, 1)), VOLUMES),
    (lambda: nn.ConvTranspose3d(4, 3, 1, 3, 0, 2), VOLUMES[1:]),
    (lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True), SEQUENCES),
    (lambda: nn.MaxPool2d(3, 2, 1, return_indices=True, ceil_mode=True), IMAGES),
    (lambda: nn.MaxPool3d((2, 3, 2), padding=1), VOLUMES),
    (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGES),
    (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGES),
    (lambda: nn.AvgPool3d(2, divisor_override=3), VOLUMES),
    (lambda: nn.AdaptiveAvgPool3d((2, None, 3)), VOLUMES),
    (lambda: nn.AdaptiveMaxPool1d(1), SEQUENCES),
    (lambda: nn.AdaptiveMaxPool2d((2, 3), return_indices=True), IMAGES),
    (lambda: nn.Upsample(scale_factor=3), IMAGES),
    (lambda: nn.Upsample((13, 11)), IMAGES),
    (lambda: nn.Upsample(scale_factor=1.7, mode="bilinear"), IMAGES),
    (lambda: nn.Upsample((3, 9, 4), mode="trilinear", align_corners=True), VOLUMES),
    (lambda: nn.Sequential(nn.PixelShuffle(2), nn.Tanh(), nn.PixelUnshuffle(2)), IMAGES),
    (lambda: nn.ChannelShuffle(2), IMAGES),
    (lambda: nn.GroupNorm(2, 4), IMAGES),
    (lambda: nn.LayerNorm(IMAGES[1:]), IMAGES),
    (lambda: nn.InstanceNorm1d(4), SEQUENCES),
    (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGES),
    (lambda: nn.InstanceNorm3d(4, track_running_stats=True).eval(), VOLUMES),
    (lambda: nn.Sequential(nn.PReLU(4), nn.CELU(0.5, True), nn.Softplus(3)), IMAGES),
    (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Hardswish(True), nn.ReLU6(True)), IMAGES),
    (lambda: Twice(nn.LSTMCell(4, 3)), ROWS),
    (lambda: Twice(nn.GRUCell(4, 3, bias=False)), ROWS),
    (lambda: Twice(nn.RNNCell(4, 3, nonlinearity="relu")), ROWS),
    (lambda: nn.RNN(9, 5, 2, bidirectional=True), SEQUENCES),
]
LOSSES = [
    lambda x: functional.cross_entropy(x, LABELS, WEIGHTS, ignore_index=2, label_smoothing=0.1),
    lambda x: functional.cross_entropy(x, x.flip(0).softmax(1), WEIGHTS, label_smoothing=0.1),
    lambda x: functional.binary_cross_entropy(x.sigmoid(), x.flip(0).sigmoid(), SIGNS + 2),
    lambda x: functional.nll_loss(x, LABELS, WEIGHTS),
    lambda x: functional.binary_cross_entropy_with_logits(
        x, x.flip(0).sigmoid(), WEIGHTS[:, None, None], pos_weight=torch.arange(6.0)
    ),
    lambda x: functional.margin_ranking_loss(x, x.flip(0), SIGNS, 0.5),
    lambda x: functional.hinge_embedding_loss(x, SIGNS),
    lambda x: functional.cosine_embedding_loss(x[0, 0], x[1, 0], LABELS[0, :, 0] - 1),
    lambda x: functional.cosine_similarity(x, x[:1] + 1, eps=2.0),
]


def assert_taken_and_the_same(layer, shape):
    x, seen = torch.randn(shape, requires_grad=True), []

    def run(layer, x):
        return [y * 1 for y in tree_leaves(layer(x * 1))]

    assert not explain(run, copy.deepcopy(layer), x).in_pytorch.keys() - {"add_"}
    for function in compiled(run), run:
        own = copy.deepcopy(layer)
        results, is_module = function(own, x), isinstance(own, nn.Module)
        loss = sum(y.sin().sum() for y in results if y.requires_grad)
        gradients = torch.autograd.grad(loss, [x, *(own.parameters() if is_module else ())])
        seen.append([results, gradients, list(own.buffers() if is_module else ())])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_layers(make, shape):
    torch.manual_seed(0)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_taken_and_the_same(make(), shape)


@pytest.mark.parametrize("loss", LOSSES)
def test_losses(loss):
    torch.manual_seed(0)
    assert_taken_and_the_same(loss, IMAGES)


def test_a_certain_but_wrong_prediction_has_pytorch_s_finite_loss_and_gradient():
    def loss(p):
        return functional.binary_cross_entropy(p * 1, torch.tensor([1.0, 0.0, 1.0, 0.0]))

    p = torch.tensor([0.0, 1.0, 1.0, 0.0], requires_grad=True)
    assert "binary_cross_entropy" in explain(loss, p).on_hotgrad
    ours, theirs = compiled(loss)(p), loss(p)
    assert ours == theirs == 50
    torch.testing.assert_close(torch.autograd.grad(ours, p), torch.autograd.grad(theirs, p))


@pytest.mark.parametrize(
    ("make", "shape"), [x for x in LAYERS if x[1][0] != 4][::3]
)  # batched ones
def test_layers_under_autocast_and_at_a_second_size(make, shape):
    torch.manual_seed(0)
    layer = make()
    twin = compiled(copy.deepcopy(layer))
    for batch in shape[0], shape[0] + 2:
        x = torch.randn(batch, *shape[1:])
        with torch.autocast("cpu"), torch._dynamo.config.patch(allow_rnn=True):
            torch.testing.assert_close(twin(x), layer(x), rtol=0.03, atol=0.03)


def test_the_places_of_maxima_are_never_in_the_padding():
    def pool(x):
        return functional.max_pool2d(x, 3, 2, 1, return_indices=True)

    x = torch.full((1, 5, 4, 4), -math.inf)
    torch.testing.assert_close(compiled(pool)(x), pool(x))


def test_a_weighted_mean_over_no_labels_is_nan_with_no_gradient():
    x = torch.ones(2, 4, requires_grad=True)
    loss = compiled(lambda x, y: functional.cross_entropy(x, y, WEIGHTS))(x, torch.full((2,), -100))
    assert loss.isnan() and not torch.autograd.grad(loss, x)[0].any()


@pytest.mark.parametrize(
    ("name", "by_channel"),
    [("dropout2d", True), ("alpha_dropout", False), ("feature_alpha_dropout", True)],
)
def test_dropouts_give_pytorch_s_two_values_at_its_rate(name, by_channel):
    def drop(x):
        return getattr(functional, name)(x, 0.25, training=True)

    torch.manual_seed(0)
    x = torch.ones(100, 40, 2, 2)
    assert not explain(drop, x).in_pytorch
    ours = compiled(drop)(x)
    torch.testing.assert_close(ours.unique(), drop(x).unique())
    assert (ours == ours.min()).float().mean() == pytest.approx(0.25, abs=0.03)
    assert bool((ours == ours[..., :1, :1]).all()) == by_channel
