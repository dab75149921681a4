"""Each op's commands, kept by its operands' layouts, so that it is planned only once."""
cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..._call cimport MAX_RANK, item_size
from ...arrays.array cimport Array, address, hold, view_at
from ...arrays.buffers cimport Storage, planned_storage
from .commands cimport issue_all
from .stream cimport Buffer, CudaStream, Handle

import numpy as np

from .. import settings
from .stream import STREAM

cdef enum:
    MOST_TEMPLATES = 8192  # with more, all are planned again
    MOST_CONSTANTS = 1024
    ALIGNMENT = 16  # of the widest access, which is all that a variant asks of an address

VECTOR_BYTES = ALIGNMENT
cdef Handle ours = STREAM
cdef dict current = settings.current
cdef object UNKNOWN = object()


@cython.final
cdef class Result:
    """Laid out as `array`, and `offset` bytes from an input's first element, or else in a slot.

    `nbytes` is the size of that slot's storage.
    """

    cdef Array array
    cdef Py_ssize_t slot
    cdef int64_t offset, nbytes

    def __init__(self, array, slot, offset, nbytes):
        self.array, self.slot, self.offset, self.nbytes = array, slot, offset, nbytes


@cython.final
cdef class Template:
    """The first slots are the inputs', each from `leads` bytes before its first element.

    The others are fresh memory, of `sizes`. `results` is a Result or a tuple of them.
    """

    cdef list commands, leads, sizes
    cdef object results, kept
    cdef bint can_fail, gives_views

    def __init__(self, commands, leads, sizes, results, can_fail, kept):
        self.commands, self.leads, self.sizes, self.results = commands, leads, sizes, results
        self.can_fail, self.kept = can_fail, kept
        for result in results if type(results) is tuple else (results,):
            self.gives_views |= (<Result?>result).slot < len(leads)

    cdef object run(self, CudaStream gpu, object pool, tuple arrays, Handle* slots):
        cdef Py_ssize_t inputs = len(self.leads), at
        cdef list memory = [pool.allocate(size) for size in self.sizes]
        for at in range(inputs):
            slots[at] = gpu.address(arrays[at]) - <Handle>self.leads[at]
        for at in range(len(memory)):
            slots[inputs + at] = (<Buffer>memory[at]).address
        gpu.may_have_failed |= self.can_fail
        issue_all(gpu, self.commands, ours, slots)
        if type(self.results) is Result:
            return made(self.results, arrays, memory)
        return tuple([made(result, arrays, memory) for result in <tuple>self.results])


cdef Array made(Result result, tuple arrays, list memory):
    """A slot's buffer is replaced by its storage, for the other results that lie there."""
    cdef Py_ssize_t place = result.slot - len(arrays)
    cdef Storage storage
    if place < 0:
        return view_at(arrays[result.slot], &result.array.layout, result.offset)
    if type(memory[place]) is Buffer:
        storage = planned_storage(result.nbytes)
        storage.buffer, memory[place] = memory[place], storage
    cdef Array array = Array.__new__(Array)
    array.layout = result.array.layout
    hold(array, memory[place], result.offset)
    return array


cdef bytes layout_key(CudaStream gpu, Array array):
    cdef int64_t words[2 * MAX_RANK + 1]
    cdef int ndim = array.layout.ndim
    words[0] = array.layout.dtype * ALIGNMENT + gpu.address(array) % ALIGNMENT
    memcpy(words + 1, array.layout.shape, 8 * ndim)
    memcpy(words + 1 + ndim, array.layout.strides, 8 * ndim)
    return PyBytes_FromStringAndSize(<char*>words, 8 + 16 * ndim)


cdef object value_key(object value):
    """It tells apart what Python counts as equal, such as 0.0, -0.0 and False."""
    cdef double number
    if type(value) is int or value is None or type(value) is str:
        return value
    if isinstance(value, tuple):
        return tuple([value_key(each) for each in value])
    if isinstance(value, (float, np.floating)):
        number = value
        return PyBytes_FromStringAndSize(<char*>&number, sizeof(double))
    if type(value) is slice:
        return slice, value_key((value.start, value.stop, value.step))
    return type(value), value


@cython.final
cdef class Templates:
    """`plan(function, arrays, attrs)` makes a Template, or gives None if the GPU lacks a kernel."""

    cdef CudaStream gpu
    cdef object pool, plan
    cdef dict templates, constants

    def __init__(self, gpu, plan):
        self.gpu, self.pool, self.plan, self.templates, self.constants = gpu, gpu.pool, plan, {}, {}

    def clear(self):
        self.templates.clear()
        self.constants.clear()

    cpdef Array constant(self, Array scalar):
        """The GPU's copy of a one-element array. It is shared, so no user may get to see it."""
        key = scalar.layout.dtype, scalar.layout.ndim, PyBytes_FromStringAndSize(
            address(scalar), item_size(scalar.layout.dtype)
        )
        if (found := self.constants.get(key)) is None:
            if len(self.constants) >= MOST_CONSTANTS:
                self.constants.clear()
            found = self.constants[key] = self.gpu.upload(scalar, private=True)
        return found

    cdef Template find(self, object function, tuple arrays, tuple attrs):
        cdef list parts = [
            function, current["matmul"], current["cudnn"], current["tf32"], value_key(attrs)
        ]
        for array in arrays:
            parts.append(None if array is None else layout_key(self.gpu, array))
        key = tuple(parts)
        try:
            template = self.templates.get(key, UNKNOWN)
        except TypeError:  # an attribute cannot be hashed
            return self.plan(function, arrays, attrs)
        if template is UNKNOWN:
            if len(self.templates) >= MOST_TEMPLATES:
                self.templates.clear()
            template = self.templates[key] = self.plan(function, arrays, attrs)
        return template

    def run(self, function, tuple arrays, tuple attrs):
        """Queue `function(*arrays, *attrs)`, and give its results, or None if it cannot run here.

        An array on the host must have one element.
        """
        cdef bint has_constants = False
        cdef Handle* slots = NULL
        cdef Template template
        for array in arrays:
            has_constants |= array is not None and (<Array?>array).storage.region is not None
        self.gpu.enter()
        try:
            if has_constants:
                arrays = tuple([
                    x if x is None or (<Array>x).storage.region is None else self.constant(x)
                    for x in arrays
                ])
            template = self.find(function, arrays, attrs)
            if template is None or (has_constants and template.gives_views):
                return None
            slots = <Handle*>PyMem_Malloc((len(arrays) + len(template.sizes)) * sizeof(Handle))
            if slots == NULL:
                raise MemoryError
            return template.run(self.gpu, self.pool, arrays, slots)
        finally:
            PyMem_Free(slots)
            self.gpu.leave()
