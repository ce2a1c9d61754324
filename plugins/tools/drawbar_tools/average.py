"""The command `drawbar average`."""

from __future__ import annotations

from collections.abc import Iterator

import click
import torch
from torch import Tensor

import drawbar
from drawbar_tools.output import print_line


@click.command()
@click.argument("save_dir")
@click.argument("out", metavar="OUT.safetensors")
@click.option("--last", type=click.IntRange(min=1), required=True, metavar="N", help="How many of the newest.")
@click.option("--weights", metavar="NAME", help="Named weights, such as ema, in place of the live ones.")
def average(save_dir: str, out: str, last: int, weights: str | None) -> None:
    """Write the mean of a run's last checkpoints to one safetensors file."""
    run = drawbar.StoredRun(save_dir)
    if not run.exists():
        raise drawbar.ConfigError(f"{run.save_dir} is not a run. Give the run's training.save_dir.")
    if len(steps := run.checkpoints()[-last:]) < last:
        found = f"has only those of the steps {', '.join(map(str, steps))}" if steps else "has none"
        raise drawbar.ConfigError(f"asks for {last} checkpoints, and {run.save_dir} {found}", "--last")
    names = run.export(out, steps[::-1], _mean, weights)
    print_line(f"Wrote the mean of {len(names):,} tensors over the steps {', '.join(map(str, steps))} to {out}")


def _mean(values: Iterator[Tensor]) -> Tensor:
    """Integers, such as batch norm's count, are the newest checkpoint's."""
    newest = next(values)
    if not (newest.is_floating_point() or newest.is_complex()):
        return newest
    wide = torch.complex128 if newest.is_complex() else torch.float64
    total, count, is_constant = newest.to(wide, copy=True), 1, True
    for value in values:
        is_constant = is_constant and value.dtype == newest.dtype and torch.equal(value, newest)
        total, count = total.add_(value.to(wide)), count + 1
    return newest if is_constant else total.div_(count)  # a frozen tensor keeps its bits
