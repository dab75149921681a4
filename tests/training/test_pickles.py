"""Pickles of tensors, layers and optimisers go on opening."""

import copy
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest

import hotgrad as hg
from hotgrad import nn, optim

# Each with its first four rates.
SCHEDULES = [
    (optim.cosine_decay(3.0, 2, final=1.0), [3, 2, 1, 1]),
    (optim.step_decay(4.0, 2, gamma=0.25), [4, 4, 1, 1]),
    (optim.warmup(3.0, 3), [1, 2, 3, 3]),
    (optim.warmup(optim.step_decay(2.0, 1, gamma=0.5), 2), [1, 2, 2, 1]),
]


def train(layers, optimizers, steps):
    image, (convolutions, table, recurrent, attention, head) = np.ones((2, 1, 1, 1)), layers
    image = image * np.sin(np.arange(72)).reshape(2, 1, 6, 6)
    for _ in range(steps):
        for opt in optimizers:
            with hg.GradientTape() as tape:
                x = convolutions(image).reshape(2, 4, 2) + table([[0, 1, 2, 3], [3, 3, 1, 0]])
                for layer in (*recurrent, attention):
                    x = layer(x)[0]
                loss = hg.softmax_cross_entropy(head(x), [0, 2])
            opt.step(tape.gradient(loss, opt.params))
    return loss.item()


def started():
    """Every kind of layer and optimiser, two steps into training."""
    hg.random.seed(0)
    images = nn.Conv2d(1, 2, 2, padding="same"), nn.BatchNorm2d(2), nn.MaxPool2d(2), hg.tanh
    smooth = nn.LeakyReLU(), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Tanh(), nn.Sigmoid()
    head = nn.LayerNorm(2), nn.Conv1d(4, 3, 1), nn.BatchNorm1d(3), nn.Flatten(), nn.RMSNorm(6)
    layers = nn.Module()
    layers.parts = [
        nn.Sequential(*images, nn.AvgPool2d(2, 1), nn.Dropout(0.1), nn.ReLU(), nn.Identity()),
        nn.Embedding(4, 2, padding_idx=0),
        [nn.LSTM(2, 1, bidirectional=True), nn.GRU(2, 2)],
        nn.MultiheadAttention(2, 1),
        nn.Sequential(*head, *smooth, nn.Linear(6, 3), nn.Softmax(), nn.LogSoftmax()),
    ]
    params = layers.to("float64").parameters()
    optimizers = [optim.SGD(params, momentum=0.9), optim.Adam(params, 0.01, eps=1e-4)]
    optimizers += [optim.AdamW(params, eps=1e-4), optim.RMSprop(params, eps=1e-4)]
    train(layers.parts, optimizers, 2)
    return layers, optimizers, hg.random.get_state(), params[0].device


def finish(layers, optimizers, random_state, device):
    hg.random.set_state(random_state)
    return train(layers.to(device).parts, optimizers, 3)


def test_a_pickle_names_only_public_modules():
    codes = pickletools.genops(pickle.dumps((started(), SCHEDULES), protocol=3))
    modules = {name.split()[0] for code, name, _ in codes if code.name == "GLOBAL"}
    ours = {module for module in modules if module.startswith("hotgrad")}
    assert ours == {"hotgrad", "hotgrad.nn", "hotgrad.optim", "hotgrad.devices"}


def test_a_pickle_of_the_first_release_still_resumes():
    """The file holds `started()`. Never write it again: users have files like it."""
    stored = pickle.loads((Path(__file__).with_name("data") / "version1.pickle").read_bytes())
    np.testing.assert_allclose(finish(*stored), finish(*started()), rtol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(("schedule", "rates"), SCHEDULES)
def test_an_optimiser_carries_on_along_its_schedule(schedule, rates, clone):
    opt = optim.SGD([hg.Variable(0.0)], lr=schedule)
    for total in np.cumsum(rates):
        opt = clone(opt)
        opt.step([-1.0])
        assert opt.params[0].item() == pytest.approx(total)
    assert repr(eval(repr(opt.lr), vars(optim))) == repr(schedule)
