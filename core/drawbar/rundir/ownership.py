"""Whether the files that a run replaces or truncates are its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from drawbar.base.errors import ConfigError
from drawbar.base.storage import Location, read_record
from drawbar.rundir.fork_record import FORK, ForkRecord
from drawbar.rundir.metrics_log import parse_row

CONFIG_HEADING = "# Written by Drawbar at each start of this run.\n"

_HEAD_BYTES = 2**20


def is_own_config(content: bytes) -> bool:
    """Whether a run wrote this config.yaml, and not a user."""
    return CONFIG_HEADING.strip().encode() in content


def has_started(save_dir: Location) -> bool:
    return is_own_config(read_record(save_dir / "config.yaml") or b"")


def refuse_foreign_files(save_dir: Location) -> None:
    names, started = save_dir.names(), has_started(save_dir)
    if "config.yaml" in names and not started:
        raise foreign(save_dir, "config.yaml")
    for name in ("checkpoints", "artifacts"):
        _refuse_link_to_another_run(save_dir / name, started)
    # A run that was copied without its config.yaml still has its checkpoints.
    is_run = started or any(name.startswith("step-") for name in (save_dir / "checkpoints").names())
    if "metrics.jsonl" in names and not (is_run and (started or begins_with(save_dir / "metrics.jsonl", has_metrics))):
        raise foreign(save_dir, "metrics.jsonl")
    if "changes.jsonl" in names and not (is_run and begins_with(save_dir / "changes.jsonl", lambda row: "key" in row)):
        raise foreign(save_dir, "changes.jsonl")


def refuse_foreign_fork_record(save_dir: Location) -> None:
    if FORK in save_dir.names() and ForkRecord.read(save_dir) is None:
        raise foreign(save_dir, FORK)


def has_metrics(row: dict[str, Any]) -> bool:
    return len(row) == 1 or any(name.startswith(("train/", "eval/")) for name in row)


def begins_with(log: Location, is_own: Callable[[dict[str, Any]], bool]) -> bool:
    """Whether the log's first row is one of Drawbar's. A kill may have left none, or only the start of one."""
    line, is_complete, _ = log.read(0, min(log.size(), _HEAD_BYTES)).partition(b"\n")
    if row := parse_row(line):
        return is_own(row)
    return not is_complete and b'{"step": '.startswith(line[:9])


def foreign(folder: Location, name: str) -> ConfigError:
    message = f"{folder} holds a {name} that Drawbar did not write. Move it away, or choose a folder for the run alone."
    return ConfigError(message, "training.save_dir")


def _refuse_link_to_another_run(folder: Location, started: bool) -> None:
    """A link to an empty folder, say on a larger disk, is fine: the run writes all that is behind it."""
    if not folder.is_link():
        return
    target = os.path.realpath(folder.path)
    above = os.path.dirname(target)
    in_another_run = above != os.path.realpath(os.path.dirname(folder.path)) and has_started(Location(above))
    if in_another_run or (not started and any(name.startswith("step-") for name in folder.names())):
        raise ConfigError(
            f"{folder} is a link to {target}, whose files belong to another run and would be pruned. "
            f"Make {folder.name} a folder, and copy or link what this run needs into it.",
            "training.save_dir",
        )
