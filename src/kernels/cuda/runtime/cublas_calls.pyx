"""The command that calls cuBLAS."""
cimport cython

from .commands cimport Command, resolved
from .stream cimport CudaStream, Handle

cdef enum:  # as in cublas_api.h
    COMPUTE_64F = 70
    DEFAULT_ALGORITHM = -1
    ALLOCATION_FAILED = 3

# A batch of column-major matrices.
cdef struct Operand:
    int flipped
    Handle address
    int dtype
    int leading
    long long batch_step

ctypedef int (*Gemm)(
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
cdef class Products(Command):
    """`count` products by `cublasGemmStridedBatchedEx`, which is at the address `function`.

    `handles` gives the handle for any stream.
    """

    cdef Gemm multiply
    cdef object handles
    cdef Operand out, a, b
    cdef int rows, columns, depth, count, compute_type
    cdef bint adding

    def __init__(self, size_t function, handles, out, a, b, sizes, count, adding, compute_type):
        self.multiply, self.handles, self.out, self.a, self.b = <Gemm>function, handles, out, a, b
        (self.rows, self.columns, self.depth), self.count = sizes, count
        self.adding, self.compute_type = adding, compute_type

    cdef int issue(self, CudaStream gpu, Handle stream, const Handle* slots) except -1:
        cdef Handle out = resolved(self.out.address, slots), a = resolved(self.a.address, slots)
        cdef Handle b = resolved(self.b.address, slots), handle = self.handles(stream)
        cdef const void* one = &SINGLE_FACTORS[1]
        cdef const void* kept = &SINGLE_FACTORS[self.adding]
        cdef int status
        if self.compute_type == COMPUTE_64F:
            one, kept = &DOUBLE_FACTORS[1], &DOUBLE_FACTORS[self.adding]
        with nogil:
            status = self.multiply(
                handle, self.a.flipped, self.b.flipped, self.rows, self.columns, self.depth, one,
                a, self.a.dtype, self.a.leading, self.a.batch_step,
                b, self.b.dtype, self.b.leading, self.b.batch_step, kept,
                out, self.out.dtype, self.out.leading, self.out.batch_step,
                self.count, self.compute_type, DEFAULT_ALGORITHM,
            )
        return check_cublas("a product by cuBLAS", status)
