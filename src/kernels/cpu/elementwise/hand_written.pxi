# The formulas that the CPU does in its own way. A function `NAME_of` here takes the place of the
# body that src/ops gives NAME. So does a function `vNAME` of simd/, such as `vexp`.
# Needs simd/vector_math.pxi.


cdef inline vec log_of_split(vec exponent, vec f, int base) noexcept nogil:
    """The logarithm of 2**exponent * (1 + f), to base 2 or 10."""
    cdef vec s = f / (splat(2) + f)
    cdef vec z = s * s
    cdef vec natural = fma(s, fma(z, log_series(z), -f), f)
    if base == 2:
        return fma(natural, splat(1.4426950408889634), exponent)
    # log10(2) is in two parts. The first is short, so that its product with the exponent is exact.
    cdef vec low = exponent * by_width(4.605038981195214e-06, 8.241712586023572e-13)
    low = fma(natural, splat(0.4342944819032518), low)
    return fma(exponent, by_width(0.301025390625, 0.301029995663157), low)


cdef inline vec log_to_base(vec x, int base) noexcept nogil:
    cdef vec exponent, f
    if all_lanes(positive_and_normal(x)):
        f = split_exponent(x, &exponent)
        return log_of_split(exponent, f, base)
    f = split_any_exponent(x, &exponent)
    return with_log_limits(x, log_of_split(exponent, f, base))


cdef inline vec log2_of(vec x) noexcept nogil:
    return log_to_base(x, 2)


cdef inline vec log10_of(vec x) noexcept nogil:
    return log_to_base(x, 10)


cdef inline vec fma_of(vec a, vec b, vec c) noexcept nogil:
    return fma(a, b, c)


cdef inline vec copy_sign_of(vec size, vec sign) noexcept nogil:
    return copy_sign(size, sign)


cdef inline vec maximum_of(vec a, vec b) noexcept nogil:
    return select(not_equal(a, a), a, larger(a, b))


cdef inline vec minimum_of(vec a, vec b) noexcept nogil:
    return select(not_equal(a, a), a, smaller(a, b))


cdef inline vec at_least_of(vec x, vec low) noexcept nogil:
    return larger(low, x)


cdef inline vec bounded_of(vec x, vec limit) noexcept nogil:
    return smaller(limit, larger(-limit, x))


cdef inline vec normal_cdf_of(vec x) noexcept nogil:
    cdef vec tail = normal_tail(vabs(x), vexp_nonpositive(x * x * splat(-0.5)))
    return select(less(x, splat(0)), tail, splat(1) - tail)
