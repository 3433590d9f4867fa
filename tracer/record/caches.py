"""`functools.lru_cache`, which C code reads and fills. A replay can leave it out only while its entries stay."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING, Any

import torch

from tracer.record.refusal import Refusal

if TYPE_CHECKING:
    from tracer.record.seen import Seen
    from tracer.record.snapshot import Snapshot


def table_of(wrapper: Any) -> dict[Any, Any]:
    # The collector is shown its type; a key, a result and a link type for each entry if it is bounded; then the dict.
    info = wrapper.cache_info()
    return gc.get_referents(wrapper)[1 if info.maxsize is None else 1 + 3 * info.currsize]


def entries_of(wrapper: Any) -> list[tuple[Any, Any]]:
    """Each key with its result."""
    info = wrapper.cache_info()
    if info.maxsize is None:
        return list(table_of(wrapper).items())
    parts = gc.get_referents(wrapper)[1 : 1 + 3 * info.currsize]
    return list(zip(parts[::3], parts[1::3], strict=True))


def can_be_found(key: Any, snapshot: Snapshot) -> bool:
    """An entry is dead if its key holds a tensor that the function has no other way to reach."""
    return all(id(part) in snapshot.seen for part in _parts(key) if issubclass(type(part), torch.Tensor))


def refuse_arguments_as_keys(cache: Seen, snapshot: Snapshot) -> None:
    """Arguments are guarded by their form, but such a key matches one object alone."""
    for key, _ in entries_of(cache.value):
        for part in _parts(key):
            seen = snapshot.seen.get(id(part))
            if seen and seen.is_argument and type(part).__hash__ in (object.__hash__, torch.Tensor.__hash__):
                raise Refusal(f"it looks {seen.path} up in the cache of {cache.path}")


def _parts(key: Any) -> list[Any]:
    return [part for item in key for part in _parts(item)] if type(key) is tuple else [key]
