"""Nested structures, taken apart into their leaves and put back together.

A structure is None for a leaf, or (what rebuilds it, keys or None, children). Plain lists, tuples
and dicts are handled here, and all others in `containers.py`.
"""
from .tensor cimport Tensor

from .containers import is_structure, open_structure


cpdef bint has_children(object tree) except -1:
    if isinstance(tree, (list, tuple, dict)):
        return True
    return not (tree is None or isinstance(tree, (Tensor, int, float, str))) and is_structure(tree)


cpdef tuple open_level(object tree):
    """The keys or None, the children, and what `rebuild_level` takes to make another like it."""
    if type(tree) is list or type(tree) is tuple:
        return None, tree, type(tree)
    if type(tree) is dict:
        return tuple(tree), list((<dict>tree).values()), dict
    return tuple(open_structure(tree))


cpdef rebuild_level(object rebuild, tuple keys, list children):
    if rebuild is list:
        return children
    return dict(zip(keys, children)) if rebuild is dict else rebuild(children)


cdef object take_apart(str name, object tree, list leaves, int depth, bint only_builtin):
    if not (isinstance(tree, (list, tuple, dict)) if only_builtin else has_children(tree)):
        leaves.append(tree)
        return None
    if depth > DEEPEST:
        raise ValueError(f"{name}: the structure contains itself, or is nested too deep")
    keys, children, rebuild = open_level(tree)
    return rebuild, keys, tuple(
        [take_apart(name, child, leaves, depth + 1, only_builtin) for child in children]
    )


def flatten(str name, tree, bint only_builtin=False):
    """Return the leaves, among which None is one, and the structure.

    With `only_builtin`, all but lists, tuples, dicts and their subclasses are leaves.
    """
    cdef list leaves = []
    return leaves, take_apart(name, tree, leaves, 0, only_builtin)


cdef object put_together(object structure, object leaves):
    if structure is None:
        return next(leaves)
    rebuild, keys, children = <tuple>structure
    return rebuild_level(rebuild, keys, [put_together(child, leaves) for child in <tuple>children])


def unflatten(structure, leaves):
    return put_together(structure, iter(leaves))


cdef bint take_matching(object structure, object tree, list leaves) except -1:
    if structure is None:
        leaves.append(tree)
        return not isinstance(tree, dict)
    if not has_children(tree):
        return False
    _, keys, children = <tuple>structure
    given_keys, given, _ = open_level(tree)
    if (keys is None) != (given_keys is None) or len(given) != len(children):
        return False
    if keys is not None:
        by_key = dict(zip(given_keys, given))
        if by_key.keys() != set(keys):
            return False
        given = [by_key[key] for key in keys]
    for child, item in zip(children, given):
        if not take_matching(child, item, leaves):
            return False
    return True


def flatten_like(str name, structure, tree, str what):
    """The parts of `tree` that stand where `structure` has leaves. Dicts match by key."""
    cdef list leaves = []
    if not take_matching(structure, tree, leaves):
        raise ValueError(f"{name}: the structure of {what} does not match")
    return leaves
