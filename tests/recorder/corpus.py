"""A small program for each form of statement and expression. Each takes a number and a list to log to."""

# ruff: noqa: C416, C420, PIE800, PIE804, UP031

import asyncio
import contextlib
import dataclasses
import sys

PROGRAMS = {}
COUNT = 0


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Spy:
    """Logs each special method that Python calls on it, so that their order and number are compared."""

    def __init__(self, log, value):
        self.log, self.value = log, value

    def __repr__(self):
        return f"Spy({self.value})"

    def __bool__(self):
        self.log.append(("bool", self.value))
        return bool(self.value)

    def __lt__(self, other):
        self.log.append(("lt", self.value))
        return Spy(self.log, self.value < other.value)

    def __radd__(self, other):
        self.log.append(("radd", other))
        return self

    def __matmul__(self, other):
        return "matmul", other

    def __contains__(self, item):
        return Spy(self.log, item)

    def __getitem__(self, key):
        return key

    def __setitem__(self, key, value):
        self.log.append(("set", key, value))

    def __delitem__(self, key):
        self.log.append(("del", key))

    def __iter__(self):
        self.log.append("iter")
        return iter(range(self.value))

    def __format__(self, spec):
        return f"<{spec}>"

    def __enter__(self):
        self.log.append("enter")
        return self.value

    def __exit__(self, kind, error, trail):
        self.log.append(("exit", kind))
        return self.value == 1


class Base:
    scale = 2

    def method(self, n=1, *, more=0):
        return self.scale * n + more

    @classmethod
    def name(cls):
        return cls.__name__

    @staticmethod
    def double(n):
        return 2 * n


class Derived(Base):
    def method(self, n=1, *, more=0):
        return super().method(n, more=more), super().scale, super(Base, self).__init__()


@dataclasses.dataclass
class Point:
    x: int
    y: int


def echo(*args, **kwargs):
    return args, kwargs


@program
def arithmetic(n, log):
    return n + 1, 1 - n, n * 2.5, n / 2, n // 2, n % 2, n**2, n << 1, n >> 1, n & 1, n | 4, n ^ 1, -n, +n, ~n, 6 // n


@program
def special_operators(n, log):
    return 1 + Spy(log, n), Spy(log, n) @ 2, n in Spy(log, 0), n not in Spy(log, 0), not Spy(log, n)


@program
def augmented_assignment(n, log):
    point, items = Point(n, 0), [n, n]
    n += 1
    n **= 2
    point.x -= n
    items[0] *= 3
    items[1:] += [n]
    log += items
    return n, point


@program
def comparisons(n, log):
    chained = Spy(log, 0) < Spy(log, n) < Spy(log, 2)
    return chained, n == 1, n != 1, n <= 1, n >= 1, n > 1, log is None, log is not None, n in (1, 2), n not in {0, 3}


@program
def boolean_operators(n, log):
    either, both = Spy(log, n) or Spy(log, 5), Spy(log, n) and Spy(log, 0)
    if (Spy(log, n) < Spy(log, 2) and not Spy(log, n)) or Spy(log, n - 1):
        log.append("taken")
    if Spy(log, n) if n < 2 else n is None:
        log.append("taken too")
    return either, both, "yes" if Spy(log, n) else "no"


@program
def subscripts(n, log):
    spy, items = Spy(log, n), [0, 1, 2, 3]
    spy[n], spy[n:], spy[::n], spy[..., n] = items
    del spy[n], spy[:n], items[n]
    return spy[n], spy[n:2], spy[1:n:2], spy[*items], items[-1], items[n:], items[n]


@program
def displays(n, log):
    return [n, *Spy(log, n)], (n, *"ab"), {n, 1, *[2]}, {n: 1, 1: 2, **{"a": n}}, {"a": n, "b": 2}, {}, [1, 2, 3]


@program
def unhashable_keys(n, log):
    return [lambda: {log}, lambda: {log: 1}, lambda: {each for each in [log, n]}, lambda: {**log}][n]()


@program
def unpacking(n, log):
    first, *rest = Spy(log, 3)
    (a, b), c = rest, first
    a, b, c = c, a, b
    left, right = range(n)
    return a, b, c, left, right


@program
def unpacking_what_is_not_iterable(n, log):
    if n == 0:
        (_,) = n
    return [*n] if n == 1 else echo(*n) if n == 2 else echo(**n)


@program
def comprehensions(n, log):
    i = "outer"
    nested = [[i * j for j in range(i)] for i in Spy(log, n) if i != 1]
    return i, nested, {i % 2 for i in range(n)}, {i: n for i in range(n)}, sum(i + n for i in range(3))


@program
def comprehensions_over_unbound_variables(n, log):
    single = [a for a in range(n)]
    return single, {b: c * d for b, (c, d) in enumerate([(n, 2)])}


@program
def comprehension_that_raises(n, log):
    i = "outer"
    try:
        return echo([1 / i for i in (n, 1)], key=n)
    except ZeroDivisionError:
        return echo(i)


@program
def texts(n, log):
    word = "é" * n
    return f"{n}", f"{n:03d}|{word!r:>{n + 4}}|{word!a}|{n!s}|{Spy(log, n):spec}|{n=}", "%s" % n


@program
def calls(n, log):
    plain = echo(), echo(n), echo(n, key=2), echo(*Spy(log, n)), echo(n, *log, a=1, **{"b": n})
    return plain, (echo if n else str)(n), echo(echo(n) if n else len(log), key=n and echo(n)), (lambda: n)()


@program
def bad_calls(n, log):
    return echo(a=1, **{"a": 2}) if n == 0 else n() if n == 1 else len() if n == 2 else Base().method(1, 2)


@program
def methods(n, log):
    thing = Derived()
    thing.own = echo
    return thing.method(n, more=1), thing.name(), Base.double(n), thing.own(n), Base.method(thing, *[n]), "a".upper()


@program
def attributes(n, log):
    point = Point(n, 1)
    point.z = point.x
    if n:
        del point.z
    return point.z


@program
def global_variables(n, log):
    global COUNT, FLEETING
    COUNT = FLEETING = n
    if n % 2:
        del FLEETING
    return COUNT, FLEETING


@program
def closures(n, log):
    total = n

    def add(more=1, *, times: int = 2) -> None:
        nonlocal total
        total += more * times

    def forget():
        nonlocal total
        del total

    add()
    if n == 1:
        forget()
    if n == 2:
        del total
        add()
    return total  # noqa: F821


@program
def unbound_local(n, log):
    if n:
        found = n
    if n == 2:
        del found
    return found


@program
def decorators_and_classes(n, log):
    def logged(thing):
        log.append(thing.__name__)
        return thing

    @logged
    def inner():
        return n

    @logged
    class Local(Base):
        scale = n

    return inner(), Local().method()


@program
def loops(n, log):
    for i in Spy(log, 3):
        if i == n:
            break
        if i == 1:
            continue
        log.append(i)
    else:
        log.append("else")
    while (n := n - 1) > 0:
        log.append(n)
    else:
        pass
    return n


@program
def handlers(n, log):
    try:
        try:
            [lambda: 1 / 0, lambda: {}[n], lambda: None, lambda: int("x")][n]()
        except ZeroDivisionError as error:
            log.append(str(error))
        except (KeyError, IndexError):
            log.append(sys.exception().args)
            raise
        else:
            return "no error"
        finally:
            log.append("finally")
    except KeyError as error:
        raise RuntimeError(n) from error


@program
def raising(n, log):
    assert n, f"n is {n}"
    if n == 1:
        raise KeyError
    if n == 2:
        raise ValueError(n) from None
    raise


@program
def exception_groups(n, log):
    try:
        raise ExceptionGroup("some", [KeyError(n), ValueError(n), TypeError(n)][: n + 1])
    except* KeyError as group:
        log.append(group.exceptions)
    except* ValueError:
        log.append("value")


@program
def with_blocks(n, log):
    with Spy(log, n) as value, contextlib.suppress(KeyError):
        if n < 2:
            raise ValueError(value)
        if n == 2:
            return value
    with n:
        pass


@program
def patterns(n, log):
    for subject in (n, None, "text", [n, 2, 3], (n,), {"a": n, "b": 2}, Point(n, 0), Point(1, n), 2.5):
        match subject:
            case 0 | 1 as small:
                log.append(small)
            case None:
                log.append("none")
            case str(text):
                log.append(text)
            case [first, *rest] if rest:
                log.append((first, rest))
            case {"a": 2, **rest}:
                log.append(rest)
            case Point(x, y=0):
                log.append(x)
            case _:
                log.append("other")


@program
def imports(n, log):
    import os.path
    from math import floor as down

    if n == 3:
        from math import absent  # noqa: F401
    return os.path.join("a", "b"), down(n / 2)


@program
def introspection(n, log):
    other = n + 1
    return sorted(locals()), "COUNT" in globals(), eval("other")


@program
def generator(n, log):
    def inner():
        try:
            return echo((yield n), key=(yield))
        except KeyError:
            return "thrown"

    try:
        log.append((yield "first"))
        log.append(echo((yield from inner()), n))
        yield from Spy(log, n)
    finally:
        log.append("closed")


@program
def driven_generator(n, log):
    running = generator(n, log)
    seen = [next(running), running.send("sent"), running.throw(KeyError()) if n % 2 else next(running)]
    running.close()
    return seen


@program
async def coroutine(n, log):
    @contextlib.asynccontextmanager
    async def manager():
        yield n

    async def numbers():
        for i in range(n):
            yield i

    async with manager() as value:
        async for i in numbers():
            log.append(echo(i, await asyncio.sleep(0, value)))
    return [i async for i in numbers()]


def _from_source(name, lines):
    namespace = {"echo": echo}
    exec("\n    ".join([f"def {name}(n, log):", *lines]), namespace)
    program(namespace[name])


# Jumps, constants and variables whose numbers need a prefix.
_from_source(
    "long_body", ["for i in range(n):", *(f"    v{at} = echo(i + {at}.5)" for at in range(300)), "return v299"]
)
_from_source("type_parameters", ["type Pair[T] = tuple[T, T]", "def same[T](x: T): return x", "return same(n)"])
