"""Optimisers, learning-rate schedules and gradient clipping."""

from .._public import publish as _publish
from ._averaging import EMA as EMA
from ._clipping import clip_by_global_norm as clip_by_global_norm
from ._lbfgs import LBFGS as LBFGS
from ._optimizer import Optimizer as Optimizer
from ._plateau import ReduceLROnPlateau as ReduceLROnPlateau
from ._rules import SGD as SGD
from ._rules import Adam as Adam
from ._rules import AdamW as AdamW
from ._rules import RMSprop as RMSprop
from ._schedules import cosine_decay as cosine_decay
from ._schedules import one_cycle as one_cycle
from ._schedules import step_decay as step_decay
from ._schedules import warmup as warmup

_publish(globals())
