"""Poison mode and path counts, which other tests rely on to see what the kernels do."""

import ctypes
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.kernels.arrays.array import empty
from hotgrad.kernels.system import debug as _debug
from hotgrad.kernels.system import threads as _threads

SCRATCH_BYTES = 4 << 20
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
RUN_TASKS = ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def call_in_threads_module(name):
    """Call a C function of the pool's module that takes nothing and gives a pointer."""
    capsule, api = _threads.__pyx_capi__[name], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    return ctypes.PYFUNCTYPE(ctypes.c_void_p)(pointer_of(capsule, name_of(capsule)))()


def is_poison_then_clear(scratch):
    values = np.frombuffer((ctypes.c_char * SCRATCH_BYTES).from_address(scratch), np.float32)
    poisoned = np.isnan(values).all()
    values[:] = 0
    return poisoned


@pytest.mark.parametrize("size", [1, 7, 1000, 300_000])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_buffer_is_poisoned_each_time_that_it_is_handed_out(size, dtype):
    for _ in range(3):
        values = empty((size,), np.dtype(dtype)).numpy(writable=True)
        assert np.all(np.isnan(values) if "float" in dtype else values > 2**30)
        values[:] = 0
        del values


def test_the_caller_s_scratch_space_is_poisoned_for_each_call():
    for _ in range(3):
        assert is_poison_then_clear(call_in_threads_module("thread_scratch"))


@pytest.mark.unsanitized
def test_a_worker_s_scratch_space_is_poisoned_for_each_job():
    run_tasks = RUN_TASKS(
        ctypes.c_size_t.from_address(call_in_threads_module("this_machine")).value
    )
    both_threads, seen = threading.Barrier(2), []

    def task(_context, _index, scratch):
        both_threads.wait(60)
        seen.append((scratch, is_poison_then_clear(scratch)))

    usual = hg.get_num_threads()
    hg.set_num_threads(2)
    try:
        for _ in range(3):
            run_tasks(TASK(task), None, 2, call_in_threads_module("thread_scratch"))
    finally:
        hg.set_num_threads(usual)
    assert len({scratch for scratch, _ in seen}) == 2
    assert [poisoned for _, poisoned in seen] == [True] * 6


@pytest.mark.parametrize(
    ("value", "last_line"),
    [("", "False"), ("yes", "ValueError: HOTGRAD_POISON must be 0 or 1, not 'yes'")],
)
def test_it_is_off_unless_asked_for(value, last_line):
    script = "from hotgrad.kernels.system.debug import POISONING; print(POISONING)"
    variables = os.environ | {"HOTGRAD_POISON": value}
    run = subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True
    )
    assert (run.stdout + run.stderr).splitlines()[-1] == last_line


def test_paths_are_counted_only_while_counting_is_on():
    def convolve():
        hg.conv2d(hg.ones((1, 2, 3, 3)), hg.ones((2, 2, 1, 1)))

    _debug.take_path_counts()
    _debug.set_path_counting(True)
    convolve()
    convolve()
    _debug.set_path_counting(False)
    convolve()
    counts = _debug.take_path_counts()
    assert counts["convolution: a matrix product"] == 2
    assert "convolution: one group" not in counts
    assert _debug.take_path_counts() == {}
