"""Ways to warm a wrapper and to insist that it replays."""

import contextlib
import sys

import tracer

WARM_CALLS = 3  # A wrapper replays from the third call with the same key at the latest.


def warm(call, *args, **kwargs):
    """Call often enough to reach the warm path, and return the last result."""
    for _ in range(WARM_CALLS):
        result = call(*args, **kwargs)
    return result


@contextlib.contextmanager
def replaying(fast):
    """Fail unless the block calls `fast` and every such call is served from the cache."""
    before = tracer.stats(fast)
    hits, misses = before.hits, before.misses
    yield
    after = tracer.stats(fast)
    assert after.misses == misses, f"{after.misses - misses} calls missed:\n{tracer.explain(fast)}"
    assert after.hits > hits, "no call went through the wrapper"


def enters_forward(module, call):
    """Whether `call()` runs the module's own `forward`, which a replay never does."""
    entered = []

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward" and frame.f_locals.get("self") is module:
            entered.append(frame.f_code)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return bool(entered)
