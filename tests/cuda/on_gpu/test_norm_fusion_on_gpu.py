"""A batch norm that a trace has joined with its neighbours, on the GPU."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from gpu_arrays import normal, sized
from op_table import checks
from test_norm_fusion import BLOCKS, assert_as_in_pytorch, block, operands, with_gradients

import hotgrad as hg
from hotgrad import nn
from hotgrad.devices import _cuda_replay
from hotgrad.kernels.cuda.runtime.gpu import gpu_at

slow = pytest.mark.slow
traced_on_gpu = checks.on("cuda", checks.replayed)


@pytest.fixture
def recorded():
    """Gives the `Work` of each command of the step that was recorded last."""
    with mock.patch.object(_cuda_replay, "RecordedStep", wraps=_cuda_replay.RecordedStep) as made:
        yield lambda: made.call_args.args[1].works


def test_a_tiny_gated_block():
    arrays = operands((2, 2, 2, 1), "float32", True)
    assert_as_in_pytorch(block("gated", True), traced_on_gpu, arrays, 3e-6)


@slow
@pytest.mark.parametrize(
    ("name", "training", "channels_last"),
    [
        *[(name, True, True) for name in BLOCKS],
        ("residual", True, False),
        ("residual", False, True),
        ("gated", False, False),
    ],
)
@pytest.mark.parametrize("shape", sized([(3, 4, 2, 3)], [(3, 12, 5, 7), (5, 260, 33, 31)]))
def test_values_and_gradients_are_pytorch_s(shape, name, training, channels_last):
    arrays = operands(shape, "float32", channels_last)
    assert_as_in_pytorch(block(name, training), traced_on_gpu, arrays, 3e-6)


@slow
@pytest.mark.parametrize("shape", [(2, 4, 23, 25), (2, 132, 5, 5), (17, 12, 1, 2)])
def test_several_blocks_share_an_image_and_one_takes_several(shape, monkeypatch):
    monkeypatch.setattr(gpu_at(0), "most_blocks", 16 if shape[0] == 2 else 2)
    arrays = operands(shape, "float32", True)
    assert_as_in_pytorch(block("gated", True), traced_on_gpu, arrays, 3e-6)


def _keeps_the_old_mean(norm, x):
    old = norm.running_mean + 0
    return hg.sum(norm(x)) * 0 + old + norm.running_mean


@pytest.mark.parametrize(
    ("use", "momentum"),
    [
        (lambda norm, x: norm(x), 0.1),
        pytest.param(lambda norm, x: norm(2 * norm(x) + 1), 0.3, marks=slow),
        pytest.param(_keeps_the_old_mean, 0.1, marks=slow),
        pytest.param(lambda norm, x: norm(x), 1e-4, marks=slow),
    ],
)
def test_the_running_statistics_move_as_on_the_cpu(use, momentum):
    def run(wrap):
        norm, found = nn.BatchNorm1d(2, momentum=momentum), []
        step = wrap(lambda x: use(norm, x))
        for seed in range(3):
            found += [step(hg.tensor(normal((3, 2), seed=seed))), norm.running_mean + 0]
        return [x.numpy() for x in (*found, norm.running_var, norm.num_batches_tracked)]

    with hg.device("cuda"):
        actual = run(hg.function)
    for ours, theirs in zip(actual, run(lambda x: x), strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-6)


@slow
@pytest.mark.parametrize(("training", "forward"), [(True, 3), (False, 1)])
def test_a_whole_layer_takes_three_launches_each_way(training, forward, recorded):
    """With its residual, its relu, its running statistics, and the sum of two gradients."""
    with hg.device("cuda"):
        norm = nn.BatchNorm2d(4).train(training)
        tensors = [hg.tensor(normal((2, 4, 2, 2), seed=seed)) for seed in range(4)]

    def launches(function):
        traced = hg.function(function)
        for _ in range(3):
            traced(*tensors)
        return sum(not work.name.startswith(("deliver", "fill")) for work in recorded())

    def both_ways(x, shortcut, *seeds):
        with hg.GradientTape() as tape:
            tape.watch([x, shortcut])
            out = hg.relu(norm(x) + shortcut)
        return tape.gradient(out, [x, shortcut, norm.weight, norm.bias], seeds[0] + seeds[1])

    assert launches(lambda x, shortcut, *_: hg.relu(norm(x) + shortcut)) == forward
    assert launches(both_ways) == forward + 3


@slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("channels", [3, 8])
def test_bfloat16_tensors_are_rounded_once(channels, training):
    arrays = [x.astype(ml_dtypes.bfloat16) for x in operands((2, channels, 3, 2), "float32", True)]

    def run(seed, x, _, weight, bias, *running):
        given = (None, None) if training else running
        out, back = hg.vjp(lambda x, *a: hg.batch_norm(x, *given, *a, training), x, weight, bias)
        return out, *back(seed)

    expected = run(*(hg.tensor(x.astype(np.float64), "float64") for x in arrays))
    actual = run(*(hg.tensor(x, device="cuda") for x in arrays))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == ml_dtypes.bfloat16
        np.testing.assert_allclose(ours.numpy().astype(np.float64), theirs.numpy(), 2**-8, 1e-6)


def _normed(inputs, outputs, window, stride=1, groups=1):
    options = {"stride": stride, "padding": window // 2, "groups": groups, "bias": False}
    return nn.Sequential(nn.Conv2d(inputs, outputs, window, **options), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    """It has silu for relu, whose gradient would jump where rounding changes a sign."""

    def __init__(self):
        self.stem, self.head = _normed(3, 8, 3), nn.Linear(16, 4)
        self.same, self.wider, self.shortcut = (
            _normed(8, 8, 3),
            _normed(8, 16, 3, 2),
            _normed(8, 16, 1, 2),
        )

    def forward(self, images):
        x = hg.avg_pool2d(hg.silu(self.stem(images)), 2)
        x = hg.silu(self.same(x) + x)
        return self.head(hg.mean(hg.silu(self.wider(x) + self.shortcut(x)), (2, 3)))


class _Mobile(nn.Module):
    def __init__(self):
        self.stem, self.head = _normed(3, 8, 3, 2), nn.Linear(8, 4)
        self.expand, self.depthwise = _normed(8, 16, 1), _normed(16, 16, 3, groups=16)
        self.excite, self.project = nn.Linear(16, 16), _normed(16, 8, 1)

    def forward(self, images):
        x = hg.silu(self.stem(images))
        y = hg.silu(self.depthwise(hg.silu(self.expand(x))))
        gate = hg.sigmoid(self.excite(hg.mean(y, (2, 3))))
        return self.head(hg.mean(x + self.project(y * gate[:, :, None, None]), (2, 3)))


class _Rectified(_Residual):
    """Rounding changes a few signs and a few choices of pooling, and with them whole terms."""

    def forward(self, images):
        x = hg.max_pool2d(hg.relu(self.stem(images)), 2)
        x = hg.relu(self.same(x) + x)
        return self.head(hg.mean(hg.relu(self.wider(x) + self.shortcut(x)), (2, 3)))


@slow
@pytest.mark.parametrize(
    ("network", "autocast", "tolerance"),
    [
        (_Rectified, False, 2e-5),
        (_Rectified, True, 0.25),
        (_Residual, True, 0.04),
        (_Mobile, True, 0.04),
    ],
)
def test_a_whole_network_s_gradients(network, autocast, tolerance, recorded):
    images, seeds, model = normal((4, 3, 8, 8)), normal((4, 4), seed=1), network()

    def gradients(images, seeds):
        with hg.GradientTape() as tape, hg.autocast(autocast and images.device != "cpu"):
            out = model(images)
        return [out, *tape.gradient(out, list(model.parameters()), seeds)]

    expected = [x.numpy() for x in gradients(hg.tensor(images), hg.tensor(seeds))]
    model.to("cuda")
    actual = traced_on_gpu(gradients)(hg.tensor(images), hg.tensor(seeds))
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.linalg.norm(ours.numpy() - theirs) <= tolerance * np.linalg.norm(theirs)
    passes = [x.name for x in recorded() if x.name.startswith(("channel_mix", "gradient_pass"))]
    assert {"bfloat16" in name for name in passes} == {autocast}


@slow
def test_an_evaluated_network_and_empty_batches():
    model, images = _Mobile(), normal((2, 3, 8, 8))
    model(images)
    expected = model.eval()(images).numpy()
    model.to("cuda")
    for autocast, tolerance in (False, 1e-5), (True, 0.02):
        with hg.autocast(autocast):
            actual = traced_on_gpu(lambda x: model(x))(hg.tensor(images))
        assert np.abs(actual.numpy() - expected).max() <= tolerance * np.abs(expected).max()
    arrays = operands((0, 4, 2, 2), "float32", True)
    out, by_x, _, by_weight, by_bias = traced_on_gpu(with_gradients(block("gated", False)))(
        *map(hg.asarray, arrays)
    )
    assert out.shape == by_x.shape == (0, 4, 2, 2)
    assert by_weight.tolist() == by_bias.tolist() == [0] * 4
