"""Every public op. A file holds a family, with its derivative rules."""

from .activations import gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from .attending import attention
from .contractions import einsum, tensordot
from .creation import add_n, arange, eye, full, full_like, identity_n, linspace, one_hot, ones, ones_like, stop_gradient, zeros, zeros_like
from .elementwise import abs, add, astype, ceil, clip, cos, div_no_nan, divide, erf, exp, expm1, floor, floor_divide, log, log1p, logaddexp, maximum, minimum, multiply, negative, pow, reciprocal, remainder, round, rsqrt, sign, sin, sqrt, square, subtract, tanh
from .images import avg_pool2d, conv1d, conv2d, max_pool2d
from .indexing import argsort, scatter_add, sort, take, take_along_axis, top_k
from .logic import equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, logical_and, logical_not, logical_or, logical_xor, not_equal, where
from .lookup import embedding
from .losses import huber_loss, mse_loss, sigmoid_cross_entropy, softmax_cross_entropy
from .noise import dropout
from .normalization import batch_norm, layer_norm, rms_norm
from .products import bias_add, broadcast_mul, linear, matmul
from .reductions import all, any, argmax, argmin, cumulative_sum, logsumexp, max, mean, min, norm, prod, std, sum, var
from .shape import broadcast_to, concat, expand_dims, flip, moveaxis, pad, permute_dims, repeat, reshape, roll, split, squeeze, stack, swapaxes, tile, tril, triu, unstack

__all__ = ['abs', 'add', 'add_n', 'all', 'any', 'arange', 'argmax', 'argmin', 'argsort', 'astype', 'attention', 'avg_pool2d', 'batch_norm', 'bias_add', 'broadcast_mul', 'broadcast_to', 'ceil', 'clip', 'concat', 'conv1d', 'conv2d', 'cos', 'cumulative_sum', 'div_no_nan', 'divide', 'dropout', 'einsum', 'embedding', 'equal', 'erf', 'exp', 'expand_dims', 'expm1', 'eye', 'flip', 'floor', 'floor_divide', 'full', 'full_like', 'gelu', 'greater', 'greater_equal', 'huber_loss', 'identity_n', 'isfinite', 'isinf', 'isnan', 'layer_norm', 'leaky_relu', 'less', 'less_equal', 'linear', 'linspace', 'log', 'log1p', 'log_softmax', 'logaddexp', 'logical_and', 'logical_not', 'logical_or', 'logical_xor', 'logsumexp', 'matmul', 'max', 'max_pool2d', 'maximum', 'mean', 'min', 'minimum', 'moveaxis', 'mse_loss', 'multiply', 'negative', 'norm', 'not_equal', 'one_hot', 'ones', 'ones_like', 'pad', 'permute_dims', 'pow', 'prod', 'reciprocal', 'relu', 'remainder', 'repeat', 'reshape', 'rms_norm', 'roll', 'round', 'rsqrt', 'scatter_add', 'sigmoid', 'sigmoid_cross_entropy', 'sign', 'silu', 'sin', 'softmax', 'softmax_cross_entropy', 'softplus', 'sort', 'split', 'sqrt', 'square', 'squeeze', 'stack', 'std', 'stop_gradient', 'subtract', 'sum', 'swapaxes', 'take', 'take_along_axis', 'tanh', 'tensordot', 'tile', 'top_k', 'tril', 'triu', 'unstack', 'var', 'where', 'zeros', 'zeros_like']
