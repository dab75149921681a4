# cython: c_api_binop_methods=True
"""Tensors and Variables. Whatever needs an op is installed from above, by `methods.py`."""
cimport cython
from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.object cimport PyTypeObject
from cpython.type cimport PyType_Modified
from libc.stdint cimport int64_t

from ..kernels._call cimport is_float
from ..kernels.arrays.array cimport Array, numpy_dtype, abstract_array, shape_of
from ..kernels.system.platform cimport count_up
from .context cimport guard_attribute

from .device import CPU
from .ragged import decoded, rank_of, size_of

cdef int64_t last_id = 0
installed = {}

# The binary operators' functions are kept by number, since finding one by name would be a tenth of
# a small op's time. The comparisons come first, in the order that Python numbers them.
cdef enum:
    ADD = 6, SUB, MUL, TRUEDIV, FLOORDIV, MOD, MATMUL, POW, AND, OR, XOR, LSHIFT, RSHIFT
cdef list OPERATOR_NAMES = [
    f"__{name}__"
    for name in """
        lt le eq ne gt ge add sub mul truediv floordiv mod matmul pow and or xor lshift rshift
    """.split()
]
cdef list operators = [None] * len(OPERATOR_NAMES)


cpdef int64_t next_id() noexcept:
    return count_up(&last_id, 1)


cpdef Tensor wrap(Array array):
    cdef Tensor tensor = Tensor.__new__(Tensor)
    tensor.id = tensor.version = next_id()
    tensor.array, tensor.is_abstract = array, False
    return tensor


def array_of(Tensor tensor not None):
    """A tensor's array, which may be abstract."""
    return tensor.array


cpdef Tensor stand_in(Tensor tensor, Tensor values):
    """A new tensor that holds `values` under the id of `tensor`, so tapes treat them as one."""
    cdef Tensor held = Tensor.__new__(Tensor)
    held.id, held.version = tensor.id, values.version
    held.array, held.is_abstract = values.array, False
    return held


cdef Tensor snapshot(Tensor tensor):
    """What a Variable holds now, under its id. Holding the array makes later writes copy it."""
    return stand_in(tensor, tensor) if isinstance(tensor, Variable) else tensor


cdef Tensor abstract_tensor(Tensor tensor):
    """A stand-in with the tensor's shape and dtype, for a rule that needs no more."""
    cdef Tensor abstract = Tensor.__new__(Tensor)
    abstract.array = abstract_array(tensor.array)
    return abstract


cdef Array NOTHING = Array.__new__(Array)


cdef class Binary:
    """An operator's function, which Cython code can call without packing its operands."""

    cdef object call(self, object a, object b):
        raise NotImplementedError

    def __call__(self, a, b):
        return self.call(a, b)


cdef inline bint is_operand(object operand) except -1:
    return isinstance(operand, (Tensor, float, int, list, tuple)) or hasattr(operand, "__array__")


cdef inline object operate(int operator, object a, object b):
    if not (is_operand(a) and is_operand(b)):
        return NotImplemented
    function = operators[operator]
    return (<Binary>function).call(a, b) if isinstance(function, Binary) else function(a, b)


@cython.no_gc
@cython.freelist(64)
cdef class Tensor:
    """An immutable array that ops take and give. Make one with `hotgrad.tensor`."""

    __array_priority__ = 100

    def __cinit__(self):
        self.array, self.is_abstract = NOTHING, True

    def __init__(self, *args, **kwargs):
        raise TypeError("make a Tensor with hotgrad.tensor(data)")

    @property
    def shape(self):
        """The size of each axis."""
        if self.array.layout.size < 0:
            return decoded(self.array.shape)
        return shape_of(&self.array.layout)

    @property
    def dtype(self):
        """The NumPy dtype of the elements."""
        return numpy_dtype(self.array.layout.dtype)

    @property
    def _is_float(self):
        """Whether the dtype is a float. Unlike `dtype.kind`, this also knows bfloat16."""
        return is_float(self.array.layout.dtype)

    @property
    def ndim(self):
        """The number of axes."""
        return rank_of(self.shape) if self.array.layout.size < 0 else self.array.layout.ndim

    @property
    def size(self):
        """The number of elements."""
        return size_of(self.shape) if self.array.layout.size < 0 else self.array.layout.size

    @property
    def device(self):
        """Where the values are."""
        return CPU if self.array.device is None else self.array.device

    def __len__(self):
        if self.array.layout.ndim == 0:
            raise TypeError("len: a tensor with no axes has no length")
        return self.shape[0]

    def __hash__(self):
        return self.id

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef Py_buffer lent
        if flags & PyBUF_WRITABLE:
            raise BufferError("a tensor is read-only")
        ndarray = self.__array__()
        try:
            PyObject_GetBuffer(ndarray, &lent, flags)
        except ValueError as error:  # the protocol's error for a layout that was not asked for
            raise BufferError(str(error).replace("ndarray", "the tensor")) from None
        # NumPy keeps the format, the shape and the strides for as long as the array lives.
        view.buf, view.len, view.itemsize, view.ndim = lent.buf, lent.len, lent.itemsize, lent.ndim
        view.format, view.shape, view.strides = lent.format, lent.shape, lent.strides
        view.readonly, view.suboffsets, view.internal = True, NULL, NULL
        view.obj = ndarray
        PyBuffer_Release(&lent)

    def __richcmp__(self, other, int comparison):
        return operate(comparison, self, other)

    def __getitem__(self, key):
        return installed["__getitem__"](self, key)

    def __setitem__(self, key, value):
        raise TypeError(
            "x[key] = value: use x.assign(x.at[key].set(value)) to change a Variable's elements"
            if isinstance(self, Variable)
            else "x[key] = value: a tensor is immutable. Write x = x.at[key].set(value)"
        )

    def __delitem__(self, key):
        raise TypeError("del x[key]: a tensor is immutable. Select the elements to keep instead")

    def __iter__(self):
        return installed["__iter__"](self)

    def __repr__(self):
        return installed["__repr__"](self)

    def __bool__(self):
        return bool(self.item())

    def __float__(self):
        return installed["__float__"](self)

    def __int__(self):
        return int(self.item())

    def __index__(self):
        return installed["__index__"](self)

    def __pos__(self):
        return installed["__pos__"](self)

    def __neg__(self):
        return installed["__neg__"](self)

    def __abs__(self):
        return installed["__abs__"](self)

    def __invert__(self):
        return installed["__invert__"](self)

    # With `c_api_binop_methods` either operand may be the tensor, so these are also reflected.
    def __add__(a, b):
        return operate(ADD, a, b)

    def __sub__(a, b):
        return operate(SUB, a, b)

    def __mul__(a, b):
        return operate(MUL, a, b)

    def __truediv__(a, b):
        return operate(TRUEDIV, a, b)

    def __floordiv__(a, b):
        return operate(FLOORDIV, a, b)

    def __mod__(a, b):
        return operate(MOD, a, b)

    def __matmul__(a, b):
        return operate(MATMUL, a, b)

    def __pow__(a, b, modulus):
        return operate(POW, a, b)

    def __and__(a, b):
        return operate(AND, a, b)

    def __or__(a, b):
        return operate(OR, a, b)

    def __xor__(a, b):
        return operate(XOR, a, b)

    def __lshift__(a, b):
        return operate(LSHIFT, a, b)

    def __rshift__(a, b):
        return operate(RSHIFT, a, b)


@cython.no_gc
cdef class Variable(Tensor):
    """Variable(data, trainable=True, *, dtype=None)\n--\n
    A tensor that can be assigned to, such as a weight. Tapes watch it while it is `trainable`.
    """

    def __init__(self, data, trainable=True, *, dtype=None):
        if self.id:
            raise TypeError("Variable: already made; use assign() to change it")
        self.id, self._trainable = next_id(), bool(trainable)
        installed["_start_variable"](self, data, dtype)

    @property
    def trainable(self):
        """Whether tapes watch it automatically, and optimisers update it."""
        guard_attribute(self, "_trainable")
        return self._trainable

    @trainable.setter
    def trainable(self, value):
        installed["_set_live"](self, "_trainable", bool(value))


@cython.no_gc
cdef class Deferred(Tensor):
    """A gradient in a compact form. Subclasses give `_dense()` and `_plus(other)`."""

    def __init__(self, Tensor like not None):
        self.id = self.version = next_id()
        self.array = abstract_array(like.array)


@cython.no_gc
cdef class Transformed(Tensor):
    """What a function sees inside a `Transform`: a tensor that only the transform can compute with.

    It has the shape and dtype of `like`. Subclasses hold what it stands for.
    """

    def __init__(self, Tensor like not None):
        self.id = self.version = next_id()
        self.array = abstract_array(like.array)


# The public names, which pickles store. Python cannot set those of a compiled type.
(<PyTypeObject*>Tensor).tp_name = "hotgrad.Tensor"
(<PyTypeObject*>Variable).tp_name = "hotgrad.Variable"


def install(owner, members):
    """Give Tensor or Variable its methods. Its operators find theirs in the lists above."""
    cdef dict namespace = <dict>(<PyTypeObject*>owner).tp_dict
    for name, member in members.items():
        installed[name] = member
        if name in OPERATOR_NAMES:
            operators[OPERATOR_NAMES.index(name)] = member
        if name not in namespace:
            namespace[name] = member
    PyType_Modified(owner)
