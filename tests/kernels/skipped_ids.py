"""Derivatives of an embedding with a padding row, which gather with ids that are skipped."""

import numpy as np

import hotgrad as hg


def check_padding_row_is_skipped(ids, width, dtype, order, wrap):
    """`wrap` turns a function of tensors into the one that is called, as in the op table."""
    rng = np.random.default_rng(0)
    weight, tangent = (np.asarray(rng.integers(1, 9, (5, width)), dtype, order) for _ in range(2))
    upstream = np.ones((*ids.shape, width), dtype)

    def derivatives(ids, weight, tangent, upstream):
        def look_up(weight):
            return hg.embedding(ids, weight, padding_idx=0)

        def weight_gradient(upstream):
            return hg.vjp(look_up, weight)[1](upstream)[0]

        forward = hg.jvp(look_up, [weight], [tangent])[1]
        return [forward, hg.vjp(weight_gradient, upstream)[1](tangent)[0]]

    for found in wrap(derivatives)(*map(hg.asarray, (ids, weight, tangent, upstream))):
        np.testing.assert_array_equal(found.numpy(), tangent[ids] * (ids != 0)[..., None])
