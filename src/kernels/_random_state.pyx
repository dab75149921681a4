"""The state of the random generator: a seed, and how many draws have been made from it.

It is in Cython so that no interrupt and no fork can leave it locked.
"""
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from ._array cimport Array, from_numpy
from ._platform cimport lock_module, unlock_module

import os

import numpy as np

cdef int64_t seed = int.from_bytes(os.urandom(8), signed=True), drawn = 0


def advance(uint64_t draws):
    """The state, which then moves on."""
    global drawn
    lock_module()
    cdef int64_t first = seed, second = drawn
    drawn = (drawn + draws) & INT64_MAX
    unlock_module()
    return from_numpy(np.array((first, second), np.int64))


def restore(Array state not None):
    global seed, drawn
    cdef int64_t first, second
    first, second = state.numpy().tolist()
    lock_module()
    seed, drawn = first, second
    unlock_module()
    return state
