"""fork.json: which step of which run a fork went on from."""

from __future__ import annotations

import json
from contextlib import suppress

import attrs

from drawbar.base.deletion import delete_file
from drawbar.base.storage import Location, read_record

FORK = "fork.json"


@attrs.frozen
class ForkRecord:
    run: str
    step: int
    rows_of_parent: int | None = None
    """The rows that the parent had logged by then. The fork's checkpoints count them, and its log lacks them."""

    @classmethod
    def read(cls, save_dir: Location) -> ForkRecord | None:
        with suppress(ValueError, TypeError, RecursionError):
            if isinstance((record := cls(**json.loads(read_record(save_dir / FORK) or b""))).step, int):
                return record
        return None

    def write(self, save_dir: Location) -> None:
        (save_dir / FORK).write(json.dumps(attrs.asdict(self), indent=1).encode())


def rows_of_parent(save_dir: Location, step: int, logged_rows: int) -> int:
    """For a run that starts at `step`. A fork's first start notes them, and a run from scratch is no fork."""
    if (record := ForkRecord.read(save_dir)) is None:
        return 0
    if step == 0:
        delete_file(save_dir / FORK)
        return 0
    if record.rows_of_parent is None:
        (record := attrs.evolve(record, rows_of_parent=logged_rows)).write(save_dir)
    return record.rows_of_parent or 0
