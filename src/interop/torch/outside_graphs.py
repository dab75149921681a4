"""Finding what Dynamo leaves outside its graphs, which the back end is never shown."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters, graph_break_reasons
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class EagerOps(TorchDispatchMode):
    """Counts the ops that run in its block, but for those of backward passes."""

    supports_higher_order_operators = True

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # under any other mode, Dynamo compiles nothing

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.__name__.partition(".")[0]
        # Autograd detaches each result that it saves.
        if name != "detach" and torch._C._current_graph_task_id() < 0:
            self._counts[name] += 1
        return op(*args, **(kwargs or {}))


def uncounted(graph: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with _disable_current_modes():
            return graph(*inputs)

    return run


def refusals() -> Counter[str]:
    """Dynamo's messages so far, each for a break in a graph or a function that it gave up on."""
    return counters["graph_break"] + counters["unimplemented"]


def described(messages: Counter[str]) -> list[str]:
    """A line for each of the `refusals` since Dynamo was reset, with its place if that is known."""
    lines = []
    for message in messages:
        explanation = re.search(r"Explanation: (.+)", message)
        why = explanation[1] if explanation else message.partition("\n")[0]
        # A branch on a tensor's value is logged under another name than it is counted under.
        logged = "generic_jump" if message.startswith("Data-dependent branching") else message
        stacks = [x.user_stack for x in graph_break_reasons if x.reason.startswith(logged)]
        places = [f"{Path(x[-1].filename).name}:{x[-1].lineno}: " for x in stacks if x]
        lines += [place + why for place in places or [""]]
    return list(dict.fromkeys(lines))
