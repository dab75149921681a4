"""A variant of every kernel, in each dtype and along each path that changes its code."""

import itertools

from hotgrad.kernels.cuda.common import formulas, tiles
from hotgrad.kernels.cuda.kernels import (
    chains,
    checks,
    convolution,
    ctc,
    delivery,
    depthwise,
    fused_norms,
    indexing,
    mapping,
    moving,
    nll,
    norms,
    optimizers,
    pooling,
    products,
    random,
    recurrent,
    reductions,
    rotary,
    softmax,
    sorting,
    variance,
)
from hotgrad.kernels.cuda.kernels.attention.forward import attend
from hotgrad.kernels.cuda.kernels.attention.gradient import attend_grad, upstream_terms
from hotgrad.kernels.cuda.kernels.attention.parts import tiling_for
from hotgrad.kernels.cuda.kernels.channels import gates, gradients, moments, normalizing
from hotgrad.kernels.cuda.language import with_bfloat16

FLOATS, BOTH = ("float32", "float64"), (False, True)
WIDTHS = 1, 4
# The places of the images among the parameters of some kernels.
_IMAGES = {
    "windowed": (0, 1),
    "filter_sums": (1, 2),
    "distance_sums": (1,),
    "channel_mix": (0, 1, 2),
    "gradient_pass": (0, 4, 5, 6, 7),
    "gate_sums": (4, 5),
}
PREDICATES = "truth equal not_equal less less_equal greater greater_equal logical_not is"


def formula(name, dtype, rank=1, width=1, out=None, make=chains.chain):
    """With more than one axis, the last operand is a broadcast row."""
    out = out or ("uint8" if name.startswith(tuple(PREDICATES.split())) else dtype)
    first, last = "uint8" if name == "where" else dtype, "dense" if rank == 1 else "rows"
    operands = (first, "dense"), (dtype, "single"), (dtype, last), (out, "dense")
    line = chains.Statement(name, dtype.replace("bfloat16", "float32"), ("x0", "x2", "x1"), out)
    operands = tuple(itertools.starmap(chains.Operand, operands))
    return make(chains.Chain(operands, (line,), ((3, "v0"),), rank, width))


def _each(make, *choices):
    return [make(*arguments) for arguments in itertools.product(*choices)]


def formulas_in(dtype):
    return [formula(name, dtype) for name in formulas.formulas_for(dtype)]


def _chain(dtype, count, width, make=chains.chain, is_huge=False):
    """Of so many arrays, each with steps of its own."""
    walks = itertools.cycle(["rows", "rows", "column", "strided"] if width > 1 else ["strided"])
    operands = tuple(chains.Operand(dtype, next(walks)) for _ in range(count))
    real = dtype.replace("bfloat16", "float32")
    lines = [chains.Statement("less", real, ("x3", "x1"), "uint8")]
    lines += [chains.Statement("where", real, ("v0", "x2", "x3"), dtype)]
    lines += [
        chains.Statement("multiply", real, (f"v{at - 3}", f"x{at}"), dtype)
        for at in range(4, count)
    ]
    return make(chains.Chain(operands, tuple(lines), ((0, f"v{count - 3}"),), 3, width, is_huge))


def elementwise_kernels(dtype):
    """Chains with as many arrays as each width allows."""
    words = 2 if dtype == "float64" else 1
    rules = "sgd nesterov adam adamw rmsprop".split()
    return [
        _chain(dtype, 40, 1),
        _chain(dtype, 24 // words, 4),
        _chain(dtype, 16 // words, 4, chains.chains),
        _chain(dtype, 5, 4, is_huge=True),
        *_each(formula, ["multiply"], [dtype], [1, 3, 17], WIDTHS),
        formula("cast", "int64", 2, 1, dtype),
        formula("cast", dtype, 1, 4, "int32"),
        mapping.transposing_copy(dtype, 2),
        *_each(optimizers.optimizer_step, rules, [dtype], [False]),
        *[
            with_bfloat16(_chain("bfloat16", 12, 8), *range(12)),
            _chain("bfloat16", 12, 8, chains.chains),
            formula("cast", "float32", 1, 8, "bfloat16", chains.chains),
            with_bfloat16(mapping.transposing_copy("float32", 2), 0),
            *_each(optimizers.optimizer_step, ["adam", "rmsprop"], ["float32"], [True]),
        ]
        * (dtype == "float32"),
    ]


def tiled_kernels(dtype):
    tiling, tilings = tiling_for(dtype), tiles.tilings(dtype)
    return [
        *_each(convolution.convolve, tilings, BOTH),
        *_each(convolution.weight_gradient, tilings, BOTH),
        attend(tiling, False),
        *_each(attend_grad, [tiling], BOTH, [False], [1 if dtype == "float64" else None]),
        *_each(products.tiled_product, tilings[1:], [True], [False]),
        *_each(products.tiled_product, tilings[:1], BOTH, BOTH),
    ]


def convolution_and_attention_in_bfloat16():
    tiling, largest = tiling_for("float32"), tiles.tilings("float32")[0]
    return [
        with_bfloat16(convolution.convolve(largest, True), 0, 4, 5),
        with_bfloat16(convolution.weight_gradient(largest, True), 1, 2),
        *(with_bfloat16(x, 0, 2, 3, 4) for x in _each(attend, [tiling], BOTH)),
        *(
            with_bfloat16(x, 0, 1, 2, 5, 6, 7)
            for x in _each(attend_grad, [tiling], BOTH, BOTH, [None])
        ),
    ]


def products_and_losses_in_bfloat16():
    classes = _each(softmax.softmax, ["classes"], ["float32"], ["int64"], BOTH, [8], BOTH)
    rest = _each(
        softmax.softmax, ["softmax", "probabilities"], *[["float32"]] * 2, BOTH, [8], [False]
    )
    steps = _each(recurrent.recurrent_step, ["float32"], [3, 4], [8], [True])
    steps_back = _each(recurrent.recurrent_step_grad, ["float32"], [3, 4], [8])
    return [
        with_bfloat16(products.tiled_product(tiles.tilings("float32")[0], True, False), 1, 2),
        *(with_bfloat16(x, 0, 1) for x in classes + rest),
        *(with_bfloat16(x, 0, 2, 5) for x in steps),
        *(with_bfloat16(x, 0, 1, 2, 7, 9, 10) for x in steps_back),
    ]


def row_kernels(dtype):
    shares = [fused_norms.Share(*x) for x in [(False, 4, 1), (True, 1, 8), (True, 4, 4)]]
    found = [
        *_each(fused_norms.held_norm, [dtype], shares, [True]),
        *_each(fused_norms.held_norm_grad, [dtype], shares, [3], [2]),
        *_each(reductions.first_extreme, [dtype], [False], BOTH, WIDTHS),
        *_each(rotary.rotation, [dtype], [3], WIDTHS, BOTH),
        ctc.check_alignments(),
        ctc.sum_alignments(dtype),
        ctc.share_alignments(dtype),
        nll.pick_labels(dtype),
    ]
    return found + (rows_in_bfloat16() if dtype == "float32" else [])


def rows_in_bfloat16():
    shares = [fused_norms.Share(True, 8, pieces) for pieces in (1, 4)]
    return [
        *[with_bfloat16(fused_norms.held_norm("float32", x, True), 0, 3) for x in shares],
        *[
            with_bfloat16(fused_norms.held_norm_grad("float32", x, 3, 2), 1, 6, 7, 8)
            for x in shares
        ],
        with_bfloat16(norms.normalization("float32", True, True, 8), 1, 2),
        with_bfloat16(norms.parameter_sums("float32", 8), 1, 2),
        with_bfloat16(indexing.indexed("gather", "float32", 8, 4), 0, 1),
        with_bfloat16(rotary.rotation("float32", 3, 8, False), 0, 1),
        with_bfloat16(reductions.reduction("sum", "float32", 1, 1, "kept", 8), 0, 1),
        with_bfloat16(reductions.reduction("sum", "float32", 1, 1, "reduced", 8), 1),
    ]


def image_kernels(dtype):
    everything, plain = (True,) * 5, (True, False, False, False, False)
    gated = True, False, False, True, True

    def each_kernel(width):
        return [
            *_each(pooling.windowed, ["filtered", "mean", "largest"], BOTH, [dtype], [width]),
            depthwise.filter_sums(dtype, width, 5),
            moments.distance_sums(dtype, width),
            normalizing.channel_mix(dtype, width, True, "relu", False),
            normalizing.channel_mix(dtype, width, False, "silu", True),
            gradients.gradient_pass(dtype, width, "sum and keep", everything, None),
            *_each(gradients.gradient_pass, [dtype], [width], ["sum", "finish"], [gated], ["silu"]),
            gradients.gradient_pass(dtype, width, "scale", plain, None),
            gates.gate_sums(dtype, width),
        ]

    finishing = [moments.finish_moments(dtype), gradients.finish_gradients(dtype)]
    found = [*each_kernel(1), *each_kernel(4), *finishing]
    if dtype == "float32":
        found += [with_bfloat16(x, *_IMAGES[x.name.partition("(")[0]]) for x in each_kernel(8)]
    return found


def other_kernels(dtype):
    return [
        *elementwise_kernels(dtype),
        *_each(upstream_terms, [dtype], [1, 4]),
        with_bfloat16(upstream_terms("float32", 8), 2, 3),
        convolution.zero_padding(4),
        with_bfloat16(convolution.zero_padding(8), 0),
        *image_kernels(dtype),
        *_each(
            reductions.reduction,
            "sum max min prod squares find".split(),
            [dtype],
            [1],
            [2],
            [""],
            [1],
        ),
        *_each(
            reductions.reduction, ["squares", "find"], [dtype], [1], [1], ["kept", "reduced"], [4]
        ),
        reductions.running_sum(dtype),
        *_each(softmax.softmax, ["softmax", "probabilities"], [dtype], [dtype], BOTH, [4], [False]),
        softmax.softmax("log_softmax", dtype, dtype, False, 4, False),
        softmax.softmax("logsumexp", dtype, dtype, False, 4, False),
        softmax.softmax("classes", dtype, "int64", False, 4, False),
        softmax.softmax("classes", dtype, "int32", True, 4, False),
        softmax.softmax("classes", dtype, "int64", True, 4, True),
        *_each(norms.normalization, [dtype], BOTH, BOTH, WIDTHS),
        *_each(norms.parameter_sums, [dtype], WIDTHS),
        *row_kernels(dtype),
        *_each(recurrent.recurrent_step, [dtype], [3, 4], WIDTHS, [False]),
        *_each(recurrent.recurrent_step_grad, [dtype], [3, 4], WIDTHS),
        sorting.sort_tiles(dtype),
        sorting.merge_runs(dtype, False),
        *_each(variance.spread_of_rows, [dtype], BOTH, WIDTHS, [32]),
        *_each(variance.finish, [dtype], [1], [2], BOTH),
        *_each(indexing.indexed, ["gather", "scatter"], [dtype], [1], [1, 4]),
        indexing.indexed("gather", dtype, 4, 4),
        indexing.count_up(dtype),
        *_each(random.random_reals, ["uniform", "normal", "dropout"], [dtype], WIDTHS),
        with_bfloat16(random.random_reals("dropout", "float32", 8), 0, 2),
    ]


def whole_number_kernels():
    return [
        *formulas_in("int64"),
        *_each(formula, ["add", "less", "where", "maximum"], ["int32", "uint8"]),
        *_each(
            reductions.reduction, ["sum", "max", "find"], ["int64", "uint8"], [2], [1], [""], [1]
        ),
        *_each(reductions.running_sum, ["int64", "uint8"]),
        *_each(products.integer_product, ["int64", "bool"], [2]),
        checks.within(),
        *_each(indexing.indexed, ["gather", "scatter", "wrap"], ["int64"], [1], [1]),
        indexing.indexed("gather", "uint8", 4, 4),
        indexing.indexed("scatter", "int32", 1, 4),
        *_each(sorting.sort_tiles, ["int64", "uint8"]),
        *_each(indexing.first_places, BOTH),
        delivery.deliver(),
        moving.move_all(),
        softmax.valid_labels(),
        indexing.count_up("int64"),
        random.random_integers(),
    ]
