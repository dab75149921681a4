"""One entry for each op, layer and optimiser. Each module here registers its own."""

import importlib
import pkgutil

from ..cases import ENTRIES

__all__ = ["ENTRIES"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
