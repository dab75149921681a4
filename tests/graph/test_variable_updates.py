"""A trace writes an indexed update into its Variable, and nothing else can tell."""

import numpy as np
import pytest

import hotgrad as hg

pytestmark = pytest.mark.filterwarnings("error")
UPDATES = {
    "set": lambda cache, at, row: cache.at[:, at].set(row),
    "add": lambda cache, at, row: cache.at[..., at, :].add(row),
    "max": lambda cache, at, row: cache.at[:, at].max(row),
    "a fixed place": lambda cache, at, row: cache.at[0, 1:3].set(row),
    "from itself": lambda cache, at, row: (
        cache.at[:, 1:].set(cache[:, :-1] + 0 * at).at[:, 0].set(row)
    ),
    "from a view of itself": lambda cache, at, row: cache.at[:, 1:].add(cache[:, :-1]),
}


def address(variable):
    return variable.numpy().ctypes.data


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "start", [np.ones((2, 5, 3)), np.ones((3, 5, 2)).T], ids=["rows", "columns"]
)
def test_it_gives_the_plain_results_and_spares_earlier_values(name, dtype, start):
    runs = []
    for wrap in hg.function, lambda f: f:
        cache = hg.Variable(hg.asarray(start).astype(dtype))

        def step(at, row, cache=cache):
            cache.assign(UPDATES[name](cache, at, row))
            return cache * 2

        step, seen = wrap(step), []
        for at in range(5):
            seen.append(step(hg.tensor(at), hg.full(3, at + 2.0)))
            seen += [+cache] * (at == 2)
        runs.append([x.astype("float32").tolist() for x in seen])
    assert runs[0] == runs[1]


@pytest.mark.parametrize("name", ["set", "add", "max", "a fixed place"])
def test_the_memory_stays_where_it_is(name):
    cache = hg.Variable(hg.zeros((2, 5000, 3)))
    step = hg.function(lambda at, row: hg.sum(cache.assign(UPDATES[name](cache, at, row))))
    addresses = set()
    for at in range(6):
        step(hg.tensor(at), hg.ones(3))
        addresses |= {address(cache)} if at > 1 else set()
    assert len(addresses) == 1


def test_a_bad_position_changes_nothing():
    cache = hg.Variable(hg.zeros(4))
    step = hg.function(lambda places: hg.sum(cache.assign(cache.at[places].set(1))))
    for _ in range(3):
        step(hg.tensor([0, 1]))
    with pytest.raises(IndexError, match="index 4"):
        step(hg.tensor([2, 4]))
    assert cache.tolist() == [1, 1, 0, 0]


def test_decoding_with_a_cache_gives_the_attention_of_the_whole_sequence():
    q, k, v = hg.random.normal((3, 1, 2, 150, 8))
    keys, values = (hg.Variable(hg.full((1, 2, 300, 8), np.nan)) for _ in range(2))

    @hg.function
    def step(at):
        keys.assign(keys.at[:, :, at].set(k[:, :, at]))
        values.assign(values.at[:, :, at].set(v[:, :, at]))
        query = hg.dynamic_slice(q, at, 1, axis=2)
        return hg.attention(query, keys, values, causal=True, query_offset=at)

    decoded = hg.concat([step(hg.tensor(at)) for at in range(150)], 2)
    np.testing.assert_allclose(decoded, hg.attention(q, k, v, causal=True), atol=1e-5)
    assert step.cache_info().misses == 1
