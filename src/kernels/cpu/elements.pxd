# The element types that an any_dtype_* loop is compiled for.
from libc.stdint cimport int32_t, int64_t, uint8_t

ctypedef fused integer:
    uint8_t
    int32_t
    int64_t

ctypedef fused number:
    uint8_t
    int32_t
    int64_t
    float
    double
