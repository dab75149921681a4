"""The step of an optimiser whose subclass has written its rule in ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.context import changed
from ..core.promotion import convert
from ..core.tensor import Tensor, Variable


def step_by_update(optimizer: Any, grads: Sequence[Any], groups: Any, table: Tensor) -> None:
    """Nothing is assigned until every new value has been worked out and checked."""
    changes: list[tuple[Variable, Tensor]] = []
    ticks = np.zeros(optimizer._counts.size, np.int64)
    ticks[[0, *(count for _, _, members in groups for count, _ in members)]] = 1
    with changed(recorders=()):
        counts = optimizer._counts + ticks
        for number, (_, names, members) in enumerate(groups):
            for count, _ in members:
                kept = optimizer._moments[count - 1]
                param = kept.get("master", optimizer._params[count - 1])
                rate, step = (
                    x.astype(param.dtype).to(param.device)
                    for x in (table[number, 0], counts[count])
                )
                options = optimizer._settled[number] | {"lr": rate, "step": step}
                moments = {name: +kept[name] for name in names}
                grad = convert(optimizer._name, grads[count - 1], param.dtype)
                changes.append((param, optimizer.update(+param, grad, moments, options)))
                if moments.keys() != set(names):
                    raise ValueError(f"{optimizer._name}.update: its moments must stay {names}")
                changes += [(kept[name], moments[name]) for name in names]
    for variable, value in changes:
        if not isinstance(value, Tensor) or value.shape != variable.shape:
            raise ValueError(
                f"{optimizer._name}.update: expected a tensor of shape {variable.shape}, "
                f"got {getattr(value, 'shape', value)!r}"
            )
    for variable, value in [*changes, (optimizer._counts, counts)]:
        variable.assign(value)
