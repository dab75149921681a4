"""Checks of values, which a replayed trace repeats."""
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..._call cimport Call


cdef int within(Call* call) noexcept nogil:
    """The operand is dense float64, and the settings are its least and greatest allowed values.

    The fault holds the bits of the first value that is NaN or out of range.
    """
    cdef const double* values = <double*>call.data[0]
    cdef int64_t at
    for at in range(call.layouts[0].size):
        if not call.settings.within.low <= values[at] <= call.settings.within.high:
            memcpy(call.fault, values + at, sizeof(double))
            return 1
    return 0


KERNELS = {"within": <size_t>within}
