"""The choice of kernels, with made-up times."""

import collections

import pytest
import torch

from tracer.backends import contest
from tracer.backends.contest import Contest


@pytest.fixture
def race(monkeypatch):
    """Makes a tuned function of kernels that each take as long as the returned dict says."""
    now, turns = [0.0], collections.Counter()
    monkeypatch.setattr(contest, "clock", lambda: now[0])
    monkeypatch.setattr(contest, "_contests", {})
    monkeypatch.setattr(contest, "_forms", collections.defaultdict(contest.Form))

    def start(**seconds):
        def kernel_for(name):
            def kernel(x):
                turns[name] += 1
                now[0] += seconds[name]
                return name

            kernel.__name__ = name
            return kernel

        return contest.tuned("made_up", None, 1, 1, lambda *_: list(map(kernel_for, seconds))), seconds, turns

    return start


def settle(run, rows=8, calls=40):
    return [run(torch.empty(rows)) for _ in range(calls)][-1]


def test_the_fastest_wins_and_the_slow_get_few_turns(race):
    run, _, turns = race(eager=2, slow=9, fast=1)
    assert settle(run) == "fast"
    assert turns["slow"] == contest.FEWEST_TURNS
    assert contest.choices() == [contest.Choice("made_up", 8, "fast", pytest.approx(2))]


def test_eager_keeps_a_near_tie(race):
    assert settle(race(eager=1.01, other=1)[0]) == "eager"


def test_nearby_sizes_share_a_choice(race):
    run, _, turns = race(eager=2, fast=1)
    settle(run, rows=64)
    turns.clear()
    assert {run(torch.empty(rows)) for rows in range(33, 65)} == {"fast"} == set(turns)


def test_a_rematch_corrects_a_choice_made_on_a_busy_machine(race):
    run, seconds, _ = race(eager=2, other=9)
    assert settle(run) == "eager"
    seconds["other"] = 1
    assert settle(run, calls=contest.FIRST_REIGN + 20) == "other"


def test_a_kernel_that_keeps_losing_waits_for_the_rematch(race):
    run, seconds, turns = race(eager=2, slow=9, fast=1)
    for rows in (8, 16):
        settle(run, rows)
    turns.clear()
    seconds["slow"] = 0.5
    assert settle(run, rows=32) == "fast"
    assert (turns["slow"], turns["eager"]) == (0, 1)
    assert settle(run, rows=32, calls=contest.FIRST_REIGN + 20) == "slow"
    assert settle(run, rows=64) == "slow"


def test_eager_wins_where_the_favourite_is_slower(race):
    run, seconds, _ = race(eager=2, fast=1)
    for rows in (8, 16):
        settle(run, rows)
    seconds["fast"] = 3
    assert settle(run, rows=32) == "eager"


def test_short_calls_try_every_kernel(race):
    run, seconds, _ = race(eager=2, other=9)
    for rows in (8, 16):
        settle(run, rows)
    seconds.update(eager=2e-5, other=1e-5)
    assert settle(run, rows=32) == "other"


def refuse(x):
    raise RuntimeError("not on this machine")


def test_a_kernel_that_cannot_run_drops_out():
    match = Contest([torch.neg, refuse])
    assert all(match.take_turn(1, (torch.ones(()),)) == -1 for _ in range(20))
    assert match.winner is torch.neg


def test_bad_arguments_count_against_no_kernel():
    match = Contest([torch.mm, torch.matmul])
    for _ in range(3):
        match.take_turn(1, (torch.ones(2, 2), torch.ones(2, 2)))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            match.take_turn(1, (torch.ones(2, 2), torch.ones(3, 3)))
    assert len(match.times) == 2
