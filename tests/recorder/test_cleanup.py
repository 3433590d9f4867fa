"""`protection_at`: what a frame would do if the call that it is making raised."""

import contextlib
import sys
import textwrap

import pytest

from tests.recorder.kit import INSTRUMENTERS
from tracer.record.python.cleanup import protection_at

MAY_CATCH = None
# Each body calls `probe`. With it go the lines, from 1, that run whether or not that raises.
BODIES = {
    "no handler": ("probe()", set()),
    "with": ("with manager:\n  probe()", set()),
    "after a try": ("try:\n  len('')\nexcept KeyError:\n  pass\nprobe()", set()),
    "else": ("try:\n  len('')\nexcept KeyError:\n  pass\nelse:\n  probe()", set()),
    "in a handler": ("try:\n  {}[0]\nexcept KeyError as error:\n  probe()", set()),
    "finally": ("try:\n  probe()\nfinally:\n  len('')", {4}),
    "two finally": ("try:\n  try:\n    probe()\n  finally:\n    len('')\nfinally:\n  len('')", {5, 7}),
    "with in finally's try": ("try:\n  with manager:\n    probe()\nfinally:\n  len('')", {5}),
    "finally tests an argument": ("try:\n  probe()\nfinally:\n  if flag:\n    len('')", {4, 5}),
    "except": ("try:\n  probe()\nexcept KeyError:\n  pass", MAY_CATCH),
    "bare except": ("try:\n  probe()\nexcept:\n  pass", MAY_CATCH),
    "except that raises again": ("try:\n  probe()\nexcept:\n  len('')\n  raise", MAY_CATCH),
    "except around with": ("try:\n  with manager:\n    probe()\nexcept KeyError:\n  pass", MAY_CATCH),
    "except around a for": ("try:\n  for _ in 'a':\n    probe()\nexcept KeyError:\n  pass", MAY_CATCH),
    "except on one line": ("try: probe()\nexcept KeyError: pass", MAY_CATCH),
    "finally returns": ("try:\n  probe()\nfinally:\n  return 1", MAY_CATCH),
    "finally may return": ("try:\n  probe()\nfinally:\n  if flag:\n    return 1", MAY_CATCH),
    "finally breaks": ("for _ in 'a':\n  try:\n    probe()\n  finally:\n    break", MAY_CATCH),
    "finally tests progress": ("try:\n  probe()\n  flag = 1\nfinally:\n  if not flag:\n    len('')", MAY_CATCH),
    "finally tests an attribute": ("try:\n  probe()\nfinally:\n  if manager.enter_result:\n    len('')", MAY_CATCH),
    "finally tests progress on two lines": (
        "try:\n  probe()\n  flag = 1\nfinally:\n  if (\n    flag\n    is None\n  ):\n    len('')",
        MAY_CATCH,
    ),
    "finally tests a copy of progress": (
        "try:\n  probe()\n  flag = 1\nfinally:\n  done = flag\n  if not done:\n    len('')",
        MAY_CATCH,
    ),
    "finally uses progress": ("try:\n  probe()\n  flag = 1\nfinally:\n  manager.enter_result = flag", MAY_CATCH),
    "the second copy of a finally": (
        "try:\n  try:\n    {}[0]\n  finally:\n    probe()\nexcept KeyError:\n  pass",
        MAY_CATCH,
    ),
}


@pytest.mark.filterwarnings("ignore:.* in a .finally. block:SyntaxWarning")
@pytest.mark.parametrize("kind", ["plain", *INSTRUMENTERS])
@pytest.mark.parametrize(("body", "lines"), BODIES.values(), ids=BODIES)
def test_protection(body, lines, kind):
    found, namespace = [], {}

    def probe():
        frame = sys._getframe(1)
        found.append(protection_at(frame.f_code, frame.f_lasti))

    exec(f"def function(probe, manager, flag):\n{textwrap.indent(body, '  ')}", namespace)
    function = namespace["function"]
    (function if kind == "plain" else INSTRUMENTERS[kind].twin(function))(probe, contextlib.nullcontext(), False)
    (protection,) = found
    assert protection.may_catch == (lines is MAY_CATCH)
    assert {line - 1 for line in protection.finally_lines if line} == (lines or set())
