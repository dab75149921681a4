"""Activations ops."""

__all__: list[str] = []
