"""What users stored with release 0.1.0 still loads and works. The files in `samples/` are never written again."""

import pickle
import runpy
from pathlib import Path

import pytest
import torch

import tracer
from tests.replay import replaying, warm
from tests.snapshot import assert_same
from tests.stored import programs
from tracer import pytree

SAMPLES = Path(__file__).parent / "samples"
ORIGINALS = {
    "function": lambda: programs.softsign,
    "decorated": lambda: programs.decorated.__wrapped__,
    "method": lambda: programs.Net().embed,
    "module": programs.Net,
    "module_python_strict": programs.Net,
}


def load(name):
    return pickle.loads((SAMPLES / f"{name}.pickle").read_bytes())


@pytest.fixture
def specs():
    pytree.register_dataclass(programs.Box)
    pytree.register_model_output(programs.Scores)
    yield load("specs")
    pytree.unregister(programs.Box)
    pytree.unregister(programs.Scores)


@pytest.mark.parametrize("name", programs.trees())
def test_spec(specs, name):
    tree = programs.trees()[name]
    leaves, spec = pytree.tree_flatten(tree)
    assert specs[name] == spec
    assert hash(specs[name]) == hash(spec)
    assert_same(specs[name].unflatten(leaves), tree)


@pytest.mark.parametrize("name", ORIGINALS)
def test_wrapper_replays(name):
    fast, x = load(name), torch.ones(3, 4)
    warm(fast, x)
    with replaying(fast):
        assert_same(fast(x), ORIGINALS[name]()(x))


def test_module_keeps_its_class_and_weights():
    fast = load("module")
    assert isinstance(fast, programs.Net)
    assert_same(dict(fast.state_dict()), dict(programs.Net().state_dict()))


def test_wrapper_keeps_its_backend_and_strictness():
    assert b"python" in pickle.dumps(load("module_python_strict"))
    with pytest.raises(tracer.NotReplayableError):
        load("function_strict")(torch.ones(2))


def test_saved_trace():
    saved = runpy.run_path(str(SAMPLES / "net.py.txt"))  # The suffix keeps formatters off it.
    net, x = saved["load"](torch.load(SAMPLES / "net.pt")), torch.ones(7, 4)
    torch.testing.assert_close(net(x), programs.Net()(x))
    with pytest.raises(saved["Miss"]):
        net(-x)
