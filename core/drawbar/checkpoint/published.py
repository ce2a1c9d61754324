"""Weights as they are published: safetensors and torch files, whole or in shards, alone or in a model's folder."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from drawbar.base.errors import CheckpointError, suggest
from drawbar.base.storage import Location

SAFETENSORS, INDEX = ".safetensors", ".index.json"
TORCH = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt")

# What `save_pretrained` writes in transformers and diffusers, in order of preference.
_IN_A_FOLDER = [
    f"{name}{index}"
    for name in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", INDEX)
]
_WRAPPERS = ("state_dict", "model", "model_state_dict", "module")


def find_published(path: Location) -> Location | None:
    """The weights file or index that `path` is or holds; `None` for anything else, such as a run's folder."""
    if path.name.endswith((SAFETENSORS, INDEX, *TORCH)):
        if not path.exists():
            raise CheckpointError(f"{path} does not exist")
        if path.info()["type"] != "directory":
            return path
    names = path.names()
    if "checkpoints" in names:  # a run, with an export beside its checkpoints
        return None
    return next((path / name for name in _IN_A_FOLDER if name in names), None)


def shards_of(index: Location) -> dict[str, list[str]]:
    """The names of the files beside an index, each with the names of its tensors."""
    shards: dict[str, list[str]] = {}
    try:
        for name, file in json.loads(index.read())["weight_map"].items():
            if "/" in file:
                raise CheckpointError(f"{index} names {file!r}, which is not a file beside it")
            shards.setdefault(file, []).append(name)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is not an index of weights: it has no valid weight_map") from None
    for file in shards:
        if not index.sibling(file).exists():
            raise CheckpointError(f"{index} names {file!r}, which is missing")
    return shards


def read_torch_file(path: Location, weights: str | None) -> dict[str, Tensor]:
    """The file is a state dict or holds one. The entry `weights` is laid over it, as it may lack buffers."""
    content = _load(path)
    if not isinstance(content, Mapping):
        raise CheckpointError(f"{path} holds a {type(content).__name__}, not a state dict")
    entries = {str(key): tensors for key, value in content.items() if (tensors := _tensors_in(value))}
    wrappers = [key for key in _WRAPPERS if key in entries]
    regular = entries[wrappers[0]] if len(wrappers) == 1 else {} if wrappers else _tensors_in(content)
    if weights is not None and weights not in entries:
        raise CheckpointError(f"{path} has no weights named '{weights}'. {suggest(weights, entries)}")
    if weights is None and not regular:
        advice = f" Choose one of its entries with `weights`: {', '.join(entries)}." if entries else ""
        raise CheckpointError(f"{path} is not a state dict.{advice}")
    chosen = regular if weights is None else entries[weights]
    # If its names are of another kind, such as `module.x`, the regular weights must not pass for it.
    return chosen if regular.keys().isdisjoint(chosen) else regular | chosen


def _load(path: Location) -> Any:
    mapped = path.is_local and zipfile.is_zipfile(path.path)  # the ranks of a machine then share one copy
    source = path.path if mapped else io.BytesIO(path.read())
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise CheckpointError(
                f"{path} is damaged or in the format of torch before 1.6, which torch {torch.__version__} no longer "
                "reads safely. If you trust the file, load it yourself and save its weights again."
            ) from None
        raise CheckpointError(
            f"{path} is damaged, or holds more than tensors and plain values. Save only the model's state_dict()."
        ) from None
    except Exception as error:  # a damaged pickle may raise anything
        raise CheckpointError(f"{path} is damaged or not a torch file: {error!r:.200}") from None


def _tensors_in(value: Any) -> dict[str, Tensor]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {name: item for name, item in items if isinstance(name, str) and isinstance(item, Tensor)}
