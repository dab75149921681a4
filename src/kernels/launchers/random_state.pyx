"""The state of the random generator: a seed, and how many draws have been made from it.

It is in Cython so that no interrupt and no fork can leave it locked.

A forked child starts a stream of its own. Its seed is a hash of the parent's state and of how many
children were forked at that state, so children differ, and a seeded parent gives the same ones.
"""
from libc.stdint cimport INT64_MAX, int64_t, uint64_t

from ..arrays.array cimport Array, from_numpy
from ..system.platform cimport lock_module, unlock_module

import os
import threading

import numpy as np

from ..._forks import register_at_fork

cdef int64_t seed = int.from_bytes(os.urandom(8), signed=True), drawn = 0
cdef uint64_t forks = 0  # since the state last changed
cdef object forking = threading.local()  # several threads may fork at once


def advance(uint64_t draws):
    """The state, which then moves on."""
    global drawn, forks
    lock_module()
    cdef int64_t first = seed, second = drawn
    drawn = (drawn + draws) & INT64_MAX
    if draws:
        forks = 0
    unlock_module()
    return from_numpy(np.array((first, second), np.int64))


def restore(Array state not None):
    global seed, drawn, forks
    cdef int64_t first, second
    first, second = state.numpy().tolist()
    lock_module()
    seed, drawn, forks = first, second, 0
    unlock_module()
    return state


def give_back(Array start not None, Array end not None, uint64_t reserved):
    """Of the draws that were reserved at `start`, those from `end` on were not used.

    They are skipped if another thread has drawn since, so that no numbers come twice.
    """
    global seed, drawn
    cdef int64_t first_seed, first, last_seed, last
    (first_seed, first), (last_seed, last) = start.numpy().tolist(), end.numpy().tolist()
    lock_module()
    if last_seed != first_seed or (
        seed == first_seed and drawn == <int64_t>((first + reserved) & INT64_MAX)
    ):
        seed, drawn = last_seed, last & INT64_MAX
    unlock_module()
    return end


cdef uint64_t scrambled(uint64_t word) noexcept:
    """One step of SplitMix64, which maps different words to different words."""
    word += 0x9E3779B97F4A7C15ULL
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ULL
    word = (word ^ word >> 27) * 0x94D049BB133111EBULL
    return word ^ word >> 31


def _choose_child_seed():
    global forks
    lock_module()
    forks += 1
    cdef uint64_t child_seed = scrambled(scrambled(scrambled(seed) + drawn) + forks)
    unlock_module()
    forking.child_seed = <int64_t>child_seed


def _start_child_stream():
    global seed, drawn, forks
    seed, drawn, forks = forking.child_seed, 0, 0


register_at_fork(before=_choose_child_seed, after_in_child=_start_child_stream)
