"""The loops of the cheap elementwise formulas on floats. The build generates them from src/ops."""
from libc.stdint cimport int64_t

from .block cimport Block
from ..simd.vectors cimport *

include "formula_loop.pxi"
include "../simd/vector_math.pxi"
include "hand_written.pxi"
include "generated_vectors.pxi"
include "generated_cheap_loops.pxi"
