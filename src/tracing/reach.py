"""Walking what a function can reach, to make its guards and to find what it stored.

The walk starts at the function and its arguments. Containers are entered at once. An attribute, a
global or a closure variable is entered when a line that names it is about to run, so every value is
seen before the function can change it. Attributes go by name alone: `x.rate` anywhere guards the
`rate` of every object that has been reached. A value that `known.py` does not know ends the walk.
"""

import inspect
import re
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from ..core.containers import REGISTERED, slots_of
from ..core.tensor import Deferred, Tensor, Variable
from . import checks, known, objects, sources
from .bytecode import AnyUse, Dot, Subscript, Use
from .checks import is_same
from .guards import Guard
from .places import Call, Contents, Field, Namespace, Place
from .sources import ABSENT

# Beyond these, checking would take longer than any step that tracing could speed up.
MOST_GUARDS, MOST_BYTES = 50_000, 64 << 20
# Where hotgrad reads a layer's mode, that has a guard of its own, which knows who has set it.
MODE = "_training"
# Used without being named by any code that is watched.
_ALWAYS_NAMED = "__call__", "__wrapped__", "__func__", "__self__", "optimizer"
_SIZES = "shape", "ndim", "size", "dtype"
_OWN_ATTRIBUTES = sources.OwnAttributes()


@dataclass(eq=False)
class Reach:
    """The guards of one trace, and what they read before the call."""

    call: Call
    on_death: Callable[[Any], None]
    goes_on: bool = False  # after a cause, so that all that the call stores can be undone
    guards: list[Guard] = field(default_factory=list)
    places: dict[int, Place] = field(default_factory=dict)  # the first of each object, by its id
    distinct: list[int] = field(default_factory=list)  # slots that must hold different objects
    fields: dict[tuple[int, Hashable], Field] = field(default_factory=dict)
    contents: dict[int, Contents] = field(default_factory=dict)
    namespaces: list[Namespace] = field(default_factory=list)
    functions: dict[CodeType, list[Place]] = field(default_factory=dict)
    method_names: dict[CodeType, list[str]] = field(default_factory=dict)
    attribute_uses: dict[str, set[AnyUse]] = field(default_factory=dict)
    # What cannot be changed by a replay, with a test that the call has left it alone.
    fixed: list[tuple[str, Callable[[], bool]]] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    compared_bytes: int = 0

    def __post_init__(self) -> None:
        self._pending: deque[tuple[Place, AnyUse]] = deque()
        self._closure_uses: dict[CodeType, dict[tuple[str, AnyUse], None]] = {}
        self._name_rules: list[tuple[Callable[[Any], bool], Use]] = [
            (objects.is_read_unseen, Use.WHOLE)
        ]
        self._start, self._has_huge_container = Place(0, self.call, ""), False
        self.attribute_uses |= {name: {Use.WHOLE} for name in _ALWAYS_NAMED}
        self._walk_arguments()
        self.argument_guards = len(self.guards)
        self._follow(self._visit(self._start, sources.Index(0), "the function"))
        self._drain()

    @property
    def is_too_large(self) -> bool:
        too_many = self._has_huge_container or len(self.guards) > MOST_GUARDS
        return too_many or self.compared_bytes > MOST_BYTES

    @property
    def is_over(self) -> bool:
        """Whether the call will not be replayed. The guards so far tell it from other calls."""
        return (bool(self.causes) and not self.goes_on) or self.is_too_large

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
            self._follow(self._visit(positional, sources.Index(index), f"argument {name!r}"))
        for name in kwargs:
            self._follow(self._visit(named, sources.Item(name), f"argument {name!r}"))
        self._drain()

    def add(
        self, holder: Place | None, source: sources.Source, check: checks.Check, path: str
    ) -> Place:
        """Add a guard, and give its place."""
        holder = holder or self._start
        self.guards.append(Guard(holder.slot, source, check, path))
        return Place(len(self.guards), source.read(holder.value), path)

    def guard_answer(self, ask: Callable[[], object], path: str) -> None:
        """Guard state that only a call can show."""
        self.add(None, sources.Computed(lambda _: ask()), checks.Equal(ask()), path)

    def weak_root(self, value: object) -> sources.Source:
        return sources.WeakRoot(weakref.ref(value, self.on_death))

    def name_attribute(self, name: str, use: AnyUse) -> None:
        """Follow this attribute of every object, those that are reached later too."""
        if use not in (uses := self.attribute_uses.setdefault(name, set())):
            uses.add(use)
            for namespace in [each for each in self.namespaces if name in each.names]:
                self._enter_name(namespace, name, use)
            self._drain()

    def name_every_attribute(self, of: Callable[[Any], bool], use: Use = Use.WHOLE) -> None:
        """Follow every attribute of the objects that `of` picks, for code that computes names."""
        if (of, use) not in self._name_rules:
            self._name_rules.append((of, use))
            for namespace in list(self.namespaces):
                self._apply_name_rules(namespace)
            self._drain()

    def name_global(self, scope: dict[str, Any], name: str, use: AnyUse) -> None:
        self._enter(self._root(scope), name, sources.Item, f"the variable {name!r}", use)
        self._drain()

    def name_closure(self, code: CodeType, *uses: tuple[str, AnyUse]) -> None:
        """Follow the code and the defaults of the functions that have it, and these variables."""
        if code in self._closure_uses and all(x in self._closure_uses[code] for x in uses):
            return
        self._closure_uses.setdefault(code, {}).update(dict.fromkeys(uses))
        for place in list(self.functions.get(code, ())):
            self._enter_function(place)
        self._drain()

    def reach(self, value: object, path: str) -> None:
        """Walk from a value that the call found in some other way."""
        if id(value) in self.places:
            self._follow(self.places[id(value)])
        elif type(value).__weakrefoffset__:
            self._follow(self._visit(self._start, self.weak_root(value), path))
        else:
            self.causes.append(f"{path} comes from a place that cannot be watched")
        self._drain()

    def guard_field(self, stored: Field) -> None:
        """Guard a field that code only names to store it, in case it did store the same value."""
        if stored.place is None:
            stored.place = self._visit_as(stored.before, stored.holder, stored.source, stored.path)

    def _root(self, scope: dict[str, Any]) -> Place:
        if id(scope) not in self.places:
            self.places[id(scope)] = self.add(None, sources.Root(scope), checks.Check(), "")
        return self.places[id(scope)]

    def _visit(self, holder: Place, source: sources.Source, path: str) -> Place:
        return self._visit_as(source.read(holder.value), holder, source, path)

    def _visit_as(self, value: Any, holder: Place, source: sources.Source, path: str) -> Place:
        """Guard a value itself, but nothing in it. A known object keeps its first place."""
        self.guards.append(guard := Guard(holder.slot, source, checks.Check(), path))
        # What lies inside "argument 'model'" goes by "model.weight".
        place = Place(len(self.guards), value, path.split("'")[1] if path[-1:] == "'" else path)
        if known.is_plain(value):
            guard.check = checks.Equal(value)
        elif (first := self.places.get(id(value))) and type(value) is not tuple:
            guard.check = checks.SameAsSlot(first.slot)
            return first
        else:
            self.places[id(value)], guard.check = place, self._first_check(place)
        return place

    def _first_check(self, place: Place) -> checks.Check:
        value = place.value
        kind = type(value)
        if issubclass(kind, Variable):
            return checks.Both(self._identity(value), checks.SameTensorType(value))
        if issubclass(kind, Tensor):
            self.distinct += [] if issubclass(kind, Deferred) else [place.slot]
            return checks.SameTensorType(value)
        if known.why_unknown(value):  # the next call may well bring another like it
            is_named = issubclass(kind, type) or inspect.isroutine(value)
            return checks.Equal(value) if is_named else checks.OfType(kind)
        if issubclass(kind, np.ndarray):
            return checks.SameArray(value, False)
        if issubclass(kind, tuple):
            return checks.OfLength(kind, tuple.__len__(value))
        if issubclass(kind, list | dict) or objects.is_interchangeable(value):
            self.distinct.append(place.slot)
            return checks.OfType(kind)
        return self._identity(value)

    def _identity(self, value: object) -> checks.Check:
        if not type(value).__weakrefoffset__ or isinstance(value, type | ModuleType):
            return checks.Identical(value)
        return checks.WeaklyIdentical(weakref.ref(value, self.on_death))

    def _follow(self, place: Place, use: AnyUse = Use.WHOLE) -> None:
        self._pending.append((place, use))

    def _drain(self) -> None:
        while self._pending and not self.is_over:
            place, use = self._pending.popleft()
            for name in objects.protocol_members(place.value):
                self.name_attribute(name, Use.IDENTITY)
            if known.is_plain(place.value):
                if objects.computes_names(place.value):
                    self.name_every_attribute(objects.is_the_user_s)
            elif not (self._follow_in_part(place, use) or place.is_open):
                place.is_open = True
                self._open(place)

    def _enter(
        self, holder: Place, key: Hashable, source: Any, path: str, use: AnyUse, home: object = None
    ) -> None:
        """Follow a field. `home` stands for its holder where several holders share it."""
        name = id(holder.value if home is None else home), key if home is None else None
        if (entered := self.fields.get(name)) is None:
            reader = source(key)
            entered = self.fields[name] = Field(holder, reader, path, reader.read(holder.value))
        if use in entered.uses:
            return
        entered.uses.add(use)
        is_searched = use is Use.MEMBERS and not objects.is_numbered_weight(key)
        if is_searched and not objects.holds_members(entered.before):
            self.add(entered.holder, entered.source, checks.OfType(type(entered.before)), path)
        elif objects.is_read(entered.before, use):
            self.guard_field(entered)
            assert entered.place is not None
            self._follow(entered.place, use)

    def _follow_in_part(self, place: Place, use: AnyUse) -> bool:
        """Guard no more of a value than this use reads. False if it may read anything."""
        value, kind = place.value, type(place.value)
        if kind is ModuleType and isinstance(use, Dot):
            # hotgrad imports some of its names on first use, and they never change.
            if use.name in vars(value) or value.__name__.partition(".")[0] != "hotgrad":
                path = f"{value.__name__}.{use.name}"
                self._enter(self._root(vars(value)), use.name, sources.Item, path, use.use)
        elif kind is dict and isinstance(use, Subscript):
            self._contents(place)
            self._enter(place, use.key, sources.Item, f"{place.path}[{use.key!r}]", use.use)
        elif kind in (list, dict) and use is Use.LENGTH and not place.is_open:
            length = len(self._contents(place).before)
            self.guards[place.slot - 1].check = checks.OfLength(kind, length)
        elif kind is list and isinstance(use, Dot) and use.name == "append":
            self._contents(place)
        elif kind in known.ARRAYS:
            return use is Use.LENGTH or (isinstance(use, Dot) and use.name in _SIZES)
        else:
            return use is Use.IDENTITY and issubclass(kind, type)
        return True

    def _contents(self, place: Place) -> Contents:
        if id(value := place.value) not in self.contents:
            is_list = isinstance(value, list)
            before = list.copy(value) if is_list else dict(dict.items(value))
            self.contents[id(value)] = Contents(place, before, () if is_list else (*value,))
        return self.contents[id(value)]

    def _open(self, place: Place) -> None:
        value, kind, guard = place.value, type(place.value), self.guards[place.slot - 1]
        if cause := known.why_unknown(value):
            where = "" if guard.path in cause else f" ({guard.path})"
            self.causes.append(re.sub(r"(?=, which|\. Use)", lambda _: where, cause))
            return
        if issubclass(kind, np.ndarray):
            self.compared_bytes += value.nbytes
            if not self.is_too_large:
                check = guard.check = checks.SameArray(value, True)
                self.fixed.append((place.path, lambda: check.holds(value, [])))
        elif issubclass(kind, tuple):
            self._follow_items(place, tuple(tuple.__iter__(value)))
        elif issubclass(kind, list):
            guard.check = checks.OfLength(kind, len(before := self._contents(place).before))
            self._follow_items(place, before)
        elif issubclass(kind, dict):
            guard.check = checks.WithKeys(kind, (contents := self._contents(place)).keys)
            self._follow_items(place, contents.before)
            if not all(map(known.is_plain, contents.keys)):
                keys = sources.Computed(tuple)
                self._follow(self._visit_as(contents.keys, place, keys, f"{place.path}.keys()"))
        if kind not in (list, tuple, dict, Tensor, Variable, *known.ARRAYS):
            self._open_object(place)

    def _follow_items(self, place: Place, items: Any) -> None:
        self._has_huge_container |= len(items) > MOST_GUARDS
        if self.is_too_large:
            return
        for key in items if isinstance(items, dict) else range(len(items)):
            path = f"{place.path}[{key!r:.40}]" if known.is_plain(key) else f"{place.path}[...]"
            if isinstance(items, dict):
                self._enter(place, key, sources.Item, path, Use.WHOLE)
            else:
                self._follow(self._visit_as(items[key], place, sources.Index(key), path))

    def _open_object(self, place: Place) -> None:
        value, kind, path = place.value, type(place.value), place.path
        if prepare := getattr(kind, "_prepare_for_tracing", None):
            prepare(value)
        if reader := known.contents_reader(value):
            self._follow(inside := self._visit(place, source := sources.Computed(reader), path))
            if kind is known.CACHED_FUNCTION:  # a result must keep its place among the others
                self.guards[inside.slot - 1].check = checks.Equal(inside.value)
            if type(inside.value) is tuple:
                self.fixed.append((path, lambda: is_same(source.read(value), inside.value)))
        if kind in REGISTERED:
            self._follow(self._visit(place, sources.Computed(objects.registered_contents), path))
        if isinstance(value, FunctionType):
            self.functions.setdefault(value.__code__, []).append(place)
            self._enter_function(place)
        self._reach_class(kind)
        if issubclass(kind, type):
            self._open_class(place)
        else:
            self._open_attributes(place)

    def _enter_function(self, place: Place) -> None:
        """Follow a function's closure and its defaults, if its code has run."""
        function, code = place.value, place.value.__code__
        if (uses := self._closure_uses.get(code)) is None:
            return
        for name, use in uses:
            if name != "__class__":
                cell = function.__closure__[index := code.co_freevars.index(name)]
                self._enter(place, index, sources.Cell, f"the variable {name!r}", use, cell)
        path = f"the code of {code.co_name}"
        self._enter(place, "__code__", lambda _: sources.Code(), path, Use.WHOLE)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._enter(
                    place, name, sources.NamedAttribute, f"a default of {code.co_name}", Use.WHOLE
                )

    def _open_class(self, place: Place) -> None:
        kind = place.value
        if not objects.may_be_patched(kind):
            return
        own = vars(kind)
        # One of our layers that inherits `forward` may be given its own.
        live = None if known.package_of(kind) == "hotgrad" and "forward" in own else own
        prefix = f"{kind.__name__}."
        namespace = Namespace(kind, place, dict.fromkeys(own), sources.ClassAttribute, prefix, live)
        self._add_namespace(namespace)
        for name, member in own.items():
            if type(member) in (staticmethod, classmethod):
                member = member.__func__
            if type(member) is FunctionType:
                self.method_names.setdefault(member.__code__, []).append(name)
            elif str(name)[:2] == "__" and callable(member) and not known.is_plain(member):
                self._enter_name(namespace, name, Use.WHOLE)  # this operator would run unseen
        for base in kind.__mro__[1:]:
            self._reach_class(base)

    def _reach_class(self, kind: type) -> None:
        if id(kind) not in self.places and objects.may_be_patched(kind):
            self.places[id(kind)] = self.add(
                None, sources.Root(kind), checks.Check(), kind.__name__
            )
        if id(kind) in self.places:
            self._follow(self.places[id(kind)])

    def _open_attributes(self, place: Place) -> None:
        value, kind, prefix = place.value, type(place.value), place.path + "."
        if slots := slots_of(kind):
            names = dict.fromkeys(slots)
            self._add_namespace(
                Namespace(value, place, names, lambda x: sources.Slot(slots[x]), prefix)
            )
        own = _OWN_ATTRIBUTES.read(value)
        if not isinstance(own, dict) or own is value:
            return
        if isinstance(value, ModuleType):
            holder, prefix = self._root(own), f"{own.get('__name__')}."
        elif kind is FunctionType and not own:  # as most are, so this test is made cheap
            guard = self.guards[place.slot - 1]
            guard.check = checks.Both(guard.check, checks.WithoutAttributes())
            return
        else:
            holder = self.add(place, _OWN_ATTRIBUTES, checks.OfType(type(own)), place.path)
            self.places.setdefault(id(own), holder)
        package = prefix.partition(".")[0] if kind is ModuleType else known.package_of(kind)
        live = own if package != "hotgrad" or objects.is_layer(value) else None
        self._add_namespace(
            Namespace(value, holder, dict.fromkeys(own), sources.Item, prefix, live)
        )

    def _add_namespace(self, namespace: Namespace) -> None:
        self.namespaces.append(namespace)
        for name in namespace.names:
            for use in tuple(self.attribute_uses.get(name, ())):
                self._enter_name(namespace, name, use)
        self._apply_name_rules(namespace)

    def _apply_name_rules(self, namespace: Namespace) -> None:
        for picks, use in self._name_rules:
            if use not in namespace.every_name and picks(namespace.owner):
                namespace.every_name.add(use)
                # A class's methods are found when they run.
                members = vars(namespace.owner) if isinstance(namespace.owner, type) else {}
                for name in namespace.names:
                    is_skipped = str(name)[:2] == "__" or (use is Use.MEMBERS and name == MODE)
                    if not (is_skipped or hasattr(members.get(name), "__get__")):
                        self._enter_name(namespace, name, use)

    def _enter_name(self, namespace: Namespace, name: str, use: AnyUse) -> None:
        self._enter(namespace.holder, name, namespace.source, f"{namespace.prefix}{name}", use)

    def close(self) -> None:
        """Guard against names that appear later, and list those that the call added as fields."""
        read = frozenset(name for name, uses in self.attribute_uses.items() if uses != {Use.STORE})
        for namespace in self.namespaces:
            holder, every_name = namespace.holder, namespace.every_name
            if namespace.live is None:
                continue
            skips_mode = every_name == {Use.MEMBERS} and MODE not in self.attribute_uses
            ignored = frozenset([MODE] if skips_mode else [])
            absence = checks.WithoutNames(
                (*namespace.names,), None if every_name else read, ignored
            )
            guard = self.guards[holder.slot - 1]
            guard.check = checks.Both(guard.check, absence)
            for name in namespace.live.keys() - namespace.names.keys() - ignored:
                if every_name or name in self.attribute_uses:
                    added = Field(
                        holder, namespace.source(name), f"{namespace.prefix}{name}", ABSENT
                    )
                    self.fields.setdefault((id(holder.value), name), added)
