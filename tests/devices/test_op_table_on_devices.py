"""Walk the op table on other devices: one that has only the primitives, and those that wrap."""

import pytest
from numpy_device import NumPyDevice
from op_table import DIFFERENTIABLE, TABLE, checks
from op_table.record import FLOATS

import hotgrad as hg

NUMPY = NumPyDevice()


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_values_from_primitives_alone(row):
    for dtype in (*FLOATS, *row.keeps, *row.promotes):
        checks.check_values(row, dtype, wrap=checks.on(NUMPY))
    checks.check_bad_inputs(row, checks.on(NUMPY))


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=str)
def test_derivatives_from_primitives_alone(row):
    checks.check_reverse(row, wrap=checks.on(NUMPY))
    checks.check_forward(row, wrap=checks.on(NUMPY))


@pytest.fixture(scope="module")
def remote():
    with hg.devices.RemoteDevice() as device:
        yield device


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_remote_plain_and_traced(row, remote):
    for inner in (checks.plain, checks.replayed):
        checks.check_values(row, "float32", wrap=checks.on(remote, inner))
    checks.check_bad_inputs(row, checks.on(remote))
    if row.differentiable:
        checks.check_reverse(row, wrap=checks.on(remote, checks.replayed))


@pytest.mark.parametrize("row", TABLE, ids=str)
def test_parallel_over_logging(row):
    with hg.devices.ParallelDevice(["cpu", hg.devices.LoggingDevice()]) as both:

        def last_component(function):
            call = checks.on(both)(function)
            return lambda *tensors: [both.unpack(y)[1] for y in call(*tensors)]

        if row.name != "index":  # a mask has to be read
            checks.check_values(row, "float64", wrap=last_component)
