"""Running the steps of a trace one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tracer.trace.checks import is_expected
from tracer.trace.ir import Call, Check, Context, Step, Value, map_values
from tracer.trace.runtime import Miss


class Interpreter:
    """Does what the source of a trace does. Subclasses watch or replace its calls and checks."""

    def __init__(self, variables: dict[Value, Any]) -> None:
        self.variables = variables

    def run(self, steps: Sequence[Step], keep: Iterable[Value] = ()) -> None:
        """Each value that the steps make is dropped after its last use, unless it is one to `keep`."""
        touched = [step.inputs() + step.outputs() for step in steps]
        last_use = {value: step for step, values in zip(steps, touched, strict=True) for value in values}
        for value in (*self.variables, *keep):
            last_use.pop(value, None)
        for step, values in zip(steps, touched, strict=True):
            if isinstance(step, Check):
                self.check(step)
            elif step.contexts:
                with entered(self.read(context) for context in step.contexts):
                    self.call(step)
            else:
                self.call(step)
            for value in values:
                if last_use.get(value) is step:
                    self.variables.pop(value, None)

    def read(self, nest: Any) -> Any:
        return map_values(self.variables.__getitem__, tuple(nest) if type(nest) is Context else nest)

    def call(self, call: Call) -> None:
        result = self.invoke(*self.read((call.target, call.args, call.kwargs)))
        if type(call.result) is Value:
            self.variables[call.result] = result
        elif type(call.result) is tuple:
            self.variables.update((value, item) for value, item in zip(call.result, result, strict=True) if value)

    def invoke(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return target(*args, **kwargs)

    def check(self, check: Check) -> None:
        found = self.variables[check.value]
        if not is_expected(found, check.expected):
            raise Miss(check, found)


@contextlib.contextmanager
def entered(contexts: Iterable[tuple[Any, tuple[Any, ...]]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for manager, args in contexts:
            stack.enter_context(manager(*args))
        yield
