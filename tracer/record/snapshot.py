"""Everything that the running code can reach, as it was before the call.

The walk keeps ahead of the program: when a code object is about to run, its globals and the attributes that it
names are followed. So each object is copied before anything can have changed it, and only through older copies.
"""

from __future__ import annotations

import builtins
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tracer.pytree.constants import CONSTANT_TYPES, is_array, is_constant
from tracer.record import c_calls, caches, kinds, numpy_random
from tracer.record.facts import CodeFacts, words_in
from tracer.record.kinds import ABSENT, Kind
from tracer.record.paths import Path
from tracer.record.refusal import Refusal
from tracer.record.seen import ALL, NAMED, Arguments, Key, Seen

MOST_ENTRIES = 500_000
LARGEST_ARRAY = 1 << 20  # Bytes. Arrays are compared by content on each call.


class Snapshot:
    def __init__(self, arguments: Arguments, names: Iterable[str] = (), *, arguments_only: bool = False) -> None:
        self.arguments = arguments
        self.seen: dict[int, Seen] = {}
        self.roots: list[Seen] = []  # What is state whatever the arguments are.
        self.names: set[str] = set(names)
        self.ran: dict[int, types.CodeType] = {}
        self.code_with_function: set[int] = set()  # Code that ran, whose closure was found.
        self.caches: list[Seen] = []  # Each `lru_cache`.
        self.cached_code: set[int] = set()
        self.tensors: list[Seen] = []
        self.numpy_state: numpy_random.SavedState | None = None
        self.reads_everything = False
        self._arguments_only = arguments_only
        self._awaiting_name: defaultdict[str, list[Seen]] = defaultdict(list)
        self._awaiting_code: defaultdict[int, list[tuple[Seen, Key, Any]]] = defaultdict(list)
        self._queue: deque[tuple[Seen, Key, Any]] = deque()
        self._unexpanded: set[Seen] = set()
        self._appended_to: set[str] = set()
        self._otherwise_used: set[str] = set()
        self._entries = 0
        self._on_number: Callable[[Seen, Key, Any], None] | None = None
        self._follow_contents(arguments, arguments.contents or [])

    def add_callee(self, function: Any, name: str) -> None:
        holder = Arguments((function,), {}, (name,))
        holder.is_argument = False
        self._follow_contents(holder, [function])
        self.settle()
        self.roots.append(self.seen[id(function)])

    def add_root(self, value: Any, label: str, kind: Kind | None = None) -> Seen:
        seen = self.seen.get(id(value)) or self._add(value, Path(None, label), None, 0, kind)
        self.roots.append(seen)
        return seen

    def add_code(self, code: types.CodeType, facts: CodeFacts, namespace: dict[str, Any]) -> None:
        """Follow what `code` can read. It has not run yet."""
        self.ran[id(code)] = code
        self._appended_to |= facts.appended_to
        self._otherwise_used |= facts.otherwise_used
        self._follow_names(facts.attributes)
        self._queue += self._awaiting_code.pop(id(code), ())
        tested = [(name, "add") for name in facts.tested_sets if not self._follow_set_of_classes(namespace, name)]
        for name, *attributes in (*facts.globals, *tested):
            holder = self._namespace(namespace)
            if name not in holder.attributes:
                holder.followed[name] = ABSENT
                holder = self._namespace(vars(builtins))
            self._follow_chain(holder, name, attributes)
        for name in facts.imports:
            self._follow_import(name, namespace, facts)
        self.settle()

    def add_names(self, names: Sequence[str]) -> None:
        self._otherwise_used.update(names)
        self._follow_names(names)

    def _follow_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for seen in self._awaiting_name.pop(name, ()):
                    self._follow(seen, name)

    def open(self, value: Any, *, with_class: bool = False) -> None:
        """Let every attribute of `value` count: some code picks among them as it runs."""
        if issubclass(type(value), types.ModuleType):
            raise Refusal(f"it picks an attribute of the module {value.__name__} by a computed name")
        classes = (value if issubclass(type(value), type) else type(value)).__mro__ if with_class else ()
        for holder in (value, *classes):
            if seen := self.seen.get(id(holder)):
                self._widen(seen, ALL)
        self.settle()

    def open_all(self) -> None:
        if not self.reads_everything:
            self.reads_everything = True
            for seen in list(self.seen.values()):
                if seen.kind.base:
                    self._widen(seen, ALL)
            self.settle()

    def watch_numbers(self, on_number: Callable[[Seen, Key, Any], None]) -> None:
        """Report each int and float that has been reached, and from now on each before it can be read."""
        self._on_number = on_number
        for seen in list(self.seen.values()):
            for key, item in list(seen.entries()):
                if type(item) in (int, float):
                    on_number(seen, key, item)

    def settle(self) -> None:
        """Walk on until all that is known to be reachable has been seen."""
        queue, known = self._queue, self.seen
        while queue:
            parent, key, value = queue.popleft()
            seen = known.get(id(value))
            if type(value) is types.FunctionType:
                self._visit_function(parent, key, value, seen)
            elif seen is None:
                if value is not ABSENT and not is_constant(value):
                    self._add(value, parent.path_to(key), parent, key)
            elif seen in self._unexpanded:
                self._unexpanded.remove(seen)
                self._follow_contents(seen, seen.contents or [])
            elif seen.kind is kinds.MODULE:
                self._widen(seen, NAMED)
            else:
                seen.is_shared = True

    def _add(self, value: Any, path: Path, parent: Seen | None, key: Key, kind: Kind | None = None) -> Seen:
        cls = type(value)
        is_root_of_chain, kind = kind is not None, kind or kinds.kind_of(cls)
        is_output = kind is None and (value is sys.stdout or value is sys.stderr)  # A write is a C call, which is seen.
        if numpy_random.is_draw(value):
            kind, self.numpy_state = kinds.INERT, self.numpy_state or numpy_random.SavedState()
        elif is_output or value is sys.modules or (kind is kinds.CLASS and kinds.is_immutable_class(value)):
            kind = kinds.INERT
        if kind is None or (kind is kinds.ARRAY and not is_array(value)):
            remedy = "Take what you need from it before the call, and pass that."
            raise Refusal(f"it reaches {path}, a {cls.__qualname__}, whose state only C code can see", remedy)
        if kind is kinds.CLASS:
            path = Path(None, value.__name__)
        seen = self.seen[id(value)] = Seen(value, kind, path, parent, key)
        if self._arguments_only and not seen.is_argument:
            return seen
        if kind.attributes:
            seen.attributes = dict(kind.attributes(value))
            if not is_root_of_chain:
                self._widen(seen, ALL if self.reads_everything and kind.base else NAMED)
        if kind.contents and kind is not kinds.FUNCTION:
            self._follow_contents(seen, kind.contents(value))
        if not kind.base:
            self._add_special(seen)
        if id(cls) not in self.seen and not kinds.is_immutable_class(cls) and kind is not kinds.INERT:
            if not issubclass(cls, kinds.Wrapper):
                self.add_root(cls, cls.__name__)
        elif kind.base is defaultdict:
            c_calls.refuse_if_impure(value.default_factory)
        return seen

    def _add_special(self, seen: Seen) -> None:
        kind, value = seen.kind, seen.value
        if kind is kinds.TENSOR:
            self.tensors.append(seen)
        elif kind is kinds.CLASS:
            self.roots.append(seen)
            for name, member in seen.attributes.items():
                if is_special_name(name) and (_is_behaviour(member) or name == "__match_args__"):
                    self._follow(seen, name)
            for base in value.__bases__:
                if id(base) not in self.seen:
                    self.add_root(base, base.__name__)
        elif kind is kinds.ARRAY:
            if value.nbytes > LARGEST_ARRAY:
                remedy = "Make it a tensor before the call."
                raise Refusal(f"it reaches {seen.path}, a NumPy array too large to compare on each call", remedy)
            seen.attributes = {"copy": value.copy()}
        elif kind is kinds.CACHE:
            results = [result for _, result in caches.entries_of(value)]
            self.caches.append(seen)
            self.cached_code.add(id(getattr(value.__wrapped__, "__code__", None)))
            if not all(type(result) in CONSTANT_TYPES for result in results):
                self.add_root(tuple(results), f"{seen.path}.results")
        elif kind.fields[:1] == ("func",):
            c_calls.refuse_if_impure(value.func)

    def _visit_function(self, parent: Seen, key: Key, function: types.FunctionType, seen: Seen | None) -> None:
        has_run = id(function.__code__) in self.ran
        if not has_run:
            self._awaiting_code[id(function.__code__)].append((parent, key, function))
        if seen is None and (has_run or not holds_methods(parent) or function.__dict__):
            seen = self._add(function, parent.path_to(key), parent, key)
        if seen and has_run and seen.contents is None:
            self.follow_function(seen)

    def follow_function(self, seen: Seen) -> None:
        assert seen.kind.contents
        self.code_with_function.add(id(seen.value.__code__))
        self._follow_contents(seen, seen.kind.contents(seen.value))

    def _follow_contents(self, seen: Seen, contents: list[Any]) -> None:
        seen.contents = contents
        self._entries += len(contents)
        if self._entries > MOST_ENTRIES:
            remedy = "Pass only the part that it needs, or keep the data in a tensor."
            raise Refusal(f"it reaches more than {MOST_ENTRIES:,} items, the last of them in {seen.path}", remedy)
        for place, item in enumerate(contents):
            if type(item) not in CONSTANT_TYPES:
                self._queue.append((seen, place, item))
            elif type(item) is str and seen.key != "__annotations__":
                self.add_names(words_in(item))
            elif self._on_number and type(item) in (int, float):
                self._on_number(seen, place, item)

    def _follow(self, seen: Seen, name: str) -> None:
        if name not in seen.followed:
            value = seen.followed[name] = seen.attributes.get(name, ABSENT)
            if seen.scope and seen.kind is kinds.MODULE and _is_import_of_a_library(seen.value, value):
                return
            if type(value) not in CONSTANT_TYPES:
                self._queue.append((seen, name, value))
            elif type(value) is str:
                self.add_names(words_in(value))
            elif self._on_number and type(value) in (int, float):
                self._on_number(seen, name, value)

    def _widen(self, seen: Seen, scope: int) -> None:
        if scope > seen.scope and seen.kind.attributes:
            seen.scope = scope
            for name in seen.attributes:
                if name in self.names or (scope == ALL and not (seen.kind is kinds.CLASS and name[:2] == "__")):
                    self._follow(seen, name)
                else:
                    self._awaiting_name[name].append(seen)

    def _namespace(self, namespace: dict[str, Any]) -> Seen:
        seen = self.seen.get(id(namespace)) or self.add_root(namespace, "globals()", kinds.GLOBALS)
        if seen.kind is not kinds.GLOBALS:
            raise Refusal(f"it reaches its own globals as the dict {seen.path}")
        return seen

    def _follow_set_of_classes(self, namespace: dict[str, Any], name: str) -> bool:
        """Registries of classes are large, and a test for membership reads nothing of the members."""
        holder = self._namespace(namespace)
        members = holder.attributes.get(name)
        if type(members) is not set or not all(issubclass(type(member), type) for member in members):
            return False
        if id(members) not in self.seen:
            holder.followed[name] = members
            seen = self.seen[id(members)] = Seen(members, kinds.SET, holder.path_to(name), holder, name)
            seen.contents = list(members)
            self._unexpanded.add(seen)
        return holder.followed.get(name) is members

    def _follow_chain(self, holder: Seen, name: str, attributes: list[str]) -> None:
        """Follow `name`, and in Python modules only the attributes read straight off it: they lead everywhere."""
        for attribute in attributes:
            module = holder.attributes.get(name)
            if not issubclass(type(module), types.ModuleType):
                break
            holder.followed[name] = module
            holder = self.seen.get(id(module)) or self._add(module, holder.path_to(name), holder, name, kinds.MODULE)
            name = attribute
            if name not in holder.attributes and type(module) is not types.ModuleType:
                self._widen(holder, NAMED)
        if name in holder.followed and issubclass(type(holder.followed[name]), types.ModuleType | set):
            del holder.followed[name]  # It may have been followed only in part.
        self._follow(holder, name)

    def _follow_import(self, name: str, namespace: dict[str, Any], facts: CodeFacts) -> None:
        dots = len(name) - len(name.lstrip("."))
        if dots:
            package = (namespace.get("__package__") or "").rsplit(".", dots - 1)[0]
            name = f"{package}.{name[dots:]}".rstrip(".")
        modules = (sys.modules.get(name), sys.modules.get(name.partition(".")[0]))
        waiting = [self.add_root(module, module.__name__, kinds.MODULE) for module in modules if module]
        for holder in waiting:
            for attribute in facts.attributes:
                found = holder.attributes.get(attribute, ABSENT)
                if not issubclass(type(found), types.ModuleType):
                    if found is not ABSENT:
                        self._follow(holder, attribute)
                elif (inner := self.add_root(found, found.__name__, kinds.MODULE)) not in waiting:
                    holder.followed[attribute] = found
                    waiting.append(inner)

    def is_method(self, thing: Any) -> bool:
        """Whether `thing` is a function that was found on a class, and not looked into because it has not run."""
        return type(thing) is types.FunctionType and any(
            function is thing and holds_methods(holder)
            for holder, _, function in self._awaiting_code.get(id(thing.__code__), ())
        )

    def is_only_appended_to(self, seen: Seen) -> bool:
        """Whether `seen` is a list, such as a log, of which the code that ran could have read nothing."""
        holder = seen.parent
        if type(seen.value) is not list or holder is None or seen.is_shared:
            return False
        name = seen.path.step if holder.kind is kinds.CELL else seen.key
        return name in self._appended_to and name not in self._otherwise_used and holder.scope != ALL

    def counts(self, seen: Seen, name: str) -> bool:
        """Whether the code that ran could have read or written this attribute."""
        return name in seen.followed or attribute_counts(name, seen.scope, self.names, seen.kind is kinds.CLASS)


def _is_import_of_a_library(module: types.ModuleType, member: Any) -> bool:
    """Such as `F.np`. Names pooled from all the code would lead from there to every other package."""
    if type(member) is not types.ModuleType or "-packages" not in (vars(module).get("__file__") or ""):
        return False
    return member.__name__.partition(".")[0] != module.__name__.partition(".")[0]


def holds_methods(seen: Seen | None) -> bool:
    return seen is not None and (seen.kind is kinds.CLASS or type(seen.value) in (property, classmethod, staticmethod))


def attribute_counts(name: str, scope: int, names: set[str], on_class: bool) -> bool:
    return scope == ALL or (scope == NAMED and (name in names or (on_class and is_special_name(name))))


def is_special_name(name: str) -> bool:
    """Whether Python itself may look this up on a class, though no code names it."""
    return name[:2] == "__" == name[-2:] and name not in ("__annotations__", "__slotnames__", "__doc__")


def _is_behaviour(member: Any) -> bool:
    return member is None or callable(member) or hasattr(type(member), "__get__")
