"""Creation ops."""

__all__: list[str] = []
