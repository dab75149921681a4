"""Values of the wrong type, shape, layout or size, for any argument."""

import numpy as np
from hypothesis import strategies as st

import hotgrad as hg

CLEAR_ERRORS = TypeError, ValueError, IndexError, MemoryError, BufferError
ABSURD = [2**50, 2**62, 2**63, -(2**63), 10**30]


def containing_itself():
    looped = []
    looped += [looped, looped]
    return looped


def _array(shape, dtype, layout):
    values = (np.arange(np.prod(shape, dtype=int)) % 5 - 1).reshape(shape).astype(dtype)
    if layout == "tensor" and values.dtype.kind in "bif" and values.ndim <= 16:
        return hg.tensor(values)
    if layout == "broadcast":
        return np.broadcast_to(values, (2, *shape))
    return np.flip(values).T if layout == "reversed" and shape else values


_integers = st.integers(-4, 6) | st.sampled_from(ABSURD)
_arrays = st.builds(
    _array,
    st.lists(st.integers(0, 4), max_size=4).map(tuple) | st.just((1,) * 17),
    st.sampled_from("f4 f4 f8 >f8 f2 i8 i8 i1 u8 ? c8 U1 O".split()),
    st.sampled_from(["plain", "tensor", "tensor", "broadcast", "reversed"]),
)
_others = [
    *(None, True, 0.5, -1.5, 1e30, float("nan"), float("inf"), 1j, "", "mean", "float64", b"x"),
    *(..., slice(None, None, 0), slice(2**70), {}, {"a": 1}, {1}, [[1], [1, 2]], [None], len),
    object(),
]
values = st.one_of(
    _integers,
    _arrays,
    st.lists(_integers, max_size=3),
    st.lists(_integers, max_size=3).map(tuple),
    st.lists(_arrays, max_size=2),
    st.sampled_from(_others),
    st.builds(containing_itself),
)
