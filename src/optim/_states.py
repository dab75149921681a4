"""The form of an optimiser's state, and turning PyTorch's into ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._state import check_keys, check_type
from ..core.typing import TensorLike

_PARTS = "optimizer", "steps", "param_groups", "state"


def check_nesting(state: Mapping[str, Any]) -> None:
    """Raise unless `state` has the parts that `Optimizer.state_dict` gives, or PyTorch's does."""
    check_type("the state", state, Mapping)
    if not is_pytorch_s(state):
        check_keys([x for x in _PARTS if x not in state], [x for x in state if x not in _PARTS])
    check_type("'param_groups'", state["param_groups"], Sequence)
    for index, group in enumerate(state["param_groups"]):
        check_type(f"'param_groups.{index}'", group, Mapping)
    check_type("'state'", state["state"], Mapping)
    for index, entry in state["state"].items():
        check_type(f"'state.{index}'", entry, Mapping)


def is_pytorch_s(state: Mapping[str, Any]) -> bool:
    return state.keys() == {"state", "param_groups"}


def was_scheduled(group: Mapping[str, Any]) -> bool:
    """Our states then have no "lr", and PyTorch's have an "initial_lr" as well."""
    return "lr" not in group or "initial_lr" in group


def _options(name: str, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """A group's options, without those for PyTorch's choice of kernel or its schedulers."""
    is_decoupled = name == "AdamW"
    if (
        ours.keys() - theirs.keys()
        or theirs.get("decoupled_weight_decay", is_decoupled) != is_decoupled
    ):
        raise ValueError(f"load_state_dict: the state is of another optimiser than {name}")
    if theirs.get("maximize"):
        raise ValueError("load_state_dict: the state has maximize=True. Negate the loss instead")
    if len(theirs["params"]) != len(ours["params"]):
        raise ValueError(
            f"load_state_dict: a group of the state has {len(theirs['params'])} parameters, "
            f"expected {len(ours['params'])}"
        )
    return {key: theirs[key] for key in ours if key != "params"}


def from_pytorch(
    name: str,
    state: Mapping[str, Any],
    groups: Sequence[Mapping[str, Any]],
    zeros: Sequence[Mapping[str, TensorLike]],
) -> dict[str, Any]:
    """`zeros` has the moments of each parameter, for one that PyTorch has not yet stepped."""
    pairs = zip(state["param_groups"], groups, strict=True)
    options = [_options(name, *pair) for pair in pairs]
    entries = {str(key): entry for key, entry in state["state"].items()}
    keys = [str(key) for group in state["param_groups"] for key in group["params"]]
    converted: dict[int, dict[str, Any]] = {}
    for index, key in enumerate(keys):
        entry = {k: x for k, x in entries.get(key, {}).items() if x is not None}
        # PyTorch's SGD keeps no count, and only its first step differs.
        converted[index] = (
            {**entry, "step": float(entry.get("step", 1))} if entry else {"step": 0, **zeros[index]}
        )
    steps = max(entry["step"] for entry in converted.values())
    return {"optimizer": name, "steps": steps, "param_groups": options, "state": converted}
