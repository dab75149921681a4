"""Dividing by a multiplication and a shift, since a GPU has no instruction for division."""

from __future__ import annotations

from ..language import device_function

LIMIT = 1 << 31  # of the numbers that can be divided in this way


def divisor(size: int) -> tuple[int, int, int]:
    """The last arguments of `divide_by`."""
    shift = 31 + (size - 1).bit_length()
    return size, -(-(1 << shift) // size), shift


@device_function
def divide_by(number: int, size: int, factor: int, shift: int) -> tuple[int, int]:
    """The quotient and the remainder."""
    quotient = (number * factor) >> shift
    return quotient, number - quotient * size
