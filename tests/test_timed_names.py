"""The benchmarks time every public function, layer and optimiser, or say why not."""

import inspect

import hotgrad as hg
from benchmarks.cases.public_calls import NAMES
from benchmarks.cases.public_names import UNTIMED

MODULES = {"": hg} | {
    f"{x}.": getattr(hg, x) for x in ("linalg", "special", "random", "nn", "optim")
}
PUBLIC = {
    prefix + name
    for prefix, module in MODULES.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
EXCUSED = {name for names in UNTIMED.values() for name in names.split()}


def test_each_public_name_has_a_row_or_a_reason():
    assert PUBLIC - EXCUSED - set(NAMES) == set(), "add them to benchmarks/cases/public_names.py"


def test_each_reason_is_for_a_public_name_without_a_row():
    assert PUBLIC - set(NAMES) >= EXCUSED
