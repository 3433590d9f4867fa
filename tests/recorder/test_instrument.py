"""Instrumented twins behave as their originals do."""

import asyncio
import dis
import gc
import inspect
import re
import sys
import traceback
import types

import pytest
import torch

import tracer
from tests.recorder import corpus
from tests.recorder.corpus import PROGRAMS
from tests.recorder.kit import INSTRUMENTERS, MODULES, codes_of, compiled, listing, twin_code
from tests.replay import WARM_CALLS
from tracer.frontend import split_hooks
from tracer.record import Instrumenter, UnknownCode
from tracer.record.python import instrument
from tracer.record.python.assembler import encode

NUMBERS = range(4)
# These use instructions that a recording does not follow.
NOT_FOLLOWED = {"exception_groups", "coroutine"}
# A recording refuses something else in these, at least for the number 2.
NOT_REPLAYED = {"bad_calls", "decorators_and_classes", "introspection", "generator"}
ENDS = ("RETURN_VALUE", "RETURN_CONST", "RERAISE", "RAISE_VARARGS")
JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")

every_program = pytest.mark.parametrize("name", PROGRAMS)
every_kind = pytest.mark.parametrize("kind", INSTRUMENTERS)


def outcome(function, n):
    """The result or the error with its place in the corpus, and the log."""
    log = []
    try:
        result = function(n, log)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        elif inspect.isgenerator(result):
            result = list(result)
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == corpus.__file__]
        result = error, error.__cause__, error.__context__, [(each.name, each.lineno, each.colno) for each in frames]
    return re.sub(r"0x\w+", "", repr((result, log)))


def check_agreement(function, original):
    for n in (*NUMBERS, 0):
        for _ in range(WARM_CALLS):
            assert outcome(function, n) == outcome(original, n), n


@every_kind
@every_program
def test_a_twin_outside_a_jitted_call(name, kind):
    if kind == "full" and name in NOT_FOLLOWED:
        with pytest.raises(UnknownCode, match="it uses the instruction"):
            INSTRUMENTERS[kind].twin(PROGRAMS[name])
    else:
        check_agreement(INSTRUMENTERS[kind].twin(PROGRAMS[name]), PROGRAMS[name])


@every_kind
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - NOT_FOLLOWED))
def test_a_twin_that_python_specialises_and_then_monitors(name, kind):
    twin, monitoring, tool = INSTRUMENTERS[kind].twin(PROGRAMS[name]), sys.monitoring, 4
    for _ in range(10):
        check_agreement(twin, PROGRAMS[name])
    events = monitoring.events.LINE | monitoring.events.BRANCH | monitoring.events.JUMP | monitoring.events.CALL
    monitoring.use_tool_id(tool, "test")
    try:
        monitoring.set_local_events(tool, twin.__code__, events)
        check_agreement(twin, PROGRAMS[name])
    finally:
        monitoring.set_local_events(tool, twin.__code__, 0)
        monitoring.free_tool_id(tool)


@every_program
def test_a_twin_in_a_recording(name):
    check_agreement(tracer.jit(PROGRAMS[name]), PROGRAMS[name])


@every_program
def test_a_twin_in_a_split_call(name, monkeypatch):
    def offer(callee):
        is_ours = inspect.isfunction(callee) and callee.__globals__ is vars(corpus)
        return INSTRUMENTERS["calls"].twin(callee) if is_ours else callee

    monkeypatch.setattr(split_hooks.thread, "offer", offer)
    check_agreement(INSTRUMENTERS["calls"].twin(PROGRAMS[name]), PROGRAMS[name])


@every_kind
def test_the_twin_of_a_twin_is_made_from_the_original(kind):
    twin = INSTRUMENTERS[kind].twin
    assert twin(INSTRUMENTERS["calls"].twin(corpus.methods)).__code__ is twin(corpus.methods).__code__


@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - NOT_FOLLOWED - NOT_REPLAYED))
def test_a_form_replays(name):
    def run(n):
        log = []
        try:
            return PROGRAMS[name](n, log), log
        except Exception as error:
            return type(error), log

    fast = tracer.jit(run)
    for _ in range(WARM_CALLS + 1):
        assert repr(fast(2)) == repr(run(2))
    assert tracer.stats(fast).hits, tracer.explain(fast)


def deepest_stack(code):
    """Follows every path. Fails if two reach an instruction at different depths, or if one empties the stack."""
    steps, depths = listing(code), {}
    is_resumed = any(name == "RETURN_GENERATOR" for name, *_ in steps[: len(code.co_cellvars) + 2])
    pending = [(0, int(is_resumed and sys.version_info < (3, 13)))]  # The value that is first sent to it.
    while pending:
        at, depth = pending.pop()
        if at in depths:
            assert depths[at] == depth, (code, steps[at])
            continue
        assert depth >= 0, (code, steps[at])
        depths[at] = depth
        name, operand, _, handler = steps[at]
        opcode = dis.opmap[name]
        if handler:
            pending.append((handler[0], handler[1] + 1 + handler[2]))
        if opcode in dis.hasjrel and name != "END_ASYNC_FOR":  # That one only points back, for a debugger.
            pending.append((operand, depth + dis.stack_effect(opcode, operand, jump=True)))
        if name not in ENDS + JUMPS:
            pending.append((at + 1, depth + dis.stack_effect(opcode, operand, jump=False)))
    return max(depths.values())


@every_kind
@pytest.mark.parametrize("source", ["corpus", *MODULES])
def test_twins_disassemble_and_keep_their_lines_and_their_stack_in_bounds(source, kind):
    for code in codes_of(source):
        try:
            twin = twin_code(INSTRUMENTERS[kind], code)
        except UnknownCode:
            is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
            is_listed = code.co_qualname.partition(".")[0] in NOT_FOLLOWED
            assert kind == "full" and (is_async or is_listed), code
            continue
        assert deepest_stack(twin) <= twin.co_stacksize, code
        assert {*twin.co_positions()} <= {*code.co_positions()}, code  # A test takes the columns of its operand.
        assert {line for *_, line in twin.co_lines()} == {line for *_, line in code.co_lines()}, code


def with_twins(code, instrumenter):
    constants = [with_twins(each, instrumenter) if inspect.iscode(each) else each for each in code.co_consts]
    code = code.replace(co_consts=tuple(constants))
    return twin_code(instrumenter, code) if code.co_flags & inspect.CO_OPTIMIZED else code


USES = {
    "argparse": lambda m: (p := m.ArgumentParser("p"), p.add_argument("-n", type=int), p.parse_args(["-n3"]))[1:],
    "difflib": lambda m: list(m.ndiff(["one", "two", "three"], ["ore", "tree", "emu"])),
    "fractions": lambda m: [round(m.Fraction("3/7") ** 2 + m.Fraction(0.25), 3), m.Fraction(3.14).limit_denominator()],
    "pprint": lambda m: m.pformat({"key": [tuple(range(20)), {"text " * 9}], 2: b"x" * 50}, width=30),
}


@every_kind
@pytest.mark.parametrize("name", USES)
def test_a_standard_module_works_with_a_twin_for_each_function(name, kind):
    def use(code):
        module = types.ModuleType(name)
        exec(code, vars(module))
        return repr(USES[name](module))

    assert use(with_twins(compiled(name), INSTRUMENTERS[kind])) == use(compiled(name))


def test_the_hook_is_given_each_callee_just_before_its_call():
    seen = []

    def callee(function):
        frame = sys._getframe(1)
        offset = frame.f_lasti

        def call(*args, **kwargs):
            seen.append((function.__name__, 0 < frame.f_lasti - offset <= instrument.CALL_DISTANCE))
            return function(*args, **kwargs)

        return call

    def original(n):
        return max(abs(n), len("a".upper()) if n else 0, key=None), min(*[n, 1], key=None), divmod(*(n, 2))

    twin = Instrumenter(types.SimpleNamespace(callee=callee, iterate=iter), calls_only=True).twin(original)
    assert twin(2) == original(2)
    assert seen == [(name, True) for name in ("abs", "upper", "len", "max", "min", "divmod")]


def test_an_unknown_instruction_leads_to_an_eager_call(monkeypatch):
    monkeypatch.setattr(instrument, "_INERT", instrument._INERT - {"BUILD_LIST"})
    fast = tracer.jit(lambda x: [x + 1])
    for _ in range(2 * WARM_CALLS):
        assert torch.equal(fast(x := torch.randn(2))[0], x + 1)
    assert tracer.stats(fast).hits == 0
    assert "it uses the instruction BUILD_LIST" in str(tracer.explain(fast))


# Each of these refuses a recording.
UNFOLLOWED_INSTRUCTIONS = {
    "asynchronous": "BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE",
    "a `with` that is entered in some other way than the compiler's": "LOAD_SPECIAL",
    "`except*`": "CHECK_EG_MATCH",
    "in a module or class": """DELETE_NAME LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_LOCALS LOAD_NAME
        SETUP_ANNOTATIONS STORE_NAME""",
    "the interpreter's own": "CACHE EXIT_INIT_CHECK INTERPRETER_EXIT RESERVED",
}


def test_each_instruction_is_followed_or_known_to_be_left_out():
    def is_followed(name):
        def original(a, b):
            return a.first, a.second, lambda: b

        argument = {"CALL_INTRINSIC_1": 5, "CALL_INTRINSIC_2": 4, "CONVERT_VALUE": 1}.get(name, 0)
        code = original.__code__.replace(co_code=encode("NOP") + encode(name, argument) + encode("RETURN_VALUE"))
        try:
            twin_code(INSTRUMENTERS["full"], code)
        except UnknownCode:
            return False
        return True

    internal = ("INSTRUMENTED_", "ENTER_EXECUTOR", "TRACE_RECORD")  # No code object can be made with these.
    names = {name for name, opcode in dis.opmap.items() if opcode < 256 and not name.startswith(internal)}
    expected = names.intersection(" ".join(UNFOLLOWED_INSTRUCTIONS.values()).split())
    assert {name for name in names if not is_followed(name)} == expected


@every_kind
def test_a_twin_borrows_no_reference(kind):
    twin = INSTRUMENTERS[kind].twin(corpus.calls)
    assert not any("BORROW" in each.opname for each in dis.get_instructions(twin))


@every_kind
def test_a_twin_does_not_keep_its_original(kind):
    original = eval("lambda: 1")
    twin = INSTRUMENTERS[kind].twin(original)
    assert instrument.original_of(twin.__code__) is original.__code__
    del original
    gc.collect()
    assert instrument.original_of(twin.__code__) is None
    assert twin() == 1
