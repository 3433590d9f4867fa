"""Hugging Face architectures at tiny sizes, exported, and compared with eager at a size that was never traced."""

import pytest
import torch

import tracer
from tests.replay import warm
from tests.zoo.models import build
from tracer.views.deploy.flat import variables_in

SAMPLE = {"bert", "gemma3_text", "t5", "resnet"}
# Why each of these is refused, or exported for the example's sizes alone.
KNOWN_GAPS = {}

pytestmark = pytest.mark.filterwarnings("ignore")


def tensors_in(result):
    return [leaf for leaf in variables_in(result) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def export_and_compare(name):
    model, make_inputs = build(name)
    fast = tracer.jit(model, backend="python")
    for batch, length in [(2, 12), (3, 14), (4, 17), (5, 19)]:
        warm(fast, **make_inputs(batch=batch, length=length, padded=True))
    program = tracer.export(fast, **make_inputs(batch=5, length=19, padded=True)).module()
    unseen = make_inputs(seed=1, batch=6, length=15, padded=True)
    torch.manual_seed(0)
    expected = model(**unseen)
    torch.manual_seed(0)
    torch.testing.assert_close(tensors_in(program(**unseen)), tensors_in(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", sorted(SAMPLE))
def test_export_matches_eager_at_an_unseen_size(name):
    export_and_compare(name)
