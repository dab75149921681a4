"""A training step in hotgrad."""

import hotgrad as hg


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


def training_step(model, traced=False, **options):
    step, inputs, labels = step_and_batch(model, **options)
    run = hg.function(step) if traced else step
    return lambda: run(inputs, labels).item()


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
