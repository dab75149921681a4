"""The paths that the kernels count, as their source names them."""

import re
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "src/kernels"
# A call, with brackets up to two deep inside it.
_CALL = re.compile(r'\bcount_(?:python_)?path\((?:"[^"]*"|[^()"]|\((?:[^()]|\([^()]*\))*\))*\)')


def path_names():
    files = [each for each in KERNELS.rglob("*") if each.suffix in (".py", ".pyx", ".pxd", ".pxi")]
    calls = [call for file in files for call in _CALL.findall(file.read_text())]
    return sorted({name for call in calls for name in re.findall(r'"([^"]+: [^"]+)"', call)})
