"""Calls that a trace keeps whole: TorchScript, custom operators and custom autograd functions."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.cases.kit import calls, data, replays, script, sweep, with_grads

WEIGHTED_IF_POSITIVE = """
    def function(x, weight):
        return x * weight if bool(x.sum() > 0) else x + 0
"""
INTEGER_IF_POSITIVE = """
    def function(x):
        return x.long().sum() if bool(x.sum() > 0) else x.sum()
"""


def script_whose_results_differ_in_kind_or_count(jit):
    optional = script("""
        def function(x) -> Optional[Tensor]:
            if x.size(0) > 4:
                return x * 2
            return None
    """)
    rows_of = script("""
        def function(x):
            return [row + 1 for row in x.unbind()]
    """)
    for fast in (jit(lambda x: x if optional(x) is None else -x), jit(lambda x: [row * 2 for row in rows_of(x)])):
        yield from sweep(lambda rows, fast=fast: fast(data(rows, 4).abs()), 3, 5, 6, 2)


def script_that_sometimes_gives_back_its_argument(jit):
    cell = script("""
        def function(x, hidden):
            if bool(x.sum() > 0):
                return x * 2, hidden
            return x * 2, hidden + 1
    """)
    fast = jit(lambda x, hidden: cell(x, hidden)[1] - hidden)
    yield from sweep(lambda sign: fast(data().abs() * sign, data()), 1, -1)


def custom_operator_that_resizes_its_argument(jit):
    @torch.library.custom_op("cases::select_into", mutates_args=("out",))
    def select_into(x: torch.Tensor, out: torch.Tensor) -> None:
        chosen = x[x > 0]
        out.resize_(chosen.shape).copy_(chosen)

    @jit
    def mean_of_positives(x):
        out = torch.empty(0)
        select_into(x, out)
        return out.sum() / len(out)

    yield from sweep(lambda shift: mean_of_positives(torch.arange(9.0) - shift), 2, 5)


def script_that_updates_running_statistics(jit):
    norm = script("""
        def function(x, mean, variance):
            return torch.batch_norm(x, None, None, mean, variance, True, 0.5, 1e-5, False)
    """)
    mean, variance = torch.zeros(4), torch.ones(4)
    fast = jit(lambda x: (norm(x, mean, variance), total := mean.sum(), bool(total < 1000)))
    yield from sweep(lambda shift: fast(data() + shift), 0, 5)


def script_that_runs_the_backward_pass(jit):
    backward = script("""
        def function(loss):
            loss.backward()
    """)
    weight = data(2, 4, grad=True)
    weight.grad = torch.zeros(2, 4)
    fast = jit(lambda x: (backward((x * weight).sum()), norm := weight.grad.norm(), bool(norm < 1000)))
    yield from calls(lambda: fast(data()))


def history_from_a_script_reaches_views_and_complex_buffers(jit):
    scale, weight, matrix = script(WEIGHTED_IF_POSITIVE), data(4, 128, grad=True), data(128, 128)

    @jit
    def through_a_view(x, buffer, rows):
        buffer[:] = scale(x, weight)
        return F.linear(rows, matrix)

    @jit
    def through_a_complex_buffer(x):
        buffer = torch.zeros(4, 128, dtype=torch.complex64)
        buffer[:] = scale(x, weight)
        return F.linear(buffer.abs(), matrix)

    for call in (lambda x: through_a_view(x, buffer := torch.zeros(4, 128), buffer[:2]), through_a_complex_buffer):
        yield from sweep(lambda sign, call=call: with_grads(call, data(4, 128).abs() * sign, of=[weight]), -1, 1)


def type_of_a_number_from_a_script(jit):
    total, counts, half = script(INTEGER_IF_POSITIVE), torch.ones(128, 256, dtype=torch.long), data(128, 256).bfloat16()
    chain = jit(lambda x: ((counts * total(x).item() + half).flip(0) * 2 + 1).abs())
    size = jit(lambda x: torch.full((3,), total(x).item()).nbytes)
    for fast in (chain, size):
        yield from sweep(lambda sign, fast=fast: fast(torch.ones(2) * sign), -1, 1)


def custom_operator_that_fills_a_stored_tensor(jit):
    shared = SimpleNamespace(workspace=None)

    @torch.library.custom_op("cases::note_signs", mutates_args=())
    def note_signs(x: torch.Tensor) -> torch.Tensor:
        shared.workspace.copy_(x > 0)
        return x * 2

    @jit
    def fast(x):
        workspace = shared.workspace = torch.zeros_like(x)
        doubled = note_signs(x)
        return doubled + 1 if workspace.any() else doubled

    yield from sweep(lambda sign: fast(data().abs() * sign), -1, 1)


def custom_operator_that_resizes_a_tensor_of_the_state(jit):
    buffer = torch.zeros(2)

    @torch.library.custom_op("cases::grow", mutates_args=())
    def grow(x: torch.Tensor) -> torch.Tensor:
        buffer.resize_(int(x)).fill_(1)
        return x * 2

    fast = jit(lambda x, same: (same.sum(), grow(x), len(same)))
    yield from sweep(lambda length: fast(torch.tensor(length), buffer), 2, 4)


def script_that_calls_a_custom_operator(jit):
    state = SimpleNamespace(ticks=0)

    @torch.library.custom_op("cases::tick", mutates_args=())
    def tick(x: torch.Tensor) -> torch.Tensor:
        state.ticks += 1
        return x + 1

    ticking = script("""
        def function(x):
            return torch.ops.cases.tick(x)
    """)
    fast = jit(lambda x: ticking(x) * state.ticks)
    yield from calls(lambda: fast(data()), 8)


def tensor_that_one_operator_keeps_and_another_resizes(jit):
    shared = SimpleNamespace(out=None)

    @torch.library.custom_op("cases::bind", mutates_args=())
    def bind(out: torch.Tensor) -> None:
        shared.out = out

    @torch.library.custom_op("cases::fill", mutates_args=())
    def fill(x: torch.Tensor) -> None:
        shared.out.resize_(int(x)).fill_(1)

    @jit
    def fast(x, bind, fill):
        out = torch.zeros(4)
        bind(out)
        fill(x)
        return out.sum() + len(out)

    operators = torch.ops.cases.bind.default, torch.ops.cases.fill.default
    yield from sweep(lambda length: fast(torch.tensor(length), *operators), 4, 2)


def number_read_after_a_write_through_a_view(jit):
    history = torch.ones(4)
    latest = history[0]

    class Quantise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            latest.copy_(x.abs().max())
            scale = float(history.max())
            return (x / scale).round(), scale

    fast = jit(lambda x: Quantise.apply(x))
    yield from sweep(lambda factor: fast(data() * factor), 2, 5)


def decision_after_an_operator_inside_a_function(jit):
    count = torch.zeros(())

    @torch.library.custom_op("cases::count", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        count.add_(1)
        return x + 1

    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            return counted(x), 1 if total > 4 else 0

    fast = jit(lambda x, total: Counted.apply(x, total))
    yield from calls(lambda: fast(data(), count), 8)


@replays
def buffer_that_a_function_updates_is_used_afterwards(jit):
    mean = torch.zeros(())

    class Track(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            mean.mul_(0.9).add_(x.mean())
            return x * 2

    fast = jit(lambda x: Track.apply(x) - mean)
    yield from sweep(lambda rows: fast(data(rows, 4)), 2, 3)


def function_that_points_a_tensor_at_another(jit):
    class Bind(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alias, source):
            alias.data = source
            return x * 2

    def read_through_it(x, total):
        doubled = Bind.apply(x, alias := torch.zeros(3), total)
        total.add_(1)
        return -doubled if alias.sum() > 13 else doubled

    def write_through_it(x, total):
        doubled = Bind.apply(x, alias := torch.zeros(3), total)
        alias.add_(1)
        return -doubled if total.sum() > 13 else doubled

    for fast in (jit(read_through_it), jit(write_through_it)):
        total = torch.zeros(3)
        yield from calls(lambda fast=fast, total=total: (fast(data(), total), total), 9)


def script_that_switches_gradients(jit):
    switch = script("""
        def function(x):
            torch.set_grad_enabled(bool(x.sum() > 0))
    """)

    def call(sign):
        with torch.enable_grad():
            return fast(data().abs() * sign)

    fast = jit(lambda x: (switch(x), torch.is_grad_enabled()))
    yield from sweep(call, 1, -1)
