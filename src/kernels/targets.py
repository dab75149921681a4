"""The table of targets that kernels are compiled for, and the choice among them.

The build runs this file to read the table, so it imports nothing from hotgrad.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple


class Target(NamedTuple):
    """One way to compile kernels.

    A target named after its instruction set builds every family. Any other builds one microkernel
    with more features. The plain targets build that family too, as its software model.
    """

    name: str
    isa: str  # as HOTGRAD_ISA spells it
    architecture: str  # as Meson spells it, or "any"
    features: tuple[str, ...] = ()  # that the processor needs, from system/cpu_features.h
    flags: tuple[str, ...] = ()  # for the C compiler
    microkernel: str = ""  # its family, in cpu/microkernels


_AVX512_FEATURES = ("avx2", "fma", "avx512f", "avx512dq", "avx512bw", "avx512vl")
_AVX512_FLAGS = (
    *("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
    "-mprefer-vector-width=512",
)
_BF16_FEATURES, _BF16_FLAGS = (*_AVX512_FEATURES, "avx512bf16"), (*_AVX512_FLAGS, "-mavx512bf16")
_AMX_FEATURES, _AMX_FLAGS = (*_BF16_FEATURES, "amx"), (*_BF16_FLAGS, "-mamx-tile", "-mamx-bf16")
_DOT_PAIRS, _AMX = "any_dtype_dot_pairs", "any_dtype_amx"

# From the least preferred to the most.
TARGETS = (
    Target("generic", "generic", "any"),
    Target("neon", "neon", "aarch64"),
    Target("neon_bf16", "neon", "aarch64", ("bf16",), ("-march=armv8.2-a+bf16",), _DOT_PAIRS),
    Target("avx2", "avx2", "x86_64", ("avx2", "fma"), ("-mavx2", "-mfma")),
    Target("avx512", "avx512", "x86_64", _AVX512_FEATURES, _AVX512_FLAGS),
    # AMX's software model with the real packing, so that benchmarks can time that without AMX.
    Target("amx_model", "avx512", "x86_64", _BF16_FEATURES, _BF16_FLAGS, _AMX),
    Target("avx512_bf16", "avx512", "x86_64", _BF16_FEATURES, _BF16_FLAGS, _DOT_PAIRS),
    Target("amx", "avx512", "x86_64", _AMX_FEATURES, _AMX_FLAGS, _AMX),
)

# HOTGRAD_ISA allows every instruction set that ranks no higher, on any architecture.
_RANKS = {"generic": 0, "neon": 1, "avx2": 1, "avx512": 2, "amx": 3}


def runnable(targets: Iterable[Target], has_feature: Callable[[str], bool]) -> list[Target]:
    """The targets whose every feature the processor has."""
    return [target for target in targets if all(map(has_feature, target.features))]


def allowed(targets: Iterable[Target], ceiling: str) -> list[Target]:
    """Those of the widest instruction set that a value of HOTGRAD_ISA allows, its own first."""
    ceiling = ceiling.strip().lower() or max(_RANKS, key=_RANKS.__getitem__)
    if ceiling not in _RANKS:
        raise ValueError(f"HOTGRAD_ISA must be one of {', '.join(_RANKS)}, not {ceiling!r}")
    found = [x for x in targets if _RANKS.get(x.name, _RANKS[x.isa]) <= _RANKS[ceiling]]
    if not found:
        raise ImportError(f"this build has no kernels for this processor at or below {ceiling}")
    return [target for target in found if target.isa == found[-1].isa]


if __name__ == "__main__":
    for row in TARGETS:
        print("|".join(field if isinstance(field, str) else " ".join(field) for field in row))
