"""Ops, and the one path that every op takes: run it, then tell the tapes."""
cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM

from ..kernels.arrays.array cimport (
    Array, address, count_references, device_array, is_sole_owner, items_of, numpy_dtype, tuple_of,
)
from ..kernels._call cimport BFLOAT16, FLOAT32, FLOAT64, NO_DTYPE
from ..kernels.launchers.elementwise cimport Formula, copy
from .claims cimport Claim, claim, claims_open, wait_for_writers
from .context cimport Context, context
from .op cimport OpRecord
from .tensor cimport Deferred, Tensor, Transformed, Variable, next_id, wrap

from functools import cache

from ..kernels.launchers.elementwise import cast
from .batching import by_broadcasting
from .context import changed
from .device import CPU
from .execution import copy_across, run_on
from .op import ANY_DTYPE, PASS, Primitive


cdef extern from *:
    """
    static void hg_enable_vectorcall(PyObject *self, void **field) {
        Py_TYPE(self)->tp_vectorcall_offset = (char *)field - (char *)self;
        Py_TYPE(self)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
    }
    """
    void enable_vectorcall "hg_enable_vectorcall"(PyObject* self, void** field)
    Py_ssize_t PyVectorcall_NARGS(size_t flags)


@cython.final
cdef class Op(OpRecord):
    """An op. Call it with its inputs, and then its attributes in order or by name."""

    def __cinit__(self):
        self.vectorcall = <void*>call_op
        enable_vectorcall(<PyObject*>self, &self.vectorcall)

    cdef object apply_to(self, PyObject** inputs, Py_ssize_t count, tuple attrs):
        return apply_at(self, inputs, count, attrs)

    def __call__(self, *arguments, **named):
        values = (*arguments, *named.values())
        names = tuple(named)
        return call_op(self, items_of(values), len(arguments), <PyObject*>names)


cdef object call_op(Op op, PyObject** values, size_t flags, PyObject* keywords):
    """By Python's vectorcall protocol, which spares each op a tuple and a dict."""
    cdef Py_ssize_t given = PyVectorcall_NARGS(flags), count = op.arity, index
    cdef tuple names = () if keywords == NULL else <tuple>keywords
    if count < 0:
        count = given + len(names) - len(op.attributes)
    if not 0 <= count <= given:
        raise TypeError(f"{op.name}: its inputs are {op.inputs}")
    cdef tuple attrs = PyTuple_New(given - count)
    for index in range(count, given):
        put(attrs, index - count, <object>values[index])
    if names or len(attrs) != len(op.attributes):
        attrs = op.attribute_values(attrs, dict(zip(names, tuple_of(values + given, len(names)))))
    return apply_at(op, values, count, attrs)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Partial:
    """A gradient that accumulates in place: `op(total or None, *inputs, *attrs)`."""

    def __init__(self, Op op not None, *arguments, **named):
        self.op, self.inputs, self.attrs = op, arguments[:op.arity - 1], arguments[op.arity - 1:]
        if named or len(self.attrs) != len(op.attributes):
            self.attrs = op.attribute_values(self.attrs, named)

    def alone(self):
        return apply(self.op, (None, *self.inputs), self.attrs)


cdef class Recorder:
    """An observer of the ops that its thread runs, such as a tape."""

    cdef int record_at(
        self, Op op, PyObject** inputs, Py_ssize_t count, tuple attrs, object result
    ) except -1:
        self.record(op, tuple_of(inputs, count), attrs, result)
        return 0

    cpdef record(self, Op op, tuple inputs, tuple attrs, object result):
        """Called after each op."""

    cpdef bint tracks(self, Tensor tensor) except -1:
        """Whether this recorder differentiates through the tensor."""
        return False

    cpdef assigning(self, Variable variable):
        """Called before a Variable changes."""


cdef class Runner:
    """A hook between ops and their kernels, such as a tracer. By default it passes calls on."""

    def __init__(self):
        self.inner = context().runner
        self.refuse("it uses hotgrad.profile or hotgrad.detect_anomaly")

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        if self.inner is not None:
            return self.inner.run(op, inputs, attrs)
        if not op.handles_devices and is_off_cpu(inputs):
            return execute_on_device(op, inputs, attrs)
        return execute(op, items_of(inputs), len(inputs), attrs)

    cpdef update(self, Op op, tuple variables, tuple inputs, tuple attrs):
        if self.inner is None:
            return execute_update(op, variables, inputs, attrs)
        self.inner.update(op, variables, inputs, attrs)

    cpdef assign(self, Variable variable, Tensor value):
        if self.inner is None:
            return rebind(variable, value.array)
        self.inner.assign(variable, value)

    cpdef reading(self, Tensor tensor, str how):
        """Called before Python gets a tensor's values."""
        if self.inner is not None:
            self.inner.reading(tensor, how)

    def guard(self, owner, name):
        if self.inner is not None:
            self.inner.guard(owner, name)

    def notice(self, event):
        """Called with "new variable", or with `(id(owner), name)` of an attribute being set."""
        if self.inner is not None:
            self.inner.notice(event)

    def refuse(self, cause):
        """Called for what a replay could not repeat. `cause` completes "because ..."."""
        if self.inner is not None:
            self.inner.refuse(cause)

    def origin(self):
        """Where in the user's code the present op was called, if anything wants to know."""
        return None if self.inner is None else self.inner.origin()


cdef bint is_off_cpu(tuple tensors) noexcept:
    for tensor in tensors:
        if tensor is not None and (<Tensor>tensor).array.device is not None:
            return True
    return False


cdef inline void put(tuple items, Py_ssize_t index, object item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)


cdef inline tuple arrays_of(PyObject** inputs, Py_ssize_t count, tuple attrs):
    cdef tuple arguments = PyTuple_New(count + len(attrs))
    cdef Py_ssize_t index
    for index in range(count):
        put(
            arguments, index,
            None if <object>inputs[index] is None else (<Tensor>inputs[index]).array,
        )
    for index in range(len(attrs)):
        put(arguments, count + index, attrs[index])
    return arguments


cdef inline object execute(Op op, PyObject** inputs, Py_ssize_t count, tuple attrs):
    cdef PyObject* arrays[3]
    cdef Array first, second, third
    if claims_open:
        wait_for_writers(tuple_of(inputs, count))
    if type(op.cpu) is Formula:
        # Held, since another thread may assign to a Variable while the kernel runs.
        first, second = (<Tensor>inputs[0]).array, (<Tensor>inputs[count // 2]).array
        third = (<Tensor>inputs[count - 1]).array
        arrays[0], arrays[1], arrays[2] = <PyObject*>first, <PyObject*>second, <PyObject*>third
        return wrap((<Formula>op.cpu).evaluate_at(arrays, attrs, None))
    result = op.cpu(*arrays_of(inputs, count, attrs))
    if type(result) is Array:
        return wrap(<Array>result)
    return tuple([wrap(<Array?>each) for each in <tuple?>result])


class NoValues(TypeError):
    """Something wanted the values of a tensor that only a transform can compute with."""


cdef Tensor with_values(object given):
    if given is None or not (<Tensor?>given).is_abstract:
        return <Tensor>given
    if isinstance(given, Deferred):
        return given._dense()
    if isinstance(given, Transformed):
        raise NoValues(
            "this tensor has no values: inside vmap, scan, cond or while_loop it stands for many. "
            "Choose with where or cond in place of `if` or a mask, and return what you would read "
            "or to assign"
        )
    raise TypeError("this tensor has a shape and no values")


cdef tuple checked(tuple inputs):
    cdef bint transforming = context().transform is not None
    return tuple([
        each if transforming and isinstance(each, Transformed) else with_values(each)
        for each in inputs
    ])


cdef bint tracks_any(tuple recorders, PyObject** inputs, Py_ssize_t count) except -1:
    cdef Py_ssize_t index
    for recorder in recorders:
        for index in range(count):
            if <object>inputs[index] is not None and (
                (<Recorder>recorder).tracks(<Tensor>inputs[index])
            ):
                return True
    return False


cdef object apply_at(Op op, PyObject** inputs, Py_ssize_t count, tuple attrs):
    cdef Context state = context()
    cdef tuple recorders = state.recorders
    cdef Py_ssize_t index
    cdef bint placed = state.device is not None, has_bfloat16 = False
    for index in range(count):
        if <object>inputs[index] is not None:
            if (<Tensor?><object>inputs[index]).is_abstract and not (
                state.transform is not None and isinstance(<object>inputs[index], Transformed)
            ):
                return apply(op, checked(tuple_of(inputs, count)), attrs)
            placed |= (<Tensor>inputs[index]).array.device is not None
            has_bfloat16 |= (<Tensor>inputs[index]).array.layout.dtype == BFLOAT16
    if has_bfloat16 and op.dtypes is not ANY_DTYPE:
        result = apply_in_float32(op, tuple_of(inputs, count), attrs, placed)
        if result is not None:
            return result
    if placed and not op.handles_devices:
        result = apply_quickly(op, inputs, count, attrs, state)
        if result is not None:
            return result
        result = apply_after_moving(op, tuple_of(inputs, count), attrs)
        if result is not None:
            return result
    if op.differentiated_by_decomposition and tracks_any(recorders, inputs, count):
        return op.decomposition(*tuple_of(inputs, count), *attrs)
    if state.transform is not None:
        result = state.transform.run(op, tuple_of(inputs, count), attrs)
    elif state.runner is not None:
        result = (<Runner>state.runner).run(op, tuple_of(inputs, count), attrs)
    elif placed:
        result = Runner.__new__(Runner).run(op, tuple_of(inputs, count), attrs)
    else:
        result = execute(op, inputs, count, attrs)
    for index in range(len(recorders)):
        (<Recorder>recorders[index]).record_at(op, inputs, count, attrs, result)
    return result


cdef object recast(object tensor, int source, int target):
    if tensor is None or (<Tensor>tensor).array.layout.dtype != source:
        return tensor
    return apply(<Op>ASTYPE, (tensor,), (numpy_dtype(target),))


cdef object apply_in_float32(Op op, tuple inputs, tuple attrs, bint placed):
    """Apply an op to float32 copies of its bfloat16 inputs. None if it takes them as they are.

    Tapes, traces and devices see the casts and a float32 op, so they need know nothing more.
    """
    takes, _, mixes, _ = device_for(op, inputs)._dtypes(op) if placed else op.dtypes
    cdef bint mixed = False, taken = True
    cdef Py_ssize_t index
    cdef int dtype
    for index in range(len(inputs)):
        dtype = NO_DTYPE if inputs[index] is None else (<Tensor>inputs[index]).array.layout.dtype
        mixed |= dtype in (FLOAT32, FLOAT64)
        taken &= dtype != BFLOAT16 or "bfloat16" in takes[min(index, len(takes) - 1)]
    if taken and (mixes or not mixed):
        return None
    result = apply(op, tuple([recast(each, BFLOAT16, FLOAT32) for each in inputs]), attrs)
    if mixed:
        return result
    if type(result) is tuple:
        return tuple([recast(each, FLOAT32, BFLOAT16) for each in result])
    return recast(result, FLOAT32, BFLOAT16)


ASTYPE = Op(
    "astype", cast, "x", "dtype", jvp="linear", dtypes=ANY_DTYPE,
    vjp=[PASS],  # the tape casts it back, and to bfloat16 only once it has summed the terms
    primitive=Primitive("astype", lambda x, dtype: {"dtype": dtype}), batch=by_broadcasting,
)


cpdef apply(Op op, tuple inputs, tuple attrs):
    return apply_at(op, items_of(inputs), len(inputs), attrs)


def record(Op op not None, tuple inputs, tuple attrs, result):
    """Tell the tapes that `result` came from `inputs` by `op`, which was never run."""
    for recorder in context().recorders:
        (<Recorder>recorder).record_at(op, items_of(inputs), len(inputs), attrs, result)


include "dispatch_variables.pxi"


def item(Tensor self not None):
    """The one element, as a Python number."""
    if self.array.layout.size != 1:
        raise ValueError(f"item: a tensor of shape {self.shape} is not one number")
    cdef Array array = read(self, "item(), float() or if")
    if array.layout.dtype == FLOAT32 and array.storage.region is not None:
        return (<float*>address(array))[0]
    return array.numpy().item()


cpdef Array read(Tensor tensor, str how):
    """A tensor's values, for Python to look at. `how` names the call, for errors."""
    tensor = with_values(tensor)
    runner = context().runner
    if runner is not None:
        (<Runner>runner).reading(tensor, how)
    if claims_open:
        wait_for_writers((tensor,))
    return tensor.array if tensor.array.device is None else transfer(tensor.array, None)


def peek(Tensor tensor not None):
    """The array that a tensor has in this call, even while tracing. It may be on any device."""
    return with_values(tensor).array


cpdef bint is_differentiated(Tensor tensor) except -1:
    cdef PyObject* operand = <PyObject*>tensor
    cdef Context state = context()
    return tracks_any(state.recorders, &operand, 1) or (
        state.transform is not None and state.transform.differentiates(tensor)
    )


include "dispatch_devices.pxi"
