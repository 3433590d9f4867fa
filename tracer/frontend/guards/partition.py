"""Splitting what a call could reach into state, checked by identity, and inputs, checked by form."""

from __future__ import annotations

import torch

from tracer.record import Recording, kinds
from tracer.record.seen import Key, Seen
from tracer.record.symbols import unwrapped


class Partition:
    """Entries of the state that keep being rebound count as inputs, so that each new object is no new trace."""

    def __init__(self, recording: Recording) -> None:
        snapshot, history = recording.snapshot, recording.tape.history
        rebound, written = history.rebound, {change.seen: change for change in recording.changes}
        self.state: dict[Seen, set[Key]] = {}  # Each with its entries that are inputs.
        self.weakly_held: set[Seen] = set()  # Modules among the arguments: a cache must not keep them alive.
        self.logs: set[Seen] = set()  # Lists in the state whose items cannot have been read.
        held = set(snapshot.roots)
        waiting = [(root, True) for root in snapshot.roots] + [(snapshot.arguments, False)]
        inputs: set[Seen] = set()
        while waiting:
            seen, is_state = waiting.pop()
            if seen in (self.state if is_state else inputs):
                continue
            loose: set[Key] = set()
            if is_state:
                self.state[seen] = loose
                for key, old, new in written[seen].rebindings() if seen in written else ():
                    history.note_rebinding((id(seen.value), key), unwrapped(old), unwrapped(new))
                if seen.kind is kinds.WEAK_REFERENCE:  # A guard on its identity would keep the referent alive.
                    rebound.add((id(seen.value), 0))
                if snapshot.is_only_appended_to(seen):
                    self.logs.add(seen)
                    continue
            else:
                inputs.add(seen)
            for key, value in seen.entries():
                if is_state and rebound and (id(seen.value), key) in rebound and not seen.is_key(key):
                    loose.add(key)
                if child := snapshot.seen.get(id(value)):
                    if is_state and key not in loose:
                        held.add(child)
                        waiting.append((child, True))
                    else:
                        waiting.append((child, child.kind.by_identity or seen.is_key(key)))
                        if issubclass(type(value), torch.nn.Module):
                            self.weakly_held.add(child)
        self.weakly_held -= held
