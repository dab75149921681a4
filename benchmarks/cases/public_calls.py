"""One call of a row of `public_names.py`, in hotgrad, under `hg.function`, or in PyTorch."""

import importlib
import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..harness.timing import Case
from .data import normal
from .operands import DIFFERENTIABLE, SIZES, make_operand
from .public_names import FORWARD_ONLY, FUNCTIONS, LAYERS, OPTIMIZERS, UNTRACEABLE

ROWS = FUNCTIONS | LAYERS
NAMES = [*ROWS, *OPTIMIZERS]
RANDOM_SAMPLE = 300_000
FEWEST_DRAWS = 8  # dropout of whole channels makes few choices, even in a large image


def _leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in _leaves(part)]
    return [] if result is None else [result]


def _module_of(library):
    return importlib.import_module("torch" if library == "torch" else "hotgrad")


def _as_work(row, library, function, *operands):
    if library == "traced" and row not in UNTRACEABLE:
        function = _module_of(library).function(function)
    return partial(function, *operands)


def _layer(m, name, size):
    """The layer, with the same weights in both libraries, and those in the order of their names."""
    row = LAYERS[name]
    layer = getattr(m.nn, name.removeprefix("nn."))(*row.arguments(m.nn, size), **row.options)
    weights = [weight for _, weight in sorted(layer.named_parameters())]
    for seed, weight in enumerate(weights, start=30):
        value = m.tensor(normal(tuple(weight.shape), seed) / math.prod(weight.shape[1:]) ** 0.5)
        (weight.data.copy_ if m.__name__ == "torch" else weight.assign)(value)
    if name == "nn.MultiheadAttention":
        return partial(layer, need_weights=False), weights
    return layer, weights


@dataclass(frozen=True)
class Call(Case):
    """Of a function or a layer. `backward` adds the gradients of its floating-point results."""

    row: str
    size: str
    backward: bool

    @property
    def name(self):
        return f"{self.row}, {self.size}{', with gradients' * self.backward}"

    @property
    def tolerance(self):
        return 5e-2 if ROWS[self.row].random else 1e-3

    def prepare(self, library):
        m, row, size = _module_of(library), ROWS[self.row], SIZES[self.size]
        operands = [make_operand(name, size, m) for name in row.operands if name != "n"]
        if self.row in LAYERS:
            function, weights = _layer(m, self.row, size)
        else:
            function, weights = partial(getattr(row, m.__name__), m), []
        if "n" in row.operands:  # always the last, and no input of a trace
            function = partial(function, n=size)
        if library == "torch":
            for weight in weights:
                weight.requires_grad_(self.backward)
        if not self.backward:
            return _as_work(self.row, library, function, *operands)

        results = _leaves(function(*operands))
        chosen = [i for i, result in enumerate(results) if "float" in str(result.dtype)]
        upstream = [m.tensor(normal(tuple(results[i].shape), 40 + i)) for i in chosen]
        places = [i for i, name in enumerate(row.operands) if name in DIFFERENTIABLE]
        for i in places:
            x = operands[i]
            operands[i] = x.requires_grad_() if library == "torch" else m.Variable(x)
        sources = [*(operands[i] for i in places), *weights]

        def in_torch():
            results = _leaves(function(*operands))
            return results, m.autograd.grad([results[i] for i in chosen], sources, upstream)

        def in_hotgrad():
            with m.GradientTape() as tape:
                results = _leaves(function(*operands))
            return results, tape.gradient([results[i] for i in chosen], sources, upstream)

        return _as_work(self.row, library, in_torch if library == "torch" else in_hotgrad)

    def evidence(self, work):
        def arrays():
            return [np.asarray(x.detach() if hasattr(x, "grad_fn") else x) for x in _leaves(work())]

        work()  # so that a traced function's replay is what is compared
        if not ROWS[self.row].random:
            return arrays()
        # The streams differ, but their spread does not.
        count = FEWEST_DRAWS + RANDOM_SAMPLE // max(arrays()[-1].size, 300)
        return [np.std([arrays()[-1] for _ in range(count)], dtype=float)]


@dataclass(frozen=True)
class Update(Case):
    """An optimiser's step on a matrix and a few vectors."""

    row: str
    size: str
    tolerance = 1e-3

    @property
    def name(self):
        return f"{self.row}, {self.size}"

    def prepare(self, library):
        m, size = _module_of(library), SIZES[self.size]
        shapes = [size.shape, size.rows, size.columns, size.order]
        first, grads = ([m.tensor(normal(x, seed)) for x in shapes] for seed in (1, 2))
        build = _torch_step if library == "torch" else _hotgrad_step
        step = build(m, self.row.removeprefix("optim."), OPTIMIZERS[self.row], first, grads)
        return _as_work(self.row, library, step)

    def evidence(self, work):
        work()
        return [np.array(x.detach() if hasattr(x, "grad_fn") else x) for x in work()]


def _bowl(params, targets):
    return sum(((x - target) ** 4).mean() for x, target in zip(params, targets, strict=True))


def _hotgrad_step(hg, name, options, first, grads):
    """Returns the step. That returns tensors to compare, and none that would have to be copied."""
    params = list(map(hg.Variable, first))
    if name == "clip_by_global_norm":
        return lambda: hg.optim.clip_by_global_norm(grads, 1.0)[0]
    optimizer = getattr(hg.optim, name)(params, **options)

    def step():
        if name == "EMA":
            optimizer.update()
        elif name == "LBFGS":
            for x, value in zip(params, first, strict=True):
                x.assign(value)
            hg.optim.LBFGS(params, **options).step(lambda: _bowl(params, grads))
        else:
            optimizer.step(grads)
        return params[-1:]

    return step


def _torch_step(torch, name, options, first, grads):
    params = [x.clone().requires_grad_() for x in first]
    for x, grad in zip(params, grads, strict=True):
        x.grad = grad.clone()

    def clip():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        return [x.grad for x in params]

    def loss_and_gradients():
        loss = _bowl(params, grads)
        for x, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            x.grad = grad
        return loss

    def search():
        for x, value in zip(params, first, strict=True):
            x.data.copy_(value)
        torch.optim.LBFGS(params, **options).step(loss_and_gradients)

    if name == "clip_by_global_norm":
        return clip
    if name == "EMA":
        update = partial(torch.optim.swa_utils.get_ema_multi_avg_fn(**options), first, params, 1)
    elif name == "LBFGS":
        update = search
    else:
        fused = {} if name == "RMSprop" else {"fused": True}
        update = getattr(torch.optim, name)(params, **options, **fused).step

    def step():
        update()
        return params[-1:]

    return step


def cases_of(name):
    if name in OPTIMIZERS:
        return [Update(name, size) for size in SIZES]
    differentiable = name in LAYERS or DIFFERENTIABLE.keys() & ROWS[name].operands
    passes = [False, True] if differentiable and name not in FORWARD_ONLY else [False]
    return [Call(name, size, backward) for size in SIZES for backward in passes]
