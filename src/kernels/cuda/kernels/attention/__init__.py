"""Attention, a tile of scores at a time, so that its memory is linear in the length.

A block owns some queries of one head, or in one of the backward kernels some keys, and one tile's
width of their result's features. It walks along the other axis. A tile in shared memory has a row
for each of the others, and a column for each of its own.

A masked pair has the weight -0.0, which no other has. Where a value is not finite those pairs are
left out, since zero times NaN is NaN.

A kernel that `follows` cuDNN finds its results there already. A block makes its tile again only if
that is in doubt.
"""
