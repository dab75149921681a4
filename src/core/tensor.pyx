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

    def __add__(self, other):
        return operate(ADD, self, other)

    def __radd__(self, other):
        return operate(ADD, other, self)

    def __sub__(self, other):
        return operate(SUB, self, other)

    def __rsub__(self, other):
        return operate(SUB, other, self)

    def __mul__(self, other):
        return operate(MUL, self, other)

    def __rmul__(self, other):
        return operate(MUL, other, self)

    def __truediv__(self, other):
        return operate(TRUEDIV, self, other)

    def __rtruediv__(self, other):
        return operate(TRUEDIV, other, self)

    def __floordiv__(self, other):
        return operate(FLOORDIV, self, other)

    def __rfloordiv__(self, other):
        return operate(FLOORDIV, other, self)

    def __mod__(self, other):
        return operate(MOD, self, other)

    def __rmod__(self, other):
        return operate(MOD, other, self)

    def __matmul__(self, other):
        return operate(MATMUL, self, other)

    def __rmatmul__(self, other):
        return operate(MATMUL, other, self)

    def __pow__(self, other, modulus):
        return operate(POW, self, other)

    def __rpow__(self, other, modulus):
        return operate(POW, other, self)

    def __and__(self, other):
        return operate(AND, self, other)

    def __rand__(self, other):
        return operate(AND, other, self)

    def __or__(self, other):
        return operate(OR, self, other)

    def __ror__(self, other):
        return operate(OR, other, self)

    def __xor__(self, other):
        return operate(XOR, self, other)

    def __rxor__(self, other):
        return operate(XOR, other, self)

    def __lshift__(self, other):
        return operate(LSHIFT, self, other)

    def __rlshift__(self, other):
        return operate(LSHIFT, other, self)

    def __rshift__(self, other):
        return operate(RSHIFT, self, other)

    def __rrshift__(self, other):
        return operate(RSHIFT, other, self)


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
