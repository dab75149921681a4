"""The table of rules, each of which runs one of PyTorch's ATen ops on hotgrad's.

The modules of `rules/` fill it. A rule gives PyTorch's values, gradients and errors. It gets every
argument of the op's schema, in order, and must `require` what it does not cover. Its result is cast
to the dtype that PyTorch would give. `python -m fuzz.operator_database` checks the rules.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

from ...core.tensor import Tensor
from ...ops import stop_gradient
from ...ops.math.logic import CHECK_RANGE

# "result": its tensors are first cast to the result's dtype. "common": to the one that PyTorch
# promotes them to. "keyword": it is given the result's dtype as `dtype`.
Casting = Literal["result", "common", "keyword"] | None
# "floats": operands of one float dtype. "fractions": any that give a float. "numbers": any but
# booleans. "alike": any one dtype. Indices and masks do not count as operands.
Dtypes = Literal["floats", "fractions", "numbers", "alike", "any"]
_F = TypeVar("_F", bound=Callable[..., Any])


class AtenRule(NamedTuple):
    function: Callable[..., Any]
    dtype: Casting
    takes: Dtypes
    differentiable: bool  # False leaves a call that needs a gradient to PyTorch
    bfloat16: bool  # False where PyTorch refuses it, or rounds to it along the way


class Updated(NamedTuple):
    """The result of an op that also changes some of its arguments, by their places."""

    result: Tensor
    arguments: dict[int, Tensor]


RULES: dict[str, AtenRule] = {}

# PyTorch itself computes and differentiates these by way of other ops, and checks no value on the
# way. Any other decomposition may be right only for the forward pass, or only for valid inputs.
COMPOSITES = frozenset(
    """
    absolute adjoint arccos arccosh arcsin arcsinh arctan arctan2 arctanh atleast_1d atleast_2d
    atleast_3d broadcast_tensors broadcast_to cartesian_prod chunk clip column_stack concat
    concatenate conj_physical cross cumulative_trapezoid diag diagflat diff divide dsplit dstack
    einsum fft_fftshift fft_ifftshift fix fliplr flipud float_power frobenius_norm ger greater
    greater_equal hsplit hstack inner isreal kl_div kron l1_loss less less_equal linalg_diagonal
    linalg_matmul linalg_matrix_norm linalg_multi_dot linalg_norm linalg_vander linalg_vecdot mH mT
    matrix_H meshgrid moveaxis movedim multiply narrow negative not_equal numpy_T outer
    pairwise_distance positive ravel real reshape_as resolve_conj resolve_neg row_stack selu
    special_digamma special_erf special_erfc special_erfinv special_expit special_expm1
    special_gammaln special_log1p special_log_softmax special_logit special_logsumexp special_psi
    special_round special_softmax special_xlogy split std std_mean subtract sum_to_size swapaxes
    swapdims tensor_split tensordot tile trapezoid trapz triplet_margin_loss true_divide unflatten
    unsafe_chunk var var_mean view_as vsplit vstack
    """.split()
)


def rule(
    names: str,
    dtype: Casting = None,
    takes: Dtypes = "floats",
    *,
    differentiable: bool = True,
    bfloat16: bool = True,
) -> Callable[[_F], _F]:
    """Make a function the rule of these overloads, such as "sum sum.dim_IntList"."""

    def register(function: _F) -> _F:
        for name in names.split():
            assert name not in RULES, f"{name} has two rules"
            RULES[name] = AtenRule(function, dtype, takes, differentiable, bfloat16)
        return function

    return register


def require(condition: object, otherwise: str) -> None:
    """Unless the condition holds, leave the call to PyTorch. `otherwise` names what is refused."""
    if not condition:
        raise NotImplementedError(otherwise)


def require_range(x: Tensor, low: float, high: float) -> None:
    """At each run, unless all of `x` is in this range, leave the whole subgraph to PyTorch."""
    CHECK_RANGE(stop_gradient(x), low, high, "torch.compile", "PyTorch must run this call")
