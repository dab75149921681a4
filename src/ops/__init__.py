"""The public ops. A file holds a family: the ops' records, rules and public functions.

Families that not every model uses are not listed here. `hotgrad` imports those on first use.
"""

# ruff: noqa: F403
from .linalg import contractions, matrix_products
from .linalg.contractions import *
from .linalg.matrix_products import *
from .math import arithmetic, logic, reductions, sorting, transcendental, variance
from .math.arithmetic import *
from .math.logic import *
from .math.reductions import *
from .math.sorting import *
from .math.transcendental import *
from .math.variance import *
from .nn import activations, losses, normalization
from .nn import dropout as noise
from .nn import embedding as lookup
from .nn.activations import *
from .nn.dropout import *
from .nn.embedding import *
from .nn.losses import *
from .nn.normalization import *
from .shape import creation, indexing, manipulation, updates
from .shape.creation import *
from .shape.indexing import *
from .shape.manipulation import *
from .shape.updates import *

__all__: list[str] = []
__all__ += activations.__all__
__all__ += contractions.__all__
__all__ += creation.__all__
__all__ += arithmetic.__all__
__all__ += indexing.__all__
__all__ += logic.__all__
__all__ += lookup.__all__
__all__ += losses.__all__
__all__ += matrix_products.__all__
__all__ += noise.__all__
__all__ += normalization.__all__
__all__ += reductions.__all__
__all__ += manipulation.__all__
__all__ += sorting.__all__
__all__ += variance.__all__
__all__ += transcendental.__all__
__all__ += updates.__all__
