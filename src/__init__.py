"""Fast training on a CPU: Cython kernels under a light autodiff layer."""

import os as _os
import typing as _typing

from . import _imports, _other_names, _public
from .autodiff.anomaly import detect_anomaly as detect_anomaly
from .autodiff.checking import check_gradients as check_gradients
from .autodiff.checking import numerical_gradient as numerical_gradient
from .autodiff.custom import NOT_DIFFERENTIABLE as NOT_DIFFERENTIABLE
from .autodiff.custom import custom_gradient as custom_gradient
from .autodiff.custom import register_op as register_op
from .autodiff.gradient_tape import GradientTape as GradientTape
from .autodiff.mapping import vmap as vmap
from .autodiff.recompute import checkpoint as checkpoint
from .autodiff.transforms import grad as grad
from .autodiff.transforms import hessian as hessian
from .autodiff.transforms import hvp as hvp
from .autodiff.transforms import jacfwd as jacfwd
from .autodiff.transforms import jacobian as jacobian
from .autodiff.transforms import jacrev as jacrev
from .autodiff.transforms import jvp as jvp
from .autodiff.transforms import value_and_grad as value_and_grad
from .autodiff.transforms import vjp as vjp
from .core.containers import register_structure as register_structure
from .core.device import register_back_end as _register_back_end
from .core.placement import device as device
from .core.promotion import set_default_dtype as set_default_dtype
from .core.tensor import Tensor as Tensor
from .core.tensor import Variable as Variable
from .kernels._config import get_config as get_config
from .kernels._config import show_config as show_config
from .kernels._version import VERSION as _VERSION
from .kernels.arrays.array import dtype_named as _dtype_named
from .kernels.arrays.buffers import empty_cache as empty_cache
from .kernels.arrays.buffers import memory_stats as memory_stats
from .kernels.launchers.convolution import set_convolution as set_convolution
from .kernels.system.threads import get_num_threads as get_num_threads
from .kernels.system.threads import set_num_threads as set_num_threads
from .ops import *  # noqa: F403
from .ops import methods as _methods  # gives Tensor its operators
from .ops.conversion import asarray as asarray
from .ops.conversion import from_dlpack as from_dlpack
from .ops.conversion import tensor as tensor
from .ops.precision import autocast as autocast

float32, float64 = _dtype_named("float32"), _dtype_named("float64")
int32, int64, uint8 = _dtype_named("int32"), _dtype_named("int64"), _dtype_named("uint8")

__version__ = _VERSION
_register_back_end("cuda", "hotgrad.devices._cuda")
_methods.install_namespace("hotgrad.array_api")
_LAZY = _imports.names_in_stub(_os.path.join(_os.path.dirname(__file__), "_lazy.pyi"))

if _typing.TYPE_CHECKING:
    from ._lazy import *  # noqa: F403

    # Not in `__all__`: `from hotgrad import *` must not need ml_dtypes, or break `bool(x)`.
    bfloat16, bool = _dtype_named("bfloat16"), _dtype_named("bool")
else:

    def __getattr__(name: str) -> object:
        if name in ("bfloat16", "bool"):
            return _dtype_named(name)
        if name not in _LAZY:
            advice = f". Use {_other_names.INSTEAD[name]}" if name in _other_names.INSTEAD else ""
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}{advice}")
        module = _imports.import_late(f"{__name__}.{_LAZY[name] or name}")
        globals()[name] = getattr(module, name) if _LAZY[name] else module
        _public.claim(globals()[name], __name__)
        return globals()[name]


_public.publish(globals(), *_LAZY)
