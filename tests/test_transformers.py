"""A jitted model where the Hugging Face libraries expect their own."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers

import tracer
from tests.replay import replaying, warm
from tests.snapshot import assert_same
from tests.zoo.models import VOCAB, build

TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}
TEXTS = ["w10 w11 w12", "w20 w21 w22 w23 w24", "w30 w31 w32 w33", "w40 w41"]


def word_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


@pytest.mark.parametrize(
    ("task", "name", "options"),
    [
        ("text-classification", "electra", {"batch_size": 2}),
        ("feature-extraction", "bert", {"return_tensors": True}),
        ("text-generation", "llama", {"do_sample": False, "max_new_tokens": 6}),
    ],
)
def test_pipeline(task, name, options):
    model, _ = build(name)
    fast = tracer.jit(model)
    plain, jitted = (
        transformers.pipeline(task, one, tokenizer=word_tokenizer(), device="cpu") for one in (model, fast)
    )
    warm(jitted, TEXTS, **options)
    with replaying(fast):
        assert_same(jitted(TEXTS, **options), plain(TEXTS, **options), **TOLERANCE)


def train(model, make_inputs, folder):
    """The losses of a few steps of Trainer, and of its evaluation."""
    inputs = make_inputs(batch=16)
    # Trainer drops `source` only if it can read the signature of `forward`.
    rows = [{"input_ids": ids, "labels": ids, "source": "made up"} for ids in inputs["input_ids"]]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_steps=8,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_trainer_follows_eager_and_saves_a_loadable_checkpoint(name, tmp_path):
    (plain, make_inputs), (model, _) = build(name), build(name)
    fast = tracer.jit(model)
    assert_same(train(fast, make_inputs, tmp_path / "fast"), train(plain, make_inputs, tmp_path / "plain"), **TOLERANCE)
    assert tracer.stats(fast).hits >= 4
    saved = type(model).from_pretrained(tmp_path / "fast" / "checkpoint-8")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), **TOLERANCE)


def with_lora(model):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(model, config)


def loss_and_gradients(model, inputs):
    loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return loss, torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("jit_first", [False, True], ids=["jit-over-peft", "peft-over-jit"])
def test_lora_trains_switches_off_and_generates(jit_first):
    (plain, make_inputs), (model, _) = build("llama"), build("llama")
    plain = with_lora(plain)
    fast = tracer.jit(model if jit_first else with_lora(model))
    tuned = with_lora(fast) if jit_first else fast
    warm(loss_and_gradients, tuned, make_inputs())
    with replaying(fast):
        assert_same(loss_and_gradients(tuned, make_inputs(1)), loss_and_gradients(plain, make_inputs(1)), **TOLERANCE)
    with tuned.disable_adapter(), plain.disable_adapter():
        assert_same(tuned(**make_inputs()).logits, plain(**make_inputs()).logits, **TOLERANCE)
    hits = tracer.stats(fast).hits
    assert_same(*(one.generate(**make_inputs(), min_new_tokens=10, max_new_tokens=10) for one in (tuned, plain)))
    assert tracer.stats(fast).hits > hits


def test_generate_through_an_adapter_leaves_the_model_as_it_was():
    model, make_inputs = build("llama")
    tuned = with_lora(model)
    fast, names = tracer.jit(tuned), set(vars(tuned))
    tokens = fast.generate(**make_inputs(), max_new_tokens=4)
    assert set(vars(tuned)) == names
    assert_same(copy.deepcopy(tuned).generate(**make_inputs(), max_new_tokens=4), tokens)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_save_pretrained_writes_what_the_original_would(name, tmp_path):
    model, make_inputs = build(name)
    fast = tracer.jit(model)
    warm(fast, **make_inputs())
    fast.save_pretrained(tmp_path / "fast")
    model.save_pretrained(tmp_path / "plain")
    actual, expected = (
        {file.name: file.read_bytes() for file in (tmp_path / one).iterdir()} for one in ("fast", "plain")
    )
    assert "model.safetensors" in actual
    assert actual == expected


@torch.no_grad()
def test_submodule_that_returns_a_model_output_swapped_in_place():
    model, make_inputs = build("clip")
    expected, keys = model(**make_inputs(1)), list(model.state_dict())
    fast = model.text_model.encoder = tracer.jit(model.text_model.encoder)
    warm(model, **make_inputs())
    with replaying(fast):
        assert_same(model(**make_inputs(1)), expected, **TOLERANCE)
    assert "BaseModelOutput" in str(tracer.last_trace(fast))
    assert list(model.state_dict()) == keys
