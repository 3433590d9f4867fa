"""Inputs for a model, made from its signature and its config. They need no tokenizer, processor or data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tracer import python_versions
from tracer.cli.output import CommandError, gist
from tracer.pretty import pformat

Inputs = dict[str, torch.Tensor]

_IMAGE_SIDE = 224
_SAMPLES_A_STEP, _FRAMES_A_STEP = 1600, 10  # A step of length is a tenth of a second, at 16 kHz or at 10 ms a frame.


class Size(NamedTuple):
    batch: int
    length: int
    padded: bool = False  # Whether the last row of text ends in padding.


class Samples:
    """Makes new inputs on each call. Finding out which the model takes costs an eager call."""

    def __init__(self, model: Any, size: Size) -> None:
        self._model, self._config = model, model.config
        self._parameters = python_versions.signature(model.forward).parameters
        self._random = torch.Generator().manual_seed(0)
        self._makers: dict[str, Callable[[Size], torch.Tensor]] = {
            "input_ids": self._tokens,
            "pixel_values": self._pixels,
            "pixel_values_videos": self._pixels,
            "input_features": self._spectrogram,
            "input_values": self._audio,
        }
        self._names = self._accepted(size)

    def __call__(self, size: Size) -> Inputs:
        return self._make(self._names, size)

    def _accepted(self, size: Size) -> list[str]:
        kind = type(self._model).__name__
        problem = f"cannot make inputs for {kind}, which takes {self._model.main_input_name}"
        for names in self._choices():
            inputs: Inputs = {}
            try:
                inputs = self._make(names, size)
                self._model(**inputs)
                return names
            except Exception as error:
                problem = f"{kind} fails in eager on the sample inputs ({describe_inputs(inputs)}): {gist(error)}"
        raise CommandError(
            f"{problem}. Try another --length, or call tracer.jit on it from Python with your own inputs."
        )

    def _choices(self) -> Iterator[list[str]]:
        """A model that pairs text with images needs both; one that only may take images wants tokens to mark them."""
        known = [name for name in self._makers if name in self._parameters]
        if len(known) > 1:
            yield known
        yield from ([name] for name in sorted(known, key=lambda name: name == self._model.main_input_name))

    def _make(self, names: list[str], size: Size) -> Inputs:
        inputs = {name: self._makers[name](size) for name in names}
        if "input_ids" in inputs and "attention_mask" in self._parameters:
            mask = inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            if size.padded:
                mask[-1, (size.length + 1) // 2 :] = 0
        if "decoder_input_ids" in self._parameters and self._setting("is_encoder_decoder"):
            inputs["decoder_input_ids"] = self._tokens(size._replace(length=(size.length + 1) // 2))
        return inputs

    def _tokens(self, size: Size) -> torch.Tensor:
        vocabulary = self._setting("vocab_size")
        if not vocabulary:
            raise LookupError("its config has no vocab_size")
        # Special tokens lie at either end of a vocabulary.
        ids = torch.randint(vocabulary // 4, vocabulary // 2 + 1, (size.batch, size.length), generator=self._random)
        end = self._setting("eos_token_id")
        if type(end) is int and end < vocabulary and end != self._setting("pad_token_id"):
            ids[:, -1] = end  # Some heads pool at it.
        return ids

    def _pixels(self, size: Size) -> torch.Tensor:
        sides = self._setting("image_size") or _IMAGE_SIDE
        sides = (sides, sides) if isinstance(sides, int) else sides
        frames = [count] if (count := self._setting("num_frames")) else []
        return self._noise(size.batch, *frames, self._setting("num_channels") or 3, *sides)

    def _spectrogram(self, size: Size) -> torch.Tensor:
        bins, positions = self._setting("num_mel_bins"), self._setting("max_source_positions")
        if bins and positions:  # A window of fixed length, which the encoder halves.
            return self._noise(size.batch, bins, 2 * positions)
        features = bins or self._setting("input_feat_per_channel") or self._setting("feature_projection_input_dim")
        if not features:
            raise LookupError("its config does not give the number of audio features")
        return self._noise(size.batch, size.length * _FRAMES_A_STEP, features)

    def _audio(self, size: Size) -> torch.Tensor:
        if bins := self._setting("num_mel_bins"):
            return self._noise(size.batch, self._setting("max_length"), bins)
        channels = [count] if (count := self._setting("audio_channels")) else []
        return self._noise(size.batch, *channels, size.length * _SAMPLES_A_STEP)

    def _noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(self._model.dtype)

    def _setting(self, name: str) -> Any:
        """From the config, or else from that of one of the model's parts."""
        parts = (getattr(self._config, part, None) for part in self._config.sub_configs)
        found = (getattr(config, name, None) for config in (self._config, *parts))
        return next((setting for setting in found if setting is not None), None)


def label_of(inputs: Inputs, size: Size) -> str:
    name, main = next(iter(inputs.items()))
    return f"{name}={pformat(main)}" + (", padded" if size.padded and "attention_mask" in inputs else "")


def describe_inputs(inputs: Inputs) -> str:
    return ", ".join(f"{name}={pformat(tensor)}" for name, tensor in inputs.items())
