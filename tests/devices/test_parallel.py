"""The parallel device."""

import threading

import numpy as np
import pytest
import small_models
from assertions import assert_close
from numpy_device import NumPyDevice

import hotgrad as hg
from hotgrad.devices import LoggingDevice, ParallelDevice, RemoteDevice


@pytest.fixture
def both():
    with ParallelDevice(["cpu", LoggingDevice()]) as device:
        yield device


def values(tensor):
    if isinstance(tensor.device, ParallelDevice):
        return [values(part) for part in tensor.device.unpack(tensor)]
    return tensor.tolist()


def test_components_stay_on_their_own_devices(both):
    x = both.pack([1.0, 2.0]) * 10 + hg.tensor(1.0)
    assert values(x) == [11, 21]
    assert [part.device for part in both.unpack(x)] == list(both.devices)
    assert "11." in repr(x)
    assert "21." in repr(x)


def test_components_run_at_the_same_time():
    meeting, arrivals = threading.Barrier(2), []

    class Meeting(NumPyDevice):
        def execute(self, op, inputs):
            if op.name == "add":
                arrivals.append(meeting.wait(30))
            return super().execute(op, inputs)

    with ParallelDevice([Meeting(), Meeting()]) as device:
        assert values(device.pack([1.0, 2.0]) + 1) == [2, 3]
    assert sorted(arrivals) == [0, 1]


def test_the_gradient_of_a_replicated_tensor_is_the_sum(both):
    def loss(w):
        return both.pack([2.0, 5.0]) * w**3

    w = hg.Variable(2.0)
    with hg.GradientTape() as outer:
        with hg.GradientTape() as inner:
            y = loss(w)
        slope = inner.gradient(y, w)
    assert slope.device == "cpu"
    assert (slope.item(), outer.gradient(slope, w).item()) == (84, 84)


def test_pack_unpack_and_all_reduce_are_differentiable(both):
    def mixed(a, b):
        first, second = both.unpack(hg.sin(both.pack([a, b])))
        total = both.all_reduce(both.pack([a, b[:2]]) ** 2, "mean")
        return first.sum() * second.sum().to("cpu") + both.unpack(total)[1].sum().to("cpu")

    hg.check_gradients(mixed, [np.array([0.3, 0.8]), np.array([0.1, -0.5, 2.0])], order=2)


def test_components_may_differ_in_shape(both):
    shards = [np.arange(6.0).reshape(2, 3), np.arange(15.0).reshape(5, 3)]
    w = hg.Variable(np.ones((3, 2)))
    with hg.GradientTape() as tape:
        means = hg.mean(both.pack(shards) @ w)
    assert values(means) == [7.5, 21]
    assert_close(tape.gradient(means, w), np.outer(sum(x.mean(0) for x in shards), [0.5, 0.5]))
    assert values(both.pack([1.0, [2.0, 3.0]]) * 2) == [2, [4, 6]]
    with pytest.raises(TypeError, match="unpack"):
        len(both.pack(shards))
    with pytest.raises(ValueError, match=r"all_reduce: .* \[\(2, 3\), \(5, 3\)\]"):
        both.all_reduce(both.pack(shards))


@pytest.mark.parametrize("leave", [float, np.asarray, hg.Tensor.numpy, lambda x: x.to("cpu")])
def test_copying_off_points_to_unpack(both, leave):
    with pytest.raises(TypeError, match="unpack"):
        leave(both.pack([1.0, 2.0]))


def test_it_nests(both):
    with ParallelDevice([both, "cpu"]) as outer:
        a, b = outer.pack([both.pack([1.0, 2.0]), 3.0]), outer.pack([both.pack([3.0, 3.0]), 3.0])
        assert values(a * b) == [[3, 6], 9]
        assert hg.grad(lambda w: outer.unpack(a * w)[1])(2.0).item() == 3
        w = hg.Variable(1.0)
        with hg.GradientTape() as tape:
            y = a * w
        assert tape.gradient(y, w).item() == 6


def test_all_reduce(both):
    x = both.pack([1, 2])
    assert values(both.all_reduce(x)) == [3, 3]
    assert [values(both.all_reduce(x, op))[1] for op in ("mean", "max", "min")] == [1.5, 2, 1]
    assert both.all_reduce({"a": [x, None]})["a"][1] is None
    with pytest.raises(ValueError, match="'prod'"):
        both.all_reduce(x, "prod")


@pytest.mark.parametrize("labels", [([0], [7]), ([7], [7]), ([7], [0])])
def test_a_component_s_error_is_raised_once(both, labels):
    with pytest.raises(ValueError, match="label 7") as raised:
        hg.softmax_cross_entropy(hg.zeros((1, 2), device=both), both.pack(list(labels)))
    assert raised.value.__notes__ == [f"in component {labels.index([7])} of {both}"]
    assert values(both.pack([1, 2]) + 1) == [2, 3]


def test_bad_arguments(both):
    for devices in ([], "cpu"):
        with pytest.raises(ValueError, match="expected a list of devices"):
            ParallelDevice(devices)
    with pytest.raises(ValueError, match="a list of 2 tensors, not 3"):
        both.pack([1, 2, 3])


def _train_in_shards(device, model, cut, traced, replicas):
    """With `replicas` each component has its own weights, and otherwise they share the CPU's."""
    opt = hg.optim.Adam((model.to(device) if replicas else model).parameters(), 0.01)

    def step(x, labels):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(model(x), labels, reduction="sum") / 8
        grads = tape.gradient(loss, opt.params)
        opt.step(device.all_reduce(grads) if replicas else grads)

    step = hg.function(step) if traced else step
    for batch in small_models.batches("mlp", 5, rows=8):
        step(*(device.pack([x[:cut], x[cut:]]) for x in batch))
    state = model.state_dict()
    return {name: (device.unpack(x)[1] if replicas else x).numpy() for name, x in state.items()}


@pytest.fixture(scope="module")
def on_the_whole_batch():
    model = small_models.made("mlp")
    step = small_models.training_step(model, hg.optim.Adam(model.parameters(), 0.01))
    for batch in small_models.batches("mlp", 5, rows=8):
        step(*batch)
    return small_models.weights(model)


@pytest.mark.parametrize("replicas", [False, True])
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("cut", [4, 3])
def test_two_shards_train_as_the_whole_batch(both, on_the_whole_batch, cut, traced, replicas):
    trained = _train_in_shards(both, small_models.made("mlp"), cut, traced, replicas)
    small_models.assert_same(trained, on_the_whole_batch)


def test_two_processes_train_as_the_whole_batch(on_the_whole_batch):
    with RemoteDevice() as a, RemoteDevice() as b, ParallelDevice([a, b]) as device:
        trained = _train_in_shards(device, small_models.made("mlp"), 4, False, True)
    small_models.assert_same(trained, on_the_whole_batch)


def test_clipping_components_of_different_sizes():
    with hg.devices.ParallelDevice(["cpu", "cpu"]) as both:
        (clipped,), _ = hg.optim.clip_by_global_norm([both.pack([hg.ones(4), hg.ones(16)])], 1.0)
        assert [x.tolist() for x in both.unpack(clipped)] == [[0.5] * 4, [0.25] * 16]
