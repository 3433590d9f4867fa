"""What newer Pythons put off until it is needed: annotations and imports. And warnings that go by the context."""

import inspect
import subprocess
import sys
import textwrap
import types

import pytest
import torch

import tracer
from tests.replay import WARM_CALLS

from_314 = pytest.mark.skipif(sys.version_info < (3, 14), reason="it came with Python 3.14")
from_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="it came with Python 3.15")
X = torch.ones(2)


def module_of(source):
    module = types.ModuleType("program")
    exec(textwrap.dedent(source), vars(module))
    return module


def replayed(fast, *args):
    """The result of a call that is sure to be a hit."""
    for _ in range(WARM_CALLS):
        fast(*args)
    hits, result = tracer.stats(fast).hits, fast(*args)
    assert tracer.stats(fast).hits == hits + 1, tracer.explain(fast)
    return result


@from_314
def test_annotations_are_not_evaluated_for_a_function_that_is_jitted_or_returned():
    program = module_of(
        """
        LOG = []
        def outer(rows: LOG.append("outer"), scale: Later = 2):
            rows = rows + 0
            def inner(y: LOG.append("inner") or Later):
                return y + rows * scale
            return inner
        """
    )
    fast = tracer.jit(program.outer, backend="python")
    inner = replayed(fast, X)
    fast(torch.ones(3))
    assert program.LOG == [] and torch.equal(inner(1), X * 3)
    assert "rows: was f32[2]" in str(tracer.explain(fast))
    program.Later = int
    assert inner.__annotations__ == {"y": int} and program.LOG == ["inner"]
    assert fast.__annotations__["scale"] is int


@from_314
def test_the_annotations_of_a_function_that_the_call_makes_follow_what_they_name():
    program = module_of(
        """
        def outer(x):
            def inner(y: SIZE): pass
            return x * inner.__annotations__["y"]
        """
    )
    fast = tracer.jit(program.outer, backend="python")
    for program.SIZE in (1, 1, 1, 1, 2, 3):
        assert torch.equal(fast(X), X * program.SIZE)


@from_314
def test_a_returned_function_keeps_the_annotations_that_the_call_evaluated():
    program = module_of("def outer():\n  def inner(y: SIZE): pass\n  inner.__annotations__\n  return inner")
    fast = tracer.jit(program.outer, backend="python")
    for _ in range(WARM_CALLS + 1):
        program.SIZE = 1
        inner = fast()
        program.SIZE = 2
        assert inner.__annotations__ == {"y": 1} and inner.__annotate__(1) == {"y": 2}


@from_314
@pytest.mark.parametrize("definition", ["def thing(y: Later): pass", "class thing:\n  y: Later"])
def test_annotations_that_fail_are_asked_for_again(definition):
    def scale(x, thing):
        try:
            return x * thing.__annotations__["y"]
        except NameError:
            return -x

    fast, program, other = tracer.jit(scale, backend="python"), module_of(definition), module_of(definition)
    assert torch.equal(fast(X, program.thing), -X)
    program.Later = 3
    for _ in range(WARM_CALLS + 1):
        assert torch.equal(fast(X, program.thing), X * 3)
    assert tracer.stats(fast).hits, tracer.explain(fast)
    assert torch.equal(fast(X, other.thing), -X)


def test_a_signature_with_annotations_replays():
    def layer(x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return x * scale

    fast = tracer.jit(lambda x: layer(x, len(inspect.signature(layer).parameters)), backend="python")
    assert torch.equal(replayed(fast, X), X * 2)


def test_globals_that_make_up_what_they_lack_are_asked():
    class Counting(dict):
        asked = 0

        def __missing__(self, name):
            self.asked += 1
            return self.asked

    fast = tracer.jit(types.FunctionType(eval("lambda x: x * unknown").__code__, Counting()), backend="python")
    assert [fast(X)[0] for _ in range(5)] == [1, 2, 3, 4, 5]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package whose modules each print when they are imported."""
    name = f"package_{abs(hash(tmp_path))}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").write_text("")
    (tmp_path / name / "inner.py").write_text("print('imported')\nSCALE = 3")
    (tmp_path / name / "outer.py").write_text("lazy from .inner import SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    return name


@from_315
@pytest.mark.parametrize(
    ("statement", "scale"),
    [
        ("lazy from P.inner import SCALE", "SCALE"),
        ("lazy import P.inner", "P.inner.SCALE"),
        ("lazy import P.inner as inner", "inner.SCALE"),
        ("lazy import P.inner\nimport P", "P.inner.SCALE"),
        ("import P.outer", "P.outer.SCALE"),
        ("import P.outer\ndef get():\n  from P.outer import SCALE\n  return SCALE", "get()"),
    ],
)
def test_a_lazy_import_happens_once_when_it_is_first_needed(statement, scale, package, capsys):
    program = module_of(f"{statement}\ndef run(x, on): return x * {scale} if on else x + 1".replace("P", package))
    fast = tracer.jit(program.run, backend="python")
    assert torch.equal(replayed(fast, X, False), X + 1)
    assert capsys.readouterr().out == ""
    assert torch.equal(fast(X, True), X * 3) and torch.equal(replayed(fast, X, True), X * 3)
    assert capsys.readouterr().out == "imported\n"


@from_315
def test_a_later_lazy_import_gives_a_package_its_module(package):
    program = module_of(f"import {package}\ndef run(x): return x * hasattr({package}, 'inner')")
    fast = tracer.jit(program.run, backend="python")
    assert torch.equal(replayed(fast, X), X * 0)
    module_of(f"lazy import {package}.inner")
    assert torch.equal(fast(X), X)


@from_315
def test_a_lazy_import_that_fails_is_tried_on_each_call():
    program = module_of("lazy import no_such_module\ndef run(x): return x * no_such_module.SCALE")
    fast = tracer.jit(program.run, backend="python")
    for _ in range(WARM_CALLS + 1):
        with pytest.raises(ModuleNotFoundError):
            fast(X)


@from_315
def test_a_lazy_import_that_fails_can_be_caught_on_each_call():
    program = module_of("lazy import no_such\ndef run(x):\n  try: no_such.SCALE\n  except ImportError: return x + 1")
    fast = tracer.jit(program.run, backend="python")
    for _ in range(WARM_CALLS + 1):
        assert torch.equal(fast(X), X + 1)


@from_314
@pytest.mark.slow
def test_warnings_follow_the_filters_of_their_context():
    source = """
        import torch, tracer, warnings

        @tracer.jit(backend="python")
        def run(x):
            try:
                warnings.warn("old")
            except UserWarning:
                return -x
            return x + 1

        with warnings.catch_warnings(record=True, action="always") as caught:
            print([run(torch.ones(())).item() for _ in range(4)], len(caught), tracer.stats(run).hits > 0)
        with warnings.catch_warnings(action="error"):
            print(run(torch.ones(())).item())
        """
    command = [sys.executable, "-X", "context_aware_warnings=1", "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout == "[2.0, 2.0, 2.0, 2.0] 4 True\n-1.0\n", done.stderr
