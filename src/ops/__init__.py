"""The ops. A file holds a family: the ops' records, rules and public functions.

The names in a family's `__all__` become those of this package, and of `hotgrad`.
"""

# ruff: noqa: F401, F403
from .._public import export as _export
from .linalg.contractions import *
from .linalg.matrix_products import *
from .linalg.sparse_products import *
from .math.arithmetic import *
from .math.cumprod import *
from .math.inverse_functions import *
from .math.logic import *
from .math.nonfinite import *
from .math.reductions import *
from .math.sorting import *
from .math.transcendental import *
from .math.variance import *
from .nn.activations import *
from .nn.attention import *
from .nn.class_losses import *
from .nn.convolution import *
from .nn.convolution_variants import *
from .nn.ctc import *
from .nn.dropout import *
from .nn.embedding import *
from .nn.embedding_bag import *
from .nn.group_norm import *
from .nn.linear_loss import *
from .nn.losses import *
from .nn.normalization import *
from .nn.pooling import *
from .nn.resizing import *
from .nn.rotary import *
from .nn.similarities import *
from .nn.spectrogram import *
from .shape.creation import *
from .shape.diagonals import *
from .shape.indexing import *
from .shape.manipulation import *
from .shape.updates import *

# isort: split
# These have no names to export. They are imported so that a remote device finds their ops by name.
from .math import bitwise, error_functions, gamma_functions, moving_average
from .nn import fused_norms, recurrent

_export(globals())
