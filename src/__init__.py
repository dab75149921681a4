"""Fast training on a CPU: Cython kernels under a light autodiff layer."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from . import _imports, _public, kernels
from . import ops as _ops
from .autodiff.gradient_tape import GradientTape
from .core.device import register_back_end as _register_back_end
from .core.placement import device
from .core.promotion import set_default_dtype
from .core.tensor import Tensor, Variable
from .kernels._config import get_config, show_config
from .kernels._version import VERSION as _VERSION
from .kernels.arrays.array import dtype_named as _dtype_named
from .kernels.arrays.buffers import empty_cache, memory_stats
from .kernels.system.threads import get_num_threads, set_num_threads
from .ops import *  # noqa: F403
from .ops import methods as _methods  # gives Tensor its operators
from .ops.conversion import asarray, from_dlpack, tensor
from .ops.precision import autocast

__version__ = _VERSION
_register_back_end("cuda", "hotgrad.devices._cuda")
_methods.install_namespace("hotgrad.array_api")

# These are imported on first use, which keeps `import hotgrad` short.
_LATER = {
    name: module
    for module, names in {
        **{module: module for module in "devices distributed linalg nn optim random".split()},
        "special": "special",
        "_checkpoints": "load save",
        "autodiff.anomaly": "detect_anomaly",
        "autodiff.checking": "check_gradients numerical_gradient",
        "core.containers": "register_structure",
        "autodiff.custom": "NOT_DIFFERENTIABLE custom_gradient register_op",
        "autodiff.recompute": "checkpoint",
        "autodiff.transforms": "grad hessian hvp jacfwd jacobian jacrev jvp value_and_grad vjp",
        "autodiff.mapping": "vmap",
        "control.flow": "cond scan while_loop",
        "interop.onnx.export": "export_onnx",
        "kernels.launchers.convolution": "set_convolution",
        "ops.shape.numpy_helpers": (
            "array_split atleast_2d cumprod diag diff hstack outer trace vstack"
        ),
        "ops.math.inverse_functions": "acos acosh asin asinh atan atan2 atanh",
        "ops.math.transcendental": "log2 log10",
        "ops.math.segments": "segment_max segment_sum",
        "ops.nn.convolution_variants": "conv3d conv_transpose1d conv_transpose2d",
        "ops.nn.group_norm": "group_norm",
        "ops.nn.attention": "attention",
        "ops.nn.convolution": "conv1d conv2d",
        "ops.nn.pooling": "avg_pool1d avg_pool2d max_pool1d max_pool2d",
        "ops.nn.linear_loss": "linear_cross_entropy",
        "ops.nn.resizing": "adaptive_avg_pool2d interpolate",
        "ops.nn.rotary": "rope",
        "ops.nn.similarities": "cosine_similarity normalize",
        "tracing": "function profile",
    }.items()
    for name in names.split()
}

if _TYPE_CHECKING:
    from . import devices, distributed, linalg, nn, optim, random, special
    from ._checkpoints import load, save
    from .autodiff.anomaly import detect_anomaly
    from .autodiff.checking import check_gradients, numerical_gradient
    from .autodiff.custom import NOT_DIFFERENTIABLE, custom_gradient, register_op
    from .autodiff.mapping import vmap
    from .autodiff.recompute import checkpoint
    from .autodiff.transforms import (
        grad,
        hessian,
        hvp,
        jacfwd,
        jacobian,
        jacrev,
        jvp,
        value_and_grad,
        vjp,
    )
    from .control.flow import cond, scan, while_loop
    from .core.containers import register_structure
    from .interop.onnx.export import export_onnx
    from .kernels.launchers.convolution import set_convolution
    from .ops.math.inverse_functions import (
        acos,
        acosh,
        asin,
        asinh,
        atan,
        atan2,
        atanh,
    )
    from .ops.math.segments import segment_max, segment_sum
    from .ops.math.transcendental import log2, log10
    from .ops.nn.attention import attention
    from .ops.nn.convolution import conv1d, conv2d
    from .ops.nn.convolution_variants import conv3d, conv_transpose1d, conv_transpose2d
    from .ops.nn.group_norm import group_norm
    from .ops.nn.linear_loss import linear_cross_entropy
    from .ops.nn.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
    from .ops.nn.resizing import adaptive_avg_pool2d, interpolate
    from .ops.nn.rotary import rope
    from .ops.nn.similarities import cosine_similarity, normalize
    from .ops.shape.numpy_helpers import (
        array_split,
        atleast_2d,
        cumprod,
        diag,
        diff,
        hstack,
        outer,
        trace,
        vstack,
    )
    from .tracing import function, profile

    # Not in `__all__`, since `from hotgrad import *` must not need ml_dtypes.
    bfloat16 = _dtype_named("bfloat16")
else:

    def __getattr__(name: str) -> object:
        if name == "bfloat16":
            return _dtype_named(name)
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _imports.import_late(f"{__name__}.{_LATER[name]}")
        globals()[name] = module if name == _LATER[name] else getattr(module, name)
        _public.claim(globals()[name], __name__)
        return globals()[name]


__all__ = [
    "NOT_DIFFERENTIABLE",
    "GradientTape",
    "Tensor",
    "Variable",
    "acos",
    "acosh",
    "adaptive_avg_pool2d",
    "array_split",
    "asarray",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "atleast_2d",
    "attention",
    "autocast",
    "avg_pool1d",
    "avg_pool2d",
    "check_gradients",
    "checkpoint",
    "cond",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cosine_similarity",
    "cumprod",
    "custom_gradient",
    "detect_anomaly",
    "device",
    "devices",
    "diag",
    "diff",
    "distributed",
    "empty_cache",
    "export_onnx",
    "from_dlpack",
    "function",
    "get_config",
    "get_num_threads",
    "grad",
    "group_norm",
    "hessian",
    "hstack",
    "hvp",
    "interpolate",
    "jacfwd",
    "jacobian",
    "jacrev",
    "jvp",
    "kernels",
    "linalg",
    "linear_cross_entropy",
    "load",
    "log2",
    "log10",
    "max_pool1d",
    "max_pool2d",
    "memory_stats",
    "nn",
    "normalize",
    "numerical_gradient",
    "optim",
    "outer",
    "profile",
    "random",
    "register_op",
    "register_structure",
    "rope",
    "save",
    "scan",
    "segment_max",
    "segment_sum",
    "set_convolution",
    "set_default_dtype",
    "set_num_threads",
    "show_config",
    "special",
    "tensor",
    "trace",
    "value_and_grad",
    "vjp",
    "vmap",
    "vstack",
    "while_loop",
]
__all__ += _ops.__all__
_public.publish(globals())
