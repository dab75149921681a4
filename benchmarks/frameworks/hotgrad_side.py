"""A training step in hotgrad."""

import hotgrad as hg

from ..cases.networks import initial_value
from . import hotgrad_networks


def _wrapped(function, traced, autocast):
    run = hg.function(function) if traced else function

    def under_autocast(*args):
        with hg.autocast():
            return run(*args)

    return under_autocast if autocast else run


def step_and_batch(model, device="cpu", wrap=lambda optimizer: optimizer):
    weights = {name: hg.Variable(hg.asarray(x).to(device)) for name, x in model.initial_weights()}
    parameters = list(weights.values())
    optimizer = wrap(getattr(hg.optim, model.optimizer)(parameters, lr=model.learning_rate))
    inputs, labels = (hg.tensor(x, device=device) for x in model.data())

    def step(inputs, labels):
        with hg.GradientTape() as tape:
            loss = model.loss(hg, weights, inputs, labels)
        optimizer.step(tape.gradient(loss, parameters))
        return loss

    return step, inputs, labels


def training_step(model, traced=False, autocast=False, **options):
    step, inputs, labels = step_and_batch(model, **options)
    run = _wrapped(step, traced, autocast)
    return lambda: run(inputs, labels).item()


def build(sizes):
    network = getattr(hotgrad_networks, type(sizes).__name__)(sizes)
    for name, parameter in network.named_parameters():
        parameter.assign(initial_value(name, parameter.shape))
    return network


def network_step(sizes, traced=False, autocast=False, device="cpu"):
    network = build(sizes).to(device)
    optimizer = hg.optim.Adam(network.parameters(), lr=sizes.learning_rate)
    inputs, labels = (hg.tensor(x, device=device) for x in sizes.data())

    def step(inputs, labels):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(hg.reshape(network(inputs), (labels.size, -1)), labels)
        optimizer.step(tape.gradient(loss, optimizer.params))
        return loss

    run = _wrapped(step, traced, autocast)
    return lambda: run(inputs, labels).item()


def inference(sizes, traced=False, autocast=False):
    network, images = build(sizes).eval(), hg.tensor(sizes.data()[0])
    run = _wrapped(network, traced, autocast)
    return lambda: run(images).numpy()


def sparse_step(table, ids):
    layer = hg.nn.Embedding(*table.shape, sparse=True)
    layer.weight.assign(table)
    optimizer, ids = hg.optim.Adam(layer.parameters()), hg.tensor(ids)

    def step():
        with hg.GradientTape() as tape:
            loss = hg.sum(hg.square(layer(ids)))
        optimizer.step(tape.gradient(loss, optimizer.params))
        return loss.item()

    return step
