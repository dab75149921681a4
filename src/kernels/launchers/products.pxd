from ..arrays.array cimport Array
from .._call cimport Layout


cdef int product_shape(str name, Array a, Array b, Layout* result) except -1
cdef int multiply_into(
    str name, Array out, Array a, Array b, Array addend, Array mask, bint relu, bint autocast=*,
    Array packed=*,
) except -1
