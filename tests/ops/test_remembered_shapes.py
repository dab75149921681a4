"""What ops remember of their arguments must change neither a result nor an error."""

import numpy as np
import pytest

import hotgrad as hg
from hotgrad.core.ragged import SymbolicSize
from hotgrad.ops.remembering import remembered

CALLS = {
    "expand_dims": lambda x, n: hg.expand_dims(x, n),
    "squeeze": lambda x, n: hg.squeeze(x, [n]),
    "moveaxis": lambda x, n: hg.moveaxis(x, 0, n),
    "pad": lambda x, n: hg.pad(x, [(0, n)]),
    "roll": lambda x, n: hg.roll(x, n, 0),
    "tensordot": lambda x, n: hg.tensordot(x, x, n),
    "max_pool1d": lambda x, n: hg.max_pool1d(x, n),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_float_is_refused_after_the_integer_that_it_equals(name):
    x = hg.ones((3, 1, 3))
    CALLS[name](x, 1)
    with pytest.raises(TypeError, match=f"{name}: .* must be an integer"):
        CALLS[name](x, 1.0)


@pytest.mark.parametrize("name", sorted(CALLS.keys() - {"pad"}))  # NumPy makes its widths alike
def test_a_bool_is_refused_after_the_integer_that_it_equals(name):
    x = hg.ones((3, 1, 3))
    CALLS[name](x, 1)
    with pytest.raises(TypeError, match=f"{name}: .* must be an integer"):
        CALLS[name](x, True)


def test_a_list_that_changes_is_read_again():
    x, widths = np.arange(6.0).reshape(2, 3), [[0, 1], [1, 0]]
    for widths[1][1] in range(3):
        np.testing.assert_array_equal(hg.pad(x, widths).numpy(), np.pad(x, widths))


@pytest.mark.parametrize("subscripts", ["ij,jk", "ii,ij->j", "...i,...i", "ij,kl->li", "ij,ij->"])
def test_one_plan_of_einsum_serves_other_values_and_dtypes(subscripts):
    rng = np.random.default_rng(0)
    for dtype in "float32", "int64", "float64":
        for size in 3, 1, 0, 4:
            a, b = rng.integers(-5, 5, (2, size, size)).astype(dtype)
            found = hg.einsum(subscripts, a, b).numpy()
            np.testing.assert_array_equal(found, np.einsum(subscripts, a, b), strict=True)


def test_einsum_that_changes_nothing_gives_a_value_and_not_the_variable():
    x = hg.Variable([1.0, 2.0])
    same = hg.einsum("i->i", x)
    x.assign_add(1.0)
    assert same.numpy().tolist() == [1.0, 2.0]


def test_symbolic_sizes_are_never_remembered_and_old_results_are_dropped():
    calls = []
    first = remembered(lambda shape: calls.append(shape) or shape[0])
    free = SymbolicSize()
    assert [first(shape) for shape in [(2,), [2], (free,), (free,)]] == [2, 2, free, free]
    assert calls == [(2,), (free,), (free,)]
    for size in [*range(3, 1000), 2]:
        assert first((size,)) == size
    assert calls[-1] == (2,)
