"""Generated programs of operations, in-place writes and branches, with state changed between calls."""

import contextlib
import io
import itertools
import re
import textwrap
import threading
import types

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tracer
from tests.cases.interleave import GENERATED, AtStep, between_lines, when_free
from tests.cases.kit import attempt
from tests.replay import WARM_CALLS, replaying
from tests.snapshot import Raised, assert_same, difference, snapshot

# In the templates, {0}, {1} and {2} are variables that hold tensors of shape [rows, 4].
STATEMENTS = [
    "{0} = {1} + {2}",
    "{0} = {1}.sin() * {2}",
    "{0} = {1} * k",
    "{0} = {1} * state.scale + SHIFT",
    "{0} = {1} - state.total",
    "{0} = state.layer({1}).tanh()",
    "{0} = {1} / {2}.shape[0]",
    "{0} = {1}.flip(0).cumsum(1)",
    "{0} = {1} + torch.rand_like({2})",
    "{0} = {1} - {2}[0, 0].item()",
    "{0} = {1} + {2}[{2} > 0].numel()",
    "{0} = {1} + {2}[2]",  # Raises on two rows or fewer.
    "{0} = {1}",
    "{0} = {1}[:]",
    "{0} = {1}.clone()",
    "{0} = {1}.detach()",
    "{0}.mul_(-0.5)",
    "{0} += {1}.cos()",
    "{0}[0] = k",
    "{0}[:, 1:3].zero_()",
    "state.total.add_({0}.detach().mean(0))",
    "state.total = {0}.detach().sum(0)",
    "state.flag = not state.flag",
    "state.last = {0}",
    "log.append({0})",
]
OPENERS = [
    "if {0}.sum() > 0:",
    "if ({0} > {1}).any():",
    "if {0} is {1}:",
    "if {0}.shape[0] % 2:",
    "if k > 1:",
    "if state.flag:",
    "for _ in range(2):",
    "with torch.no_grad():",
]
# These may split a call.
EFFECTS = [
    "print('rows', {0}.shape[0], state.flag)",
    "print(({0} > 0).sum().item())",
    "{0} = {1} * (1 / ({2}[0] > 1).sum().item())",  # Raises ZeroDivisionError on some data.
    "{0} = {1} + [1, 2][({2}[0] > 0).sum().item()]",  # Raises IndexError on some data.
    "with lock:\n    state.count += 1",
    "with lock:\n    state.shared.add_(1)",
    "on_a_thread(state.total.neg_)",
    "on_a_thread(log.append, {0}.shape[0])",
]
HANDLERS = ["except (IndexError, ZeroDivisionError):", "except IndexError:", "finally:"]
CHANGES = [
    "pass",
    "SHIFT += 1",
    "state.scale = -state.scale",
    "state.flag = not state.flag",
    "state.total.neg_()",
    "state.total = torch.ones(4)",
    "state.layer.weight.data.neg_()",
    "state.layer.bias = None",
    "state.layer.requires_grad_(True)",
]


def filled(templates):
    variables = st.tuples(*[st.sampled_from("abc")] * 3)
    return st.builds(lambda template, names: template.format(*names), st.sampled_from(templates), variables)


def blocks(lines):
    return st.lists(lines, min_size=1, max_size=5).map("\n".join)


def nest(opener, body):
    return f"{opener}\n{textwrap.indent(body, '    ')}"


def compound(inner):
    return st.builds(nest, filled(OPENERS), blocks(inner))


def compound_or_try(inner):
    def try_block(body, handler, recovery):
        return f"{nest('try:', body)}\n{nest(handler, recovery)}"

    return compound(inner) | st.builds(try_block, blocks(inner), st.sampled_from(HANDLERS), blocks(inner))


def programs_of(statements, extend):
    def define(body):
        return nest("def program(a, b, k, log):", "\n".join(["c = a * 2", *body, "return a, b, c"]))

    return st.lists(st.recursive(statements, extend, max_leaves=5), min_size=3, max_size=8).map(define)


def on_a_thread(action, *args):
    thread = threading.Thread(target=action, args=args)
    thread.start()
    thread.join()


programs = programs_of(filled(STATEMENTS), compound)
programs_with_effects = programs_of(filled(STATEMENTS) | filled(STATEMENTS + EFFECTS * 3), compound_or_try)
arguments = st.fixed_dictionaries(
    {"rows": st.integers(1, 5), "k": st.sampled_from([0, 1, 2, 3, 0.5, 1.5]), "aliased": st.booleans()}
)
seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


class World:
    """A program with state of its own."""

    def __init__(self, source, jit=lambda program: program):
        torch.manual_seed(0)
        self.state = types.SimpleNamespace(layer=torch.nn.Linear(4, 4).requires_grad_(False))
        self.restart()
        self.lock, self.rival_turns = threading.Lock(), 0
        self.names = {"torch": torch, "state": self.state, "SHIFT": 0, "lock": self.lock, "on_a_thread": on_a_thread}
        self.execute(source)
        self.program = jit(self.names["program"])

    def restart(self):
        vars(self.state).update(scale=2, flag=True, total=torch.zeros(4), last=None, count=0, shared=torch.zeros(()))

    def execute(self, source):
        exec(compile(source, "<program>", "exec"), self.names)  # noqa: S102

    def rival(self):
        """What another thread does under the lock."""
        self.rival_turns += 1
        self.state.count += 1
        self.state.shared.add_(1)

    def begin(self, seed, rows, k, aliased):
        """The arguments of a new call."""
        torch.manual_seed(seed)
        self.a, self.b, self.log, self.printed = torch.randn(rows, 4), torch.randn(rows, 4), [], io.StringIO()
        return self.a, self.a if aliased else self.b, k, self.log

    def effects(self):
        """All that the call may have touched so far, less the rival's work."""
        state = self.state
        counts = state.count - self.rival_turns, state.shared.item() - self.rival_turns
        return self.a, self.b, self.log, self.printed.getvalue(), state.flag, state.total, state.last, counts

    def call(self, seed, between=None, **chosen):
        """The result of one call and its effects. `between` runs between the lines of the program or its trace."""
        args = self.begin(seed, **chosen)
        interleaving = between_lines(between, is_generated) if between else contextlib.nullcontext()
        with contextlib.redirect_stdout(self.printed), interleaving:
            result = attempt(self.program, *args)
        return result, *self.effects(), torch.rand(1)


def is_generated(filename):
    return filename.startswith((GENERATED, "<program>"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["python", "auto"])
@settings(seeded, max_examples=150)
@given(
    source=programs | programs_with_effects,
    rounds=st.lists(st.tuples(st.sampled_from(CHANGES), arguments), min_size=2, max_size=5),
)
def test_programs_agree_with_eager(backend, source, rounds):
    plain, jitted = World(source), World(source, lambda program: tracer.jit(program, backend=backend))
    tolerance = 0 if backend == "python" else 1e-4
    previous = rounds[0][1]
    for change, given_arguments in rounds:
        plain.execute(change)
        jitted.execute(change)
        # The first call after a change repeats the warm arguments, so that only a guard on state can notice.
        for seed, chosen in enumerate([previous, *[given_arguments] * WARM_CALLS]):
            assert_same(jitted.call(seed, **chosen), plain.call(seed, **chosen), tolerance, tolerance)
        previous = given_arguments


@settings(seeded, max_examples=50)
@given(source=programs, chosen=arguments)
def test_programs_replay_when_a_call_repeats(source, chosen):
    world = World(source, tracer.jit)

    def repeat():
        world.restart()
        return world.call(0, **chosen | {"rows": 4})[0]

    if not any(isinstance(repeat(), Raised) for _ in range(2 * WARM_CALLS)):
        # A decision that follows a draw or a lasting write splits the call, as the rules ask.
        if not re.search("it (draws|writes).*, and (then|an error)", str(tracer.explain(world.program))):
            with replaying(world.program):
                repeat()


@pytest.mark.filterwarnings("ignore")
@settings(seeded, max_examples=25)
@given(source=programs_with_effects, chosen=arguments)
def test_programs_agree_with_eager_beside_another_thread(source, chosen):
    plain, jitted = World(source), World(source, lambda program: tracer.jit(program, backend="python"))
    for seed in range(2 * WARM_CALLS):
        assert_same(jitted.call(seed, when_free(jitted.lock, jitted.rival), **chosen), plain.call(seed, **chosen), 0, 0)


class Injected(Exception):
    """Comes from outside the program, as a signal handler's timeout does."""


def inject():
    raise Injected


def warmed(source, jit, chosen, warm_calls):
    world = World(source, jit)
    for _ in range(warm_calls):
        world.restart()
        world.call(0, **chosen)
    world.restart()
    return world


def prefixes(source, chosen):
    """The effects of the eager program before each of its lines, and at its end."""
    world, seen = World(source), []
    world.call(0, lambda: seen.append(snapshot(world.effects())), **chosen)
    return [*seen, snapshot(world.effects())]


# A `finally` block adds effects of its own, so that what is left is no prefix.
interruptible = programs_with_effects.filter(lambda source: "finally:" not in source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("warm_calls", [0, WARM_CALLS + 1], ids=["recording", "replay"])
@settings(seeded, max_examples=15)
@given(source=interruptible, chosen=arguments)
@torch.enable_grad()  # An exception inside `no_grad.__exit__` leaves the mode off, in eager too.
def test_exception_at_any_step_reaches_the_caller_after_a_prefix_of_the_effects(warm_calls, source, chosen):
    allowed, expected = prefixes(source, chosen), World(source).call(0, **chosen)
    for step in itertools.count():
        world = warmed(source, lambda program: tracer.jit(program, backend="python"), chosen, warm_calls)
        fault = AtStep(step, inject)
        result = world.call(0, fault, **chosen)[0]
        if not fault.happened:
            break
        assert isinstance(result, Raised) and result.kind == "Injected", f"step {step} lost the exception"
        left = snapshot(world.effects())
        assert any(difference(prefix, left, 0, 0) is None for prefix in allowed), f"step {step} left no prefix"
        if world.lock.locked():  # Eager too keeps it, if the exception lands just before `__exit__`.
            world.lock.release()
        world.restart()
        assert_same(world.call(0, **chosen), expected, 0, 0)
    assert step > 0
