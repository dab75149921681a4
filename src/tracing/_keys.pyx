"""What a call is keyed by."""
from ..autodiff._tensor cimport Tensor, Variable

import numpy as np

from ..autodiff._coerce import as_tensor
from ..autodiff._structure import flatten


cdef bint is_input(object leaf) except -1:
    if isinstance(leaf, Tensor):
        return not isinstance(leaf, Variable)
    return hasattr(leaf, "__array__") and not isinstance(leaf, (np.generic, type))


def signature(str name, tree):
    """The key, which starts with the structure; the leaves, with tensors for arrays; and those."""
    cdef list leaves, inputs = [], parts
    cdef Py_ssize_t place
    cdef Tensor tensor
    leaves, structure = flatten(name, tree)
    parts = [structure]
    for place in range(len(leaves)):
        leaf = leaves[place]
        if is_input(leaf):
            leaves[place] = tensor = leaf if type(leaf) is Tensor else as_tensor(name, leaf)
            inputs.append(tensor)
            parts.append((tensor.shape, tensor.array.layout.dtype, tensor.array.device))
        elif isinstance(leaf, Variable):
            parts.append((Variable, leaf.id))
        else:  # by its text where == would confuse two values, or never match one
            by_text = isinstance(leaf, (float, np.floating, slice))
            parts.append((type(leaf), repr(leaf) if by_text else leaf))
    return tuple(parts), leaves, inputs
