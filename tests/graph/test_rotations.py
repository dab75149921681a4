"""Rotary positions that are written in simple ops run as the rope kernel, with the same bits."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hotgrad as hg
from hotgrad.kernels.arrays.array import from_numpy
from hotgrad.kernels.launchers.rotary import rotate


def drawn(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def joined(formula, axis=-1):
    return lambda x, c, s: hg.concat(formula(*hg.split(x, 2, axis), c, s), axis)


def rotations_in(function, *arrays):
    """How many a trace finds, once its replay has given the bits of the plain function."""
    traced, tensors = hg.function(function), list(map(hg.asarray, arrays))
    traced(*[x + 1 for x in tensors])
    found = traced(*tensors)
    assert traced.cache_info().hits == 1
    np.testing.assert_array_equal(found.numpy(), function(*tensors).numpy())
    return str(traced.graph(*tensors)).count("rope")


USUAL = joined(lambda a, b, c, s: [a * c - b * s, b * c + a * s])


@pytest.mark.parametrize(
    ("formula", "count"),
    [
        (lambda a, b, c, s: [a * c - b * s, b * c + a * s], 1),
        (lambda a, b, c, s: [c * a - s * b, a * s + c * b], 1),
        (lambda a, b, c, s: [a * c + b * s, b * c - a * s], 1),
        (lambda a, b, c, s: [a * c + b * s, -a * s + b * c], 1),
        (lambda a, b, c, s: [-b * s + a * c, b * c - -a * s], 1),
        (lambda a, b, c, s: [a * c - b * s, b * c - a * s], 0),
        (lambda a, b, c, s: [a * c + b * s, b * c + a * s], 0),
        (lambda a, b, c, s: [a * c - b * s, b * s + a * c], 0),
        (lambda a, b, c, s: [a * c - b * s, b * c + b * s], 0),
        (lambda a, b, c, s: [-a * c - b * s, b * c + a * s], 0),
        (lambda a, b, c, s: [a * c - b * s, b * c + a * c], 0),
        (lambda a, b, c, s: [a * c - b * s, b * c + a * s, a], 0),
    ],
)
def test_only_a_rotation_is_recognised(formula, count):
    assert rotations_in(joined(formula), drawn(3, 5, 40), drawn(5, 20), drawn(3, 1, 20)) == count


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (USUAL, [(5, 8), (3, 5, 4), (4,)]),  # the table makes the result larger
        (USUAL, [(5, 8), (5, 1), ()]),
        (joined(lambda a, b, c, s: [a * c - b * s, b * c + a * s], 0), [(8, 8), (4, 8), (8,)]),
    ],
)
def test_other_shapes_are_left_alone(function, shapes):
    assert rotations_in(function, *[drawn(*shape) for shape in shapes]) == 0


def sliced(x, c, s, first=slice(6), second=slice(6, None)):
    a, b = x[..., first], x[..., second]
    return hg.concat([a * c - b * s, b * c + a * s], -1)


def whole(swap, halves=lambda x: (x[..., :6], x[..., 6:])):
    return lambda x, c, s: x * c + hg.concat(swap(*halves(x)), -1) * s


AS_IN_TRANSFORMERS = whole(lambda a, b: [-b, a])
FORMS = [
    (USUAL, 6),
    (sliced, 6),
    (AS_IN_TRANSFORMERS, 12),
    (whole(lambda a, b: [b, -a]), 12),
    (whole(lambda a, b: [-b, a], lambda x: hg.split(x, 2, -1)), 12),
]


def operands(width, dtype=np.float32):
    return [drawn(*shape, dtype=dtype) for shape in [(2, 7, 12), (7, width), (1, 7, width)]]


@pytest.mark.parametrize(("form", "width"), FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("learned", [0, 1])
def test_the_gradient_is_a_rotation_too(form, width, dtype, learned):
    def gradient(*arguments):
        return hg.grad(lambda *given: hg.sum(hg.sin(form(*given))), learned)(*arguments)

    assert rotations_in(gradient, *operands(width, dtype)) == 2 - learned


@pytest.mark.parametrize(
    ("form", "width"),
    [
        (lambda *given: sliced(*given, slice(6, None), slice(6)), 6),
        (lambda *given: sliced(*given, slice(0, None, 2), slice(1, None, 2)), 6),
        (lambda *given: sliced(*given, slice(6), slice(5, 11)), 6),
        (whole(lambda a, b: [b, a]), 12),
        (whole(lambda a, b: [-b, -a]), 12),
        (whole(lambda a, b: [-a, b]), 12),
        (whole(lambda a, b: [-b, a], lambda x: hg.split(x, [5], -1)), 12),
        (whole(lambda a, b: [-b, a], lambda x: hg.split(x + 1, 2, -1)), 12),
        (AS_IN_TRANSFORMERS, 1),
    ],
)
def test_near_misses_and_their_gradients_are_left_alone(form, width):
    assert rotations_in(form, *operands(width)) == 0
    rotations_in(hg.grad(lambda *given: hg.sum(hg.sin(form(*given)))), *operands(width))


def reference(x, cos, sin, interleaved):
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
    turned = a * cos - b * sin, b * cos + a * sin
    return np.stack(turned, -1 if interleaved else -2).reshape(x.shape)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_result_lies_in_memory_as_the_input_does(interleaved):
    for order in itertools.permutations(range(4)):
        x = drawn(9, 1, 50, 11, 38).transpose(*order, 4)
        cos, sin = drawn(x.shape[3], 19), drawn(x.shape[1], 1, 1, 38)[..., ::2]
        found = rotate(*map(from_numpy, (x, cos, sin)), interleaved).numpy()
        np.testing.assert_array_equal(found, reference(x, cos, sin, interleaved))
        assert found.transpose(*np.argsort(order), 4).flags.c_contiguous


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [1, 7, 16, 37])
def test_the_input_and_the_result_may_be_bfloat16(pairs, interleaved):
    cos, sin = drawn(5, pairs), drawn(pairs)
    for given, wanted in itertools.product((np.float32, bfloat16), repeat=2):
        x = drawn(3, 5, 2 * pairs, dtype=given)
        found = rotate(*map(from_numpy, (x, cos, sin)), interleaved, np.dtype(wanted)).numpy()
        assert found.dtype == wanted
        expected = reference(x.astype(np.float32), cos, sin, interleaved).astype(wanted)
        np.testing.assert_array_equal(found.astype(float), expected.astype(float))
