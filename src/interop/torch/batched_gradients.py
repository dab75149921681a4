"""Backward passes under `vmap`, as `is_grads_batched` and `jacobian(vectorize=True)` make them.

The upstream gradients then stand for whole batches, and have no memory of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

Upstream = Sequence[torch.Tensor | None]
Found = dict[int, torch.Tensor]


def _by_vmap(g: torch.Tensor | None) -> bool:
    return g is not None and _functorch.is_batchedtensor(g)


def _by_autograd(g: torch.Tensor | None) -> bool:
    """`torch.autograd` has an older `vmap` of its own."""
    return g is not None and _functorch.is_legacy_batchedtensor(g)


def is_batched(upstream: Upstream) -> bool:
    return any(_by_vmap(g) or _by_autograd(g) for g in upstream)


def row_by_row(find: Callable[[Upstream], Found], upstream: Upstream) -> Found:
    """Call `find` for each row, from the innermost batch outwards, and batch the results."""
    if not is_batched(upstream):
        with temporarily_clear_interpreter_stack():
            return find(upstream)
    given: dict[int, Any] = dict(enumerate(upstream))
    wrap: Callable[[torch.Tensor, int, int], torch.Tensor]
    if levels := {at: _functorch.maybe_get_level(g) for at, g in given.items() if _by_vmap(g)}:
        level, wrap = max(levels.values()), _functorch._add_batch_dim
        inner = [at for at in levels if levels[at] == level]
        batches = {at: _functorch._remove_batch_dim(given[at], level, 0, 0) for at in inner}
    else:
        torch._C._vmapmode_increment_nesting()
        level, wrap = (
            torch._C._vmapmode_decrement_nesting(),
            torch._add_batch_dim,
        )  # the only getter
        batched = [at for at, g in given.items() if _by_autograd(g)]
        batches = {at: torch._remove_batch_dim(given[at], level, 0, 0) for at in batched}
    sizes = set(map(len, batches.values()))
    if len(sizes) > 1 or 0 in sizes:
        raise NotImplementedError(
            "hotgrad cannot run an empty batch of gradients, or nested uses of is_grads_batched"
        )
    rows = [
        row_by_row(find, [batches[at][row] if at in batches else g for at, g in given.items()])
        for row in range(sizes.pop())
    ]
    return {at: wrap(torch.stack([row[at] for row in rows]), 0, level) for at in rows[0]}
