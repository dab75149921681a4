"""Dropout ops."""

__all__: list[str] = []
