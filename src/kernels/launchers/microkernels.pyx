"""Which microkernel a product takes. `targets.py` lists them, and cpu/microkernels has them."""
cimport cython

from .._call cimport FLOAT32, FLOAT64, compute_dtype
from ..arrays.array cimport checked_dtype

from functools import cache

from ..arrays.launch import ISA, load_family, microkernel_targets
from ..targets import TARGETS

cdef str MODEL = " model"
cdef Microkernel plain_32 = None, plain_64 = None, forced = None, preferred = None


@cython.final
cdef class Microkernel:
    """The descriptor of a module, linked to the driver. Kernels take its address as a setting."""

    def __init__(self, name, module, dtype="float32"):
        self.name, self.address = name, module.DESCRIPTOR
        self.mr, self.nr, self.kr, self.column_unit, self.item_bytes, self.lanes = (
            load_family("products", dtype).link(self.address)
        )
        self.module, self.rounds = module, self.item_bytes == 2
        self.replaces_winograd = getattr(module, "REPLACES_WINOGRAD", False)
        if self.rounds:
            self.least_rows, self.least_columns, self.least_depth, self.least_work = (
                module.LEAST_SIZES
            )

    def packed_bytes(self, depth, columns):
        """The room that a matrix takes when it is packed as b."""
        depth, columns = depth + -depth % self.kr, columns + -columns % self.column_unit
        return depth * columns * self.item_bytes


cdef Microkernel plain_for(int dtype):
    global plain_32, plain_64
    if dtype == FLOAT64:
        if plain_64 is None:
            plain_64 = Microkernel("fma", load_family("fma", "float64"), "float64")
        return plain_64
    if plain_32 is None:
        plain_32 = Microkernel("fma", load_family("fma", "float32"))
    return plain_32


cdef Microkernel microkernel_for(
    int dtype, bint may_round, double rows, double columns, double depth
):
    """For sums of `dtype`. It rounds only where it may, and where that is faster."""
    cdef Microkernel best
    if forced is not None and dtype == FLOAT32 and (may_round or not forced.rounds):
        return forced
    if may_round and dtype == FLOAT32:
        best = rounding()
        if (
            best is not None and rows >= best.least_rows and columns >= best.least_columns
            and depth >= best.least_depth and rows * columns * depth >= best.least_work
        ):
            return best
    return plain_for(dtype)


def plain(dtype):
    """The microkernel that every processor has."""
    return plain_for(checked_dtype(dtype))


def choose(dtype, bint may_round, double rows, double columns, double depth):
    """The microkernel for products of this size."""
    return microkernel_for(compute_dtype(checked_dtype(dtype)), may_round, rows, columns, depth)


@cache
def _survey():
    """The microkernels that can run, the best first, and why any other cannot."""
    usable, obstacles = {}, []
    for target in reversed(microkernel_targets()):
        module = load_family(target.microkernel, None, target.name)
        if obstacle := getattr(module, "enable", lambda: None)():
            obstacles.append(obstacle)
        else:
            usable[target.name] = Microkernel(target.name, module)
    fast = [kernel for kernel in usable.values() if kernel.module.IS_FAST]
    return usable, fast[0] if fast else None, obstacles


def rounding():
    """The best microkernel that multiplies bfloat16 faster than float32 here, or None."""
    return preferred or _survey()[1]


def describe():
    """What autocast would use, and why nothing better."""
    best, obstacles = rounding(), _survey()[2]
    if best is None and not obstacles:
        obstacles = [f"{ISA} has no fast bfloat16 instructions on this processor"]
    return ", since ".join([best.name if best else "nothing", *obstacles[:1]])


def available():
    """For tests: the names of those that this processor runs, and of every software model."""
    models = {target.microkernel.removeprefix("any_dtype_") + MODEL for target in TARGETS}
    return list(_survey()[0]) + sorted(models - {MODEL})


@cache
def load(str name):
    if name.endswith(MODEL):
        return Microkernel(name, load_family("any_dtype_" + name.removesuffix(MODEL), None, ISA))
    return _survey()[0][name]


def force(kernel):
    """For tests: use this one, or the one of this name, at any size where its precision is allowed.

    None ends that.
    """
    global forced
    forced = load(kernel) if isinstance(kernel, str) else kernel


def prefer(name):
    """For tests and benchmarks: choose as if this one were the processor's best. None ends that."""
    global preferred
    preferred = name and load(name)
