"""OpenVINO and ONNX Runtime. Both get one ONNX file with fixed sizes and fixed weights, and compute in float32."""

import pytest
import torch


class FirstOutput(torch.nn.Module):
    """Tensors in and one tensor out, which is what ONNX can express."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names
        self.options = {"use_cache": False} if model.can_generate() else {}

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.options)[0]


def _openvino(path, arrays):
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # By default it would compute in bfloat16 where the processor can.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = pytest.importorskip("openvino").Core().compile_model(path, "CPU", settings).create_infer_request()
    feed = {given.any_name: arrays[given.any_name] for given in request.model_inputs}
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def _onnx_runtime(path, arrays):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning through the others' rounds.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {given.name: arrays[given.name] for given in session.get_inputs()}
    return lambda: session.run(None, feed)[0]


def runtimes(plain, inputs, folder):
    """A call of `plain` in each runtime, which gives a NumPy array."""
    path, arrays = folder / "model.onnx", {name: tensor.numpy() for name, tensor in inputs.items()}
    torch.onnx.export(plain, tuple(inputs.values()), path, input_names=list(inputs), verbose=False)
    calls = {"OpenVINO": _openvino(path, arrays), "ONNX Runtime": _onnx_runtime(path, arrays)}
    for file in folder.iterdir():
        file.unlink()  # Pytest keeps old temporary folders, and these are gigabytes together.
    return calls
