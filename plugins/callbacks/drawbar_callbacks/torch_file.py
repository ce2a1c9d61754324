"""Weights out of a file that `torch.save` wrote. Only tensors and plain values are read: no code in it runs."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import drawbar

SUFFIXES = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt")

_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict", "module")


def read_torch_file(path: drawbar.Location, weights: str | None) -> dict[str, Tensor]:
    """The file is a state dict or holds one. The entry `weights` is laid over it, as it may lack buffers."""
    content = _load(path)
    if not isinstance(content, Mapping):
        raise drawbar.CheckpointError(f"{path} holds a {type(content).__name__}, not a state dict")
    entries = {key: tensors for key, value in content.items() if (tensors := _tensors_in(value))}
    regular = next((entries[key] for key in _USUAL_ENTRIES if key in entries), _tensors_in(content))
    if weights is not None and weights not in entries:
        raise drawbar.CheckpointError(f"{path} has no weights named '{weights}'. {drawbar.suggest(weights, entries)}")
    if weights is None and not regular:
        advice = f" Choose one of its entries with `weights`: {', '.join(map(str, entries))}." if entries else ""
        raise drawbar.CheckpointError(f"{path} is not a state dict.{advice}")
    chosen = entries.get(weights, regular)
    # If its names are of another kind, such as `module.x`, the regular weights must not pass for it.
    return chosen if regular.keys().isdisjoint(chosen) else regular | chosen


def _load(path: drawbar.Location) -> Any:
    if not path.exists():
        raise drawbar.CheckpointError(f"{path} does not exist")
    mapped = path.is_local and zipfile.is_zipfile(path.path)  # the ranks of a machine then share one copy
    source = path.path if mapped else io.BytesIO(path.read())
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise drawbar.CheckpointError(
            f"{path} is damaged, or holds more than tensors and plain values. Save only the model's state_dict()."
        ) from None
    except Exception as error:  # a damaged pickle may raise anything
        raise drawbar.CheckpointError(f"{path} is damaged or not a torch file: {error!r:.200}") from None


def _tensors_in(value: Any) -> dict[str, Tensor]:
    items = value.items() if isinstance(value, Mapping) else ()
    return {name: item for name, item in items if isinstance(name, str) and isinstance(item, Tensor)}
