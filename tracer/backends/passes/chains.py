"""Fuses runs of elementwise calls, such as an optimiser's update, into one pass over memory each."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from tracer.backends.kernels import formulas
from tracer.backends.kernels.elementwise import OPERATIONS, Chain, Link, kernel_for
from tracer.backends.passes import patterns
from tracer.backends.passes.dataflow import Dataflow, info_of, is_fixed, result_info
from tracer.backends.passes.formulas import NARROWEST
from tracer.backends.passes.rewriter import KERNEL_DTYPES
from tracer.trace import Trace, numbers, operators
from tracer.trace.ir import Call, Step, Value, makes_a_node

FEWEST_ELEMENTS = 1 << 14  # Of a tensor of fixed sizes that is only read. A smaller one stays in the cache anyway.
_MOST_LINKS = 24
_MOST_KERNELS = 16  # In one trace, since each is compiled when it is first met.
_OPERAND_KEYWORDS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_OPERANDS = {"add": 2, "sub": 2, "__rsub__": 2, "mul": 2, "div": 2, "lerp": 3, "addcmul": 3, "addcdiv": 3}


def fuse_chains(trace: Trace) -> Trace:
    fuser = _Fuser(Dataflow(trace))
    for step in trace.steps:
        fuser.add(step)
    fuser.close()
    return trace.rewritten("fuse_chains", fuser.steps, fuser.replacements)


def _operation(call: Call) -> tuple[str, list[Any], tuple[str, ...]] | None:
    """The key of `OPERATIONS` for `call`, its operands, and the keywords of the last of them."""
    name = patterns.name_of(call)
    name = name if name.startswith("__") else name.removesuffix("_")
    if activation := patterns.activation_of(call):
        made = call.outputs()[0].tensor
        in_eager = formulas.as_in_eager(activation, made.dtype) if made else None
        return (in_eager, [call.args[0]], ()) if in_eager and len(call.args) == 1 else None
    if name not in OPERATIONS or not call.kwargs.keys() <= {_OPERAND_KEYWORDS.get(name)}:
        return None
    if name == "cast":
        is_simple = call.target is not torch.Tensor.type_as and all(type(x) is torch.dtype for x in call.args[1:])
        return (name, [call.args[0]], ()) if is_simple and call.returned is None else None
    if len(call.args) != _OPERANDS.get(name, 1) or not info_of(call.args[0]):
        return None
    operands = [*call.args, *call.kwargs.values()]
    is_operand = (info_of(x) or type(x.number if type(x) is Value else x) in (int, float) for x in operands)
    return (name, operands, tuple(call.kwargs)) if all(is_operand) else None


class _Fuser:
    """Gathers calls into an open chain. Calls that need nothing of it go ahead, if no error can lose a write."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.steps: list[Step] = []
        self.replacements: dict[Value, Value] = {}
        self._calls: list[Call] = []
        self._made: set[Value] = set()
        self._writes = False  # To a tensor from before the chain.
        self._chains: set[Chain] = set()

    def add(self, step: Step) -> None:
        if type(step) is Call and self._can_link(step):
            if self._calls and not self._continues(step):
                self.close()
            self._calls.append(step)
            self._writes |= not self._made.issuperset(step.writes)
            self._made.update(step.outputs())
            return
        is_independent = step in self.flow.pure and self._made.isdisjoint(step.inputs())
        if not is_independent or (self._writes and not (type(step) is Call and numbers.cannot_raise(step))):
            self.close()
        self.steps.append(step)

    def _can_link(self, call: Call) -> bool:
        made = info_of(call.result)
        if not made or not made.shape or (made.shape[-1] < NARROWEST and math.prod(made.shape) < FEWEST_ELEMENTS):
            return False
        if not (call in self.flow.pure or (call.args and call.writes == call.args[:1])) or not _operation(call):
            return False
        tensors = [made, *(value.tensor for value in call.inputs() if value.tensor)]
        if any(info.dtype not in KERNEL_DTYPES for info in tensors) or not self.flow.is_plain(call):
            return False
        return not makes_a_node(call) or (bool(call.writes) and not self.flow.records_gradients(call))

    def _continues(self, call: Call) -> bool:
        first = self._calls[0]
        if len(self._calls) >= _MOST_LINKS or call.contexts != first.contexts:
            return False
        if call.writes and call.site.line and (call.target, call.site) == (first.target, first.site):
            return False  # The next round of a loop starts a chain of its own, so that all rounds share one kernel.
        return result_info(call).shape == result_info(first).shape

    def close(self) -> None:
        calls, self._calls, self._made, self._writes = self._calls, [], set(), False
        fused = self._fused(calls) if len(calls) > 1 else None
        self.steps += [fused] if fused else calls

    def _fused(self, calls: list[Call]) -> Call | None:
        numbering, inside = _Numbering(calls), set(calls)
        links = tuple(map(numbering.link, calls))
        needed = (x for x in numbering.made if x in self.flow.outputs or not inside.issuperset(self.flow.readers[x]))
        results = tuple(
            tensor for tensor in dict.fromkeys(map(numbering.tensor_of, needed)) if tensor in numbering.made
        )
        written = tuple(tensor for tensor in dict.fromkeys(numbering.same.values()) if tensor not in numbering.made)
        ends = tuple((numbering.first[tensor], numbering.latest[tensor]) for tensor in written)
        dtypes = tuple(info.dtype if (info := info_of(each)) else None for each in numbering.arguments)
        chain = Chain(dtypes, links, tuple(numbering.latest[tensor] for tensor in results), ends)
        is_small = is_fixed(calls[0].result) and math.prod(result_info(calls[0]).shape) < FEWEST_ELEMENTS
        if not (written or (results and not is_small)) or len(self._chains | {chain}) > _MOST_KERNELS:
            return None
        self._chains.add(chain)
        self.replacements |= numbering.same
        kernel = kernel_for(chain) if written else operators.kernel(kernel_for(chain))
        return Call(kernel, tuple(numbering.arguments), {}, results or None, calls[0].site, calls[0].contexts, written)


class _Numbering:
    """Numbers the values of a chain as `Link` wants them. A tensor gets a new number each time that it is written."""

    def __init__(self, calls: list[Call]) -> None:
        self.made = [call.outputs()[0] for call in calls]
        self._operations = {call: operation for call in calls if (operation := _operation(call))}
        self.arguments: list[Any] = []
        self.first: dict[Value, int] = {}
        constants = []
        for operand in (operand for _, operands, _ in self._operations.values() for operand in operands):
            if type(operand) is not Value:
                constants.append(len(self.arguments))
            elif operand in self.made or operand in self.first:
                continue
            else:
                self.first[operand] = len(self.arguments)
            self.arguments.append(operand)
        self.latest = dict(self.first)
        self.same: dict[Value, Value] = {}  # For the result of a call in place, the tensor that it wrote to.
        self._constants, self._results = iter(constants), itertools.count(len(self.arguments))

    def tensor_of(self, value: Value) -> Value:
        return self.same.get(value, value)

    def link(self, call: Call) -> Link:
        """Takes the calls in order."""
        (name, operands, keywords), (result,), dtype = self._operations[call], call.outputs(), result_info(call).dtype
        numbers = tuple(self.latest[self.tensor_of(x)] if type(x) is Value else next(self._constants) for x in operands)
        if call.writes:
            self.same[result] = self.tensor_of(call.args[0])
        self.latest[self.tensor_of(result)] = next(self._results)
        if name == "cast":
            return Link(name, numbers, dtype, False, torch.Tensor.to, (), (("dtype", dtype),))
        others = tuple(item for item in call.kwargs.items() if item[0] not in keywords)
        return Link(name, numbers, dtype, bool(call.writes), call.target, keywords, others)
