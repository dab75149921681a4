"""What convolution and pooling share: checking a window, and walking its taps in simple ops."""

from collections.abc import Iterable, Iterator
from typing import Any

from ...core.tensor import Tensor
from ...core.typing import Shape, Sizes
from ...kernels.launchers.pooling import Slide, Slides
from ..arguments import integers
from ..remembering import remembered
from ..shape.manipulation import pad
from ..shape.slicing import ADD_TO_SUBSCRIPT, SUBSCRIPT


def padded(x: Tensor, slides: Slides, value: float = 0) -> Tensor:
    widths = [(0, 0), (0, 0), *((each.padding, each.padding + each.overhang) for each in slides)]
    return pad(x, widths, constant_values=value)


def taps_of(shape: tuple[int, ...], slides: Slides) -> Iterator[tuple[Any, ...]]:
    """For each tap of the window, the subscript of what it reads in the padded image."""
    down, across = (
        [
            slice(start, start + (slide.positions(length) - 1) * slide.stride + 1, slide.stride)
            for start in range(0, slide.size * slide.dilation, slide.dilation)
        ]
        for slide, length in zip(slides, shape[2:], strict=True)
    )
    return ((..., rows, columns) for rows in down for columns in across)


def spread_taps(parts: Iterable[Tensor], shape: Sizes, slides: Slides) -> Tensor:
    """An image of `shape`, with a part added to what each tap reads."""
    (down, across), top, side = slides, slides[0].padding, slides[1].padding
    height, width = shape[2] + 2 * top + down.overhang, shape[3] + 2 * side + across.overhang
    whole, total = (*shape[:2], height, width), None
    for part, key in zip(parts, taps_of(shape, slides), strict=True):
        total = ADD_TO_SUBSCRIPT(total, part, whole, key)
    return SUBSCRIPT(total, (..., slice(top, top + shape[2]), slice(side, side + shape[3])))


def sizes_for(what: str, value: Shape, axes: int, least: int) -> tuple[int, ...]:
    given = integers(what, value, least)
    if len(given) not in (1, axes) or max(given) >= 2**31:
        raise ValueError(f"{what} {value} does not suit {axes} axes")
    return given * (axes // len(given))


def per_axis(what: str, value: Shape, axes: int, least: int) -> tuple[int, ...]:
    """A value for the height and one for the width. With one axis, the height gets `least`."""
    if axes == 2 and type(value) is tuple and len(value) == 2:  # a fast path for what layers pass
        down, across = value
        if type(down) is type(across) is int and least <= down == across < 2**31:
            return value
    return (least,) * (2 - axes) + sizes_for(what, value, axes, least)


@remembered
def slides_of(
    shape: Sizes,
    axes: int,
    size: Shape,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    ceil_mode: bool,
) -> Slides:
    if len(shape) not in (axes + 1, axes + 2):
        raise ValueError(f"expected (batch, channels) and {axes} more axes, not shape {shape}")
    down, across = map(
        Slide,
        per_axis("the window", size, axes, 1),
        per_axis("stride", stride, axes, 1),
        per_axis("padding", padding, axes, 0),
        per_axis("dilation", dilation, axes, 1),
    )
    height, width = shape[-2:] if axes == 2 else (1, shape[-1])
    rows = down.positions(height + ceil_mode * (down.stride - 1))
    columns = across.positions(width + ceil_mode * (across.stride - 1))
    if rows < 1 or columns < 1 or height < 1 or width < 1:
        raise ValueError(f"a window of {size} does not fit shape {shape} with padding {padding}")
    return down, across
