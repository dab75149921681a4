"""The arguments of a wrapped function, with tensors in place of arrays."""
cimport cython

from .structure cimport DEEPEST, has_children, open_level, rebuild_level
from .tensor cimport Tensor

import numpy as np

from .promotion import as_tensor
from .containers import refill

cdef object ndarray = np.ndarray, memmap = np.memmap


cdef bint is_array(object value) except -1:
    """Other kinds of array stay as they are, since their methods mean other things."""
    if type(value) is not ndarray and type(value) is not memmap:
        return False
    return value.dtype.kind in "biuf" or value.dtype.name == "bfloat16"


cdef bint are_same(object first, object second) except -1:
    if len(first) != len(second):
        return False
    for a, b in zip(first, second):
        if a is not b:
            return False
    return True


@cython.final
cdef class Arguments:
    """`args` and `kwargs` to call the function with. Call `write_back` when it has returned.

    A structure is passed as it is unless it holds an array, and then as a copy. The first `bound`
    arguments, such as a method's instance, are never copied.
    """

    def __init__(self, str name, tuple args, dict kwargs, Py_ssize_t bound):
        cdef Py_ssize_t place
        self.name, self.converted, self.copies = name, {}, []
        self.args = args[:bound] + tuple(
            [self.with_tensors(args[place], 0) for place in range(bound, len(args))]
        )
        self.kwargs = {key: self.with_tensors(value, 0) for key, value in kwargs.items()}

    cdef object with_tensors(self, object value, int depth):
        if value is None or isinstance(value, (Tensor, int, float, str)):
            return value
        known = self.converted.get(id(value))
        if known is not None:
            return (<tuple>known)[1]
        result = value
        if is_array(value):
            result = as_tensor(self.name, value)
        elif has_children(value):
            if depth > DEEPEST:
                raise ValueError(f"{self.name}: an argument is nested too deep")
            self.converted[id(value)] = value, value  # in case it contains itself
            keys, children, rebuild = open_level(value)
            changed = [self.with_tensors(child, depth + 1) for child in children]
            if not are_same(changed, children):
                result = rebuild_level(rebuild, keys, changed.copy())
                self.copies.append((value, result, keys, changed))
        self.converted[id(value)] = value, result
        return result

    cpdef write_back(self):
        """Repeat on the caller's structures whatever the function changed in their copies."""
        for original, copy, old_keys, old_children in self.copies:
            keys, children, rebuild = open_level(copy)
            if keys != old_keys or not are_same(children, old_children):
                given = {id(result): value for value, result in self.converted.values()}
                children = [given.get(id(child), child) for child in children]
                refill(original, rebuild_level(rebuild, keys, children))
