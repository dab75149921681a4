"""Ops, and the one path that every op takes: run it, then tell the tapes."""
cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t

from ..kernels.arrays.array cimport (
    Array, address, count_references, is_sole_owner, items_of, tuple_of,
)
from ..kernels._call cimport FLOAT32
from ..kernels.launchers.elementwise cimport Formula, copy
from .claims cimport Claim, claim, claims_open, wait_for_writers
from .context cimport Context, context
from .tensor cimport Deferred, Tensor, Variable, next_id, wrap

VARIADIC = -1
PASS = object()  # in place of a rule: the upstream gradient, as it is
cdef dict ops_by_name = {}
cdef object placement = None


def use_placement(module):
    """Name the module that takes over wherever a device other than the CPU is involved."""
    global placement
    placement = module


def find_op(name, place):
    return ops_by_name[name][place]


@cython.final
cdef class Via:
    """A rule that the tape runs without Python: `op(g)`, or `op(g, a saved value)`.

    That value is the output if `partner` is 0, or else the input with that number, from 1. With no
    `op`, the rule is the op that it belongs to.
    """

    def __init__(self, Op op, int partner=-1):
        self.op, self.partner = op, partner

    cdef object pull(self, Op own, object g, object partner):
        cdef PyObject* operands[2]
        operands[0], operands[1] = <PyObject*>g, <PyObject*>partner
        return apply_at(own if self.op is None else self.op, operands, 1 + (self.partner >= 0), ())


cdef uint64_t wanted_by(rule, int skipped, int count) except? 0:
    """A rule gets values only for those of its parameters that have no leading underscore."""
    cdef uint64_t wanted = 0
    cdef int place
    if type(rule) is Via:
        return 0 if (<Via>rule).partner < 0 else 1 << (<Via>rule).partner
    if rule is not None and rule is not PASS:
        for place, name in enumerate(rule.__code__.co_varnames[skipped:skipped + count]):
            wanted |= (not name.startswith("_")) << place
    return wanted


@cython.final
cdef class Op:
    """An op: `op(*inputs, *attrs)` takes `arity` tensors or None, and then plain values.

    `cpu` does the same on arrays, and gives an array or a tuple of them. It reads no values
    unless the op is `on_host`, so that a trace can plan it. A VARIADIC op says how many
    `attributes` follow its inputs. `can_fail` means that it checks values, such as indices, and
    `overwrites` that it can put its result in its first input, if that is spare.

    An op that `ignores_device_block` ignores a `with hotgrad.device` block. One that `handles_devices` is given
    the arrays of any device as they are. `recipe` is how pickle remakes an op that a user made.
    A replay copies the inputs of an op `on_host` only if it `keeps_inputs`, or might.

    Derivatives come from one of:
    - `vjp`: a rule `(g, out, *inputs, *attrs)` for each input, a Via, PASS, or None for none;
    - `backward(needs, g, out, *inputs, *attrs)`, giving all of them. With several outputs `g` is a
      list that may hold None. A variadic op's inputs come as one tuple;
    - `decomposition(*inputs, *attrs)`, the op in simpler ops, which then runs in its place.
    The tape undoes broadcasting. A parameter named with a leading underscore is not kept for the
    rule, which can only ask it for its shape and dtype.

    `jvp` says that the op is "elementwise", "linear" or "multilinear". Without that, forward mode
    transposes the rule.
    """

    def __init__(
        self, name, cpu, arity=1, *, attributes=0, vjp=None, backward=None, jvp=None,
        decomposition=None, on_host=False, can_fail=False, overwrites=False, ignores_device_block=False,
        handles_devices=False, keeps_inputs=True, recipe=None,
    ):
        cdef int index
        self.name, self.cpu, self.arity, self.attributes = name, cpu, arity, attributes
        self.vjp, self.backward, self.jvp = None if vjp is None else tuple(vjp), backward, jvp
        self.decomposition, self.on_host, self.can_fail = decomposition, on_host, can_fail
        self.overwrites, self.ignores_device_block, self.handles_devices = overwrites, ignores_device_block, handles_devices
        self.keeps_inputs, self.recipe = keeps_inputs, recipe
        if cpu is not None and recipe is None:
            namesakes = ops_by_name.setdefault(name, [])
            self.recipe = find_op, (name, len(namesakes))
            namesakes.append(self)
        self.differentiable = vjp is not None or backward is not None
        for index in range(max(arity, 1) if self.differentiable else 0):
            if backward is None:
                self.saves[index] = wanted_by(vjp[index], 1, 1 + arity)
            else:
                self.saves[index] = wanted_by(backward, 2, 1 + max(arity, 1))

    def __call__(self, *arguments):
        cdef Py_ssize_t count = self.arity if self.arity >= 0 else len(arguments) - self.attributes
        if count > len(arguments):
            raise TypeError(f"{self.name}: expected {count} inputs")
        return apply_at(self, items_of(arguments), count, arguments[count:])

    def __repr__(self):
        return f"<op {self.name}>"

    def __reduce__(self):
        return self.recipe

    def gradients(self, needs, g, out, tuple inputs, tuple attrs):
        """The rules' results, as they give them."""
        if self.backward is not None:
            return self.backward(needs, g, out, *((inputs,) if self.arity < 0 else inputs), *attrs)
        cdef list found = []
        for rule, need in zip(self.vjp, needs):
            if rule is None or not need or rule is PASS:
                found.append(g if need and rule is PASS else None)
            elif type(rule) is Via:
                found.append((<Via>rule).pull(self, g, (out, *inputs)[max((<Via>rule).partner, 0)]))
            else:
                found.append(rule(g, out, *inputs, *attrs))
        return found


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Partial:
    """A gradient that can add itself into place: `op(total or None, *inputs, *attrs)`."""

    def __init__(self, Op op not None, *arguments):
        self.op, self.inputs, self.attrs = op, arguments[:op.arity - 1], arguments[op.arity - 1:]

    def alone(self):
        return apply(self.op, (None, *self.inputs), self.attrs)


cdef class Recorder:
    """Something that follows the ops of its thread, as a tape does."""

    cdef int record_at(
        self, Op op, PyObject** inputs, Py_ssize_t count, tuple attrs, object result
    ) except -1:
        self.record(op, tuple_of(inputs, count), attrs, result)
        return 0

    cpdef record(self, Op op, tuple inputs, tuple attrs, object result):
        """Called after each op."""

    cpdef bint tracks(self, Tensor tensor) except -1:
        """Whether this will want a derivative through the tensor."""
        return False

    cpdef assigning(self, Variable variable):
        """Called before a Variable changes."""


cdef class Runner:
    """Something that stands between ops and their kernels. These defaults pass everything on."""

    def __init__(self):
        self.inner = context().runner
        self.refuse("it uses hotgrad.profile or hotgrad.detect_anomaly")

    cpdef run(self, Op op, tuple inputs, tuple attrs):
        if self.inner is not None:
            return self.inner.run(op, inputs, attrs)
        if not op.handles_devices and is_off_cpu(inputs):
            return placement.run(op, inputs, attrs)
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


cdef Tensor with_values(object given):
    if given is None or not (<Tensor?>given).is_abstract:
        return <Tensor>given
    if isinstance(given, Deferred):
        return given._dense()
    raise TypeError("this tensor has a shape and no values")


cdef tuple checked(tuple inputs):
    return tuple([with_values(each) for each in inputs])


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
    cdef bint placed = state.device is not None
    for index in range(count):
        if <object>inputs[index] is not None:
            if (<Tensor?><object>inputs[index]).is_abstract:
                return apply(op, checked(tuple_of(inputs, count)), attrs)
            placed |= (<Tensor>inputs[index]).array.device is not None
    if placed and not op.handles_devices:
        result = placement.apply_after_moving(op, tuple_of(inputs, count), attrs)
        if result is not None:
            return result
    if op.decomposition is not None and not op.differentiable and (
        tracks_any(recorders, inputs, count)
    ):
        return op.decomposition(*tuple_of(inputs, count), *attrs)
    if state.runner is not None:
        result = (<Runner>state.runner).run(op, tuple_of(inputs, count), attrs)
    elif placed:
        result = Runner.__new__(Runner).run(op, tuple_of(inputs, count), attrs)
    else:
        result = execute(op, inputs, count, attrs)
    for index in range(len(recorders)):
        (<Recorder>recorders[index]).record_at(op, inputs, count, attrs, result)
    return result


cpdef apply(Op op, tuple inputs, tuple attrs):
    return apply_at(op, items_of(inputs), len(inputs), attrs)


def record(Op op not None, tuple inputs, tuple attrs, result):
    """Tell the tapes that `result` came from `inputs` by `op`, which was never run."""
    for recorder in context().recorders:
        (<Recorder>recorder).record_at(op, items_of(inputs), len(inputs), attrs, result)


cdef bint is_unshared(Tensor tensor) noexcept:
    """Whether this tensor is all that can see its memory."""
    return count_references(<PyObject*>tensor.array) == 1 and is_sole_owner(tensor.array)


cdef object rebind(Variable variable, Array array):
    variable.array, variable.version, variable.is_abstract = array, next_id(), False


def give_up_shared(variables):
    """Give each Variable on a device a handle that nothing else holds."""
    cdef Variable variable
    for variable in variables:
        if count_references(<PyObject*>variable.array) > 1:
            variable.array = placement.transfer(variable.array, variable.array.device)


cdef object execute_update(Op op, tuple variables, tuple inputs, tuple attrs):
    if is_off_cpu(variables):
        return placement.update(op, variables, inputs, attrs)
    # Held first, so that a Variable that is also an input counts as shared.
    cdef tuple input_arrays = arrays_of(items_of(inputs), len(inputs), ())
    cdef Variable variable
    for variable in variables:
        if not is_unshared(variable):
            variable.array = copy(variable.array)
        variable.version = next_id()
    op.cpu(arrays_of(items_of(variables), len(variables), ()), input_arrays, *attrs)


def update(Op op not None, tuple variables, tuple inputs, *attrs):
    """Change Variables in place, by `op.cpu(their arrays, the inputs' arrays, *attrs)`."""
    cdef Context state = context()
    if is_off_cpu(variables) or is_off_cpu(inputs):
        inputs = placement.beside_variables(op, variables, inputs)
    for recorder in state.recorders:
        for variable in variables:
            (<Recorder>recorder).assigning(variable)
    inputs = checked(inputs)
    cdef Claim turn = claim(variables)
    try:
        if state.runner is None:
            execute_update(op, variables, inputs, attrs)
        else:
            (<Runner>state.runner).update(op, variables, inputs, attrs)
    finally:
        turn.give_up()


def assign(Variable variable not None, Tensor value not None):
    """Make a Variable hold `value`. They share memory until the Variable is updated."""
    cdef Context state = context()
    value = with_values(value)
    for recorder in state.recorders if not variable.is_abstract else ():
        (<Recorder>recorder).assigning(variable)
    if claims_open:
        wait_for_writers((variable, value))
    if state.runner is None:
        rebind(variable, value.array)
    else:
        (<Runner>state.runner).assign(variable, value)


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
    return tensor.array if tensor.array.device is None else placement.transfer(tensor.array, None)


def peek(Tensor tensor not None):
    """The array that a tensor has in this call, even while tracing. It may be on any device."""
    return with_values(tensor).array


def array_of(Tensor tensor not None):
    """The same, but it may be an abstract tensor."""
    return tensor.array


cpdef bint is_differentiated(Tensor tensor) except -1:
    cdef PyObject* operand = <PyObject*>tensor
    return tracks_any(context().recorders, &operand, 1)
