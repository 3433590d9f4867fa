"""Decoding, by hand and through `generate`, on tiny random models."""

import inspect
import itertools

import pytest
import torch
from transformers import DynamicCache, StaticCache
from transformers.generation import BaseStreamer

import tracer
from tests.cases.kit import cache_name
from tests.replay import enters_forward, replaying, warm
from tests.snapshot import assert_same
from tests.zoo.models import FIRST_WORD, VOCAB, build

MOST_TRACES = 8
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def dynamic(config):
    return DynamicCache(config=config)


def static(config):
    return StaticCache(config=config, max_cache_len=40)


def made_by_the_model(config):
    return None


def decode(model, call, inputs, cache):
    """Yield the output of the prompt, then of one token at a time."""
    name, source = cache_name(model), torch.Generator().manual_seed(0)
    ids_name, fixed = "input_ids", {}
    if model.config.is_encoder_decoder:
        ids_name, fixed = "decoder_input_ids", {"encoder_outputs": model.get_encoder()(inputs["input_ids"])}
    ids = inputs[ids_name]
    needs_position = "cache_position" in inspect.signature(model.forward).parameters and name == "cache_params"
    for step in itertools.count(ids.shape[1] - 1):
        if needs_position and cache is not None:  # Early in Transformers 5.
            fixed["cache_position"] = torch.tensor([step])
        out = call(**{ids_name: ids, name: cache}, **fixed, use_cache=True)
        assert cache is None or out[name] is cache
        cache, ids = out[name], torch.randint(FIRST_WORD, VOCAB, (len(ids), 1), generator=source)
        yield out


@pytest.mark.parametrize(
    ("name", "make_cache"),
    [
        pytest.param("llama", dynamic, id="dynamic"),
        pytest.param("gpt2", made_by_the_model, id="default"),
        pytest.param("llama", static, id="static"),
        pytest.param("mistral", dynamic, id="sliding"),
        pytest.param("mistral", static, id="static-sliding"),
        pytest.param("gemma3_text", dynamic, id="sliding-and-full"),
        pytest.param("t5", made_by_the_model, id="encoder-decoder"),
        pytest.param("mamba", made_by_the_model, id="state-space"),
        pytest.param("lfm2", made_by_the_model, id="state-space-and-attention"),
    ],
)
def test_decode_loop_replays_every_step_after_a_few_traces(name, make_cache):
    model, make_inputs = build(name)
    fast = tracer.jit(model)
    # The prompt is shorter than the sliding window, so the window fills during the loop.
    eager_steps, fast_steps = (
        decode(model, call, make_inputs(length=4), make_cache(model.config)) for call in (model, fast)
    )
    for _ in range(14):
        assert_same(next(fast_steps), next(eager_steps), **TOLERANCE)
    with replaying(fast):
        for _ in range(10):
            assert_same(next(fast_steps), next(eager_steps), **TOLERANCE)
    assert tracer.stats(fast).traces <= MOST_TRACES


def generate(model, inputs, **options):
    """Seeded tokens with their logits: a random model's tokens alone repeat too much to show a fault."""
    torch.manual_seed(0)
    prompt = {name: value for name, value in inputs.items() if name != "decoder_input_ids"}
    options |= {"min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0, "bos_token_id": 1}
    out = model.generate(**prompt, **options, return_dict_in_generate=True, output_logits=True)
    return out["sequences"], out["logits"]


def assert_generates_like_eager(model, fast, inputs, **options):
    assert_same(generate(fast, inputs, **options), generate(model, inputs, **options), **TOLERANCE)


STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "temperature": 0.8, "top_k": 20},
    "beams": {"num_beams": 3},
    "static-cache": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate_gives_eager_tokens_and_replays(name, strategy, padded):
    model, make_inputs = build(name)
    fast = tracer.jit(model)
    for seed in range(3):
        assert_generates_like_eager(model, fast, make_inputs(seed, padded=padded), **STRATEGIES[strategy])
    with replaying(fast):
        assert_generates_like_eager(model, fast, make_inputs(3, padded=padded), **STRATEGIES[strategy])


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_prompts_of_many_lengths_need_few_traces(name):
    model, make_inputs = build(name)
    fast = tracer.jit(model)
    for length in (5, 9, 3, 14, 7, 20):
        assert_generates_like_eager(model, fast, make_inputs(batch=1, length=length))
    with replaying(fast):
        assert_generates_like_eager(model, fast, make_inputs(batch=1, length=11))
    assert tracer.stats(fast).traces <= MOST_TRACES


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_encoder_and_decoder_both_replay(name):
    model, make_inputs = build(name)
    model.generation_config.begin_suppress_tokens = None  # Whisper's lie outside the tiny vocabulary.
    fast = tracer.jit(model)
    warm(assert_generates_like_eager, model, fast, make_inputs())
    for part in (model.get_encoder(), model.get_decoder()):
        assert enters_forward(part, lambda: generate(model, make_inputs(1)))
        assert not enters_forward(part, lambda: generate(fast, make_inputs(1)))
    assert_generates_like_eager(model, fast, make_inputs(1))


class Collector(BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


def test_streamer_gets_every_token_once():
    model, make_inputs = build("llama")
    fast = tracer.jit(model)
    for seed in range(3):
        expected, actual = Collector(), Collector()
        generate(model, make_inputs(seed, batch=1), streamer=expected, do_sample=True)
        generate(fast, make_inputs(seed, batch=1), streamer=actual, do_sample=True)
        assert actual.events == expected.events
    assert tracer.stats(fast).hits > tracer.stats(fast).misses


def test_original_still_generates_eagerly():
    model, make_inputs = build("t5")
    fast, attributes = tracer.jit(model), set(vars(model))
    warm(generate, fast, make_inputs())
    calls = tracer.stats(fast).calls
    assert enters_forward(model, lambda: generate(model, make_inputs()))
    assert tracer.stats(fast).calls == calls
    assert "forward" not in vars(model.get_encoder())
    assert set(vars(model)) == attributes
