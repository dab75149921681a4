"""Finding a kernel for this processor, giving it its settings, and calling it on arrays."""
cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t
from libc.string cimport memset

from .array cimport Array, address, checked_dtype, current_plan, numpy_dtype
from .._call cimport BFLOAT16, Call, KernelFunction, Layout, Settings, compute_dtype
from .._tuning cimport TINY_ELEMENTS
from ..system.threads cimport this_machine, thread_scratch

import os
from types import SimpleNamespace

from ..._imports import import_late
from ..targets import TARGETS, allowed, runnable
from .array import DTYPE_NAMES


cdef extern from "cpu_features.h":
    const char* HG_BUILT_TARGETS  # defined by the build
    int hg_has_feature(const char* name)

cdef enum:
    FEW_OPERANDS = 16

# Every field of the settings is one of these.
cdef union Word:
    int64_t integer
    double real

cdef dict SUFFIXES = {None: "", "float32": "_f32", "float64": "_f64"}


def has_feature(str name):
    """Whether this processor has a feature that the table of targets names."""
    cdef int answer = hg_has_feature(name.encode())
    if answer < 0:
        raise ValueError(f"{name!r} is not a known feature of this architecture")
    return answer > 0


cdef list usable = runnable(
    [target for target in TARGETS if target.name in HG_BUILT_TARGETS.decode().split()], has_feature
)
cdef list in_use = allowed(usable, os.environ.get("HOTGRAD_ISA", ""))
ISA = in_use[0].name


def available_isas():
    """The instruction sets that were built and that this processor runs, widest last."""
    return [target.name for target in usable if target.name == target.isa]


def microkernel_targets():
    """Those that were built for the instruction set in use and that may run here."""
    return in_use[1:]


def load_family(family, dtype=None, target=ISA):
    """A family's module for a dtype's name. One for a wider instruction set could crash."""
    return import_late(f"hotgrad.kernels.cpu._{family}_{target}{SUFFIXES[dtype]}")


cdef dict find_fields():
    """For each kernel's name, `(name, word, is real)` of each of its settings that is one number.

    Cython can turn a union into a dict of dicts. So each word is filled with its own number, and
    the value that a field then has tells where it lies.
    """
    cdef Settings probe
    cdef Word word
    cdef int64_t index, mark = <int64_t>1 << 62  # which a field of half a word would lose
    for index in range(sizeof(Settings) // sizeof(Word)):
        (<Word*>&probe)[index].integer = mark + index
    cdef dict members = probe, found = {}
    for kernel, values in members.items():
        fields = []
        for name, value in values.items():
            if type(value) is list:
                continue
            if type(value) is float:
                word.real = value
            else:
                word.integer = value
            if word.integer < mark:
                raise TypeError(f"{kernel}: the setting {name} is neither int64_t nor double")
            fields.append((name, word.integer - mark, type(value) is float))
        found[kernel] = tuple(fields)
    return found


cdef dict FIELDS = find_fields()


cdef int pack(Kernel kernel, dict given, Settings* settings) except -1:
    """Fill in a kernel's settings from keywords, which must be exactly its fields."""
    cdef Py_ssize_t index, taken = 0
    memset(settings, 0, sizeof(Settings))
    for name, index, is_real in kernel.fields:
        value = given.get(name)
        if value is None:
            continue
        if is_real:
            (<Word*>settings)[index].real = value
        else:
            (<Word*>settings)[index].integer = value
        taken += 1
    if not taken == len(given) == len(kernel.fields):
        expected = sorted([field[0] for field in kernel.fields])
        raise TypeError(f"{kernel.name}: the settings are {expected}, not {sorted(given)}")
    return 0


@cython.final
cdef class Kernel:
    """The entry `name` of a family's KERNELS table.

    Its settings are the member `name` of the union in `_settings.pxi`. A family named any_dtype_*
    has one module for all dtypes. If the kernel can fail,
    `explain(op_name, *fault)` makes the exception from the four numbers that it leaves. Only a
    kernel that `takes_bfloat16` is ever given that dtype, which its float32 module then serves.
    """

    def __init__(self, family, name, *, explain=None, takes_bfloat16=False):
        self.family, self.name, self.explain = family, name, explain
        self.takes_bfloat16 = takes_bfloat16
        self.fields = FIELDS.get(name, ())

    cdef KernelFunction load(self, str op_name, int dtype) except NULL:
        """Families are imported on first use, which keeps `import hotgrad` short."""
        name = None if self.family.startswith("any_dtype_") else DTYPE_NAMES[compute_dtype(dtype)]
        if name not in SUFFIXES or (dtype == BFLOAT16 and not self.takes_bfloat16):
            raise TypeError(f"{op_name}: expected float32 or float64, not {numpy_dtype(dtype)}")
        self.functions[dtype] = <KernelFunction><size_t>(
            load_family(self.family, name).KERNELS[self.name]
        )
        return self.functions[dtype]

    def __call__(self, *operands, op_name=None, dtype=None, **given):
        """Run on arrays (or None for an absent one), for `dtype` or else the first operand's."""
        cdef Settings settings
        pack(self, given, &settings)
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
    def settings(self):
        """The kernel's settings, as attributes."""
        cdef const Word* words = <Word*>&self.packed_settings
        cdef Py_ssize_t index
        values = {}
        for name, index, is_real in self.kernel.fields:
            if is_real:
                values[name] = words[index].real
            else:
                values[name] = words[index].integer
        return SimpleNamespace(**values)

    @property
    def parameters(self):
        """Those of a map's formula."""
        return self.packed_settings.map.parameters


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
        # A pass over a graph could hand a kernel an operand that the dispatch would have widened.
        for operand in () if kernel.takes_bfloat16 else operands:
            if operand is not None and (<Array>operand).layout.dtype == BFLOAT16:
                raise TypeError(f"{op_name}: the kernel {kernel.name} cannot read bfloat16")
        planned = Launch.__new__(Launch)
        planned.kernel, planned.op_name, planned.operands = kernel, op_name, operands
        planned.function = function
        if settings != NULL:
            planned.packed_settings = settings[0]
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
