# Elementary functions on vectors. Include this after `from .simd cimport *`.
#
# A lane's result depends on that lane alone. The polynomials are minimax fits of relative error.
from libc cimport math as libm


cdef extern from "simd/polynomial.h" nogil:
    vec polynomial "hg_polynomial"(vec x, ...)  # coefficients as doubles, the constant first
    vec scale_natively "hg_scale"(vec value, vec power)
    enum:
        HAS_SCALE "HG_HAS_SCALE"

cdef extern from * nogil:
    """
    #include <math.h>
    #ifdef __MINGW32__
    /* MinGW's own are the x87 instructions, which are wrong for huge angles. These are Windows'. */
    extern double (*__imp_sin)(double), (*__imp_cos)(double);
    #define hg_system_sin __imp_sin
    #define hg_system_cos __imp_cos
    #else
    #define hg_system_sin sin
    #define hg_system_cos cos
    #endif
    """
    double system_sin "hg_system_sin"(double angle)
    double system_cos "hg_system_cos"(double angle)


cdef inline vec by_width(double narrow, double wide) noexcept nogil:
    return splat(narrow if BITS == 32 else wide)


cdef inline int fraction_bits() noexcept nogil:
    return 23 if BITS == 32 else 52


cdef inline vec smallest_normal() noexcept nogil:
    return by_width(1.1754943508222875e-38, 2.2250738585072014e-308)


cdef inline vec rounder() noexcept nogil:
    """Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent."""
    return by_width(12582912.0 + 127, 6755399441055744.0 + 1023)


cdef inline vec ln2_high() noexcept nogil:
    """Short enough that its product with an exponent is exact."""
    return by_width(0.693145751953125, 0.6931471805601177)


cdef inline vec ln2_low() noexcept nogil:
    return by_width(1.4286068203094173e-06, -1.7239444525614835e-13)


cdef inline vec power_of_two(vec rounded) noexcept nogil:
    """2**n, given n + rounder(). n must be a normal exponent."""
    return from_bits(shift_left(to_bits(rounded), fraction_bits()))


cdef inline vec scale(vec value, vec power) noexcept nogil:
    """value * 2**power, in two steps so that it may overflow or be subnormal."""
    if HAS_SCALE:
        return scale_natively(value, power)
    cdef vec half = fma(power, splat(0.5), rounder())
    return value * power_of_two(half) * power_of_two(power - (half - rounder()) + rounder())


cdef inline vec remove_ln2(vec x, vec* rounded) noexcept nogil:
    """The r of x = n ln 2 + r. `rounded` gets n + rounder()."""
    rounded[0] = fma(x, splat(1.4426950408889634), rounder())
    cdef vec n = rounded[0] - rounder()
    return fma(n, -ln2_low(), fma(n, -ln2_high(), x))


cdef inline vec exp_series(vec r) noexcept nogil:
    """(exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2."""
    if BITS == 32:
        return polynomial(r, 0.49999997, 0.16666628, 0.04166779, 0.00835841, 0.0013836229)
    return polynomial(
        r, 0.5, 0.16666666666666677, 0.0416666666666667, 0.008333333333321752,
        0.0013888888888871232, 0.00019841269884591942, 2.4801587316507997e-05,
        2.7557247153147783e-06, 2.755732944812781e-07, 2.5107566312510612e-08,
        2.088028456658136e-09,
    )


cdef inline vec exp_near_zero(vec r) noexcept nogil:
    return fma(fma(exp_series(r), r, splat(1)), r, splat(1))


cdef inline vec within_exp_range(vec x) noexcept nogil:
    return smaller(by_width(89, 710), larger(by_width(-104, -746), x))


cdef inline vec vexp(vec x) noexcept nogil:
    cdef vec rounded
    cdef vec r = remove_ln2(within_exp_range(x), &rounded)
    return scale(exp_near_zero(r), rounded - rounder())


cdef inline vec vexp_nonpositive(vec x) noexcept nogil:
    """A faster exp for x <= 0 or NaN. It gives zero where the result would be subnormal."""
    cdef vec rounded
    cdef vec result = exp_near_zero(remove_ln2(x, &rounded))
    if HAS_SCALE:
        result = scale_natively(result, rounded - rounder())
    else:
        result = result * power_of_two(rounded)
    return select(less(x, by_width(-87.33, -708.39)), splat(0), result)


cdef inline vec vexpm1(vec x) noexcept nogil:
    cdef vec rounded
    cdef vec r = remove_ln2(smaller(by_width(89, 710), larger(splat(-40), x)), &rounded)
    cdef vec near = fma(r * r, exp_series(r), r)
    cdef vec half = power_of_two(rounded - splat(1))  # 2**n itself may overflow
    cdef vec far = splat(2) * fma(half, near, half - splat(0.5))
    return copy_sign(select(equal(rounded, rounder()), near, far), x)


cdef inline vec vtanh(vec x) noexcept nogil:
    cdef vec rounded
    cdef vec r = remove_ln2(smaller(splat(40), vabs(x + x)), &rounded)
    cdef vec power = power_of_two(rounded)
    cdef vec grown = fma(power, fma(r * r, exp_series(r), r), power - splat(1))
    return copy_sign(grown / (grown + splat(2)), x)


cdef inline vec split_exponent(vec x, vec* exponent) noexcept nogil:
    """The f of x = 2**exponent * (1 + f), with 1 + f within a factor of sqrt(2) of one."""
    cdef ivec lowest = to_bits(splat(0.7071067811865476))
    cdef ivec shifted = to_bits(x) + (to_bits(splat(1)) - lowest)
    cdef ivec biased = shift_right(shifted, fraction_bits())
    cdef vec whole = by_width(8388608.0, 4503599627370496.0)
    exponent[0] = from_bits(biased | to_bits(whole)) - (whole + by_width(127, 1023))
    return from_bits(shifted - shift_left(biased, fraction_bits()) + lowest) - splat(1)


cdef inline vec split_any_exponent(vec x, vec* exponent) noexcept nogil:
    """split_exponent that also takes subnormals."""
    cdef mask subnormal = less(x, smallest_normal())
    cdef vec f = split_exponent(select(subnormal, x * splat(2.0 ** 60), x), exponent)
    exponent[0] = select(subnormal, exponent[0] - splat(60), exponent[0])
    return f


cdef inline mask positive_and_normal(vec x) noexcept nogil:
    return less_equal(smallest_normal(), x) & less(x, splat(libm.INFINITY))


cdef inline bint all_lanes(mask condition) noexcept nogil:
    return not any_lane(~condition)


cdef inline vec with_log_limits(vec x, vec logarithm) noexcept nogil:
    logarithm = select(less(x, splat(libm.INFINITY)), logarithm, x)
    logarithm = select(less(x, splat(0)), splat(libm.NAN), logarithm)
    return select(equal(x, splat(0)), splat(-libm.INFINITY), logarithm)


cdef inline vec log_series(vec z) noexcept nogil:
    """(2 atanh(s) / s - 2) / z, where z = s**2 is at most 0.0295."""
    if BITS == 32:
        return polynomial(z, 0.66666776, 0.3997758, 0.2987093)
    return polynomial(
        z, 0.6666666666666734, 0.39999999999416536, 0.2857142874206768, 0.22222198599704032,
        0.18183563185963186, 0.15314075017742776, 0.14795742910935267,
    )


cdef inline vec log_of_parts(vec exponent, vec f, vec extra) noexcept nogil:
    """log(2**exponent * (1 + f)) + extra, where `extra` is tiny."""
    cdef vec s = f / (splat(2) + f)
    cdef vec z = s * s
    cdef vec rest = fma(s, fma(z, log_series(z), -f), fma(exponent, ln2_low(), extra))
    return fma(exponent, ln2_high(), f + rest)


cdef inline vec log_plus(vec x, vec extra) noexcept nogil:
    cdef vec exponent, f
    if all_lanes(positive_and_normal(x)):
        f = split_exponent(x, &exponent)
        return log_of_parts(exponent, f, extra)
    f = split_any_exponent(x, &exponent)
    return with_log_limits(x, log_of_parts(exponent, f, extra))


cdef inline vec vlog(vec x) noexcept nogil:
    return log_plus(x, splat(0))


cdef inline vec vlog1p(vec x) noexcept nogil:
    cdef vec total = splat(1) + x
    return copy_sign(log_plus(total, (x - (total - splat(1))) / total), x)


cdef inline vec mills_series(vec u) noexcept nogil:
    """(4 + a) exp(a**2 / 2) times the normal tail beyond a, where u = a / (4 + a)."""
    if BITS == 32:
        return polynomial(
            u, 2.0, -4.383079, 5.2339673, -3.1942856, 0.31162617, 0.6403271, 0.09241515,
            -0.57869005, 0.34215358, -0.0654423,
        )
    return polynomial(
        u, 2.0000000000000004, -4.383076486423369, 5.233847027223815, -3.1923040578305,
        0.2953958185894183, 0.7160300766930763, -0.12027796154687367, -0.218232591026788,
        0.0006163598084271989, 0.05688947225652452, 0.08000832789426947, -0.18825372202378382,
        0.4119013865128954, -0.8263146409627087, 1.236624463344568, -1.4101490260813065,
        1.2163090153330707, -0.7530716107805931, 0.3105723814527744, -0.07586201873397608,
        0.008290066684960382,
    )


cdef inline vec normal_tail(vec size, vec bell) noexcept nogil:
    """The chance that a standard normal exceeds a finite `size` >= 0, given exp(-size**2 / 2)."""
    cdef vec t = splat(1) / (splat(4) + size)
    return bell * t * mills_series(size * t)


cdef inline vec erf_series(vec z) noexcept nogil:
    """erf(x) / x - 1, where z = x**2 is at most 1."""
    if BITS == 32:
        return polynomial(
            z, 0.12837917, -0.3761263, 0.11283618, -0.026855119, 0.005190718, -0.000803061,
            7.919845e-05,
        )
    return polynomial(
        z, 0.12837916709551256, -0.3761263890318334, 0.1128379167093654, -0.02686617064186943,
        0.0052239775958409385, -0.0008548325436044143, 0.00012055278890542031,
        -1.4924432683255972e-05, 1.6443724314121132e-06, -1.6180616327456168e-07,
        1.3601765370681451e-08, -7.579524865089431e-10,
    )


cdef inline vec verf(vec x) noexcept nogil:
    cdef vec size = smaller(splat(7), vabs(x))
    cdef vec z = size * size
    cdef vec tail = normal_tail(size * splat(1.4142135623730951), vexp_nonpositive(-z))
    cdef vec near = fma(size, erf_series(z), size)
    return copy_sign(select(less(size, splat(1)), near, fma(splat(-2), tail, splat(1))), x)


cdef inline vec sin_series(vec z) noexcept nogil:
    """(sin(r) / r - 1) / z, where z = r**2 is at most 0.63."""
    if BITS == 32:
        return polynomial(z, -0.16666654, 0.008332102, -0.00019506845)
    return polynomial(
        z, -0.16666666666666627, 0.008333333333321079, -0.0001984126982870085,
        2.755731329613833e-06, -2.5050694520978486e-08, 1.589302564252017e-10,
    )


cdef inline vec cos_series(vec z) noexcept nogil:
    """(cos(r) - 1 + z / 2) / z**2."""
    if BITS == 32:
        return polynomial(z, 0.041666646, -0.0013887301, 2.4430665e-05)
    return polynomial(
        z, 0.04166666666666659, -0.0013888888888872056, 2.4801587288144736e-05,
        -2.7557313954303105e-07, 2.0875667774003043e-09, -1.135671037341734e-11,
    )


cdef inline vec sin_or_cos_of_parts(vec rounded, vec r, bint cosine) noexcept nogil:
    """For the angle n pi / 2 + r, given n + rounder()."""
    cdef vec z = r * r
    cdef vec sine = fma(r * z, sin_series(z), r)
    cdef vec other = fma(fma(cos_series(z), z, splat(-0.5)), z, splat(1))
    cdef ivec quadrant = to_bits(rounded) + splat_int(1 + cosine)  # the bias is 3 modulo 4
    cdef mask even = equal(from_bits(shift_left(quadrant & splat_int(1), BITS - 2)), splat(0))
    cdef ivec sign = shift_left(quadrant & splat_int(2), BITS - 2)
    return from_bits(to_bits(select(even, sine, other)) ^ sign)


cdef vec sin_or_cos_of_large(vec x, bint cosine) noexcept nogil:
    """A slower way, for angles of any size. It is not inlined, since few calls come here."""
    cdef vec inverse = splat(0.6366197723675814)
    cdef vec rounded = fma(x, inverse, rounder())
    # 2 / pi is rounded, which may have put n off by one.
    cdef vec missed = fma(x, inverse, rounder() - rounded)
    rounded = rounded + fma(x, by_width(2.5682552973194106e-08, -3.935735335036497e-17), missed)
    cdef vec n = rounded - rounder()
    # Four whole pieces of pi / 2. A fused multiply-add does not round their products.
    cdef vec r = fma(n, splat(-1.5707963267948966), x)
    r = fma(n, by_width(4.371138828673793e-08, -6.123233995736766e-17), r)
    r = fma(n, by_width(1.7151245100058819e-15, 1.4973849048591698e-33), r)
    r = fma(n, by_width(-1.056299898220315e-23, -5.562271104316826e-50), r)
    cdef vec result = sin_or_cos_of_parts(rounded, r, cosine)
    # Beyond this, n no longer fits in the low bits of rounder().
    cdef mask huge = less(by_width(6.5e6, 3.5e15) if HAS_FMA else splat(0), vabs(x))
    if not any_lane(huge):
        return result
    cdef real angles[LANES]
    cdef int i
    store(angles, x)
    for i in range(LANES):
        angles[i] = system_cos(angles[i]) if cosine else system_sin(angles[i])
    return select(huge, load(angles), result)


cdef inline vec sin_or_cos(vec x, bint cosine) noexcept nogil:
    cdef vec rounded = fma(x, splat(0.6366197723675814), rounder())
    cdef vec n = rounded - rounder()
    # Four short pieces of pi / 2, so that the early steps are exact.
    cdef vec r = fma(n, by_width(-1.57080078125, -1.5707963276654482), x)
    r = fma(n, by_width(4.453584551811218e-06, 8.705515692000731e-10), r)
    r = fma(n, by_width(8.706138032721356e-10, 3.503434396954818e-19), r)
    r = fma(n, by_width(-6.223372171896613e-14, 1.1351118607522202e-28), r)
    cdef vec result = sin_or_cos_of_parts(rounded, r, cosine)
    cdef mask large = less(by_width(1e5 if HAS_FMA else 6e3, 1e7), vabs(x))
    if any_lane(large):
        return select(large, sin_or_cos_of_large(x, cosine), result)
    return result


cdef inline vec vsin(vec x) noexcept nogil:
    return select(equal(x, splat(0)), x, sin_or_cos(x, False))


cdef inline vec vcos(vec x) noexcept nogil:
    return sin_or_cos(x, True)


cdef inline vec pow_series(vec z) noexcept nogil:
    """(log_series(z) - 2 / 3) / z."""
    if BITS == 32:
        return polynomial(z, 0.40000153, 0.2854709, 0.23419632)
    return polynomial(
        z, 0.40000000000002256, 0.28571428570099583, 0.22222222519923257, 0.1818178436700994,
        0.153867573385138, 0.13256817545070193, 0.1319633082019663,
    )


cdef inline vec long_log(vec exponent, vec f, vec* low) noexcept nogil:
    """log(2**exponent * (1 + f)) as the result plus `low`. It needs a fused multiply-add."""
    cdef vec inverse = splat(1) / (splat(2) + f)
    cdef vec s = f * inverse
    cdef vec s_low = fma(-s, f, fma(splat(-2), s, f)) * inverse
    cdef vec z = s * s
    cdef vec cube = z * s
    cdef vec third = splat(2.0 / 3)
    cdef vec cubic = cube * third
    cdef vec rest = fma(cube * z, pow_series(z), fma(z, s_low, s_low) * splat(2))
    # What rounding took from the cubic term.
    rest = rest + fma(cube, third, -cubic)
    rest = fma(third, fma(fma(s, s, -z), s, fma(z, s, -cube)), rest)
    rest = fma(cube, by_width(-1.9868214962137642e-08, 3.700743415417188e-17), rest)
    cdef vec whole = exponent * ln2_high()
    cdef vec first = fma(splat(2), s, whole)
    cdef vec second = first + cubic
    rest = rest + (fma(splat(2), s, whole - first) + ((first - second) + cubic))
    rest = fma(exponent, ln2_low(), rest)
    cdef vec high = second + rest
    low[0] = (second - high) + rest
    return high


cdef inline vec exp_of_product(vec y, vec high, vec low) noexcept nogil:
    cdef vec product = y * high, rounded
    cdef vec error = fma(y, low, fma(y, high, -product))
    cdef vec r = remove_ln2(within_exp_range(product), &rounded)
    r = r + select(less(vabs(product), splat(800)), error, splat(0))
    return scale(exp_near_zero(r), rounded - rounder())


cdef inline vec vpow(vec x, vec y) noexcept nogil:
    """x**y, with the special cases of C's pow."""
    cdef real bases[LANES]
    cdef int i
    if not HAS_FMA:
        for i in range(LANES):
            bases[i] = libm.pow(lane(x, i), lane(y, i))
        return load(bases)
    cdef vec size = vabs(x), exponent, low
    cdef vec f = split_any_exponent(size, &exponent)
    cdef vec high = long_log(exponent, f, &low)
    cdef mask ordinary = positive_and_normal(x) & less(vabs(y), splat(libm.INFINITY))
    if all_lanes(ordinary):
        return exp_of_product(y, high, low)
    cdef vec result = exp_of_product(y, with_log_limits(size, high), low)
    cdef mask whole = equal(vround(y), y)
    cdef mask odd = whole & not_equal(vround(y * splat(0.5)) * splat(2), y)
    result = select(equal(y, splat(0)) | (equal(size, splat(1)) & whole), splat(1), result)
    result = select(equal(x, splat(1)), splat(1), select(odd, copy_sign(result, x), result))
    cdef mask negative = less(x, splat(0)) & less(size, splat(libm.INFINITY))
    return select(negative & ~whole, splat(libm.NAN), result)


cdef vec fmod_by_lanes(vec a, vec b) noexcept nogil:
    cdef real rests[LANES]
    cdef int i
    for i in range(LANES):
        rests[i] = libm.fmod(lane(a, i), lane(b, i))
    return load(rests)


cdef inline vec vfmod(vec a, vec b) noexcept nogil:
    """C's fmod: the exact remainder, with the sign of `a`."""
    cdef vec size = vabs(a), step = vabs(b)
    cdef vec whole = vfloor(size / step)
    # While whole numbers are exact, the rounded quotient is right or one too large. The rest is
    # then a float, which a fused multiply-add gives exactly.
    cdef mask exact = less(whole, by_width(2.0 ** 24, 2.0 ** 53)) & less(step, splat(libm.INFINITY))
    if not (HAS_FMA and all_lanes(exact)):
        return fmod_by_lanes(a, b)
    cdef vec rest = fma(-whole, step, size)
    return copy_sign(select(less(rest, splat(0)), rest + step, rest), a)
