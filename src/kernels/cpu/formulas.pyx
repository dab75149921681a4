"""Elementwise formulas on floats. Arguments past a formula's arity carry its parameters."""
from libc.stdint cimport int64_t

from .block cimport Block
from .simd cimport *

include "formula_loop.pxi"


cdef inline vec copy_of(vec a, vec b, vec c) noexcept nogil:
    return a


cdef void copy_rows(const Block* block) noexcept nogil:
    map_rows(block, copy_of, 1)


cdef inline vec negative_of(vec a, vec b, vec c) noexcept nogil:
    return -a


cdef void negative_rows(const Block* block) noexcept nogil:
    map_rows(block, negative_of, 1)


cdef inline vec add_of(vec a, vec b, vec c) noexcept nogil:
    return a + b


cdef void add_rows(const Block* block) noexcept nogil:
    map_rows(block, add_of, 2)


cdef inline vec subtract_of(vec a, vec b, vec c) noexcept nogil:
    return a - b


cdef void subtract_rows(const Block* block) noexcept nogil:
    map_rows(block, subtract_of, 2)


cdef inline vec multiply_of(vec a, vec b, vec c) noexcept nogil:
    return a * b


cdef void multiply_rows(const Block* block) noexcept nogil:
    map_rows(block, multiply_of, 2)


cdef inline vec divide_of(vec a, vec b, vec c) noexcept nogil:
    return a / b


cdef void divide_rows(const Block* block) noexcept nogil:
    map_rows(block, divide_of, 2)


cdef inline vec square_of(vec a, vec b, vec c) noexcept nogil:
    return a * a


cdef void square_rows(const Block* block) noexcept nogil:
    map_rows(block, square_of, 1)


cdef inline vec sqrt_of(vec a, vec b, vec c) noexcept nogil:
    return vsqrt(a)


cdef void sqrt_rows(const Block* block) noexcept nogil:
    map_rows(block, sqrt_of, 1)


cdef inline vec reciprocal_of(vec a, vec b, vec c) noexcept nogil:
    return splat(1) / a


cdef void reciprocal_rows(const Block* block) noexcept nogil:
    map_rows(block, reciprocal_of, 1)


cdef inline vec abs_of(vec a, vec b, vec c) noexcept nogil:
    return vabs(a)


cdef void abs_rows(const Block* block) noexcept nogil:
    map_rows(block, abs_of, 1)


cdef inline vec floor_of(vec a, vec b, vec c) noexcept nogil:
    return vfloor(a)


cdef void floor_rows(const Block* block) noexcept nogil:
    map_rows(block, floor_of, 1)


cdef inline vec ceil_of(vec a, vec b, vec c) noexcept nogil:
    return vceil(a)


cdef void ceil_rows(const Block* block) noexcept nogil:
    map_rows(block, ceil_of, 1)


cdef inline vec round_of(vec a, vec b, vec c) noexcept nogil:
    return vround(a)


cdef void round_rows(const Block* block) noexcept nogil:
    map_rows(block, round_of, 1)


cdef inline vec maximum_of(vec a, vec b, vec c) noexcept nogil:
    return select(not_equal(a, a), a, larger(a, b))


cdef void maximum_rows(const Block* block) noexcept nogil:
    map_rows(block, maximum_of, 2)


cdef inline vec minimum_of(vec a, vec b, vec c) noexcept nogil:
    return select(not_equal(a, a), a, smaller(a, b))


cdef void minimum_rows(const Block* block) noexcept nogil:
    map_rows(block, minimum_of, 2)


cdef inline vec relu_of(vec a, vec b, vec c) noexcept nogil:
    return larger(splat(0), a)


cdef void relu_rows(const Block* block) noexcept nogil:
    map_rows(block, relu_of, 1)


cdef inline vec relu_grad_of(vec a, vec b, vec c) noexcept nogil:
    return select(less_equal(b, splat(0)), splat(0), a)


cdef void relu_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, relu_grad_of, 2)


cdef inline vec tanh_grad_of(vec a, vec b, vec c) noexcept nogil:
    return a * fma(-b, b, splat(1))


cdef void tanh_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, tanh_grad_of, 2)


# name: (function, arity, cost of an element in additions)
FORMULAS = {
    "copy": (<size_t>copy_rows, 1, 1),
    "negative": (<size_t>negative_rows, 1, 1),
    "add": (<size_t>add_rows, 2, 1),
    "subtract": (<size_t>subtract_rows, 2, 1),
    "multiply": (<size_t>multiply_rows, 2, 1),
    "divide": (<size_t>divide_rows, 2, 2),
    "square": (<size_t>square_rows, 1, 1),
    "sqrt": (<size_t>sqrt_rows, 1, 2),
    "reciprocal": (<size_t>reciprocal_rows, 1, 2),
    "abs": (<size_t>abs_rows, 1, 1),
    "floor": (<size_t>floor_rows, 1, 1),
    "ceil": (<size_t>ceil_rows, 1, 1),
    "round": (<size_t>round_rows, 1, 1),
    "maximum": (<size_t>maximum_rows, 2, 1),
    "minimum": (<size_t>minimum_rows, 2, 1),
    "relu": (<size_t>relu_rows, 1, 1),
    "relu_grad": (<size_t>relu_grad_rows, 2, 1),
    "tanh_grad": (<size_t>tanh_grad_rows, 2, 1),
}
