"""NumPy's protocols, DLPack, the buffer protocol, pickle and copy."""

import contextlib
import copy
import ctypes
import gc
import hashlib
import pickle

import numpy as np
import pytest
from assertions import assert_close, gradients_of

import hotgrad as hg

X = np.array([[0.5, 1.0, 2.0], [1.5, 3.0, 0.25]])
DTYPES = ["float32", "float64", "int32", "int64", "uint8", "bool"]


@pytest.fixture(params=["numpy", "torch"])
def library(request):
    return pytest.importorskip(request.param)


@pytest.mark.parametrize(
    "function",
    [
        np.exp,
        np.abs,
        np.sum,
        np.transpose,
        np.ravel,
        np.cumsum,
        np.linalg.norm,
        np.add.reduce,
        lambda x: np.power(2, x),
        lambda x: np.maximum(x, 1.2),
        lambda x: np.mean(x, 1, None, None, True),
        lambda x: np.amax(x, axis=0, keepdims=True),
        lambda x: np.std(x, axis=1, ddof=1),
        lambda x: np.linalg.norm(x, 1, 1),
        lambda x: np.reshape(x, (3, 2)),
        lambda x: np.concatenate([X, x], 1),
        lambda x: np.stack((x, x), axis=-1),
        lambda x: np.where(X > 1, x, 0),
        lambda x: np.clip(x, 0.7, 1.7),
        lambda x: np.einsum("ij,kj->ik", x, X),
        lambda x: np.dot(x, X.T),
        lambda x: np.take(x, [0, 0], axis=1),
        lambda x: np.sort(x, axis=None),
        lambda x: np.pad(x, 1, "constant", constant_values=2),
        lambda x: x * np.shape(x)[1] * np.ndim(x) * np.size(x) * np.ones_like(x),
    ],
)
def test_numpy_functions_run_our_ops(function):
    assert_close(function(hg.tensor(X)), function(X), 1e-12)
    hg.check_gradients(function, [X])


@pytest.mark.parametrize(
    "function",
    [
        np.cbrt,
        np.asarray,
        np.array,
        memoryview,
        np.multiply.accumulate,
        lambda x: np.array([x, x]),
        lambda x: np.column_stack([X, x]),
        lambda x: np.linalg.cond(x),
        lambda x: np.sum(x, where=X > 1),
        lambda x: np.exp(x, out=np.empty((2, 3))),
        lambda x: np.round(x, 1),
        lambda x: np.linspace(x, 2 * X, 3),
        lambda x: np.reshape(x, 6, order="F"),
    ],
)
def test_what_we_lack_falls_back_unless_it_would_drop_a_gradient(function):
    np.testing.assert_allclose(function(hg.tensor(X)), function(X), rtol=1e-12)
    w = hg.Variable(X)
    refusal = pytest.raises((TypeError, BufferError), match=r"numpy\(\)")
    with hg.GradientTape():
        with refusal:
            function(w)
        with refusal:
            function(w * 2)
        np.testing.assert_allclose(function(hg.stop_gradient(w)), function(X), rtol=1e-12)
        np.testing.assert_array_equal((w * 2).numpy(), 2 * X)
    with refusal:
        hg.jvp(function, [X], [X])


@pytest.mark.parametrize(
    "function",
    [
        *(np.arctan, np.arcsinh, np.log2, np.log10, np.diff, np.cumprod, np.diag, np.trace),
        *(np.atleast_2d, np.median, np.nan_to_num),
        lambda x: np.median(x, axis=1, keepdims=True),
        lambda x: np.arcsin(x / 4) + np.arccos(x / 5) + np.arctanh(x / 4) + np.arccosh(x + 1),
        lambda x: np.arctan2(x, X[::-1]) + np.hypot(2, x) + np.copysign(x, -1),
        lambda x: np.diff(x, axis=0, prepend=1.0),
        lambda x: np.hstack([x, X]),
        lambda x: np.vstack((X[0], x)),
        lambda x: np.array_split(x, 2, axis=1)[0],
    ],
)
def test_later_ops_take_over_only_where_an_array_would_lose_something(function):
    for block in contextlib.nullcontext(), hg.GradientTape(), hg.profile():
        with block:
            assert isinstance(function(hg.tensor(X)), np.ndarray | np.generic)
    hg.check_gradients(function, [X])
    traced = hg.function(lambda x: function(x))
    for scale in 0.5, 0.75, 1:
        assert_close(traced(hg.tensor(scale * X)), function(scale * X), 1e-12)
    assert traced.cache_info().hits


def test_an_array_is_not_updated_in_place_from_a_differentiated_tensor():
    total = np.zeros(())

    def accumulate(x):
        nonlocal total
        total += x

    with pytest.raises(TypeError):
        gradients_of(accumulate, 1.0)
    accumulate(hg.tensor(2.0))
    assert total == 2


def test_numpy_never_writes_to_a_tensor():
    t = hg.tensor(X)
    for write in (lambda: np.exp(X, out=t), lambda: np.copyto(t, 0), lambda: np.add.at(t, 0, 1)):
        with pytest.raises((TypeError, ValueError)):
            write()
    assert_close(t, X)


def test_the_buffer_protocol_is_read_only_and_keeps_strides():
    view = memoryview(hg.tensor(X).T)
    assert (view.readonly, view.shape, view.format) == (True, (3, 2), "d")
    assert view.tolist() == X.T.tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dlpack_shares_memory_both_ways(library, dtype):
    array = X.astype(dtype)
    t = hg.from_dlpack(library.asarray(array).T[::2])
    assert t.dtype == dtype
    assert np.shares_memory(t.numpy(), array)
    back = np.asarray(library.from_dlpack(t))
    assert np.shares_memory(back, array)
    np.testing.assert_array_equal(back, array.T[::2], strict=True)


def test_dlpack_of_awkward_views_and_after_the_tensor_is_gone(library):
    for view in (lambda x: x[::-1], lambda x: x[1, 1], lambda x: x[:0], lambda x: x[None, 1:]):
        exported = library.from_dlpack(view(hg.tensor(X) * 1))
        gc.collect(0)
        hg.tensor(X) * 0
        np.testing.assert_array_equal(np.asarray(exported), view(X), strict=True)


def test_dlpack_for_a_consumer_of_the_first_version():
    torch = pytest.importorskip("torch")
    t = hg.tensor(X)
    assert t.__dlpack_device__() == (1, 0)
    assert torch.utils.dlpack.from_dlpack(t.__dlpack__()).data_ptr() == t.numpy().ctypes.data
    with pytest.raises(BufferError):
        t[::-1].__dlpack__(copy=False)
    with pytest.raises(TypeError, match="from_dlpack"):
        hg.from_dlpack([1.0])


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_pickle_and_copy(clone):
    for dtype in DTYPES:
        cloned = clone(hg.tensor(X.astype(dtype)).T)
        assert (type(cloned), cloned.dtype) == (hg.Tensor, dtype)
        assert_close(cloned, X.astype(dtype).T)
    w = hg.Variable(X, trainable=False)
    twin = clone(w)
    twin.assign_add(twin)
    assert (type(twin), twin.trainable) == (hg.Variable, False)
    assert_close(w, X)
    assert_close(twin, 2 * X)


def test_a_pickle_holds_only_the_values_in_view():
    assert len(pickle.dumps(hg.zeros(100_000)[:3])) < 500


def test_a_buffer_that_cannot_be_given_raises_buffer_error():
    with pytest.raises(BufferError, match="not C-contiguous"):
        hashlib.sha256(hg.ones((2, 3)).T)
    assert hashlib.sha256(hg.ones(2)).digest() == hashlib.sha256(np.ones(2, "f4")).digest()


def test_a_dlpack_capsule_says_when_it_is_a_copy():
    def flags(tensor):
        capsule, pointer_of = (
            tensor.__dlpack__(max_version=(1, 0)),
            ctypes.pythonapi["PyCapsule_GetPointer"],
        )
        pointer_of.restype = ctypes.c_void_p
        address = pointer_of(ctypes.py_object(capsule), b"dltensor_versioned")
        return ctypes.c_uint64.from_address(address + 24).value

    read_only, copied = 1, 2
    assert flags(hg.ones(3)) == read_only
    assert flags(hg.ones(3)[::-1]) == copied
    assert flags(hg.ones(3, device=hg.devices.LoggingDevice())) == copied


def test_from_dlpack_takes_the_standard_s_device_and_copy():
    data, elsewhere = np.ones(2), hg.devices.LoggingDevice()
    assert np.shares_memory(hg.from_dlpack(data, device="cpu", copy=False).numpy(), data)
    assert not np.shares_memory(hg.from_dlpack(data, copy=True).numpy(), data)
    assert hg.from_dlpack(data, device=elsewhere).device is elsewhere
    with pytest.raises(BufferError, match="only a copy"):
        hg.from_dlpack(data, device=elsewhere, copy=False)


class Producer:
    """Notes what it is asked for. It may claim to be on a GPU, or know only the first DLPack."""

    def __init__(self, values, device=(1, 0), versioned=True):
        self.values, self.device, self.versioned = values, device, versioned

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, **requests):
        if requests and not self.versioned:
            raise TypeError("unexpected keyword")
        self.requests = requests
        return self.values.__dlpack__(**requests)


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_from_dlpack_makes_no_copy_that_was_forbidden(device, versioned):
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    for values in (unaligned, *(np.ones(4, dtype) for dtype in "f2 i1 i2 u2 u4 u8".split())):
        producer = Producer(values, versioned=versioned)
        with pytest.raises(BufferError, match="only a copy"):
            hg.from_dlpack(producer, device=device, copy=False)
        assert hg.from_dlpack(producer, device=device).tolist() == values.tolist()
    producer = Producer(X, versioned=versioned)
    assert np.shares_memory(hg.from_dlpack(producer, device=device, copy=False).numpy(), X)
    assert not versioned or producer.requests["copy"] is False


@pytest.mark.parametrize("source", [(1, 0), (2, 0), (8, 0)], ids=["cpu", "cuda", "metal"])
def test_from_dlpack_asks_the_producer_for_the_cpu(source):
    producer = Producer(X, source)
    assert hg.from_dlpack(producer, device="cpu").tolist() == X.tolist()
    assert producer.requests["dl_device"] == (1, 0)


def test_from_dlpack_shares_a_read_only_array():
    values = np.broadcast_to(X, (2, 2, 3))
    assert np.shares_memory(hg.from_dlpack(values).numpy(), X)


class Overriding:
    def __array_ufunc__(self, *args, **kwargs):
        return "theirs"

    __array_function__ = __array_ufunc__


class OverridingArray(Overriding, np.ndarray):
    pass


@pytest.mark.parametrize("other", [Overriding(), X.view(OverridingArray)], ids=["object", "array"])
@pytest.mark.parametrize(
    "function",
    [
        np.add,
        np.arctan2,
        np.multiply.outer,
        np.dot,
        np.kron,
        lambda t, other: np.exp(t, out=other),
        lambda t, other: np.exp(t, out=np.empty((2, 3)), where=other),
        lambda t, other: np.concatenate([t, X, other]),
    ],
)
def test_another_type_s_override_has_its_turn(function, other):
    assert function(hg.tensor(X), other) == "theirs"


def test_an_array_like_that_declines_still_counts_as_an_array():
    class Declining:
        def __array__(self, dtype=None, copy=None):
            return X

        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    assert_close(np.add(hg.tensor(X), Declining()), 2 * X)


@pytest.mark.parametrize(
    "make",
    [
        lambda **like: np.zeros(2, **like),
        lambda **like: np.zeros(shape=(2, 1), dtype="int32", **like),
        lambda **like: np.ones(2, **like),
        lambda **like: np.full(2, 3.0, **like),
        lambda **like: np.eye(2, **like),
        lambda **like: np.arange(3, **like),
        lambda **like: np.arange(1, 7, 2, dtype="float64", **like),
    ],
)
def test_numpy_makes_a_tensor_like_another(make):
    made = make(like=hg.ones(1))
    assert (type(made), made.tolist()) == (hg.Tensor, make().tolist())


@pytest.mark.parametrize("name", ["leaky_relu", "exp", "add"])
def test_a_user_s_ufunc_is_not_taken_for_our_op_of_its_name(name):
    def function(x, y):
        return x + 100 * y

    function.__name__ = name
    theirs = pytest.importorskip("numba").vectorize(["f8(f8, f8)"])(function).ufunc
    assert theirs.__name__ == name
    np.testing.assert_array_equal(theirs(hg.tensor(X), 1.0), X + 100)
    np.testing.assert_array_equal(theirs.reduce(hg.tensor(X)), X[0] + 100 * X[1])
    with pytest.raises(TypeError, match=f"^the function {name} would drop the gradient"):
        hg.vjp(lambda x: theirs(x, 1.0), hg.tensor(X))


def test_of_scipy_s_ufuncs_only_those_known_to_agree_run_our_ops():
    from scipy import special

    np.testing.assert_array_equal(special.kl_div(hg.tensor(X), X + 1), special.kl_div(X, X + 1))
    for function in special.erf, special.expm1, special.log1p:
        hg.check_gradients(function, [X])


@pytest.mark.parametrize("name", ["dot", "norm", "pad", "shape", "sum"])
def test_another_library_s_function_is_not_taken_for_numpy_s(name):
    def theirs(x, y=1):
        if isinstance(x, hg.Tensor):
            return x.__array_function__(theirs, (hg.Tensor,), (x, y), {})
        return "theirs"

    theirs.__name__, theirs.__module__ = name, "numpy"
    assert theirs(hg.tensor(X)) == "theirs"


@pytest.mark.parametrize("name", "sum mean prod var std max min all any argmax argmin".split())
def test_numpy_s_third_argument_is_not_read_as_keepdims(name):
    x = hg.tensor(X)
    for function in getattr(hg, name), getattr(hg.Tensor, name):
        for theirs in np.float64, np.dtype("f4"), float, "float64", np.zeros(3), np.ones(1):
            with pytest.raises(TypeError, match=f"^{name}: keepdims must be True or False"):
                function(x, 0, theirs)
        shapes = [function(x, 0, flag).shape for flag in (None, False, 0, True, 1, np.True_)]
        assert shapes == [(3,)] * 3 + [(1, 3)] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.argsort(-1, "stable"),
        lambda x: hg.sort(x, -1, "stable"),
        lambda x: x.astype("float32", "F"),
        lambda x: x.clip(0, 1, np.empty((2, 3))),
        lambda x: x.cumsum(0, np.float32),
        lambda x: x.flatten("F"),
        lambda x: x.item(0),
        lambda x: x.reshape(6, "F"),
        lambda x: x.round(1),
        lambda x: x.std(0, None, None, 1),
        lambda x: x.take([0], 0, np.empty((1, 3))),
    ],
)
def test_other_arguments_of_numpy_s_are_refused(call):
    with pytest.raises(TypeError):
        call(hg.tensor(X))


@pytest.mark.parametrize("key", [X > 1, hg.tensor(X) > 1, 0, slice(1), (0, 1), ...], ids=type)
def test_assigning_to_elements_says_what_to_write(key):
    for x, advice in (hg.tensor(X), r"x = x\.at\["), (hg.Variable(X), r"x\.assign\(x\.at\["):
        with pytest.raises(TypeError, match=advice):
            x[key] = 0
        with pytest.raises(TypeError, match="immutable"):
            del x[key]


AS_BOOLEANS = hg.register_op("as_booleans", lambda x: x.view(bool))


@pytest.mark.parametrize(
    "take",
    [
        hg.tensor,
        hg.asarray,
        hg.from_dlpack,
        hg.Variable,
        hg.function(lambda x: x),
        lambda x: hg.asarray(memoryview(x)),
        lambda x: hg.tensor([x])[0],
        lambda x: hg.logical_and(x, x),
        lambda x: AS_BOOLEANS(x.view(np.uint8)),
    ],
)
@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, ::2], np.s_[0, 0, ...]], ids=str)
def test_any_byte_but_zero_is_one_true(take, view):
    raw = np.uint8([[2, 0, 1], [255, 128, 0]])[view]
    for _ in range(2):
        flags = take(raw.view(bool))
        assert flags.numpy().view(np.uint8).tolist() == (raw != 0).tolist()
        assert flags.sum().item() == np.count_nonzero(raw)


def test_only_booleans_of_0_and_1_are_shared():
    stray = np.broadcast_to(np.uint8([2, 0, 1]).view(bool), (2, 3))
    with pytest.raises(BufferError, match="only a copy"):
        hg.from_dlpack(stray, copy=False)
    vast = np.broadcast_to([True, False], (2**40, 2))
    assert np.shares_memory(hg.from_dlpack(vast, copy=False).numpy()[0], vast[0])
