"""The choice of kernel for a product that has bfloat16 factors, or that may round its own."""
from libc.stdint cimport int64_t

from ..arrays.array cimport Array, broadcast_view, matrix_transpose, new_array, numpy_dtype
from .._call cimport BFLOAT16, FLOAT32, Settings
from ..arrays.launch cimport Kernel, launch
from .elementwise cimport cast, copy

from ..arrays.launch import load_family

# The least sizes at which the tile was measured to beat float32, by 1.2 times or more, on Zen 5.
cdef enum:
    LEAST_ROWS = 24
    LEAST_COLUMNS = 48
    LEAST_DEPTH = 32
    LEAST_WORK = 2097152  # multiply-adds

cdef str FAMILY = "any_dtype_bfloat16"
cdef Kernel ROUNDED = Kernel(FAMILY, "rounded_product", takes_bfloat16=True)
cdef Kernel MODELLED = Kernel(FAMILY, "modelled_product", takes_bfloat16=True)
cdef Kernel WIDENING = Kernel(FAMILY, "widening_product", takes_bfloat16=True)
cdef Kernel forced = None
cdef int is_fast = -1  # not yet known


def has_tile():
    """Whether this processor multiplies bfloat16, with the instruction set that is in use."""
    return load_family(FAMILY).HAS_INSTRUCTION


cpdef bint has_fast_tile() except -1:
    """Whether it also does that faster than it multiplies float32."""
    global is_fast
    if is_fast < 0:
        is_fast = load_family(FAMILY).IS_FAST
    return is_fast


def force_tile(which):
    """For tests: round wherever that is allowed, on the "best" tile or the "model". None ends it.

    Without the instruction, the best tile is the model.
    """
    global forced
    forced = {None: None, "best": ROUNDED, "model": MODELLED}[which]


cdef bint tile_pays(double rows, double columns, double depth) except -1:
    return forced is not None or (
        rows >= LEAST_ROWS and columns >= LEAST_COLUMNS and depth >= LEAST_DEPTH
        and rows * columns * depth >= LEAST_WORK and has_fast_tile()
    )


def serial_tile(bint autocast, rows, columns, depth):
    """The setting for a float32 kernel whose products have this size. See rounding_tile.pxd."""
    return load_family(FAMILY).SERIAL_TILE if autocast and tile_pays(rows, columns, depth) else 0


cdef inline Array turned(Array extra, Array out):
    if extra is None:
        return None
    return matrix_transpose(broadcast_view("matmul", extra, out.layout.ndim, out.layout.shape))


cdef int launch_in_bfloat16(str name, tuple operands, bint relu, bint autocast) except -1:
    """False, with nothing done, for a product that is left to the float32 or float64 kernel."""
    cdef Array out, a, b, addend, mask, sums
    cdef Settings settings
    out, a, b, addend, mask = operands
    cdef bint narrow_a = a.layout.dtype == BFLOAT16, narrow_b = b.layout.dtype == BFLOAT16
    cdef const int64_t* sides = out.layout.shape + out.layout.ndim - 2
    settings.product.relu, settings.product.autocast = relu, autocast
    if out.layout.dtype == BFLOAT16:
        sums = new_array(FLOAT32, out.layout.ndim, out.layout.shape)
        operands = sums, a, b, addend, mask
        if not launch_in_bfloat16(name, operands, relu, autocast or (narrow_a and narrow_b)):
            launch(Kernel("products", "product"), name, FLOAT32, operands, &settings)
        copy(sums, out)
    elif autocast and out.layout.dtype == FLOAT32 and (
        tile_pays(sides[0], sides[1], a.layout.shape[a.layout.ndim - 1])
    ):
        launch(forced or ROUNDED, name, FLOAT32, operands, &settings)
    elif narrow_a or narrow_b:
        # The kernel reads b as it lies, so the larger bfloat16 factor takes that place.
        if narrow_a and (not narrow_b or a.layout.size > b.layout.size):
            addend, mask = turned(addend, out), turned(mask, out)
            out, a, b = matrix_transpose(out), matrix_transpose(b), matrix_transpose(a)
        a = cast(a, numpy_dtype(FLOAT32))
        launch(WIDENING, name, FLOAT32, (out, a, b, addend, mask), &settings)
    else:
        return False
    return True
