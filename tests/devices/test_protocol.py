"""The protocol, its registry, where ops run, and the logging device."""

import pickle

import numpy as np
import pytest
import small_models
from assertions import assert_close
from numpy_device import KERNELS, NumPyDevice

import hotgrad as hg
from hotgrad.devices import Device, LoggingDevice, register


def test_a_name_stands_for_its_device_and_is_taken_once():
    register("mine", device := NumPyDevice())
    x = hg.ones(2, device="mine")
    assert x.device is device
    assert str(device) == "mine"
    assert pickle.loads(pickle.dumps(x)).tolist() == [1, 1]
    for name in ("mine", "cpu", "cuda", "cuda:1"):
        with pytest.raises(ValueError, match=f"already a device named '{name}'"):
            register(name, NumPyDevice())
    with pytest.raises(TypeError, match="a name and a Device"):
        register("other", object())
    with pytest.raises(ValueError, match=r"no device 'tpu', only .*'mine'"):
        x.to("tpu")


def test_ops_run_where_their_inputs_are():
    first, second = NumPyDevice(), NumPyDevice()
    a, b = hg.ones(2, device=first), hg.ones(2, device=second)
    assert (a + hg.ones(2)).device is (np.ones(2) * a).device is first
    with pytest.raises(ValueError, match=f"add: its inputs are on {first} and on {second}"):
        a + b
    with hg.device(second):
        assert (a + b).device is hg.zeros(1).device is hg.tensor([1]).device is second
        with hg.device("cpu"):
            assert (a + b).device == "cpu"
    assert hg.zeros(1).device == "cpu"


def test_copies_are_differentiable_to_any_order():
    first, second = NumPyDevice(), LoggingDevice()
    x = hg.tensor(3.0, device=first)

    def cube(x):
        return (x.to(second) ** 2).to("cpu") * x.to("cpu")

    slope, curvature = hg.grad(cube)(x), hg.grad(hg.grad(cube))(x)
    assert slope.device is curvature.device is first
    assert (slope.item(), curvature.item()) == (27, 18)
    assert hg.jvp(cube, [x], [hg.ones_like(x)])[1].item() == 27


def test_writes_change_nothing_that_was_recorded_or_handed_out():
    device, data = NumPyDevice(), np.array([2.0], np.float32)
    w = hg.Variable(hg.ones(1, device=device))
    before = w * 1, hg.stop_gradient(w)
    with hg.GradientTape() as tape:
        y = w * w * data
    data[0] = 9
    w.assign_add([4.0])
    assert w.device is device
    assert [x.item() for x in (*before, w, tape.gradient(y, w))] == [1, 1, 5, 4]


def test_a_device_may_take_a_fused_op_whole():
    class Fusing(NumPyDevice):
        def execute(self, op, inputs):
            if op.name != "relu":
                return super().execute(op, inputs)
            assert op.results == [((2,), np.float32)]
            return inputs[0] * 0 + 7

    assert hg.relu(hg.ones(2, device=Fusing())).tolist() == [7, 7]


def test_a_faulty_device_gets_an_error_that_names_it(monkeypatch):
    with pytest.raises(NotImplementedError, match="does not define copy_in"):
        hg.tensor([1.0], device=Device())
    device = NumPyDevice()
    x = hg.ones(2, device=device)
    monkeypatch.setitem(KERNELS, "exp", lambda x: x[:1])
    with pytest.raises(ValueError, match=rf"{device}.copy_out gave float32 of shape \(1,\)"):
        hg.exp(x).numpy()
    monkeypatch.setattr(device, "execute", lambda op, inputs: NotImplemented)
    with pytest.raises(NotImplementedError, match=f"{device} does not run the primitive op 'exp'"):
        hg.exp(x)
    device.close()
    with pytest.raises(RuntimeError, match=f"{device} is closed"):
        x + 1


def test_an_op_on_numpy_arrays_never_falls_back_to_the_host():
    double = hg.register_op("double_on_the_host", lambda x: 2 * x)
    with pytest.raises(TypeError, match=r"double_on_the_host works on NumPy arrays.*\.to\('cpu'\)"):
        double(hg.ones(2, device=NumPyDevice()))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("name", small_models.MODELS)
@pytest.mark.parametrize("make", [NumPyDevice, LoggingDevice])
def test_models_train_as_on_the_cpu(make, name, traced):
    small_models.check_training(name, make(), traced=traced)


@pytest.mark.parametrize("optimizer", small_models.OPTIMIZERS)
@pytest.mark.parametrize("name", ["mlp", "sparse"])
def test_optimisers_from_primitives_alone(name, optimizer):
    small_models.check_training(name, NumPyDevice(), optimizer=optimizer)


def test_an_optimiser_follows_a_model_that_moves():
    results = []
    for devices in (["cpu"] * 3, ["cpu", NumPyDevice(), "cpu"]):
        model = small_models.made("mlp")
        step = small_models.training_step(model, hg.optim.Adam(model.parameters(), 0.1), True)
        for device, batch in zip(devices, small_models.batches("mlp", 3), strict=True):
            model.to(device)
            assert step(*batch).device == device
        results.append(small_models.weights(model))
    small_models.assert_same(*results)


def test_the_log_has_copies_and_ops_with_their_shapes_forward_and_backward():
    with LoggingDevice() as device:
        w = hg.Variable(np.ones((3, 2), np.float32))
        with hg.GradientTape() as tape:
            y = hg.tanh(hg.tensor(np.zeros((4, 3), np.float32), device=device) @ w)
        assert_close(tape.gradient(y, w), np.zeros((3, 2)))
    described = [(x.name, x.inputs, x.results, x.backward) for x in device.log]
    assert described[:4] == [
        ("copy_in", ((4, 3),), (), False),
        ("copy_in", ((3, 2),), (), False),
        ("matmul", ((4, 3), (3, 2)), ((4, 2),), False),
        ("tanh", ((4, 2),), ((4, 2),), False),
    ]
    assert described[-2][::2] == ("matmul", ((3, 2),))
    assert described[-2][3]
    assert described[-1][:2] == ("copy_out", ((3, 2),))


def test_a_log_can_wrap_any_device():
    outer = LoggingDevice(inner := LoggingDevice(NumPyDevice()))
    assert hg.softmax(hg.tensor([0.0, 0.0], device=outer)).tolist() == [0.5, 0.5]
    assert outer.log == inner.log == ["copy_in", "softmax", "copy_out"]
