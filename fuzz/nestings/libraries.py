"""What a program's `m` stands for: hotgrad's transforms, or Python's own loops over PyTorch."""

import numpy as np
import torch

import hotgrad as hg

RAMP, WEIGHTS = np.array([0.3, -0.7, 0.5]), np.array([0.6, -0.3, 0.2])
VARIABLES = {"MATRIX": (3, 3), "TABLE": (3, 3), "EMBEDDINGS": (5, 3), "NARROW": (3,)}
seen_by_registered_op = []


def _noted_sine(x):
    seen_by_registered_op.append(x.copy())
    return np.sin(x)


_SINE = hg.register_op("noted_sine", _noted_sine, lambda inputs, _, g: g * hg.cos(inputs[0]))


class _Library:
    EDGE = 0.1234  # no value falls on it by design, as some do on 0

    def place(self, x):
        return (x[0] > self.EDGE) * 1 + (x[1] > self.EDGE) * 1

    def places(self, x):
        return (x > self.EDGE) * 2

    def mixed(self, rows):
        return self.sum(rows * self.WEIGHTS[: len(rows), None], 0)

    def called_twice(self, f, a, b):
        return (f(a) - f(b)) / 2

    def scan_pair(self, f, carry, xs, reverse):
        return self.scan(lambda pair, x: f(*pair, x), carry, xs, reverse)[0][0]

    def repeat(self, f, count, x):
        """It would never end for a count that has passed zero."""
        return self.while_loop(lambda v: v[0] != 0, lambda v: (v[0] - 1, f(v[1])), (count, x))[1]


class Hotgrad(_Library):
    def __init__(self, arrays):
        for name in """
            checkpoint cond cos function grad jacfwd jacrev sin sort sqrt stack sum tanh vmap
            while_loop
        """.split():
            setattr(self, name, getattr(hg, name))
        self.constant, self.registered = hg.stop_gradient, _SINE
        self.RAMP, self.WEIGHTS, self.ZEROS = map(hg.tensor, (RAMP, WEIGHTS, np.zeros(3)))
        for name, array in arrays.items():
            setattr(self, name, hg.Variable(array, dtype="bfloat16" if name == "NARROW" else None))

    def scan(self, f, carry, xs, reverse):
        return hg.scan(f, carry, xs, reverse=reverse)

    def vjp(self, f, x, upstream):
        return hg.vjp(f, x)[1](upstream)[0]

    def jvp(self, f, x, tangent):
        return hg.jvp(f, [x], [tangent])[1]

    def custom(self, f, a, b):
        def with_rule(a, b):
            y, by_a, by_b = f(a, b)
            return y, lambda g: (g * by_a, g * by_b)

        return hg.custom_gradient(with_rule)(a, b)

    def updated(self, x, places, values, way):
        return getattr(x.at[places], way)(values)

    def embedding(self, place):
        return hg.embedding(place, self.EMBEDDINGS, sparse=True)

    def widened(self, x):
        return x.astype("float64")

    def uniform(self):
        return hg.random.uniform(3, dtype="float64")

    def dropout(self, x):
        return hg.dropout(x, 0.25)


class _WithFactors(torch.autograd.Function):
    @staticmethod
    def forward(context, y, a, b, factors):
        context.factors = factors
        return y.clone()

    @staticmethod
    def backward(context, g):
        return None, *(g * factor for factor in context.factors), None


def _source(x):
    """The same values, as a tensor of its own to differentiate by."""
    return x + torch.zeros_like(x, requires_grad=True)


def pulled(y, x, upstream):
    found = None
    if y.requires_grad:
        (found,) = torch.autograd.grad(y, x, upstream, create_graph=True, allow_unused=True)
    return torch.zeros_like(x) if found is None else found


class InPython(_Library):
    """Only its random numbers are hotgrad's, which it draws one at a time."""

    def __init__(self, arrays):
        for name in "cos sin sqrt stack sum tanh".split():
            setattr(self, name, getattr(torch, name))
        self.constant = torch.detach
        self.checkpoint = self.function = self.widened = lambda x: x
        self.RAMP, self.WEIGHTS, self.ZEROS = map(torch.tensor, (RAMP, WEIGHTS, np.zeros(3)))
        for name, array in arrays.items():
            setattr(self, name, torch.tensor(array, requires_grad=True))
        self.seen_by_registered_op, self.rows_looked_up = [], set()
        self._seeds = []  # for each vmap under way, what seeds its examples' streams

    def vmap(self, f, axes):
        def mapped(*arguments):
            pairs = list(zip(arguments, axes if isinstance(axes, tuple) else [axes], strict=True))
            count, results, states = pairs[-1][0].shape[pairs[-1][1]], [], []
            for at in range(count):
                self._seeds.append((states, count, at))
                results.append(f(*(x if axis is None else x.select(axis, at) for x, axis in pairs)))
                self._seeds.pop()
            if states:
                hg.random.set_state(states[-1])
            return torch.stack(results)

        return mapped

    def _enter_streams(self):
        """At a vmap's first draw, its examples get their states from the stream around it."""
        for depth, seeds in enumerate(self._seeds):
            if seeds is not None:
                states, count, at = seeds
                if not states:
                    states += [*hg.random.randint((count, 2), high=2**62), hg.random.get_state()]
                hg.random.set_state(states[at])
                self._seeds[depth] = None

    def uniform(self):
        self._enter_streams()
        return torch.tensor(hg.random.uniform(3, dtype="float64").numpy())

    def dropout(self, x):
        return x * torch.tensor(hg.dropout(np.ones(3), 0.25).numpy())

    def scan(self, f, carry, xs, reverse):
        ys = [None] * len(xs)
        for at in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[at] = f(carry, xs[at])
        return carry, torch.stack(ys)

    def cond(self, condition, if_true, if_false, x):
        return if_true(x) if condition else if_false(x)

    def while_loop(self, keep_going, body, value):
        while keep_going(value):
            value = body(value)
        return value

    def vjp(self, f, x, upstream):
        return pulled(f(x := _source(x)), x, upstream)

    def grad(self, f):
        return lambda x: self.vjp(f, x, None)

    def jvp(self, f, x, tangent):
        """A gradient is linear in the upstream one, and its own gradient by that is the tangent."""
        upstream = _source(torch.zeros_like(y := f(x := _source(x))))
        return pulled(pulled(y, x, upstream), upstream, tangent)

    def jacrev(self, f):
        def jacobian(x):
            y = f(x := _source(x))
            return torch.stack([pulled(y, x, row) for row in torch.eye(3, dtype=torch.float64)])

        return jacobian

    jacfwd = jacrev

    def custom(self, f, a, b):
        y, *factors = f(a, b)
        return _WithFactors.apply(y.detach(), a, b, factors)

    def sort(self, x):
        return x.sort().values

    def updated(self, x, places, values, way):
        rows = list(x)
        for place, value in zip(places, values, strict=True) if places.ndim else [(places, values)]:
            old = rows[place]
            rows[place] = value if way == "set" else old + value if way == "add" else old * value
        return torch.stack(rows)

    def embedding(self, place):
        self.rows_looked_up.add(int(place))
        return self.EMBEDDINGS[place]

    def registered(self, x):
        self.seen_by_registered_op.append(x.numpy(force=True))
        return torch.sin(x)
