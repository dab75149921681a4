"""The base class of layers and models."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from .. import ops
from .._state import check_keys, count_of, fitted
from ..core.context import guard_attribute
from ..core.dispatch import assign
from ..core.live import set_live
from ..core.tensor import Tensor, Variable
from ..core.typing import DeviceLike, TensorLike
from ..kernels.arrays.array import FLOAT_NAMES, dtype_named, is_float_dtype
from ..ops import stop_gradient
from ._members import (
    Parent,
    direct_members,
    distinct,
    parameters_among,
    variables_of,
    walk,
    walk_and_warn,
)

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict(strict=False)` skipped."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Parent):
    """A layer or a model: subclass it, keep Variables and modules in attributes, write `forward`.

    Children are also found inside lists, tuples and dicts, and behind `hotgrad.checkpoint` and
    `hotgrad.function`. Every Variable is a parameter, frozen or not, unless it is a buffer.
    """

    # Defaults on the class, so that a subclass need not call `super().__init__()`.
    _training = True
    # Buffers that are counters. Other libraries' states may omit them, or store them as floats.
    _counter_names: frozenset[str] = frozenset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Call the module itself to run this."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward()")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode. Traced functions follow changes to it."""
        guard_attribute(self, "_training")
        return self._training

    @training.setter
    def training(self, mode: bool) -> None:
        set_live(self, "_training", bool(mode))

    @property
    def trainable(self) -> Any:
        """Only a Variable has this. Setting it on a module freezes nothing: call `freeze`."""
        if "trainable" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no 'trainable', but its parameters do")
        return vars(self)["trainable"]

    @trainable.setter
    def trainable(self, value: object) -> None:
        if isinstance(value, bool):
            warnings.warn(
                f"{type(self).__name__}: setting `trainable` on a module does nothing to its "
                "parameters. Call freeze() or unfreeze()",
                stacklevel=2,
            )
        vars(self)["trainable"] = value

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, or take them out of it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Turn dropout off, and make batch norms use their running statistics."""
        return self.train(False)

    def register_buffer(self, name: str, value: TensorLike | None) -> None:
        """Keep `value` in attribute `name` as a Variable that is saved but is no parameter."""
        setattr(self, name, None if value is None else Variable(value, trainable=False))
        self._buffer_names = self._buffer_names | {name}

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules directly below this one, each once, with their names."""
        return distinct(
            [(x.name, x.value) for x in direct_members(self) if isinstance(x.value, Module)]
        )

    def children(self) -> list[Module]:
        """The modules directly below this one."""
        return [member.value for member in direct_members(self) if isinstance(member.value, Module)]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, as "", and all below it, each once, with their dotted names."""
        return _named_modules(self)

    def modules(self) -> list[Module]:
        """This module and all below it, each once."""
        return [module for _, module in _named_modules(self)]

    def named_buffers(self) -> list[tuple[str, Variable]]:
        """Each buffer with its dotted name. A shared one comes once."""
        return _named_buffers(self)

    def buffers(self) -> list[Variable]:
        """The Variables that are saved, but are no parameters."""
        return [buffer for _, buffer in _named_buffers(self)]

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on this module and all below it, children before their parent."""
        _apply(self, fn, set())
        return self

    def freeze(self) -> Self:
        """Make every parameter untrainable, so that tapes and optimisers pass over it."""
        _set_trainable(self, False)
        return self

    def unfreeze(self) -> Self:
        """Make every parameter trainable."""
        _set_trainable(self, True)
        return self

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """Each parameter with its dotted name. A shared one comes once, under its first name."""
        return parameters_among(walk_and_warn(self))

    def parameters(self) -> list[Variable]:
        """The parameters, a shared one once, without buffers."""
        return [variable for _, variable in parameters_among(walk_and_warn(self))]

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of parameters and buffers, under every name that they have."""
        members = walk_and_warn(self)
        return {name: stop_gradient(x) for name, x, _ in members if isinstance(x, Variable)}

    def load_state_dict(
        self, state: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Assign `state` to the existing Variables, which keep their dtype and device.

        One of a tied Variable's names is enough. Missing and extra keys raise unless `strict` is
        false, and a wrong shape always does. A refused state changes nothing. The result has the
        `missing_keys` and the `unexpected_keys`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"load_state_dict: expected a dict, got {type(state).__name__}")
        variables = variables_of(self)
        given = {name: variable for name, variable in variables.items() if name in state}
        counters = {
            id(getattr(module, name, None))
            for module in self.modules()
            for name in module._counter_names
        }
        covered = {id(variable) for variable in given.values()} | counters
        missing = [name for name, variable in variables.items() if id(variable) not in covered]
        unexpected = [name for name in state if name not in variables]
        if strict:
            check_keys(missing, unexpected)
        loaded: dict[int, tuple[str, Tensor]] = {}
        for name, variable in given.items():
            stored = _as_count(name, state[name]) if id(variable) in counters else state[name]
            value = fitted(name, stored, variable)
            first, other = loaded.setdefault(id(variable), (name, value))
            if first != name and not np.array_equal(value.numpy(), other.numpy(), equal_nan=True):
                raise ValueError(
                    f"load_state_dict: {first!r} and {name!r} are tied, but their values differ"
                )
        for name, value in loaded.values():
            variables[name].assign(value)
        return IncompatibleKeys(missing, unexpected)

    def to(self, target: DeviceLike | DTypeLike) -> Self:
        """Move every Variable to a device, or cast the floating ones to a dtype, in place."""
        variables = list({id(each): each for each in variables_of(self).values()}.values())
        dtype = _float_dtype_or_none(target)
        if dtype is None:
            device = cast(DeviceLike, target)
            values = [stop_gradient(variable).to(device) for variable in variables]
        else:
            variables = [variable for variable in variables if variable._is_float]
            values = [ops.astype(stop_gradient(variable), dtype) for variable in variables]
        for variable, value in zip(variables, values, strict=True):
            assign(variable, value)
        return self

    def __repr__(self) -> str:
        lines = [
            "  " * (name.count(".") + 1) + f"{name}: {_summary(value)}"
            for name, value, _ in walk(self)
            if isinstance(value, Module)
        ]
        return "\n".join([_summary(self), *lines])


# These are not methods, so that no attribute of a subclass can hide one.
def _named_modules(module: Module) -> list[tuple[str, Module]]:
    below = [(name, x) for name, x, _ in walk(module) if isinstance(x, Module)]
    return distinct([("", module), *below])


def _named_buffers(module: Module) -> list[tuple[str, Variable]]:
    members = walk(module)
    return distinct(
        [(x.name, x.value) for x in members if x.is_buffer and isinstance(x.value, Variable)]
    )


def _apply(module: Module, fn: Callable[[Module], object], done: set[int]) -> None:
    done.add(id(module))
    for _, child, _ in direct_members(module):
        if isinstance(child, Module) and id(child) not in done:
            _apply(child, fn, done)
    fn(module)


def _set_trainable(module: Module, trainable: bool) -> None:
    for _, parameter in parameters_among(list(walk(module))):
        if parameter._is_float:
            parameter.trainable = trainable


def _summary(module: Module) -> str:
    settings = [
        f"{name}={value!r}"
        for name, value in vars(module).items()
        if not name.startswith("_") and _is_setting(value)
    ]
    return f"{type(module).__name__}({', '.join(settings)})"


def _as_count(name: str, value: TensorLike) -> TensorLike:
    """Casting or averaging a whole state makes its counts floats, and not always whole ones."""
    fits = isinstance(value, Tensor) and not value._is_float and not value.ndim
    return value if fits else count_of(name, value, round_down=True)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def _float_dtype_or_none(target: object) -> np.dtype[Any] | None:
    """The dtype that `target` names, or None if it should be a device."""
    if not isinstance(target, str | type | np.dtype):
        return None
    try:
        dtype = (
            dtype_named(target)
            if target == "bfloat16" and isinstance(target, str)
            else np.dtype(target)
        )
    except TypeError:
        return None
    if not is_float_dtype(dtype):
        raise TypeError(f"Module.to: the dtype must be {' or '.join(FLOAT_NAMES)}, got {dtype}")
    return dtype
