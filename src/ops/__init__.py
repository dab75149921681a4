"""The public ops. A file holds a family: the ops' records, rules and public functions.

Families that not every model uses are not listed here. `hotgrad` imports those on first use.
"""

# ruff: noqa: F403
from . import (
    activations,
    contractions,
    creation,
    elementwise,
    indexing,
    logic,
    lookup,
    losses,
    matrix_products,
    noise,
    normalization,
    reductions,
    shape,
    sorting,
    spreads,
    transcendental,
    updates,
)
from .activations import *
from .contractions import *
from .creation import *
from .elementwise import *
from .indexing import *
from .logic import *
from .lookup import *
from .losses import *
from .matrix_products import *
from .noise import *
from .normalization import *
from .reductions import *
from .shape import *
from .sorting import *
from .spreads import *
from .transcendental import *
from .updates import *

__all__: list[str] = []
__all__ += activations.__all__
__all__ += contractions.__all__
__all__ += creation.__all__
__all__ += elementwise.__all__
__all__ += indexing.__all__
__all__ += logic.__all__
__all__ += lookup.__all__
__all__ += losses.__all__
__all__ += matrix_products.__all__
__all__ += noise.__all__
__all__ += normalization.__all__
__all__ += reductions.__all__
__all__ += shape.__all__
__all__ += sorting.__all__
__all__ += spreads.__all__
__all__ += transcendental.__all__
__all__ += updates.__all__
