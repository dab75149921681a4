cdef bint tile_pays(double rows, double columns, double depth) except -1
cdef int launch_in_bfloat16(str name, tuple operands, bint relu, bint autocast) except -1
