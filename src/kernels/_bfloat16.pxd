# A bfloat16 is the upper half of a float32, and is held as a uint16_t. These are plain integer
# arithmetic, so the compiler vectorises loops of them for every instruction set.
from libc.stdint cimport uint16_t


cdef extern from * nogil:
    """
    #include <stdint.h>

    typedef union { float value; uint32_t bits; } hg_float_bits;

    static inline float hg_from_bfloat16(uint16_t half) {
        return (hg_float_bits){.bits = (uint32_t)half << 16}.value;
    }

    /* Rounding a NaN's bits could make it infinite, so it is cut short and kept quiet instead. */
    static inline uint16_t hg_to_bfloat16(float value) {
        uint32_t bits = (hg_float_bits){.value = value}.bits;
        uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
        return (value != value ? bits | 0x400000 : rounded) >> 16;
    }
    """
    float from_bfloat16 "hg_from_bfloat16"(uint16_t half)
    uint16_t to_bfloat16 "hg_to_bfloat16"(float value)  # to the nearest, and a tie to the even one
