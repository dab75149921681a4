"""Any public call with any argument spoiled ends in the right answer or a clear exception."""

import inspect
import warnings

import junk
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_table import TABLE

import hotgrad as hg
from hotgrad import devices, distributed, kernels, nn, optim, random

pytestmark = pytest.mark.filterwarnings("ignore")
quick = settings(max_examples=settings.default.max_examples // 5)


def spoiled(data, function, args, kwargs):
    """The arguments by name, with one of them replaced or added."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs)
    named = [n for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD]
    name, value = data.draw(st.sampled_from(named)), data.draw(junk.values)
    bound.apply_defaults()
    variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
    bound.arguments[name] = (*bound.arguments[name][:-1], value) if variadic else value
    return name, value, bound.args, bound.kwargs


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except junk.CLEAR_ERRORS as error:
        assert str(error)
        return error


def as_numpy(value):
    if isinstance(value, list | tuple) and any(hasattr(each, "dtype") for each in value):
        return type(value)(map(as_numpy, value))
    return value.numpy() if isinstance(value, hg.Tensor) else value


def _is_beyond_numpy(value):
    """NumPy keeps such a number as an object or a float64, where we make it float32."""
    return type(value) in (int, float) and abs(value) >= 2**63


@pytest.mark.parametrize("row", [row for row in TABLE if row.op is None], ids=str)
@quick
@given(data=st.data())
def test_ops(row, data):
    call = data.draw(st.sampled_from(row.samples))
    ((args, kwargs),) = call.bind(lambda *a, **k: [(a, k)])(*map(hg.tensor, call.draw("float64")))
    name, value, ours, our_keywords = spoiled(data, row.function, args, kwargs)
    result = outcome(row.function, *ours, **our_keywords)
    if not isinstance(result, hg.Tensor) or not 0 < result.size < 10**6:
        return
    actual, places = result.numpy(), list(inspect.signature(row.function).parameters)[: len(args)]
    if len(places) < len(args) or (name in places and _is_beyond_numpy(value)):
        return
    if name in places:
        usual = args[places.index(name)]
        if isinstance(usual, hg.Tensor) and usual.dtype.kind == actual.dtype.kind == "f":
            value = value if value is None else np.asarray(hg.tensor(value, "float64"))
        args = [value if place == name else x for place, x in zip(places, args, strict=True)]
    else:
        kwargs = kwargs | {name: value}
    try:
        with warnings.catch_warnings(action="error"):
            expected = row.reference(
                *map(as_numpy, args), **{k: as_numpy(x) for k, x in kwargs.items()}
            )
            expected = np.asarray(expected, np.float64)
    except Exception:  # the reference has no answer either
        return
    if actual.dtype.kind != "f" and np.abs(expected).max(initial=0) >= 2**62:
        return  # integers wrap around
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype) if actual.dtype.kind == "f" else expected
    np.testing.assert_allclose(
        actual.astype(np.float64), expected.astype(np.float64), 2e-3, 2e-3, strict=True
    )


def layer(kind, shape, dtype="float32"):
    """Makes a layer as `kind` does, and uses it."""

    def used(*args, **kwargs):
        x = hg.ones(shape, dtype)
        return kind(*args, **kwargs)(*[x] * (3 if kind is nn.MultiheadAttention else 1))

    used.__signature__ = inspect.signature(kind)
    return used


def then(make, use):
    def used(*args, **kwargs):
        return use(make(*args, **kwargs))

    used.__signature__ = inspect.signature(make)
    return used


def on_a_tape(method):
    w = hg.Variable(np.ones(3))
    with hg.GradientTape() as tape:
        y = w * w
    return getattr(tape, method), y, w


def other_calls():
    """For each public name that is not an op, a function and good arguments."""
    x, m, w = hg.ones(3), np.ones((3, 3), np.float32), hg.Variable(np.ones(3, np.float32))
    model, opt, both = nn.Linear(3, 2), optim.Adam([w]), devices.ParallelDevice(["cpu", "cpu"])
    rows, images = (2, 4, 3), (2, 3, 4, 4)
    decoder = nn.TransformerDecoderLayer(3, 1, 4)
    calls = {
        **{f: (getattr(hg, f), m) for f in ("tensor", "asarray", "from_dlpack", "Variable")},
        **{f: (then(getattr(hg, f), lambda g: g(x)), hg.sum) for f in TRANSFORMS},
        **{f"kernels.{f}": (getattr(kernels, f), m, m) for f in ("matmul", "broadcast_mul")},
        **{f"nn.{f}": (layer(getattr(nn, f), rows), 3, 2) for f in ("Linear", "LSTM", "GRU")},
        **{
            f"nn.{f}": (layer(getattr(nn, f), images), 2)
            for f in ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d", "Upsample")
        },
        **{f"nn.{f}": (layer(getattr(nn, f), (2, 3)), 3, 2) for f in ("LSTMCell", "GRUCell")},
        "nn.RNN": (layer(nn.RNN, rows), 3, 2),
        "nn.GLU": (layer(nn.GLU, rows), 1),
        "nn.AdaptiveAvgPool1d": (layer(nn.AdaptiveAvgPool1d, rows), 2),
        **{f"nn.{f}": (layer(getattr(nn, f), rows), 2) for f in ("MaxPool1d", "AvgPool1d")},
        **{
            f"nn.{f}": (getattr(nn, f)().forward, m, m)
            for f in ("L1Loss", "KLDivLoss", "CosineSimilarity")
        },
        **{f"nn.{f}": (layer(getattr(nn, f), rows), 3) for f in ("LayerNorm", "RMSNorm")},
        **{f"nn.{f}": (getattr(nn, f)().forward, x) for f in PLAIN_LAYERS},
        **{f"nn.{f}": (layer(getattr(nn, f), rows),) for f in LAYERS_WITH_OPTIONS},
        **{f"optim.{f}": (then(getattr(optim, f), lambda o: o.step([x])), [w], 0.1) for f in RULES},
        **{
            f"random.{f}": (getattr(random, f), 3)
            for f in ("seed", "normal", "uniform", "permutation")
        },
        "nn.CTCLoss": (nn.CTCLoss().forward, m, [1], 3, 1),
        "kernels.bias_add": (kernels.bias_add, m, m[0]),
        "kernels.bias_add_grad": (kernels.bias_add_grad, m),
        "kernels.softmax_cross_entropy": (kernels.softmax_cross_entropy, m, [0, 1, 2]),
        "vjp": (hg.vjp, hg.sin, x),
        "jvp": (hg.jvp, hg.sin, [x], [x]),
        "hvp": (hg.hvp, hg.norm, x, x),
        "numerical_gradient": (hg.numerical_gradient, hg.sin, [x]),
        "check_gradients": (hg.check_gradients, hg.sin, [x]),
        "custom_gradient": (then(hg.custom_gradient, lambda f: f(x)), lambda x: (x, hg.sin)),
        "register_structure": (hg.register_structure, type("Box", (), {}), vars, vars),
        "register_op": (then(hg.register_op, lambda f: f(x)), "sine", np.sin),
        "device": (
            then(hg.device, lambda block: [block.__enter__(), block.__exit__(*[None] * 3)]),
            "cpu",
        ),
        "GradientTape": (hg.GradientTape,),
        "GradientTape.gradient": on_a_tape("gradient"),
        "GradientTape.jacobian": on_a_tape("jacobian"),
        "GradientTape.watch": on_a_tape("watch")[:2],
        "Variable.assign": (w.assign, x),
        "Variable.assign_add": (w.assign_add, x),
        "Tensor.to": (x.to, "cpu"),
        "Tensor.astype": (x.astype, "float64"),
        "Tensor.__getitem__": (lambda first, second=0: hg.asarray(m)[first, second], 0),
        "nn.Conv1d": (layer(nn.Conv1d, rows), 4, 2, 2),
        "nn.Conv2d": (layer(nn.Conv2d, images), 3, 2, 2),
        "nn.Conv3d": (layer(nn.Conv3d, images), 2, 2, 2),
        "nn.ConvTranspose1d": (layer(nn.ConvTranspose1d, rows), 4, 2, 2),
        "nn.ConvTranspose2d": (layer(nn.ConvTranspose2d, images), 3, 2, 2),
        "nn.GroupNorm": (layer(nn.GroupNorm, rows), 2, 4),
        "nn.InstanceNorm2d": (layer(nn.InstanceNorm2d, images), 3),
        **{
            f"nn.{f}": (then(getattr(nn, f), lambda loss: loss(hg.sigmoid(m), hg.sigmoid(m))),)
            for f in "BCELoss BCEWithLogitsLoss HuberLoss MSELoss SmoothL1Loss".split()
        },
        "nn.CrossEntropyLoss": (then(nn.CrossEntropyLoss, lambda loss: loss(m, [0, 1, 2])),),
        "nn.CrossEntropyLoss.forward": (nn.CrossEntropyLoss().forward, m, [0, 1, 2]),
        "nn.NLLLoss": (nn.NLLLoss().forward, m, [0, 1, 2]),
        "nn.EmbeddingBag": (nn.EmbeddingBag(3, 2).forward, [0, 1, 2], [0, 1]),
        "nn.ModuleList": (nn.ModuleList, [model]),
        "nn.ModuleDict": (nn.ModuleDict, {"a": model}),
        "nn.TransformerEncoderLayer": (layer(nn.TransformerEncoderLayer, rows), 3, 1, 4),
        "nn.TransformerDecoderLayer": (decoder.forward, m, m),
        "nn.TransformerEncoder": (
            layer(nn.TransformerEncoder, rows),
            nn.TransformerEncoderLayer(3, 1, 4),
            1,
        ),
        "nn.TransformerDecoder": (nn.TransformerDecoder, decoder, 1),
        "nn.init": (nn.init.kaiming_normal_, model.weight),
        "optim.EMA": (then(optim.EMA, lambda ema: ema.update()), [w]),
        "optim.LBFGS": (then(optim.LBFGS, lambda o: o.step(lambda: hg.sum(w * w))), [w]),
        "optim.Optimizer.add_param_group": (opt.add_param_group, {"params": [model.weight]}),
        "optim.ReduceLROnPlateau": (then(optim.ReduceLROnPlateau, lambda o: o.step(1)), opt),
        "optim.ReduceLROnPlateau.step": (optim.ReduceLROnPlateau(opt).step, 1.0),
        "optim.one_cycle": (then(optim.one_cycle, lambda f: f(3)), 0.1, 5),
        "nn.BatchNorm1d": (layer(nn.BatchNorm1d, rows), 4),
        "nn.BatchNorm2d": (layer(nn.BatchNorm2d, images), 3),
        "nn.Embedding": (layer(nn.Embedding, rows, "int64"), 3, 2),
        "nn.MultiheadAttention": (layer(nn.MultiheadAttention, rows), 3, 1),
        "nn.MultiheadAttention.forward": (nn.MultiheadAttention(3, 1).forward, *[m[None]] * 3),
        "nn.LSTM.forward": (nn.LSTM(3, 2).forward, m[None]),
        "nn.Sequential": (layer(nn.Sequential, rows), model),
        "nn.Module": (model.load_state_dict, model.state_dict()),
        "nn.Module.to": (model.to, "float64"),
        "nn.Module.register_buffer": (model.register_buffer, "kept", x),
        "optim.Optimizer": (opt.step, [x]),
        "optim.Optimizer.load_state_dict": (opt.load_state_dict, opt.state_dict()),
        "optim.clip_by_global_norm": (optim.clip_by_global_norm, [x], 1.0),
        "optim.warmup": (then(optim.warmup, lambda f: f(3)), 0.1, 5),
        "optim.cosine_decay": (then(optim.cosine_decay, lambda f: f(3)), 0.1, 5),
        "optim.step_decay": (then(optim.step_decay, lambda f: f(3)), 0.1, 5),
        "random.set_state": (random.set_state, random.get_state()),
        "random.randint": (
            lambda shape, low=0, high=5: random.randint(shape, low=low, high=high),
            3,
        ),
        "random.bernoulli": (random.bernoulli, 3),
        "random.categorical": (random.categorical, m),
        "devices.resolve": (devices.resolve, "cpu"),
        "devices.LoggingDevice": (devices.LoggingDevice,),
        "devices.ParallelDevice": (devices.ParallelDevice, ["cpu"]),
        "devices.ParallelDevice.pack": (both.pack, [x, x]),
        "devices.ParallelDevice.unpack": (both.unpack, x),
        "devices.ParallelDevice.all_reduce": (both.all_reduce, x),
        "scan": (hg.scan, lambda carry, row: (carry + 1, row), x, x),
        "cond": (hg.cond, True, hg.exp, hg.sin, x),
        "while_loop": (hg.while_loop, lambda value: False, hg.exp, x),
        "distributed.all_reduce": (distributed.all_reduce, x),
        "distributed.broadcast": (distributed.broadcast, [w]),
        "distributed.DistributedOptimizer": (distributed.DistributedOptimizer, opt),
    }
    return calls


TRANSFORMS = "grad value_and_grad jacobian jacfwd jacrev hessian checkpoint function vmap".split()
PLAIN_LAYERS = "Hardswish Identity Mish ReLU6 ReLU SiLU Sigmoid Softplus Tanh".split()
LAYERS_WITH_OPTIONS = (
    "Dropout Dropout2d ELU PReLU Flatten GELU LeakyReLU LogSoftmax Softmax".split()
)
RULES = "SGD Adam AdamW RMSprop".split()
# These take no arguments, or change the process, and have tests of their own.
ELSEWHERE = """
    float32 float64 int32 int64 uint8
    NOT_DIFFERENTIABLE Tensor detect_anomaly profile empty_cache memory_stats get_config show_config
    autocast export_onnx set_convolution
    get_num_threads set_num_threads save load random.get_state distributed.rank distributed.size
    devices.PRIMITIVES devices.Device devices.LogEntry devices.Operation devices.RemoteDevice
    devices.register devices.configure_cuda linalg special set_default_dtype
"""


@pytest.mark.parametrize("name", list(other_calls()))
@quick
@given(data=st.data())
def test_other_calls(name, data):
    function, *args = other_calls()[name]
    _, _, args, kwargs = spoiled(data, function, args, {})
    outcome(function, *args, **kwargs)
    assert hg.grad(hg.square)(3.0).item() == 6


def test_every_public_name_is_tried():
    modules = kernels, nn, optim, random, devices, distributed
    names = {f"{m.__name__.removeprefix('hotgrad.')}.{n}" for m in modules for n in m.__all__}
    names |= {name for name in hg.__all__ if getattr(hg, name) not in modules}
    assert names - {row.name for row in TABLE} - set(other_calls()) == set(ELSEWHERE.split())
