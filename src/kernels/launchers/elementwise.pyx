"""Elementwise formulas on arrays, with broadcasting; and copies, casts and fills."""
cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t

from ..arrays.array cimport (
    Array, address, broadcast_into, checked_dtype, current_plan, items_of, new_array,
    new_array_like, new_view, normalize_axis, numpy_dtype, plans_open, read_shape, same_shape,
    scalar_array, tuple_of,
)
from .._call cimport (
    BFLOAT16, BOOL, FLOAT32, MAX_RANK, Layout, Settings, compute_dtype, is_float, item_size,
)
from ..arrays.launch cimport Kernel, Launch, launch
from ..cpu.elementwise.block cimport Block, BlockFunction

from ..arrays.launch import load_family


cdef enum:
    SMALL_WORK = 16384  # additions: about a microsecond
    FLAT = 1
    ROWS = 2

MAP = Kernel("any_dtype_mapping", "map", takes_bfloat16=True)
cdef Kernel map_kernel = MAP
cdef size_t conversion = 0  # the formula of a copy that reads or writes bfloat16


cdef inline bint repeats_nothing(const Layout* layout) noexcept:
    cdef int axis
    for axis in range(0 if layout.contiguous else layout.ndim):
        if layout.strides[axis] == 0 and layout.shape[axis] > 1:
            return False
    return True


cdef inline const Layout* layout_at(PyObject** arrays, int index) noexcept:
    return &(<Array>arrays[index]).layout


cdef inline Array broadcast_result(str name, PyObject** arrays, int count, int dtype):
    """The result's array: a donated input, or a new one with the layout of an input."""
    cdef const Layout* shape = layout_at(arrays, 0)
    cdef const Layout* model = NULL
    cdef const Layout* layout
    cdef Layout joint
    cdef int index
    for index in range(1, count):
        layout = layout_at(arrays, index)
        if layout.ndim == 0 or same_shape(layout, shape):
            continue
        if shape != &joint:
            joint.ndim = 0
            broadcast_into(&joint, shape, shape.ndim)
            shape = &joint
        if not broadcast_into(&joint, layout, layout.ndim):
            shapes = " and ".join([str(each.shape) for each in tuple_of(arrays, count)])
            raise ValueError(f"{name}: cannot broadcast shapes {shapes}")
    for index in range(count):
        layout = layout_at(arrays, index)
        if layout == shape or same_shape(layout, shape):
            if (<Array>arrays[index]).donated and layout.dtype == dtype:
                (<Array>arrays[index]).donated = False
                return <Array>arrays[index]
            if model == NULL and repeats_nothing(layout):
                model = layout
    if model == NULL or model.contiguous:
        return new_array(dtype, shape.ndim, shape.shape)
    return new_array_like(dtype, shape.ndim, shape.shape, model.strides)


cdef inline int place_in_block(Block* block, int operand, Array array, int64_t size) noexcept:
    """FLAT if it is dense or one value, ROWS for a matrix or a row with dense rows, or else 0."""
    cdef const Layout* layout = &array.layout
    cdef int64_t item = item_size(layout.dtype)
    block.data[operand], block.repeats[operand] = address(array), layout.size == 1
    if layout.size == 1:
        block.row_bytes[operand] = 0
    elif layout.size == size and layout.contiguous:
        block.row_bytes[operand] = block.columns * item
    elif (
        layout.ndim <= 2 and block.columns >= 16 and layout.strides[layout.ndim - 1] == 1
        and layout.shape[layout.ndim - 1] == block.columns
        and (layout.size == size or layout.size == block.columns)
    ):
        block.row_bytes[operand] = layout.strides[0] * item if layout.size > block.columns else 0
        return ROWS
    else:
        return 0
    return FLAT


cdef inline bint run_small(
    const Entry* entry, Array out, PyObject** arrays, const double* parameters
) noexcept:
    """Call the formula itself where the map kernel would only hand it the operands whole."""
    cdef int64_t size = out.layout.size
    cdef Block block
    cdef int index, kind, kinds
    if plans_open or not entry.vectors or size == 0 or size * entry.cost > SMALL_WORK:
        return False
    block.columns = out.layout.shape[out.layout.ndim - 1] if out.layout.ndim else 1
    kinds = kind = place_in_block(&block, 0, out, size)
    for index in range(entry.arity):
        if kind:
            kind = place_in_block(&block, index + 1, <Array>arrays[index], size)
            kinds |= kind
    if not kind:
        return False
    if kinds == FLAT:
        block.rows, block.columns = 1, size
    else:
        block.rows = size // block.columns
    block.streaming, block.parameters = False, parameters
    (<BlockFunction>entry.function)(&block)
    return True


cdef inline int launch_map(
    Formula formula, Array out, PyObject** arrays, int dtype, const Settings* settings
) except -1:
    if formula.arity == 1:
        operands = (out, <object>arrays[0])
    elif formula.arity == 2:
        operands = (out, <object>arrays[0], <object>arrays[1])
    else:
        operands = (out, <object>arrays[0], <object>arrays[1], <object>arrays[2])
    launch(map_kernel, formula.name, dtype, operands, settings)
    if plans_open and current_plan() is not None:
        (<Launch>current_plan().__getitem__(-1)).formula = formula.formula
    return 0


cdef Array evaluate_mixed(Formula formula, tuple arguments, int dtype):
    """Each input, and the result, is float32 or bfloat16.

    Unlike a formula on bfloat16 tensors it may join a chain, which rounds only what it stores.
    """
    cdef Entry* entry = &formula.entries[<int>FLOAT32]
    cdef Settings settings
    if entry.function == 0:
        formula.load(FLOAT32)
    assert entry.vectors and compute_dtype(dtype) == FLOAT32
    for index, parameter in enumerate(arguments[formula.arity:]):
        settings.map.parameters[<int>index] = parameter
    settings.map.formula, settings.map.cost = entry.function, entry.cost
    settings.map.takes_scalars = True
    cdef Array out = broadcast_result(formula.name, items_of(arguments), formula.arity, dtype)
    launch_map(formula, out, items_of(arguments), FLOAT32, &settings)
    return out


cdef int set_conversion(Settings* settings, bint is_cast) except -1:
    """A cast must round, so it may not join a chain. Those take only what `takes_scalars`."""
    global conversion
    if conversion == 0:
        conversion = load_family("any_dtype_mapping").CONVERSIONS[0][0]
    settings.map.formula, settings.map.takes_scalars = conversion, not is_cast
    return 0


@cython.final
cdef class Formula:
    """A function of `arity` arrays of one dtype, and then of scalar parameters.

    `name` is for errors. `formula` is the entry in the kernels' tables, if that differs.
    """

    def __init__(self, name, arity, formula=None):
        self.name, self.arity, self.formula = name, arity, formula or name

    cdef int load(self, int dtype) except -1:
        cdef Entry entry = Entry(0, self.arity, 2, False, False, 0)
        computed = numpy_dtype(compute_dtype(dtype))
        for family in ("arithmetic", "transcendental") if is_float(dtype) else ():
            found = load_family(family, computed.name).FORMULAS.get(self.formula)
            if found is not None:
                entry.function, entry.arity, entry.cost = found
                entry.vectors = dtype == compute_dtype(dtype)  # or the map kernel must widen
                break
        else:
            plain = load_family("any_dtype_formulas")
            found = (plain.WHOLE | plain.PREDICATES | plain.ANY_DTYPE).get(self.formula)
            if found is None:
                raise TypeError(f"{self.name}: not defined for {numpy_dtype(dtype)}")
            entry.function, entry.arity, entry.code = found
            entry.predicate = self.formula in plain.PREDICATES
        assert entry.arity == self.arity
        self.entries[dtype] = entry
        return 0

    cdef Array evaluate(self, tuple arrays, tuple parameters, Array out):
        return self.evaluate_at(items_of(arrays), parameters, out)

    cdef Array evaluate_at(self, PyObject** arrays, tuple parameters, Array out):
        """The caller has given the arrays one dtype, and any `out` their broadcast shape."""
        cdef int dtype = layout_at(arrays, self.arity - 1).dtype, index
        cdef Entry* entry = &self.entries[dtype]
        cdef Settings settings
        if entry.function == 0:
            self.load(dtype)
        if out is None:
            out = broadcast_result(
                self.name, arrays, self.arity, BOOL if entry.predicate else dtype
            )
        settings.map.parameters[0] = compute_dtype(out.layout.dtype) if self is CAST else entry.code
        settings.map.parameters[1] = compute_dtype(dtype)
        for index in range(len(parameters)):
            settings.map.parameters[index] = parameters[index]
        if not run_small(entry, out, arrays, settings.map.parameters):
            settings.map.formula = entry.function
            settings.map.cost = entry.cost
            settings.map.takes_scalars = entry.vectors
            if (dtype == BFLOAT16 or out.layout.dtype == BFLOAT16) and (
                self is COPY or self is CAST
            ) and compute_dtype(dtype) == compute_dtype(out.layout.dtype):
                set_conversion(&settings, self is CAST)
            launch_map(self, out, arrays, dtype, &settings)
        return out

    def __call__(self, *arguments, Array out=None, dtype=None):
        """With a `dtype` for a new result, it and the inputs may mix float32 and bfloat16."""
        cdef int index
        for index in range(self.arity):
            <Array?>arguments[index]
        if dtype is not None:
            return evaluate_mixed(self, arguments, checked_dtype(dtype))
        return self.evaluate_at(items_of(arguments), arguments[self.arity:], out)


cdef Formula COPY = Formula("copy", 1), CAST = Formula("astype", 1, "cast")


cpdef Array copy(Array array, Array out=None):
    """A dense copy with its axes in the same order, or `out`, which `array` broadcasts to."""
    if out is None:
        out = new_array_like(
            array.layout.dtype, array.layout.ndim, array.layout.shape, array.layout.strides
        )
    return (COPY if out.layout.dtype == array.layout.dtype else CAST).evaluate((array,), (), out)


cpdef Array cast(Array array, object dtype):
    cdef int code = checked_dtype(dtype)
    if code == array.layout.dtype:
        return array
    return copy(
        array, new_array_like(code, array.layout.ndim, array.layout.shape, array.layout.strides)
    )


cpdef Array contiguous(Array array):
    if array.layout.contiguous:
        return array
    return copy(array, new_array(array.layout.dtype, array.layout.ndim, array.layout.shape))


cpdef Array writable(Array array):
    """The same values, row-major, in an array that the op may change."""
    if array.donated and array.layout.contiguous:
        array.donated = False
        return array
    return copy(array, new_array(array.layout.dtype, array.layout.ndim, array.layout.shape))


cdef Array filled(int dtype, int ndim, const int64_t* shape, object value):
    cdef Array scalar = scalar_array(dtype, value)
    # A plan's scalar is a constant, which its caller must not write to.
    return scalar if ndim == 0 and not plans_open else copy(scalar, new_array(dtype, ndim, shape))


def full(shape, value, dtype):
    cdef Layout layout
    read_shape(shape, &layout)
    return filled(checked_dtype(dtype), layout.ndim, layout.shape, value)


cdef Array along_axis(str name, Array x, Array bias, object axis):
    """A 1-D bias, as a view that broadcasts along one axis of `x`."""
    cdef int place = normalize_axis(name, axis, x.layout.ndim), index
    cdef int64_t shape[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    if bias.layout.ndim != 1 or bias.layout.shape[0] != x.layout.shape[place]:
        raise ValueError(
            f"{name}: a bias of shape {bias.shape} does not fit axis {axis} of shape {x.shape}"
        )
    if place == x.layout.ndim - 1:
        return bias
    for index in range(x.layout.ndim - place):
        shape[index], strides[index] = 1, 0
    shape[0], strides[0] = bias.layout.shape[0], bias.layout.strides[0]
    return new_view(bias, x.layout.ndim - place, shape, strides, 0)


cdef Formula BIAS_ADD = Formula("bias_add", 2, "add")


def add_bias(Array x not None, Array bias not None, axis, dtype=None):
    cdef tuple arrays = (x, along_axis("bias_add", x, bias, axis))
    if dtype is not None:
        return evaluate_mixed(BIAS_ADD, arrays, checked_dtype(dtype))
    return BIAS_ADD.evaluate(arrays, (), None)
