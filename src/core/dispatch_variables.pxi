# Changing Variables: updates in place, and assignments.
# Needs the imports of dispatch.pyx.


cpdef note_assignment(Variable variable):
    cdef Context state = context()
    for recorder in state.recorders:
        (<Recorder>recorder).assigning(variable)
    if state.transform is not None:
        state.transform.assigning(variable)


cdef bint is_unshared(Tensor tensor) noexcept:
    """Whether nothing else shares this tensor's memory."""
    return count_references(<PyObject*>tensor.array) == 1 and is_sole_owner(tensor.array)


cdef object rebind(Variable variable, Array array):
    variable.array, variable.version, variable.is_abstract = array, next_id(), False


def give_up_shared(variables):
    """Give each Variable on a device a handle that nothing else holds."""
    cdef Variable variable
    for variable in variables:
        if count_references(<PyObject*>variable.array) > 1:
            variable.array = transfer(variable.array, variable.array.device)


cdef object execute_update(Op op, tuple variables, tuple inputs, tuple attrs):
    if is_off_cpu(variables):
        return update_on_device(op, variables, inputs, attrs)
    # Take references first, so that a Variable that is also an input counts as shared.
    cdef tuple input_arrays = arrays_of(items_of(inputs), len(inputs), ())
    cdef Variable variable
    for variable in variables:
        if not is_unshared(variable):
            variable.array = copy(variable.array)
        variable.version = next_id()
    op.cpu(arrays_of(items_of(variables), len(variables), ()), input_arrays, *attrs)


def update(Op op not None, tuple variables, tuple inputs, *attrs):
    """Change Variables in place, by `op.cpu(their arrays, the inputs' arrays, *attrs)`."""
    cdef Context state = context()
    if is_off_cpu(variables) or is_off_cpu(inputs):
        inputs = on_device_of_variables(op, variables, inputs)
    for variable in variables if state.recorders or state.transform is not None else ():
        note_assignment(variable)
    inputs = tuple([with_values(each) for each in inputs])
    cdef Claim turn = claim(variables)
    try:
        if state.runner is None:
            execute_update(op, variables, inputs, attrs)
        else:
            (<Runner>state.runner).update(op, variables, inputs, attrs)
    finally:
        turn.give_up()


def assign(Variable variable not None, Tensor value not None):
    """Make a Variable hold `value`. They share memory until the Variable is updated."""
    cdef Context state = context()
    value = with_values(value)
    if not variable.is_abstract:
        note_assignment(variable)
    if claims_open:
        wait_for_writers((variable, value))
    if state.runner is None:
        rebind(variable, value.array)
    else:
        (<Runner>state.runner).assign(variable, value)
