"""Arrays in every layout that the kernels promise to take."""

import numpy as np
from hypothesis import strategies as st

TOLERANCE = {"float32": 2e-6, "float64": 1e-14}


def _unaligned(array):
    twin = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    twin[...] = array
    return twin


def _stepped(array, step):
    return np.repeat(array, step, -1)[..., ::step]


WRITABLE = {
    "plain": lambda array: array,
    "fortran": np.asfortranarray,
    "transposed": lambda array: array.mT.copy().mT if array.ndim > 1 else array,
    "step 2": lambda array: _stepped(array, 2),
    "step 3": lambda array: _stepped(array, 3),
    "padded rows": lambda array: np.concatenate([array, array], -1)[..., : array.shape[-1]],
    "rows reversed": lambda array: array[::-1].copy()[::-1],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": _unaligned,
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}
LAYOUTS = WRITABLE | {
    "rows broadcast": lambda array: np.broadcast_to(array[:1], array.shape),
    "columns broadcast": lambda array: np.broadcast_to(array[..., :1], array.shape),
}

dtypes = st.sampled_from(list(TOLERANCE))
layouts = st.sampled_from(list(LAYOUTS))
out_layouts = st.sampled_from([None, *WRITABLE])
sizes = st.integers(0, 20) | st.integers(1, 140) | st.sampled_from([257, 330, 700])


def make(shape, dtype="float32", layout="plain", seed=0):
    array = np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)
    return LAYOUTS[layout](array) if array.ndim else array


def poisoned(shape, dtype, layout):
    """An `out` full of NaN, or None."""
    return layout and WRITABLE[layout if shape else "plain"](np.full(shape, np.nan, dtype))


def wide(array):
    return np.asarray(array, np.float64)


def assert_within(actual, expected, scale, dtype):
    """Each error is a few roundings of `scale`, the size of the terms behind that element."""
    assert isinstance(actual, np.ndarray)
    assert (actual.shape, actual.dtype.name) == (np.shape(expected), dtype)
    assert np.all(np.abs(actual - expected) <= TOLERANCE[dtype] * scale)
