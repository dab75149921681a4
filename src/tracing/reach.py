"""Walking what a function can reach, to make its guards and to find what it stored.

The walk starts at the function and its arguments. Containers are entered at once. An attribute, a
global or a closure variable is entered when code that names it is about to run, so every value is
seen before the function can change it. Attributes go by name alone: `x.rate` anywhere guards the
`rate` of every object that has been reached.
"""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ..core.containers import REGISTERED, slots_of
from ..core.tensor import Deferred, Tensor, Variable
from . import checks, objects, sources
from .bytecode import WHOLE, ItemUse, Use, Uses
from .checks import is_same
from .guards import Guard
from .places import Call, Contents, Field, Namespace, Place
from .sources import ABSENT

# Beyond these, checking would take longer than any step that tracing could speed up.
MOST_GUARDS, MOST_BYTES = 50_000, 64 << 20
# A layer's mode has a guard of its own, which knows when the function itself has set it.
_FOLLOWED_ELSEWHERE = frozenset({"_training"})
# Used without being named by any code that is watched.
_ALWAYS_NAMED = "__call__", "__wrapped__", "__func__", "__self__", "optimizer"
_HEAP_TYPE = 1 << 9


@dataclass(eq=False)
class Reach:
    """The guards of one trace, and what they read before the call."""

    call: Call
    on_death: Callable[[Any], None]
    guards: list[Guard] = field(default_factory=list)
    places: dict[int, Place] = field(default_factory=dict)  # the first of each object, by its id
    tensors: list[Place] = field(default_factory=list)
    fields: dict[tuple[int, Hashable], Field] = field(default_factory=dict)
    contents: dict[int, Contents] = field(default_factory=dict)
    namespaces: list[Namespace] = field(default_factory=list)
    functions: dict[CodeType, list[Place]] = field(default_factory=dict)
    attribute_uses: dict[str, Uses] = field(default_factory=dict)
    # What cannot be changed by a replay, with a test that the call has left it alone.
    fixed: list[tuple[str, Callable[[], bool]]] = field(default_factory=list)
    generators: list[tuple[Any, str]] = field(default_factory=list)
    cached_tensors: list[Tensor] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    compared_bytes: int = 0

    def __post_init__(self) -> None:
        self._pending: deque[tuple[Place, Uses]] = deque()
        self._closure_uses: dict[CodeType, Mapping[str, Uses]] = {}
        self._name_rules: list[tuple[Callable[[Any], bool], Uses]] = []
        self._start, self._has_huge_container = Place(0, self.call, ""), False
        self.attribute_uses |= dict.fromkeys(_ALWAYS_NAMED, WHOLE)
        self._walk_arguments()
        self.argument_guards = len(self.guards)
        self._follow(self._visit(self._start, sources.Index(0), "the function"), WHOLE)
        self._drain()

    @property
    def is_too_large(self) -> bool:
        too_many = self._has_huge_container or len(self.guards) > MOST_GUARDS
        return too_many or self.compared_bytes > MOST_BYTES

    def _walk_arguments(self) -> None:
        function, args, kwargs, device, autocast, is_taped = self.call
        self.add(self._start, sources.Index(3), checks.Identical(device), "the device")
        self.add(self._start, sources.Index(4), checks.Identical(autocast), "hotgrad.autocast")
        self.add(self._start, sources.Index(5), checks.Identical(is_taped), "the outer tape")
        positional = self.add(
            self._start, sources.Index(1), checks.OfLength(tuple, len(args)), "the call"
        )
        named = self.add(
            self._start, sources.Index(2), checks.WithKeys(dict, (*kwargs,)), "the call"
        )
        code = getattr(inspect.unwrap(function), "__code__", None)
        names = code.co_varnames[inspect.ismethod(function) : code.co_argcount] if code else ()
        for index in range(len(args)):
            name = names[index] if index < len(names) else str(index)
            self._follow(self._visit(positional, sources.Index(index), f"argument {name!r}"), WHOLE)
        for name in kwargs:
            self._follow(self._visit(named, sources.Item(name), f"argument {name!r}"), WHOLE)
        self._drain()

    def add(
        self, holder: Place | None, source: sources.Source, check: checks.Check, path: str
    ) -> Place:
        """Add a guard, and give its place."""
        holder = holder or self._start
        self.guards.append(Guard(holder.slot, source, check, path))
        return Place(len(self.guards), source.read(holder.value), path)

    def weak_root(self, value: object) -> sources.Source:
        return sources.WeakRoot(weakref.ref(value, self.on_death))

    def name_attributes(self, uses: Mapping[str, set[Use | ItemUse]]) -> None:
        """Follow these attributes of every object, those that are reached later too."""
        news = {}
        for name, named in uses.items():
            if not named <= (known := self.attribute_uses.get(name, frozenset())):
                self.attribute_uses[name] = news[name] = known | named
        for namespace in list(self.namespaces) if news else ():
            self._enter_names(namespace, news)
        self._drain()

    def name_every_attribute(self, of: Callable[[Any], bool], uses: Uses) -> None:
        """Follow every attribute of the objects that `of` picks, for code that computes names."""
        if (of, uses) not in self._name_rules:
            self._name_rules.append((of, uses))
            for namespace in list(self.namespaces):
                self._apply_name_rules(namespace)
            self._drain()

    def name_globals(self, scope: dict[str, Any], uses: Mapping[str, Any]) -> None:
        holder = self._root(scope, "")
        for name, named in uses.items():
            self._enter(holder, name, sources.Item, f"the variable {name!r}", frozenset(named))
        self._drain()

    def name_closure(self, code: CodeType, uses: Mapping[str, Any]) -> None:
        self._closure_uses[code] = {name: frozenset(named) for name, named in uses.items()}
        for place in list(self.functions.get(code, ())):
            self._enter_function(place)
        self._drain()

    def reach(self, value: object, path: str) -> None:
        """Walk from a function or a module that the call found in some other way."""
        if id(value) not in self.places:
            self._follow(self._visit(self._start, self.weak_root(value), path), WHOLE)
            self._drain()

    def guard_field(self, stored: Field) -> None:
        """Guard a field that code only names to store it, in case it did store the same value."""
        if stored.place is None:
            stored.place = self._visit_as(stored.before, stored.holder, stored.source, stored.path)

    def _root(self, scope: dict[str, Any], path: str) -> Place:
        if id(scope) not in self.places:
            self.places[id(scope)] = self.add(None, sources.Root(scope), checks.Check(), path)
        return self.places[id(scope)]

    def _visit(self, holder: Place, source: sources.Source, path: str) -> Place:
        return self._visit_as(source.read(holder.value), holder, source, path)

    def _visit_as(self, value: Any, holder: Place, source: sources.Source, path: str) -> Place:
        """Guard a value itself, but nothing in it. A known object keeps its first place."""
        self.guards.append(guard := Guard(holder.slot, source, checks.Check(), path))
        # What lies inside "argument 'model'" goes by "model.weight".
        place = Place(len(self.guards), value, path.split("'")[1] if path[-1:] == "'" else path)
        if objects.is_plain(value):
            guard.check = checks.Equal(value)
        elif (known := self.places.get(id(value))) and type(value) is not tuple:
            guard.check = checks.SameAsSlot(known.slot)
            return known
        else:
            self.places[id(value)], guard.check = place, self._first_check(place)
        return place

    def _first_check(self, place: Place) -> checks.Check:
        value = place.value
        kind = type(value)
        if issubclass(kind, Variable):
            return checks.Both(self._identity(value), checks.SameTensorType(value))
        if issubclass(kind, Tensor):
            if not issubclass(kind, Deferred):
                self.tensors.append(place)
            return checks.SameTensorType(value)
        if issubclass(kind, np.ndarray):
            return checks.SameArray(value, False)
        if issubclass(kind, tuple):
            return checks.OfLength(kind, tuple.__len__(value))
        if issubclass(kind, list | dict) or objects.is_interchangeable(value):
            return checks.OfType(kind)
        return self._identity(value)

    def _identity(self, value: object) -> checks.Check:
        if not type(value).__weakrefoffset__ or isinstance(value, type | ModuleType):
            return checks.Identical(value)
        return checks.WeaklyIdentical(weakref.ref(value, self.on_death))

    def _follow(self, place: Place, uses: Uses) -> None:
        self._pending.append((place, uses))

    def _drain(self) -> None:
        while self._pending and not self.is_too_large:
            place, uses = self._pending.popleft()
            if uses <= place.uses or objects.is_plain(place.value):
                continue
            is_new, was_whole = not place.uses, Use.WHOLE in place.uses
            place.uses |= uses
            if is_new:
                self._open_object(place)
            if not was_whole:
                self._open_container(place, uses)

    def _enter(
        self, holder: Place, key: Hashable, source: Any, path: str, uses: Uses, home: object = None
    ) -> None:
        """Follow a field. `home` stands for its holder where several holders share it."""
        name = id(holder.value if home is None else home), key if home is None else None
        if (entered := self.fields.get(name)) is None:
            reader = source(key)
            entered = self.fields[name] = Field(holder, reader, path, reader.read(holder.value))
        entered.is_stored |= Use.STORE in uses
        before, reads = entered.before, uses - {Use.STORE}
        if Use.CALL in reads and not (callable(before) or hasattr(type(before), "__get__")):
            reads -= {Use.CALL}
        if Use.MEMBERS in reads and not objects.holds_members(before):
            reads -= {Use.MEMBERS}
        if reads:
            self.guard_field(entered)
            assert entered.place is not None
            self._follow(entered.place, WHOLE if reads & {Use.CALL, Use.MEMBERS} else reads)

    def _open_container(self, place: Place, uses: Uses) -> None:
        value, kind = place.value, type(place.value)
        if issubclass(kind, np.ndarray):
            self._open_array(place, uses)
        elif issubclass(kind, tuple):
            self._follow_items(place, tuple(tuple.__iter__(value)))
        elif issubclass(kind, list | dict):
            if id(value) not in self.contents:
                is_list = issubclass(kind, list)
                before = list.copy(value) if is_list else dict(dict.items(value))
                self.contents[id(value)] = Contents(place, before, () if is_list else (*value,))
            for use in uses:
                self._open_contents(self.contents[id(value)], use)

    def _open_contents(self, contents: Contents, use: Use | ItemUse) -> None:
        place, before = contents.place, contents.before
        guard, kind = self.guards[place.slot - 1], type(place.value)
        if contents.is_read_whole or (kind is list and use is Use.APPEND):
            return
        if kind is dict and isinstance(use, ItemUse):
            path = f"{place.path}[{use.key!r}]"
            self._enter(place, use.key, sources.Item, path, frozenset({use.use}))
        elif kind in (list, dict) and use is Use.SIZE:
            guard.check = checks.OfLength(kind, len(before))
        else:
            is_list, contents.is_read_whole = issubclass(kind, list), True
            guard.check = (
                checks.OfLength(kind, len(before))
                if is_list
                else checks.WithKeys(kind, contents.keys)
            )
            self._follow_items(place, before)

    def _follow_items(self, place: Place, items: Any) -> None:
        place.uses |= WHOLE
        self._has_huge_container |= len(items) > MOST_GUARDS
        if self.is_too_large:
            return
        for key in items if isinstance(items, dict) else range(len(items)):
            path = f"{place.path}[{key!r:.40}]" if objects.is_plain(key) else f"{place.path}[...]"
            if isinstance(items, dict):
                self._enter(place, key, sources.Item, path, WHOLE)
            else:
                self._follow(self._visit_as(items[key], place, sources.Index(key), path), WHOLE)

    def _open_array(self, place: Place, uses: Uses) -> None:
        if uses == {Use.SIZE}:
            return
        place.uses |= WHOLE
        self.compared_bytes += place.value.nbytes
        if not self.is_too_large:
            check = self.guards[place.slot - 1].check = checks.SameArray(place.value, True)
            self.fixed.append((place.path, lambda: check.holds(place.value, [])))

    def _open_object(self, place: Place) -> None:
        value, path = place.value, place.path
        kind = type(value)
        if kind in (list, tuple, dict, Tensor, Variable, np.ndarray):
            return
        if what := objects.hidden_state(value):
            self.causes.append(f"it uses the {what} in {path}")
        if (state := objects.random_state(value)) is not None:
            self.generators.append((value, state))
        if prepare := getattr(kind, "_prepare_for_tracing", None):
            prepare(value)
        self.cached_tensors += objects.cached_tensors(value)
        if reader := objects.contents_reader(value):
            inside = self._visit(place, source := sources.Computed(reader), path)
            self._follow(inside, WHOLE)
            if type(inside.value) is tuple:
                self.fixed.append((path, lambda: is_same(source.read(value), inside.value)))
        if kind in REGISTERED:
            self._follow(
                self._visit(place, sources.Computed(objects.registered_contents), path), WHOLE
            )
        if isinstance(value, FunctionType):
            self.functions.setdefault(value.__code__, []).append(place)
            self._enter_function(place)
        if issubclass(kind, type):
            self._open_class(place)
        else:
            self._open_attributes(place)

    def _enter_function(self, place: Place) -> None:
        """Follow a function's closure and its defaults, if its code has run."""
        function, code = place.value, place.value.__code__
        if (uses := self._closure_uses.get(code)) is None:
            return
        for index, name in enumerate(code.co_freevars):
            if name in uses and name != "__class__":
                cell = function.__closure__[index]
                self._enter(place, index, sources.Cell, f"the variable {name!r}", uses[name], cell)
        self._enter(
            place, "__code__", lambda _: sources.Code(), f"the code of {code.co_name}", WHOLE
        )
        for name in ("__defaults__", "__kwdefaults__"):
            defaults = getattr(function, name) or ()
            listed = defaults.values() if isinstance(defaults, dict) else defaults
            if not all(map(objects.is_plain, listed)):
                self._enter(place, name, sources.Attribute, f"a default of {code.co_name}", WHOLE)

    def _open_class(self, place: Place) -> None:
        kind = place.value
        is_ours = objects.is_library(kind.__module__)
        if not kind.__flags__ & _HEAP_TYPE or (is_ours and "forward" not in vars(kind)):
            return
        namespace = Namespace(
            kind, place, (*vars(kind),), sources.ClassAttribute, f"{kind.__name__}."
        )
        namespace.new_names = None if is_ours else lambda: iter(vars(kind))
        self._add_namespace(namespace)
        for base in kind.__mro__[1:]:
            self._reach_class(base)

    def _reach_class(self, kind: type) -> None:
        is_ours = objects.is_library(kind.__module__)
        if id(kind) not in self.places and (not is_ours or "forward" in vars(kind)):
            place = self.places[id(kind)] = self.add(
                None, sources.Root(kind), checks.Check(), kind.__name__
            )
            self._follow(place, WHOLE)

    def _open_attributes(self, place: Place) -> None:
        value, prefix = place.value, place.path + "."
        kind = type(value)
        self._reach_class(kind)
        if slots := slots_of(kind):
            self._add_namespace(
                Namespace(value, place, (*slots,), lambda name: sources.Slot(slots[name]), prefix)
            )
        own = None
        with contextlib.suppress(Exception):  # a proxy may refuse
            own = value.__dict__
        if not isinstance(own, dict) or own is value:
            return
        if isinstance(value, ModuleType):
            holder, prefix = self._root(own, place.path), f"{own.get('__name__')}."
            is_watched = not objects.is_library(own.get("__name__"))
        else:
            # Most functions have no attributes, and so need no guard for them.
            if isinstance(value, FunctionType) and not own.keys() - {"__doc__"}:
                return
            holder = self.add(
                place, sources.Attribute("__dict__"), checks.OfType(type(own)), place.path
            )
            is_watched = objects.is_layer(value) or not objects.is_hotgrad_class(kind)
            self.places.setdefault(id(own), holder)
        namespace = Namespace(value, holder, (*own,), sources.Item, prefix)
        namespace.new_names = (lambda: iter(own)) if is_watched else None
        if isinstance(value, Deferred):  # hotgrad reads its parts, in code that is not watched
            namespace.every_name = WHOLE
        self._add_namespace(namespace)

    def _add_namespace(self, namespace: Namespace) -> None:
        self.namespaces.append(namespace)
        self._enter_names(namespace, self.attribute_uses)
        self._apply_name_rules(namespace)

    def _apply_name_rules(self, namespace: Namespace) -> None:
        for picks, uses in self._name_rules:
            if picks(namespace.owner):
                namespace.every_name |= uses
        if namespace.every_name:
            names = [name for name in namespace.names if not str(name).startswith("__")]
            if isinstance(namespace.owner, type):  # its methods are found when they run
                members = vars(namespace.owner)
                names = [name for name in names if not hasattr(members.get(name), "__get__")]
            self._enter_names(namespace, dict.fromkeys(names, namespace.every_name))

    def _enter_names(self, namespace: Namespace, uses: Mapping[str, Uses]) -> None:
        for name in namespace.names:
            if name in uses and name not in _FOLLOWED_ELSEWHERE:
                path = f"{namespace.prefix}{name}"
                self._enter(namespace.holder, name, namespace.source, path, uses[name])

    def close(self) -> None:
        """Guard against names that appear later, and list those that the call added as fields."""
        read = frozenset(name for name, uses in self.attribute_uses.items() if uses - {Use.STORE})
        for namespace in self.namespaces:
            holder, prefix = namespace.holder, namespace.prefix
            if namespace.new_names is None:
                continue
            guard = self.guards[holder.slot - 1]
            names = None if namespace.every_name else read
            absence = checks.WithoutNames(namespace.names, names, _FOLLOWED_ELSEWHERE)
            guard.check = checks.Both(guard.check, absence)
            for name in set(namespace.new_names()).difference(namespace.names):
                if name in self.attribute_uses.keys() - _FOLLOWED_ELSEWHERE or namespace.every_name:
                    added = Field(holder, namespace.source(name), f"{prefix}{name}", ABSENT)
                    self.fields.setdefault((id(holder.value), name), added)
