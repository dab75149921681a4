"""The NumPy device, as the manual builds it."""

import re
from pathlib import Path

_page = (Path(__file__).parents[2] / "docs/devices.md").read_text("utf-8")
_scope = {}
exec(next(x for x in re.findall(r"```python\n(.*?)```", _page, re.S) if "class NumPy" in x), _scope)
NumPyDevice, KERNELS = _scope["NumPyDevice"], _scope["KERNELS"]
