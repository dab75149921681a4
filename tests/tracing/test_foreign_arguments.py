"""Only NumPy's arrays arrive as tensors. Other arrays keep the meaning of their own methods."""

import numpy as np
import pytest

import hotgrad as hg

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # np.matrix
VALUES = np.float32([[1, 2, 4], [3, 5, 9]])


def _data_frame(values):
    return pytest.importorskip("pandas").DataFrame(values)


def _torch(values):
    return pytest.importorskip("torch").tensor(values)


CASES = {
    "DataFrame": (_data_frame, lambda d: (d - d.mean()) / d.std()),
    "Series": (lambda x: _data_frame(x)[0], lambda s: s.var()),
    "PyTorch": (_torch, lambda x: x.transpose(0, 1)),
    "PyTorch, in a dict": (lambda x: {"x": _torch(x)}, lambda batch: batch["x"].max(0)[1]),
    "masked": (lambda x: np.ma.masked_greater(x, 8), lambda x: x.mean()),
    "matrix": (lambda x: x[:, :2].view(np.matrix), lambda x: x * x),
}


@pytest.mark.parametrize("name", CASES)
def test_a_traced_function_gets_it_as_it_is(name):
    make, function = CASES[name]
    traced = hg.function(function)
    given = [make(VALUES**power) for power in range(1, 9)]
    with pytest.warns(RuntimeWarning, match="runs eagerly") as caught:
        results = [traced(x) for x in given]
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    for result, x in zip(results, given, strict=True):
        assert type(result) is type(function(x))
        np.testing.assert_array_equal(result, function(x))


@pytest.mark.parametrize("name", CASES)
def test_so_does_a_checkpoint(name):
    make, function = CASES[name]
    seen = []
    hg.checkpoint(lambda x: seen.append(function(x)) or hg.ones(1))(make(VALUES))
    np.testing.assert_array_equal(seen[0], function(make(VALUES)))


def test_a_tensor_on_another_of_pytorch_s_devices_is_not_read():
    x = _torch(VALUES).to("meta")
    with pytest.warns(RuntimeWarning, match="torch.Tensor"):
        assert hg.function(lambda x: x.transpose(0, 1))(x).shape == (3, 2)


def test_a_mapped_file_is_an_array_like_any_other(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=VALUES.shape)
    rows[:] = VALUES
    total = hg.function(lambda x: x.sum())
    assert ([total(row).item() for row in rows], total.cache_info().hits) == ([7, 17], 1)
