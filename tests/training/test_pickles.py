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
    everything = started(), later_additions(), everyday_layers(), SCHEDULES
    codes = pickletools.genops(pickle.dumps(everything, protocol=3))
    modules = {name.split()[0] for code, name, _ in codes if code.name == "GLOBAL"}
    ours = {module for module in modules if module.startswith("hotgrad")}
    assert ours == {"hotgrad", "hotgrad.nn", "hotgrad.optim", "hotgrad.devices"}


def test_a_pickle_of_the_first_release_still_resumes():
    """The file holds `started()`. Never write it again: users have files like it."""
    stored = pickle.loads((Path(__file__).with_name("data") / "version1.pickle").read_bytes())
    np.testing.assert_allclose(finish(*stored), finish(*started()), rtol=1e-5)


def later_additions():
    """The layers and optimisers that came with 0.2.0, a step into training."""
    hg.random.seed(0)
    convolutions = (
        nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(2, 2, 2),
    )
    norms = nn.GroupNorm(1, 2), nn.InstanceNorm2d(2), nn.Dropout2d(0.1), nn.Upsample(scale_factor=2)
    pools = nn.MaxPool2d(3, ceil_mode=True), nn.AdaptiveAvgPool2d(3), nn.Flatten(2)
    rows = nn.ConvTranspose1d(2, 2, 2), nn.MaxPool1d(2), nn.AvgPool1d(2, 1)
    activations = nn.PReLU(), nn.ELU(), nn.Hardswish(), nn.Mish(), nn.ReLU6()
    layers = nn.ModuleDict(
        {
            "images": nn.Sequential(*convolutions, *norms, *pools, *rows, *activations),
            "volumes": nn.Conv3d(1, 1, 1),
            "bags": nn.EmbeddingBag(4, 4),
            "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 1),
            "decoder": nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 4), 1),
            "losses": nn.ModuleList([nn.L1Loss(), nn.KLDivLoss(), nn.CosineSimilarity()]),
            "choice": nn.NLLLoss(),
        }
    )
    params = layers.to("float64").parameters()
    opt = optim.SGD(params, optim.one_cycle(0.1, 10))
    parts = layers, opt, optim.LBFGS(params, max_iter=2), optim.EMA(params, 0.5)
    train_additions(*parts)
    return parts


def train_additions(layers, opt, lbfgs, averages):
    def loss():
        hg.random.seed(1)
        x = layers["volumes"](np.sin(np.arange(72)).reshape(2, 1, 1, 6, 6))[:, 0]
        x = layers["images"](x) + layers["bags"]([[0, 1], [3, 3]])[:, None]
        x = hg.log_softmax(layers["decoder"](x, layers["encoder"](x))[:, 0])
        others = (each(x, np.full((2, 4), 0.25)).sum() for each in layers["losses"])
        return layers["choice"](x, [0, 2]) + sum(others)

    with hg.GradientTape() as tape:
        first = loss()
    opt.step(tape.gradient(first, opt.params))
    lbfgs.step(loss)
    averages.update()
    with averages.applied():
        return loss().item()


def test_a_pickle_of_what_the_second_release_added_still_resumes():
    """The file holds `later_additions()`. Never write it again either."""
    stored = (Path(__file__).with_name("data") / "version1-additions.pickle").read_bytes()
    expected = train_additions(*later_additions())
    np.testing.assert_allclose(train_additions(*pickle.loads(stored)), expected, rtol=1e-5)


def everyday_layers():
    """The layers and the scheduler that came with 0.3.0, and an EMA with its residuals."""
    hg.random.seed(0)
    weights = [0.5, 1.0, 2.0]
    layers = nn.ModuleDict(
        {
            "front": nn.Sequential(nn.GLU(), nn.AdaptiveAvgPool1d(3)),
            "rnn": nn.RNN(3, 2, nonlinearity="relu", bidirectional=True),
            "lstm": nn.LSTMCell(4, 3),
            "gru": nn.GRUCell(4, 3),
            "ctc": nn.CTCLoss(blank=1, zero_infinity=True),
            "losses": nn.ModuleList(
                [
                    *(nn.MSELoss(), nn.HuberLoss(delta=0.1), nn.SmoothL1Loss(beta=0.2)),
                    *(nn.BCELoss(weights), nn.BCEWithLogitsLoss(pos_weight=weights)),
                    nn.CrossEntropyLoss(weights, label_smoothing=0.1),
                ]
            ),
        }
    )
    params = layers.to("float64").parameters()
    scheduler = optim.ReduceLROnPlateau(optim.SGD(params, 0.1), "max", factor=0.5, patience=1)
    parts = layers, scheduler, optim.EMA(params, 0.9)
    train_everyday_layers(*parts)
    return parts


def train_everyday_layers(layers, scheduler, averages):
    def loss():
        x = layers["rnn"](layers["front"](np.sin(np.arange(80)).reshape(2, 4, 10)))[0]
        chances = hg.sigmoid(layers["gru"](x[:, 0], layers["lstm"](x[:, 1])[0]))
        others = (each(chances, np.eye(2, 3)) for each in layers["losses"])
        return layers["ctc"](hg.log_softmax(x), [[0, 2], [3, 0]], [4, 3], [2, 1]) + sum(others)

    for _ in range(4):
        with hg.GradientTape() as tape:
            value = loss()
        scheduler.optimizer.step(tape.gradient(value, scheduler.optimizer.params))
        scheduler.step(value)
        averages.update()
    with averages.applied():
        return loss().item(), *scheduler.get_last_lr()


def test_a_pickle_of_what_the_third_release_added_still_resumes():
    """The file holds `everyday_layers()`. Never write it again either."""
    stored = (Path(__file__).with_name("data") / "version1-everyday.pickle").read_bytes()
    expected = train_everyday_layers(*everyday_layers())
    np.testing.assert_allclose(train_everyday_layers(*pickle.loads(stored)), expected, rtol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(("schedule", "rates"), SCHEDULES)
def test_an_optimiser_carries_on_along_its_schedule(schedule, rates, clone):
    opt = optim.SGD([hg.Variable(0.0)], lr=schedule)
    for total in np.cumsum(rates):
        opt = clone(opt)
        opt.step([-1.0])
        assert opt.params[0].item() == pytest.approx(total)
    assert repr(eval(repr(opt.lr), vars(optim))) == repr(schedule)
