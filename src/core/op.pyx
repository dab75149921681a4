"""The record of an op: its names, its code for the CPU, and its rules."""
cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF

from ..kernels.arrays.array cimport items_of, tuple_of

from collections import namedtuple

from .._imports import import_late
from ..kernels.arrays.array import DTYPE_NAMES


cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)

# The kinds of a rule's parameters.
cdef enum:
    UPSTREAM, NEEDS, TENSOR, SHAPE, ALL_INPUTS, ATTRIBUTE

VARIADIC = -1
PASS = object()  # in place of a rule: the upstream gradient, as it is
BY_DECOMPOSITION = object()  # in place of all rules: differentiate the decomposition

Primitive = namedtuple("Primitive", ["name", "options"], defaults=[lambda *_: {}])
Primitive.__doc__ = """Which of `devices.PRIMITIVES` an op is.

`options(*arrays, *attrs)` gives the primitive's options, or None for a call that must be
decomposed all the same.
"""

Activations = namedtuple("Activations", ["takes", "makes", "factors", "suits"])
Activations.__doc__ = """Which operands of a float32 op a plan may keep in bfloat16, under autocast.

`takes` names the inputs that `cpu` reads in either dtype, each regardless of the others. `makes`
maps a keyword of `cpu`, or an attribute, to the places of the results whose dtype it sets.
`factors` names the inputs that are only multiplied, so that a microkernel that rounds would round
them anyway. If there is a `suits(*arrays, *attrs)`, it says for which calls all this holds.
"""

Dtypes = namedtuple("Dtypes", ["takes", "makes", "mixes", "activations"], defaults=[False, None])
Dtypes.__doc__ = """The names of the dtypes that an op's kernels work on, with no cast around them.

`takes` has a set for each input, and its last set also stands for any further inputs. `makes` is
the set for the results. With `mixes`, each input and result may have any dtype of its set.
Without it, the float inputs must all have one dtype. Only plans look at `activations`.
"""
_ALL = frozenset(DTYPE_NAMES)
_STANDARD = _ALL - {"bfloat16"}
WITHOUT_BFLOAT16 = Dtypes((_STANDARD,), _STANDARD)
ANY_ONE_DTYPE = Dtypes((_ALL,), _ALL)  # of an elementwise formula
ANY_DTYPE = Dtypes((_ALL,), _ALL, mixes=True)  # of an op that does no arithmetic on floats

cdef dict ops_by_name = {}


def with_activations(takes="", *, factors="", suits=None, base=WITHOUT_BFLOAT16, **makes):
    """`base` with `Activations`, as in `with_activations("x addend", factors="x", dtype=[0])`."""
    declared = Activations(tuple(takes.split()), makes, tuple(factors.split()), suits)
    return base._replace(activations=declared)


def find_op(name, module=None):
    if module is not None:
        import_late(module)
    return ops_by_name[name]


def all_ops():
    """Every built-in op that has been defined so far."""
    return list(ops_by_name.values())


@cython.final
cdef class in_place:
    """Marks a rule that uses `g` once, in an op that is elementwise or `overwrites` it.

    For an op with several results it is about those instead: each is used once, and may be written
    over.
    """

    cdef object function

    def __init__(self, function):
        self.function = function


@cython.final
cdef class Rule:
    """A derivative rule. Each of its parameters is named after the value that it wants.

    `g` is the upstream gradient, and `out` the op's result. Both are lists or tuples if the op has
    several results, and `g` then holds None for one that was not used. An input or an attribute
    goes by its own name. A tape saves only the tensors that a rule names so: `x_shape` and
    `abstract_x`, which has the shape, dtype and device of `x`, cost no memory. `needs` says for
    each input whether its gradient is wanted.

    An op can serve as a rule, with its inputs and attributes as the parameters.
    """

    def __init__(self, OpRecord op, function):
        self.is_op = isinstance(function, OpRecord)
        self.may_overwrite_g = self.is_op or type(function) is in_place
        self.function = (<in_place>function).function if type(function) is in_place else function
        if self.is_op:
            names = function.inputs + function.attributes
        else:
            code = self.function.__code__
            names = code.co_varnames[:code.co_argcount]
        if len(names) > MAX_PARAMETERS:
            raise TypeError(f"{op.name}: a rule has too many parameters")
        for name in names:
            parameter = self.parameters[self.count] = parameter_named(op, name)
            self.count += 1
            if parameter.kind in (TENSOR, ALL_INPUTS) and not name.startswith("abstract_"):
                self.saves |= 1 << (parameter.index + 1)

    cdef object call(self, object g, object needs, const Saved* saved):
        cdef PyObject* arguments[MAX_PARAMETERS]
        cdef Parameter parameter
        cdef int count = 0, arity
        try:
            while count < self.count:
                parameter = self.parameters[count]
                if parameter.kind == UPSTREAM:
                    value = g
                elif parameter.kind == TENSOR or parameter.kind == SHAPE:
                    value = <object>(
                        saved.out if parameter.index < 0 else saved.inputs[parameter.index]
                    )
                    if parameter.kind == SHAPE:
                        value = value.shape
                elif parameter.kind == ATTRIBUTE:
                    value = (<tuple>saved.attrs)[parameter.index]
                elif parameter.kind == NEEDS:
                    value = needs
                else:
                    value = tuple_of(saved.inputs, saved.count)
                Py_INCREF(value)
                arguments[count] = <PyObject*>value
                count += 1
            if not self.is_op:
                return PyObject_Vectorcall(self.function, arguments, count, NULL)
            arity = (<OpRecord>self.function).arity
            attrs = tuple_of(arguments + arity, count - arity) if count > arity else ()
            return (<OpRecord>self.function).apply_to(arguments, arity, attrs)
        finally:
            while count:
                count -= 1
                Py_XDECREF(arguments[count])


cdef Parameter parameter_named(OpRecord op, str name) except *:
    if name == "g" or name == "needs":
        return Parameter(UPSTREAM if name == "g" else NEEDS, 0)
    if name in op.attributes:
        return Parameter(ATTRIBUTE, op.attributes.index(name))
    tensor = name.removeprefix("abstract_").removesuffix("_shape")
    kind = SHAPE if name.endswith("_shape") else TENSOR
    if tensor in op.inputs:
        return Parameter(kind if op.arity >= 0 else ALL_INPUTS, op.inputs.index(tensor))
    if tensor == "out":
        return Parameter(kind, -1)
    raise TypeError(f"{op.name}: a rule asks for {name!r}, which the op does not have")


cdef class OpRecord:
    """All that is known of an op. `Op`, which can also be called, is the class to use.

    Names
    - `name` is unique. Errors, profiles and devices show `label`, which ops may share.
    - `inputs` names its tensors, any of which may be None, or with a star any number of them.
      `attributes` names the plain values that follow, and `defaults` has those that are optional.

    Running it
    - `cpu(*arrays, *attrs)` gives an array or a tuple of them. It only launches kernels, so
      running it on arrays without memory gives the results' shapes and a plan.
    - An op `on_host` reads values in Python instead. Its `result_specs(*arrays, *attrs)` gives
      the results' shapes and dtypes, if they can be known. A replay copies such an op's inputs
      if it `keeps_inputs`, or might.
    - `can_fail` says that it checks values, such as indices, so it is never dead work.
    - `overwrites` says that it can put its result in its first input, if that is donated.
    - `dtypes` lists the `Dtypes` that it takes and makes on the CPU. `Device._dtypes(op)` answers
      for any device. Where bfloat16 is not taken, the dispatch casts it to float32, and rounds the
      results back.

    Rules, which are written in ops
    - `vjp` has a `Rule` for each input's gradient, or PASS, or None for none. The tape undoes
      broadcasting. Or `backward` is one `Rule` that gives a list of them all.
    - `jvp` says that the op is "elementwise", "linear" or "multilinear". Or it is a function
      `(inputs, tangents, *attrs)` that gives the results' tangents. Without either, forward mode
      transposes the vjp.
    - `batch` is the op's rule for `vmap`, which `batching.py` describes.
    - `decomposition(*inputs, *attrs)` is the op in simpler ones, for a device that lacks it. With
      `vjp=BY_DECOMPOSITION` it also runs in the op's place when that is being differentiated.
    - `primitive` is set instead for the ops that every device has.

    Devices
    - `ignores_device_block`: it runs where its inputs are, even inside `with hotgrad.device`.
    - `handles_devices`: `cpu` is given the arrays of any device as they are.
    - An op travels to a remote device by name. `module` is where it is defined, if
      `import hotgrad` does not load that.
    - `recipe` is how pickle remakes an op that was made at run time, and so has no unique name.
    """

    def __init__(
        self, name, cpu, inputs="x", attributes="", *, label=None, defaults=None, vjp=None,
        backward=None, jvp=None, batch=None, decomposition=None, primitive=None, result_specs=None,
        on_host=False, can_fail=False, overwrites=False, dtypes=WITHOUT_BFLOAT16,
        ignores_device_block=False, handles_devices=False, keeps_inputs=True, module=None,
        recipe=None,
    ):
        self.name, self.label, self.cpu = name, label or name, cpu
        self.inputs, self.attributes = tuple(inputs.lstrip("*").split()), tuple(attributes.split())
        self.arity = VARIADIC if inputs.startswith("*") else len(self.inputs)
        self.defaults, self.record_types = defaults or {}, {}
        self.jvp, self.batch, self.decomposition = jvp, batch, decomposition
        self.primitive = Primitive(primitive) if isinstance(primitive, str) else primitive
        self.result_specs, self.on_host, self.can_fail = result_specs, on_host, can_fail
        self.overwrites, self.ignores_device_block = overwrites, ignores_device_block
        self.handles_devices, self.keeps_inputs = handles_devices, keeps_inputs
        self.dtypes = ANY_DTYPE if handles_devices else dtypes
        if (declared := dtypes.activations) and not {*declared.takes} <= {*self.inputs}:
            raise TypeError(f"{name}: {declared.takes} are not all among its inputs")
        if self.arity > MAX_INPUTS:
            raise TypeError(f"{name}: an op has at most {<int>MAX_INPUTS} inputs")
        self.differentiated_by_decomposition = vjp is BY_DECOMPOSITION
        bind_rules(self, None if vjp is BY_DECOMPOSITION else vjp, backward)
        self.recipe = recipe
        if cpu is not None and recipe is None:
            if ops_by_name.setdefault(name, self) is not self:
                raise ValueError(f"there is already an op named {name!r}")
            self.recipe = find_op, (name, module)

    cdef object apply_to(self, PyObject** inputs, Py_ssize_t count, tuple attrs):
        raise NotImplementedError

    def __repr__(self):
        return f"<op {self.name}>"

    def __reduce__(self):
        return self.recipe

    cpdef tuple attribute_values(self, tuple given, dict named):
        """All the attributes in order, from the first few, some by name, and the defaults."""
        cdef list values = list(given)
        cdef Py_ssize_t used = 0
        for name in self.attributes[len(given):]:
            if name in named:
                values.append(named[name])
                used += 1
            elif name in self.defaults:
                values.append(self.defaults[name])
        if len(values) != len(self.attributes) or used != len(named):
            raise TypeError(f"{self.name}: its attributes are {self.attributes}")
        return tuple(values)

    def named(self, str field, values):
        """The values of the op's "inputs" or "attributes", as a named tuple."""
        if field not in self.record_types:  # made late, since each takes a tenth of a millisecond
            self.record_types[field] = namedtuple(field.title(), getattr(self, field))
        return self.record_types[field]._make(values)

    @property
    def saved(self):
        """The names of the tensors that a tape keeps, when all the gradients are wanted."""
        cdef uint64_t saves = 0
        for index in range(len(self.inputs)):
            saves |= self.saves[index]
        return tuple([name for at, name in enumerate(("out", *self.inputs)) if saves >> at & 1])

    def gradients(self, needs, g, out, tuple inputs, tuple attrs):
        """The rules' results, as they give them. Attributes that are left out have defaults."""
        if len(attrs) != len(self.attributes):
            attrs = self.attribute_values(attrs, {})
        cdef Saved saved = Saved(<PyObject*>out, items_of(inputs), len(inputs), <PyObject*>attrs)
        if self.backward is not None:
            return self.backward.call(g, needs, &saved)
        return [
            None if rule is None or not need else g if rule is PASS
            else (<Rule>rule).call(g, needs, &saved)
            for rule, need in zip(self.vjp, needs)
        ]


cdef bind_rules(OpRecord op, vjp, backward):
    op.differentiable = vjp is not None or backward is not None
    if backward is not None:
        op.backward = Rule(op, backward)
        for index in range(len(op.inputs)):
            op.saves[index] = op.backward.saves
    elif vjp is not None:
        if len(vjp) != op.arity:
            raise TypeError(f"{op.name}: it needs a rule or None for each of {op.inputs}")
        op.vjp = tuple([rule if rule is None or rule is PASS else Rule(op, rule) for rule in vjp])
        for index, rule in enumerate(op.vjp):
            op.saves[index] = (<Rule>rule).saves if type(rule) is Rule else 0
