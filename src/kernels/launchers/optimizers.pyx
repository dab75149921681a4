"""Optimiser steps and the joint norm of gradients, on arrays."""
from ..arrays.array cimport Array, is_dense, new_array, new_array_like, same_shape, scalar_array
from .._call cimport FLOAT32, FLOAT64, INT64, NO_DTYPE, Layout, Settings, is_float, promote
from ..arrays.launch cimport Kernel, launch
from ..cpu.elementwise.optimizer_call cimport *

from .elementwise import contiguous, copy

cdef Kernel STEP = Kernel("optimizers", "step")
cdef Kernel AVERAGE = Kernel("optimizers", "average")
cdef Kernel GLOBAL_NORM = Kernel("optimizers", "global_norm")
cdef dict RULES = {
    "sgd": SGD, "nesterov": NESTEROV, "adam": ADAM, "adamw": ADAMW, "rmsprop": RMSPROP
}
cdef tuple SKIPPED = (None,) * PER_PARAMETER


cdef bint same_strides(const Layout* a, const Layout* b) noexcept:
    cdef int axis
    for axis in range(a.ndim):
        if a.shape[axis] > 1 and a.strides[axis] != b.strides[axis]:
            return False
    return True


cdef Array laid_out_as(Array array, Array model, list staged):
    """`array`, or a copy with the strides of `model`, which joins `staged` if that is a list."""
    if array.layout.dtype != model.layout.dtype or not same_shape(&array.layout, &model.layout):
        raise ValueError(
            f"optimiser step: {array.dtype} of shape {array.shape} does not fit a parameter that "
            f"is {model.dtype} of shape {model.shape}"
        )
    if array.layout.size == 0 or same_strides(&array.layout, &model.layout):
        return array
    cdef Array twin = new_array_like(
        model.layout.dtype, model.layout.ndim, model.layout.shape, model.layout.strides
    )
    copy(array, twin)
    if staged is not None:
        staged.append((twin, array))
    return twin


cdef int check_rows(Array weight, Array rows, Array ids) except -1:
    if (
        weight.layout.ndim != 2 or ids.layout.ndim != 1 or ids.layout.dtype != INT64
        or rows.layout.dtype != weight.layout.dtype
        or rows.shape != (ids.layout.size, weight.layout.shape[1])
    ):
        raise ValueError(
            f"optimiser step: {rows.dtype} rows of shape {rows.shape} do not fit a parameter "
            f"that is {weight.dtype} of shape {weight.shape}"
        )
    return 0


def optimizer_step(tuple variables, tuple inputs, tuple groups):
    """Update parameters and their moments in place, in one launch for each group and dtype.

    `variables` holds the counts, then each parameter followed by its moments. `inputs` holds the
    options, then each gradient, followed by its ids if it is sparse. A group is `(rule, moments,
    members)`: which of the three moments it keeps, and `(place among the counts, is sparse)` for
    each parameter that has a gradient, in rising order.
    """
    cdef Array counts = variables[0], options = inputs[0], weight, grad, ids
    cdef Py_ssize_t next_variable = 1, next_input = 1, group, place, last_place = 0, slot
    cdef list staged = [], launches = [], operands = None
    cdef tuple moments, members
    cdef Settings settings
    cdef int dtype
    cdef bint sparse
    if not (options.layout.contiguous and counts.layout.contiguous) or (
        options.layout.dtype != FLOAT64 or options.layout.size != len(groups) * OPTION_COUNT
        or counts.layout.dtype != INT64
    ):
        raise ValueError("optimiser step: the options or the counts are damaged")
    for group in range(len(groups)):
        rule, moments, members = <tuple>groups[group]
        dtype = NO_DTYPE
        for place, sparse in members:
            if not last_place < place < counts.layout.size:
                raise ValueError(f"optimiser step: parameter {place - 1} has no count")
            weight, grad, ids = variables[next_variable], inputs[next_input], None
            if not (weight.layout.contiguous or (is_dense(&weight.layout) and not sparse)):
                staged.append((contiguous(weight), weight))
                weight = staged[len(staged) - 1][0]
            if sparse:
                grad, ids = contiguous(grad), contiguous(inputs[next_input + 1])
                check_rows(weight, grad, ids)
            else:
                grad = laid_out_as(grad, weight, None)
            next_variable += 1
            next_input += 1 + sparse
            if weight.layout.dtype != dtype:
                dtype, operands = weight.layout.dtype, [options, counts]
                launches.append((dtype, RULES[rule], group, place, operands))
            elif place > last_place + 1:
                operands.extend(SKIPPED * (place - last_place - 1))
            last_place = place
            operands.append(weight)
            operands.append(grad)
            operands.append(ids)
            for slot in range(MOMENTS):
                if moments[slot]:
                    operands.append(laid_out_as(variables[next_variable], weight, staged))
                    next_variable += 1
                else:
                    operands.append(None)
    settings.step.tick = 1
    for dtype, rule, group, place, operands in launches:
        settings.step.rule, settings.step.group, settings.step.first_count = rule, group, place
        launch(STEP, "optimiser step", dtype, tuple(operands), &settings)
        settings.step.tick = 0
    for twin, array in staged:
        copy(twin, array)


def average_step(tuple variables, tuple inputs):
    """Move an average and its residual, in place, towards a target at a rate."""
    cdef Array average = variables[0]
    cdef list staged = []
    if not is_dense(&average.layout):
        staged.append((contiguous(average), average))
        average = staged[0][0]
    residual = laid_out_as(variables[1], average, staged)
    operands = average, residual, laid_out_as(inputs[0], average, None), inputs[1]
    launch(AVERAGE, "EMA", average.layout.dtype, operands, NULL)
    for twin, array in staged:
        copy(twin, array)


def global_norm(arrays, double shrink):
    """`shrink` times the root of the sum of all squares, in float64 if any of the arrays is."""
    cdef list operands = [scalar_array(FLOAT64, shrink)]
    cdef Array array
    cdef int dtype = FLOAT32
    for array in arrays:
        if not is_float(array.layout.dtype):
            raise TypeError(f"global_norm: expected float32 or float64, not {array.dtype}")
        dtype = promote(dtype, array.layout.dtype)
        operands.append(array if is_dense(&array.layout) else copy(array))
    cdef Array out = new_array(dtype, 0, NULL)
    launch(GLOBAL_NORM, "global_norm", dtype, (out, *operands), NULL)
    return out
