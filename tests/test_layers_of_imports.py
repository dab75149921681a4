"""Imports point only down the list of layers, and no modules import each other in a cycle.

import-linter cannot see Cython, so this reads the import statements of every kind of source.
"""

import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
LAYERS = """
    __init__ torch interop array_api linalg special distributed nn optim random _checkpoints _state
    _mpi devices control tracing autodiff graph ops core
    kernels.v1 kernels._numba_calls kernels.__init__ kernels._standalone kernels._config
    kernels.cuda kernels.launchers kernels.arrays kernels.cpu kernels.system kernels
    _replacing _public _other_names _imports _forks
""".split()
RELATIVE_IMPORT = re.compile(r"^ *from (\.+)([\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)
LATE_IMPORT = re.compile(r'import_(?:late|module)\(f?"hotgrad\.([\w.]*\w)')


def modules():
    """The source of each module, with that of its .pxd."""
    found = {}
    for path in SOURCE.rglob("*"):
        if path.suffix in (".py", ".pyx", ".pxd", ".pxi"):
            name = ".".join(path.relative_to(SOURCE).with_suffix("").parts)
            found[name] = found.get(name, "") + path.read_text("utf-8")
    return found


def imports_by_module():
    sources, graph = modules(), {}
    for name, text in sources.items():
        text = re.sub(r"^if [\w.]*TYPE_CHECKING:\n(    .*\n|\n)*", "", text, flags=re.MULTILINE)
        graph[name] = set(LATE_IMPORT.findall(text))
        for dots, target, names in RELATIVE_IMPORT.findall(text):
            base = [*name.split(".")[: -len(dots)], *filter(None, target.split("."))]
            for member in re.findall(r"(?:^|[(,])\s*(\w+|\*)", names):
                candidates = [*base, member], [*base, member, "__init__"], base, [*base, "__init__"]
                found = [x for x in map(".".join, candidates) if x in sources]
                graph[name].update(found[:1])  # none for a module that the build generates
    return graph


def layer_of(module):
    return next(at for at, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def test_imports_point_down():
    upward = [
        f"{name} imports {target}"
        for name, targets in imports_by_module().items()
        for target in targets
        if layer_of(target) < layer_of(name)
    ]
    assert upward == []


def test_there_is_no_cycle():
    graph = {name: targets - {name} for name, targets in imports_by_module().items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("core.tensor") < order.index("ops.math.arithmetic") < order.index("__init__")
