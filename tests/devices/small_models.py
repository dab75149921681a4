"""Small models, and a loop that trains them on any device."""

import numpy as np

import hotgrad as hg
from hotgrad import nn

OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": lambda step: 0.1 / (1 + step), "momentum": 0.8, "nesterov": True}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.5, "amsgrad": True}),
    ("RMSprop", {"lr": 0.003, "centered": True, "momentum": 0.5}),
]


class _Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(5, 4), nn.LayerNorm(4)
        self.attention = nn.MultiheadAttention(4, 2)
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(0.25), nn.Flatten(), nn.Linear(12, 3))

    def forward(self, ids):
        x = self.tokens(ids)
        heads = hg.swapaxes(self.norm(x).reshape(-1, 3, 2, 2), 1, 2)
        x = x + hg.swapaxes(hg.attention(heads, heads, heads, causal=True), 1, 2).reshape(x.shape)
        return self.head(x + self.attention(x, x, x)[0])


def _convolutional():
    layers = nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.ReLU()
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))


# How to make each, and its inputs.
MODELS = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3)),
        lambda rng, rows: rng.standard_normal((rows, 5), np.float32),
    ),
    "sparse": (
        lambda: nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Flatten(), nn.Linear(4, 3)),
        lambda rng, rows: rng.integers(9, size=(rows, 2)),
    ),
    "cnn": (_convolutional, lambda rng, rows: rng.standard_normal((rows, 1, 4, 4), np.float32)),
    "transformer": (_Transformer, lambda rng, rows: rng.integers(5, size=(rows, 3))),
}


def made(name, seed=0):
    hg.random.seed(seed)
    return MODELS[name][0]()


def batches(name, count, rows=4):
    rng = np.random.default_rng(1)
    return [(MODELS[name][1](rng, rows), rng.integers(3, size=rows)) for _ in range(count)]


def training_step(model, opt, traced=False):
    def step(x, labels):
        with hg.GradientTape() as tape:
            loss = hg.softmax_cross_entropy(model(x), labels)
        opt.step(tape.gradient(loss, opt.params))
        return loss

    return hg.function(step) if traced else step


def weights(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


def trained(name, device="cpu", steps=3, traced=False, optimizer=OPTIMIZERS[1]):
    """The losses, read only at the end, and the weights."""
    model = made(name).to(device)
    opt = getattr(hg.optim, optimizer[0])(model.parameters(), **optimizer[1])
    step = training_step(model, opt, traced)
    losses = [step(*batch) for batch in batches(name, steps)]
    assert all(each.device == device for each in (*losses, *opt.params))
    return {"losses": np.array([loss.item() for loss in losses])} | weights(model)


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 2e-5, 2e-6, err_msg=name)


def check_training(name, device, **options):
    assert_same(trained(name, device, **options), trained(name, **options | {"traced": False}))
