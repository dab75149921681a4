"""Random PyTorch programs, on the back end and eagerly.

They mix ops that hotgrad has with ops that it lacks, views, writes in place, `no_grad`, Functions,
hooks, `vmap`, checkpoints and a float that changes. So they try the cutting of a graph, where the
entries try single rules. Every tensor is a square matrix.
"""

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from hotgrad.torch import backend

from .accuracy import share_of_bound
from .draws import Draw

NAME = "torch_program"
# Dynamo fails on a float that it first reads inside a checkpoint, so it is read here.
OPENING = "def program(x, y, z, shift):", "weight = 0.5 + shift"
# Each keeps values near 1, and is smooth, so that rounding does not grow.
STATEMENTS = [
    "{new} = ({a} + {b}).tanh()",
    "{new} = {a} * {b}.sigmoid()",
    "{new} = {a} @ {b} / len({a})",
    "{new} = functional.linear({a}, {b}, {b}[0]).sin()",
    "{new} = functional.layer_norm({a}, {a}.shape[1:], eps=1.0)",
    "{new} = {a}.softmax(0) - {b}.mean(1, keepdim=True)",
    "{new} = torch.cat([{a}[:, :1], {b}[:, 1:]], 1)",
    "{new} = functional.mish({a}) / 2",
    "{new} = {a} + 1",
    "{new} = {b} * {a}[-1]",
    "{new} = {b} * (functional.linear(({a} + {b}[:1]).tanh(), {b})[1] / len({a})).sin()",
    "{new} = {a}.atan()",
    "{new} = {a}.roll(1, 0).erfc()",
    "{new} = {a}.t()",
    "{new} = {a}.view({a}.shape)",
    "{new} = {a}.clone()",
    "{new} = {a}.contiguous()",
    "{new} = {a}.to(torch.float64)",
    "{new} = functional.dropout({a}, 0.5, training=False)",
    "{new} = {a}.detach()",
    "{new} = {a}.data",
    "{new} = {b}; {a}.data.mul_(0.5)",
    "{new} = functional.pad((v := {a}[:, 1:]).as_strided(v.shape, v.stride()), (0, 1))",
    "{new} = torch.ones_like({a})",
    "{new} = {a}.mul_(0.5)",
    "{new} = {a}.add_({b}.cos())",
    "{new} = {a}; {new}[1:, 0].sub_(0.25)",
    "{new} = {a}; {new}[0] = {b}[1].sin()",
    "with torch.no_grad(): {new} = {a} * {b}.cos()",
    "with torch.no_grad(): {new} = {a}.mul_(0.75)",
    "{new} = {a} * weight + (1 - weight) * {b}",
    "{new} = {a}.add({b}.cos(), alpha=weight)",
    "{new} = Sloped.apply({a}, {b}.sin())",
    "{new} = Reversed.apply({a}) * {b}.sigmoid()",
    "{new} = {a} * {b}.cos(); v = {new}.sin(); hook({new}); {new} = {new} + v",
    "{new} = unknown({a})",
    "{new} = {b}; unknown_write({a})",
    "{new} = torch.vmap(lambda p, q: (p * q).tanh() + p.mean(), (0, 1))({a}, {b})",
    "{new} = torch.vmap(torch.func.grad(lambda p: p.sin().sum()))({a})",
    "{new} = checkpoint(lambda p, q: (p @ q / len(p)).tanh(), {a}, {b}, use_reentrant=False)",
    "{new} = checkpoint(lambda p: unknown(p.sin()) * weight, {a}, use_reentrant=False)",
]


class Sloped(torch.autograd.Function):
    """Its rule is not its derivative."""

    @staticmethod
    def forward(ctx, a, b):
        out = (a + b).tanh()
        ctx.save_for_backward(b, out * b)
        return out

    @staticmethod
    def backward(ctx, g):
        b, product = ctx.saved_tensors
        return g * b, g * product


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, g: -g)


def hook(x):
    if x.requires_grad:
        x.register_hook(torch.tanh)


@torch.compiler.allow_in_graph
def unknown(x):
    return x.cos()


@torch.compiler.allow_in_graph
def unknown_write(x):
    return x.mul_(0.5)


def _function(statements, results):
    source = "\n    ".join([*OPENING, *statements, "return " + ", ".join(results)])
    names = Sloped, Reversed, hook, unknown, unknown_write, checkpoint
    scope = {"torch": torch, "functional": torch.nn.functional} | {x.__name__: x for x in names}
    exec(source, scope)
    return source, scope["program"]


def _observed(program, arrays):
    """The results, the inputs afterwards, their gradients, and what a write to a result reaches."""
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays[:2]]
    inputs = leaves[0], leaves[1] * 1, torch.tensor(arrays[2])
    results = [*program(*inputs, float(arrays[0].mean())), *inputs]
    loss = sum((at * y).sin().sum() for at, y in enumerate(results, start=1))
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    before = [y.numpy(force=True).copy() for y in (*results, *gradients)]
    results[0].detach().add_(1)
    flags = np.array([y.requires_grad for y in results])
    return [*before, *(y.numpy(force=True) for y in results), flags]


def _valid_program(draw):
    """One whose every tensor eager PyTorch can differentiate, which rules out many a write."""
    while True:
        names, statements = ["x", "y", "z"], []
        for count in range(draw.integer(2, 9)):
            a, b = draw.pick(*names[-3:]), draw.pick(*names)
            names.append(f"t{count}")
            statements.append(draw.pick(*STATEMENTS).format(new=names[-1], a=a, b=b))
        try:
            _observed(_function(statements, names)[1], np.zeros((3, 2, 2)))
        except RuntimeError:
            continue
        return _function(statements, [names[-1], draw.pick(*names), draw.pick(*names)])


def check_program(seed):
    """Raise unless the back end agrees at two sizes. Give the largest share of the error bound."""
    draw, shares = Draw(NAME, seed), []
    source, program = _valid_program(draw)
    torch._dynamo.reset()
    compiled = torch.compile(program, backend=backend, dynamic=draw.pick(False, True))
    try:
        # With dynamic shapes, the second size runs without a plan, and then with one.
        for size in draw.integer(2, 9), *[draw.integer(10, 40)] * 2:
            arrays = draw.rng.uniform(-1, 1, (3, size, size))
            pairs = zip(_observed(compiled, arrays), _observed(program, arrays), strict=True)
            for at, pair in enumerate(pairs):
                shares.append(share_of_bound(f"result {at}", *pair, "float64", size * size, size))
    except Exception as error:
        error.add_note(source)
        raise
    return max(shares)
