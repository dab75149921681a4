"""Selecting items of a list by a mask of booleans, and putting them back."""

from collections.abc import Sequence
from typing import Any


def chosen(items: Sequence[Any], marks: Sequence[Any]) -> list[Any]:
    return [item for item, mark in zip(items, marks, strict=True) if mark]


def spread(items: Sequence[Any], marks: Sequence[Any]) -> list[Any]:
    """The reverse of `chosen`, with None in the other places."""
    rest = iter(items)
    return [next(rest) if mark else None for mark in marks]


def present(items: Sequence[Any]) -> tuple[bool, ...]:
    return tuple([item is not None for item in items])
