"""Running hotgrad's kernels on PyTorch's threads, so that two pools do not fight for the cores."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from ...kernels.system.threads import (
    call_with_openmp,
    get_num_threads,
    link_openmp,
    set_num_threads,
)

_Result = TypeVar("_Result")


def _address_in_pytorch(name: str) -> int:
    """Of a function in PyTorch's libraries, or in one that they load."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name), ctypes.c_void_p).value or 0


with suppress(AttributeError):  # a PyTorch without OpenMP leaves the work to hotgrad's own pool
    link_openmp(_address_in_pytorch("GOMP_parallel"), _address_in_pytorch("omp_get_thread_num"))


def run_on_torch_threads(work: Callable[[], _Result]) -> _Result:
    usual = get_num_threads()
    try:
        set_num_threads(torch.get_num_threads())
        return call_with_openmp(work)
    finally:
        set_num_threads(usual)
