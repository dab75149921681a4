"""Optimisers, clipping, and whole training steps."""

import torch
from torch.nn import functional

import hotgrad as hg

from ..cases import Case, entry
from ..operands import integers, nonzero, positive, real

STEPS = 2  # in each call


def optimizer_options(draw, name):
    options = {"lr": draw.pick(0.1, 0.03), "weight_decay": draw.pick(0.0, 0.05)}
    if name == "SGD":
        kinds = {}, {"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}
        return options | draw.pick(*kinds, {"momentum": 0.9})
    if name == "RMSprop":
        return options | {"alpha": 0.9, "momentum": draw.pick(0.0, 0.5), "centered": draw.chance()}
    return options | {"betas": draw.pick((0.9, 0.999), (0.5, 0.8)), "amsgrad": draw.chance()}


@entry("optim.SGD optim.Adam optim.AdamW optim.RMSprop", weight=3)
def optimizer(draw, name):
    """Gradients stay far from zero, where dividing by their size would magnify rounding errors."""
    name = name.removeprefix("optim.")
    options = optimizer_options(draw, name)
    if draw.chance(0.3):
        return sparse_steps(draw, name, options)
    draw.budget //= 2
    shapes = [draw.shape(0, 3) for _ in range(draw.integer(1, 4))]
    starts = [real(shape).make(draw.rng, draw.dtype, draw.integer(0, 999)) for shape in shapes]

    def ours():
        weights = [hg.Variable(start) for start in starts]
        stepper = getattr(hg.optim, name)(weights, **options)

        def steps(*gradients):
            for _ in range(STEPS):
                stepper.step(gradients)
            return [weight * 1 for weight in weights]

        return steps

    def theirs():
        weights = [torch.tensor(start.astype("float64")) for start in starts]
        stepper = getattr(torch.optim, name)(weights, **options)

        def steps(*gradients):
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            for _ in range(STEPS):
                stepper.step()
            return weights

        return steps

    gradients = [None if at and draw.chance(0.2) else nonzero(s) for at, s in enumerate(shapes)]
    return Case(ours, theirs, gradients, stateful=True)


def sparse_steps(draw, name, options):
    """PyTorch takes a dense step, and the rows that were not used then get their state back."""
    count, width = draw.sizes(2, draw.budget // 2)
    rows = draw.size(2 * count)
    start = real((rows, width)).make(draw.rng, draw.dtype, draw.integer(0, 999))

    def ours():
        table = hg.Variable(start)
        stepper = getattr(hg.optim, name)([table], **options)

        def step(ids, upstream):
            with hg.GradientTape() as tape:
                looked_up = hg.embedding(ids, table, sparse=True)
            stepper.step(tape.gradient(looked_up, [table], output_gradients=upstream))
            return table * 1

        return step

    def theirs():
        table = torch.tensor(start.astype("float64"))
        stepper = getattr(torch.optim, name)([table], **options)

        def step(ids, upstream):
            unused = ~torch.isin(torch.arange(rows), ids)
            earlier, moments = (
                table.clone(),
                {k: v.clone() for k, v in stepper.state[table].items()},
            )
            table.grad = torch.zeros_like(table).index_add(0, ids, upstream)
            stepper.step()
            table[unused] = earlier[unused]
            for key, moment in stepper.state[table].items():
                if key != "step":
                    moment[unused] = moments[key][unused] if moments else 0
            return table

        return step

    return Case(
        ours, theirs, [integers((count,), 0, rows), positive((count, width))], stateful=True
    )


@entry("optim.clip_by_global_norm", weight=2)
def clip_by_global_norm(draw, name):
    def reference(*gradients):
        # PyTorch's `sum` adds in pairs, and so is more accurate than its `norm`.
        norm = torch.cat([gradient.flatten() for gradient in gradients]).square().sum().sqrt()
        return [gradient * (limit / norm.clamp(min=limit)) for gradient in gradients], norm

    limit = draw.pick(0.25, 1e4)  # below and above any norm that is drawn
    gradients = [nonzero(draw.shape(may_be_empty=False)) for _ in range(draw.integer(1, 3))]
    return Case(lambda *g: hg.optim.clip_by_global_norm(g, limit), reference, gradients)


@entry("nn.Sequential", weight=2)
def training_steps(draw, name):
    """A small network's own Variables, under a tape and an optimiser."""
    rows, inputs, hidden, classes = (
        draw.size(60 if draw.budget < 10_000 else 200) for _ in range(4)
    )
    shapes = (hidden, inputs), (hidden,), (classes, hidden), (classes,)
    starts = [draw.rng.uniform(-1, 1, s).astype(draw.dtype) / s[-1] ** 0.5 for s in shapes]

    def network(nn):
        return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, classes))

    def ours():
        model = network(hg.nn).to(draw.dtype)
        model.load_state_dict(dict(zip(model.state_dict(), starts, strict=True)))
        stepper = hg.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def step(x, labels):
            with hg.GradientTape() as tape:
                loss = hg.softmax_cross_entropy(model(x), labels)
            stepper.step(tape.gradient(loss, stepper.params))
            return loss, [weight * 1 for weight in stepper.params]

        return step

    def theirs():
        model = network(torch.nn).double()
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, starts), strict=True)))
        stepper = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def step(x, labels):
            stepper.zero_grad()
            loss = functional.cross_entropy(model(x), labels)
            loss.backward()
            stepper.step()
            return loss, list(model.parameters())

        return step

    operands = [real((rows, inputs)), integers((rows,), 0, classes)]
    return Case(ours, theirs, operands, stateful=True)
