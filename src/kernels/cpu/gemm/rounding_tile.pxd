# The bfloat16 tile, as other families of float32 kernels call it in their own tasks. Their
# launchers pass its address as a setting, or zero to stay in float32.
from libc.stdint cimport int64_t

from .product cimport Matrix, Multiply, Product
from ..simd.vectors cimport real


# A matrix that is packed once, and then multiplies a few rows at a time.
cdef struct Packed:
    real* data  # depth * columns elements
    int64_t depth
    int64_t columns  # a multiple of LANES

cdef struct RoundingTile:
    # These do what their float32 namesakes do, in products.pyx or packed.pxi, on rounded factors.
    Multiply multiply
    void (*pack_columns)(Packed b, int64_t column, Matrix source, int64_t count) noexcept nogil
    void (*multiply_packed)(
        real* sums, const real** rows, int64_t count, Packed b, int64_t first, int64_t end
    ) noexcept nogil
    # The rest are for a kernel that packs its own factors. A pair is two bfloat16 in the place of
    # one float32. Packing writes whole vectors, with zeros past the end.
    # Join runs end to end, and pair neighbours.
    void (*round_runs)(
        real* target, const real* source, const int64_t* offsets, int64_t runs, int64_t length
    ) noexcept nogil
    # Pair each element of a run with that of another, or with zero if that is NULL.
    void (*pair_runs)(
        real* target, const real* first, const real* second, int64_t length
    ) noexcept nogil
    # The factors are matrices of pairs, which the depth counts, and b has dense rows.
    void (*multiply_pairs)(const Product* product) noexcept nogil
