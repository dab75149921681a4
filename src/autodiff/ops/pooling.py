"""Pooling ops."""

__all__: list[str] = []
