"""A transformers model from the hub or from a folder, or one line on why not."""

from __future__ import annotations

import argparse
import os
import re
import sys
from typing import Any

import torch

from tracer.cli.output import CommandError, gist, say

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CONFIG = "config.json"


def load(options: argparse.Namespace) -> Any:
    name, trust = os.path.expanduser(options.model), options.trust_remote_code
    _check_name(name)
    transformers = _import_transformers()
    settings = _read_settings(transformers, name)
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING and not trust:
        raise CommandError(f"{name} needs Python code of its own. If you trust it, pass --trust-remote-code.")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        model, report = _class_for(transformers, config, trust).from_pretrained(
            name, dtype=getattr(torch, options.dtype), trust_remote_code=trust, output_loading_info=True
        )
    except ImportError as error:
        raise CommandError(f"cannot load {name}: {gist(error)}. Install it and try again.") from error
    except Exception as error:
        raise CommandError(f"cannot load {name}: {gist(error)}.") from error
    if missing := sorted(report["missing_keys"]):
        say(f"the checkpoint lacks {missing[0]}{f' and {len(missing) - 1} more' * (len(missing) > 1)}: left random")
    return model.eval()


def _check_name(name: str) -> None:
    if os.path.isdir(name):
        if not os.path.isfile(os.path.join(name, _CONFIG)):
            raise CommandError(f"{name} has no {_CONFIG}. Name a folder that save_pretrained wrote.")
    elif os.path.exists(name):
        raise CommandError(f"{name} is a file. Name the folder that holds the model's {_CONFIG}.")
    elif not _HUB_NAME.fullmatch(name):
        raise CommandError(f"{name!r} is neither a folder nor a hub name such as google-bert/bert-base-uncased.")


def _import_transformers() -> Any:
    try:
        import huggingface_hub
        import transformers
    except ImportError as error:
        raise CommandError("loading a model needs transformers. Run: pip install 'transformers>=5,<6'") from error
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty() and not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # Downloads are worth a bar; reading the weights is not.
    return transformers


def _read_settings(transformers: Any, name: str) -> dict[str, Any]:
    """The model's config as plain data, which runs none of its code."""
    try:
        return transformers.PreTrainedConfig.get_config_dict(name)[0]
    except Exception as error:
        if os.path.isdir(name):
            raise CommandError(f"cannot read {os.path.join(name, _CONFIG)}: {gist(error)}.") from error
        remedy = "Check the spelling and the connection; for a private or gated model, run `hf auth login`."
        raise CommandError(
            f"{name} is not a folder, and the hub did not give a model of that name. {remedy}"
        ) from error


def _class_for(transformers: Any, config: Any, trust: bool) -> Any:
    """The class that the checkpoint was saved from, so that its head is traced too."""
    saved_as = config.architectures or []
    if trust:
        for auto_class, reference in getattr(config, "auto_map", {}).items():
            if auto_class.startswith("AutoModel") and reference.rpartition(".")[2] in saved_as:
                return getattr(transformers, auto_class)
    for name in saved_as:
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return transformers.AutoModel
