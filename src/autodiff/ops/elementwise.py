"""Elementwise ops."""

__all__: list[str] = []
