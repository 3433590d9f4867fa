"""What Python 3.14 and 3.15 added or changed, in programs that are kept as text so that 3.12 can load this file."""

# ruff: noqa: E501

import re
import sys
import textwrap

import pytest
import torch

import tracer
from tests.replay import WARM_CALLS

PRELUDE = """
import collections, contextlib, contextvars, copy, dataclasses, functools, inspect, itertools, math, operator, os
import re, signal, sys, types, typing, torch
from collections import OrderedDict, defaultdict, deque
from functools import partial

LOG, VARIABLE = [], contextvars.ContextVar("variable", default=0)
echo = lambda *args, **kwargs: (args, kwargs)
CACHED = [functools.lru_cache(size, typed)(echo) for size, typed in ((64, False), (64, True), (None, False))]
HOLDERS = [type("Holder", (), {"bound": types.MethodType(echo, k), "method": partial(echo, k)}) for k in range(3)]
for each in HOLDERS:
    each.of_class = classmethod(vars(each)["method"])

def error_of(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__, str(error)

class Wrong:
    __bool__ = __iter__ = __repr__ = __str__ = lambda self: 1
    __format__ = lambda self, spec: 1
    __index__ = __hash__ = lambda self: 1.5

class Rows:
    def __iter__(self):
        LOG.append("iter")
        return Steps()
    def __len__(self):
        LOG.append("len")
        return 2

class Steps:
    left = 2
    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left + G

class Manager:
    @staticmethod
    def __enter__():
        return G
    @classmethod
    def __exit__(cls, kind, error, trail):
        LOG.append(kind)
        return True

class Half:
    def __enter__(self):
        LOG.append("entered")

if sys.version_info >= (3, 14):
    from functools import Placeholder as _
    from string.templatelib import Interpolation, Template, convert
if sys.version_info >= (3, 15):
    MISSING, OTHER = sentinel("MISSING"), sentinel("OTHER")
    class Frozen(frozendict):
        def __missing__(self, key):
            return G
"""
# Each is a program's body, after a `|` what makes its argument `a` and its global `S` anew from a number `k`.
# `x` is a tensor, `n` a number and `G` a global number.
ANY_VERSION = [
    "return all(i < n for i in range(G)), any(v > n for v in (G, len(x))), tuple(x * i for i in range(2))",
    "return list(i + n for i in Rows()), set(i % 2 for i in range(G + n))",
    "all, tuple = S, echo\nreturn all(i for i in range(3)), len(tuple(i for i in 'a'))  | (any, sum, max)[k % 3]",
    "return x[1:2], x[:n], x[::-1 + 2], a[1:], a[:-1], S[1:3]  | [k, k + 1, k + 2]",
    "return [n, len(x)][0] is 3 - 1 + G, (len(x) + 1000) // 2, len(x) * 250, {len(x) + 500: n}",
    "y = x\nreturn y + (y := x * 2) + y, echo(n, (n := n + 1), n)",
    "y = [x + 1]\nreturn echo(y, [y := None for _ in 'a'], y)",
    "left, right = x.chunk(2); left, right = right, left; return left, right",
    "with Manager() as one, Manager() as two:\n    LOG.append(one + two)\n    {}[n]\nreturn x + one",
    "def inner():\n    sent = yield from (1, n)\n    yield from [sent, G]\n    yield from Rows()\nreturn [*inner()]",
    "for i in a:\n    for j in S:\n        if j > i:\n            return x * j\nreturn x  | [k, 2, k + 3]",
    "return tuple(Rows()), [*Rows()], max(*Rows()), sorted(Rows()), [*itertools.product(Rows())]",
    "return [*itertools.batched([x, n, G], 2)], [*itertools.batched(Rows(), n=1)]",
    "return sum([0.1j] * 10, n), sum([0.1] * 10 + [1j * G]), sum([1e16, n, -1e16, 1.0])",
    "return typing.cast(typing.Union[int, str], n), isinstance(n, typing.Optional[int]), typing.get_args(int | None)",
    "return os.path.splitroot(S), os.path.normpath(a)  | f'/a/../{k}'",
    "return S(1, key=G)[0], S(1)[0], S(1.0)[0], S('a')[0]  | CACHED[k]",
    "def inner(y: torch.Tensor, z: int = G) -> int:\n    return y * z\nreturn inner(x)",
    "first = locals()\nlater = n + 1\nreturn sorted(locals()), first['n']",
    "return S.bound(n), a.bound(x)  | HOLDERS[k]()",
    "return error_of(lambda: (bool(Wrong()))), error_of(lambda: [i for i in Wrong()]), error_of(lambda: iter(Wrong()))",
    "return [error_of(partial(how, Wrong())) for how in (repr, str, format, ascii, operator.index, hash)]",
    "return [error_of(call) for call in (lambda: {[]}, lambda: {[]: 1}, lambda: S[[]], lambda: [] in S)]  | {k: 1}",
    "return error_of(lambda: S.__setitem__([], 1)), error_of(lambda: a.get([]))  | {k: 1}",
    "return error_of(lambda: [G].index(-n)), error_of(lambda: deque([G]).remove(-n)), error_of(lambda: dict([n]))",
    "def enter(manager):\n    with manager:\n        pass\nreturn [error_of(partial(enter, m)) for m in (Half(), n)]",
    "return [error_of(partial(pop, [], n)) for pop in (S.pop, a.pop, {}.pop)]  | (dict, OrderedDict)[k % 2](a=k)",
    "return sum([0.1] * 5 + [S] + [0.1] * 15)  | signal.Signals(1 + k)",
    "return [error_of(partial(types.SimpleNamespace, items, b=n)) for items in ({'a': G}, {1: 2}, [('a', x)])]",
    "def unpack(items):\n    left, right = items\nreturn error_of(partial(unpack, a))  | dict.fromkeys(range(2 + k))",
    "try:\n    S.absent\nexcept AttributeError as error:\n    return error.name, error.obj is S  | (os, Wrong, 1)[k]",
    "type Pair[T] = tuple[T, T]\ndef scale[T: int, *Rest, **P](y: T) -> T:\n    return y * G\nreturn scale(x)",
    "with contextlib.ExitStack() as stack:\n    return x * stack.enter_context(contextlib.nullcontext(G)), stack.enter_context(torch.no_grad())",
    "def inner(y: G, z: n = 1): pass\nreturn [each.annotation for each in inspect.signature(inner).parameters.values()]",
    "return str(typing.Optional[S]), inspect.getattr_static(S, '__len__', G) is G  | (int, Rows, str)[k]",
    "return torch.no_grad()(lambda: x * n)(), functools.wraps(torch.nn.Linear.forward)(lambda: G)()",
]
FROM_314 = [
    "return partial(echo, _, G, _, 0)(x, n, 3), S(n, x), a(1)  | partial(echo, _, k, key=k)",
    "return partial(S, _, G)(x), error_of(partial(echo, _, _, 1))  | partial(echo, _, k, _, 2)",
    "return partial(echo, _, x + n).args, partial(torch.add, _, x * G)(x)",
    "return type(a.method(n)[0][1]).__name__, type(S).method(n)  | HOLDERS[k]()",
    "with VARIABLE.set(n + G) as token:\n    inside = VARIABLE.get()\nreturn x * inside, VARIABLE.get()",
    "try:\n    with VARIABLE.set(n):\n        {}[G]\nexcept KeyError, IndexError:\n    return x + VARIABLE.get()",
    "return functools.reduce(operator.add, [x, n], initial=G), functools.reduce(max, [], initial=n)",
    "return [*filter(operator.is_not_none, [x, None, S])], operator.is_none(a)  | k or None",
    "return [*map(operator.mul, [x, x], [n, G], strict=True)], error_of(lambda: [*map(max, 'a', '', strict=True)])",
    "return math.fma(n, 0.5, G), float.from_number(len(x)), complex.from_number(n), 1j * n + math.inf",
    "return copy.replace(S, b=x + n), copy.replace(a, a=G)  | types.SimpleNamespace(a=k)",
    "return error_of(lambda: 1 if NotImplemented else n)",
    "return [(type(part).__name__, getattr(part, 'value', part)) for part in t'a{x + n}{G}b']",
    "found = t'{x * G!r:>{len(x)}} and {n=}'\nreturn found.values, found.strings, found.interpolations[0].format_spec",
    "return t'{x + 1!r:>{len(x)}} and {n}', Template(f'{n}', 'a', Interpolation(x, 'x', None, f'{G}'))",
    "return S.values, a.strings, (S + a + t'{x}').values, a + t'!'  | Template(f'{k}', Interpolation(k, 'k'))",
    "return [*S], [*a]  | Template('a' * (k % 2), Interpolation(torch.ones(2) * k, 'k'))",
    "match [*t'{n!r:>4}'][0]:\n    case Interpolation(v, _, c, spec):\n        return format(convert(v, c), spec)",
    "def inner(y: Undefined) -> LOG.append('evaluated'):\n    return y\nreturn functools.wraps(inner)(lambda: n)()",
    "return S.of_class(n)[0][::2]  | HOLDERS[k]",
    "return a is _, repr(a), copy.copy(a) is _, CACHED[2](_)[0], CACHED[2](_, 1)[0]  | (_, 1, _)[k]",
    "return sum([1j, S, 0.1, 0.1, 0.1, 1e20, -1e20])  | __import__('numpy').float64(k)",
]
FROM_315 = [
    "return S['a'] * x, a['a'] + n, S.get('b', G), 'b' in a, len(S), bool(a)  | frozendict(dict.fromkeys('ab'[:k + 1], k))",
    "return [*S], [*a.items()], [*reversed(S.values())], a.keys() & {'a'}  | frozendict({'a': k, k: torch.ones(1) * k})",
    "return frozendict(y=x + n, z=G), frozendict([(n, x)]), frozendict(S, b=x), frozendict(a) is a  | frozendict(a=k)",
    "return S | {'b': x}, {'b': n} | a, OrderedDict(b=n) | S, a | {} is a, a.copy() is a  | frozendict(a=k)",
    "return S == {'a': 1}, {'a': 2} == a, a != S, a == frozendict(a=n), OrderedDict(a=1) == S  | frozendict(a=k)",
    "return echo(**S), {**a, 'b': x}, dict(S), OrderedDict(a), frozendict.fromkeys(S, x)  | frozendict(a=k)",
    "return {S: x}.get(a), {frozendict(a=1): 1}.get(frozendict(a=n)), hash(a), repr(S), f'{a}'  | frozendict(a=k)",
    "S['a'].append(n)\na['a'].append(x)\nreturn len(a['a']), S['a'][0]  | frozendict(a=[k])",
    "return S['a'], a['b'], Frozen(a=x + n), type(S | {})  | Frozen(a=k)",
    "match a:\n    case {'a': 1, **rest}:\n        return rest\n    case {'b': b}:\n        return x * b  | frozendict(a=k, b=k)",
    "return error_of(lambda: S['b']), error_of(lambda: a[[]]), error_of(lambda: operator.setitem(a, 1, 1))  | frozendict(a=k)",
    "return copy.copy(a) is a, copy.deepcopy(S), types.MappingProxyType(S)['a']  | frozendict(a=[k])",
    "return x if a is MISSING else x + 1, S == OTHER, {MISSING: 1}.get(S), f'{a}', [S]  | (MISSING, OTHER, None)[k % 3]",
    "return copy.deepcopy([a]), S in (MISSING, 1), bool(a), (S | None).__args__  | (MISSING, OTHER)[k % 2]",
    "return a is S, a is MISSING, a == MISSING  | MISSING if k % 2 else sentinel('MISSING')",
    "return math.fmax(n, 2.5), math.signbit(-0.5 * G), math.integer.gcd(len(x), 6), bool(re.prefixmatch('1', str(n)))",
    "return repr(ImportError('no', name=S))  | str(k)",
    "return [*row for row in ([n], a)], {**part for part in ({1: G}, {2: x})}, [*(*row for row in (a, Rows()))]  | [k]",
]
PROGRAMS = ANY_VERSION + FROM_314 * (sys.version_info >= (3, 14)) + FROM_315 * (sys.version_info >= (3, 15))
pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")


def observe(program, jit):
    """What the calls give and log as each input changes, and the wrapper."""
    body, _, maker = program.partition("  | ")
    scope = {"__name__": "program"}
    exec(f"{PRELUDE}\ndef program(x, n, a):\n{textwrap.indent(body, '    ')}\nmake = lambda k: {maker or 0}", scope)
    function, make, seen = jit(scope["program"]), scope["make"], []
    for rows, n, number, state, argument in STEPS:
        scope.update(G=number, S=make(state))
        for _ in range(WARM_CALLS):
            result = function(torch.arange(float(rows)), n, make(argument))
            seen.append(re.sub(r"0x\w+", "", repr((result, scope["LOG"]))))
            scope["LOG"].clear()
    return seen, function


# One thing changes at a time: the rows of `x`, `n`, `G`, `S` and `a`.
STEPS = [(2, 1, 1, 0, 0), (3, 1, 1, 0, 0), (3, 2, 1, 0, 0), (3, 2, 2, 0, 0), (3, 2, 2, 1, 0), (3, 2, 2, 1, 1)]
STEPS += [(4, 2, 2, 1, 1), (4, 3, 2, 1, 1), (4, 3, 3, 1, 1), (4, 3, 3, 2, 1), (4, 3, 3, 2, 2)]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_agrees_with_eager_and_replays(program):
    seen, fast = observe(program, lambda function: tracer.jit(function, backend="python"))
    assert seen == observe(program, lambda function: function)[0]
    assert tracer.stats(fast).hits >= len(STEPS) // 2, tracer.explain(fast)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_agrees_with_eager_in_a_split_call(program):
    seen, fast = observe(f"os.getcwd()\n{program}", lambda function: tracer.jit(function, backend="python"))
    assert seen == observe(program, lambda function: function)[0]
    assert tracer.stats(fast).hits == 0
