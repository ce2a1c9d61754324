"""The commands that read a run directory."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from drawbar.base.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from drawbar.checkpoint.store import CheckpointStore


@click.command()
@click.argument("save_dir")
def inspect(save_dir: str) -> None:
    """Show a run's checkpoints, their integrity and its latest metrics."""
    from drawbar.base.storage import Location, read_record
    from drawbar.checkpoint.store import CheckpointStore
    from drawbar.jobs.console import Console, format_number
    from drawbar.rundir.eval_log import EvalLog
    from drawbar.rundir.metrics_log import read_rows
    from drawbar.rundir.ownership import is_own_config

    location, console = Location(save_dir), Console()
    names = set(location.names())
    started = is_own_config(read_record(location / "config.yaml") or b"")
    if not (started or {"checkpoints", "metrics.jsonl"} & names):
        raise CheckpointError(f"{location} is not a run directory. Give the run's training.save_dir.")
    states = _checkpoint_states(CheckpointStore(location))
    console.table("Checkpoints" if states else "No checkpoints yet", states)
    logs = {
        "Latest metrics": read_rows(location / "metrics.jsonl"),
        "Latest of evaluation jobs": EvalLog(location).rows(),
    }
    for title, rows in logs.items():
        latest = {name: (value, row["step"]) for row in rows for name, value in row.items()}
        if latest.pop("step", None):
            console.table(
                title, [(name, f"{format_number(value):<11} step {step}") for name, (value, step) in latest.items()]
            )


def _checkpoint_states(store: CheckpointStore) -> list[tuple[str, str]]:
    from contextlib import suppress

    from rich.filesize import decimal

    from drawbar.checkpoint.format import Checkpoint, DamagedCheckpoint, Verified
    from drawbar.checkpoint.ownership import own_files
    from drawbar.checkpoint.store import best_step

    best, states, verified = None, [], Verified()
    with suppress(CheckpointError):
        best = best_step(store)
    for step in store.steps():
        try:
            checkpoint = Checkpoint(store.folder(step))
            notes = [f"DAMAGED: {problem}" if (problem := checkpoint.verify(verified=verified)) else "valid"]
            notes += [decimal(sum(entry["bytes"] for entry in checkpoint.files.values()))]
            if shared := sum(entry["bytes"] for entry in checkpoint.frozen.values()):
                notes[-1] += f" and {decimal(shared)} in {store.frozen.name}/"
            notes += [f"weights: {name}" for name in checkpoint.weight_names]
            notes += [
                note for note, holds in (("best", step == best), ("final", checkpoint.manifest["finished"])) if holds
            ]
        except DamagedCheckpoint as error:
            folder = store.folder(step)
            is_foreign = folder.names() and not own_files(folder)
            notes = ["no checkpoint, only other files" if is_foreign else f"{store.status_of(step).upper()}: {error}"]
        states.append((store.folder(step).name, ", ".join(notes)))
    return states


@click.command()
@click.argument("save_dir")
@click.argument("out", metavar="OUT.safetensors")
@click.option("--checkpoint", metavar="STEP|best|URL", help="By default the newest valid one.")
@click.option("--weights", metavar="NAME", help="Named weights, such as ema, in place of the live ones.")
def export(save_dir: str, out: str, checkpoint: str | None, weights: str | None) -> None:
    """Write a checkpoint's weights to one safetensors file."""
    from drawbar.base.storage import Location
    from drawbar.checkpoint.export import check_destination, check_name, export
    from drawbar.checkpoint.weights import open_weights
    from drawbar.jobs.console import Console

    with Console().showing_logs():
        source, destination = Location(save_dir), Location(out)
        check_name(destination)
        stored, found = open_weights(source, checkpoint, weights)
        try:
            check_destination(destination, source, found)
            tensors = export({str(source): stored}, destination)
        except OSError as error:
            raise ConfigError(f"cannot write {destination}: {error.strerror or error}") from None
    click.echo(f"Wrote {len(tensors):,} tensors{f' of step {found.step}' if found else ''} to {destination}")
