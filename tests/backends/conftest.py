import warnings

import pytest
import torch

from tracer.backends.kernels import training
from tracer.backends.native import plan, processor
from tracer.backends.passes import chains, convolutions, formulas, linears


@pytest.fixture(autouse=True)
def inference_that_may_not_fall_back():
    """A backend that fails still gives the right result, so only its warning tells."""
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tracer: (the .* backend failed|this llvmlite cannot build)")
        yield


@pytest.fixture
def built_for(monkeypatch):
    """Sets the processor that kernels are built for, as TRACER_CPU does."""

    def forget():
        processor.processor.cache_clear()
        plan._bridge.cache_clear()

    def choose(name):
        monkeypatch.setenv("TRACER_CPU", name)
        monkeypatch.setattr(plan, "_plans", {})
        forget()
        return processor.processor() or pytest.skip("there are no kernels for this machine")

    yield choose
    forget()


@pytest.fixture
def kernels_for_any_size(monkeypatch):
    monkeypatch.setattr(linears, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(training, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(training, "FEWEST_FLOAT32_LANES", 0)
    monkeypatch.setattr(formulas, "NARROWEST", 0)
    monkeypatch.setattr(chains, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(convolutions, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(convolutions, "FEWEST_CHANNELS", 0)


_MAIN_TARGETS = [("native", torch.float32), ("native", torch.bfloat16)]
_OTHER_TARGETS = [
    ("native", torch.float16),
    ("avx2", torch.float32),
    ("avx2", torch.bfloat16),
    ("generic", torch.float32),
]


@pytest.fixture(
    params=[*_MAIN_TARGETS, *(pytest.param(target, marks=pytest.mark.slow) for target in _OTHER_TARGETS)],
    ids=lambda target: f"{target[0]}-{str(target[1]).removeprefix('torch.')}",
)
def randn(request, built_for):
    """Makes random tensors, in a test that runs for each processor and dtype."""
    name, dtype = request.param
    if built_for(name).has_matrix_unit(dtype):
        pytest.skip("torch's kernels use this processor's matrix unit")
    return lambda *shape, scale=1.0: (torch.randn(shape) * scale).to(dtype)
