"""The command `drawbar hf`."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import torch
import yaml

import drawbar
from drawbar_hf import exporting

_MODELS = ("hf_causal_lm", "hf_classifier")
_RUN_CODE = ("trust_remote_code", "attn_implementation")  # a kernel may come from the Hub, or need a GPU


@click.group()
def hf() -> None:
    """Work with runs of transformers models."""


@hf.command()
@click.argument("save_dir")
@click.argument("out", metavar="FOLDER")
@click.argument("overrides", metavar="[model.KEY=VALUE]...", nargs=-1)
@click.option("--checkpoint", metavar="STEP|best|URL", help="By default the newest valid one.")
@click.option("--weights", metavar="NAME", help="Named weights, such as ema, in place of the live ones.")
@click.option("--adapter", is_flag=True, help="Write the LoRA adapter alone, in place of merged weights.")
def export(
    save_dir: str, out: str, overrides: Sequence[str], checkpoint: str | None, weights: str | None, adapter: bool
) -> None:
    """Write a run's model and tokenizer to a folder that from_pretrained loads.

    The model is built as the run's config.yaml says. Overrides change that, as model.dtype=bfloat16 does.
    A model that comes with code of its own needs model.trust_remote_code=true again.
    """
    exporting.new_folder(out)  # before the model takes its time to load
    for override in overrides:
        if not override.startswith(("model.", "model=")):
            raise drawbar.ConfigError(
                f"only the model's keys affect an export, and {override.partition('=')[0]} is not one"
            )
    model = _model_of(save_dir, overrides)
    base = _frozen_checksums(model) if adapter else {}
    drawbar.load_weights(model, save_dir, checkpoint=checkpoint, weights=weights)
    if adapter and (changed := dict(_frozen_checksums(model).items() - base.items())):
        raise drawbar.CheckpointError(
            f"the run's frozen {min(changed)} is not what the base model comes with, so the adapter alone would give "
            "other results. Leave out --adapter."
        )
    exporting.export(model, out, adapter=adapter)
    click.echo(f"Wrote the {'adapter' if adapter else 'model'} and its tokenizer to {out}")


def _model_of(save_dir: str, overrides: Sequence[str]) -> Any:
    """The rest of the config may name modules, data and devices that are not here."""
    if (text := (drawbar.Location(save_dir) / "config.yaml").read_if_present()) is None:
        raise drawbar.CheckpointError(f"{save_dir} is not a run directory: it has no config.yaml")
    try:
        recorded = yaml.safe_load(text)
        model, training = recorded["model"], recorded["training"]
    except (yaml.YAMLError, KeyError, TypeError):
        raise drawbar.CheckpointError(f"{save_dir}/config.yaml is damaged, or is not that of a run") from None
    if not isinstance(model, dict) or model.get("use") not in _MODELS:
        if not any(override.startswith("model=") for override in overrides):
            advice = "Name one, as in 'model={use: hf_causal_lm, name: NAME}', or call drawbar_hf.export from Python."
            raise drawbar.ConfigError(f"was neither {' nor '.join(_MODELS)} in this run. {advice}", "model")
        model = {}
    # With another seed than the run's, weights that were drawn do not pass for the base model's.
    seed = (training.get("seed", 0) if training.get("model_seed") is None else training["model_seed"]) ^ 1
    config = {"model": _without_code(model), "training": {"device": "cpu", "model_seed": seed}}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "config.yaml").write_text(yaml.safe_dump(config))
        with drawbar.from_config(path, overrides) as trainer:
            return trainer.model


def _without_code(value: Any) -> Any:
    """A run directory may be a stranger's. Only the command line can have code run."""
    if isinstance(value, list):
        return [_without_code(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("use", _MODELS[0]) not in _MODELS:
        raise drawbar.ConfigError(f"has a part that {value['use']} builds. Call drawbar_hf.export instead.", "model")
    return {key: _without_code(item) for key, item in value.items() if key.lstrip("_") not in _RUN_CODE}


def _frozen_checksums(model: torch.nn.Module) -> dict[str, int]:
    """peft keeps a frozen original of each module that it trains whole, and does not use it."""
    return {
        name: zlib.crc32(parameter.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        for name, parameter in model.named_parameters()
        if not parameter.requires_grad and ".original_module." not in name
    }
