"""Writes a step's batch to files that hold no code."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

import drawbar

SAMPLES = "samples.jsonl"


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """With their dotted paths. A list without tensors, such as one of texts, is a leaf."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif isinstance(tree, list | tuple) and not all(isinstance(each, str | int | float | None) for each in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, Mapping):
        yield path or "batch", torch.from_numpy(tree.copy()) if _is_numeric_array(tree) else tree
        return
    for key, child in tree.items():
        yield from leaves(child, f"{path}.{key}" if path else str(key))


def refuse_used_folder(folder: drawbar.Location) -> None:
    if taken := [name for name in folder.names() if name == SAMPLES or name.startswith("batch")]:
        raise drawbar.ConfigError(f"{folder} already holds {min(taken)}. Choose another folder.", "--save")


def save(replay: drawbar.Replay, folder: drawbar.Location) -> None:
    """A safetensors file for each micro-batch. Its other fields are JSON in the file's metadata."""
    for number, batch in enumerate(replay.batches):
        fields = dict(leaves(batch))
        tensors = {
            path: each.to_dense().contiguous().clone() for path, each in fields.items() if isinstance(each, Tensor)
        }
        others = {path: json.dumps(each, default=repr) for path, each in fields.items() if path not in tensors}
        name = "batch" if len(replay.batches) == 1 else f"batch-{number:04d}"
        (folder / f"{name}.safetensors").write(safetensors.torch.save(tensors, others or None))
    (folder / SAMPLES).write("".join(f"{json.dumps(sample)}\n" for sample in replay.samples).encode())


def _is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
