"""A zoo of tiny, randomly initialised Hugging Face models, with inputs for each.

Recipes are the JSON files beside this module. Nothing is downloaded.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import json
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import pytest
import torch
import transformers

VOCAB = 128
FIRST_WORD = 8  # Ids below this are special tokens; random text never contains them.
IMAGE_TOKEN = 7

# Tiny value -> the config fields that take it, where a config has them as integers.
_SIZES = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
        num_encoder_layers num_decoder_layers num_key_value_heads num_experts_per_tok""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts""",
    8: "head_dim d_head d_kv sliding_window patch_size",
    32: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size projection_dim
        moe_intermediate_size shared_expert_intermediate_size image_size""",
    64: """intermediate_size d_ff d_inner dff ffn_dim hidden_dim encoder_ffn_dim
        decoder_ffn_dim""",
    VOCAB: "vocab_size",
    256: "max_position_embeddings n_positions",
}
_TINY = {field: size for size, fields in _SIZES.items() for field in fields.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to build one architecture, whose name is its ``transformers`` model type."""

    group: str
    auto: str  # The name of an auto class, or of a model class where no auto class fits.
    inputs: str  # Input kinds joined by "+": see `_make_inputs`.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)  # Applied after shrinking.
    shape: tuple[int, ...] = (3, 32, 32)  # Of one image, video or spectrogram.
    splits: str | None = None  # Why some of its warm calls are replayed only in parts.


class MakeInputs(Protocol):
    """Returns seeded keyword arguments for a model."""

    def __call__(
        self, seed: int = 0, batch: int = 2, length: int = 12, padded: bool = False
    ) -> dict[str, torch.Tensor]: ...


def _read_recipes(filename: str) -> dict[str, Recipe]:
    text = Path(__file__).with_name(filename).read_text("utf-8")
    return {name: Recipe(**recipe) for name, recipe in json.loads(text).items()}


ARCHITECTURES = _read_recipes("architectures.json") | _read_recipes("more_architectures.json")


def _shrink(cls: Any, overrides: dict[str, Any]) -> Any:
    """Makes a tiny config of class `cls`, recursing into its sub-configs."""
    kwargs: dict[str, Any] = {}
    for field in inspect.signature(cls.__init__).parameters.values():
        if type(field.default) is int and field.name in _TINY:
            kwargs[field.name] = _TINY[field.name]
        elif type(field.default) is int and field.name in _TOKENS and field.default >= FIRST_WORD:
            kwargs[field.name] = _TOKENS[field.name]
    kwargs |= copy.deepcopy(overrides)
    for key, sub_cls in cls.sub_configs.items():
        sub = kwargs.get(key, {})
        if "model_type" in sub:
            sub_cls = transformers.CONFIG_MAPPING[sub.pop("model_type")]
        if issubclass(sub_cls, transformers.PreTrainedConfig):
            kwargs[key] = _shrink(sub_cls, sub).to_dict()
    return cls(**kwargs)


def _mask(batch: int, length: int, padded: bool, left: bool = False) -> torch.Tensor:
    """All ones, or with a third of the last row and every second row before it padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    if padded:
        mask[(batch - 1) % 2 :: 2, length - length // 3 :] = 0
    return mask.flip(1) if left else mask


def _make_inputs(
    recipe: Recipe, pad: int, seed: int = 0, batch: int = 2, length: int = 12, padded: bool = False
) -> dict[str, torch.Tensor]:
    """Padding changes values only: the keys and shapes do not depend on `padded`."""
    rng = torch.Generator().manual_seed(seed)
    words = partial(torch.randint, FIRST_WORD, VOCAB, generator=rng)
    noise = partial(torch.randn, generator=rng)
    out: dict[str, torch.Tensor] = {}
    for kind in recipe.inputs.split("+"):
        match kind:
            case "text" | "prompt":  # Prompts are padded on the left, as for generation.
                mask = _mask(batch, length, padded, left=kind == "prompt")
                out["input_ids"] = words((batch, length)).masked_fill(mask == 0, pad)
                out["attention_mask"] = mask
            case "ids":
                out["input_ids"] = words((batch, length))
            case "eos":  # Ends each text with the token that pooling looks for.
                out["input_ids"][range(batch), out["attention_mask"].sum(1) - 1] = 2
            case "decoder":
                out["decoder_input_ids"] = words((batch, length // 2 + 1))
            case "image":
                out["pixel_values"] = noise(batch, *recipe.shape)
            case "patches":  # Four flattened patches per image, and their grid.
                out["pixel_values"] = noise(batch * 4, *recipe.shape)
                out["image_grid_thw"] = torch.tensor([[1, 2, 2]] * batch)
                out["mm_token_type_ids"] = (out["input_ids"] == IMAGE_TOKEN).long()
            case "slot":  # One image placeholder in each prompt.
                out["input_ids"][:, -1 - length // 3] = IMAGE_TOKEN
            case "pixel_mask":
                height, width = recipe.shape[-2:]
                out["pixel_mask"] = _mask(batch, width, padded)[:, None].repeat(1, height, 1)
            case "wave":
                mask = _mask(batch, length * 40, padded)
                out["input_values"] = noise(batch, length * 40) * mask
                out["attention_mask"] = mask
            case "input_features" | "input_values":
                out[kind] = noise(batch, *recipe.shape)
            case _:
                raise ValueError(f"unknown input kind {kind!r}")
    return out


def build(name: str) -> tuple[torch.nn.Module, MakeInputs]:
    """Returns the model in eval mode, with the same weights each time, and its input maker."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {name}")
    recipe = ARCHITECTURES[name]
    config = _shrink(transformers.CONFIG_MAPPING[name], recipe.config)
    cls = getattr(transformers, recipe.auto)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = getattr(cls, "from_config", cls)(config)
        for weight in model.parameters():  # Zero biases and unit scales would hide mistakes.
            weight.detach().add_(torch.randn_like(weight), alpha=0.05)
    pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
    return model.eval(), partial(_make_inputs, recipe, max(pad, 0))
