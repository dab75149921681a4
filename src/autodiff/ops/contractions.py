"""Contractions ops."""

__all__: list[str] = []
