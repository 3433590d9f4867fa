"""Dropout's `bernoulli_`, with the draws that torch would make, a vector at a time.

Torch's CPU generator is a Mersenne twister. The stage advances its state where it lies, under the generator's own lock.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from tracer import torch_private
from tracer.backends.native.language import (
    ADDRESS,
    FLOAT,
    INT,
    Expr,
    Variable,
    as_expr,
    call,
    lanes,
    loop,
    minimum,
    shuffle,
    when,
    where,
)
from tracer.backends.native.memory import Array, Pointer, local
from tracer.backends.native.operand import Operand, require
from tracer.backends.native.plan import Plan, run

FEWEST_DRAWS = 1 << 12
_WORDS, _MIDDLE = 624, 397  # The length of the twister's state, and how far ahead in it each new word reads.
_BITS = 53  # Of a draw. They are the low bits of two words, of which the first is the high one.
_SIGN = -(1 << 31)


def bernoulli_(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor | None:
    """None if it has drawn nothing, and torch's kernel is to run."""
    if x.numel() < FEWEST_DRAWS or generator is not None or not _draws_as_torch_does():
        return None
    return _draw(x, p, torch.default_generator)


@functools.cache
def _draws_as_torch_does() -> bool:
    """Some builds of torch leave these draws to MKL, which makes others."""
    ours, theirs = torch.Generator("cpu"), torch.Generator("cpu")
    x = torch_private.empty_strided((_WORDS + 1,), (1,), torch.float32)
    if not torch_private.has_known_twister() or _draw(x, 0.7, ours) is None:
        return False
    return x.equal(x.clone().bernoulli_(0.7, generator=theirs)) and ours.get_state().equal(theirs.get_state())


def _draw(x: Tensor, p: float, generator: torch.Generator) -> Tensor | None:
    return None if run(_plan, x, p, torch_private.twister_of(generator)) is None else x


def _plan(plan: Plan, x: Operand, p: float, twister: tuple[int, ...]) -> None:
    require(x.is_dense() and 0 <= p <= 1)
    high, low = divmod(math.ceil(p * 2**_BITS), 2**32)
    plan.add(bernoulli, x.with_layout((math.prod(x.shape),), (1,)), high, low, twister, work=0)  # So, on one thread.


def _words_at(place: Pointer) -> Expr:
    return place.load().cast("bitcast", "i32")


def _tempered(word: Expr) -> Expr:
    word ^= word >> 11
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ (word >> 18)


def _copy_state(source: Pointer, target: Pointer) -> None:
    for place in loop(0, _WORDS, lanes()):
        (target + place).store((source + place).load())


def _append_next_state(words: Array) -> None:
    for place in loop(0, _WORDS, lanes()):
        first, second, far = (_words_at(words.at(place + step)) for step in (0, 1, _MIDDLE))
        twisted = (((first & _SIGN) | (second & ~_SIGN)) >> 1) ^ (-(second & 1) & 0x9908B0DF)
        words.at(place + _WORDS).store((far ^ twisted).cast("bitcast", FLOAT))


def bernoulli(out: Array, high: Expr, low: Expr, twister: tuple[Expr, ...]) -> None:
    """An element is 1 if its draw is less than the number with these high and low words."""
    lock, left, following, state = (Pointer(place.cast("inttoptr", ADDRESS), torch.float32) for place in twister)
    call("i32", "pthread_mutex_lock", lock.address)
    words = local(2 * _WORDS + lanes())
    _copy_state(state, words.start)
    used = Variable(_WORDS + 1 - left.scalar().cast("bitcast", "i32").cast("sext", INT))
    for first in loop(0, out.shape[0], _WORDS // 2):
        count = minimum(out.shape[0] - first, _WORDS // 2)
        _append_next_state(words)
        for place in loop(0, count, lanes()):
            pair = [_words_at(words.at(used.get() + 2 * place + step)) for step in (0, lanes())]
            upper, lower = (_tempered(shuffle(pair[0], pair[1], range(half, 2 * lanes(), 2))) for half in range(2))
            upper &= (1 << (_BITS - 32)) - 1
            is_less = (upper < high) | (upper.equals(high) & (lower ^ _SIGN < low ^ _SIGN))  # Without their signs.
            out.at(first + place).store(where(is_less, as_expr(1.0), 0.0), count - place)
        used.set(used.get() + 2 * count)
        with when(used.get() > _WORDS):
            _copy_state(words.at(_WORDS), words.start)
            used.set(used.get() - _WORDS)
    _copy_state(words.start, state)
    for field, value in ((left, _WORDS + 1 - used.get()), (following, used.get())):
        field.store(value.cast("trunc", "i32").cast("bitcast", FLOAT))
    call("i32", "pthread_mutex_unlock", lock.address)
