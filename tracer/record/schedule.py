"""Putting a call's steps in the order of a trace: checks first, effects last."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from tracer.record.refusal import Refusal
from tracer.record.tape import Origin, Tape
from tracer.trace import operators, runtime
from tracer.trace.ir import Call, Check, Site, Step, Value, makes_a_node

Memory = Callable[[Value], frozenset[Value]]  # The tensors whose memory a value may share.


def schedule(tape: Tape, memory: Memory, outside: set[Value]) -> tuple[list[Step], list[Call]] | Refusal:
    """The steps of the trace and its write-back.

    Edits of Python objects wait for the commit point, which is just before the first effect on a tensor that stays, or
    else at the end. Each check that came later moves ahead of it, with the steps that it needs.
    """
    steps = tape.steps
    last_stuck = -1
    while True:
        commit = next((at for at in range(last_stuck + 1, len(steps)) if steps[at] in tape.effects), len(steps))
        movable = _movable(tape, steps[commit:], memory)
        stuck = [at for at in range(commit, len(steps)) if _may_restart(tape, steps[at]) and steps[at] not in movable]
        if not stuck:
            break
        final = next((at for at in range(commit, stuck[-1] + 1) if _is_final(tape, steps[at])), None)
        if final is not None:
            return _refusal(tape, steps[final], steps[next(at for at in stuck if at >= final)])
        last_stuck = stuck[-1]
    moved = _needed_by_checks(tape, steps[commit:], movable)
    early = [step for step in steps[:commit] if step not in tape.edits] + moved
    made_by_edits = {value for edit in tape.edits for value in edit.outputs()}
    if made_by_edits and (reader := next((s for s in early if not made_by_edits.isdisjoint(s.inputs())), None)):
        return Refusal("it stores an object that it made, and then hands it to torch", site=reader.site)
    already = set(moved)
    late = [step for step in steps[:commit] if step in tape.edits] + [s for s in steps[commit:] if s not in already]
    end = len(late)
    while end and late[end - 1] in tape.edits:
        end -= 1
    write_back = [step for step in late[end:] if isinstance(step, Call)]
    if not tape.effects:
        return early, [*tape.rechecks, *write_back]
    overlap = _overlap_check(steps[commit:], moved, memory, outside)
    mark = Call(runtime.commit, site=late[0].site if late else Site())  # So that it prints in its module.
    return [*early, *overlap, *tape.rechecks, mark, *late[:end]], write_back


def _may_restart(tape: Tape, step: Step) -> bool:
    return type(step) is Check or step in tape.caught


def _is_final(tape: Tape, step: Step) -> bool:
    return step in tape.effects and step not in tape.undoable


def _movable(tape: Tape, steps: list[Step], memory: Memory) -> set[Step]:
    """The steps that would give the same results ahead of all the others."""
    movable: set[Step] = set()
    later: set[Value] = set()
    written: set[Value] = set()
    may_write_any = False
    has_node = False  # The backward pass follows the order of autograd's nodes, and its hooks can tell.
    for step in steps:
        inputs = step.inputs()
        stays = step in tape.effects or step in tape.edits or not later.isdisjoint(inputs)
        if isinstance(step, Call) and not stays:
            sees_a_write = may_write_any and any(value.tensor for value in inputs)
            sees_a_write |= bool(written) and any(not written.isdisjoint(memory(value)) for value in inputs)
            stays = bool(step.writes or step.eager or (sees_a_write and not _reads_sizes(step)))
            stays |= has_node and makes_a_node(step)
        if not stays:
            movable.add(step)
        elif isinstance(step, Call):
            later.update(step.outputs())
            has_node |= makes_a_node(step)
            written.update(*map(memory, step.writes))
            may_write_any |= bool(step.eager and tape.unseen_python)
            if step.writes and operators.may_reshape(step):
                later.update(step.writes)
    return movable


def _reads_sizes(call: Call) -> bool:
    return operators.name_of(call) in operators.SIZE_READS


def _needed_by_checks(tape: Tape, steps: list[Step], movable: set[Step]) -> list[Step]:
    needed: set[Value] = set()
    moved, has_node = [], False
    for step in reversed(steps):
        is_needed = _may_restart(tape, step) or not needed.isdisjoint(step.outputs())
        if step in movable and (is_needed or (has_node and makes_a_node(step))):
            has_node |= makes_a_node(step)
            needed.update(step.inputs())
            moved.append(step)
    return moved[::-1]


def _overlap_check(late: list[Step], moved: list[Step], memory: Memory, outside: set[Value]) -> list[Step]:
    """A step that moved ahead of a write must not read the same memory through another of the caller's tensors."""
    readers = [step for step in moved if isinstance(step, Call) and not _reads_sizes(step)]
    read = {root for step in readers for value in step.inputs() for root in memory(value)} & outside
    if not read:
        return []
    passed = (step for step in late[: late.index(readers[-1])] if isinstance(step, Call))
    written = {root for step in passed for value in step.writes for root in memory(value)} & outside
    if not written or len(written | read) == 1:
        return []
    return check_apart(read, written, readers[-1].site)


def check_apart(first: set[Value], second: set[Value], site: Site) -> list[Step]:
    """The steps that stop a replay if a tensor among `first` shares memory with another among `second`."""
    by_name = [sorted(values, key=lambda value: value.hint) for values in (first, second)]
    apart = Value("apart")
    return [
        Call(runtime.are_apart, tuple(by_name), result=apart, site=site),
        Check(apart, True, site, origin=Origin(0, ())),
    ]


def _refusal(tape: Tape, effect: Step, check: Step) -> Refusal:
    """The call is split where the paths to the effect and to the check part."""
    assert isinstance(effect, Call)
    did = "makes a call that must happen exactly once"
    if not effect.eager and operators.draws_random(effect):
        did = "draws random numbers"
    elif not effect.eager and effect.writes:
        did = "writes to a tensor that outlives it"
    if isinstance(check, Check):
        then, callees = f"then depends on `{check.site.expression or 'a value'}`", check.origin.callees
    else:
        then, callees = "an error from there on might be handled", tape.caught[check]
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(tape.effects[effect], callees, strict=False))
    where = f" ({effect.site})" if effect.site.file and effect.site[2:4] != check.site[2:4] else ""
    return Refusal(
        f"it {did}{where}, and {then}",
        "Take that decision first, if you can.",
        check.site,
        tuple(key for key, _ in pairs),
    )
