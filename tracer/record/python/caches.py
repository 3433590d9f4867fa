"""Calls of functions under `functools.lru_cache`."""

from __future__ import annotations

import functools
import gc
from typing import Any

import torch

from tracer.objects import kinds
from tracer.objects.kinds import ABSENT
from tracer.record.heap.builder import Builder
from tracer.record.heap.registered import trial
from tracer.record.python import attributes, contents
from tracer.record.python.handlers import BY_TYPE, handles
from tracer.record.recorder import Recorder
from tracer.record.refusal import Unsupported
from tracer.trace import runtime
from tracer.trace.ir import Call, Value


def cache_entry(wrapper: Any, key: Any) -> Any:
    """What the cache of `wrapper` holds for a key: the result, or if it is bounded, the link that holds that."""
    return dict.get(_table_of(wrapper), key, ABSENT)


def _table_of(wrapper: Any) -> dict[Any, Any]:
    # The collector is shown its type; a key, a result and a link type for each entry if it is bounded; then the dict.
    info = wrapper.cache_info()
    return gc.get_referents(wrapper)[1 if info.maxsize is None else 1 + 3 * info.currsize]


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
    return next(iter(_table_of(sample)))[0]


_KEYWORD_MARK = _find_keyword_mark()


@handles(kinds.CacheWrapper, table=BY_TYPE, keywords=None)
def _call_cached(recorder: Recorder, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    seen = recorder.heap.seen.get(id(wrapper))
    if seen is not None and not kwargs and (result := _call_cached_on_symbols(recorder, wrapper, args)) is not ABSENT:
        return result
    key = _key_in_cache(wrapper, args, kwargs)
    made = (recorder.tensors.known(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor))
    if any(value and not recorder.tensors.is_outside(value) for value in made):  # The cache cannot know it yet.
        return _call_past_cache(recorder, wrapper, key, args, kwargs)
    contents.look_at_key(recorder, (*args, *kwargs.values()), wrapper)
    if seen is None or recorder.tape.refusal or (entry := cache_entry(wrapper, key)) is ABSENT:
        name = getattr(wrapper, "__name__", "a function")
        recorder.refuse(f"it fills the cache of {name}", "Nothing is needed if there are few keys.", is_set_up=True)
        return wrapper(*args, **kwargs)
    recorder.heap.keep_entry(seen, cache_entry, key, entry)
    return recorder.heap.fixed(wrapper(*args, **kwargs), f"{seen}(...)")


def _call_past_cache(recorder: Recorder, wrapper: Any, key: Any, args: Any, kwargs: Any) -> Any:
    for (cache, earlier), result in recorder.cached_results.items():
        if cache is wrapper and hash(earlier) == hash(key):
            contents.look_at_key(recorder, (earlier, key))
            if earlier == key:
                return result
    hash(key)  # For its error.
    result = recorder.call(attributes.load(recorder, wrapper, "__wrapped__"), *args, **kwargs)
    recorder.cached_results[wrapper, key] = result
    return result


def _call_cached_on_symbols(recorder: Recorder, wrapper: Any, args: tuple[Any, ...]) -> Any:
    """A pure function of sizes is recorded past its cache, so that new sizes need no new trace.

    The trace still calls the cache, and checks that it agrees. Gives ABSENT for any other function.
    """
    tape, symbols = recorder.tape, recorder.symbols
    numbers = [part for arg in args for part in (arg if type(arg) in (tuple, torch.Size) else (arg,))]
    if tape.effects or tape.is_trial or symbols.by_id.keys().isdisjoint(map(id, numbers)):
        return ABSENT
    with trial(recorder):
        computed = recorder.call(attributes.load(recorder, wrapper, "__wrapped__"), *args)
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
            return _with_symbols(recorder, cached, computed)
    return ABSENT


def _with_symbols(recorder: Recorder, cached: Any, computed: Any) -> Any:
    """The program gets the very lists and dicts that the cache holds, with the symbols put in for the time being."""
    if cached is computed or type(cached) not in (tuple, list, dict):
        return computed
    if type(cached) is tuple:
        return tuple(_with_symbols(recorder, *pair) for pair in zip(cached, computed, strict=True))
    for key in [*cached] if type(cached) is dict else range(len(cached)):
        cached[key] = _with_symbols(recorder, cached[key], computed[key])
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
