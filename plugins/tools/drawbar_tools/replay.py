"""The command `drawbar replay`."""

from __future__ import annotations

import math
import pdb
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import attrs
import click
import torch

import drawbar
from drawbar_tools import batches, blame
from drawbar_tools.output import json_option, keeping_stdout, print_json, print_line, print_table, shown, takes_config

_MAX_SHOWN = 10
_VERDICTS = {
    "same": "It matches the log to the bit",
    "rounding": "It matches the log to rounding",
    "differs": "It does NOT match the log",
}
_IN_PDB = """Stopped before the passes of step {step}. Here are `model`, `loss`, `batch` (the first of `batches`), \
`samples` and `run`.
`debug loss(model, batch)` steps through the loss. `c` takes the step, and stops at your breakpoints or at an error."""


@click.command()
@takes_config
@click.option("--step", type=click.IntRange(1, 10**12), required=True, metavar="N", help="The step, counted from 1.")
@click.option("--blame", "blames", is_flag=True, help="Rank the step's samples, and find the first NaN or infinity.")
@click.option("--loss", metavar="NAME", help="The one of `losses` to rank by. By default the first.")
@click.option("--pdb", "debugs", is_flag=True, help="Stop in the debugger at the step.")
@click.option("--save", metavar="DIR", help="Write the step's batch there.")
@json_option
def replay(
    config: str,
    overrides: Sequence[str],
    step: int,
    blames: bool,
    loss: str | None,
    debugs: bool,
    save: str | None,
    as_json: bool,
) -> None:
    """Do a past step of a run again, in one process. Nothing is written into the run."""
    folder, findings = drawbar.Location(save) if save else None, dict[str, Any]()
    if folder:
        batches.refuse_used_folder(folder)

    @contextmanager
    def around(replay: drawbar.Replay) -> Iterator[None]:
        name = loss or next(iter(replay.run.config.losses or ["loss"]))
        if name not in replay.run.losses:
            raise drawbar.ConfigError(
                f"there is no loss '{name}'. {drawbar.suggest(name, replay.run.losses)}", "--loss"
            )
        findings["samples"] = replay.samples
        if folder:
            batches.save(replay, folder)
        with ExitStack() as stack:
            if blames:
                findings["samples"], watcher = blame.rank_samples(replay, name), blame.FirstNonfinite(replay)
                stack.enter_context(watcher.watching())
                stack.callback(lambda: findings.update(nonfinite_fields=watcher.fields, first_nonfinite=watcher.found))
            if debugs:
                stack.enter_context(_debugging(replay, name))
            yield

    try:
        with keeping_stdout(as_json), drawbar.from_config(config, overrides) as trainer:
            result = trainer.replay(step, around=around)
    except Exception:
        if "first_nonfinite" in findings and not as_json:  # the step may well be one that ended the run
            _print_blame(findings)
        raise
    if as_json:
        print_json(attrs.asdict(result) | findings)
        return
    _print_result(result, len(findings["samples"]))
    if blames:
        _print_blame(findings)
    if folder:
        print_line(f"The batch is in {folder}")


@contextmanager
def _debugging(replay: drawbar.Replay, name: str) -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        run = replay.run
        _stop(run, run.model, run.losses[name], [_moved(batch, run.device) for batch in replay.batches], replay.samples)
        try:
            yield
        except Exception:
            pdb.post_mortem(sys.exc_info()[2])
            raise


def _stop(run: drawbar.Run, model: Any, loss: Any, batches: list[Any], samples: list[dict[str, Any]]) -> Any:
    """Its arguments are what the debugger shows."""
    batch, step = next(iter(batches), None), run.step + 1
    pdb.set_trace(header=_IN_PDB.format(step=step))
    return batch


def _moved(batch: Any, device: torch.device) -> Any:
    for _, leaf in batches.leaves(batch):
        if isinstance(leaf, torch.Tensor):
            leaf.data = leaf.data.to(device)
    return batch


def _print_result(result: drawbar.ReplayResult, count: int) -> None:
    start = f"the checkpoint of step {result.from_step:,}" if result.from_step else "the start of the run"
    print_line(f"Step {result.step:,}, replayed from {start}", "bold")
    skipped = ", skipped" if result.skipped else ""
    print_line(f"{count:,} samples, loss {shown(result.loss)}, gradient norm {shown(result.grad_norm)}{skipped}")
    if result.match is None:
        print_line("The run has logged no row since, so there is no loss to compare with.")
    else:
        losses = (result.logged_loss, result.replayed_loss)
        logged, replayed = ("undefined" if each is None or math.isnan(each) else f"{each:.7g}" for each in losses)
        values = logged if result.match == "same" else f"{logged}, and the replay {replayed}"
        print_line(f"{_VERDICTS[result.match]}: the row of step {result.logged_step:,} has the loss {values}.")
    for note in result.notes if result.match != "same" else ():
        print_line(note)


def _print_blame(findings: dict[str, Any]) -> None:
    rows = findings["samples"]
    print_line()
    print_table(
        ["source", "key", "loss", "% of gradient"],
        [
            [row["source"], str(row["key"]), row["loss"], round(100 * row["gradient_share"], 1)]
            for row in rows[:_MAX_SHOWN]
        ],
    )
    if len(rows) > _MAX_SHOWN:
        print_line(f"and {len(rows) - _MAX_SHOWN:,} more, which --json lists")
    print_line()
    if fields := findings["nonfinite_fields"]:
        print_line(f"The batch holds values that are not finite, in {', '.join(fields)}.")
    if found := findings["first_nonfinite"]:
        print_line(
            f"First module with a value that is not finite: {found['module']} ({found['class']}), in {found['what']}."
        )
    else:
        print_line("Every module's outputs and gradients are finite.")
