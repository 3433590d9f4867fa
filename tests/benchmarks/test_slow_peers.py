"""Peers that take long to prepare and that no target depends on. Two of them fix the weights."""

import pytest
import torch

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import all_warmed, warmed
from tests.benchmarks.workloads import sample_of
from tests.replay import warm

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", workloads.GENERATORS if workloads.IS_EXHAUSTIVE else ["gpt2"])
def test_generate_with_a_static_cache(compare, report, name):
    fast, compiled = tracer.jit(workloads.load(name)), workloads.load(name)
    compiled.forward = torch.compile(compiled.forward)
    calls = {
        "tracer": lambda: workloads.generate(fast),
        "compile": lambda: workloads.generate(compiled, cache_implementation="static"),
    }
    assert torch.equal(*map(warm, calls.values()))
    seconds = compare(**calls, rounds=3)
    report(
        "generate: speed-up over torch.compile with a static cache", seconds["compile"] / seconds["tracer"], case=name
    )


@sample_of(("minilm", 1), ("minilm", 8), ("bert", 1), ("resnet", 1))
def test_freezing(compare, report, name, batch):
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, batch)
    # Dynamo reads the setting too, to treat the weights as constants.
    with torch._inductor.config.patch(freezing=True):
        seconds = compare(**all_warmed(["tracer", "compile"], model, **inputs), rounds=workloads.rounds_for(batch))
    speed_up = seconds["compile"] / seconds["tracer"]
    report(f"warm, batch {batch}: speed-up over torch.compile with freezing", speed_up, case=name)


class FirstOutput(torch.nn.Module):
    """Tensors in and one tensor out, which is what ONNX can express."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names
        self.options = {"use_cache": False} if model.can_generate() else {}

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)[0]


@sample_of(("minilm", 1), ("minilm", 8), ("bert", 1), ("gpt2", 1), ("resnet", 1), ("resnet", 8))
def test_onnx_runtime(compare, report, name, batch, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = workloads.load(name)
    inputs = workloads.inputs_for(model, batch)
    plain, tensors, path = FirstOutput(model, list(inputs)).eval(), tuple(inputs.values()), tmp_path / "model.onnx"
    torch.onnx.export(plain, tensors, path, input_names=list(inputs), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning through our rounds.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    for file in tmp_path.iterdir():
        file.unlink()  # Pytest keeps old temporary folders, and these are gigabytes together.
    feed = {given.name: inputs[given.name].numpy() for given in session.get_inputs()}
    ours = warmed("tracer", plain, *tensors)
    torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), ours(), rtol=1e-3, atol=1e-3)
    seconds = compare(tracer=ours, onnx=lambda: session.run(None, feed), rounds=workloads.rounds_for(batch))
    report(f"warm, batch {batch}: speed-up over ONNX Runtime", seconds["onnx"] / seconds["tracer"], case=name)
