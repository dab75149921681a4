"""DataFrames and Series of pandas become tensors, whatever mixture of numbers they hold."""

import numpy as np
import pytest

import hotgrad as hg

pd = pytest.importorskip("pandas")
makers = pytest.mark.parametrize(
    "make", [hg.tensor, hg.asarray, lambda data, dtype: hg.Variable(data, dtype=dtype)]
)


@makers
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([True, False], [1, 0]),
        (pd.array([3, 4], "Int64"), [3, 4]),
        (pd.array([3, None], "UInt8"), [3, np.nan]),
        (pd.array([None, 0.25], "Float32"), [np.nan, 0.25]),
        (pd.array([True, None], "boolean"), [1, np.nan]),
        ([True, None], [1, np.nan]),  # objects, as read_csv gives for booleans with a gap
        (pd.Categorical([7, 5]), [7, 5]),
        (pd.arrays.SparseArray([False, True]), [0, 1]),
    ],
)
def test_columns_of_any_kind_of_number(make, column, expected):
    frame = pd.DataFrame({"x": [0.5, 1.5], "n": [1, 2], "it": column})
    table = np.array([[0.5, 1.5], [1, 2], expected], np.float32).T
    np.testing.assert_array_equal(make(frame, "float32").numpy(), table, strict=True)
    np.testing.assert_array_equal(make(frame["it"], "float32").numpy(), table[:, 2], strict=True)
    assert make(frame[:0], "float32").shape == (0, 3)


def test_without_a_dtype_one_that_holds_every_column_is_chosen():
    frame = pd.DataFrame({"flag": [True, False], "id": [2**60 + 1, 3], "x": np.float32([1, 2])})
    assert hg.tensor(frame[["flag", "id"]]).tolist() == [[1, 2**60 + 1], [0, 3]]
    assert hg.tensor(frame[["flag", "x"]]).dtype == np.float32
    assert hg.tensor(frame[["flag", "flag"]]).dtype == bool
    assert hg.nn.Linear(3, 4)(frame).shape == (2, 4)


@makers
@pytest.mark.parametrize(
    "column",
    [
        ["1", "2"],
        pd.Series([1, "two"], dtype=object),
        pd.Categorical(["a", "b"]),
        pd.to_datetime(["2020-01-01", "2020-01-02"]),
        [1j, 2j],
        [[1], [2]],
    ],
)
def test_a_column_of_other_values_is_named(make, column):
    frame = pd.DataFrame({"x": [0.5, 1.5], "city": column})
    for data in frame, frame["city"]:
        with pytest.raises(TypeError, match=r"column 'city' has dtype .* get_dummies"):
            make(data, "float32")


@pytest.mark.parametrize("dtype", ["int64", "bool"])
@pytest.mark.parametrize("column", [[1, np.nan], pd.array([1, None], "Int64")])
def test_a_missing_value_never_becomes_an_integer(column, dtype):
    frame = pd.DataFrame({"n": [1, 2], "label": column})
    for data in frame, frame["label"]:
        with pytest.raises(ValueError, match="column 'label' has missing values"):
            hg.tensor(data, dtype)


@makers
def test_integers_beside_floats_are_neither_rounded_nor_wrapped(make):
    frame = pd.DataFrame({"id": [2**60 + 1, 300], "x": [1.0, 2.0]})
    assert make(frame, "int64").tolist() == [[2**60 + 1, 1], [300, 2]]
    with pytest.raises(ValueError, match="300 does not fit in uint8"):
        make(frame[1:], "uint8")
