"""Python versions of C functions that call back into objects. They are instrumented like the user's own code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def by_index(sequence: Any) -> Iterator[Any]:
    """Iteration over an object that has `__getitem__` alone."""
    index = 0
    while True:
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item
        index += 1


def backwards(sequence: Any, length: int) -> Iterator[Any]:
    for index in range(length - 1, -1, -1):
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item


def is_equal(first: Any, second: Any) -> bool:
    """As containers compare their items."""
    if type(first) is int or type(first) is str:
        return bool(first == second)
    if type(first) is float:  # Asking for its identity would tie the trace to its value, so only a NaN is asked.
        return bool(first == second) or (first != first and first is second)
    return first is second or bool(first == second)


def position(items: Any, wanted: Any) -> int:
    for index, item in enumerate(items):
        if is_equal(item, wanted):
            return index
    return -1


def count(items: Any, wanted: Any) -> int:
    return len([item for item in items if is_equal(item, wanted)])


def first_difference(items: list[Any], others: list[Any]) -> int:
    for index in range(min(len(items), len(others))):
        if not is_equal(items[index], others[index]):
            return index
    return -1


def same_values(mapping: dict[Any, Any], other: dict[Any, Any]) -> bool:
    return all(key in other and is_equal(value, other[key]) for key, value in mapping.items())


def pairs(mapping: Any) -> Iterator[tuple[Any, Any]]:
    for key in list(mapping.keys()):
        yield key, mapping[key]


def any_of(items: Any) -> bool:
    for item in items:
        if item:
            return True
    return False


def all_of(items: Any) -> bool:
    for item in items:
        if not item:
            return False
    return True


def fold(function: Any, items: Any, total: Any) -> Any:
    for item in items:
        total = function(total, item)
    return total


def extreme(best: Any, others: Any, key: Any, is_better: Any) -> Any:
    best_key = best if key is None else key(best)
    for item in others:
        item_key = item if key is None else key(item)
        if is_better(item_key, best_key):
            best, best_key = item, item_key
    return best


def count_elements(counts: Any, items: Any) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def truth_of(function: Any) -> Any:
    return lambda item: bool(item if function is None else function(item))


def fill_missing(mapping: Any, key: Any, keeps_item: bool) -> Any:
    if mapping.default_factory is None:
        raise KeyError(key)
    value = mapping.default_factory()
    if keeps_item:
        return dict.setdefault(mapping, key, value)
    mapping[key] = value
    return value


def template_parts(template: Any) -> Iterator[Any]:
    for at, text in enumerate(template.strings):
        if at:
            yield template.interpolations[at - 1]
        if text:
            yield text


def template_values(template: Any) -> tuple[Any, ...]:
    return tuple([each.value for each in template.interpolations])
