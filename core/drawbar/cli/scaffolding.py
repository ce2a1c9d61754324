"""The commands that write files to start from."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

import click

from drawbar.base import registry
from drawbar.base.errors import ConfigError
from drawbar.cli.plugins import schema_text

_SCHEMA = "drawbar.schema.json"
_GROUPS = {kind: group for group, kind in registry.KINDS.items()}


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
def init(folder: Path) -> None:
    """Write a config and a recipe to start from.

    They need no plugin. DIR is made if it is not there, and no file is replaced.
    """
    from importlib import resources

    from drawbar.scaffold.files import refuse_taken, write_new

    starter = resources.files("drawbar.scaffold") / "starter"
    files = {name: (starter / name).read_text("utf-8") for name in ("config.yaml", "recipe.py")}
    refuse_taken(folder, [*files, _SCHEMA])
    click.echo("Importing the installed components, for the schema ...", err=True)
    write_new(folder, files | {_SCHEMA: schema_text()})
    click.echo(f"Wrote {', '.join(files)} and {_SCHEMA} in {folder}. Train with:\n")
    click.echo(f"    drawbar run {shlex.quote(str(folder / 'config.yaml'))}\n")
    click.echo("Then add --mode evaluate, or --mode inference.")


@click.command("new-plugin")
@click.argument("name")
@click.option("--kind", required=True, type=click.Choice(list(_GROUPS)), metavar="KIND", help=f"{', '.join(_GROUPS)}.")
def new_plugin(name: str, kind: str) -> None:
    """Write a plugin package to start from.

    NAME is what a config will call it. The new folder drawbar-NAME has a small working plugin of that kind, with its
    entry point, tests and tox.ini.
    """
    from drawbar.scaffold.files import write_new
    from drawbar.scaffold.naming import free_names
    from drawbar.scaffold.plugin import plugin_files

    root: Any = click.get_current_context().find_root().command
    names = free_names(_GROUPS[kind], name, root.commands)
    if os.path.lexists(folder := Path(names.distribution)):
        raise ConfigError(f"nothing was written, since {folder} is already there. Move it, or choose another name.")
    write_new(folder, plugin_files(names))
    click.echo(f"Wrote the {kind} '{names.name}' in {folder}/src/{names.package}/__init__.py. Try it with:\n")
    # With its dependencies, a pip of another environment would fetch the index's `drawbar`, which is not this one.
    for command in (f"pip install --no-deps -e {folder}/", f"drawbar plugins {names.name}", f"pytest {folder}"):
        click.echo(f"    {command}")
