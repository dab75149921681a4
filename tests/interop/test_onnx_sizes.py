"""A model with free axes is right at every size, and fails where its function does."""

import logging
import operator
import random

import numpy as np
import pytest
from onnx_running import RUNTIME_ERRORS, assert_agrees, load

import hotgrad as hg
from hotgrad import nn

LENGTH = {"x": {1: "length"}}
SIZES = [(1, 1), (1, 5), (2, 2), (2, 7), (3, 1), (4, 4), (7, 3), (8, 12), (9, 13), (16, 2), (0, 3)]
TABLE = hg.tensor(np.arange(48, dtype=np.float32).reshape(12, 4) / 9)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def causal_by_hand(x):
    batch, length, _ = x.shape
    heads = x.reshape(batch, length, 2, -1).swapaxes(1, 2)
    scores = hg.where(hg.tril(hg.ones((length, length), bool)), heads @ heads.mT, -np.inf)
    return (hg.softmax(scores) @ heads).swapaxes(1, 2).reshape(batch, length, -1)


def at_most_five(x):
    assert isinstance(x.shape[1], int)
    if x.shape[1] > 5:
        raise ValueError(f"{x.shape[1]} is too long")
    return x


def layer(module, **options):
    return lambda x: module.eval()(x, **options)


RIGHT = {
    "pairs": lambda x: x[: len(x) // 2 * 2],
    "first eight": lambda x: (x[:8].sum(0), x[:8].mean(0)),
    "roll": lambda x: (hg.roll(x, 3, 0), hg.roll(x, -5, 1)),
    "last four": lambda x: x[-4:],
    "backwards": lambda x: (x[:, -10::-1], x[::-2, 5:1:-1], x[:, :, -10::-1]),
    "shifted": lambda x: (x[:, 1:] - x[:, :-1], hg.concat([x[1:], x[:1]])),
    "third": lambda x: x[2],
    "divided": lambda x: (x / len(x), x.shape[1] - x, x * (len(x) % 3), x.var((0, 1))),
    "positions": lambda x: x + TABLE[: x.shape[1]],
    "looked up": lambda x: x + hg.embedding(hg.arange(x.shape[1]), TABLE),
    "last of each": lambda x: x[hg.arange(len(x)), x.shape[1] - 1],
    "class token": lambda x: hg.concat([hg.broadcast_to(TABLE[:1], (len(x), 1, 4)), x], 1),
    "tiled token": lambda x: hg.concat([hg.tile(TABLE[0], (len(x), 1, 1)), x], 1),
    "tiled rows": lambda x: (hg.tile(TABLE[:2], (len(x), 1)), hg.tile(x, (2, x.shape[1], 1))),
    "differences": lambda x: (hg.diff(x, axis=0), hg.diff(x, 2, axis=1)),
    "guidance": lambda x: operator.sub(*hg.split(hg.concat([x, hg.tanh(x)]), 2)),
    "halves": lambda x: hg.split(x, 2, axis=1),
    "padded to four": lambda x: hg.pad(x, [(0, 0), (0, -x.shape[1] % 4), (0, 0)]),
    "in pairs": lambda x: x.reshape(len(x), -1, 8),
    "flat": lambda x: x.reshape(-1, 4).T.flatten(),
    "causal by hand": causal_by_hand,
    "causal": lambda x: hg.attention(*[hg.rope(x, hg.arange(x.shape[1]))] * 3, causal=True),
    "masked": lambda x: hg.attention(*[x[:, None]] * 3, mask=x[:, None, None, :, 0] > 0),
    "own check": at_most_five,
    "encoder": layer(nn.TransformerEncoderLayer(4, 2, 8), is_causal=True),
    "weights": layer(nn.MultiheadAttention(4, 2), need_weights=True),
    "gru": layer(nn.GRU(4, 3, bidirectional=True)),
    "strided": lambda x: hg.max_pool1d(hg.conv1d(x.mT, TABLE.reshape(4, 4, 3), stride=2), 2),
    "gradient": hg.grad(lambda x: hg.tanh(x @ TABLE.T).mean()),
    "gradient of a bias": lambda x: hg.grad(lambda b: hg.tanh(x + b).sum())(TABLE[0]),
    "cache": lambda x: hg.attention(x[:, -1:], x, x, causal=True, query_offset=x.shape[1]),
    "compared": lambda x: (hg.arange(len(x)) == len(x) - 1, x.shape[1] > hg.arange(3)),
    "empty parts": lambda x: (x[1:].sum(0), x[:, 1:].mT @ x[:, 1:], hg.layer_norm(x[1:])),
    "vmap": hg.vmap(lambda row: row * row.sum(0)),
    "vmap of views": hg.vmap(lambda column: column[1:].reshape(-1), 1),
    "scan": lambda x: hg.scan(lambda c, row: (hg.tanh(c + row), c.sum(1)), x, TABLE[:3]),
    "cond on a constant": lambda x: hg.cond(TABLE[0, 0] > 0, hg.sin, hg.cos, x),
    "traced": hg.function(lambda x: x.reshape(len(x), -1) * 2),
}


@pytest.mark.filterwarnings("ignore:.*no trace to replay")
@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("example", [(1, 1), (4, 4)])
def test_it_exports_and_is_right(name, example, tmp_path):
    f = RIGHT[name]
    if name in ("third", "in pairs", "strided", "halves"):
        example = 3, 6
    hg.export_onnx(lambda x: f(x), (normal(*example, 4),), tmp_path / "f", dynamic_axes=LENGTH)
    model = load(tmp_path / "f")
    for sizes in SIZES:
        assert_agrees(model, f, [normal(*sizes, 4)], str(sizes))


REFUSED = {
    "min": lambda x: x / min(len(x), 8),
    "one size": lambda x: -x if len(x) == 7 else x,
    "a large size": lambda x: -x if x.shape[0] == 123_456 else x,
    "threshold": lambda x: x * 2 if len(x) > 5000 else x * 3,
    "multiple": lambda x: x if len(x) % 16 else x[::-1],
    "both axes": lambda x: -x if x.size == 4 * 35 else x,
    "square": lambda x: x.swapaxes(0, 1) if len(x) == x.shape[1] else x,
    "reshaped": lambda x: x.reshape(-1, 2, 2) if len(x) == 7 else x,
    "reshaped and back": lambda x: hg.softmax(x.reshape(-1, 2) if len(x) == 7 else x).reshape(
        x.shape
    ),
    "squeeze": lambda x: x.squeeze(),
    "loop": lambda x: sum(x[at] for at in range(len(x))),
    "halving": lambda x: x if len(x) < 3 else -REFUSED["halving"](x[::2]),
    "numpy": lambda x: x * np.arange(len(x))[:, None, None],
    "lookup": lambda x: x * {7: 2}.get(len(x), 1),
    "past our len": lambda x, count=len: x * (count(x) == 7),
    "text": lambda x: x * len(str(x.shape)),
    "shape as text": lambda x: -x if str(x.shape) == "(7, 3, 4)" else x,
    "shape formatted": lambda x: -x if f"{x.shape}".startswith("(7") else x,
    "repr": lambda x: -x if repr(len(x)) == "7" else x,
    "formatted": lambda x: x * {"7": 2}.get(f"{len(x)}", 1),
    "bfloat16": lambda x: x.astype("bfloat16") / len(x),
    "scan": lambda x: hg.scan(lambda c, row: (c + row, c), x[0], x)[1],
    "caught": lambda x: x + next(iter(x[5:]), 0),
    "in vmap": hg.vmap(lambda row: -row if len(row) == 7 else row),
}


@pytest.mark.parametrize("name", REFUSED)
def test_python_that_depends_on_a_size_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"dynamic_batch=False|out of dynamic_axes"):
        hg.export_onnx(
            lambda x: REFUSED[name](x), (normal(2, 3, 4),), tmp_path / "f", dynamic_axes=LENGTH
        )
    assert not list(tmp_path.iterdir())


def test_a_shape_may_be_printed_logged_or_put_in_an_error(tmp_path, capsys, caplog):
    def f(x):
        print(x.shape, f"{len(x)}")
        logging.getLogger().warning("got %s", x.shape)
        if len(x) > 9:
            raise ValueError(f"too many in {x.shape}")
        return -x

    hg.export_onnx(f, (normal(2, 3),), tmp_path / "f")
    assert_agrees(load(tmp_path / "f"), f, [normal(5, 3)])
    assert "(batch, 3) batch" in capsys.readouterr().out
    assert "got (batch, 3)" in caplog.text


def test_a_branch_that_the_search_misses_ends_in_an_error(tmp_path):
    def f(x):
        return -x if len(x) % 3001 == 0 and len(x) % 7 == 0 else x

    hg.export_onnx(f, (normal(2),), tmp_path / "f")
    model = load(tmp_path / "f")
    assert_agrees(model, f, [normal(3001)])
    with pytest.raises(RUNTIME_ERRORS, match="the model needs batch >= 1"):
        model(normal(3001 * 7))


def test_images_of_any_size(tmp_path):
    down = [nn.Conv2d(2, 2, 3, stride=2, padding=1) for _ in range(5)]
    up = nn.ConvTranspose2d(2, 2, 3, stride=2, padding=1, output_padding=1)
    net = nn.Sequential(*down, nn.GroupNorm(1, 2), up, nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1))
    axes = {"x": {2: "height", 3: "width"}}
    hg.export_onnx(net, (normal(1, 2, 64, 64),), tmp_path / "f", dynamic_axes=axes)
    for shape in (2, 2, 97, 33), (1, 2, 40, 70):
        assert_agrees(load(tmp_path / "f"), net, [normal(*shape)])


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("size", "hop"), [(8, 2), (7, 3), (4, 9)])
def test_spectrograms_of_any_length(size, hop, center, tmp_path):
    def features(x):
        return hg.spectrogram(x, size, hop, center=center)

    hg.export_onnx(features, (normal(2, 24),), tmp_path / "f", dynamic_axes={"x": {1: "samples"}})
    model = load(tmp_path / "f")
    for length in range(1, 30):  # the shortest are errors in both
        assert_agrees(model, features, [normal(3, length)])


def random_size(rng, depth=2):
    """A function from a tensor to a whole number."""
    if not depth or rng.random() < 0.3:
        number = rng.randint(-4, 9)
        return rng.choice([lambda x: len(x), lambda x: x.shape[1], lambda x: number])
    combine = rng.choice(
        [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min]
    )
    a, b = random_size(rng, depth - 1), random_size(rng, depth - 1)
    return lambda x: combine(a(x), b(x))


def random_step(rng):
    m, n, step = random_size(rng), random_size(rng, 1), rng.choice([1, 2, 3, -1, -2])
    return rng.choice(
        [
            lambda x: x[m(x) :: step],
            lambda x: x[:, n(x) : m(x) : step],
            lambda x: x + x[n(x)],
            lambda x: x * m(x),
            lambda x: x.T,
            lambda x: x.reshape(n(x), -1),
            lambda x: hg.roll(x, step, 1),
            lambda x: hg.concat([x, x[: n(x)]]),
            lambda x: hg.pad(x, [(abs(n(x)), 1), (0, 0)]),
            lambda x: x - x.mean(0),
            lambda x: x @ x.T,
            lambda x: hg.triu(x, n(x)),
            lambda x: x + hg.arange(n(x), n(x) + x.shape[1]),
            lambda x: -x if m(x) > n(x) else x,
        ]
    )


def test_random_programs_on_sizes(tmp_path):
    exported = 0
    for seed in range(150):
        rng = random.Random(seed)
        steps = [random_step(rng) for _ in range(rng.randint(1, 3))]

        def f(x, steps=steps):
            for step in steps:
                x = step(x)
            return x

        example = normal(rng.randint(1, 5), rng.randint(1, 5))
        try:
            hg.export_onnx(f, (example,), tmp_path / "f", dynamic_axes=LENGTH)
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        exported, model = exported + 1, load(tmp_path / "f")
        for sizes in example.shape, *SIZES:
            assert_agrees(model, f, [normal(*sizes)], f"seed {seed} at {sizes}")
    assert exported >= 50
