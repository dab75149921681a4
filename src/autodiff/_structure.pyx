"""Nested lists, tuples and dicts, taken apart into their leaves and put back together.

A structure is None for a leaf, or (type, keys or None, children). It can be hashed and compared.
"""
from collections import defaultdict


cdef enum:
    DEEPEST = 100


cdef object take_apart(str name, object tree, list leaves, int depth):
    if not isinstance(tree, (list, tuple, dict)):
        leaves.append(tree)
        return None
    if depth > DEEPEST:
        raise ValueError(f"{name}: the structure contains itself, or is nested too deep")
    cdef bint keyed = isinstance(tree, dict)
    return type(tree), tuple(tree) if keyed else None, tuple(
        [take_apart(name, item, leaves, depth + 1) for item in (tree.values() if keyed else tree)]
    )


def flatten(str name, tree):
    """Return the leaves, among which None is one, and the structure."""
    cdef list leaves = []
    return leaves, take_apart(name, tree, leaves, 0)


cdef object put_together(object structure, object leaves):
    if structure is None:
        return next(leaves)
    kind, keys, children = <tuple>structure
    items = [put_together(child, leaves) for child in <tuple>children]
    if kind is list:
        return items
    if keys is not None:
        return (dict if kind is defaultdict else kind)(zip(keys, items))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def unflatten(structure, leaves):
    return put_together(structure, iter(leaves))


cdef bint take_matching(object structure, object tree, list leaves) except -1:
    if structure is None:
        leaves.append(tree)
        return not isinstance(tree, dict)
    _, keys, children = <tuple>structure
    if keys is None:
        if not isinstance(tree, (list, tuple)) or len(tree) != len(children):
            return False
    elif isinstance(tree, dict) and tree.keys() == set(keys):
        tree = [tree[key] for key in keys]
    else:
        return False
    for child, item in zip(children, tree):
        if not take_matching(child, item, leaves):
            return False
    return True


def flatten_like(str name, structure, tree, str what):
    """The parts of `tree` that stand where `structure` has leaves. Dicts match by key."""
    cdef list leaves = []
    if not take_matching(structure, tree, leaves):
        raise ValueError(f"{name}: the structure of {what} does not match")
    return leaves
