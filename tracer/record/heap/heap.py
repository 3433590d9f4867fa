"""Each read of an object from before the call, as a guard.

Every such object that the running code can hold was found by a read, so it is known here. Any other object is the
call's own, and needs no guard.
"""

from __future__ import annotations

import enum
import functools
import operator
import types
import weakref
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.objects.readers import Reader
from tracer.objects.sources import GLOBALS, Guard, Source, Test
from tracer.python_versions import LazyImport
from tracer.pytree.constants import CONSTANT_TYPES
from tracer.record.history import History
from tracer.record.sizes.symbols import SYMBOL_TYPES, Symbols, shared_copy
from tracer.record.tape import Tape
from tracer.trace.ir import Value

# Beyond so many guards, and so many more for each step, checking them costs more than the Python that they replace.
_MOST_GUARDS, _GUARDS_A_STEP = 5000, 60
_LONGEST_VARYING_TUPLE = 64
_FROZEN = (types.MethodType, *kinds.C_FUNCTIONS)
_PARTS_OF_A_MODEL = (torch.Tensor, torch.nn.Module, types.FunctionType)
_BESIDE_THE_ITEMS = (readers.field, readers.instance_dict)  # A container may have attributes too.
_UNSTEADY_READERS = (weakref.ref.__call__, readers.thread_dict)  # Holding what they give would keep it alive.


class Read(NamedTuple):
    """One part of an object, as the call last saw or left it."""

    found: Any
    given: Any  # The same, or a symbol for it.
    is_written: bool = False


class Seen:
    """An object that others than the call can reach: one from before it, or one that it stored in such."""

    __slots__ = ("before", "in_trace", "is_edited", "is_known", "owner", "reads", "source", "thing")

    def __init__(self, thing: Any, source: Source | None) -> None:
        self.thing, self.source = thing, source
        self.reads: dict[Hashable, Read] = {}
        self.is_known = source is None  # Each item that it holds follows from the guards and the steps so far.
        self.is_edited = False
        self.before: Any = None  # A shallow copy of a container from before the first edit.
        self.in_trace: Any = None
        self.owner: Any = None  # For the `__dict__` of an object that the call made: that object in the trace.

    @property
    def is_fixed(self) -> bool:
        return self.source is not None and self.source.is_fixed

    @property
    def is_of_class(self) -> bool:
        """Whether it is the dict of a class."""
        return self.source is not None and self.source.read is readers.class_dict

    def __str__(self) -> str:
        return str(self.source or f"a {type(self.thing).__name__}")


class Heap:
    """The objects that a call has reached, and the guards that say what it found in them."""

    def __init__(self, tape: Tape, symbols: Symbols, history: History) -> None:
        self.tape, self.symbols, self.history = tape, symbols, history
        self.seen: dict[int, Seen] = {}
        self.guards = tape.guards
        self.inputs: dict[Value, Source] = {}
        self.tuples: dict[int, Seen] = {}  # Those of constants, by the id of what the program was given for each.
        self._originals: dict[int, tuple[Any, Any]] = {}  # For those that are copies: each with its original, by id.
        self.replaced: dict[Value, Any] = {}  # The numbers and texts that symbols stand for.
        self.state: dict[Value, Any] = {}
        self._cost = 0
        self._held_by_identity: set[Seen] = set()
        self.weakly_held: list[weakref.ref[Any]] = []  # Modules among the arguments, whose attributes are state.
        self.aliases_matter: set[type] = set()  # Objects of these types must stay as distinct as they are.
        self.compared_constants: set[int] = set()  # Python asked for their identity.

    def root(self, thing: Any, label: str) -> Seen:
        """An object that needs no path, such as a class."""
        seen = self.seen.get(id(thing))
        if seen is None:
            source = Source(None, label=label).fix(thing)
            source.key = hash((label, id(thing)))
            seen = self._add(thing, source)
        return self._held(seen)

    def _held(self, seen: Seen) -> Seen:
        """An object that some path led to first must be the one at the end of that path on each call."""
        if seen.source and not seen.source.is_fixed and seen not in self._held_by_identity:
            self._held_by_identity.add(seen)
            self._guard(seen.source, Test.IS, seen.thing)
        return seen

    def namespace_of(self, holder: Seen, reader: Reader) -> Seen:
        """The dict of a class or module, which cannot be swapped for another."""
        namespace = reader(holder.thing)
        seen = self.seen.get(id(namespace))
        if seen is None:
            seen = self.seen[id(namespace)] = Seen(namespace, Source(holder.source, reader).fix(namespace))
        return self._held(seen)

    def globals(self, namespace: dict[str, Any]) -> Seen:
        seen = self.seen.get(id(namespace))
        return self._held(seen) if seen else self.root(namespace, f"{GLOBALS}{namespace.get('__name__')}")

    def fixed(self, thing: Any, label: str) -> Any:
        """Note an object that some guard already holds to its identity. Gives it."""
        self.keep_identity(thing, label)
        return thing

    def keep_entry(self, holder: Seen, reader: Reader, key: Any, entry: Any) -> None:
        self._guard(Source(holder.source, reader, (key,)), Test.IS, entry)

    def watch(self, getter: Any, args: tuple[Any, ...], expected: Any) -> None:
        """Guard on what a function gives, which must be free of effects."""
        holder = self.root(getter, getattr(getter, "__name__", "a setting").lstrip("_"))
        if args not in holder.reads:
            holder.reads[args] = Read(expected, expected)
            self.guards.append(Guard(Source(holder.source, operator.call, args), Test.EQUALS, expected))

    def read(self, holder: Seen, reader: Reader, *args: Any, label: str = "") -> Any:
        """`reader(holder.thing, *args)`, guarded. A number or text that has varied comes back as a symbol."""
        found = reader(holder.thing, *args)
        if self.tape.unseen_python and (isinstance(type(found), enum.EnumType) or not kinds.is_definition(found)):
            self._refuse_stale(holder, found)
        earlier = holder.reads.get((reader, args))
        if earlier.is_written if earlier else holder.is_edited and holder.is_known:
            self.tape.before_reading_progress()
            if self.tape.opaque_call:
                self.tape.refuse(f"{self.tape.opaque_call} reads what the call wrote to {holder}")
        if earlier is not None:
            if earlier.found is found or readers.matches(found, earlier.found):
                return earlier.given
            self.tape.refuse(f"another thread or a signal handler changed {holder} meanwhile", is_set_up=True)
            return found
        if holder.is_known and (holder.source is None or reader not in _BESIDE_THE_ITEMS):
            return found
        given = self._admit(holder, Source(holder.source, reader, self._keys(args), label), found)
        holder.reads[reader, args] = Read(found, given)
        return given

    def read_members(self, holder: Seen) -> tuple[Any, ...]:
        """Guard the keys of a mapping, or the members of a set, as they were before any edit. Gives today's."""
        if not holder.is_known and readers.members not in holder.reads:
            members = readers.members(holder.thing if holder.before is None else holder.before)
            holder.reads[readers.members] = Read(members, members)
            self._guard(Source(holder.source, readers.members), Test.ALL_MATCH, members)
            for member in members:
                self.keep_identity(member, f"a member of {holder}")
            self._refuse_lost_keys(holder)
        if self.tape.unseen_python or (self.tape.opaque_call and holder.is_edited):
            self.tape.refuse(f"it reads {holder}, which an earlier part of the call may have changed")
        return readers.members(holder.thing)

    def _refuse_lost_keys(self, holder: Seen) -> None:
        """Values are read by their keys, which fails for a key whose hash has changed since it was stored."""
        keys = readers.members(holder.thing) if kinds.is_mapping(holder.thing) else ()
        if not all(type(key) in CONSTANT_TYPES or readers.has_member(holder.thing, key) for key in keys):
            self.tape.refuse(f"it reads {holder}, which has a key whose hash has changed", "Use immutable keys.")

    def read_all(self, holder: Seen) -> None:
        """Guard all that a container holds, by value, before C code takes it as it is."""
        if holder.is_known:
            for read in holder.reads.values():
                if read.given is not read.found:  # A symbol was written, and the container holds its plain number.
                    self.pin(read.given)
            return
        container = holder.thing if holder.before is None else holder.before
        if issubclass(type(container), deque):
            self.pin(self.read(holder, readers.field, vars(deque)["maxlen"]))
        if kinds.is_mapping(container):
            for key in self.read_members(holder):
                self.pin(self.read(holder, readers.item_reader(container), key, ABSENT))
        elif issubclass(type(container), set | frozenset) or all(map(kinds.is_constant, readers.members(container))):
            self.read_members(holder)
        elif type(container) is not tuple or readers.members not in holder.reads:  # One guard of a tuple will do.
            members = readers.members(container)
            self._guard(Source(holder.source, readers.length), Test.MATCHES, len(members))
            for at, member in enumerate(members):
                if self.tape.refusal:
                    return
                earlier = holder.reads.get((readers.index, (at,)))
                self.pin(
                    earlier.given
                    if earlier
                    else self._admit(holder, Source(holder.source, readers.index, (at,)), member)
                )
            holder.reads.setdefault(readers.members, Read(members, members))

    def settle(self, holder: Seen) -> None:
        """Guard a container whole, so that it can be read and edited freely from here on."""
        self.read_all(holder)
        holder.is_known = True
        holder.reads = {key: read for key, read in holder.reads.items() if _is_beside_the_items(key)}

    def refer(self, seen: Seen) -> Any:
        """The value by which the trace refers to an object."""
        if seen.in_trace is None:
            assert seen.source
            value = seen.in_trace = Value(seen.source.dotted())
            if seen.source.is_fixed:
                self.state[value] = seen.thing
            else:
                self.inputs[value] = seen.source
        return seen.in_trace

    def constant(self, thing: Any, hint: str) -> Value:
        value = Value(hint)
        self.state[value] = thing
        return value

    def adopt(self, thing: Any, in_trace: Any) -> Seen:
        """Note an object that the call made and the trace has built, so that later edits to it are replayed."""
        seen = self.seen[id(thing)] = Seen(thing, None)
        seen.in_trace = in_trace
        return seen

    def operands(self) -> dict[Value, Any]:
        """The object or number that each input stands for."""
        known = (*self.seen.values(), *self.tuples.values())
        return {seen.in_trace: seen.thing for seen in known if seen.source and seen.in_trace} | self.replaced

    def read_ids(self) -> set[int]:
        """The ids of all that the call has read in its arguments."""
        found = [
            guard.expected for guard in self.guards if guard.source.is_argument and guard.test is not Test.HAS_TYPE
        ]
        for thing in found:
            if type(thing) in (tuple, frozenset, slice, torch.Size):
                found += kinds.parts_of(thing)
        return {
            *map(id, found),
            *(id(seen.thing) for seen in self.seen.values() if seen.source and seen.source.is_argument),
        }

    def changed_meanwhile(self) -> Seen | None:
        """A container that C code was left to read, and that something else has edited since it was guarded."""
        for seen in self.seen.values():
            read = seen.reads.get(readers.members)
            if read and not seen.is_edited and not readers.all_match(readers.members(seen.thing), read.found):
                return seen
        return None

    def _admit(self, holder: Seen, source: Source, found: Any) -> Any:
        cls = type(found)
        if type(cls).__hash__ is None or (cls.__hash__ is None and issubclass(cls, type)):
            self.tape.refuse(f"it reaches {source}, whose metaclass makes its class unhashable")
            return found
        if cls is LazyImport:  # A guard would hold it as a global, and so make the import.
            self.tape.refuse(f"it imports {source}", "Import it before the call.", is_set_up=True)
            return found
        is_immutable = holder.is_fixed and (source.read is readers.cell_at or type(holder.thing) is tuple)
        is_immutable |= holder.is_fixed and source.read is readers.field and type(holder.thing) in _FROZEN
        if (
            source.read is readers.class_order
            or source.read is readers.field
            and source.args[0].__name__ == "__globals__"
        ):
            self._guard(source, Test.IS, found)
            return self.fixed(found, "") if cls is tuple else self.globals(found).thing
        if cls in SYMBOL_TYPES:
            token = found if cls is int else hash(found if cls is str else found.hex())
            if self.history.varies((source.key, cls.__name__), token) and found != "":
                return self._symbol(source, found)
        elif not (cls in CONSTANT_TYPES or found is ABSENT or kinds.is_constant_nest(found)):
            return self._admit_object(holder, source, found, is_immutable)
        elif cls in (tuple, torch.Size, slice) and len(kinds.parts_of(found)) <= _LONGEST_VARYING_TUPLE:
            return self._admit_constant_tuple(source, found)
        if not is_immutable:
            self._guard(source, Test.MATCHES, found)
        return found

    def _admit_constant_tuple(self, source: Source, found: Any) -> Any:
        """One whose numbers have varied comes back as a copy that holds symbols."""
        start, parts, holder = len(self.guards), kinds.parts_of(found), Seen(found, source)
        self._guard(source, Test.HAS_TYPE, type(found))
        if type(found) is slice:
            sources = [Source(source, readers.field, (vars(slice)[name],)) for name in ("start", "stop", "step")]
        else:
            self._guard(Source(source, readers.length), Test.MATCHES, len(found))
            sources = [Source(source, readers.index, (at,)) for at in range(len(found))]
        given = [self._admit(holder, each, part) for each, part in zip(sources, parts, strict=True)]
        if all(new is old for new, old in zip(given, parts, strict=True)):
            self.guards[start:] = [Guard(source, Test.MATCHES, found)]
        else:
            holder.thing = slice(*given) if type(found) is slice else type(found)(given)
            self._originals[id(holder.thing)] = holder.thing, found
        if parts:
            self.tuples.setdefault(id(holder.thing), holder)
        return holder.thing

    def _admit_object(self, holder: Seen, source: Source, found: Any, is_immutable: bool) -> Any:
        seen = self.seen.get(id(found))
        if seen is not None:
            if seen.source is None:
                self.tape.refuse(f"another thread stored an object of the call in {holder}", is_set_up=True)
            elif not seen.source.is_fixed:
                self._guard(source, Test.IS_ALIAS, seen.source)
            elif not is_immutable:
                self._guard(source, Test.IS, found)
        elif is_immutable or kinds.counts_by_identity(type(found)) or self._stays_the_same(holder, source, found):
            if not is_immutable:
                self._guard(source, Test.IS, found)
            self._add(found, source.fix(found))
        else:
            self._guard(source, Test.HAS_TYPE, type(found))
            self.seen[id(found)] = Seen(found, source)
        if type(found) is weakref.ref and found.__callback__ is None and seen is None:
            self.read(self.seen[id(found)], weakref.ref.__call__)  # `weakref.ref` of its referent gives this very one.
        return found

    def _stays_the_same(self, holder: Seen, source: Source, found: Any) -> bool:
        """Whether to guard an object by identity, which is cheapest, rather than by what the call reads in it."""
        if not holder.is_fixed:
            # A module's attributes are state even where the module is an argument, which must not be kept alive.
            is_module = source.read is readers.instance_dict and issubclass(type(holder.thing), torch.nn.Module)
            if not is_module or self.history.varies(source.key, id(found)):
                return False
            self.weakly_held.append(weakref.ref(holder.thing))
            return True
        if source.read in _UNSTEADY_READERS or Source in map(type, source.args):
            return False
        if source.read is readers.field and issubclass(type(holder.thing), torch.Tensor):  # A gradient.
            return False
        return not (self.history.varies(source.key, id(found)) or _death_is_noticed(found))

    def _add(self, thing: Any, source: Source) -> Seen:
        cls = type(thing)
        if issubclass(cls, type):
            source = Source(None, label=thing.__name__).fix(thing)
            source.key = id(thing)
        elif cls is types.ModuleType:
            source = Source(None, label=vars(thing).get("__name__", "a module")).fix(thing)
            source.key = id(thing)
        seen = self.seen[id(thing)] = Seen(thing, source)
        if not kinds.is_immutable_class(cls) and not issubclass(cls, type | torch.Tensor):
            self._guard(source, Test.HAS_TYPE, cls)  # An object can be given another class, as `parametrize` does.
        return seen

    def _symbol(self, source: Source, found: Any) -> Any:
        value, at = Value(source.dotted()), len(self.guards)
        self._guard(source, Test.HAS_TYPE, type(found))
        self.inputs[value], self.replaced[value] = source, found
        self.symbols.on_pin[value] = functools.partial(self.guards.__setitem__, at, Guard(source, Test.MATCHES, found))
        return self.symbols.make(value, found)

    def original(self, given: Any) -> Any:
        """The object itself, for a small int or a tuple that the program was given a copy of."""
        return self._originals[id(given)][1] if id(given) in self._originals else shared_copy(given)

    def with_originals(self, result: Any) -> Any:
        """The same for a call's result. A tuple cannot be edited, so one that the call has not stored is made anew."""
        if type(result) is not tuple or id(result) in self.seen or id(result) in self._originals:
            return self.original(result)
        items = tuple(map(self.original, result))
        return result if all(map(operator.is_, items, result)) else items

    def restore_originals(self, container: Any) -> None:
        """The copies must not stay in a list, deque, dict or cell that outlives the call."""
        if type(container) is types.CellType and self.original(held := readers.cell_contents(container)) is not held:
            container.cell_contents = self.original(held)
        base = dict if issubclass(type(container), dict) else kinds.container_base(type(container))
        if base in (list, deque, dict):
            for key, item in [*(dict.items(container) if base is dict else enumerate(readers.members(container)))]:
                if (original := self.original(item)) is not item:
                    base.__setitem__(container, key, original)

    def pin(self, given: Any) -> None:
        """For what a read gave, where the program goes on to use the object itself rather than the symbol."""
        if type(given) in (tuple, torch.Size, slice) and id(given) not in self.seen:
            for part in kinds.parts_of(given):
                self.pin(part)
        self.symbols.pin(given)

    def _keys(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A key that is another object on each call is looked up by its own path."""
        if args and type(args[0]) not in CONSTANT_TYPES:
            seen = self.seen.get(id(args[0]))
            if seen and seen.source and not seen.source.is_fixed:
                return seen.source, *args[1:]
        return args

    def keep_identity(self, thing: Any, label: str) -> None:
        if not kinds.is_constant_nest(thing):
            self.root(thing, label)
            for part in readers.members(thing) if issubclass(type(thing), tuple | frozenset) else ():
                self.keep_identity(part, label)

    def _guard(self, source: Source, test: Test, expected: Any) -> None:
        self.guards.append(Guard(source, test, expected))
        self._cost += 1 + (len(expected) // 4 if test is Test.ALL_MATCH else 0)
        if self._cost > _MOST_GUARDS + _GUARDS_A_STEP * len(self.tape.steps):
            self.tape.refuse(
                "it reads so many Python values that checking them would be slower", "Keep them in a tensor."
            )

    def _refuse_stale(self, holder: Seen, found: Any) -> None:
        """Guards are checked before a replay starts, so they would miss what Python that runs inside it changes."""
        if holder.source and str(holder.source).partition(".")[0] == "torch":
            return
        source = holder.source
        is_namespace = source is not None and (source.read in readers.NAMESPACES or source.label.startswith(GLOBALS))
        is_code = (
            (is_namespace and (found is ABSENT or type(found) is types.FunctionType))
            or (type(found) is types.FunctionType and not kinds.container_base(type(holder.thing)))
            or kinds.is_definition(holder.thing)
            or type(holder.thing) is types.FunctionType
        )
        is_member = callable(found) or isinstance(type(found), enum.EnumType)
        if not (is_code or (holder.is_of_class and is_member)):
            self.tape.refuse(f"it reads {holder} after {self.tape.unseen_python}, whose Python may have changed it")


def _is_beside_the_items(key: Hashable) -> bool:
    return type(key) is tuple and key[0] in _BESIDE_THE_ITEMS


def _death_is_noticed(thing: Any) -> bool:
    """Whether a guard that held `thing` would put off a finaliser, or keep a weak reference alive."""
    # Torch's own tables refer weakly to these, and a model must stay quick to check. A stale trace goes at a miss.
    is_watched = weakref.getweakrefcount(thing) > 0 and not issubclass(type(thing), _PARTS_OF_A_MODEL)
    return is_watched or kinds.find_member(type(thing), "__del__") is not ABSENT
