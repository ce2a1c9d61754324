"""Writes a model as a folder that `from_pretrained` loads."""

from __future__ import annotations

import copy
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

import drawbar
from drawbar_hf.loading import bars_on_terminal_only
from drawbar_hf.models import base_of, end_tokens, is_sharded, tokenizer_of, without_router_logits

_CREDENTIALS = ("token", "use_auth_token", "proxies")
_WITHOUT_EFFECT = ("_name_or_path", "dtype", "output_router_logits")  # on what the loaded adapter computes
_MIN_TOKEN_LENGTH = 8  # anything shorter is a placeholder, and may occur by chance


def export(model: Any, folder: str | os.PathLike[str], *, adapter: bool = False) -> None:
    """Write the weights, the config and `model.tokenizer` to a new folder, which appears once it is whole.

    LoRA is merged into the weights, in `model` itself. With `adapter`, it is written alone, for peft to load.
    """
    target, base = new_folder(folder), base_of(model)
    if not hasattr(base, "save_pretrained"):
        raise drawbar.ConfigError(f"a {type(model).__name__} is no transformers model. Use `drawbar export`.", "model")
    if adapter and base is model:
        raise drawbar.ConfigError("has no `lora`, so there is no adapter to export", "model")
    if is_sharded(model):
        raise drawbar.ConfigError("is sharded. Export its checkpoint, with `drawbar hf export`.", "model")
    tokenizer = tokenizer_of(model)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as partial,
            bars_on_terminal_only(),
            without_router_logits(model),
        ):
            written = Path(partial) / "folder"
            if adapter:
                model.save_pretrained(written)
                if _is_changed(base.config):  # beside a config.json, transformers looks for the base's weights too
                    _savable(base.config).save_pretrained(written)
            else:
                _save_model(model if base is model else _merged(model), tokenizer, written)
            tokenizer.save_pretrained(written)
            _remove_credentials(written)
            for weights in written.glob("*.safetensors"):  # or only their owner could read them, whatever the umask
                shutil.copymode(written / "tokenizer_config.json", weights)
            written.replace(target)
    except (OSError, SafetensorError) as error:
        raise drawbar.StorageError(f"cannot write {folder}: {error}") from None


def new_folder(folder: str | os.PathLike[str]) -> Path:
    """Files of an earlier export would be loaded along with the new ones."""
    if "://" in os.fspath(folder):
        raise drawbar.ConfigError(f"{folder} is not a local folder. Export to one, and upload that.")
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise drawbar.ConfigError(f"{folder} already exists. Remove it, or choose another folder.")
    return target


def _is_changed(config: Any) -> bool:
    """Whether the base's own config would give another model, as one without the classes or `config`'s changes."""
    revision = getattr(config, "_commit_hash", None)
    try:
        stored = type(config).from_pretrained(config.name_or_path, revision=revision, local_files_only=True)
    except (OSError, ValueError, StrictDataclassError):
        return True
    return bool(_settings(stored.to_dict()) != _settings(config.to_dict()))


def _settings(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _settings(value) for key, value in values.items() if key not in _WITHOUT_EFFECT}


def _savable(config: Any) -> Any:
    """transformers loads `output_attentions` with any attention kernel, but saves it only with the eager one."""
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"  # which is not written
    return config


def _save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    originals = {name: getattr(model, name) for name in ("config", "generation_config") if hasattr(model, name)}
    try:
        model.config = _savable(model.config)
        if not model.can_generate():
            model.save_pretrained(folder)
            return
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id = end_tokens(model, tokenizer)
        # save_pretrained refuses an edited generation config with unused values, as a temperature without do_sample.
        model.generation_config = GenerationConfig()
        model.save_pretrained(folder)
        generation.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])
    finally:
        vars(model).update(originals)


def _remove_credentials(folder: Path) -> None:
    """transformers saves keywords that it did not use along with the settings, a Hub token among them."""
    secrets = [os.environ.get("HF_TOKEN")]
    for file in folder.glob("*config.json"):
        settings = json.loads(file.read_bytes())
        if found := [settings.pop(key) for key in _CREDENTIALS if key in settings]:
            secrets += found
            file.write_text(json.dumps(settings, indent=2) + "\n")
    tokens = [each.encode() for each in secrets if isinstance(each, str) and len(each) >= _MIN_TOKEN_LENGTH]
    for file in folder.iterdir() if tokens else ():
        if file.is_file() and file.suffix != ".safetensors" and any(each in file.read_bytes() for each in tokens):
            raise drawbar.ConfigError(
                f"the export's {file.name} would contain a Hub token. Remove the token from the model's config or its "
                "tokenizer, which takes a setting named use_auth_token for a word of its vocabulary.",
                "model",
            )


def _merged(model: Any) -> Any:
    """An adapter on one of two tied embeddings would be merged into both, so they are untied first."""
    base = base_of(model)
    ends = [base.get_input_embeddings(), base.get_output_embeddings()]
    first, last = (getattr(layer, "base_layer", layer) for layer in ends)
    if [first, last] != ends and last is not None and first.weight is last.weight:
        last.weight = nn.Parameter(last.weight.detach().clone(), last.weight.requires_grad)
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()
