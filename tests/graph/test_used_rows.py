"""A traced function computes only the rows that it selects, and gives the eager results."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hotgrad as hg
from hotgrad import nn

pytestmark = pytest.mark.filterwarnings("error")


class Head(nn.Module):
    """The end of a language model. The residual stream has two readers."""

    def __init__(self):
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 9), nn.Linear(9, 6)

    def forward(self, x):
        hidden = self.norm(x * 2)
        return hg.rms_norm(hidden + self.down(hg.gelu(self.up(hidden)))) @ self.up.weight.T


def normal(*shape, seed=0):
    return hg.tensor(np.random.default_rng(seed).standard_normal(shape))


def assert_replays_eager(function, *tensors):
    traced = hg.function(function)
    traced(*map(hg.zeros_like, tensors))
    hg.random.seed(1)
    found = traced(*tensors)
    hg.random.seed(1)
    assert traced.cache_info().hits == 1
    for mine, expected in zip(found, function(*tensors), strict=True):
        assert mine.shape == expected.shape
        np.testing.assert_allclose(mine.numpy(), expected.numpy(), 1e-12, 1e-12)
    return repr(traced.graph(*tensors))


def test_a_model_computes_only_its_last_position():
    model = Head().to(np.float64)
    listing = assert_replays_eager(lambda x: [model(x)[:, -1]], normal(3, 5, 6))
    assert re.findall(r"\[3, 5, \d\] = (\w+)", listing) == ["argument"]


def test_nothing_moves_past_a_value_that_is_also_read_whole():
    listing = assert_replays_eager(
        lambda x: [hg.sin(y := hg.exp(x))[:, 0], hg.sum(y)], normal(3, 5, 6)
    )
    assert re.findall(r"\[3, 5, \d\] = (\w+)", listing) == ["argument", "exp"]


def test_a_nan_in_an_unread_row_still_reaches_the_gradients():
    model, x = Head().to(np.float64), normal(3, 5, 6).at[0, 1, 2].set(np.nan)

    def step(x):
        with hg.GradientTape() as tape:
            loss = hg.sum(hg.sin(model(x)[:, -1]))
        return [loss, *tape.gradient(loss, list(model.parameters()))]

    loss, gradient, *_ = step(x)
    assert np.isfinite(loss.item())
    assert np.isnan(gradient.numpy()).any()
    assert_replays_eager(step, x)


def test_dropout_keeps_its_mask():
    assert_replays_eager(lambda x: [hg.exp(hg.dropout(x))[:, 3]], normal(3, 5, 6))


def test_a_bad_index_in_an_unread_row_still_raises():
    table = normal(4, 6)
    traced = hg.function(lambda ids: hg.exp(hg.embedding(ids=ids, weight=table))[:, 0])
    traced(hg.tensor([[0, 1]]))
    with pytest.raises(IndexError):
        traced(hg.tensor([[0, 9]]))


BOUNDS = st.none() | st.integers(-4, 4)
PARTS = st.integers(-2, 1) | st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 2, -1]))


@given(st.lists(PARTS, min_size=1, max_size=3), st.integers(0, 3), st.sampled_from([None, ...]))
def test_any_subscript_of_broadcast_operands(parts, place, extra):
    key = (*parts[:place], extra, *parts[place:])

    def function(x, weight):
        y = hg.linear(x[:, :1] * hg.sin(x[0]) + x[0, 0] * x[..., :1], weight) @ weight
        return [y[key], y[key]]

    assert_replays_eager(function, normal(2, 5, 6), normal(4, 6))
