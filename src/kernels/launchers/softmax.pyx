"""Softmax and its relatives on arrays, over their last axis."""
from ..arrays.array cimport Array, is_dense, new_array, new_array_like, same_shape
from .._call cimport BOOL, Layout, Settings, is_float
from .elementwise cimport contiguous, copy, filled
from ..arrays.launch cimport Kernel, launch
from .views cimport merged_rows, move_axis, reshape
from ..cpu.loss.softmax_call cimport *

import numbers
import operator


def bad_label(name, label, row, classes, _):
    return ValueError(f"{name}: label {label} in row {row} is not one of {classes} classes")


cdef Kernel KERNEL = Kernel("softmax", "softmax", explain=bad_label)
cdef Kernel SHARING = Kernel("softmax", "shares")
cdef Kernel WEIGHTING = Kernel("softmax", "weighted", explain=bad_label)
cdef Kernel COLUMNS = Kernel("softmax", "columns", explain=bad_label)
cdef str NAME = "softmax_cross_entropy"
LONGEST_SHARED = SHORT_ROW

cdef enum:
    FEWEST_COLUMNS = 16  # that fill the widest vector
    LONGEST_COLUMN = 1024  # a tile of such columns fits the second-level cache


cdef Array dense_rows(Array x, Array out):
    """`x` as a matrix with dense rows. If that takes a copy, the output's memory holds it."""
    cdef Array rows = merged_rows(x, 1)
    if (
        out is None and rows is not None  # it is only read, and short rows are gathered anyway
        and rows.layout.shape[1] <= SHORT_ROW and rows.layout.shape[0] >= FEWEST_SHORT_ROWS
    ):
        return rows
    if rows is None or (rows.layout.strides[1] != 1 and rows.layout.shape[1] > 1):
        return merged_rows(contiguous(x) if out is None else copy(x, out), 1)
    return rows


cdef Array copied_probabilities(Array x):
    """A copy whose rows merge. The kernel reads short rows by class, so classes may stay apart."""
    cdef int last = x.layout.ndim - 1
    if x.layout.shape[last] > SHORT_ROW or x.layout.strides[last] == 1:
        return contiguous(x)
    return move_axis(contiguous(move_axis(x, last, 0)), 0, last)


cdef Array output_for(Array x):
    if x.donated and x.layout.contiguous:
        x.donated = False
        return x
    return new_array(x.layout.dtype, x.layout.ndim, x.layout.shape)


cdef Array dense_output(Array x):
    """With the layout of `x`, which is dense."""
    if x.donated:
        x.donated = False
        return x
    return new_array_like(x.layout.dtype, x.layout.ndim, x.layout.shape, x.layout.strides)


cdef tuple as_columns(Array x):
    """The shape and strides of a dense array as three axes, with its last one in the middle."""
    classes, inner = x.layout.shape[x.layout.ndim - 1], x.layout.strides[x.layout.ndim - 1]
    return (x.layout.size // (classes * inner), classes, inner), (classes * inner, inner, 1)


cdef int run(str name, int kind, Array out, Array x, Array values) except -1:
    cdef Settings settings
    settings.softmax.kind, settings.softmax.label_smoothing = kind, 0
    cdef Kernel kernel = SHARING if kind == SHARES else KERNEL
    return launch(kernel, name, x.layout.dtype, (out, dense_rows(x, out), values, None), &settings)


def softmax(Array x not None, bint logarithm):
    cdef Array out = output_for(x)
    run("softmax", LOG_SOFTMAX if logarithm else SOFTMAX, out, x, None)
    return out


def softmax_in_any_layout(Array x not None, bint logarithm):
    """Where the last axis is an outer one in memory, the result keeps that layout."""
    cdef const Layout* layout = &x.layout
    cdef Settings settings
    classes, inner = layout.shape[layout.ndim - 1], layout.strides[layout.ndim - 1]
    if not (
        layout.size and inner >= FEWEST_COLUMNS and 1 < classes <= LONGEST_COLUMN
        and is_dense(layout)
    ):
        return softmax(x, logarithm)
    out, view = dense_output(x), as_columns(x)
    settings.softmax.kind = LOG_SOFTMAX if logarithm else SOFTMAX
    settings.softmax.label_smoothing = 0
    operands = out.view(*view), x.view(*view), None, None
    launch(COLUMNS, "softmax", layout.dtype, operands, &settings)
    return out


def shares(Array x not None):
    """The gradient of logsumexp, for rows of 1 to `LONGEST_SHARED` elements."""
    cdef Array out = new_array(x.layout.dtype, x.layout.ndim, x.layout.shape)
    if not 0 < x.layout.shape[x.layout.ndim - 1] <= SHORT_ROW:
        raise ValueError(f"logsumexp: rows of shape {x.shape} are not short")
    run("logsumexp", SHARES, out, x, None)
    return out


def logsumexp(Array x not None):
    if x.layout.size == 0:
        return filled(x.layout.dtype, x.layout.ndim - 1, x.layout.shape, float("-inf"))
    cdef Array values = new_array(x.layout.dtype, x.layout.ndim - 1, x.layout.shape)
    run("logsumexp", LOGSUMEXP, None, x, values)
    return values


cpdef tuple loss_options(object ignore_index, object label_smoothing):
    """Cross-entropy's options, checked, as an int or None and a float."""
    cdef double smoothing
    try:
        if type(label_smoothing) is not float and not isinstance(label_smoothing, numbers.Real):
            raise TypeError  # a tensor would convert, and lose its gradient
        smoothing = label_smoothing
        if ignore_index is not None:
            ignore_index = operator.index(ignore_index)
    except TypeError:
        raise TypeError(
            f"{NAME}: ignore_index must be an integer and label_smoothing a number, "
            f"not {ignore_index!r} and {label_smoothing!r}"
        ) from None
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{NAME}: label_smoothing must be from 0 to 1, not {label_smoothing}")
    if ignore_index is not None and not -2**63 <= ignore_index < 2**63:
        raise ValueError(f"{NAME}: ignore_index {ignore_index} does not fit in int64")
    return ignore_index, smoothing


cdef int set_up_loss(
    Settings* settings, Array logits, Array labels, object ignore_index, double smoothing
) except -1:
    cdef Layout rows = logits.layout
    cdef bint soft = is_float(labels.layout.dtype)
    if rows.ndim == 0 or rows.shape[rows.ndim - 1] == 0:
        raise ValueError(f"{NAME}: logits of shape {logits.shape} have no classes")
    if labels.layout.dtype == BOOL:
        raise TypeError(f"{NAME}: labels must be integers or probabilities, not bool")
    rows.ndim -= 1
    if not same_shape(&labels.layout, &logits.layout if soft else &rows):
        raise ValueError(
            f"{NAME}: {labels.dtype} labels of shape {labels.shape} do not fit logits of shape "
            f"{logits.shape}. Give an integer for each row, or a probability for each logit"
        )
    if soft and ignore_index is not None:
        raise ValueError(f"{NAME}: ignore_index needs integer labels, not {labels.dtype}")
    settings.softmax.kind = PROBABILITIES if soft else CLASSES
    settings.softmax.has_ignore_index = ignore_index is not None
    settings.softmax.ignore_index = 0 if ignore_index is None else ignore_index
    settings.softmax.label_smoothing = smoothing
    return 0


cdef Array flat_labels(Array labels):
    cdef bint soft = is_float(labels.layout.dtype)
    cdef Array flat = merged_rows(labels, soft)
    if flat is None:
        flat = merged_rows(copied_probabilities(labels) if soft else contiguous(labels), soft)
    return flat


cdef int outer_class_axis(Array logits) except -2:
    """Where the classes were in a row-major array, if that suits the kernel for columns, or -1."""
    cdef const Layout* layout = &logits.layout
    cdef int last = layout.ndim - 1, axis
    if (
        last < 1 or not layout.size or layout.strides[last] < FEWEST_COLUMNS
        or not 1 < layout.shape[last] <= LONGEST_COLUMN
    ):
        return -1
    for axis in range(last):
        if move_axis(logits, last, axis).layout.contiguous:
            return axis
    return -1


cdef tuple losses_of(
    Array logits, Array labels, Array weight, object ignore_index, double smoothing, int axis
):
    """`axis` is that of `outer_class_axis`, and `weight` may be None."""
    cdef const Layout* layout = &logits.layout
    cdef int last = layout.ndim - 1
    cdef Settings settings
    set_up_loss(&settings, logits, labels, ignore_index, smoothing)
    cdef bint soft = settings.softmax.kind == PROBABILITIES
    cdef Array loss = new_array(layout.dtype, last, layout.shape), backprop
    cdef Kernel kernel = KERNEL
    if weight is not None:
        if soft or weight.shape != (layout.shape[last],):
            raise ValueError(f"{NAME}: it takes integer labels, and a weight for each class")
        kernel, settings.softmax.kind, weight = WEIGHTING, WEIGHTED, contiguous(weight)
    if axis < 0:
        labels, backprop = flat_labels(labels), output_for(logits)
        operands = backprop, dense_rows(logits, backprop), loss, labels
    else:
        kernel, backprop, view = COLUMNS, dense_output(logits), as_columns(logits)
        labels = reshape(move_axis(labels, last, axis), view[0]) if soft else flat_labels(labels)
        operands = backprop.view(*view), logits.view(*view), loss, labels
    if weight is not None:
        operands += (weight,)
    launch(kernel, NAME, layout.dtype, operands, &settings)
    return loss, backprop


cpdef tuple cross_entropy(Array logits, Array labels, object ignore_index, double smoothing):
    """The loss of each row, and its gradient. Probabilities have the logits' dtype."""
    return losses_of(logits, labels, None, ignore_index, smoothing, -1)


def cross_entropy_in_any_layout(
    Array logits not None, Array labels not None, object ignore_index, double smoothing
):
    """Where the classes are an outer axis in memory, the gradient keeps that layout."""
    return losses_of(logits, labels, None, ignore_index, smoothing, outer_class_axis(logits))


def weighted_cross_entropy(
    Array logits not None, Array labels not None, Array weight not None, object ignore_index,
    double smoothing,
):
    """The same, with integer labels and a weight of the logits' dtype for each class."""
    return losses_of(logits, labels, weight, ignore_index, smoothing, outer_class_axis(logits))
