"""The values of a DataFrame or a Series of pandas, whose columns each have their own dtype."""

import sys
from numbers import Real
from typing import Any

import numpy as np

from .typing import NumpyArray


def is_frame(data: object) -> bool:
    """Whether this is a DataFrame or a Series. It does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def frame_values(name: str, frame: Any, takes_nan: bool) -> NumpyArray:
    """The columns in the dtype that holds them all. A missing value becomes NaN."""
    dtypes = set(frame.dtypes) if frame.ndim == 2 else {frame.dtype}
    kinds = {each.kind if isinstance(each, np.dtype) else "O" for each in dtypes}
    if kinds <= {"b"} or kinds <= set("iuf"):  # pandas would make objects of any other mixture
        values = np.asarray(frame)
    elif frame.ndim == 1:
        values = _numbers(name, frame)
    else:
        values = np.stack([_numbers(name, column) for _, column in frame.items()]).T
    if (
        not takes_nan
        and np.issubdtype(values.dtype, np.floating)
        and (missing := np.isnan(values)).any()
    ):
        column = frame if frame.ndim == 1 else frame.iloc[:, missing.any(0).argmax()]
        raise ValueError(
            f"{name}: {_naming(column)} has missing values, which only floats can hold. "
            "Fill them with fillna, or drop them with dropna"
        )
    return values


def _naming(column: Any) -> str:
    return "the Series" if column.name is None else f"column {column.name!r}"


def _numbers(name: str, column: Any) -> NumpyArray:
    values = np.asarray(column)
    if values.dtype == object:
        values = np.where(column.isna(), np.nan, values)
        if all(issubclass(kind, Real | np.bool_) for kind in set(map(type, values))):
            values = np.array(values.tolist())
    if values.dtype.kind not in "biuf":
        raise TypeError(
            f"{name}: {_naming(column)} has dtype {column.dtype}, and holds other values than "
            "numbers and booleans. Drop it, or convert it with pandas.to_numeric or get_dummies"
        )
    return values
