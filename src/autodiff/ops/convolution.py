"""Convolution ops."""

__all__: list[str] = []
