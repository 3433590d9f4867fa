"""What earlier recordings of a function teach the next: which sizes, numbers, state and branches keep changing."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from tracer.pytree.constants import constant_token
from tracer.trace.ir import Site

_MOST_FAILED_REHEARSALS = 3
_OUTCOMES_FOR_A_LARGE_MODULE = 16


class Look(NamedTuple):
    """Where a check comes from."""

    site: Site
    module: ModuleCall | None  # The innermost of the user's modules around it.
    position: int  # How many steps came before.
    occurrence: int  # How many checks the same line made before.
    decisions: int | None  # For a look at a tensor's values: a hash of this line and of those before, with answers.


class ModuleCall:
    __slots__ = ("cls", "is_large")

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.is_large = False  # It made most of the trace, so that running it eagerly would save little.


class History:
    def __init__(self) -> None:
        self.argument_names: set[str] = set()  # The attributes that counted on arguments.
        self.rebound: set[tuple[int, int | str]] = set()  # Entries of the state that change, by the holder's id.
        self.varying_state: set[tuple[int, int | str]] = set()  # Those among them that hold numbers.
        self.eager_modules: set[type] = set()
        self.failed_looks: set[tuple[str, int]] = set()  # By file and line.
        self.varying_looks: set[tuple[str, int]] = set()  # Those among them that found more than a truth value.
        self.failed_rehearsals = 0
        self.uses_messages = False  # It may depend on the numbers that it formats into sentences.
        self.opens_old_objects = False  # Through a variable that is assigned as the code runs.
        self.threads: set[int] = set()  # Up to two of those that have missed.
        self._inline_modules: set[type] = set()
        self._has_varied = False
        self._last: dict[Any, Any] = {}
        self._varied: defaultdict[Any, set[int]] = defaultdict(set)
        self._outcomes: defaultdict[Any, set[Any]] = defaultdict(set)

    @property
    def allows_symbols(self) -> bool:
        return self.failed_rehearsals < _MOST_FAILED_REHEARSALS

    @property
    def has_varied(self) -> bool:
        return self._has_varied or bool(self.varying_looks or self.varying_state)

    def varying_dims(self, path: int, shape: tuple[int, ...]) -> list[int]:
        """The dimensions to read at run time. One that stays at 1, as when decoding, is worth its own trace."""
        key = path, len(shape)
        last, varied = self._last.get(key, shape), self._varied.get(key, ())
        if 0 in shape:
            return []
        return [dim for dim, size in enumerate(shape) if size != last[dim] or (dim in varied and size != 1)]

    def note_shape(self, path: int, shape: tuple[int, ...]) -> None:
        if dims := self.varying_dims(path, shape):
            self._varied[path, len(shape)].update(dims)
            self._has_varied = True
        self._last[path, len(shape)] = shape

    def number_varies(self, path: int, number: float) -> bool:
        key, token = (path, type(number)), constant_token(number)
        return key in self._varied or self._last.get(key, token) != token

    def note_number(self, path: int, number: float) -> None:
        if self.number_varies(path, number):
            self._varied[path, type(number)] = set()
        self._last[path, type(number)] = constant_token(number)

    def note_rebinding(self, entry: tuple[int, int | str], old: Any, new: Any) -> None:
        self.rebound.add(entry)
        if type(old) is type(new) and type(old) in (int, float):
            self.varying_state.add(entry)

    def note_failed_rehearsal(self, *, left_out_text: bool) -> None:
        self.failed_rehearsals += not left_out_text
        self.uses_messages |= left_out_text

    def forbid_rehearsals(self) -> None:
        self.failed_rehearsals = _MOST_FAILED_REHEARSALS

    def keep_inline(self, cls: type) -> None:
        """Modules of this class cannot be eager calls; a trace for each path is better than none."""
        self.eager_modules.discard(cls)
        self._inline_modules.add(cls)

    def note_failure(self, look: Look, found: Any) -> None:
        """A check failed and no other trace served. A module whose checks keep finding something new goes eager."""
        self.failed_looks.add((look.site.file, look.site.line))
        if type(found) is not bool:
            self.varying_looks.add((look.site.file, look.site.line))
        if look.module:
            outcomes = self._outcomes[look.module.cls, look.site.file, look.site.line]
            outcomes.add((look.occurrence, hash(repr(found))))
            enough = _OUTCOMES_FOR_A_LARGE_MODULE if look.module.is_large else 3 if type(found) is bool else 2
            if len(outcomes) >= enough and look.module.cls not in self._inline_modules:
                self.eager_modules.add(look.module.cls)
