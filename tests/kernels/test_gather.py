"""A gather goes on past an index that is skipped, and still names the first bad one."""

import numpy as np
import pytest
from numpy_device import NumPyDevice
from op_table import checks
from skipped_ids import check_padding_row_is_skipped

import hotgrad as hg


def test_the_tangent_of_an_embedding_has_zeros_for_the_padding_id():
    tangent = hg.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])
    _, found = hg.jvp(lambda w: hg.embedding([1, 0, 2], w, padding_idx=0), [tangent * 0], [tangent])
    assert found.tolist() == [[3, 4], [0, 0], [5, 6]]


@pytest.mark.parametrize("wrap", [checks.plain, checks.replayed, checks.on(NumPyDevice())])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("width", [1, 3, 4, 70])
@pytest.mark.parametrize("shape", [(), (7,), (3, 5000)])
def test_forward_mode_and_second_order_skip_the_padding_id(shape, width, order, dtype, wrap):
    ids = np.asarray(np.random.default_rng(1).integers(0, 5, shape) if shape else 0)
    check_padding_row_is_skipped(ids, width, dtype, order, wrap)


@pytest.mark.parametrize("width", [1, 3, 4])
def test_the_first_bad_index_is_named_at_any_thread_count(width, thread_counts):
    ids = np.zeros(50_000, np.int64)
    ids[[20_000, 45_000]] = 9, 7
    for _ in thread_counts:
        with pytest.raises(IndexError, match="index 9 "):
            hg.embedding(ids, hg.ones((5, width)))


@pytest.mark.parametrize(("length", "bins", "width"), [(90_000, 1, 1), (5000, 50, 1), (9, 3, 3)])
def test_many_values_in_one_element_are_summed_accurately(length, bins, width):
    rng = np.random.default_rng(0)
    places = rng.choice(rng.integers(-length, length, bins), 200_000)
    values, expected = rng.random((places.size, width), "float32"), np.ones((length, width))
    np.add.at(expected, places, values)
    found = hg.ones((length, width)).at[places].add(values).numpy()
    np.testing.assert_allclose(found, expected, 2**-24)
