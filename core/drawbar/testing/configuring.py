"""The checks of a preset and of a command."""

from __future__ import annotations

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click
from click.testing import CliRunner

from drawbar.assembly.specs import run_spec
from drawbar.base import registry
from drawbar.base.tree import leaves, map_leaves
from drawbar.cli.main import main
from drawbar.config.interpolation import resolve
from drawbar.config.loading import structure_config
from drawbar.config.merging import Includes, merge
from drawbar.config.origin import Origin
from drawbar.testing.defaults import LONG_BUDGET, STEPS, with_defaults, with_training_defaults
from drawbar.testing.harness import harness_for
from drawbar.testing.rules import ContractViolation, checking, reporting, require_same
from drawbar.testing.running import TIMEOUT_IN_S, check_arguments
from drawbar.testing.snapshots import flat

_PLAIN = (str, int, float, type(None))


@reporting
def check_preset(
    preset: Any, *, ranks: int = 2, ignore: Collection[str] = (), timeout_in_s: float = TIMEOUT_IN_S, **config: Any
) -> None:
    """A preset is plain config, and a run that includes it trains, resumes and works on several ranks.

    `preset` is a name, or the dict or function itself. `config` stands for the file that includes it.
    """
    check_arguments(config, ranks)
    with checking("preset", "A preset is a dict of config keys, or a function without arguments that returns one."):
        preset = registry.load("presets", preset) if isinstance(preset, str) else preset
        content, again = (copy.deepcopy(preset() if callable(preset) else preset) for _ in range(2))
        if not isinstance(content, dict):
            raise TypeError(f"it gave a {type(content).__name__}")
        if live := [(name, leaf) for name, leaf in leaves(content) if not isinstance(leaf, _PLAIN)]:
            found = f"{live[0][0]} is {live[0][1]!r}."
            raise ContractViolation(
                "A preset holds what a config file could", found, 'Name code as "module:attribute".'
            )
        advice = "A resume includes it again, and refuses a change."
        require_same("A preset is always the same", advice, {"at first": flat(content), "then": flat(again)})
        merged = merge(Includes().expand(content, "the preset", Path.cwd(), ()), config)
        if (merged.get("training") or {}).get("num_epochs") is None:
            merged = with_training_defaults(merged, num_train_steps=LONG_BUDGET)
        keys = _resolved(with_training_defaults(with_defaults(merged), save_dir="run"))
        run_spec(structure_config(keys, Origin()), Origin())
    with harness_for("preset", "", keys, ranks, ignore, timeout_in_s) as harness:
        harness.stop_after = STEPS
        harness.check_resuming()
        harness.check_ranks(same_result=False)


@reporting
def check_command(command: Any) -> None:
    """A command is a click command under a free name, and it and its subcommands have a --help that works.

    `command` is a name, or the command itself.
    """
    with checking("command", "The entry point names a click command."):
        name = command if isinstance(command, str) else getattr(command, "name", None)
        if name in main.commands:
            raise ContractViolation(
                "A command's name is free", f"Drawbar has a command '{name}' itself.", "Choose another."
            )
        command = registry.load("commands", command) if isinstance(command, str) else command
        if not isinstance(command, click.Command):
            raise ContractViolation(
                "A command is a click command", f"It is {command!r}.", "Put @click.command() above it."
            )
        _check_help(command, command, [str(name)])


def _check_help(root: click.Command, command: click.Command, path: list[str]) -> None:
    rule, typed = "--help works and says what the command does", f"drawbar {' '.join(path)} --help"
    result = CliRunner().invoke(root, [*path[1:], "--help"], prog_name=f"drawbar {path[0]}")
    if result.exit_code or "Usage:" not in result.output:
        found = f"`{typed}` ended with {result.exception!r} and printed: {result.output}"
        raise ContractViolation(
            rule, found, "Do the work in the command's body, and not in its options or its group."
        ) from result.exception
    if not command.help:
        raise ContractViolation(rule, f"`{typed}` has no description.", "Give the function a docstring.")
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if subcommand := command.get_command(context, name):
                _check_help(root, subcommand, [*path, name])


def _resolved(keys: dict[str, Any]) -> dict[str, Any]:
    """Interpolates around the live objects, which OmegaConf cannot hold."""
    live: dict[str, Any] = {}

    def hidden(value: Any) -> Any:
        if type(value) is dict:
            return {key: hidden(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return [hidden(item) for item in value]
        if isinstance(value, _PLAIN):
            return value
        live[mark := f"<live object {len(live)}>"] = value
        return mark

    return dict(map_leaves(lambda leaf: live.get(leaf, leaf), resolve(hidden(keys)).values))
