"""All the guards of one recording: on torch's settings, on the inputs and on the state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tracer import torch_private
from tracer.frontend.guards.inputs import InputGuard
from tracer.frontend.guards.partition import Partition
from tracer.frontend.guards.state import StateGuard
from tracer.frontend.guards.tensors import describe_tensor
from tracer.frontend.guards.watches import ANY, Difference, show
from tracer.record import Recording, settings
from tracer.record.symbols import is_symbol
from tracer.trace.ir import Value
from tracer.trace.names import Names
from tracer.trace.source import define

_LOCALS = ("args", "kwargs", "unchanged", "MISSED", "hit", "run", "log", "result", "error", "ledger", "stopped")
_SETTING_NAMES = {"grad": "grad mode", "inference": "inference mode"}


class Guards:
    """Keeps nothing of the recording but the state that is guarded by identity."""

    def __init__(self, recording: Recording) -> None:
        partition, names, tape = Partition(recording), Names(_LOCALS), recording.tape
        self.settings = tape.entry_settings
        self.state = StateGuard(recording, partition)
        inputs = InputGuard(recording, partition, self.state, names)
        self.state.by_holder.clear()
        self._arguments = [
            (
                tape.outside.get(seen) if (seen := recording.snapshot.seen.get(id(item))) else None,
                type(item),
                show(item),
            )
            if type(item) not in (bool, int, float, str, type(None))
            else (None, type(item), repr(item))
            for group in recording.snapshot.arguments.split()
            for item in (group.values() if type(group) is dict else group)
        ]
        self._keywords = list(recording.snapshot.arguments.split()[1])
        self.statements = [f"if {self._settings_differ(names)}: return MISSED", *inputs.lines]
        self.namespace = names.bound
        self.variables = inputs.variables
        self.expectations = inputs.expectations
        self.weakly_held = inputs.weakly_held
        self.fixed: dict[Value, Any] = dict(tape.constants)  # The objects that the trace refers to as themselves.
        for seen, value in tape.outside.items():
            if value not in self.variables:
                self.fixed[value] = seen.value
        for seen in partition.state if tape.is_rehearsal else ():
            self.fixed.update((part.value, part.number) for _, part in seen.entries() if is_symbol(part))

    def _settings_differ(self, names: Names) -> str:
        tests = [f"not {names.bind(torch_private.GlobalStateGuard().check, 'settings_hold')}()"]
        if (device := self.settings["default_device"]) is None:
            tests.append(f"{names.bind(torch_private.has_modes, 'has_modes')}()")
        else:
            tests.append(f"{names.bind(settings.default_device, 'default_device')}() != {names.bind(device, 'device')}")
        if self.settings["grad"]:
            hooks = names.bind(torch_private.saved_tensor_hooks, "saved_tensor_hooks")
            tests.append(f"{hooks}(True) is {'' if self.settings['saved_tensor_hooks'] else 'not '}None")
        return " or ".join(tests)

    def differences(self, later: Guards) -> list[Difference]:
        """What these guards object to, in the settings and inputs of the call that `later` was recorded from."""
        found = [
            Difference(_SETTING_NAMES.get(name, name.replace("_", " ")), show(setting), show(later.settings[name]))
            for name, setting in self.settings.items()
            if setting != later.settings[name] and name != "attention"
        ]
        for key, was in self.expectations.items():
            path, asked, had, token = was
            now = later.expectations.get(key)
            if now is None or (token == now.token and (was.is_lax or (now.is_lax and token is torch.Tensor))):
                continue
            if token != now.token or (had != now.had and asked != now.asked):
                found.append(Difference(str(path), asked, now.had))
        return found

    def inputs_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The inputs that the trace takes for this call."""
        inputs = self.compile([f"return [{', '.join(self.variables.values())}]"], {"MISSED": None})(args, kwargs)
        if inputs is None:
            raise ValueError("this trace does not fit that call. Use the arguments and grad mode that it was made for.")
        return inputs

    def argument_source(self) -> str:
        """For arguments that are tensors and plain constants."""
        tests = [f"len(given) == {len(self._arguments)}", f"[*kwargs] == {self._keywords!r}"]
        places = {}
        for place, (value, cls, text) in enumerate(self._arguments):
            item = places[value] = f"given[{place}]"
            if value and value.tensor:
                sizes = enumerate(value.tensor.shown_shape)
                tests += [f"type({item}) is torch.Tensor", f"{item}.dtype == {value.tensor.dtype}"]
                tests += [f"{item}.ndim == {len(value.tensor.shape)}"]
                tests += [f"{item}.shape[{dim}] == {size}" for dim, size in sizes if type(size) is int]
            elif cls in (bool, int, float, str, type(None)):
                tests.append(f"repr({item}) == {text!r}")
            else:
                raise ValueError(f"it takes a {cls.__name__}, which cannot be checked without tracer")
        if any(value not in places for value in self.variables):
            raise ValueError("it reads state that changes from call to call")
        inputs = ", ".join(places[value] for value in self.variables)
        body = f"given = [*args, *kwargs.values()]\n    return [{inputs}] if {' and '.join(tests)} else None"
        return f"def unpack(args, kwargs):\n    {body}\n"

    def state_holds(self) -> bool:
        names = Names(_LOCALS)
        body = "".join(f"    {line}\n" for line in (*self.state.test(names), "return True"))
        return define("hit", f"def hit():\n{body}", {**names.bound, "MISSED": False})()

    def compile(self, ending: list[str], namespace: dict[str, Any]) -> Callable[[Any, Any], Any]:
        """A function of `args` and `kwargs` that returns `MISSED` unless the guards hold, and then runs `ending`."""
        body = "".join(f"    {line}\n" for line in (*self.statements, *ending))
        return define("hit", f"def hit(args, kwargs):\n{body}", {**self.namespace, **namespace})

    def lines(self) -> Iterator[str]:
        """Every guard, one to a line."""
        yield from self._head()
        for path, tensor, info in self.state.tensors:
            yield f"{path}: {describe_tensor(info, type(tensor))}"
        for watch in self.state.watches:
            yield from (f"{path}: {show(expected)}" for path, expected in watch.expectations() if expected is not ANY)

    def summary(self, most: int) -> list[str]:
        head = list(self._head())
        if len(head) > most:
            head[most:] = [f"and {len(head) - most} more on the inputs"]
        tensors = f"{len(self.state.tensors)} tensors and " if self.state.tensors else ""
        return [*head, f"state: {tensors}the attributes and globals that it read"]

    def _head(self) -> Iterator[str]:
        modes = [name for name in ("inference", "autocast", "deterministic") if self.settings[name]]
        yield ", ".join([f"grad mode {'on' if self.settings['grad'] else 'off'}", *modes])
        for path, asked, *_ in list(self.expectations.values())[1:]:
            yield f"{path}: {asked}"
