"""Tracing a function's ops, planning them, and replaying the plan. Private: use `hotgrad`."""

from .functions import function
from .profiling import profile

__all__ = ["function", "profile"]
