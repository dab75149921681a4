"""The ops behind `arange`, `eye` and `tril`, which other ops' decompositions use too."""

import numpy as np

from ...core.dispatch import Op
from ...core.tensor import Tensor
from ...kernels.launchers.indexing import count_up, dense_diagonals, diagonals
from ..host import via_cpu

COUNT_UP = Op("arange", count_up, "", "count start step dtype", decomposition=via_cpu(count_up))
# These are one on the diagonals from `low` up to `high`. The first is a view of one vector.
_BAND = "rows columns low high dtype"
DIAGONALS = Op("diagonals", diagonals, "", _BAND, decomposition=via_cpu(diagonals))
EYE = Op("eye", dense_diagonals, "", _BAND, decomposition=via_cpu(dense_diagonals))


def positions(count: int) -> Tensor:
    """The int64 numbers from 0 up to `count`."""
    return COUNT_UP(count, 0, 1, np.dtype(np.int64))
