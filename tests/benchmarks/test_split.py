"""Models that cannot be replayed whole."""

import itertools

import pytest
import torch
import transformers
from transformers.models.bert.modeling_bert import BertLayer

import tracer
from tests.benchmarks import workloads
from tests.benchmarks.contenders import warmed
from tests.snapshot import assert_same

WARM_CALLS = 12


class PrintingLayer(BertLayer):
    def forward(self, hidden_states, *args, **kwargs):
        print("in the sixth layer")
        return super().forward(hidden_states, *args, **kwargs)


def test_bert_with_a_print_in_its_sixth_layer(compare, report, capsys):
    whole, printing = workloads.load("bert"), workloads.load("bert")
    printing.encoder.layer[5].__class__ = PrintingLayer
    fast, inputs = tracer.jit(printing), workloads.inputs_for(whole, 1)
    for _ in range(WARM_CALLS):
        assert_same(fast(**inputs), whole(**inputs), rtol=1e-3, atol=1e-3)
    assert capsys.readouterr().out.count("in the sixth layer") == WARM_CALLS
    seconds = compare(split=lambda: fast(**inputs), whole=warmed("tracer", whole, **inputs), rounds=25)
    report("BERT-base with a print: share of the unbroken speed", seconds["whole"] / seconds["split"], at_least=0.9)


@pytest.mark.parametrize("experts", [None, "eager"], ids=["default", "loop over experts"])
def test_a_mixture_of_experts(compare, report, experts):
    """A Mixtral of 150 million random weights. Each call has other tokens, so they are routed otherwise."""
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(num_hidden_layers=8, vocab_size=8000, experts_implementation=experts, **sizes)
    model = transformers.MixtralForCausalLM(config).eval()
    fast, prompts = tracer.jit(model), torch.randint(8000, (40, 1, workloads.LENGTH))
    for prompt in prompts[:WARM_CALLS]:
        assert_same(fast(prompt).logits, model(prompt).logits, rtol=1e-3, atol=1e-3)
    ours, theirs = (itertools.cycle(prompts[WARM_CALLS:]) for _ in range(2))
    seconds = compare(tracer=lambda: fast(next(ours)), eager=lambda: model(next(theirs)), rounds=15)
    report("a mixture of experts: speed-up over eager", seconds["eager"] / seconds["tracer"], at_least=1, each=True)
