"""Devices besides the CPU: the protocol for your own, and logging, parallel and remote ones."""

from .._public import publish
from ..core.device import Device, register, resolve
from ..core.operation import PRIMITIVES, Operation
from ..kernels.cuda.settings import configure_cuda
from ._logging import LogEntry, LoggingDevice
from ._parallel import ParallelDevice
from ._remote import RemoteDevice

__all__ = [
    "PRIMITIVES",
    "Device",
    "LogEntry",
    "LoggingDevice",
    "Operation",
    "ParallelDevice",
    "RemoteDevice",
    "configure_cuda",
    "register",
    "resolve",
]
publish(globals())
