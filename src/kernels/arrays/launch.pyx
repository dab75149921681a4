"""Choosing the instruction set, finding a kernel in it, and calling the kernel on arrays."""
cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memset

from .array cimport Array, address, checked_dtype, current_plan, numpy_dtype
from .._call cimport FLOAT32, FLOAT64, Call, KernelFunction, Layout, Settings
from ..system.platform cimport has_avx2, has_avx512
from ..system.threads cimport this_machine, thread_scratch

import os

from ..._imports import import_late


cdef extern from *:
    const char* HG_BUILT_TARGETS

cdef enum:
    FEW_OPERANDS = 16
    TINY_ELEMENTS = 4096  # a call this small is over before another thread could take the GIL

SUFFIXES = {FLOAT32: "_f32", FLOAT64: "_f64"}
cdef dict WIDTHS = {"generic": 0, "neon": 1, "avx2": 1, "avx512": 2}


def available_isas():
    """The instruction sets that were built and that this processor runs, widest last."""
    runs = {"avx2": has_avx2(), "avx512": has_avx512()}
    return [isa for isa in HG_BUILT_TARGETS.decode().split() if runs.get(isa, True)]


cdef str choose_isa():
    ceiling = os.environ.get("HOTGRAD_ISA", "").strip().lower() or "avx512"
    if ceiling not in WIDTHS:
        raise ValueError(f"HOTGRAD_ISA must be one of {', '.join(WIDTHS)}, not {ceiling!r}")
    allowed = [isa for isa in available_isas() if WIDTHS[isa] <= WIDTHS[ceiling]]
    if not allowed:
        raise ImportError(f"this build has no kernels for this processor at or below {ceiling}")
    return allowed.pop()


ISA = choose_isa()


def load_family(family, suffix=""):
    """Import a family's module for the chosen instruction set. A wider one could crash."""
    return import_late(f"hotgrad.kernels.cpu._{family}_{ISA}{suffix}")


@cython.final
cdef class Kernel:
    """The entry `name` of a family's KERNELS table.

    A family named plain_* has one module for all dtypes. If the kernel can fail,
    `explain(op_name, *fault)` makes the exception from the four numbers that it leaves.
    """

    def __init__(self, family, name, *, explain=None):
        self.family, self.name, self.explain = family, name, explain

    cdef KernelFunction load(self, str op_name, int dtype) except NULL:
        """Families are imported on first use, which keeps `import hotgrad` short."""
        suffix = "" if self.family.startswith("plain_") else SUFFIXES.get(dtype)
        if suffix is None:
            raise TypeError(f"{op_name}: expected float32 or float64, not {numpy_dtype(dtype)}")
        entry = load_family(self.family, suffix).KERNELS[self.name]
        self.functions[dtype] = <KernelFunction><size_t>entry
        return self.functions[dtype]

    def __call__(self, *operands, ints=(), reals=(), op_name=None, dtype=None):
        """Run on arrays (or None for an absent one), for `dtype` or else the first operand's."""
        cdef Settings settings
        cdef Py_ssize_t index
        memset(&settings, 0, sizeof(Settings))
        if len(ints) * sizeof(int64_t) > sizeof(settings.ints) or (
            len(reals) * sizeof(double) > sizeof(settings.reals)
        ):
            raise ValueError(f"{self.name}: too many settings")
        for index in range(len(ints)):
            settings.ints[index] = ints[index]
        for index in range(len(reals)):
            settings.reals[index] = reals[index]
        for operand in operands:
            if operand is not None and type(operand) is not Array:
                raise TypeError(f"{self.name}: kernels take arrays, not {type(operand).__name__}")
        code = (<Array?>operands[0]).layout.dtype if dtype is None else checked_dtype(dtype)
        launch(self, op_name or self.name, code, operands, &settings)

    cdef object error(self, str op_name, const int64_t* fault):
        return self.explain(op_name, fault[0], fault[1], fault[2], fault[3])


@cython.final
cdef class Launch:
    """A kernel call that was planned instead of run."""

    @property
    def ints(self):
        return self.settings.ints

    @property
    def reals(self):
        return self.settings.reals


cdef int launch(
    Kernel kernel, str op_name, int dtype, tuple operands, const Settings* settings
) except -1:
    """Run a kernel on arrays that the caller has checked and allocated."""
    cdef KernelFunction function = kernel.functions[dtype]
    cdef Launch planned
    if function == NULL:
        function = kernel.load(op_name, dtype)
    plan = current_plan()
    if plan is not None:
        planned = Launch.__new__(Launch)
        planned.kernel, planned.op_name, planned.operands = kernel, op_name, operands
        planned.function = function
        if settings != NULL:
            planned.settings = settings[0]
        plan.append(planned)
        return 0

    cdef void* few[2 * FEW_OPERANDS]
    cdef void** slots = few
    cdef Call call
    cdef Array array
    cdef bint tiny = True
    cdef int index, status
    call.count, call.settings = len(operands), settings
    call.machine, call.scratch = this_machine(), thread_scratch()
    if call.count > FEW_OPERANDS:
        slots = <void**>PyMem_Malloc(2 * call.count * sizeof(void*))
        if slots == NULL:
            raise MemoryError
    call.data, call.layouts = <char**>slots, <const Layout**>(slots + call.count)
    for index in range(call.count):
        array = <Array>operands[index]
        if array is None:
            call.data[index], call.layouts[index] = NULL, NULL
        else:
            call.data[index], call.layouts[index] = address(array), &array.layout
            tiny &= array.layout.size < TINY_ELEMENTS
    if tiny:
        status = function(&call)
    else:
        with nogil:
            status = function(&call)
    if slots != few:
        PyMem_Free(slots)
    if status:
        raise kernel.error(op_name, call.fault)
    return 0
