"""The base class of layers and models."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from .. import ops
from .._state import check_keys, count_of, fitted
from ..core.context import context, guard_attribute
from ..core.dispatch import assign
from ..core.live import set_live
from ..core.tensor import Tensor, Variable
from ..ops import stop_gradient

_ARRAY_TYPES = Tensor, np.ndarray


class _Entry(NamedTuple):
    name: str
    value: Module | Variable | _Lost
    is_buffer: bool


class _Lost(NamedTuple):
    """Stands for a plain tensor or array, which is a lost parameter if a Variable was there."""

    kind: type


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model: subclass it, keep Variables and modules in attributes, write `forward`.

    Children are also found inside lists, tuples and dicts, and behind `hotgrad.checkpoint` and
    `hotgrad.function`. Every Variable is a parameter, frozen or not, unless it is a buffer.
    """

    # Defaults on the class, so that a subclass need not call `super().__init__()`.
    _training = True
    _buffer_names: frozenset[str] = frozenset()
    # Buffers that only count, which other libraries' states leave out or hold in other forms.
    _counter_names: frozenset[str] = frozenset()
    # Where Variables have been seen, after `__init__` and at each walk. A `__setattr__` could
    # tell as much, but would slow every assignment down.
    _variable_names: frozenset[str] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(init := vars(cls).get("__init__")):
            cls.__init__ = _noting_variables(init)  # type: ignore[method-assign]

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

    def train(self, mode: bool = True) -> Self:
        """Put this module and all below it in training mode, or take them out of it."""
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Turn dropout off, and make batch norms use their running statistics."""
        return self.train(False)

    def register_buffer(self, name: str, value: Any) -> None:
        """Keep `value` in attribute `name` as a Variable that is saved but is no parameter."""
        setattr(self, name, None if value is None else Variable(value, trainable=False))
        self._buffer_names = self._buffer_names | {name}

    def children(self) -> list[Module]:
        """The modules directly below this one."""
        return [entry.value for entry in _own(self) if isinstance(entry.value, Module)]

    def modules(self) -> list[Module]:
        """This module and all below it, each once."""
        below = (entry.value for entry in _walk(self) if isinstance(entry.value, Module))
        return list({id(module): module for module in (self, *below)}.values())

    def named_parameters(self) -> list[tuple[str, Variable]]:
        """Each parameter with its dotted name. A shared one comes once, under its first name."""
        return _parameters_among(_walk_and_warn(self))

    def parameters(self) -> list[Variable]:
        """The parameters, a shared one once, without buffers."""
        return [variable for _, variable in _parameters_among(_walk_and_warn(self))]

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of parameters and buffers, under every name that they have."""
        entries = _walk_and_warn(self)
        return {name: stop_gradient(x) for name, x, _ in entries if isinstance(x, Variable)}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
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

    def to(self, target: Any) -> Self:
        """Move every Variable to a device, or cast the floating ones to a dtype, in place."""
        variables = list({id(each): each for each in variables_of(self).values()}.values())
        dtype = _float_dtype_or_none(target)
        if dtype is None:
            values = [stop_gradient(variable).to(target) for variable in variables]
        else:
            variables = [variable for variable in variables if variable.dtype.kind == "f"]
            values = [ops.astype(stop_gradient(variable), dtype) for variable in variables]
        for variable, value in zip(variables, values, strict=True):
            assign(variable, value)
        return self

    def __repr__(self) -> str:
        lines = [
            "  " * (name.count(".") + 1) + f"{name}: {_summary(value)}"
            for name, value, _ in _walk(self)
            if isinstance(value, Module)
        ]
        return "\n".join([_summary(self), *lines])

    def _holders_by_name(self) -> Mapping[str, Any]:
        return vars(self)


# These are not methods, so that no attribute of a subclass can hide one.
def _summary(module: Module) -> str:
    settings = [
        f"{name}={value!r}"
        for name, value in vars(module).items()
        if not name.startswith("_") and _is_setting(value)
    ]
    return f"{type(module).__name__}({', '.join(settings)})"


def _own(module: Module) -> list[_Entry]:
    """Direct members in PyTorch's order: parameters, buffers, then modules."""
    for name in module._buffer_names:
        if not isinstance(held := getattr(module, name, None), Variable | None):
            raise TypeError(
                f"{type(module).__name__}: the buffer {name!r} was replaced by a "
                f"{type(held).__name__}, which would not be saved. Change it with assign()"
            )
    entries, variable_names = [], set()
    for attribute, holder in module._holders_by_name().items():
        for name, value in _members(attribute, holder):
            if isinstance(value, Variable):
                variable_names.add(name)
            if not isinstance(value, _Lost) or name in module._variable_names:
                entries.append(_Entry(name, value, attribute in module._buffer_names))
    _note_variables(module, variable_names)
    return sorted(entries, key=lambda entry: (isinstance(entry.value, Module), entry.is_buffer))


def _note_variables(module: Module, names: set[str]) -> None:
    # A traced function that only lists the parameters must not be seen to change the module.
    if not names <= module._variable_names and context().runner is None:
        vars(module)["_variable_names"] = module._variable_names | names


def _noting_variables(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_and_note(self: Module, /, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        names = {
            name
            for attribute, holder in vars(self).items()
            if isinstance(holder, Variable | list | tuple | dict)
            for name, value in _members(attribute, holder)
            if isinstance(value, Variable)
        }
        _note_variables(self, names)

    return init_and_note


def _walk_and_warn(module: Module) -> list[_Entry]:
    """Every entry, for a public method whose caller should hear of any lost parameter."""
    entries = list(_walk(module))
    for name, value, _ in entries:
        if isinstance(value, _Lost):
            warnings.warn(
                f"{type(module).__name__}: {name!r} was a Variable and is now a plain "
                f"{value.kind.__name__}, so it is neither trained nor saved. `w *= 0.1` and "
                "`w = ...` replace a Variable; change it with assign(), as in `w.assign(w * 0.1)`",
                stacklevel=3,
            )
    return entries


def _parameters_among(entries: list[_Entry]) -> list[tuple[str, Variable]]:
    found: dict[int, tuple[str, Variable]] = {}
    for name, value, is_buffer in entries:
        if isinstance(value, Variable) and not is_buffer:
            found.setdefault(id(value), (name, value))
    return list(found.values())


def _as_count(name: str, value: Any) -> Any:
    """Casting or averaging a whole state makes its counts floats, and not always whole ones."""
    fits = isinstance(value, Tensor) and value.dtype.kind != "f" and not value.ndim
    return value if fits else count_of(name, value, round_down=True)


def _walk(module: Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[_Entry]:
    above = (*above, id(module))
    for name, value, is_buffer in _own(module):
        if id(value) in above:  # a child's reference to its parent
            continue
        yield _Entry(prefix + name, value, is_buffer)
        if isinstance(value, Module):
            yield from _walk(value, f"{prefix}{name}.", above)


def variables_of(module: Module) -> dict[str, Variable]:
    """Parameters and buffers, under every name that they have."""
    return {name: value for name, value, _ in _walk(module) if isinstance(value, Variable)}


def _members(
    name: str, value: Any, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Module | Variable | _Lost]]:
    if isinstance(value, Module | Variable):
        yield name, value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in above:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{name}.{key}", item, (*above, id(value)))
    elif callable(value) and isinstance(inner := inspect.unwrap(value), Module):
        yield name, inner
    elif isinstance(value, _ARRAY_TYPES):
        yield name, _Lost(type(value))


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def _float_dtype_or_none(target: Any) -> np.dtype[Any] | None:
    """The dtype that `target` names, or None if it should be a device."""
    if not isinstance(target, str | type | np.dtype):
        return None
    try:
        dtype = np.dtype(target)
    except TypeError:
        return None
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"Module.to: the dtype must be float32 or float64, got {dtype}")
    return dtype
