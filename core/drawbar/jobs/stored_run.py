"""Reads a run directory, which may be remote or in use."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from drawbar.base.errors import CheckpointError
from drawbar.base.storage import Location, read_record
from drawbar.checkpoint import export
from drawbar.checkpoint.store import CheckpointStore
from drawbar.checkpoint.weights import open_weights
from drawbar.config.parsing import parse
from drawbar.rundir.eval_log import EvalLog
from drawbar.rundir.metrics_log import read_rows
from drawbar.rundir.ownership import has_started


class StoredRun:
    """The run in `save_dir`. It changes nothing there, and each call reads anew."""

    def __init__(self, save_dir: str | os.PathLike[str], retry_in_s: float = 30.0) -> None:
        self.save_dir = Location(save_dir, retry_in_s)

    def __repr__(self) -> str:
        return f"StoredRun({str(self.save_dir)!r})"

    def exists(self) -> bool:
        """Whether a run has started there."""
        return has_started(self.save_dir) or bool(CheckpointStore(self.save_dir).steps())

    def config(self) -> dict[str, Any]:
        """That of the latest start, as plain values. Secrets are masked, and variables are left as references."""
        file = self.save_dir / "config.yaml"
        config = parse((read_record(file) or b"").decode(errors="replace"), ".yaml", str(file))
        return config if isinstance(config, dict) else {}

    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl. An undefined value is NaN."""
        return _with_nan(read_rows(self.save_dir / "metrics.jsonl"))

    def evaluations(self) -> list[dict[str, Any]]:
        """The rows of separate evaluation jobs."""
        return _with_nan(EvalLog(self.save_dir).rows())

    def checkpoints(self) -> list[int]:
        """The steps of the committed ones, oldest first."""
        return [each.step for each in CheckpointStore(self.save_dir).committed()]

    def is_finished(self) -> bool:
        newest = CheckpointStore(self.save_dir).newest_committed()
        return newest is not None and bool(newest.manifest["finished"])

    def export(
        self,
        out: str | os.PathLike[str],
        steps: Sequence[int],
        combine: Callable[[Iterator[Tensor]], Tensor] = next,
        weights: str | None = None,
    ) -> list[str]:
        """Write one safetensors file, as `drawbar export` does, and return the names in it.

        For one tensor at a time, `combine` gets its values at the `steps`, and returns one of the first's shape.
        """
        if not steps:
            raise CheckpointError(f"no checkpoint of {self.save_dir} was chosen")
        export.check_name(destination := Location(out))
        opened = [open_weights(self.save_dir, step, weights) for step in steps]
        export.check_destination(destination, self.save_dir, opened[0][1])
        return export.export(
            {f"step {s}": each for s, (each, _) in zip(steps, opened, strict=True)}, destination, combine
        )


def _with_nan(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{name: math.nan if value is None else value for name, value in row.items()} for row in rows]
