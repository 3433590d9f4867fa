"""The methods of dicts and their views. Each guards just what it reads, and turns what it writes into an edit."""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

from tracer.objects import kinds, readers
from tracer.objects.kinds import ABSENT
from tracer.python_versions import FrozenDict
from tracer.record.heap import edits
from tracer.record.python import attributes, containers, contents, operators, polyfills
from tracer.record.python.contents import guarded, item_of, keys_of, look_at_key, pairs_of
from tracer.record.python.handlers import BY_OWNER, handles, methods, refuse_call, refuse_finaliser
from tracer.record.recorder import Recorder

_DICTS = (dict, OrderedDict, defaultdict)
_MAPPINGS = (*_DICTS, FrozenDict)
_PLAIN_ITERATION = methods((dict, FrozenDict), "__iter__")
_FORWARDED = "get keys values items copy __getitem__ __contains__ __len__ __iter__ __reversed__".split()  # By a proxy.
_VIEWS = {type(getattr(base(), name)()): name for base in (dict, OrderedDict) for name in ("keys", "values", "items")}
_MISSING_KEEPS_ITEM = defaultdict(bool, {0: True}).__missing__(0)  # As it does from 3.14.


def as_dict(recorder: Recorder, mapping: Any) -> Any:
    """A dict of the call's own with the items that `**mapping` gives; anything but a mapping as it is."""
    if type(mapping) is dict and id(mapping) not in recorder.heap.seen:
        return mapping
    pairs = _pairs_of_mapping(recorder, mapping, dict)
    return mapping if pairs is None else {look_at_key(recorder, key): value for key, value in pairs}


def _is_read_directly(recorder: Recorder, mapping: Any) -> bool:
    return kinds.is_mapping(mapping) and recorder.lookup(type(mapping), "__iter__") in _PLAIN_ITERATION


def _pairs_of_mapping(recorder: Recorder, mapping: Any, base: type) -> Any:
    """The pairs that `base.update` takes from a mapping, each read when Python reads it. None for anything else."""
    if type(mapping) in (dict, OrderedDict) or (base is not OrderedDict and _is_read_directly(recorder, mapping)):
        return pairs_of(recorder, mapping).items()
    return None if attributes.load(recorder, mapping, "keys", None) is None else recorder.call(polyfills.pairs, mapping)


def _lookup(recorder: Recorder, mapping: Any, key: Any) -> Any:
    return item_of(recorder, mapping, look_at_key(recorder, key, mapping))


def _lookup_to_edit(recorder: Recorder, mapping: Any, key: Any) -> Any:
    """ABSENT also for a key that has no hash, for which each method has its own words, or none on an empty dict."""
    try:
        return _lookup(recorder, mapping, key)
    except TypeError:
        if recorder.tape.refusal:  # The key's own Python has run.
            raise
        operators.truth(recorder, contents.length_of(recorder, mapping))
        return ABSENT


def _store(recorder: Recorder, mapping: Any, key: Any, value: Any, base: Any = None) -> None:
    """With ABSENT for the value, deletes a key that is there."""
    seen = recorder.heap.seen.get(id(mapping))
    base = base or (OrderedDict if issubclass(type(mapping), OrderedDict) else dict)
    look_at_key(recorder, key, mapping)
    containers.refuse_if_read_only(recorder, mapping)
    if seen is not None:
        edits.store_item(recorder, seen, base, key, value)
    elif value is ABSENT:
        base.__delitem__(mapping, key)
    else:
        base.__setitem__(mapping, key, value)


def _leaves_out_overrides(recorder: Recorder, function: Any, mapping: Any) -> bool:
    """Some of OrderedDict's methods call those of a subclass."""
    specials = "__getitem__", "__setitem__", "__delitem__", "__contains__", "__init__"
    return function.__objclass__ is not dict and contents.has_python(recorder, type(mapping), *specials)


@handles(*methods((dict, FrozenDict), "__getitem__"), takes=2)
def _get_item(recorder: Recorder, function: Any, mapping: Any, key: Any) -> Any:
    found = _lookup(recorder, mapping, key)
    if found is not ABSENT:
        return found
    missing = recorder.lookup(type(mapping), "__missing__")
    return function(mapping, key) if missing is ABSENT else attributes.call_member(recorder, missing, mapping, key)


@handles(defaultdict.__missing__, takes=2)
def _fill_missing(recorder: Recorder, function: Any, mapping: Any, key: Any) -> Any:
    return recorder.call(polyfills.fill_missing, mapping, key, _MISSING_KEEPS_ITEM)


@handles(*methods((dict, FrozenDict), "get"), takes=(2, 3))
def _get(recorder: Recorder, function: Any, mapping: Any, key: Any, default: Any = None) -> Any:
    found = _lookup(recorder, mapping, key)
    return default if found is ABSENT else found


@handles(*methods((dict, FrozenDict), "__contains__"), takes=2)
def _contains(recorder: Recorder, function: Any, mapping: Any, key: Any) -> bool:
    look_at_key(recorder, key, mapping)
    seen = guarded(recorder, mapping)
    if seen is None or seen.is_fixed or seen.is_edited:
        return item_of(recorder, mapping, key) is not ABSENT
    return recorder.heap.read(seen, readers.has_member, key)


@handles(*methods(_DICTS, "__setitem__"), takes=3)
def _set_item(recorder: Recorder, function: Any, mapping: Any, key: Any, value: Any) -> None:
    _store(recorder, mapping, key, value, function.__objclass__)


@handles(*methods(_DICTS, "__delitem__"), takes=2)
@handles(*methods(_DICTS, "pop"), takes=(2, 3))
def _pop(recorder: Recorder, function: Any, mapping: Any, key: Any, *default: Any) -> Any:
    found = _lookup_to_edit(recorder, mapping, key)
    if found is ABSENT:
        return function(mapping, key, *default)
    _store(recorder, mapping, key, ABSENT, function.__objclass__)
    return found if function.__name__ == "pop" else None


@handles(*methods(_DICTS, "setdefault"), takes=(2, 3))
def _set_default(recorder: Recorder, function: Any, mapping: Any, key: Any, default: Any = None) -> Any:
    if _leaves_out_overrides(recorder, function, mapping):
        return refuse_call(recorder, function, mapping, key, default)
    found = _lookup(recorder, mapping, key)
    if found is ABSENT:
        if seen := recorder.heap.seen.get(id(mapping)):  # In eager, no thread can come between its look and its write.
            recorder.sharing.require_solitude(seen)
        _store(recorder, mapping, key, default, function.__objclass__)
    return default if found is ABSENT else found


@handles(*methods((dict, OrderedDict, types.SimpleNamespace), "__init__ update __ior__"), takes=(1, 2), keywords=None)
def _update(recorder: Recorder, function: Any, mapping: Any, /, *others: Any, **more: Any) -> Any:
    base = function.__objclass__
    target = recorder.call(vars, mapping) if base is types.SimpleNamespace else mapping
    if base is types.SimpleNamespace and others:
        others = (recorder.call(dict, *others),)
        base(*others)  # For its errors.
    if base is OrderedDict and any(
        not kinds.is_mapping(each) and not operators.is_iterable(recorder, each) for each in others
    ):
        return refuse_call(recorder, function, mapping, *others, **more)
    for other in (*others, more):
        pairs = _pairs_of_mapping(recorder, other, base)
        for key, value in _pairs_in(recorder, other, base) if pairs is None else pairs:
            if base is OrderedDict:
                recorder.call(operator.setitem, target, key, value)
            else:
                _store(recorder, target, key, value, dict)
    return mapping if function.__name__ == "__ior__" else None


def _pairs_in(recorder: Recorder, rows: Any, base: type) -> Iterator[Any]:
    for at, row in enumerate(operators.iterate(recorder, rows)):
        pair = tuple(operators.iterate(recorder, row)) if operators.is_iterable(recorder, row) else row
        if type(pair) is not tuple or len(pair) != 2:
            base([*[(0, 0)] * at, pair])  # For its error.
        yield pair


@handles(vars(collections)["_count_elements"], takes=2)
def _count_elements(recorder: Recorder, function: Any, counts: Any, items: Any) -> None:
    recorder.call(polyfills.count_elements, counts, items)


@handles(defaultdict.__init__, takes=(1, 3), keywords=None)
def _start_defaultdict(recorder: Recorder, function: Any, mapping: Any, /, *args: Any, **more: Any) -> None:
    if id(mapping) in recorder.heap.seen:
        return refuse_call(recorder, function, mapping, *args, **more)
    function(mapping, *args[:1])
    return _update(recorder, dict.update, mapping, *args[1:], **more)


@handles(*methods(_DICTS, "clear popitem move_to_end"), takes=(1, 3), keywords=("last",))
def _rearrange(recorder: Recorder, function: Any, mapping: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(look_at_key(recorder, each, mapping) for each in (*args, *kwargs.values()))
    return containers.edit(recorder, function, mapping, *args)


@handles(*methods(_DICTS, "copy __copy__"), takes=1)
@handles(*methods(_DICTS, "__or__ __ror__"), takes=2)
def _merge(recorder: Recorder, function: Any, mapping: Any, *others: Any) -> Any:
    if not all(map(kinds.is_mapping, others)):
        return NotImplemented
    if type(mapping) not in _DICTS and (
        function.__objclass__ is not dict or contents.has_python(recorder, type(mapping), "__iter__")
    ):
        return refuse_call(recorder, function, mapping, *others)
    merged = function.__objclass__()
    if function.__objclass__ is defaultdict:
        merged.default_factory = attributes.load(recorder, mapping, "default_factory")
    for part in (*others, mapping) if function.__name__ == "__ror__" else (mapping, *others):
        _update(recorder, OrderedDict.update if type(merged) is OrderedDict else dict.update, merged, part)
    return merged


@handles(*methods(FrozenDict, "__new__"), takes=(1, 2), keywords=None)
def _freeze(recorder: Recorder, function: Any, cls: type, /, *others: Any, **more: Any) -> Any:
    if cls is FrozenDict and [*map(type, others)] == [FrozenDict] and not more:
        return others[0]
    refuse_finaliser(recorder, cls)
    _update(recorder, dict.update, items := {}, *others, **more)  # type: ignore[var-annotated]
    return function(cls, items)


@handles(*methods(FrozenDict, "copy __getnewargs__"), takes=1)
@handles(*methods(FrozenDict, "__or__ __ror__"), takes=2)
def _merge_frozen(recorder: Recorder, function: Any, *operands: Any) -> Any:
    """Python may give one of the operands back, so it is left to do the work."""
    for mapping in filter(kinds.is_mapping, operands):
        if contents.has_python(recorder, type(mapping), "__iter__", "keys", "__getitem__"):
            return refuse_call(recorder, function, *operands)
        contents.read_whole(recorder, mapping)
    return function(*operands)


@handles(*methods(types.SimpleNamespace, "__replace__"), takes=1, keywords=None)
def _replace(recorder: Recorder, function: Any, namespace: Any, /, **changes: Any) -> Any:
    if type(namespace) is not types.SimpleNamespace:
        return refuse_call(recorder, function, namespace, **changes)
    made = types.SimpleNamespace()
    vars(made).update(pairs_of(recorder, recorder.call(vars, namespace)), **changes)
    return made


@handles(*methods((*_MAPPINGS, types.SimpleNamespace), "__eq__ __ne__"), takes=2)
def _compare(recorder: Recorder, function: Any, mapping: Any, other: Any) -> Any:
    base = function.__objclass__
    if not issubclass(type(other), base if base is types.SimpleNamespace else _MAPPINGS):
        return NotImplemented
    both = (mapping, other)
    first, second = (pairs_of(recorder, recorder.call(vars, e) if base is types.SimpleNamespace else e) for e in both)
    is_equal = len(first) == len(second) and recorder.call(polyfills.same_values, first, second)
    if all(issubclass(type(each), OrderedDict) for each in both) and base is OrderedDict:
        is_equal = is_equal and [*first] == [*second]
    return is_equal is (function.__name__ == "__eq__")


@handles(*methods(_MAPPINGS, "fromkeys"), takes=(2, 3))
def _from_keys(recorder: Recorder, function: Any, cls: type, keys: Any, *value: Any) -> Any:
    if cls not in _MAPPINGS:
        return refuse_call(recorder, function, cls, keys, *value)
    return function(cls, containers.as_keys(recorder, keys), *value)


@handles(*methods(_MAPPINGS, "keys values items"), takes=1)
def _view(recorder: Recorder, function: Any, mapping: Any) -> Any:
    _refuse_hidden_order(recorder, function, mapping)
    return function(mapping)


def _refuse_hidden_order(recorder: Recorder, function: Any, mapping: Any) -> None:
    if function.__objclass__ is dict and issubclass(type(mapping), OrderedDict):
        recorder.refuse(f"it calls dict.{function.__name__} on an OrderedDict, and so reads an order of the dict's own")


@handles(*methods(_MAPPINGS, "__iter__ __reversed__"), takes=1)
def _iterate_keys(recorder: Recorder, function: Any, mapping: Any) -> Iterator[Any]:
    _refuse_hidden_order(recorder, function, mapping)
    keys_of(recorder, mapping)
    return function(mapping)


@handles(*_VIEWS, table=BY_OWNER, takes=(1, 2))
def _use_view(recorder: Recorder, function: Any, view: Any, *other: Any) -> Any:
    mapping, name, kind = contents.viewed(recorder, view), function.__name__, _VIEWS[type(view)]
    if name == "__len__":
        return contents.length_of(recorder, mapping)
    if name == "__contains__" and kind == "keys":
        return _contains(recorder, dict.__contains__, mapping, *other)
    keys_of(recorder, mapping)
    if recorder.tape.refusal:
        return function(view, *other)
    base: Any = (
        OrderedDict if "odict" in type(view).__name__ else dict if issubclass(type(mapping), dict) else FrozenDict
    )
    if name in ("__iter__", "__reversed__"):
        if kind == "keys" or id(mapping) not in recorder.heap.seen:
            return function(view)
        walk = _walk_values(recorder, mapping, getattr(base, name)(mapping), with_keys=kind == "items")
        return itertools.chain(walk)  # A program may treat generators apart from other iterators.
    if kind != "keys" or name == "__repr__":
        contents.look_at(recorder, [*_walk_values(recorder, mapping, base.__iter__(mapping), with_keys=True)], other)
    elif other and type(other[0]) in _VIEWS:
        [*containers.as_keys(recorder, other[0])]
    elif other and (
        name.strip("_") not in ("eq", "ne", "lt", "le", "gt", "ge") or isinstance(other[0], set | frozenset)
    ):
        other = (containers.as_keys(recorder, other[0]),)
    return function(view, *other)


def _walk_values(recorder: Recorder, mapping: Any, keys: Iterator[Any], *, with_keys: bool) -> Iterator[Any]:
    """One value at a time, since the loop may edit those that are to come, or stop early."""
    for key in keys:
        value = item_of(recorder, mapping, key)
        yield (key, value) if with_keys else value


@handles(types.MappingProxyType, table=BY_OWNER, takes=(1, 3))
def _use_proxy(recorder: Recorder, function: Any, proxy: Any, *args: Any) -> Any:
    if function.__name__ not in _FORWARDED:
        return refuse_call(recorder, function, proxy, *args)
    return recorder.call(attributes.load(recorder, contents.viewed(recorder, proxy), function.__name__), *args)
