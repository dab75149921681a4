"""The loops of the formulas that need exp, log or the like. The build generates them from src/ops.

They are apart from the cheap ones because they are compiled with other flags.
"""
from libc.stdint cimport int64_t

from .block cimport Block
from ..simd.vectors cimport *

include "formula_loop.pxi"
include "../simd/vector_math.pxi"
include "hand_written.pxi"
include "generated_vectors.pxi"
include "generated_costly_loops.pxi"
