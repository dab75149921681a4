"""Lets `numba.njit` compile calls of `hotgrad.kernels`. Numba finds this through an entry point.

The compiled code takes the GIL and passes its arguments to `kernels/_numba_calls.pyx`, which runs
the same checks as a call from Python. The code holds no address, so Numba can cache it.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, typeof, types
from numba.core import cgutils, errors, imputils
from numba.core.typing import templates
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype, from_dtype
from numpy.exceptions import AxisError

from .. import kernels
from ..kernels import _numba_calls

_WORD, _POINTER = cgutils.intp_t, cgutils.voidptr_t
_VALUE = ir.LiteralStructType([_POINTER] * 4 + [_WORD] * 3)  # `Value` in _numba_calls.pyx
_CALL = ir.FunctionType(_WORD, [_WORD, _POINTER, _POINTER, _POINTER])
_NUMPY_WRITEABLE = 0x400
_NUMBERS = types.Integer, types.Float, types.Boolean
# Numba has the same types for Python's numbers as for these of NumPy.
_PYTHON_NUMBERS = types.float64, types.int64, types.boolean


@functools.cache
def register() -> None:
    """Tell Numba the types and the code of each kernel's calls."""
    extending.register_jitable(_raise)
    for name in _numba_calls.KERNELS:
        _register(getattr(kernels, name))


def _register(kernel: Callable[..., Any]) -> None:
    def generic(_: object, args: Sequence[Any], kws: dict[str, Any]) -> Any:
        return _signature(kernel, args, kws)

    def lower(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
        return _lower(kernel, _Call(context, builder), signature, args)

    template = type(kernel.__name__, (templates.AbstractTemplate,), {"generic": generic})
    templates.infer_global(kernel)(template)
    extending.lower_builtin(kernel, types.VarArg(types.Any))(lower)


def _operand_count(kernel: Callable[..., Any]) -> int:
    return sum(x.kind != x.KEYWORD_ONLY for x in inspect.signature(kernel).parameters.values())


def _sample(name: str, kind: Any) -> Any:
    """A small value of a Numba type."""
    if isinstance(kind, types.Array) and isinstance(kind.dtype, (*_NUMBERS, types.Complex)):
        return np.zeros((1,) * kind.ndim, as_dtype(kind.dtype))
    if isinstance(kind, types.List) and isinstance(kind.dtype, _NUMBERS):
        return np.zeros(1, as_dtype(kind.dtype)).tolist()
    if isinstance(kind, _NUMBERS):
        number = as_dtype(kind).type(0)
        return number.item() if kind in _PYTHON_NUMBERS else number
    if kind == types.none:
        return None
    raise errors.TypingError(f"{name}: expected an array, a number or a flat list, not {kind}")


def _result_type(kernel: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Found by a trial on samples, since no dtype or rank depends on a size or on an option."""
    samples = [_sample(kernel.__name__, kind) for kind in operands]
    try:
        found = kernel(*samples)
    except (TypeError, ValueError):
        # So will the real call, with the real shapes. Any type that the caller compiles with does.
        found = np.zeros(np.shape(samples[0]))
        if kernel is kernels.softmax_cross_entropy:
            found = np.zeros(found.shape[1:]), found
    # Other results lie in memory as their operands do.
    is_row_major = kernel is kernels.matmul or all(getattr(x, "is_c_contig", 1) for x in operands)
    results = [
        types.Array(from_dtype(x.dtype), x.ndim, "C" if is_row_major or x.ndim < 2 else "A")
        for x in (found if isinstance(found, tuple) else [found])
    ]
    return types.Tuple(results) if isinstance(found, tuple) else results[0]


def _signature(kernel: Callable[..., Any], args: Sequence[Any], kws: dict[str, Any]) -> Any:
    declared = inspect.signature(kernel)
    try:
        given = declared.bind(*args, **kws).arguments
    except TypeError as error:
        raise errors.TypingError(f"{kernel.__name__}: {error}") from None
    kinds = {}
    for name, parameter in declared.parameters.items():
        kind = types.unliteral(given[name]) if name in given else typeof(parameter.default)
        plain = kind.type if isinstance(kind, types.Optional) else kind
        _sample(kernel.__name__, plain)
        is_option = name in ("axis", "ignore_index", "label_smoothing")
        kinds[name] = kind if is_option and isinstance(plain, _NUMBERS) else plain
    result = kinds.get("out")
    if not isinstance(result, types.Array):
        result = _result_type(kernel, list(kinds.values())[: _operand_count(kernel)])
    # Numba cannot put keyword-only arguments in order.
    parameters = [x.replace(kind=x.POSITIONAL_OR_KEYWORD) for x in declared.parameters.values()]
    return result(*kinds.values()).replace(pysig=declared.replace(parameters=parameters))


def _raise(status: int, message: str) -> None:
    """Compiled, so that a `try` in compiled code can catch these."""
    if status == 1:
        raise TypeError(message)
    if status == 2:
        raise ValueError(message)
    if status == 3:
        raise AxisError(message)
    if status == 4:
        raise MemoryError(message)
    raise RuntimeError(message)


class _Call:
    """Writes the LLVM code of one call."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context, self.builder, self.python = context, builder, context.get_python_api(builder)
        self.gil = self.python.gil_ensure()
        self.objects: list[Any] = []

    def leave(self) -> None:
        for each in self.objects:
            self.python.decref(each)
        self.python.gil_release(self.gil)

    def pass_on_python_error(self, has_failed: Any) -> None:
        with cgutils.if_unlikely(self.builder, has_failed):
            self.leave()
            self.context.call_conv.return_exc(self.builder)

    def function(self) -> Any:
        """The C function, which each process looks up at its first call."""
        builder, module = self.builder, self.builder.module
        known = cgutils.add_global_variable(module, _POINTER, "hotgrad_call")
        known.initializer, known.linkage = _POINTER(None), "internal"
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
            kind = ir.FunctionType(_POINTER, [_POINTER, cgutils.int32_t])
            find = cgutils.get_or_insert_function(module, kind, "PyCapsule_Import")
            name = self.context.insert_const_string(module, f"{_numba_calls.__name__}.call_v1")
            builder.store(found := builder.call(find, [name, cgutils.int32_t(0)]), known)
            self.pass_on_python_error(cgutils.is_null(builder, found))
        return builder.bitcast(builder.load(known), _CALL.as_pointer())

    def value(self, pointers: Sequence[Any], numbers: Sequence[int]) -> Any:
        fields = [_POINTER(None) if x is None else self.untyped(x) for x in pointers]
        return cgutils.pack_struct(self.builder, [*fields, *map(_WORD, numbers)])

    def untyped(self, pointer: Any) -> Any:
        return self.builder.bitcast(pointer, _POINTER)

    def on_stack(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def argument(self, kind: Any, value: Any, is_operand: bool) -> Any:
        context, builder = self.context, self.builder
        if isinstance(kind, types.Array):
            array = context.make_array(kind)(context, builder, value)
            pointers = None, array.data, self.on_stack(array.shape), self.on_stack(array.strides)
            flags = _NUMPY_WRITEABLE * kind.mutable
            return self.value(pointers, [kind.ndim, as_dtype(kind.dtype).num, flags])
        if is_operand and isinstance(kind, _NUMBERS) and kind not in _PYTHON_NUMBERS:
            # Numba would make it a Python number, which takes its partner's dtype.
            return self.value([None, self.on_stack(value), None, None], [0, as_dtype(kind).num, 0])
        if isinstance(kind, types.List):  # the list that it came from may be out of date
            items = context.make_helper(builder, kind, value)
            items.parent = items.parent.type(None)
            value = items._getvalue()
        context.nrt.incref(builder, kind, value)
        boxed = self.python.from_native_value(kind, value)
        self.pass_on_python_error(cgutils.is_null(builder, boxed))
        self.objects.append(boxed)
        return self.value([boxed, None, None, None], [0, 0, 0])

    def room_for(self, kind: Any) -> Any:
        sizes = ir.ArrayType(_WORD, kind.ndim)(None)
        pointers = None, None, self.on_stack(sizes), self.on_stack(sizes)
        return self.value(pointers, [kind.ndim, as_dtype(kind.dtype).num, int(kind.layout == "C")])

    def result(self, kind: Any, filled: Any) -> Any:
        """The array that the C function described, or an empty one if it has failed."""
        context, builder = self.context, self.builder
        owner, data, *sizes = (builder.extract_value(filled, at) for at in range(4))
        array = context.make_array(kind)(context, builder)
        with cgutils.if_likely(builder, cgutils.is_not_null(builder, owner)):
            shape, strides = (
                builder.load(builder.bitcast(x, array.shape.type.as_pointer())) for x in sizes
            )
            meminfo = self.python.nrt_meminfo_new_from_pyobject(data, owner)
            self.python.decref(builder.bitcast(owner, self.python.pyobj))
            data, itemsize = builder.bitcast(data, array.data.type), as_dtype(kind.dtype).itemsize
            populate_array(array, data, shape, strides, itemsize, meminfo)
        return array._getvalue()

    def finish(self, status: Any, message: Any) -> None:
        """Let go of the GIL, and raise if the call has failed."""
        builder, python = self.builder, self.python
        self.pass_on_python_error(builder.icmp_signed("<", status, _WORD(0)))
        with builder.if_else(cgutils.is_null(builder, status), likely=True) as (passed, failed):
            with passed:
                self.leave()
            with failed:
                text = python.to_native_value(types.unicode_type, builder.load(message)).value
                python.decref(builder.load(message))
                self.leave()
                typing = self.context.typing_context
                callee = typing.resolve_value_type(_raise)
                signature = callee.get_call_type(typing, (types.intp, types.unicode_type), {})
                self.context.get_function(callee, signature)(builder, [status, text])


def _lower(kernel: Callable[..., Any], call: _Call, signature: Any, args: Sequence[Any]) -> Any:
    context, builder, returned = call.context, call.builder, signature.return_type
    function, operands = call.function(), _operand_count(kernel)
    values = [call.argument(signature.args[at], x, at < operands) for at, x in enumerate(args)]
    kinds = list(returned) if isinstance(returned, types.BaseTuple) else [returned]
    given = call.on_stack(cgutils.pack_array(builder, values, _VALUE))
    room = call.on_stack(cgutils.pack_array(builder, [call.room_for(x) for x in kinds], _VALUE))
    message = cgutils.alloca_once(builder, call.python.pyobj)
    number = _WORD(_numba_calls.KERNELS.index(kernel.__name__))
    status = builder.call(function, [number, *map(call.untyped, (given, room, message))])

    has_out = "out" in inspect.signature(kernel).parameters
    if has_out and isinstance(signature.args[-1], types.Array):
        call.finish(status, message)
        return imputils.impl_ret_borrowed(context, builder, returned, args[-1])
    filled = builder.load(room)
    results = [call.result(x, builder.extract_value(filled, at)) for at, x in enumerate(kinds)]
    call.finish(status, message)
    return context.make_tuple(builder, returned, results) if len(kinds) > 1 else results[0]
