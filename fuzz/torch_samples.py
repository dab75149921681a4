"""One call from PyTorch's operator database, run eagerly and on the backend.

Dynamo takes far longer than the check, so most calls go to the backend as a graph made here.
"""

import contextlib
from unittest import mock

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import hotgrad.torch
from hotgrad.interop.torch.aten_tracing import UntraceableError
from hotgrad.interop.torch.shape_plans import ShapePlans
from hotgrad.interop.torch.translation import translate_segment

SEED = 42  # which the database's random ops set for themselves
WAYS = {"planned": lambda *_: True, "unplanned": lambda *_: False}
SECOND = "second derivative"
ROUNDINGS = 32  # that a result may be off by, or 2 in bfloat16
# These draw hotgrad's own masks, so their values cannot be compared.
RANDOM = {"scaled_dot_product_attention"} | {
    f"{kind}dropout" for kind in ("", "feature_", "alpha_", "feature_alpha_")
}


def _floats(change):
    return lambda x: change(x) if x.is_floating_point() else x


def _integers(change):
    return lambda x: change(x) if x.dtype in (torch.int32, torch.int64) else x


VARIANTS = {
    "as given": lambda x: x,
    "times 100": _floats(lambda x: x * 100),
    "rounded": _floats(torch.round),
    "integers times 100": _integers(lambda x: x * 100),
    "integers negated": _integers(lambda x: -1 - x),
}


def _copy(x, values):
    """The values, with the strides of `x` where it has memory for each of its elements."""
    if x.layout != torch.strided or 0 in x.stride() or torch._debug_has_internal_overlap(x) == 1:
        return values.detach().clone()
    return values.new_empty_strided(x.shape, x.stride()).copy_(values)


@contextlib.contextmanager
def _with_empty_tensors_filled():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _weights(tensors, seed):
    draw = torch.Generator().manual_seed(seed)  # in sixteenths, which every dtype holds
    return [torch.randint(-16, 17, y.shape, generator=draw).to(y) / 16 for y in tensors]


def _second_derivatives(ends, sources):
    """Of the gradients, by the inputs and by the upstream gradients. An absent one is zero."""
    upstream = [g.requires_grad_() for g in _weights(ends, SEED)]
    gradients = torch.autograd.grad(ends, sources, upstream, allow_unused=True, create_graph=True)
    seen = {f"gradient {at} with a graph": g for at, g in enumerate(gradients)}
    seen = {what: g if g is None else g.detach() for what, g in seen.items()}
    pairs = zip(gradients, _weights(sources, SEED + 1), strict=True)
    terms = [(g * weight).sum() for g, weight in pairs if g is not None and g.requires_grad]
    leaves = sources + upstream
    found = torch.autograd.grad(terms, leaves, allow_unused=True) if terms else [None] * len(leaves)
    for at, (x, g) in enumerate(zip(leaves, found, strict=True)):
        seen[f"{SECOND} {at}"] = torch.zeros_like(x) if g is None else g
    return seen


def _observe(function, tensors, differentiate, is_taken=True):
    """What can be seen of a call, by name, or else the error that it raises.

    `differentiate` is the order of the derivatives to take: 0, 1 or 2.
    """
    inputs = [_copy(x, x) for x in tensors]
    sources = [x.requires_grad_() for x in inputs if differentiate and x.is_floating_point()]
    torch.default_generator.manual_seed(SEED)
    try:
        with _with_empty_tensors_filled():
            results = function(*inputs)
        seen = {f"result {at}": y for at, y in enumerate(results)}
        ends = [y for y in results if torch.is_tensor(y) and y.requires_grad]
        if ends:
            upstream, twice = _weights(ends, SEED), differentiate == 2
            if not is_taken:  # PyTorch's rounding may depend on the layout, which our clone sets
                upstream = list(map(_copy, ends, upstream))
            gradients = torch.autograd.grad(ends, sources, upstream, twice, allow_unused=True)
            seen |= {f"gradient {at}": g for at, g in enumerate(gradients)}
            seen |= _second_derivatives(ends, sources) if twice else {}
    except Exception as error:
        return error
    return seen | {f"input {at} afterwards": x for at, x in enumerate(inputs)}


def _description(x, with_strides):
    if not torch.is_tensor(x):
        return repr(x)
    strides = x.stride() if with_strides and x.layout == torch.strided else ()
    steps = [step for step, size in zip(strides, x.shape, strict=False) if size > 1 and x.numel()]
    return f"{x.dtype}{list(x.shape)}, strides {steps}, requires_grad={x.requires_grad}"


def _largest(tensors):
    sizes = [x.detach().double().abs().nan_to_num(0, 0, 0) for x in tensors if torch.is_tensor(x)]
    return max((x.max().item() for x in sizes if x.numel()), default=0)


def _within(ours, expected, dtype, scale):
    """For each element, whether it is the same, or only some roundings of `scale` away."""
    same = (ours == expected) | (ours.isnan() & expected.isnan())
    if not dtype.is_floating_point:
        return same
    bound = (2 if dtype == torch.bfloat16 else ROUNDINGS) * torch.finfo(dtype).eps * (scale + 1)
    return same | ((ours.double() - expected.double()).abs() <= bound)


class _Draws(TorchDispatchMode):
    """Notes whether eager PyTorch draws a mask."""

    seen = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= "bernoulli" in str(op)
        return op(*args, **(kwargs or {}))


class Sample:
    def __init__(self, op, given, dtype, is_elementwise):
        leaves, structure = tree_flatten((given.input, given.args, given.kwargs))
        places = [at for at, x in enumerate(leaves) if torch.is_tensor(x)]
        self.tensors = [leaves[at].detach() for at in places]
        if dtype is not None:
            self.tensors = [x.to(dtype) if x.is_floating_point() else x for x in self.tensors]
        self.is_elementwise, self.is_taken = is_elementwise, False

        def function(*tensors):
            filled = list(leaves)
            for at, x in zip(places, tensors, strict=True):
                filled[at] = x
            first, args, kwargs = tree_unflatten(filled, structure)
            # A view that is returned would be left to PyTorch, and so its rule would go unchecked.
            results = tree_leaves(op(first, *args, **kwargs))
            results = [y for y in results if y is not NotImplemented]  # no graph can return that
            return [y.clone() if torch.is_tensor(y) else y for y in results]

        self.function = function

    def _compiled(self, tensors, differentiate, explanation):
        """By way of a graph of one call, which is known to do nothing but run PyTorch's ops."""
        graph, mode = fx.Graph(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        inputs = [graph.placeholder(f"x{at}") for at in range(len(tensors))]
        graph.output(graph.call_function(self.function, tuple(inputs)))
        for node, x in zip(inputs, tensors, strict=True):
            x = _copy(x, x).requires_grad_(bool(differentiate) and x.is_floating_point())
            node.meta["example_value"] = mode.from_tensor(x)
        try:
            function, notes = translate_segment(fx.GraphModule({}, graph))
        except UntraceableError:
            return self.function
        for note in notes:
            explanation._note(*note)
        return function or self.function

    def differences(self, counts, through_dynamo, twice=False):
        """A line for each. It adds what it has checked to the counts.

        With `twice`, it checks second derivatives too, if eager PyTorch has them.
        """
        differentiate = isinstance(_observe(self.function, self.tensors, True), dict)
        if through_dynamo:
            torch.compiler.reset()
            compiled = torch.compile(self.function, backend=hotgrad.torch.backend)
            counts["samples through torch.compile"] += 1
        else:
            self.report = report = hotgrad.torch.Explanation()
            compiled = self._compiled(self.tensors, differentiate, report)
            self.is_taken = bool(report.on_hotgrad.keys() - {"clone"})
            counts.update({"samples": 1, "samples that hotgrad takes": self.is_taken})
        if twice and differentiate and self.is_taken:
            seen = _observe(self.function, self.tensors, 2)
            if isinstance(seen, dict) and f"{SECOND} 0" in seen:
                differentiate = 2
                counts["samples with second derivatives"] += not through_dynamo
        lines = []
        for variant in VARIANTS if self.is_taken else ["as given"]:
            change = VARIANTS[variant]
            tensors = [_copy(x, change(x)) for x in self.tensors]
            if variant != "as given" and not self._may_try(variant, tensors):
                continue
            eager = _observe(self.function, tensors, differentiate, self.is_taken)
            for way in WAYS if self.is_taken else ["planned"]:
                with mock.patch.object(ShapePlans, "is_worth_a_plan", WAYS[way]):
                    ours = _observe(compiled, tensors, differentiate, self.is_taken)
                counts["calls"] += 1
                if isinstance(eager, Exception):
                    counts["calls that must raise"] += 1
                    found = None if isinstance(ours, Exception) else f"no error, for {eager!r:.150}"
                elif isinstance(ours, Exception):
                    found = f"{ours!r:.300}"
                else:
                    found = self._first_difference(ours, eager, tensors, differentiate, counts)
                if found:
                    lines.append(f"{variant}, {way}{', compiled' * through_dynamo}: {found}")
        return lines

    def _may_try(self, variant, tensors):
        """Some of PyTorch's kernels crash on a bad index, so only hotgrad's ops are given one."""
        is_new = not all(map(torch.equal, tensors, self.tensors))
        return is_new and not (variant.startswith("integers") and self.report.in_pytorch)

    def _is_random(self, tensors):
        with _Draws() as draws:
            _observe(self.function, tensors, False)
        return draws.seen

    def _is_rounding(self, what, mine, eager, tensors, differentiate):
        """Whether terms that cancel explain a larger error, which must then vanish in float64.

        It may be as large as their roundings, or a few times eager PyTorch's own error.
        """
        if not mine.is_floating_point():
            return False
        wide = [_copy(x, _floats(torch.Tensor.double)(x)) for x in tensors]
        functions = self._compiled(wide, differentiate, hotgrad.torch.Explanation()), self.function
        ours, exact = (_observe(each, wide, differentiate)[what] for each in functions)
        theirs, terms = eager[what], _largest(tensors) * _largest(eager.values())
        if what.startswith(SECOND):
            terms *= max(_largest(tensors), 1) ** 2  # its terms have more factors, as in attention
            theirs = theirs.where(theirs.isfinite(), 0)
            mine, ours, exact = (x.where(eager[what].isfinite(), 0) for x in (mine, ours, exact))
        is_as_near = (mine - exact).abs() <= 4 * _largest([theirs - exact])
        is_small = (is_as_near & theirs.isfinite()) | _within(mine, theirs, theirs.dtype, terms)
        return is_small.all() and _within(ours, exact, torch.float32, _largest([exact])).all()

    def _first_difference(self, ours, eager, tensors, differentiate, counts):
        # After an op of PyTorch's, our own `clone` can only go by the strides that tracing gives.
        is_ours = not self.report.in_pytorch
        described = [
            {what: _description(x, is_ours and "result" in what) for what, x in each.items()}
            for each in (ours, eager)
        ]
        for what in (*eager, *ours):
            if described[0].get(what) != described[1].get(what):
                return f"{what} is {described[0].get(what)}, not {described[1].get(what)}"
        if RANDOM & self.report.on_hotgrad.keys() and self._is_random(tensors):
            counts["calls with a random mask, whose values are not compared"] += 1
            return None
        for what in (name for name, x in eager.items() if torch.is_tensor(x)):
            mine, theirs = (each[what].detach().to_dense() for each in (ours, eager))
            is_second = what.startswith(SECOND)
            if is_second:  # PyTorch's formulas multiply zero by infinity in places of their own
                mine, theirs = (x.where(theirs.isfinite(), 0) for x in (mine, theirs))
            if (mine == theirs).all():
                continue
            has_no_sums = self.is_elementwise and theirs.shape == eager["result 0"].shape
            has_no_sums &= not is_second and "with a graph" not in what
            scale = theirs.double().abs().nan_to_num(0, 0, 0) if has_no_sums else _largest([theirs])
            wrong = ~_within(mine, theirs, theirs.dtype, scale)
            if not wrong.any():
                continue
            if has_no_sums or not self._is_rounding(what, mine, eager, tensors, differentiate):
                first = f"{mine[wrong][0].item()}, not {theirs[wrong][0].item()}"
                return f"{what}: {wrong.sum()} of {wrong.numel()} elements differ, such as {first}"
            counts["results with terms that cancel, which agree in float64"] += 1
        return None
