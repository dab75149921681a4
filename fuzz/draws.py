"""The random choices that make a case: options, sizes and shapes."""

import math
import zlib

import numpy as np

# The rough number of elements in a case's largest array, and how often each is drawn.
BUDGETS = {40: 0.25, 1_000: 0.3, 15_000: 0.3, 200_000: 0.15}


class Draw:
    """Everything that it gives follows from the entry's name and the seed."""

    def __init__(self, name, seed):
        self.rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
        self.dtype = self.pick("float32", "float64")
        self.budget = int(self.rng.choice(list(BUDGETS), p=list(BUDGETS.values())))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, value):
        return self.pick(value, None)

    def integer(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def size(self, most, least=1):
        """Every order of magnitude is as likely, and sizes beside a power of two are favoured."""
        most = max(most, least)
        size = int(math.exp(self.rng.uniform(math.log(least), math.log(most + 1))))
        if self.chance(0.3):
            size = 2 ** round(math.log2(size)) + self.integer(-1, 1)
        return min(max(size, least), most)

    def sizes(self, count, budget=None):
        """Sizes whose product is within the budget, and usually near it."""
        sizes, room = [], budget or self.budget
        for left in range(count, 0, -1):
            sizes.append(self.size(room, least=max(room // 4, 1) if left == 1 else 1))
            room = max(room // sizes[-1], 1)
        return tuple(self.rng.permutation(sizes).tolist())

    def shape(self, least_rank=0, most_rank=4, may_be_empty=True):
        shape = list(self.sizes(self.integer(least_rank, most_rank)))
        if shape and may_be_empty and self.chance(0.03):
            shape[self.axis(shape)] = 0
        return tuple(shape)

    def axis(self, shape):
        return self.integer(-len(shape), len(shape) - 1)

    def axes(self, shape):
        """At least one, in any order."""
        return self.permutation(len(shape))[: self.integer(1, len(shape))]

    def permutation(self, count):
        return tuple(self.rng.permutation(count).tolist())

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`, and half the time is `shape`."""
        if self.chance():
            return shape
        return tuple(self.pick(size, size, 1) for size in shape[self.integer(0, len(shape)) :])
