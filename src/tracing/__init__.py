"""Tracing a function's ops, planning them, and replaying the plan."""

from .functions import function
from .profiling import profile

__all__ = ["function", "profile"]
