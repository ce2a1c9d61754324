"""The commands that take a config."""

from __future__ import annotations

import gc
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import click

from drawbar.base.errors import ConfigError
from drawbar.cli.failures import shown_once
from drawbar.cli.launching import launch

if TYPE_CHECKING:
    from drawbar.assembly.builder import Assembly

_MODES = ["train", "evaluate", "inference"]
_MODES_OF_OPTION = {
    "stop_after": ["train"],
    "fresh": ["train"],
    "checkpoint": ["evaluate", "inference"],
    "weights": ["evaluate", "inference"],
    "sets": ["evaluate", "inference"],
    "watch": ["evaluate"],
}


def _takes_config(command: Callable[..., None]) -> Callable[..., None]:
    return click.argument("config")(click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")(command))


@contextmanager
def _importing_without_gc() -> Iterator[None]:
    """Modules stay to the end, yet a sixth of the time to import torch goes to searching them for garbage."""
    known, collecting = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > known:
            gc.freeze()
        if collecting:
            gc.enable()


@contextmanager
def _assembled(config: str, overrides: Sequence[str], nproc: int | None = None) -> Iterator[Assembly]:
    from drawbar.config.loading import load_config

    loaded = load_config(config, overrides)  # first, so that a mistake in it does not wait for torch to load
    if nproc is not None:
        launch(nproc)

    with _importing_without_gc():
        from drawbar.assembly.builder import Assembly
        from drawbar.assembly.torch_settings import torch_settings

    with closing(Assembly(*loaded)) as assembly, shown_once(assembly), torch_settings(assembly.training):
        yield assembly


@click.command()
@_takes_config
@click.option("--mode", type=click.Choice(_MODES), default="train", show_default=True)
@click.option("--nproc", type=click.IntRange(min=1), metavar="N", help="Run on N ranks of this machine.")
@click.option("--stop-after", type=click.IntRange(min=1), metavar="STEP", help="Save and exit once this step is done.")
@click.option("--fresh", is_flag=True, help="Start over. The old run is moved aside.")
@click.option("--accept-changes", is_flag=True, help="Use a checkpoint of a run that computed something else.")
@click.option(
    "--checkpoint", metavar="STEP|best|URL|none", help="The weights to use. By default the newest valid checkpoint."
)
@click.option("--weights", metavar="NAME", help="The checkpoint's named weights, such as ema.")
@click.option("--set", "sets", metavar="NAME", multiple=True, help="Only this validation set or inference source.")
@click.option("--watch", is_flag=True, help="Evaluate each newest checkpoint of a running job, until the final one.")
def run(
    config: str,
    overrides: Sequence[str],
    mode: str,
    nproc: int | None,
    stop_after: int | None,
    fresh: bool,
    accept_changes: bool,
    checkpoint: str | None,
    weights: str | None,
    sets: Sequence[str],
    watch: bool,
) -> None:
    """Train, evaluate or run inference. The same command resumes after a stop."""
    _refuse_options_of_other_modes(mode)
    if mode == "inference" and len(sets) > 1:
        raise ConfigError("can be given once for inference, since a job has one output", "--set")
    with _assembled(config, overrides, nproc) as assembly:
        from drawbar.jobs import evaluate, fit, predict

        if mode == "train":
            fit.fit(assembly, stop_after, accept_changes, fresh)
        elif mode == "evaluate":
            evaluate.evaluate(assembly, checkpoint, weights, sets, watch, accept_changes)
        else:
            predict.predict(assembly, checkpoint, weights, sets[0] if sets else None, accept_changes)


def _refuse_options_of_other_modes(mode: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        modes = _MODES_OF_OPTION.get(option.name or "", _MODES)
        if mode not in modes and context.params[option.name or ""]:
            raise ConfigError(f"is for --mode {' or '.join(modes)}, not {mode}", option.opts[0])


@click.command()
@_takes_config
@click.option("--mode", type=click.Choice(_MODES), help="By default every mode that the config has data for.")
def check(config: str, overrides: Sequence[str], mode: str | None) -> None:
    """Print the resolved config and try one batch. Writes nothing."""
    with _assembled(config, overrides) as assembly:
        from drawbar.config.loading import config_yaml
        from drawbar.jobs.check import check

        click.echo(config_yaml(assembly.config, assembly.spec.origin))
        check(assembly, mode)


@click.command()
@_takes_config
@click.option("--step", type=click.IntRange(1, 10**12), metavar="N", help="The samples of this step, counted from 1.")
@click.option("--key", metavar="KEY", help="The steps that train on this sample.")
def samples(config: str, overrides: Sequence[str], step: int | None, key: str | None) -> None:
    """List a step's samples, or a sample's steps, as JSON lines."""
    if (step is None) == (key is None):
        raise click.UsageError("Give either --step or --key.")
    with _assembled(config, overrides) as assembly:
        from drawbar.jobs.samples import samples_of, steps_of

        for row in steps_of(assembly, str(key)) if step is None else samples_of(assembly, step):
            click.echo(json.dumps(row))
