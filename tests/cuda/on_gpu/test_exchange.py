"""Sharing GPU memory with other libraries, and the order of their streams and ours."""

import gc
from itertools import pairwise

import numpy as np
import pytest
from gpu_arrays import Foreign, OnlyDLPack, normal

import hotgrad as hg
from hotgrad import kernels

OURS = 1  # the legacy default stream, in both specifications


def address(x):
    return x.__cuda_array_interface__["data"][0]


def waits(calls):
    """Pairs of a stream, and another that is made to wait for it."""
    return [
        (first[2], then[1]) for first, then in pairwise(calls) if then[0] == "cuStreamWaitEvent"
    ]


def test_the_array_interface():
    x = hg.tensor(normal((2, 3)), device="cuda")
    described = x.T.__cuda_array_interface__
    assert described == {
        **{"version": 3, "shape": (3, 2), "typestr": "<f4", "strides": (4, 12)},
        **{"data": (address(x), True), "stream": OURS},
    }
    assert x.__cuda_array_interface__["strides"] is None
    assert address(x[:0]) == 0
    assert not hasattr(hg.ones(1), "__cuda_array_interface__")


@pytest.mark.parametrize("foreign", [Foreign, OnlyDLPack, lambda x: OnlyDLPack(x, False)])
def test_asarray_shares_and_keeps_the_memory_and_tensor_copies(foreign):
    values = normal((2, 3))
    theirs = foreign(hg.tensor(values, device="cuda")[:, 1:])
    shared, copied = hg.asarray(theirs), hg.tensor(theirs)
    assert address(shared) == address(theirs.tensor) != address(copied)
    assert set(getattr(theirs, "streams", [OURS])) == {OURS}
    del theirs
    gc.collect()
    hg.tensor(values * 0, device="cuda")
    assert shared.device == copied.device == "cuda"
    assert shared.tolist() == copied.tolist() == values[:, 1:].tolist()


def test_any_byte_but_zero_is_one_true():
    def booleans(*raw):
        return Foreign(hg.tensor(np.uint8(raw), device="cuda"), typestr="|b1")

    assert hg.asarray(booleans(2, 0, 1)).sum().item() == 2
    assert hg.tensor(booleans(2, 0, 1)).sum().item() == 2


def test_a_variable_never_writes_to_memory_that_another_library_sees():
    theirs = Foreign(hg.ones(2, device="cuda"))
    variable = hg.Variable(hg.asarray(theirs))
    variable.assign_add(theirs.tensor)
    exported = hg.from_dlpack(OnlyDLPack(variable))
    hg.optim.SGD([variable], lr=1).step([theirs.tensor])
    assert [x.tolist() for x in (theirs.tensor, exported, variable)] == [[1, 1], [2, 2], [1, 1]]


def test_an_unused_capsule_frees_its_memory():
    device = hg.zeros(1, device="cuda").device
    before = device.memory_stats()["in_use"]
    capsule = hg.tensor(np.zeros(1000), device=device).__dlpack__(max_version=(1, 0))
    assert device.memory_stats()["in_use"] > before
    del capsule
    assert device.memory_stats()["in_use"] == before


def test_dlpack_s_stream_argument(stream, driver_calls):
    x = hg.tensor([1.0, 2.0], device="cuda")
    assert x.__dlpack_device__() == (2, 0)
    for unordered in (None, OURS, -1):
        x.__dlpack__(stream=unordered)
    x.__dlpack__(stream=stream)
    assert waits(driver_calls) == [(OURS, stream)]
    with pytest.raises(ValueError, match="0 names no CUDA stream"):
        x.__dlpack__(stream=0)
    with pytest.raises(BufferError, match="reversed"):
        x[::-1].__dlpack__(copy=False)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]


def test_the_array_interface_s_stream_waits_and_is_waited_for(stream, driver_calls):
    kernels.bias_add_grad(Foreign(hg.tensor([[1.0]], device="cuda"), stream=stream))
    assert waits(driver_calls) == [(stream, OURS), (OURS, stream)]


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"stream": 0}, "stream may not be 0"),
        ({"mask": object()}, "no mask"),
        ({"strides": (2,)}, "not aligned"),
        ({"typestr": "<f2"}, "float16"),
        ({"data": (64, False)}, "does not point to GPU memory"),
    ],
)
def test_an_array_that_cannot_be_used(changes, says):
    with pytest.raises((ValueError, TypeError), match=says):
        hg.asarray(Foreign(hg.ones(2, device="cuda"), **changes))


@pytest.mark.gpu
def test_with_pytorch(real_gpu):
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        theirs = torch.ones(4096, 4096, device="cuda")
        theirs = theirs @ theirs
        ours = hg.from_dlpack(theirs)
        assert address(ours) == theirs.data_ptr()
        assert torch.from_dlpack(ours @ ours).min().item() == 4096**3
    assert torch.as_tensor(kernels.broadcast_mul(theirs, 2.0), device="cuda").max().item() == 8192
