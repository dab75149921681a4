# The part of the dispatch that involves devices. An array's `device` is None on the CPU.
# Needs the imports of dispatch.pyx.


def same_array(array):
    return array


def transfer(Array array not None, device):
    """The same values on a device, behind a handle of their own."""
    if array.device is not None and array.device is device:
        return run_on(device, IDENTITY, (array,), ())
    return copy_across(array, device)


IDENTITY = Op(
    "identity", same_array, vjp=[PASS], jvp="linear", decomposition=lambda x: x,
    dtypes=ANY_DTYPE, ignores_device_block=True, batch=by_broadcasting,
)
# The tape brings each gradient back to its source's device.
COPY = Op(
    "to", transfer, "x", "device", vjp=[PASS], jvp="linear", handles_devices=True,
    batch=by_broadcasting,
)


cpdef Tensor moved(Tensor tensor, device):
    return tensor if tensor.device is device else apply(COPY, (tensor,), (device,))


@cache
def made_by_device(op):
    """For an op without inputs, a version that takes its result's device as an attribute."""
    return Op(
        op.name, lambda device, op, attrs: run_on(device, op, (), attrs), "", "device op attrs",
        label=op.label, handles_devices=True, recipe=(made_by_device, (op,)),
    )


cdef object device_for(Op op, tuple inputs):
    """Where an op must run: on the device of the enclosing block, or else on that of its inputs."""
    if context().device is not None and not op.ignores_device_block:
        return context().device
    found = CPU
    for tensor in inputs:
        if tensor is not None and tensor.device is not CPU:
            if found is not CPU and tensor.device is not found:
                raise ValueError(
                    f"{op.label}: its inputs are on {found} and on {tensor.device}. Move one with "
                    ".to(), or run the op inside `with hotgrad.device(...)`"
                )
            found = tensor.device
    return found


cdef object apply_quickly(Op op, PyObject** inputs, Py_ssize_t count, tuple attrs, Context state):
    """The fast path, by the device's `_run_arrays`. It returns None if it does not apply."""
    cdef list arrays = [None] * count
    cdef Py_ssize_t index
    cdef Array array
    if state.runner is not None or state.transform is not None or op.on_host or (
        op.differentiated_by_decomposition and tracks_any(state.recorders, inputs, count)
    ):
        return None
    device = None
    for index in range(count):
        if <object>inputs[index] is None:
            continue
        array = (<Tensor>inputs[index]).array
        if array.device is None:
            if array.layout.ndim or array.layout.dtype == BFLOAT16 or (
                type(<object>inputs[index]) is not Tensor
                or tracks_any(state.recorders, inputs + index, 1)
            ):
                return None
        elif device is None:
            device = array.device
        elif array.device is not device:
            return None
        arrays[index] = array if array.device is None else array.handle
    if device is None or (state.device is not None and state.device is not device):
        return None
    run = device._run_arrays
    if run is None:
        return None
    made = run(device._planner(op) if op.name in device.launchers else op.cpu, tuple(arrays), attrs)
    if made is None:
        return None
    if type(made) is tuple:
        result = tuple([wrap(device_array(device, each)) for each in <tuple>made])
    else:
        result = wrap(device_array(device, made))
    for recorder in state.recorders:
        (<Recorder>recorder).record_at(op, inputs, count, attrs, result)
    return result


cdef object apply_after_moving(Op op, tuple inputs, tuple attrs):
    """Copy the inputs to where the op must run, and apply it. None if they are all there."""
    device = device_for(op, inputs)
    if not inputs and device is not CPU:
        return apply(made_by_device(op), (), (device, op, attrs))
    if all([x is None or x.device is device for x in inputs]):
        return None
    return apply(op, tuple([x if x is None else moved(x, device) for x in inputs]), attrs)


cdef object execute_on_device(Op op, tuple inputs, tuple attrs):
    arrays = arrays_of(items_of(inputs), len(inputs), ())
    made = run_on([x.device for x in arrays if x is not None][0], op, arrays, attrs)
    return tuple([wrap(each) for each in made]) if type(made) is tuple else wrap(made)


cdef tuple on_device_of_variables(Op op, tuple variables, tuple inputs):
    """The inputs of an update, on its Variables' device."""
    device = variables[0].device
    for variable in variables:
        if variable.device is not device:
            raise ValueError(f"{op.label}: its Variables are on {device} and on {variable.device}")
    with changed(recorders=()):
        return tuple([moved(x, device) for x in inputs])


cdef object update_on_device(Op op, tuple variables, tuple inputs, tuple attrs):
    # Take references first, so that a Variable that is also an input counts as shared.
    given = arrays_of(items_of(inputs), len(inputs), ())
    give_up_shared(variables)
    arrays = arrays_of(items_of(variables), len(variables), given)
    made = run_on(arrays[0].device, op, arrays, attrs, len(variables))
    for variable, array in zip(variables, made, strict=True):
        rebind(variable, array)
