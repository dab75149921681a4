"""Every public op. A file holds a family: the ops' records, rules and public functions."""

# ruff: noqa: F403
from . import (
    activations,
    attending,
    contractions,
    convolution_variants,
    creation,
    elementwise,
    group_norms,
    images,
    indexing,
    linear_loss,
    logic,
    lookup,
    losses,
    matrix_products,
    noise,
    normalization,
    pooling,
    reductions,
    resizing,
    rotary,
    shape,
    similarities,
    sorting,
    spreads,
    transcendental,
    updates,
)
from .activations import *
from .attending import *
from .contractions import *
from .convolution_variants import *
from .creation import *
from .elementwise import *
from .group_norms import *
from .images import *
from .indexing import *
from .linear_loss import *
from .logic import *
from .lookup import *
from .losses import *
from .matrix_products import *
from .noise import *
from .normalization import *
from .pooling import *
from .reductions import *
from .resizing import *
from .rotary import *
from .shape import *
from .similarities import *
from .sorting import *
from .spreads import *
from .transcendental import *
from .updates import *

__all__: list[str] = []
__all__ += activations.__all__
__all__ += attending.__all__
__all__ += contractions.__all__
__all__ += creation.__all__
__all__ += elementwise.__all__
__all__ += group_norms.__all__
__all__ += images.__all__
__all__ += indexing.__all__
__all__ += linear_loss.__all__
__all__ += logic.__all__
__all__ += lookup.__all__
__all__ += losses.__all__
__all__ += matrix_products.__all__
__all__ += convolution_variants.__all__
__all__ += noise.__all__
__all__ += normalization.__all__
__all__ += pooling.__all__
__all__ += reductions.__all__
__all__ += resizing.__all__
__all__ += rotary.__all__
__all__ += shape.__all__
__all__ += similarities.__all__
__all__ += sorting.__all__
__all__ += spreads.__all__
__all__ += transcendental.__all__
__all__ += updates.__all__
