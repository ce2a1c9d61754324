"""A checkpoint's weights as one safetensors file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
import yaml
from torch import Tensor

from drawbar.base.codec import is_reference
from drawbar.base.errors import CheckpointError, ConfigError, abridge
from drawbar.base.storage import Location, address_of, read_record
from drawbar.base.tensor_bytes import bytes_of
from drawbar.checkpoint.format import Checkpoint, open_tensors
from drawbar.checkpoint.tensor_file import LazyChunks, TensorFile
from drawbar.checkpoint.weights import Stored, stored_weights

_MARK = {"written by": "drawbar export"}


def export(
    weights: Mapping[str, Stored], destination: Location, combine: Callable[[Iterator[Tensor]], Tensor] = next
) -> list[str]:
    """Write one file in the manner of safetensors' `save_model`: a tied tensor once, its other names as metadata.

    `weights` are one or more sets, by a name for messages. `combine` makes one tensor of their values.
    """
    (origin, first), *others = weights.items()
    distinct, aliases = _split_ties(first)
    for other, stored in others:
        if unlike := [
            name for name in distinct if name not in stored or stored[name][1]["shape"] != first[name][1]["shape"]
        ]:
            raise CheckpointError(f"{other} lacks {abridge(unlike)} in the shape that {origin} has")
    layout = {
        name: torch.empty(value["shape"], dtype=section.dtype(value), device="meta")
        for name, (section, value) in distinct.items()
    }

    def fetch(name: str) -> Tensor:
        values = (section.read(value) for section, value in (stored[name] for stored in weights.values()))
        return combine(values).to(layout[name].dtype).reshape(layout[name].shape)

    destination.write(LazyChunks(layout, aliases | _MARK, fetch))
    return list(layout)


def check_name(destination: Location) -> None:
    if not destination.name.endswith(".safetensors"):
        raise ConfigError(f"the name of the output must end in .safetensors, which {destination} does not")


def check_destination(destination: Location, source: Location, checkpoint: Checkpoint | None) -> None:
    """An export may replace an earlier one, unless the run reads that, and nothing else."""
    if checkpoint:
        inside = (address_of(checkpoint.folder.sibling("step-")), f"{address_of(checkpoint.frozen_folder)}/")
        if address_of(destination).startswith((*inside, f"{address_of(checkpoint.folder)}/")):
            raise ConfigError(f"{destination} is inside a checkpoint. Choose another place.")
    if not destination.exists():
        return
    if address_of(destination) in map(address_of, _inputs(checkpoint) if checkpoint else [source]):
        raise ConfigError(f"{destination} is an input of {source}, so it is not replaced. Choose another name.")
    if not _is_export(destination, checkpoint):
        raise ConfigError(
            f"{destination} exists, and is not known as an earlier export. Remove it, or choose another name."
        )


def _split_ties(stored: Stored) -> tuple[Stored, dict[str, str]]:
    """Each tensor under its first name, and for each other name the first."""
    first_names: dict[tuple[int, str], str] = {}
    distinct, aliases = {}, {}
    for name, (section, value) in stored.items():
        if not is_reference(value):
            continue
        if (first := first_names.setdefault((id(section), value["$tensor"]), name)) == name:
            distinct[name] = section, value
        else:
            aliases[name] = first
    return distinct, aliases


def _inputs(checkpoint: Checkpoint) -> Iterator[Location]:
    """The safetensors files that the run's config names."""

    def strings(tree: Any) -> Iterator[str]:
        if isinstance(tree, str):
            yield tree
        elif isinstance(tree, dict | list):
            for value in tree.values() if isinstance(tree, dict) else tree:
                yield from strings(value)

    config = checkpoint.folder.parent.sibling("config.yaml")
    with suppress(yaml.YAMLError):
        for text in strings(yaml.safe_load(read_record(config) or b"")):
            if text.endswith(".safetensors"):
                with suppress(ConfigError):
                    yield Location(text)


def _is_export(file: Location, checkpoint: Checkpoint | None) -> bool:
    try:
        opened = open_tensors(file)
    except (CheckpointError, IsADirectoryError):
        return False
    if _MARK.items() <= opened.metadata.items():
        return True
    # Release 1 left no mark. Its export is known by its tensors, while the run has the checkpoint that they came from.
    return checkpoint is not None and any(_holds(opened, stored) for stored in _weights_of_run(checkpoint))


def _weights_of_run(checkpoint: Checkpoint) -> Iterator[Stored]:
    for name in reversed(checkpoint.folder.parent.names()):
        with suppress(CheckpointError, FileNotFoundError):
            each = Checkpoint(checkpoint.folder.sibling(name))
            for weights in (None, *each.weight_names):
                yield stored_weights(each, weights)


def _holds(file: TensorFile, stored: Stored) -> bool:
    distinct, aliases = _split_ties(stored)
    shapes = {name: value["shape"] for name, (_, value) in distinct.items()}
    if file.metadata != {"format": "pt", **aliases} or file.shapes != shapes:
        return False
    return all(
        bytes_of(file.read(name)) == bytes_of(section.read(value)) for name, (section, value) in distinct.items()
    )
