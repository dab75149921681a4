"""The primitives of `language.py`, for a real GPU."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic as _intrinsic
from numba.cuda.extending import models, overload, register_model

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SHARED_SPACE = 3
_I16, _I32, _I64, _I128 = map(ir.IntType, (16, 32, 64, 128))
_F32 = ir.FloatType()
_numbers = itertools.count()
maths: Any = math


def device_function(function: _Function) -> _Function:
    """Inlined by NVVM. Numba's own inlining would type it again at each call, which is slow."""
    inlined: _Function = cuda.jit(device=True, forceinline=True)(function)
    return inlined


def intrinsic(typing: Callable[..., Any]) -> Callable[..., Any]:
    made: Callable[..., Any] = _intrinsic(typing)
    return made


@device_function
def thread() -> Any:
    return types.int64(cuda.threadIdx.x)


@device_function
def block() -> Any:
    return types.int64(cuda.blockIdx.x)


@device_function
def threads() -> Any:
    return types.int64(cuda.blockDim.x)


@device_function
def blocks() -> Any:
    return types.int64(cuda.gridDim.x)


@device_function
def sync_block() -> None:
    cuda.syncthreads()


@device_function
def fence() -> None:
    cuda.threadfence()


@device_function
def shuffle(value: Any, lane: int) -> Any:
    """The value that another lane gives. The whole warp must call this."""
    return cuda.shfl_sync(0xFFFFFFFF, value, lane)


@device_function
def low_word(value: Any) -> Any:
    """The low 32 bits, unsigned. Arithmetic that ends in this takes half the instructions."""
    return types.uint32(value)


def _for_a_constant(kind: Any, count: Any, generate: Any) -> Any:
    """Given None, Numba asks again with the count as a literal."""
    if not hasattr(count, "literal_value"):
        return None
    return types.CPointer(kind.instance_type)(kind, count), generate


@intrinsic
def shared(_: Any, kind: Any, count: Any) -> Any:
    """A pointer to a block's own memory, aligned for `load4`."""

    def generate(context: Any, builder: Any, signature: Any, _: Any) -> Any:
        element = context.get_data_type(kind.instance_type)
        array = ir.ArrayType(element, count.literal_value)
        memory = ir.GlobalVariable(builder.module, array, f"shared{next(_numbers)}", _SHARED_SPACE)
        memory.align, memory.linkage = 16, "internal"
        memory.initializer = ir.Constant(array, ir.Undefined)
        first = builder.bitcast(memory, element.as_pointer(_SHARED_SPACE))
        return builder.addrspacecast(first, element.as_pointer())

    return _for_a_constant(kind, count, generate)


@intrinsic
def launch_shared(_: Any, kind: Any) -> Any:
    """A pointer to as much of a block's own memory as the launch asks for."""

    def generate(context: Any, builder: Any, signature: Any, _: Any) -> Any:
        element = context.get_data_type(kind.instance_type)
        memory = ir.GlobalVariable(
            builder.module, ir.ArrayType(element, 0), "launch_shared", _SHARED_SPACE
        )
        memory.align, memory.linkage = 16, "external"
        first = builder.bitcast(memory, element.as_pointer(_SHARED_SPACE))
        return builder.addrspacecast(first, element.as_pointer())

    return types.CPointer(kind.instance_type)(kind), generate


@intrinsic
def registers(_: Any, kind: Any, count: Any) -> Any:
    """A pointer to a thread's own values. They stay in registers if all indices are constants."""

    def generate(context: Any, builder: Any, signature: Any, _: Any) -> Any:
        element = context.get_data_type(kind.instance_type)
        array = cgutils.alloca_once(builder, ir.ArrayType(element, count.literal_value))
        return builder.bitcast(array, element.as_pointer())

    return _for_a_constant(kind, count, generate)


@intrinsic
def pointer_at(_: Any, kind: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(signature.return_type))

    return types.CPointer(kind.instance_type)(kind, types.int64), generate


class _Bfloat16Pointer(types.Type):  # type: ignore[misc]
    """Its elements are float32 to a kernel: they are widened when read, and rounded when stored."""

    dtype = types.float32


BFLOAT16_POINTER = _Bfloat16Pointer("bfloat16*")


@register_model(_Bfloat16Pointer)
class _Bfloat16PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _I16.as_pointer())


@intrinsic
def bfloat16_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], _I16.as_pointer())

    return BFLOAT16_POINTER(types.int64), generate


def _widened(builder: Any, word: Any) -> list[Any]:
    """The two bfloat16 in 32 bits."""
    halves = builder.shl(word, _I32(16)), builder.and_(word, _I32(-1 << 16))
    return [builder.bitcast(half, _F32) for half in halves]


def _rounded_pair(builder: Any, low: Any, high: Any) -> Any:
    kind = ir.FunctionType(_I32, [_F32, _F32])
    return builder.call(ir.InlineAsm(kind, "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f"), [high, low])


@intrinsic
def _read_bfloat16(_: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.load(builder.gep(values[0], [values[1]]))
        return _widened(builder, builder.zext(bits, _I32))[0]

    return types.float32(pointer, types.int64), generate


@intrinsic
def _write_bfloat16(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        bits = builder.trunc(_rounded_pair(builder, values[2], values[2]), _I16)
        builder.store(bits, builder.gep(values[0], [values[1]]))

    return types.void(pointer, types.int64, types.float32), generate


@overload(operator.getitem)
def _getitem(pointer, index):  # type: ignore[no-untyped-def]
    if pointer == BFLOAT16_POINTER:
        return lambda pointer, index: _read_bfloat16(pointer, index)


@overload(operator.setitem)
def _setitem(pointer, index, value):  # type: ignore[no-untyped-def]
    if pointer == BFLOAT16_POINTER:
        return lambda pointer, index, value: _write_bfloat16(pointer, index, value)


def _vector_at(builder: Any, pointer: Any, index: Any, width: int) -> tuple[Any, int]:
    """A pointer to `width` elements, and its alignment. Those of bfloat16 go in pairs."""
    element = pointer.type.pointee
    vector = ir.VectorType(_I32, width // 2) if element == _I16 else ir.VectorType(element, width)
    bits = 64 if element == ir.DoubleType() else getattr(element, "width", 32)
    place = builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())
    return place, min(16, width * bits // 8)


def _loader(width: int) -> Callable[..., Any]:
    def load(_: Any, pointer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            place, alignment = _vector_at(builder, values[0], values[1], width)
            vector = builder.load(place, align=alignment)
            parts = [builder.extract_element(vector, _I32(at)) for at in range(vector.type.count)]
            if pointer == BFLOAT16_POINTER:
                parts = [half for word in parts for half in _widened(builder, word)]
            return context.make_tuple(builder, signature.return_type, parts)

        return types.UniTuple(pointer.dtype, width)(pointer, types.int64), generate

    return intrinsic(load)


# So many elements, in accesses of up to 16 bytes. Their address must be aligned to that.
load4, load8 = _loader(4), _loader(8)


@intrinsic
def store_vector(_: Any, pointer: Any, index: Any, elements: Any) -> Any:
    """Stores a tuple of four or eight, as `load4` and `load8` read them."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        place, alignment = _vector_at(builder, values[0], values[1], len(elements))
        given = zip(cgutils.unpack_tuple(builder, values[2]), elements, strict=True)
        parts = [context.cast(builder, value, kind, pointer.dtype) for value, kind in given]
        if pointer == BFLOAT16_POINTER:
            parts = [_rounded_pair(builder, *parts[at : at + 2]) for at in range(0, len(parts), 2)]
        vector = ir.Constant(place.type.pointee, ir.Undefined)
        for lane, value in enumerate(parts):
            vector = builder.insert_element(vector, value, _I32(lane))
        builder.store(vector, place, align=alignment)

    return types.void(pointer, types.int64, elements), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Starts to bring an element to the L2 cache, which takes no register to wait in."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I64])
        instruction = ir.InlineAsm(kind, "prefetch.L2 [$0];", "l", side_effect=True)
        builder.call(instruction, [builder.ptrtoint(builder.gep(values[0], [values[1]]), _I64)])

    return types.void(pointer, types.int64), generate


@intrinsic
def to_bfloat16(_: Any, value: Any) -> Any:
    """The float32 that a pointer to bfloat16 would give back."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _widened(builder, _rounded_pair(builder, values[0], values[0]))[0]

    return types.float32(types.float32), generate


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    """A float's bits, as a signed integer of its width."""
    kind = getattr(types, f"int{value.bitwidth}")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], ir.IntType(value.bitwidth))

    return kind(value), generate


@intrinsic
def rotate_word(_: Any, word: Any, bits: Any) -> Any:
    """Left, by 1 to 31 bits. Numba would widen the shifts, which then are not one instruction."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lower = builder.lshr(values[0], builder.sub(_I32(32), values[1]))
        return builder.or_(builder.shl(*values), lower)

    return types.uint32(types.uint32, types.uint32), generate


@intrinsic
def divide(_: Any, a: Any, b: Any) -> Any:
    """The quotient and remainder of two numbers, neither negative. It is quick for 32-bit ones."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        quotient = builder.udiv(*values)
        rest = builder.sub(values[0], builder.mul(quotient, values[1]))
        return context.make_tuple(builder, signature.return_type, [quotient, rest])

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), generate


@intrinsic
def scale_bits(_: Any, high: Any, low: Any, span: Any) -> Any:
    """128 bits, read as a fraction, times `span`. All count as unsigned."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        upper, lower, factor = (builder.zext(value, _I128) for value in values)
        carried = builder.lshr(builder.mul(lower, factor), _I128(64))
        whole = builder.add(builder.mul(upper, factor), carried)
        return builder.trunc(builder.lshr(whole, _I128(64)), _I64)

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def atomic_add(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """Add to an element of at least four bytes, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place, addend = builder.gep(values[0], [values[1]]), values[2]
        if isinstance(pointer.dtype, types.Integer):
            return builder.atomic_rmw("add", place, addend, "monotonic")
        bits = pointer.dtype.bitwidth
        register = "f" if bits == 32 else "d"
        instruction = ir.InlineAsm(
            ir.FunctionType(addend.type, [_I64, addend.type]),
            f"atom.add.f{bits} $0, [$1], $2;",
            f"={register},l,{register}",
            side_effect=True,
        )
        return builder.call(instruction, [builder.ptrtoint(place, _I64), addend])

    return pointer.dtype(pointer, types.int64, pointer.dtype), generate


@intrinsic
def compare_and_swap(_: Any, pointer: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set an int64 if it holds what is expected, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = builder.gep(values[0], [values[1]])
        return builder.extract_value(
            builder.cmpxchg(place, *values[2:], "monotonic", "monotonic"), 0
        )

    return types.int64(pointer, types.int64, types.int64, types.int64), generate


@intrinsic
def rounded(_: Any, value: Any) -> Any:
    """The same float. The compiler cannot fuse a product before this with a sum after it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        register, kind = "f" if value.bitwidth == 32 else "d", values[0].type
        instruction = ir.InlineAsm(
            ir.FunctionType(kind, [kind, kind]),
            f"add.rn.f{value.bitwidth} $0, $1, $2;",
            f"={register},{register},{register}",
        )
        return builder.call(instruction, [values[0], ir.Constant(kind, -0.0)])

    return value(value), generate
