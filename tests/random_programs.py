"""Seeded random programs, with shared subexpressions, views and broadcasts.

A `Program` runs on hotgrad (`program.run(hg, ...)`) or on PyTorch, whose spellings it knows.
"""

from dataclasses import dataclass

import numpy as np

import hotgrad as hg

MAX_SIZE = 200
MAX_MAGNITUDE = 50


def _either(ours, theirs):
    return lambda lib, *values: (ours if lib is hg else theirs)(lib, *values)


# Every step is smooth or has its kink at a value that random inputs do not produce.
_UNARY = {
    "tanh": lambda lib, x: lib.tanh(x),
    "sin": lambda lib, x: lib.sin(x),
    "sigmoid": lambda lib, x: lib.sigmoid(x),
    "erf": lambda lib, x: lib.erf(x),
    "exp": lambda lib, x: lib.exp(-lib.square(x)),
    "log": lambda lib, x: lib.log(1.5 + lib.cos(x)),
    "sqrt": lambda lib, x: lib.sqrt(x * x + 0.1),
    "relu": lambda lib, x: lib.relu(x + 0.123),
    "abs": lambda lib, x: abs(x - 0.321),
    "affine": lambda lib, x: 1 - 0.7 * x,
    "cube": lambda lib, x: x**3,
}
_BINARY = {
    "add": lambda lib, a, b: a + b,
    "subtract": lambda lib, a, b: a - b,
    "multiply": lambda lib, a, b: a * b,
    "divide": lambda lib, a, b: a / (2 + lib.sin(b)),
    "maximum": lambda lib, a, b: lib.maximum(a, b + 0.217),
    "logaddexp": lambda lib, a, b: lib.logaddexp(a, b),
    "where": lambda lib, a, b: lib.where(a > 0.137, a, b),
}
_PRODUCTS = {
    "matmul": lambda lib, a, b: a @ b,
    "matmul by a transpose": lambda lib, a, b: a @ b.mT,
    "concat": lambda lib, a, b: lib.concat([a, b, a]),
    "stack": lambda lib, a, b: lib.stack([a, b], -1),
}


def _along_an_axis(rng, shape):
    axis = int(rng.integers(len(shape)))
    keep = bool(rng.integers(2))
    order = tuple(rng.permutation(len(shape)).tolist())
    before = (slice(None),) * axis
    picks = rng.integers(shape[axis], size=3).tolist()
    part = slice(picks[0], None, int(rng.integers(1, 3)))
    return {
        "sum": lambda lib, x: x.sum(axis, keepdims=keep),
        "mean": lambda lib, x: x.mean(axis, keepdims=keep),
        "logsumexp": _either(
            lambda lib, x: lib.logsumexp(x, axis, keepdims=keep),
            lambda lib, x: lib.logsumexp(x, axis, keep),
        ),
        "softmax": lambda lib, x: lib.softmax(x, axis),
        "log_softmax": lambda lib, x: lib.log_softmax(x, axis),
        "cumulative_sum": lambda lib, x: x.cumsum(axis),
        "permute": _either(
            lambda lib, x: lib.permute_dims(x, order), lambda lib, x: x.permute(order)
        ),
        "flip": lambda lib, x: lib.flip(x, (axis,)),
        "roll": lambda lib, x: lib.roll(x, 1, axis),
        "slice": lambda lib, x: x[(*before, part)],
        "select": lambda lib, x: x[(*before, picks[0])],
        "gather": lambda lib, x: x[(*before, picks)],
        "new axis": lambda lib, x: x[(*before, None)],
        "reshape": lambda lib, x: x.reshape(shape[axis], -1),
        "broadcast": lambda lib, x: lib.broadcast_to(x, (2, *shape)),
    }


@dataclass
class Program:
    """`inputs` are float64 arrays. A step reads earlier values; `seeds` weigh some into a sum."""

    inputs: list
    steps: list
    seeds: dict

    def run(self, lib, *inputs):
        """Return the program's scalar result, on tensors of `lib`."""
        values = list(inputs)
        for _, step, reads in self.steps:
            values.append(step(lib, *(values[i] for i in reads)))
        return sum((values[i] * lib.asarray(seed)).sum() for i, seed in self.seeds.items())

    def value_and_gradients(self, *inputs):
        """Return the result and then its gradient by each input, as hotgrad tensors."""
        with hg.GradientTape() as tape:
            for tensor in inputs:
                tape.watch(tensor)
            result = self.run(hg, *inputs)
        return [result, *tape.gradient(result, list(inputs), unconnected="zero")]

    def __str__(self):
        first = len(self.inputs)
        lines = [f"v{i} = input{list(array.shape)}" for i, array in enumerate(self.inputs)]
        lines += [f"v{first + i} = {name}{reads}" for i, (name, _, reads) in enumerate(self.steps)]
        return "\n".join(lines)


def _candidates(rng, shape, other):
    """Return the steps that fit these shapes, and how many values they read."""
    kind = rng.choice(["unary", "axis", "binary", "product"], p=[0.2, 0.35, 0.3, 0.15])
    if kind == "axis" and shape:
        return _along_an_axis(rng, shape), 1
    if kind == "binary" and _broadcast(shape, other):
        return _BINARY, 2
    if kind == "product" and shape and other:
        batches = _broadcast(shape[:-2], other[:-2])
        fits = {
            "matmul": batches and shape[-1] == other[-min(2, len(other))],
            "matmul by a transpose": batches and len(other) > 1 and shape[-1] == other[-1],
            "concat": shape[1:] == other[1:],
            "stack": shape == other,
        }
        return {name: step for name, step in _PRODUCTS.items() if fits[name]}, 2
    return (_UNARY if kind == "unary" else {}), 1


def _broadcast(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def generate(seed, length=30):
    """Return the program of `length` steps that `seed` stands for."""
    rng = np.random.default_rng(seed)
    inputs = [rng.standard_normal(shape) for shape in [(3, 4), (4, 3), (4,), (2, 3, 1), ()]]
    values = [hg.tensor(array) for array in inputs]
    steps = []
    while len(steps) < length:
        recent = len(values) - min(int(rng.geometric(0.25)), len(values))
        reads = [recent, int(rng.integers(len(values)))]
        candidates, arity = _candidates(rng, *(values[i].shape for i in reads))
        if not candidates:
            continue
        name = str(rng.choice(list(candidates)))
        value = candidates[name](hg, *(values[i] for i in reads[:arity]))
        if value.size <= MAX_SIZE and np.abs(value.numpy()).max() < MAX_MAGNITUDE:
            values.append(value)
            steps.append((name, candidates[name], reads[:arity]))
    summed = sorted({len(values) - 1, *rng.integers(len(values), size=length // 3).tolist()})
    return Program(inputs, steps, {i: rng.standard_normal(values[i].shape) for i in summed})
