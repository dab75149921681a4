"""Views of arrays, and the two ops that put views together."""
from cpython.slice cimport PySlice_AdjustIndices, PySlice_Unpack
from libc.stdint cimport int64_t

from ..arrays.array cimport Array, new_array, new_array_like, new_view, read_shape, restride
from .._call cimport MAX_RANK, Layout
from .elementwise cimport Formula, contiguous, copy, filled, writable
from ..system.platform cimport multiply_overflows


cdef Array reshape_to(Array array, int ndim, const int64_t* shape):
    """The same elements in row-major order: a view if there is one, or else a copy."""
    cdef Layout new
    cdef int64_t stride = 1
    cdef int axis
    new.ndim = ndim
    for axis in range(ndim):
        new.shape[axis] = shape[axis]
    if array.layout.contiguous or not restride(&array.layout, &new):
        array = contiguous(array)
        for axis in range(ndim - 1, -1, -1):
            new.strides[axis] = stride
            stride *= max(shape[axis], 1)
    return new_view(array, ndim, shape, new.strides, 0)


cpdef Array reshape(Array array, object shape):
    """One size may be -1."""
    cdef Layout new
    cdef int64_t known = 1
    cdef int missing = shape.index(-1) if -1 in shape else -1, axis
    cdef bint fits = True
    if missing >= 0 and shape.count(-1) > 1:
        raise ValueError(f"reshape: only one size can be -1, not as in {shape}")
    read_shape(shape if missing < 0 else (*shape[:missing], 1, *shape[missing + 1:]), &new)
    for axis in range(new.ndim):
        fits &= not multiply_overflows(known, new.shape[axis], &known)
    if missing >= 0 and fits:
        fits = known != 0
        new.shape[missing] = array.layout.size // max(known, 1)
        known *= new.shape[missing]
    if not fits or known != array.layout.size:
        raise ValueError(f"reshape: cannot turn shape {array.shape} into {shape}")
    return reshape_to(array, new.ndim, new.shape)


cdef Array merged_rows(Array array, int kept):
    """A view with all but the last `kept` axes merged into one, or None if that needs a copy."""
    cdef Layout new
    cdef int first = array.layout.ndim - kept, axis
    if first == 1:
        return array
    new.ndim, new.shape[0] = kept + 1, 1
    for axis in range(array.layout.ndim):
        if axis < first:
            new.shape[0] *= array.layout.shape[axis]
        else:
            new.shape[axis - first + 1] = array.layout.shape[axis]
    if array.layout.contiguous or restride(&array.layout, &new):
        return reshape_to(array, new.ndim, new.shape)
    return None


cpdef Array three_axes(Array array, int first, int count=1):
    """Merge the axes before, within and after a run of `count`."""
    cdef int64_t[3] shape = [1, 1, 1]
    cdef int axis, part
    for axis in range(array.layout.ndim):
        part = (axis >= first) + (axis >= first + count)
        if multiply_overflows(shape[part], array.layout.shape[axis], &shape[part]):
            raise ValueError(f"reshape: shape {array.shape} is too large")
    return reshape_to(array, 3, shape)


cdef Array with_new_axis(Array array, int place):
    cdef int64_t shape[MAX_RANK + 1]
    cdef int64_t strides[MAX_RANK + 1]
    cdef int axis
    shape[place], strides[place] = 1, 1
    for axis in range(array.layout.ndim):
        shape[axis + (axis >= place)] = array.layout.shape[axis]
        strides[axis + (axis >= place)] = array.layout.strides[axis]
    return new_view(array, array.layout.ndim + 1, shape, strides, 0)


cpdef Array permute(Array array, tuple axes):
    cdef int64_t shape[MAX_RANK]
    cdef int64_t strides[MAX_RANK]
    cdef int ndim = array.layout.ndim, place, axis, seen = 0
    for place in range(ndim if len(axes) == ndim else 0):
        axis = axes[place]
        if 0 <= axis < ndim:
            seen |= 1 << axis
            shape[place], strides[place] = array.layout.shape[axis], array.layout.strides[axis]
    if seen != (1 << ndim) - 1 or len(axes) != ndim:
        raise ValueError(f"permute_dims: {axes} is not an order of the axes of shape {array.shape}")
    return new_view(array, ndim, shape, strides, 0)


cpdef Array move_axis(Array array, int source, int target):
    if source == target:
        return array
    axes = list(range(array.layout.ndim))
    axes.insert(target, axes.pop(source))
    return permute(array, tuple(axes))


cpdef Array narrow(Array array, int axis, int64_t start, int64_t stop):
    cdef Layout layout = array.layout
    if not (0 <= axis < layout.ndim and 0 <= start <= stop <= layout.shape[axis]):
        raise ValueError(f"{start}:{stop} is not within axis {axis} of shape {array.shape}")
    layout.shape[axis] = stop - start
    return new_view(array, layout.ndim, layout.shape, layout.strides, start * layout.strides[axis])


cpdef Array subscript(Array array, tuple key):
    """NumPy's basic indexing, by ints, slices, None and at most one ellipsis."""
    cdef const Layout* old = &array.layout
    cdef int64_t shape[2 * MAX_RANK + 1]
    cdef int64_t strides[2 * MAX_RANK + 1]
    cdef int64_t offset = 0
    cdef Py_ssize_t start, stop, step, used = 0, dots = 0, added = 0
    cdef int source = 0, count = 0, _skip
    for item in key:
        dots += item is Ellipsis
        added += item is None
    used = len(key) - dots - added
    if used > old.ndim or dots > 1 or added > MAX_RANK:
        raise IndexError(f"index: {key} has too many parts for shape {array.shape}")
    for item in key if dots else (*key, Ellipsis):
        if item is None:
            shape[count], strides[count] = 1, 0
            count += 1
        elif item is Ellipsis:
            for _skip in range(old.ndim - used):
                shape[count], strides[count] = old.shape[source], old.strides[source]
                count, source = count + 1, source + 1
        elif type(item) is slice:
            try:
                PySlice_Unpack(item, &start, &stop, &step)
            except (TypeError, ValueError) as error:
                raise type(error)(f"index: {error}") from None
            shape[count] = PySlice_AdjustIndices(old.shape[source], &start, &stop, step)
            strides[count] = old.strides[source] * (step if shape[count] > 1 else 1)
            offset += start * old.strides[source]
            count, source = count + 1, source + 1
        else:
            if not -old.shape[source] <= item < old.shape[source]:
                raise IndexError(
                    f"index: {item} is out of range for axis {source} of shape {array.shape}"
                )
            start = item
            offset += (start + old.shape[source] if start < 0 else start) * old.strides[source]
            source += 1
    return new_view(array, count, shape, strides, offset)


cdef Formula ADD = Formula("add", 2)


def add_to_subscript(Array base, Array values not None, shape, tuple key):
    """`base`, or zeros of `shape`, with `values` added to the elements that `key` picks."""
    cdef Layout layout
    if base is None:
        read_shape(shape, &layout)
        base = filled(values.layout.dtype, layout.ndim, layout.shape, 0)
    else:
        base = writable(base)
    cdef Array place = subscript(base, key)
    ADD.evaluate((place, values), (), place)
    return base


def split(Array array not None, int axis, tuple bounds):
    return tuple([narrow(array, axis, start, stop) for start, stop in bounds])


def has_channels_last(Array array not None):
    """Whether it is a batch of images in the layout that convolutions make and want."""
    cdef const Layout* x = &array.layout
    if x.ndim < 4 or x.shape[1] < 2 or x.shape[x.ndim - 1] < 2:
        return False
    return x.strides[1] == 1 < x.strides[x.ndim - 1]


cdef Array new_images(const Layout* like):
    """With its dtype and shape, and the channels last."""
    cdef int64_t order[MAX_RANK]
    cdef int axis
    for axis in range(like.ndim):
        order[axis] = 1 if axis == 1 else 1 + like.ndim - axis
    return new_array_like(like.dtype, like.ndim, like.shape, order)


def concatenate(*arguments):
    """The arrays, which have one dtype, and then the axis. Images keep the commoner layout."""
    cdef Py_ssize_t count = len(arguments) - 1, index
    cdef int axis = arguments[count], other
    cdef Array first = arguments[0], array
    cdef Layout layout = first.layout
    cdef int64_t start = 0, last = 0
    cdef bint fits
    layout.shape[axis] = 0
    for index in range(count):
        array = arguments[index]
        fits = array.layout.ndim == layout.ndim
        for other in range(layout.ndim if fits else 0):
            fits &= other == axis or array.layout.shape[other] == layout.shape[other]
        if not fits:
            raise ValueError(
                f"concat: shapes {first.shape} and {array.shape} differ outside axis {axis}"
            )
        layout.shape[axis] += array.layout.shape[axis]
        if layout.shape[axis] < 0:
            raise MemoryError("concat: the result is too large")
        last += array.layout.shape[axis] if layout.ndim > 3 and has_channels_last(array) else 0
    cdef Array out = (
        new_images(&layout) if last and last >= layout.shape[axis] - last
        else new_array(layout.dtype, layout.ndim, layout.shape)
    )
    for index in range(count):
        array = arguments[index]
        copy(array, narrow(out, axis, start, start + array.layout.shape[axis]))
        start += array.layout.shape[axis]
    return out
