"""Two aids to testing the kernels. Each costs one branch while it is off.

Poison mode, which HOTGRAD_POISON=1 turns on, fills fresh buffers and scratch space before each use,
so that reading what was never written gives NaN or an absurd integer, and never a plausible value.

Path counts show which of a kernel's paths a test has reached.
"""
from cpython.unicode cimport PyUnicode_AsUTF8
from libc.stdint cimport int64_t, uint16_t
from libc.stdio cimport FILE, fflush, fwrite, tmpfile
from posix.mman cimport MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap
from posix.stdio cimport fileno

from .._call cimport SCRATCH_BYTES
from .platform cimport atomic_add, atomic_load, atomic_store, swap_if

import os
import sys

cdef enum:
    PATTERN = 0x7FFD  # repeated, it is a quiet NaN of any width, and a huge integer
    PATTERN_WORDS = 2048
    PATH_SLOTS = 4093  # a prime, and several times the number of names in all loaded kernels

cdef struct PathCount:
    int64_t name  # the address of its text, or 0 in a free slot
    int64_t count

cdef PathCount paths[PATH_SLOTS]
cdef int poison_file = -1
cdef set python_names = set()  # keeps their text alive


cdef void fill_with_poison(void* start, int64_t nbytes) noexcept nogil:
    cdef int64_t i
    for i in range(nbytes // 2):
        (<uint16_t*>start)[i] = PATTERN
    if nbytes % 2:
        (<unsigned char*>start)[nbytes - 1] = PATTERN & 0xFF


cdef void remap_to_poison(char* scratch) noexcept nogil:
    """Map a file of poison over it, copy-on-write. That drops just the pages that were written."""
    if mmap(
        scratch, SCRATCH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, poison_file, 0
    ) == MAP_FAILED:
        fill_with_poison(scratch, SCRATCH_BYTES)


cdef int open_poison_file() except -1:
    cdef uint16_t words[PATTERN_WORDS]
    cdef FILE* file = tmpfile()
    cdef size_t written = 0
    fill_with_poison(words, sizeof(words))
    while file != NULL and written < SCRATCH_BYTES and fwrite(words, sizeof(words), 1, file):
        written += sizeof(words)
    if written < SCRATCH_BYTES or fflush(file):
        raise OSError("HOTGRAD_POISON needs a temporary file of 4 MB, and cannot write one")
    return fileno(file)


cdef void add_to_count(const char* name) noexcept nogil:
    cdef int64_t key = <int64_t>name
    cdef size_t slot = <size_t>key % PATH_SLOTS
    while not swap_if(&paths[slot].name, 0, key) and atomic_load(&paths[slot].name) != key:
        slot = (slot + 1) % PATH_SLOTS
    atomic_add(&paths[slot].count, 1)


def count_python_path(str name not None) -> None:
    """`count_path` for a choice that is made in Python."""
    if counting:
        name = sys.intern(name)
        python_names.add(name)
        add_to_count(PyUnicode_AsUTF8(name))


def set_path_counting(bint on) -> None:
    global counting
    counting = on


def take_path_counts() -> dict:
    """How often each path was taken since the last call. Kernels must not be running."""
    cdef int slot
    counts = {}
    for slot in range(PATH_SLOTS):
        if paths[slot].count:
            name = (<const char*>paths[slot].name).decode()
            counts[name] = counts.get(name, 0) + paths[slot].count
            atomic_store(&paths[slot].count, 0)
    return counts


cdef bint configured_poison() except -1:
    value = os.environ.get("HOTGRAD_POISON", "").strip() or "0"
    if value not in ("0", "1"):
        raise ValueError(f"HOTGRAD_POISON must be 0 or 1, not {value!r}")
    return value == "1"


POISONING = poisoning = configured_poison()
POISON_PATTERN = PATTERN
if poisoning:
    poison_file = open_poison_file()
