"""The shapes on which the kernels are raced.

In a case's name, T marks a transposed operand, s a column step of 2, and r reversed rows.
"""

import numpy as np

from .data import LAYOUT_MARKS
from .kernels import bias_add, broadcast_mul, cross_entropy, product

T = "transposed"
LARGEST_DIMENSION = 4096


def _listed_product(m, k, n, note="", **options):
    return product(m, k, n, label=f"{m}x{k}x{n}{note}", **options)


LISTED = {
    "matmul": [
        *(_listed_product(n, n, n) for n in (16, 64, 128, 256, 512, 1024, 2048)),
        _listed_product(512, 512, 512, dtype="float64"),
        _listed_product(128, 784, 256),
        _listed_product(784, 128, 256, " A.T", a=T),
        _listed_product(128, 256, 784, " B.T", b=T),
        _listed_product(256, 256, 10),
        _listed_product(1, 1024, 1024),
        _listed_product(97, 203, 61),
    ],
    "bias_add": [
        bias_add((m, n), label=f"{m}x{n}") for m, n in [(32, 128), (256, 1024), (4096, 4096)]
    ],
    "broadcast_mul": [
        broadcast_mul((256, 1000), (256, 1), label="256x1000 by 256x1"),
        broadcast_mul((64, 32, 28, 28), (32, 1, 1), label="64x32x28x28 by 32x1x1"),
        broadcast_mul((100000, 3), (3,), label="100000x3 by 3"),
    ],
    "cross-entropy": [
        cross_entropy(m, n, label=f"{m}x{n}")
        for m, n in [(64, 10), (4096, 10), (256, 1000), (512, 50257)]
    ],
}

AWKWARD = [
    # Odd sizes
    product(127, 129, 131),
    product(513, 511, 509),
    product(33, 65, 17, a=T, b=T),
    bias_add((1001, 67)),
    # A few rows
    product(2, 2048, 2048),
    product(5, 768, 3072),
    product(4, 768, 3072, b=T),
    # A long inner dimension
    product(8, 100_000, 8),
    product(64, 50_000, 64, a=T),
    product(1, 1_000_000, 1),
    # Narrow outputs
    product(4096, 512, 1),
    product(4096, 256, 3),
    product(512, 4096, 10, a=T),
    # Batches of small matrices
    product(4, 4, 4, batch=(10_000,)),
    product(16, 16, 16, batch=(1000,)),
    product(64, 32, 64, b=T, batch=(16, 4)),
    # Three classes
    cross_entropy(100_000, 3),
    bias_add((100_000, 3)),
    # A few huge rows
    cross_entropy(1, 2_000_000),
    cross_entropy(3, 500_000),
    bias_add((2, 2_000_000)),
    broadcast_mul((3, 1_000_000), (3, 1)),
    # Outer products
    product(2048, 1, 2048),
    broadcast_mul((2048, 1), (1, 2048)),
    # Masks broadcast over middle axes
    broadcast_mul((16, 8, 128, 128), (16, 1, 1, 128)),
    broadcast_mul((16, 8, 128, 128), (16, 1, 128, 128)),
    broadcast_mul((256, 100, 5), (256, 1, 5)),
]

STRIDED = [
    case
    for layout in ("strided", "reversed")
    for case in (
        product(512, 512, 512, a=layout),
        product(512, 512, 512, b=layout),
        bias_add((512, 512), layout),
        broadcast_mul((512, 512), (512, 1), layout),
        cross_entropy(512, 512, layout),
    )
]


def sweep(count=300, seed=0):
    """Random cases with log-uniform dimensions: half are products, the rest the other three.

    Kinds that such dimensions seldom give follow, a few of each.
    """
    rng = np.random.default_rng(seed)
    for index in range(count):
        m, k, n = (round(LARGEST_DIMENSION**power) for power in rng.random(3).tolist())
        a, b = rng.choice(list(LAYOUT_MARKS), 2).tolist()
        dtype = rng.choice(["float32", "float64"]).item()
        factor = [(m, 1), (n,), (m, n)][rng.integers(3)]
        yield [
            *[product(m, k, n, a, b, dtype=dtype)] * 3,
            bias_add((m, n), a, dtype=dtype),
            broadcast_mul((m, n), factor, a, dtype=dtype),
            cross_entropy(m, n, a, dtype=dtype),
        ][index % 6]
    for _ in range(count // 50):
        few, (m, k, n) = rng.integers(1, 33).item(), rng.integers(700, 2500, 3).tolist()
        a, b = rng.choice(["plain", T], 2).tolist()
        yield product(few, k, n, b=b)
        yield product(m, k, n, a, b)
        yield product(1, few, 1, batch=(20 * m,))
        yield broadcast_mul((few, 8, 64, n // 16), (few, 1, 1, n // 16))
