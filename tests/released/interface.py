"""Describes the public interface of the installed hotgrad, a line for each name.

At a release, keep it: `python tests/released/interface.py > tests/released/<version>.txt`.
"""

import inspect

import hotgrad as hg

MODULES = hg, hg.kernels, hg.nn, hg.optim, hg.random, hg.devices, hg.distributed
MODULES += hg.linalg, hg.nn.init, hg.special
NOT_IN_ALL = "bfloat16", "bool"


class _Default:
    """A default value as its text, which is valid Python and the same in every process."""

    def __init__(self, value):
        is_literal = isinstance(value, bool | int | float | str | tuple | None)
        self.text = repr(value) if is_literal else repr(getattr(value, "__name__", "object"))

    def __repr__(self):
        return self.text


def parameters(member):
    """The parameter list without annotations, or nothing if the member has none to show."""
    try:
        listed = inspect.signature(member).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [
        x.replace(
            annotation=x.empty, default=x.empty if x.default is x.empty else _Default(x.default)
        )
        for x in listed
    ]
    return str(inspect.Signature(bare))


def _members(name, kind):
    inherited = dir(tuple if issubclass(kind, tuple) else object)
    for key in dir(kind):
        is_protocol = key.startswith("__") and inspect.isroutine(getattr(kind, key))
        if key not in inherited and "cython" not in key and (is_protocol or key[0] != "_"):
            yield f"{name}.{key}", "" if is_protocol else parameters(getattr(kind, key))


def interface():
    """The parameter list of each public name, by its dotted name."""
    traced = hg.function(hg.exp)
    with hg.profile() as profile:
        returned = {"function": traced, "graph": traced.graph(hg.ones(1)), "profile": profile}
    returned["at"], found = hg.ones(1).at[0], {}
    for module in MODULES:
        for key in module.__all__:
            name, member = f"{module.__name__}.{key}", getattr(module, key)
            found[name] = parameters(member)
            found.update(_members(name, member) if inspect.isclass(member) else ())
    found.update({f"hotgrad.{key}": "" for key in NOT_IN_ALL if hasattr(hg, key)})
    for name, value in returned.items():
        found.update(_members(f"result_of_{name}", type(value)))
    return found


if __name__ == "__main__":
    for name, listed in sorted(interface().items()):
        print(name + listed)
