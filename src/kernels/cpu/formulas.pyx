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


cdef inline vec cube_of(vec a, vec b, vec c) noexcept nogil:
    return a * a * a


cdef void cube_rows(const Block* block) noexcept nogil:
    map_rows(block, cube_of, 1)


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


cdef inline vec rsqrt_of(vec a, vec b, vec c) noexcept nogil:
    return splat(1) / vsqrt(a)


cdef void rsqrt_rows(const Block* block) noexcept nogil:
    map_rows(block, rsqrt_of, 1)


cdef inline vec sign_of(vec a, vec b, vec c) noexcept nogil:
    return select(less(splat(0), vabs(a)), copy_sign(splat(1), a), vabs(a))


cdef void sign_rows(const Block* block) noexcept nogil:
    map_rows(block, sign_of, 1)


cdef inline vec div_no_nan_of(vec a, vec b, vec c) noexcept nogil:
    return select(equal(b, splat(0)), splat(0), a / b)


cdef void div_no_nan_rows(const Block* block) noexcept nogil:
    map_rows(block, div_no_nan_of, 2)


cdef inline vec scaled_ratio_of(vec a, vec b, vec c) noexcept nogil:
    return div_no_nan_of(a, b, b) * c


cdef void scaled_ratio_rows(const Block* block) noexcept nogil:
    map_rows(block, scaled_ratio_of, 3)


cdef inline vec strong_multiply_of(vec a, vec b, vec c) noexcept nogil:
    return strong_product(a, b)


cdef void strong_multiply_rows(const Block* block) noexcept nogil:
    map_rows(block, strong_multiply_of, 2)


cdef inline vec multiply_add_of(vec a, vec b, vec c) noexcept nogil:
    return fma(a, b, c)


cdef void multiply_add_rows(const Block* block) noexcept nogil:
    map_rows(block, multiply_add_of, 3)


cdef inline vec centered_product_of(vec a, vec b, vec c) noexcept nogil:
    return strong_product(a - b, c)


cdef void centered_product_rows(const Block* block) noexcept nogil:
    map_rows(block, centered_product_of, 3)


cdef inline vec clip_of(vec a, vec b, vec c) noexcept nogil:
    return minimum_of(maximum_of(a, b, b), c, c)


cdef void clip_rows(const Block* block) noexcept nogil:
    map_rows(block, clip_of, 3)


cdef inline vec leaky_relu_of(vec a, vec b, vec c) noexcept nogil:
    return select(less(splat(0), a), a, a * b)


cdef void leaky_relu_rows(const Block* block) noexcept nogil:
    map_rows(block, leaky_relu_of, 1)


cdef inline vec leaky_relu_grad_of(vec a, vec b, vec c) noexcept nogil:
    return select(less(splat(0), b), a, a * c)


cdef void leaky_relu_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, leaky_relu_grad_of, 2)


cdef inline vec sigmoid_grad_of(vec a, vec b, vec c) noexcept nogil:
    return a * (b * (splat(1) - b))


cdef void sigmoid_grad_rows(const Block* block) noexcept nogil:
    map_rows(block, sigmoid_grad_of, 2)


cdef inline vec squared_difference_of(vec a, vec b, vec c) noexcept nogil:
    return (a - b) * (a - b)


cdef void squared_difference_rows(const Block* block) noexcept nogil:
    map_rows(block, squared_difference_of, 2)


cdef inline vec huber_of(vec a, vec b, vec c) noexcept nogil:
    cdef vec size = vabs(a - b)
    cdef vec near = smaller(c, size)
    return near * fma(near, splat(-0.5), size)


cdef void huber_rows(const Block* block) noexcept nogil:
    map_rows(block, huber_of, 2)


# name: (function, arity, cost of an element in additions)
FORMULAS = {
    "copy": (<size_t>copy_rows, 1, 1),
    "negative": (<size_t>negative_rows, 1, 1),
    "add": (<size_t>add_rows, 2, 1),
    "subtract": (<size_t>subtract_rows, 2, 1),
    "multiply": (<size_t>multiply_rows, 2, 1),
    "divide": (<size_t>divide_rows, 2, 2),
    "square": (<size_t>square_rows, 1, 1),
    "cube": (<size_t>cube_rows, 1, 1),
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
    "rsqrt": (<size_t>rsqrt_rows, 1, 3),
    "sign": (<size_t>sign_rows, 1, 1),
    "div_no_nan": (<size_t>div_no_nan_rows, 2, 2),
    "scaled_ratio": (<size_t>scaled_ratio_rows, 3, 2),
    "strong_multiply": (<size_t>strong_multiply_rows, 2, 1),
    "multiply_add": (<size_t>multiply_add_rows, 3, 1),
    "centered_product": (<size_t>centered_product_rows, 3, 1),
    "clip": (<size_t>clip_rows, 3, 1),
    "leaky_relu": (<size_t>leaky_relu_rows, 1, 1),
    "leaky_relu_grad": (<size_t>leaky_relu_grad_rows, 2, 1),
    "sigmoid_grad": (<size_t>sigmoid_grad_rows, 2, 1),
    "squared_difference": (<size_t>squared_difference_rows, 2, 1),
    "huber": (<size_t>huber_rows, 2, 1),
}
