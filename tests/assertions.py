"""Small helpers that the autodiff tests share."""

import numpy as np

import hotgrad as hg


def assert_close(tensor, expected, tolerance=1e-5):
    """`tensor` is a tensor with the shape and, within `tolerance`, the values of `expected`."""
    assert isinstance(tensor, hg.Tensor | hg.Variable)
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=tolerance / 100)


def gradients_of(function, *values, **options):
    """Return the tape's gradient of `function` by each of `values`."""
    sources = [hg.tensor(value) for value in values]
    with hg.GradientTape() as tape:
        for source in sources:
            tape.watch(source)
        target = function(*sources)
    return tape.gradient(target, sources, **options)
