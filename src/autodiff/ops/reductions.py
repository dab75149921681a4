"""Reductions ops."""

__all__: list[str] = []
