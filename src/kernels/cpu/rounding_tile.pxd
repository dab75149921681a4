# The bfloat16 tile, as other families of float32 kernels call it in their own tasks. Their
# launchers pass its address as a setting, or zero to stay in float32.
from libc.stdint cimport int64_t

from .product cimport Matrix, Multiply
from .simd cimport real


# A matrix that is packed once, and then multiplies a few rows at a time.
cdef struct Packed:
    real* data  # depth * columns elements
    int64_t depth
    int64_t columns  # a multiple of LANES

# Each does what its float32 namesake does, in products.pyx or packed.pxi, on rounded factors.
cdef struct RoundingTile:
    Multiply multiply
    void (*pack_columns)(Packed b, int64_t column, Matrix source, int64_t count) noexcept nogil
    void (*multiply_packed)(
        real* sums, const real** rows, int64_t count, Packed b, int64_t first, int64_t end
    ) noexcept nogil
