"""Elementwise formulas on floats that need exp, log or their relatives."""
from libc.stdint cimport int64_t

from .block cimport Block
from .simd cimport *

include "formula_loop.pxi"
include "vector_math.pxi"


cdef inline vec softplus(vec x) noexcept nogil:
    return larger(splat(0), x) + vlog1p(vexp_nonpositive(-vabs(x)))


cdef inline vec bounded(vec x) noexcept nogil:
    """GELU's gate is fully open or shut beyond this, and powers of it do not overflow."""
    return smaller(splat(40), larger(splat(-40), x))


cdef inline vec normal_cdf(vec x, vec* bell) noexcept nogil:
    bell[0] = vexp_nonpositive(x * x * splat(-0.5))
    cdef vec tail = normal_tail(vabs(x), bell[0])
    return select(less(x, splat(0)), tail, splat(1) - tail)


cdef inline vec tanh_gate(vec x) noexcept nogil:
    """(1 + tanh(sqrt(2 / pi) (x + 0.044715 x**3))) / 2, which is a sigmoid."""
    return vsigmoid(x * fma(x * x, splat(0.07135481627260025), splat(1.5957691216057308)))


cdef inline vec exp_of(vec a, vec b, vec c) noexcept nogil:
    return vexp(a)


cdef void exp_rows(const Block* block) noexcept nogil:
    map_rows(block, exp_of, 1)


cdef inline vec expm1_of(vec a, vec b, vec c) noexcept nogil:
    return vexpm1(a)


cdef void expm1_rows(const Block* block) noexcept nogil:
    map_rows(block, expm1_of, 1)


cdef inline vec log_of(vec a, vec b, vec c) noexcept nogil:
    return vlog(a)


cdef void log_rows(const Block* block) noexcept nogil:
    map_rows(block, log_of, 1)


cdef inline vec log1p_of(vec a, vec b, vec c) noexcept nogil:
    return vlog1p(a)


cdef void log1p_rows(const Block* block) noexcept nogil:
    map_rows(block, log1p_of, 1)


cdef inline vec sin_of(vec a, vec b, vec c) noexcept nogil:
    return vsin(a)


cdef void sin_rows(const Block* block) noexcept nogil:
    map_rows(block, sin_of, 1)


cdef inline vec cos_of(vec a, vec b, vec c) noexcept nogil:
    return vcos(a)


cdef void cos_rows(const Block* block) noexcept nogil:
    map_rows(block, cos_of, 1)


cdef inline vec tanh_of(vec a, vec b, vec c) noexcept nogil:
    return vtanh(a)


cdef void tanh_rows(const Block* block) noexcept nogil:
    map_rows(block, tanh_of, 1)


cdef inline vec erf_of(vec a, vec b, vec c) noexcept nogil:
    return verf(a)


cdef void erf_rows(const Block* block) noexcept nogil:
    map_rows(block, erf_of, 1)


cdef inline vec pow_of(vec a, vec b, vec c) noexcept nogil:
    return vpow(a, b)


cdef void pow_rows(const Block* block) noexcept nogil:
    map_rows(block, pow_of, 2)


cdef inline vec logaddexp_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec gap = select(equal(a, b), splat(0), -vabs(a - b))
    return larger(a, b) + vlog1p(vexp_nonpositive(gap))


cdef void logaddexp_rows(const Block* block) noexcept nogil:
    map_rows(block, logaddexp_of, 2)


cdef inline vec sigmoid_of(vec a, vec b, vec c) noexcept nogil:
    return vsigmoid(a)


cdef void sigmoid_rows(const Block* block) noexcept nogil:
    map_rows(block, sigmoid_of, 1)


cdef inline vec softplus_of(vec a, vec b, vec c) noexcept nogil:
    return softplus(a)


cdef void softplus_rows(const Block* block) noexcept nogil:
    map_rows(block, softplus_of, 1)


cdef inline vec sigmoid_cross_entropy_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec miss = select(less(splat(0), a), splat(1), splat(0)) - b
    return strong_product(a, miss) + vlog1p(vexp_nonpositive(-vabs(a)))


cdef void sigmoid_cross_entropy_rows(const Block* block) noexcept nogil:
    map_rows(block, sigmoid_cross_entropy_of, 2)


cdef inline vec silu_of(vec a, vec b, vec c) noexcept nogil:
    return larger(splat(-800), a) * vsigmoid(a)


cdef void silu_rows(const Block* block) noexcept nogil:
    map_rows(block, silu_of, 1)


cdef inline vec silu_grad_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec x = smaller(splat(800), larger(splat(-800), b)), gate = vsigmoid(x)
    return a * gate * fma(x, splat(1) - gate, splat(1))


cdef void silu_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, silu_grad_of, 2)


cdef inline vec gelu_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec bell
    return larger(splat(-40), a) * normal_cdf(bounded(a), &bell)


cdef void gelu_rows(const Block* block) noexcept nogil:
    map_rows(block, gelu_of, 1)


cdef inline vec gelu_grad_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec x = bounded(b), bell
    cdef vec gate = normal_cdf(x, &bell)
    return a * fma(x * splat(0.3989422804014327), bell, gate)


cdef void gelu_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, gelu_grad_of, 2)


cdef inline vec gelu_tanh_of(vec a, vec b, vec c) noexcept nogil:
    return larger(splat(-40), a) * tanh_gate(a)


cdef void gelu_tanh_rows(const Block* block) noexcept nogil:
    map_rows(block, gelu_tanh_of, 1)


cdef inline vec gelu_tanh_grad_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec x = bounded(b), gate = tanh_gate(x)
    cdef vec slope = x * fma(x * x, splat(0.21406444881780073), splat(1.5957691216057308))
    return a * gate * fma(slope, splat(1) - gate, splat(1))


cdef void gelu_tanh_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, gelu_tanh_grad_of, 2)


cdef inline vec divide_whole(vec a, vec b, bint remainder) noexcept nogil:
    """Python's // or %, lane by lane: only the C library's remainder is exact."""
    cdef real rests[LANES]
    cdef int i
    for i in range(LANES):
        rests[i] = libm.fmod(lane(a, i), lane(b, i))
    cdef vec rest = load(rests), zero = splat(0)
    cdef mask wraps = less(rest * copy_sign(splat(1), b), zero)
    if remainder:
        return copy_sign(select(wraps, rest + b, rest), b)
    cdef vec whole = vround((a - rest) / b) - select(wraps, splat(1), zero)
    return select(equal(b, zero), a / b, copy_sign(whole, a / b))


cdef inline vec floor_divide_of(vec a, vec b, vec c) noexcept nogil:
    return divide_whole(a, b, False)


cdef void floor_divide_rows(const Block* block) noexcept nogil:
    map_rows(block, floor_divide_of, 2)


cdef inline vec remainder_of(vec a, vec b, vec c) noexcept nogil:
    return divide_whole(a, b, True)


cdef void remainder_rows(const Block* block) noexcept nogil:
    map_rows(block, remainder_of, 2)


# name: (function, arity, cost of an element in additions)
FORMULAS = {
    "exp": (<size_t>exp_rows, 1, 4),
    "expm1": (<size_t>expm1_rows, 1, 5),
    "log": (<size_t>log_rows, 1, 6),
    "log1p": (<size_t>log1p_rows, 1, 8),
    "sin": (<size_t>sin_rows, 1, 6),
    "cos": (<size_t>cos_rows, 1, 6),
    "tanh": (<size_t>tanh_rows, 1, 6),
    "erf": (<size_t>erf_rows, 1, 10),
    "pow": (<size_t>pow_rows, 2, 20),
    "logaddexp": (<size_t>logaddexp_rows, 2, 12),
    "sigmoid": (<size_t>sigmoid_rows, 1, 5),
    "softplus": (<size_t>softplus_rows, 1, 12),
    "sigmoid_cross_entropy": (<size_t>sigmoid_cross_entropy_rows, 2, 12),
    "silu": (<size_t>silu_rows, 1, 6),
    "silu_grad": (<size_t>silu_grad_rows, 2, 7),
    "gelu": (<size_t>gelu_rows, 1, 9),
    "gelu_grad": (<size_t>gelu_grad_rows, 2, 10),
    "gelu_tanh": (<size_t>gelu_tanh_rows, 1, 7),
    "gelu_tanh_grad": (<size_t>gelu_tanh_grad_rows, 2, 8),
    "floor_divide": (<size_t>floor_divide_rows, 2, 60),
    "remainder": (<size_t>remainder_rows, 2, 60),
}
