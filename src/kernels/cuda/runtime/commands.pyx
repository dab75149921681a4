"""Work for a GPU with its arguments packed, so that issuing it takes no Python.

An address may stand for a place in a numbered *slot*, whose memory is known only when the command
is issued. No real address has the bit that marks those.
"""
cimport cython
from libc.string cimport memcpy

from .stream cimport CudaStream, Handle

cdef enum:
    SLOT_MARK = 62
    OFFSET_BITS = 40
    PARAMETER_WORDS = 512  # the most that every GPU takes

cdef enum:  # as in cuda.h and cublas_api.h
    BUFFER_POINTER = 1
    BUFFER_SIZE = 2
    DEFAULT_MATH = 0
    TF32_MATH = 3
    FLOAT32 = 0
    COMPUTE_32F_FAST_16BF = 75
    DEFAULT_ALGORITHM = -1
    ALLOCATION_FAILED = 3


def slot_address(Handle number):
    return <Handle>1 << SLOT_MARK | number << OFFSET_BITS


cdef inline Handle resolved(Handle address, const Handle* slots) noexcept:
    if not address >> SLOT_MARK:
        return address
    address ^= <Handle>1 << SLOT_MARK
    return slots[address >> OFFSET_BITS] + address % (<Handle>1 << OFFSET_BITS)


cdef class Command:
    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        raise NotImplementedError


def issue(CudaStream gpu not None, list commands, Handle stream):
    """For commands without slots."""
    issue_all(gpu, commands, stream, NULL)


@cython.final
cdef class KernelCall(Command):
    """`pointers` has the place of each address among the packed bytes."""

    cdef Handle function
    cdef unsigned blocks, threads, shared_bytes
    cdef bytes packed
    cdef tuple pointers

    def __init__(self, function, blocks, threads, shared_bytes, bytes packed, tuple pointers):
        if len(packed) > PARAMETER_WORDS * sizeof(Handle):
            raise ValueError(f"a kernel cannot take {len(packed)} bytes of parameters")
        self.function, self.blocks, self.threads = function, blocks, threads
        self.shared_bytes, self.packed, self.pointers = shared_bytes, packed, pointers

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef Handle words[PARAMETER_WORDS]
        cdef size_t size = len(self.packed), place
        cdef size_t[5] extra = [BUFFER_POINTER, <size_t>words, BUFFER_SIZE, <size_t>&size, 0]
        cdef int status
        memcpy(words, <const char*>self.packed, size)
        for place in self.pointers if slots else ():
            words[place // 8] = resolved(words[place // 8], slots)
        with nogil:
            status = gpu.entries.launch_kernel(
                self.function, self.blocks, 1, 1, self.threads, 1, 1, self.shared_bytes, stream,
                NULL, extra,
            )
        return gpu.check_status("cuLaunchKernel", status)


@cython.final
cdef class Fill(Command):
    """Sets `count` words of 16 bits."""

    cdef Handle address
    cdef unsigned short word
    cdef size_t count

    def __init__(self, address, word, count):
        self.address, self.word, self.count = address, word, count

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef int status = gpu.entries.fill(
            resolved(self.address, slots), self.word, self.count, stream
        )
        return gpu.check_status("cuMemsetD16Async", status)


# A batch of column-major matrices.
cdef struct Operand:
    int flipped
    Handle address
    int leading
    long long batch_step

ctypedef int (*Gemm)(
    Handle, int, int, int, int, int, const void*, Handle, int, long long, Handle, int, long long,
    const void*, Handle, int, long long, int,
) noexcept nogil
ctypedef int (*TypedGemm)(
    Handle, int, int, int, int, int, const void*, Handle, int, int, long long, Handle, int, int,
    long long, const void*, Handle, int, int, long long, int, int, int,
) noexcept nogil

cdef float[2] SINGLE_FACTORS = [0, 1]
cdef double[2] DOUBLE_FACTORS = [0, 1]


cpdef int check_cublas(str name, int status) except -1:
    if status:
        kind = MemoryError if status == ALLOCATION_FAILED else RuntimeError
        raise kind(f"{name} failed with status {status}")
    return 0


@cython.final
cdef class Cublas:
    """A handle, and the library's functions. `address_of(name)` finds one."""

    cdef Handle handle, stream
    cdef int mode
    cdef int (*set_stream)(Handle, Handle) noexcept nogil
    cdef int (*set_mode)(Handle, int) noexcept nogil
    cdef Gemm narrow, wide
    cdef TypedGemm typed

    def __init__(self, handle, address_of):
        self.handle, self.mode = handle, -1
        (<size_t*>&self.set_stream)[0] = address_of("cublasSetStream_v2")
        (<size_t*>&self.set_mode)[0] = address_of("cublasSetMathMode")
        self.narrow = <Gemm><size_t>address_of("cublasSgemmStridedBatched")
        self.wide = <Gemm><size_t>address_of("cublasDgemmStridedBatched")
        self.typed = <TypedGemm><size_t>address_of("cublasGemmStridedBatchedEx")

    cdef int prepare(self, Handle stream, int mode) except -1:
        if stream != self.stream:
            check_cublas("cublasSetStream_v2", self.set_stream(self.handle, stream))
            self.stream = stream
        if mode != self.mode:
            check_cublas("cublasSetMathMode", self.set_mode(self.handle, mode))
            self.mode = mode
        return 0


@cython.final
cdef class Products(Command):
    """`count` products by cuBLAS. A `precision` of "tf32" or "bfloat16" lets it round."""

    cdef Cublas library
    cdef Operand out, a, b
    cdef int rows, columns, depth, count, mode
    cdef bint adding, is_double, in_bfloat16

    def __init__(self, library, dtype, out, a, b, sizes, count, adding, precision):
        self.library, self.out, self.a, self.b, self.count = library, out, a, b, count
        (self.rows, self.columns, self.depth), self.adding = sizes, adding
        self.is_double = dtype == "float64"
        self.in_bfloat16 = precision == "bfloat16"
        self.mode = TF32_MATH if precision == "tf32" else DEFAULT_MATH

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef Handle out = resolved(self.out.address, slots), a = resolved(self.a.address, slots)
        cdef Handle b = resolved(self.b.address, slots)
        cdef const void* one = &SINGLE_FACTORS[1]
        cdef const void* kept = &SINGLE_FACTORS[self.adding]
        cdef Gemm multiply = self.library.narrow
        cdef int status
        if self.is_double:
            one, kept = &DOUBLE_FACTORS[1], &DOUBLE_FACTORS[self.adding]
            multiply = self.library.wide
        self.library.prepare(stream, self.mode)
        with nogil:
            if self.in_bfloat16:
                status = self.library.typed(
                    self.library.handle, self.a.flipped, self.b.flipped, self.rows, self.columns,
                    self.depth, one, a, FLOAT32, self.a.leading, self.a.batch_step, b, FLOAT32,
                    self.b.leading, self.b.batch_step, kept, out, FLOAT32, self.out.leading,
                    self.out.batch_step, self.count, COMPUTE_32F_FAST_16BF, DEFAULT_ALGORITHM,
                )
            else:
                status = multiply(
                    self.library.handle, self.a.flipped, self.b.flipped, self.rows, self.columns,
                    self.depth, one, a, self.a.leading, self.a.batch_step, b, self.b.leading,
                    self.b.batch_step, kept, out, self.out.leading, self.out.batch_step, self.count,
                )
        return check_cublas("a product by cuBLAS", status)
