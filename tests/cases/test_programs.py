"""Generated programs of operations, in-place writes and branches, with state changed between calls."""

import textwrap
import types

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tracer
from tests.cases.kit import attempt
from tests.replay import WARM_CALLS, replaying
from tests.snapshot import Raised, assert_same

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


lines = st.recursive(filled(STATEMENTS), lambda inner: st.builds(nest, filled(OPENERS), blocks(inner)), max_leaves=5)
programs = st.lists(lines, min_size=3, max_size=8).map(
    lambda body: nest("def program(a, b, k, log):", "\n".join(["c = a * 2", *body, "return a, b, c"]))
)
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
        self.names = {"torch": torch, "state": self.state, "SHIFT": 0}
        self.execute(source)
        self.program = jit(self.names["program"])

    def restart(self):
        vars(self.state).update(scale=2, flag=True, total=torch.zeros(4), last=None)

    def execute(self, source):
        exec(source, self.names)  # noqa: S102

    def call(self, seed, rows, k, aliased):
        """The result of one call, and all else that it may have touched."""
        torch.manual_seed(seed)
        a, b, log = torch.randn(rows, 4), torch.randn(rows, 4), []
        result = attempt(self.program, a, a if aliased else b, k, log)
        return result, a, b, log, self.state.flag, self.state.total, self.state.last, torch.rand(1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["python", "auto"])
@settings(seeded, max_examples=100)
@given(source=programs, rounds=st.lists(st.tuples(st.sampled_from(CHANGES), arguments), min_size=2, max_size=5))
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
        with replaying(world.program):
            repeat()
