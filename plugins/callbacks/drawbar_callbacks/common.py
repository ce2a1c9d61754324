"""What several callbacks need."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import drawbar

log = logging.getLogger("drawbar.callbacks")

MAX_RANK_CURVES = 16


def require_positive(callback: object, *options: str) -> None:
    for option in options:
        if (value := getattr(callback, option)) is not None and not 0 < value < math.inf:
            raise drawbar.ConfigError(f"must be greater than 0, got {value}", option)


def refuse_both(callback: object, first: str, second: str) -> None:
    if getattr(callback, first) is not None and getattr(callback, second) is not None:
        raise drawbar.ConfigError(f"cannot be given together with {first}. Set one of them to null.", second)


def as_list(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def has_named_losses(run: drawbar.Run) -> bool:
    """A step may then pass over its batch several times, and update only some of the parameters."""
    return bool(run.config.losses)


def fetch(values: Sequence[Tensor | float]) -> list[float]:
    """Those on a device come over in one transfer."""
    tensors = [value.reshape(()) for value in values if isinstance(value, Tensor)]
    fetched = iter(torch.stack(tensors).tolist() if tensors else ())
    return [float(next(fetched) if isinstance(value, Tensor) else value) for value in values]


def write_new(folder: drawbar.Location, stem: str, suffix: str, content: bytes) -> drawbar.Location:
    """Write `stem + suffix`, or add a number to the stem if that file exists."""
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    files = (folder / f"{each}{suffix}" for each in stems)
    file = next(each for each in files if not each.exists())
    file.write(content)
    return file


def report_ranks(run: drawbar.Run, prefix: str, metrics: Sequence[Mapping[str, float]]) -> None:
    """Each rank's metrics: as curves while there are few ranks, and then as one table."""
    if len(metrics) > MAX_RANK_CURVES:
        names = sorted({name for own in metrics for name in own})
        rows = [[rank, *map(own.get, names)] for rank, own in enumerate(metrics)]
        run.publish(drawbar.Table(f"{prefix}/ranks", ["rank", *names], rows))
    elif len(metrics) > 1:
        for rank, own in enumerate(metrics):
            for name, value in own.items():
                run.record(f"{prefix}/rank/{rank}/{name}", value)
