"""Calls of functions under `functools.lru_cache`."""

from __future__ import annotations

import functools
import gc
from typing import Any

import torch

from tracer.objects import kinds
from tracer.objects.kinds import ABSENT
from tracer.record.heap.builder import Builder
from tracer.record.heap.registered import trial, unchanged
from tracer.record.python import attributes, contents, operators
from tracer.record.python.handlers import BY_TYPE, handles
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace import runtime
from tracer.trace.ir import Call, Value


def cache_entry(wrapper: Any, key: Any) -> Any:
    """The result that the cache of `wrapper` holds for a key, or ABSENT."""
    table, links = _contents_of(wrapper)
    link = dict.get(table, key, ABSENT)
    if link is ABSENT or not links:
        return link
    stored = next(stored for stored, other in table.items() if other is link)
    return next(result for other, result in zip(links[::3], links[1::3], strict=True) if other is stored)


def _contents_of(wrapper: Any) -> tuple[dict[Any, Any], list[Any]]:
    """Its dict. If it is bounded, that leads to links, which are reused: then also their keys, results and types."""
    info, (_, *parts) = wrapper.cache_info(), gc.get_referents(wrapper)
    count = 0 if info.maxsize is None else 3 * info.currsize
    return parts[count], parts[:count]


def _function_of(recorder: Recorder, wrapper: Any) -> Any:
    """What the cache calls. `functools.wraps` may have put another function in `__wrapped__`."""
    _, links = _contents_of(wrapper)
    function = gc.get_referents(wrapper)[len(links) + 2]
    if attributes.load(recorder, wrapper, "__wrapped__", None) is not function:
        recorder.refuse("it calls an lru_cache whose __wrapped__ is not its function", "Apply `wraps` first.")
    return function


def _key_in_cache(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The key of a call, as the C code spells it."""
    is_typed = wrapper.cache_parameters()["typed"]
    if len(args) == 1 and not kwargs and not is_typed and type(args[0]) in (int, str):
        return args[0]
    named = [part for pair in kwargs.items() for part in pair]
    classes = [*map(type, (*args, *kwargs.values()))] if is_typed else []
    return (*args, *([_KEYWORD_MARK, *named] if kwargs else ()), *classes)


def _find_keyword_mark() -> Any:
    sample: Any = functools.cache(dict)
    sample(name=None)
    return next(iter(_contents_of(sample)[0]))[0]


_KEYWORD_MARK = _find_keyword_mark()


@handles(kinds.CacheWrapper, table=BY_TYPE, keywords=None)
def _call_cached(recorder: Recorder, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen = recorder.heap.seen.get(id(wrapper))
    key = _key_in_cache(wrapper, args, kwargs)
    if seen is not None and not kwargs:
        if kinds.is_constant_nest(args):
            _equate_with_earlier(recorder, cache_entry(wrapper, key), args)
        if (result := _call_cached_on_symbols(recorder, wrapper, args)) is not ABSENT:
            return result
    made = (recorder.tensors.known(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
    if any(value and not recorder.tensors.is_outside(value) for value in made):  # The cache cannot know it yet.
        return _call_past_cache(recorder, wrapper, key, args, kwargs)
    contents.look_at_key(recorder, (*args, *kwargs.values()), wrapper)
    if seen is None or recorder.tape.refusal or (entry := cache_entry(wrapper, key)) is ABSENT:
        name = getattr(wrapper, "__name__", "a function")
        recorder.refuse(f"it fills the cache of {name}", "Nothing is needed if there are few keys.", is_set_up=True)
        return wrapper(*args, **kwargs)
    recorder.heap.keep_entry(seen, cache_entry, key, entry)
    if not (recorder.tape.is_trial or recorder.tape.opaque_call):  # A replay makes neither's calls itself.
        recorder.cache_uses.append(lambda: wrapper(*args, **kwargs))
    return recorder.heap.fixed(wrapper(*args, **kwargs), f"{seen}(...)")


def _equate_with_earlier(recorder: Recorder, entry: Any, args: tuple[Any, ...]) -> None:
    """A cached list or dict holds the symbols of one call only, so all calls that it answers must stay alike."""
    if entry is not ABSENT and not kinds.is_constant_nest(entry):
        pairs = [(recorder.cached_containers.setdefault(id(entry), args), args)]
        for earlier, now in pairs:
            if isinstance(earlier, tuple) and isinstance(now, tuple):
                pairs += zip(earlier, now, strict=False)
            elif earlier is not now:
                operators.binary(recorder, earlier, now, "==")


def _call_past_cache(recorder: Recorder, wrapper: Any, key: Any, args: Any, kwargs: Any) -> Any:
    """For a key with a tensor that the call made, which only the call itself can have put in the cache."""
    earlier, result = recorder.cached_results.get((wrapper, key), (ABSENT, None))
    if earlier is ABSENT:
        bound = wrapper.cache_parameters()["maxsize"]
        if bound is not None and sum(other is wrapper for other, _ in recorder.cached_results) >= bound:
            recorder.refuse(f"it overflows the cache of {getattr(wrapper, '__name__', 'a function')}")
            return wrapper(*args, **kwargs)
        result = recorder.call(_function_of(recorder, wrapper), *args, **kwargs)
        recorder.cached_results[wrapper, key] = key, result
        tensors = (arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
        recorder.read_only |= {id(tensor): (tensor, "an lru_cache") for tensor in tensors}
    else:
        contents.look_at_key(recorder, (earlier, key))
    return result


def _call_cached_on_symbols(recorder: Recorder, wrapper: Any, args: tuple[Any, ...]) -> Any:
    """A pure function of sizes is recorded past its cache, so that new sizes need no new trace.

    The trace still calls the cache, and checks that it agrees. Gives ABSENT for any other function.
    """
    tape, symbols = recorder.tape, recorder.symbols
    numbers = [part for arg in args for part in (arg if type(arg) in (tuple, torch.Size) else (arg,))]
    if tape.effects or tape.is_trial or symbols.by_id.keys().isdisjoint(map(id, numbers)):
        return ABSENT
    with trial(recorder), unchanged(recorder, args):
        # A replay calls it before any edit, as it does an opaque call.
        outer, tape.opaque_call = tape.opaque_call, "a cached function"
        try:
            computed = recorder.call(_function_of(recorder, wrapper), *args)
        finally:
            tape.opaque_call = outer
        builder = Builder(recorder, at_once=True)
        try:
            expected, call = (
                _nest_of_numbers(recorder, computed),
                Call(wrapper, tuple(map(builder.build, args)), result=Value("cached")),
            )
        except Unsupported:
            return ABSENT
        cached = wrapper(*args)
        if runtime.same(cached, computed):
            tape.add(call)
            tape.check(tape.read(runtime.same, call.result, expected), True)
            return _with_symbols(recorder, args, cached, computed)
    return ABSENT


def _with_symbols(recorder: Recorder, args: tuple[Any, ...], cached: Any, computed: Any) -> Any:
    """The program gets the very lists and dicts that the cache holds, with the symbols put in for the time being."""
    if cached is computed or type(cached) not in (tuple, list, dict):
        return computed
    recorder.cached_containers.setdefault(id(cached), args)
    if type(cached) is tuple:
        return tuple(_with_symbols(recorder, args, *pair) for pair in zip(cached, computed, strict=True))
    for key in [*cached] if type(cached) is dict else range(len(cached)):
        cached[key] = _with_symbols(recorder, args, cached[key], computed[key])
    recorder.read_only[id(cached)] = cached, "an lru_cache"
    return cached


def _nest_of_numbers(recorder: Recorder, nest: Any) -> Any:
    if type(nest) is dict:
        return {key: _nest_of_numbers(recorder, item) for key, item in contents.pairs_of(recorder, nest).items()}
    if type(nest) in (tuple, list):
        return type(nest)(_nest_of_numbers(recorder, item) for item in contents.items_of(recorder, nest))
    if not kinds.is_constant(nest):
        raise Unsupported("it is no nest of numbers")
    return recorder.symbols.in_trace(nest)
