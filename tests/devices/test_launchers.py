"""A device that takes whole ops."""

import numpy as np
import pytest
from numpy_device import NumPyDevice

import hotgrad as hg


def taps(slides, out_shape):
    """Each place in a window, with the pixels of the padded image that it reads."""
    for tap in np.ndindex(*(slide.size for slide in slides)):
        pixels = [
            slice(at * slide.dilation, at * slide.dilation + count * slide.stride, slide.stride)
            for at, slide, count in zip(tap, slides, out_shape[2:], strict=True)
        ]
        yield (..., *tap), (..., *pixels)


def padded(x, slides):
    return np.pad(x, [(0, 0), (0, 0), *[(slide.padding,) * 2 for slide in slides]])


def split(x, axis, groups):
    return x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])


class Convolving(NumPyDevice):
    def __init__(self):
        self.taken, self.primitives = [], set()
        self.launchers = {
            "conv2d": self.forward,
            "conv2d_input_grad": self.input_grad,
            "conv2d_weight_grad": self.weight_grad,
        }

    def execute(self, op, inputs):
        self.primitives.add(op.primitive)
        return super().execute(op, inputs)

    def forward(self, x, weight, bias, *, slides, groups, relu, precision):
        if bias is not None or relu:
            return NotImplemented
        self.taken.append(("conv2d", precision))
        sizes = [slide.positions(size) for slide, size in zip(slides, x.shape[2:], strict=True)]
        shape, image = (len(x), len(weight), *sizes), split(padded(x, slides), 1, groups)
        return sum(
            np.einsum("ngchw,goc->ngohw", image[pixels], split(weight, 0, groups)[tap])
            for tap, pixels in taps(slides, shape)
        ).reshape(shape)

    def input_grad(self, g, weight, *, shape, slides, groups, precision):
        self.taken.append(("conv2d_input_grad", precision))
        out = padded(np.zeros(shape, g.dtype), slides)
        for tap, pixels in taps(slides, g.shape):
            factors = split(g, 1, groups), split(weight, 0, groups)[tap]
            split(out, 1, groups)[pixels] += np.einsum("ngohw,goc->ngchw", *factors)
        return out[:, :, slides[0].padding :, slides[1].padding :][..., : shape[2], : shape[3]]

    def weight_grad(self, x, g, *, slides, groups, precision):
        self.taken.append(("conv2d_weight_grad", precision))
        out = np.empty((g.shape[1], x.shape[1] // groups, *(s.size for s in slides)), x.dtype)
        for tap, pixels in taps(slides, g.shape):
            factors = split(g, 1, groups), split(padded(x, slides), 1, groups)[pixels]
            split(out, 0, groups)[tap] = np.einsum("ngohw,ngchw->goc", *factors)
        return out


def gradients(x, weight, bias=None):
    def loss(operands):
        return hg.sum(hg.square(hg.conv2d(*operands, bias, stride=2, padding=1, groups=3)))

    return hg.grad(loss)((x, weight))


def operands(dtype, device):
    """Small integers, so that every order of summing gives the same bits."""
    rng = np.random.default_rng(0)
    shapes = (2, 6, 7, 6), (9, 2, 3, 3)
    return [hg.tensor(rng.integers(-2, 3, shape), dtype, device=device) for shape in shapes]


@pytest.mark.parametrize("wrap", [lambda f: f, hg.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "precision"),
    [("float32", False, "float32"), ("float32", True, "bfloat16"), ("float64", True, "float64")],
)
def test_a_grouped_strided_convolution_and_its_gradients_are_three_whole_ops(
    dtype, autocast, precision, wrap
):
    device, function, expected = Convolving(), wrap(gradients), gradients(*operands(dtype, "cpu"))
    for _ in range(3):
        device.taken.clear()
        with hg.autocast(autocast):
            actual = function(*operands(dtype, device))
        assert device.taken == [(name, precision) for name in device.launchers]
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    assert "matmul" not in device.primitives


def test_what_a_launcher_declines_is_decomposed():
    device, bias = Convolving(), hg.ones(9)
    actual = gradients(*operands("float32", device), bias)
    assert [name for name, _ in device.taken] == ["conv2d_input_grad", "conv2d_weight_grad"]
    assert "matmul" in device.primitives
    for ours, theirs in zip(actual, gradients(*operands("float32", "cpu"), bias), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
