"""Modules that only hold others."""

from __future__ import annotations

from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    ValuesView,
)
from typing import Any, Self, overload

from ..core.typing import Structure
from ._module import Module

_Layer = Callable[..., Structure]


def _checked(owner: object, name: object, layer: Any) -> _Layer:
    if isinstance(layer, type) or not callable(layer):
        raise TypeError(
            f"{type(owner).__name__}: layer {name} must be a module or function, got {layer!r}"
        )
    checked: _Layer = layer
    return checked


def _beside_others(owner: Module, layers: Mapping[str, object]) -> Mapping[str, object]:
    """The layers under their own names, and then the owner's other attributes."""
    return {**layers, **{name: x for name, x in vars(owner).items() if name != "_layers"}}


class Sequential(Module):
    """Runs modules or plain functions in turn. They are named 0, 1, 2..., or by one dict."""

    def __init__(self, *layers: _Layer | Mapping[str, _Layer]) -> None:
        self._layers: dict[str, _Layer] = {}
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        for name, layer in enumerate(layers) if named is None else named.items():
            self._add(str(name), layer)

    def append(self, layer: _Layer) -> Self:
        """Add a layer at the end."""
        self._add(str(len(self)), layer)
        return self

    def forward(self, x: Structure) -> Structure:
        """Feed each layer the output of the one before."""
        for layer in self._layers.values():
            x = layer(x)
        return x

    @overload
    def __getitem__(self, index: int | str) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._layers.items())[index]))
        return self._layers[index] if isinstance(index, str) else list(self)[index]

    def __iter__(self) -> Iterator[_Layer]:
        return iter(self._layers.values())

    def __len__(self) -> int:
        return len(self._layers)

    def _add(self, name: str, layer: object) -> None:
        if name in self._layers:
            raise ValueError(f"Sequential: there is already a layer named {name!r}")
        self._layers[name] = _checked(self, name, layer)

    def _attributes_to_search(self) -> Mapping[str, object]:
        return _beside_others(self, self._layers)


class ModuleList(Module):
    """A list of modules, named 0, 1, 2... A plain list in an attribute works as well."""

    def __init__(self, modules: Iterable[_Layer] | None = None) -> None:
        self._layers: list[_Layer] = []
        self.extend(() if modules is None else modules)

    def append(self, module: _Layer) -> Self:
        """Add a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[_Layer]) -> Self:
        """Add several at the end."""
        self._layers += [_checked(self, *pair) for pair in enumerate(modules, len(self))]
        return self

    def insert(self, index: int, module: _Layer) -> None:
        """Add one before place `index`."""
        self._layers.insert(index, _checked(self, index, module))

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __setitem__(self, index: int, module: _Layer) -> None:
        self._layers[index] = _checked(self, index, module)

    def __delitem__(self, index: int | slice) -> None:
        del self._layers[index]

    def __iter__(self) -> Iterator[_Layer]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def _attributes_to_search(self) -> Mapping[str, object]:
        return _beside_others(self, {str(place): x for place, x in enumerate(self._layers)})


class ModuleDict(Module):
    """Modules by name. A plain dict in an attribute works as well."""

    def __init__(
        self, modules: Mapping[str, _Layer] | Iterable[tuple[str, _Layer]] | None = None
    ) -> None:
        self._layers: dict[str, _Layer] = {}
        self.update(() if modules is None else modules)

    def update(self, modules: Mapping[str, _Layer] | Iterable[tuple[str, _Layer]]) -> None:
        """Add or replace several."""
        given = dict(modules)
        for name, module in given.items():
            if not isinstance(name, str) or "." in name:
                raise ValueError(f"ModuleDict: a name must be a string with no dot, got {name!r}")
            _checked(self, name, module)
        self._layers.update(given)

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._layers.keys()

    def values(self) -> ValuesView[_Layer]:
        """The modules."""
        return self._layers.values()

    def items(self) -> ItemsView[str, _Layer]:
        """Each name with its module."""
        return self._layers.items()

    def __getitem__(self, name: str) -> Any:
        return self._layers[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_layers", ()):
            raise AttributeError(f"ModuleDict has no attribute or module {name!r}")
        return self._layers[name]

    def __setitem__(self, name: str, module: _Layer) -> None:
        self.update({name: module})

    def __delitem__(self, name: str) -> None:
        del self._layers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def _attributes_to_search(self) -> Mapping[str, object]:
        return _beside_others(self, self._layers)
