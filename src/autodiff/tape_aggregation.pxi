# The part of the tape that adds up the gradients that reach one tensor, in place where it can.
# Needs the imports of tape.pyx.


cdef inline bint looks_alike(Tensor a, Tensor b) noexcept:
    return (
        a.array.layout.dtype == b.array.layout.dtype and a.array.layout.contiguous
        and b.array.layout.contiguous and same_shape(&a.array.layout, &b.array.layout)
        and a.array.device is b.array.device
    )


cdef inline bint is_bfloat16(object tensor) noexcept:
    return isinstance(tensor, Tensor) and (<Tensor>tensor).array.layout.dtype == BFLOAT16


cdef object widened(object term):
    return apply(<Op>ASTYPE, (term,), (numpy_dtype(FLOAT32),)) if is_bfloat16(term) else term


cdef inline Tensor fitted(Tensor gradient, Tensor like):
    """Undo the copying, the broadcasting and the promotion that the forward op did.

    The terms of a bfloat16 tensor's gradient may stay float32 until they have all been added.
    """
    if gradient.array.device is not like.array.device:
        gradient = pulled_to(gradient, like.array.device)
    if not same_shape(&gradient.array.layout, &like.array.layout):
        gradient = apply(<Op>SUM_TO, (widened(gradient),), (like.shape,))
    cdef int dtype = like.array.layout.dtype
    if gradient.array.layout.dtype != dtype:
        dtype = FLOAT32 if dtype == BFLOAT16 else dtype
        if gradient.array.layout.dtype != dtype:
            gradient = apply(<Op>ASTYPE, (gradient,), (numpy_dtype(dtype),))
    return gradient


cdef inline bint is_private(object tensor) noexcept:
    """Whether the caller holds the only reference to the tensor and to its memory."""
    return count_references(<PyObject*>tensor) == 1 and is_unshared(<Tensor>tensor)


cdef bint is_wanted_by_a_log(Context state, Tensor tensor) except -1:
    """A checkpoint keeps each input that it cannot make again, but only once the op has run."""
    for recorder in state.recorders:
        if type(recorder) is OpLog and not (<OpLog>recorder).made(tensor):
            return True
    return False


cdef int add_partial(
    Context state, list totals, int64_t slot, Partial partial, Tensor like
) except -1:
    cdef PyObject* operands[MAX_INPUTS]
    cdef Py_ssize_t index
    cdef tuple inputs = partial.inputs
    total = totals[slot]
    totals[slot] = None
    if like.array.layout.dtype == BFLOAT16 and (
        total is not None or "bfloat16" not in partial.op.dtypes.makes
    ):
        total, inputs = widened(total), tuple(map(widened, inputs))
    if total is not None and is_private(total):
        (<Tensor>total).array.donated = not (state.recorders and is_wanted_by_a_log(state, total))
    if len(inputs) >= MAX_INPUTS:
        raise TypeError(f"{partial.op.name}: an op has at most {<int>MAX_INPUTS} inputs")
    operands[0] = <PyObject*>total
    for index in range(len(inputs)):
        operands[index + 1] = items_of(inputs)[index]
    totals[slot] = apply_at(partial.op, operands, 1 + len(inputs), partial.attrs)
    if total is not None:
        (<Tensor>total).array.donated = False
    return 0


cdef int add_conditional(
    Context state, list totals, int64_t slot, object gradient, Tensor like
) except -1:
    (totals[slot], gradient), live, is_masked = unwrapped((totals[slot], gradient), True)
    aggregate(state, totals, slot, gradient, False, like)
    totals[slot] = only_if(totals[slot], live, is_masked)
    return 0


cdef int aggregate(
    Context state, list totals, int64_t slot, object gradient, bint given_up, Tensor like
) except -1:
    """Add a gradient to a slot's total, in place if nothing else can observe that.

    `given_up` says that the caller has no further use for the gradient.
    """
    if type(gradient) is Conditional or type(<object>PyList_GET_ITEM(totals, slot)) is Conditional:
        return add_conditional(state, totals, slot, gradient, like)
    if type(gradient) is Partial:
        return add_partial(state, totals, slot, <Partial>gradient, like)
    given_up = given_up and isinstance(gradient, Tensor) and is_private(gradient)
    cdef Tensor other = fitted(<Tensor?>gradient, like)
    cdef PyObject* arrays[2]
    total = totals[slot]
    if total is None:
        totals[slot] = other
        return 0
    totals[slot] = None
    if isinstance(total, Deferred) and isinstance(other, Deferred):
        totals[slot] = total._plus(other)
        return 0
    if like.array.layout.dtype == BFLOAT16:
        total, other = widened(total), widened(other)
    cdef Tensor donor = <Tensor>total if is_private(total) else other if given_up else None
    if donor is None:
        totals[slot] = apply_pair(ADD, total, other, ())
    elif (
        state.recorders or state.runner is not None or state.transform is not None
        or other.is_abstract or (<Tensor>total).is_abstract
    ):
        donor.array.donated = not is_wanted_by_a_log(state, donor)
        totals[slot] = apply_pair(ADD, total, other, ())
        donor.array.donated = False
    else:  # nothing records ops, so the tensor object can be reused too
        arrays[0], arrays[1] = <PyObject*>(<Tensor>total).array, <PyObject*>other.array
        (<Formula>ADD.cpu).evaluate_at(arrays, (), donor.array)
        totals[slot] = donor
    return 0
