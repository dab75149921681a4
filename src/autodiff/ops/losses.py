"""Losses ops."""

__all__: list[str] = []
