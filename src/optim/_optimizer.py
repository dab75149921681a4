"""What the optimisers share: parameter groups, the one-pass step, and their state."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import ops
from .._public import user_frame
from .._state import check_keys, count_of, fitted
from ..core.context import changed, context, guard_attribute
from ..core.device import CPU, Device
from ..core.dispatch import Op, peek, update
from ..core.execution import values_of
from ..core.live import set_live
from ..core.placement import rebind
from ..core.promotion import convert
from ..core.tensor import Tensor, Variable
from ..core.typing import TensorLike
from ..kernels.arrays.array import Array, from_numpy, is_bfloat16, promote_types
from ..kernels.launchers.optimizers import optimizer_step
from ..ops.nn.embedding import RowSparse
from ._operands import line_up
from ._own_rules import step_by_update
from ._parameters import as_list, checked_parameters
from ._schedules import Schedule
from ._states import check_nesting, from_pytorch, is_pytorch_s, was_scheduled
from ._unfused import step_in_ops

Group: TypeAlias = dict[str, Any]  # "params", and options of several types
Params: TypeAlias = Iterable[Variable] | Iterable[Mapping[str, object]]
# For each group, its rule's name and moments. Plain tuples, since pickles hold them.
Layout: TypeAlias = tuple[tuple[str, tuple[str | None, ...]], ...]
_UNKNOWN = 0, -1
_SQUARES = {"exp_avg_sq", "max_exp_avg_sq", "square_avg"}  # moments that must not be negative
# A bfloat16 parameter has a float32 master copy among its moments. Updates go to the copy, so that
# updates too small to change a bfloat16 value still add up.
_MASTER = "master"
_OWN_RULE = "update"  # the start of the name of a subclass's rule

_STEP = Op(
    "optimizer_step",
    optimizer_step,
    "*tensors",
    "groups",
    decomposition=step_in_ops,
    module=__name__,
)
# An op on the host, so that a traced step calls the schedule each time. The trace does not
# keep the optimiser alive.
_OPTIONS = Op(
    "optimizer_options",
    lambda counts, owner: owner._options(counts),
    "counts",
    "owner",
    on_host=True,
    can_fail=True,
    handles_devices=True,
)


class UpdateRule(NamedTuple):
    """A group's update rule and its coefficients, as the kernel takes them."""

    name: str
    moments: tuple[str | None, ...]  # the kernel's three, with None for one that is not kept
    rates: tuple[float, ...]


class Optimizer:
    """The base of the optimisers.

    `params` is a list of Variables, or of dicts that hold "params" and their own options.
    Options can be changed between steps, in `param_groups`.

    For an optimiser of your own, subclass this, name its `moments`, and write `update`.
    """

    moments: tuple[str, ...] = ()
    """The names of the tensors that a subclass keeps for each parameter. They start as zeros."""

    _set_while_tracing = False  # `lr` may then change in the middle of a replay
    _defaults: Group | None = None  # missing from pickles of older versions
    _replacements = 0  # counts swaps of its own Variables; each one invalidates traces

    def __init__(self, params: Params, defaults: Group) -> None:
        self._name = type(self).__name__
        self._defaults, given = defaults, as_list(self._name, params)
        if not (given and all(isinstance(each, Mapping) for each in given)):
            given = [{"params": given}]
        self.param_groups = [self._group(each, defaults) for each in given]
        self._members = [tuple(group["params"]) for group in self.param_groups]
        self._params = checked_parameters(self._name, [x for own in self._members for x in own])
        self._counts = Variable(np.zeros(1 + len(self._params), np.int64), trainable=False)
        self._moments: list[dict[str, Variable]] = [{} for _ in self._params]
        self._table = Variable(np.zeros(0), trainable=False)  # the groups' options, kept on the CPU
        self._settled: list[Group] = []  # `param_groups`, as of the last `_refresh`
        self._expected = _UNKNOWN  # the next step's number, and the count of device errors so far
        self._refresh()

    @property
    def params(self) -> list[Variable]:
        """All the parameters, in the order in which `step` takes their gradients."""
        guard_attribute(self, "_replacements")
        return list(self._params)

    @property
    def lr(self) -> float | Schedule:
        """The first group's learning rate, or its schedule. Setting it sets every group's."""
        guard_attribute(self, "_rate")
        return self._rate

    @lr.setter
    def lr(self, rate: float | Schedule) -> None:
        if not callable(rate):
            self._number("lr", rate)
        set_live(self, "_rate", rate)
        if context().runner is not None:
            self._set_while_tracing = True
            self._refresh()

    @property
    def _rate(self) -> float | Schedule:
        rate: float | Schedule = self.param_groups[0]["lr"]
        return rate

    @_rate.setter
    def _rate(self, rate: float | Schedule) -> None:
        for group in self.param_groups:
            group["lr"] = rate

    def step(self, grads: Sequence[TensorLike | None]) -> None:
        """Update the parameters from a gradient or None for each. A refusal changes nothing."""
        if not isinstance(grads, (list, tuple)):
            raise TypeError(f"{self._name}.step: expected a list, got {type(grads).__name__}")
        if type(grads) is tuple and len(grads) == 2 and _is_clipped_pair(grads):
            raise ValueError(
                f"{self._name}.step: got the pair (gradients, norm) that clip_by_global_norm "
                "returns. Unpack it, and pass the gradients alone"
            )
        if len(grads) != len(self._params):
            raise ValueError(
                f"{self._name}.step: got {len(grads)} gradients for {len(self._params)} parameters"
            )
        if context().device is not None:  # a step runs where its parameters are
            with changed(device=None):
                return self.step(grads)
        if (runner := context().runner) is not None and self.param_groups != self._settled:
            runner.refuse("it changes an optimiser's param_groups. Set its `lr` instead")
        guard_attribute(self, "_structure")
        layout, scheduled = self._structure
        variables, inputs, groups, narrow = line_up(self, grads, layout)
        if not inputs:
            raise ValueError(
                f"{self._name}.step: every gradient is None, or is for a frozen parameter. A tape "
                "gives None if the loss was computed or changed, as by `loss / 4`, after its "
                "`with` block closed"
            )
        device = variables[0].device
        if self._counts.device is not device:
            self._counts = Variable(self._counts.to(device), trainable=False)
            self._replacements += 1
        guard_attribute(self, "_replacements")
        counts = self._counts if device is CPU else None
        options = _OPTIONS(counts, weakref.proxy(self)) if scheduled else self._table
        for index in narrow:
            self._moments[index][_MASTER].assign(self._master_value(index))
        if layout[0][0].startswith(_OWN_RULE):
            step_by_update(self, grads, groups, options)
        else:
            update(_STEP, (self._counts, *variables), (options, *inputs), groups)
        for index in narrow:
            self._params[index].assign(self._moments[index][_MASTER])

    def update(
        self, param: Tensor, grad: Tensor, moments: dict[str, Tensor], options: Group
    ) -> Tensor:
        """A subclass's rule, in ops: return the new value, and put new moments in the dict.

        `options` are the group's. Its "lr" is a tensor, and so is its "step", which counts from 1.
        """
        raise NotImplementedError("use SGD, Adam, AdamW or RMSprop, or write update in a subclass")

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a dict of "params" and their own options. They come last in `params`."""
        if not isinstance(group, Mapping):
            raise TypeError(
                f"{self._name}: a parameter group is a dict, got {type(group).__name__}"
            )
        added = self._group(group, self._defaults or self.param_groups[0])
        params = checked_parameters(self._name, self._params + added["params"])
        self._table_row(added, self._update_rule(added), None)
        if (runner := context().runner) is not None:
            runner.refuse("it adds a parameter group")
        with changed(device=None):
            counts = ops.pad(self._counts, (0, len(added["params"])))
        self._counts, self._params = Variable(counts, trainable=False), params
        self.param_groups.append(added)
        self._members.append(tuple(added["params"]))
        self._moments += [{} for _ in added["params"]]
        self._table = Variable(np.zeros(0), trainable=False)
        self._replacements += 1
        self._refresh()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the counts, the moments and the options. A schedule is not part of it."""
        steps, *counts = self._counts.tolist()
        return {
            "optimizer": self._name,
            "steps": steps,
            "param_groups": [
                {key: x for key, x in group.items() if key != "params" and not callable(x)}
                for group in self.param_groups
            ],
            "state": {
                index: {"step": counts[index]}
                | {name: ops.stop_gradient(self._moment(index, name)) for name in names}
                for index, names in enumerate(self._moment_names(self._layout))
            },
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a state from `state_dict`, or from PyTorch's optimiser of the same name.

        This optimiser keeps its own schedule. It warns if the state was saved with a schedule and
        there is none now. A state that is refused changes nothing.
        """
        check_nesting(state)
        if state.get("optimizer", self._name) != self._name:
            raise ValueError(
                f"load_state_dict: the state is {state['optimizer']}'s, not {self._name}'s"
            )
        if len(state["param_groups"]) != len(self.param_groups):
            raise ValueError(
                f"load_state_dict: the state has {len(state['param_groups'])} groups, "
                f"expected {len(self.param_groups)}"
            )
        unscheduled = any(
            was_scheduled(theirs) and not callable(ours["lr"])
            for ours, theirs in zip(self.param_groups, state["param_groups"], strict=True)
        )
        names = list(enumerate(self._moment_names(self._layout)))
        if is_pytorch_s(state):
            zeros = [
                {x: np.broadcast_to(0.0, self._params[at].shape) for x in own if x != _MASTER}
                for at, own in names
            ]
            state = from_pytorch(self._name, state, self.param_groups, zeros)
        given = {
            f"state.{index}.{k}": x for index, own in state["state"].items() for k, x in own.items()
        }
        for index, own in names:  # the model may have been cast since the state was made
            master = given.pop(f"state.{index}.{_MASTER}", self._params[index])
            if _MASTER in own:
                given[f"state.{index}.{_MASTER}"] = master
        expected = [f"state.{index}.{name}" for index, own in names for name in ("step", *own)]
        check_keys(
            [key for key in expected if key not in given], sorted(given.keys() - set(expected))
        )
        groups = []
        for ours, theirs in zip(self.param_groups, state["param_groups"], strict=True):
            kept = {"lr": ours["lr"]} if callable(ours["lr"]) else {}
            groups.append(self._group({**theirs, **kept, "params": ours["params"]}, ours))
            self._table_row(groups[-1], self._update_rule(groups[-1]), None)
        counts = [count_of("steps", state["steps"])]
        values = []
        for index, own in names:
            counts.append(count_of(f"state.{index}.step", given[f"state.{index}.step"]))
            for name in own:
                key, moment = f"state.{index}.{name}", self._moment(index, name)
                values.append((moment, fitted(key, given[key], moment)))
                if name in _SQUARES and ops.any(ops.less(given[key], 0)):
                    raise ValueError(f"load_state_dict: {key!r} holds squares, but is negative")
        values.append((self._counts, fitted("steps", counts, self._counts)))
        if unscheduled:
            warnings.warn(
                f"load_state_dict: the state was saved with a learning rate schedule, and this "
                f"{self._name} has none, so its rate will stay constant. Set its `lr` to the "
                "schedule before loading",
                stacklevel=user_frame()[1],
            )
        for variable, value in values:
            variable.assign(value)
        self._expected = _UNKNOWN
        for ours, loaded in zip(self.param_groups, groups, strict=True):
            ours.update(loaded)

    def _update_rule(self, group: Group) -> UpdateRule:
        """A subclass's options go into the rule's name, so changing one invalidates traces."""
        if type(self).update is Optimizer.update:
            raise NotImplementedError(
                "use SGD, Adam, AdamW or RMSprop, or write update in a subclass"
            )
        if "lr" not in group:
            raise ValueError(f"{self._name}: an optimiser needs the option 'lr'")
        options = {key: value for key, value in group.items() if key not in ("params", "lr")}
        return UpdateRule(f"{_OWN_RULE} {options!r}", tuple(self.moments), ())

    def _number(self, key: str, value: object, below: float = math.inf) -> float:
        if not isinstance(value, int | float | np.integer | np.floating):
            raise TypeError(f"{self._name}: {key} must be a number, got {value!r}")
        if not 0 <= value < below:
            raise ValueError(f"{self._name}: {key} must be from 0 to below {below}, got {value}")
        return float(value)

    def _group(self, given: Mapping[str, Any], defaults: Group) -> Group:
        if "params" not in given:
            raise ValueError(f"{self._name}: a parameter group needs the key 'params'")
        for key in given.keys() - {"params", *defaults}:
            raise ValueError(f"{self._name}: a parameter group has no option {key!r}")
        members = given["params"]
        return {
            **defaults,
            **given,
            "params": [members] if isinstance(members, Tensor) else [*members],
        }

    def _refresh(self) -> None:
        """Check the options, and work out what follows from them."""
        if [[*map(id, each["params"])] for each in self.param_groups] != [
            [*map(id, members)] for members in self._members
        ]:
            raise ValueError(
                f"{self._name}: its parameters cannot change, except by add_param_group"
            )
        self._recipes = [self._update_rule(group) for group in self.param_groups]
        rows = [
            self._table_row(*pair, None)
            for pair in zip(self.param_groups, self._recipes, strict=True)
        ]
        scheduled = self._set_while_tracing or any(callable(x["lr"]) for x in self.param_groups)
        rebind(self._table, from_numpy(np.array(rows)))
        layout = tuple((rule.name, rule.moments) for rule in self._recipes)
        self._kept, self._expected = (layout, scheduled), _UNKNOWN
        self._settled = [{**group, "params": [*group["params"]]} for group in self.param_groups]
        for index, names in enumerate(self._moment_names(layout)):
            for name in names:
                self._moment(index, name)

    def _prepare_for_tracing(self) -> None:
        """Take up changed options now, so that `step` can tell those that the function changes."""
        with contextlib.suppress(TypeError, ValueError):  # `step` will raise it
            if self.param_groups != self._settled:
                self._refresh()

    @property
    def _structure(self) -> tuple[Layout, bool]:
        """The layout, and whether there is a schedule. A replay's check of it updates the table."""
        if self.param_groups != self._settled:
            self._refresh()
        return self._kept

    @property
    def _layout(self) -> Layout:
        """Each group's rule, and the moments that it keeps."""
        return self._structure[0]

    def _moment_names(self, layout: Layout) -> list[list[str]]:
        pairs = zip(self._members, layout, strict=True)
        return [
            [x for x in names if x is not None] + [_MASTER] * is_bfloat16(param.dtype)
            for members, (_, names) in pairs
            for param in members
        ]

    def _moment(self, index: int, name: str) -> Variable:
        param, moment = self._params[index], self._moments[index].get(name)
        dtype = promote_types(param.dtype, np.float32)
        # The model may have been cast or moved.
        if moment is None or moment.dtype != dtype or moment.device is not param.device:
            with changed(device=None):
                start = ops.zeros_like(param, dtype) if moment is None else moment.astype(dtype)
            moment = self._moments[index][name] = Variable(start.to(param.device), trainable=False)
            self._replacements += 1
        return moment

    def _master_value(self, index: int) -> Tensor:
        """The master copy, except where the parameter has been assigned to since the last step."""
        param, master = self._params[index], self._moments[index][_MASTER]
        with changed(recorders=()):
            return ops.where(master.astype(param.dtype) == param, master, param)

    def _table_row(self, group: Group, rule: UpdateRule, steps: int | None) -> tuple[float, ...]:
        rate = group["lr"]
        if callable(rate):
            rate = 0 if steps is None else rate(steps)
            rate = rate.item() if isinstance(rate, Tensor) else rate
        decay = self._number("weight_decay", group.get("weight_decay", 0))
        return self._number("lr", rate), decay, *rule.rates

    def _options(self, counts: Array | None) -> Array:
        (steps, faults), self._expected = self._expected, _UNKNOWN
        # Reading the count from a device waits for it, so it is predicted unless a step failed.
        if counts is not None or faults != Device._faults_raised:
            steps = int(values_of(counts or peek(self._counts))[0][0])
        pairs = zip(self.param_groups, self._recipes, strict=True)
        table = from_numpy(np.array([self._table_row(*pair, steps) for pair in pairs]))
        self._expected = steps + 1, Device._faults_raised
        return table

    def _fitted(self, index: int, grad: TensorLike, param: Variable) -> Tensor:
        name = f"{self._name}.step: gradient {index}"
        tensor: Tensor
        if isinstance(grad, RowSparse) and is_bfloat16(grad.dtype):
            grad = RowSparse(param, grad.ids, grad.rows.astype(param.dtype))
        if isinstance(grad, RowSparse) and grad.dtype == param.dtype:
            tensor = grad._distinct()
        else:
            tensor = convert(name, grad, param.dtype)
        if tensor.shape != param.shape:
            raise ValueError(f"{name} has shape {tensor.shape}, expected {param.shape}")
        return tensor

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what `_refresh` recomputes, so that pickles name no private classes."""
        return {**vars(self), "_settled": [], "_recipes": [], "_expected": _UNKNOWN}


def _is_clipped_pair(pair: tuple[Any, ...]) -> bool:
    gradients, norm = pair
    return (
        isinstance(gradients, list | tuple | dict)
        and isinstance(norm, Tensor)
        and not norm.ndim
        and all(isinstance(x, Tensor | str | None) for x in gradients)
    )
