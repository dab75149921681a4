"""The Array API standard, 2024.12, for hotgrad's dtypes: what `x.__array_namespace__()` gives."""

# ruff: noqa: F403
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

import numpy as _np

from .. import linalg as linalg
from .._public import publish as _publish
from ._creation import *
from ._dtypes import *
from ._dtypes import __array_namespace_info__ as __array_namespace_info__
from ._elementwise import *
from ._manipulation import *
from ._searching import *
from ._statistics import *

__array_api_version__ = "2024.12"

newaxis = None
bool = _np.dtype("bool")
uint8 = _np.dtype("uint8")
int32 = _np.dtype("int32")
int64 = _np.dtype("int64")
float32 = _np.dtype("float32")
float64 = _np.dtype("float64")

_publish(globals(), "linalg")
