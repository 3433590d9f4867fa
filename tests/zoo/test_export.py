"""Hugging Face architectures at tiny sizes, exported, and compared with eager at a size that was never traced."""

import pytest
import torch

import tracer
from tests.replay import warm
from tests.zoo.models import build
from tracer.views.deploy.flat import variables_in

SAMPLE = ("bert", "gemma3_text", "mixtral", "resnet")
TRACED = [(2, 12), (3, 14), (4, 17), (5, 19)]

pytestmark = pytest.mark.filterwarnings("ignore")


def tensors_in(result):
    return [leaf for leaf in variables_in(result) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def sizes_that_vary(name):
    """Which sizes the program takes unseen values of. A wrong result fails; a refusal of a size does not."""
    model, make_inputs = build(name)
    fast = tracer.jit(model, backend="python")
    for batch, length in TRACED:
        warm(fast, **make_inputs(batch=batch, length=length, padded=True))
    program = tracer.export(fast, **make_inputs(batch=batch, length=length, padded=True)).module()
    for varying, sizes in {
        "both": (6, 15),
        "batch": (6, length),
        "length": (batch, 15),
        "none": (batch, length),
    }.items():
        inputs = make_inputs(1, *sizes, padded=True)
        torch.manual_seed(0)
        try:
            found = program(**inputs)
        except (AssertionError, RuntimeError):
            continue
        torch.manual_seed(0)
        torch.testing.assert_close(tensors_in(found), tensors_in(model(**inputs)), rtol=1e-4, atol=1e-5)
        if varying != "length" or any(15 * scale in tensor.shape for tensor in inputs.values() for scale in (1, 40)):
            return varying
    return "none"


@pytest.mark.parametrize("name", SAMPLE)
def test_export_matches_eager_at_an_unseen_size(name):
    assert sizes_that_vary(name) == "both"
