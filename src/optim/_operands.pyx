"""Lining up a step's parameters, gradients and moments. A small model's step is mostly this."""
from ..core.tensor cimport Tensor, Variable
from ..kernels._call cimport BFLOAT16
from ..kernels.arrays.array cimport same_shape

from ..ops.nn.embedding import RowSparse


cdef inline bint fits(object given, Variable param) noexcept:
    return isinstance(given, Tensor) and not (<Tensor>given).is_abstract and (
        (<Tensor>given).array.layout.dtype == param.array.layout.dtype
        and same_shape(&(<Tensor>given).array.layout, &param.array.layout)
        and (<Tensor>given).array.device is param.array.device
    )


def line_up(optimizer, grads, tuple layout):
    """The Variables, gradients and groups that the step op takes, after the counts and options.

    A bfloat16 parameter's float32 master stands in for it. The places of those come last.
    """
    cdef list variables = [], inputs = [], groups = [], narrow = [], stepping
    cdef list moments = optimizer._moments
    cdef Py_ssize_t place = 0
    cdef Variable param
    cdef bint sparse
    for members, (rule, names) in zip(optimizer._members, layout):
        stepping = []
        for param in <tuple>members:
            grad = grads[place]
            if grad is not None and param.trainable:
                sparse = False
                if param.array.layout.dtype == BFLOAT16:
                    param = optimizer._moment(place, "master")
                    narrow.append(place)
                if not fits(grad, param):
                    grad = optimizer._fitted(place, grad, param)
                    sparse = type(grad) is RowSparse
                inputs.extend((grad.rows, grad.ids) if sparse else (grad,))
                variables.append(param)
                for name in <tuple>names:
                    if name is not None:
                        moment = (<dict>moments[place]).get(name)
                        variables.append(
                            moment if fits(moment, param) else optimizer._moment(place, name)
                        )
                stepping.append((place + 1, sparse))
            place += 1
        groups.append((rule, names, tuple(stepping)))
    return variables, inputs, tuple(groups), narrow
