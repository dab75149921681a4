"""DLPack capsules that NumPy cannot handle: those of a GPU's memory, and those of bfloat16."""
from cpython.mem cimport PyMem_RawCalloc, PyMem_RawFree
from cpython.pycapsule cimport (
    PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName,
)
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from .._call cimport MAX_RANK

import numpy as np

from .array import dtype_named, is_bfloat16


cdef extern from "Python.h":
    int Py_IsInitialized() nogil

cdef enum:
    READ_ONLY = 1
    IS_COPIED = 2

cdef enum:
    UNSIGNED = 1
    BFLOAT = 4

cdef struct Description:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

ctypedef void (*Deleter)(void* managed) noexcept nogil

cdef struct Plain:
    Description tensor
    void* owner
    Deleter deleter

cdef struct Versioned:
    uint32_t major
    uint32_t minor
    void* owner
    Deleter deleter
    uint64_t flags
    Description tensor

cdef union Managed:
    Plain plain
    Versioned versioned

cdef struct Exported:
    Managed managed
    void* owner
    int64_t shape[MAX_RANK]
    int64_t strides[MAX_RANK]

cdef dict CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


cdef void delete_exported(void* exported) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Exported*>exported).owner)
    PyMem_RawFree(exported)


cdef void drop_unconsumed(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_exported(PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_exported(PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def export(
    owner, size_t address, shape, strides, dtype, device, bint versioned, bint copied, bint writable
):
    """A capsule that keeps `owner` alive until its consumer is done."""
    cdef Exported filled
    cdef Description tensor = Description(
        <void*>address, device[0], device[1], min(len(shape), MAX_RANK),
        BFLOAT if is_bfloat16(dtype) else CODES[dtype.kind], 8 * dtype.itemsize, 1, NULL, NULL, 0,
    )
    cdef int axis
    for axis in range(tensor.ndim):
        filled.shape[axis], filled.strides[axis] = shape[axis], strides[axis]
    cdef Exported* exported = <Exported*>PyMem_RawCalloc(1, sizeof(Exported))
    if exported == NULL:
        raise MemoryError
    exported[0] = filled
    tensor.shape, tensor.strides, exported.owner = exported.shape, exported.strides, <void*>owner
    Py_INCREF(owner)
    if versioned:
        exported.managed.versioned = Versioned(
            1, 0, <void*>owner, delete_exported,
            (IS_COPIED if copied else 0) | (0 if writable else READ_ONLY), tensor,
        )
        return PyCapsule_New(exported, "dltensor_versioned", drop_unconsumed)
    exported.managed.plain = Plain(tensor, <void*>owner, delete_exported)
    return PyCapsule_New(exported, "dltensor", drop_unconsumed)


cdef bint relabel(object capsule, int old, int new) noexcept:
    """Change the type code of a capsule of 16-bit elements. False if it is no such capsule."""
    cdef Description* tensor = NULL
    cdef Versioned* versioned
    if PyCapsule_IsValid(capsule, "dltensor"):
        tensor = &(<Plain*>PyCapsule_GetPointer(capsule, "dltensor")).tensor
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        tensor = &versioned.tensor if versioned.major == 1 else NULL
    if tensor == NULL or tensor.code != old or tensor.bits != 16:
        return False
    tensor.code = new
    return True


def as_bfloat16(capsule):
    """NumPy's capsule of uint16, now saying that they are bfloat16."""
    relabel(capsule, UNSIGNED, BFLOAT)
    return capsule


cdef class Disguise:
    """A producer whose bfloat16 capsules say uint16, so that NumPy takes them."""

    cdef object producer
    cdef bint was_bfloat16

    def __dlpack__(self, **requests):
        capsule = self.producer.__dlpack__(**requests)
        self.was_bfloat16 = relabel(capsule, BFLOAT, UNSIGNED)
        return capsule

    def __dlpack_device__(self):
        return self.producer.__dlpack_device__()


def to_ndarray(producer, **requests):
    """`numpy.from_dlpack`, for bfloat16 too."""
    cdef Disguise disguise = Disguise()
    disguise.producer = producer
    values = np.from_dlpack(disguise, **requests)
    return values.view(dtype_named("bfloat16")) if disguise.was_bfloat16 else values


cdef class Lease:
    """Tells the producer when the memory is no longer needed."""

    cdef void* managed
    cdef Deleter deleter

    def __dealloc__(self):
        if self.deleter != NULL:
            self.deleter(self.managed)


def consume(capsule):
    """A lease, the address, shape, strides or None, dtype and device, and whether it's writable."""
    cdef Lease lease = Lease()
    cdef const Description* tensor
    cdef Managed* managed
    cdef bint writable = True
    cdef int axis
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        managed = <Managed*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if managed.versioned.major != 1:
            raise BufferError(f"from_dlpack: version {managed.versioned.major} is not supported")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        tensor, lease.deleter = &managed.versioned.tensor, managed.versioned.deleter
        writable = not managed.versioned.flags & READ_ONLY
    elif PyCapsule_IsValid(capsule, "dltensor"):
        managed = <Managed*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        tensor, lease.deleter = &managed.plain.tensor, managed.plain.deleter
    else:
        raise BufferError("from_dlpack: __dlpack__ gave no capsule, or one that has been used")
    lease.managed = managed
    kinds = [kind for kind, code in CODES.items() if code == tensor.code]
    is_narrow = tensor.code == BFLOAT and tensor.bits == 16
    if not (kinds or is_narrow) or tensor.lanes != 1 or tensor.bits % 8:
        raise TypeError(f"from_dlpack: no dtype has code {tensor.code} and {tensor.bits} bits")
    shape, strides = [], None if tensor.strides == NULL else []
    for axis in range(tensor.ndim):
        shape.append(tensor.shape[axis])
        if strides is not None:
            strides.append(tensor.strides[axis])
    dtype = dtype_named("bfloat16") if is_narrow else np.dtype(f"{kinds[0]}{tensor.bits // 8}")
    return (
        lease, <size_t>tensor.data + tensor.byte_offset, shape, strides, dtype,
        (tensor.device_type, tensor.device_id), writable,
    )
