"""The pretrained benchmark models, and what they are given to do."""

import os
import random

import pytest
import torch
import transformers

LENGTH = 64
NEW_TOKENS = 32
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "bert": ("google-bert/bert-base-uncased", "AutoModel"),
    "gpt2": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "resnet": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
GENERATORS = ("gpt2", "smollm2", "t5")
IS_EXHAUSTIVE = bool(os.environ.get("BENCH_ALL"))  # Runs the slow contenders on every model.

every_model = pytest.mark.parametrize("name", MODELS)
every_generator = pytest.mark.parametrize("name", GENERATORS)
every_batch = pytest.mark.parametrize("batch", [1, 8], ids=lambda batch: f"batch{batch}")


def some_models(*names, among=MODELS):
    """For what takes long to compile: these models, unless the run is exhaustive."""
    return pytest.mark.parametrize("name", among if IS_EXHAUSTIVE else names)


def load(name, auto=None, dtype="float32", **settings):
    path, usual = MODELS[name]
    return getattr(transformers, auto or usual).from_pretrained(path, dtype=dtype, **settings).eval()


def rounds_for(batch):
    """A call at batch 8 takes up to two seconds, which is long enough to be steady."""
    return 9 if batch == 1 else 3


def text(batch, length):
    ids = torch.randint(1000, 20000, (batch, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def inputs_for(model, batch):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(0))}
    if model.config.is_encoder_decoder:
        return text(batch, LENGTH) | {"decoder_input_ids": text(batch, LENGTH // 2)["input_ids"]}
    return text(batch, LENGTH)


def mixed_traffic(texts=200):
    """Texts of 5 to 100 tokens in padded batches of 1 to 8."""
    source, batches = random.Random(0), []
    while texts:
        lengths = torch.tensor([source.randint(5, 100) for _ in range(min(texts, source.randint(1, 8)))])
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        batches.append({"input_ids": text(*mask.shape)["input_ids"] * mask, "attention_mask": mask})
        texts -= len(lengths)
    return batches


def generate(model, batch=1, prompt_length=16, new_tokens=NEW_TOKENS, **options):
    model.generation_config.eos_token_id = None  # So that it never stops early.
    return model.generate(
        **text(batch, prompt_length), max_new_tokens=new_tokens, do_sample=False, pad_token_id=0, **options
    )
