"""Logic ops."""

__all__: list[str] = []
