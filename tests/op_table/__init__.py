"""One record per op, and the checks that walk the records.

Every module here that defines ``ROWS`` is a family of ops, so a new family is one new file.
`checks` holds the checks. Each takes ``wrap``, which turns a function of tensors into the
function that is really called: `checks.replayed` walks the table traced.
"""

import importlib
import pkgutil

_modules = [
    importlib.import_module(f"{__name__}.{module.name}")
    for module in pkgutil.iter_modules(__path__)
]
TABLE = [row for module in _modules for row in getattr(module, "ROWS", ())]
DIFFERENTIABLE = [row for row in TABLE if row.differentiable]
