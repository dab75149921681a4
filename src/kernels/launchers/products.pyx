"""Matrix products of arrays, with NumPy's rules for vectors and batches."""
from libc.stdint cimport int64_t

from ..arrays.array cimport (
    Array, broadcast_into, broadcast_view, checked_dtype, matrix_transpose, new_array, same_shape,
)
from .._call cimport BFLOAT16, UINT8, Call, Layout, Settings, compute_dtype, promote
from .elementwise cimport Formula
from .microkernels cimport Microkernel, microkernel_for
from ..arrays.launch cimport Kernel, Launch, launch
from ..system.threads cimport this_machine
from .views cimport merged_rows, with_new_axis

cdef Kernel PRODUCT = Kernel("products", "product", takes_bfloat16=True)
cdef Kernel PACK = Kernel("products", "pack", takes_bfloat16=True)
cdef Kernel PACKED_SIZE = Kernel("products", "packed_size", takes_bfloat16=True)
cdef Kernel INTEGER_PRODUCT = Kernel("any_dtype_products", "product")
cdef Formula OUTER_PRODUCT = Formula("matmul", 2, "multiply")


cdef int product_shape(str name, Array a, Array b, Layout* result) except -1:
    cdef const Layout* left = &a.layout
    cdef const Layout* right = &b.layout
    result.ndim = 0
    if (
        left.ndim == 0 or right.ndim == 0
        or left.shape[left.ndim - 1] != right.shape[max(right.ndim - 2, 0)]
        or not broadcast_into(result, left, max(left.ndim - 2, 0))
        or not broadcast_into(result, right, max(right.ndim - 2, 0))
    ):
        raise ValueError(f"{name}: cannot multiply shapes {a.shape} and {b.shape}")
    if left.ndim > 1:
        result.shape[result.ndim] = left.shape[left.ndim - 2]
        result.ndim += 1
    if right.ndim > 1:
        result.shape[result.ndim] = right.shape[right.ndim - 1]
        result.ndim += 1
    return 0


cdef Array as_rows(Array extra, Array out):
    """An addend or a mask, for an output whose batch is merged into its rows. None if it can't."""
    if extra.layout.ndim <= 1:
        return extra
    return merged_rows(broadcast_view("matmul", extra, out.layout.ndim, out.layout.shape), 1)


cdef Microkernel microkernel_of(Array out, Array a, Array b, bint autocast):
    """Two bfloat16 factors lose nothing by being rounded."""
    cdef int left = a.layout.dtype
    cdef const int64_t* sides = out.layout.shape + out.layout.ndim - 2
    return microkernel_for(
        compute_dtype(left), autocast or left == b.layout.dtype == BFLOAT16, sides[0], sides[1],
        a.layout.shape[a.layout.ndim - 1],
    )


cdef int multiply_into(
    str name, Array out, Array a, Array b, Array addend, Array mask, bint relu, bint autocast=False,
    Array packed=None,
) except -1:
    """The caller has checked the shapes. With a vector operand there is no addend or mask."""
    cdef Settings settings
    if b.layout.ndim == 1:
        b, out = with_new_axis(b, 1), with_new_axis(out, out.layout.ndim)
    if a.layout.ndim == 1:
        a, out = with_new_axis(a, 0), with_new_axis(out, out.layout.ndim - 1)
    if b.layout.shape[b.layout.ndim - 2] == 1 and addend is None and mask is None and not (
        relu or BFLOAT16 in (a.layout.dtype, b.layout.dtype, out.layout.dtype)
    ):
        OUTER_PRODUCT.evaluate((a, b), (), out)
        return 0
    if a.layout.ndim > 2 and b.layout.ndim == 2:
        # One tall product packs b once, where a batch would pack it for each matrix.
        tall = (
            merged_rows(out, 1), merged_rows(a, 1),
            None if addend is None else as_rows(addend, out),
            None if mask is None else as_rows(mask, out),
        )
        if tall.count(None) == (addend is None) + (mask is None):
            out, a, addend, mask = tall
    cdef Microkernel kernel = microkernel_of(out, a, b, autocast)
    if packed is not None and packed.layout.shape[0] != kernel.item_bytes:
        packed = None  # it was packed for another microkernel
    settings.product.relu, settings.product.microkernel = relu, kernel.address
    return launch(PRODUCT, name, a.layout.dtype, (out, a, b, addend, mask, packed), &settings)


def pack(Array b not None, rows, bint autocast):
    """A matrix in the order that products of so many rows read it in, for `fused_product`."""
    cdef Settings settings
    cdef int64_t shape[2]
    depth, columns = b.shape
    cdef Microkernel kernel = microkernel_for(
        compute_dtype(b.layout.dtype), autocast, rows, columns, depth
    )
    shape[0], shape[1] = kernel.item_bytes, kernel.packed_bytes(depth, columns) // kernel.item_bytes
    cdef Array packed = new_array(UINT8, 2, shape)
    settings.pack.microkernel = kernel.address
    launch(PACK, "pack", b.layout.dtype, (packed, b, None), &settings)
    return packed


def packed_size(Launch planned not None):
    """The bytes of b when it is packed, for a planned product that would pack it. Otherwise 0."""
    cdef const Layout* layouts[5]
    cdef char* data[5]
    cdef Call call
    cdef int at
    if planned.kernel is not PRODUCT:
        return 0
    for at in range(5):
        data[at], layouts[at] = NULL, &(<Array>planned.operands[at]).layout if at < 3 else NULL
    call.count, call.data, call.layouts = 5, data, layouts
    call.settings, call.machine = &planned.packed_settings, this_machine()
    return PACKED_SIZE.load("matmul", layouts[1].dtype)(&call)


def is_product(step):
    """Whether a step of a plan is a product's launch, which writes only its first operand."""
    return type(step) is Launch and (<Launch>step).kernel is PRODUCT


def pack_into(tuple operands, int64_t microkernel):
    """Pack several matrices at once. Each has three operands: see the kernel."""
    cdef Settings settings
    settings.pack.microkernel = microkernel
    launch(PACK, "pack", (<Array?>operands[1]).layout.dtype, operands, &settings)


def give_packed(Launch planned not None, Array packed, Array kept):
    """Have a planned product read its b from `kept` if a replay has that, or else from `packed`."""
    planned.operands = (*planned.operands[:5], packed, kept)


cdef Array product(
    str name, Array addend, Array a, Array b, Array mask, bint relu, bint autocast, int dtype,
    Array packed=None,
):
    cdef Layout shape
    cdef Array out
    product_shape(name, a, b, &shape)
    if addend is not None and addend.donated and addend.layout.dtype == dtype and (
        same_shape(&addend.layout, &shape)
    ):
        out, addend.donated = addend, False
    else:
        out = new_array(dtype, shape.ndim, shape.shape)
    multiply_into(name, out, a, b, addend, mask, relu, autocast, packed)
    return out


def matmul(Array a not None, Array b not None, bint autocast=False):
    cdef int dtype = promote(a.layout.dtype, b.layout.dtype)
    return product("matmul", None, a, b, None, False, autocast, dtype)


def integer_matmul(Array a not None, Array b not None):
    """For operands of one dtype that is not a float, with at least two axes."""
    cdef Layout shape
    product_shape("matmul", a, b, &shape)
    cdef Array out = new_array(a.layout.dtype, shape.ndim, shape.shape)
    batch = out.shape[:shape.ndim - 2]
    a, b = [x.broadcast_to(batch + x.shape[x.ndim - 2:]) for x in (a, matrix_transpose(b))]
    launch(INTEGER_PRODUCT, "matmul", out.layout.dtype, (out, a, b), NULL)
    return out


def fused_product(
    Array addend, Array a not None, Array b not None, Array mask, bint flip_a, bint flip_b,
    bint flip_out, bint relu, bint autocast=False, dtype=None, Array packed=None,
):
    """`addend + a @ b`, through relu if asked, and zero where `mask <= 0`.

    The flips transpose an operand first, or lay the result out by columns. The result has the
    `dtype` given, or else that of the sums. `packed` is what `pack` made of b, after its flip.
    """
    cdef int code = compute_dtype(a.layout.dtype) if dtype is None else checked_dtype(dtype)
    a, b = matrix_transpose(a) if flip_a else a, matrix_transpose(b) if flip_b else b
    if flip_out and addend is None and mask is None:
        a, b = matrix_transpose(b), matrix_transpose(a)
        return matrix_transpose(product("matmul", None, a, b, None, relu, autocast, code))
    return product("matmul", addend, a, b, mask, relu, autocast, code, packed)


def linear(Array x not None, Array weight not None, Array bias, bint autocast=False):
    """`x @ weight.T + bias`, where x has at least two axes."""
    if weight.layout.ndim != 2 or x.layout.shape[x.layout.ndim - 1] != weight.layout.shape[1]:
        raise ValueError(f"linear: shape {x.shape} does not fit a weight of shape {weight.shape}")
    if bias is not None and (bias.layout.ndim != 1 or bias.layout.size != weight.layout.shape[0]):
        raise ValueError(
            f"linear: a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}"
        )
    cdef int dtype = promote(x.layout.dtype, weight.layout.dtype)
    return product("linear", bias, x, matrix_transpose(weight), None, False, autocast, dtype)
