"""The command group, its plugins' commands, and exit codes."""

from __future__ import annotations

import signal
import sys
from typing import Any

import click

import drawbar
from drawbar.base import registry
from drawbar.base.errors import DrawbarError
from drawbar.cli import checkpoints, failures, launching, plugins, running, scaffolding


class _Commands(click.Group):
    """A plugin's command is imported only when it is run."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[launching.ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if command := super().get_command(ctx, cmd_name):
            return command
        if cmd_name in _plugin_commands() or registry.first_party_home("commands", cmd_name):
            loaded: click.Command = registry.load("commands", cmd_name)
            return loaded
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_commands(ctx, formatter)
        if offered := _plugin_commands():
            with formatter.section("Commands of plugins"):
                formatter.write_dl([(name, f"From {distribution}.") for name, distribution in offered.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DrawbarError as error:
            failures.show_before_meeting(error)
            sys.exit(error.exit_code)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except EOFError as error:  # click would take it for a closed prompt, and hide where it came from
            raise RuntimeError("unexpected end of input") from error
        except (click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if not failures.launched_rank():
                raise
            failures.show_before_meeting(error)
            sys.exit(1)


def _plugin_commands() -> dict[str, str]:
    return {plugin.name: plugin.distribution for plugin in registry.installed() if plugin.kind == "commands"}


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(drawbar.__version__, prog_name="drawbar")
def main() -> None:
    """Train PyTorch models. Kill a run anywhere, and the same command ends it with the same bits."""


for _command in (
    running.run,
    running.check,
    running.samples,
    checkpoints.inspect,
    checkpoints.export,
    plugins.plugins,
    plugins.schema,
    scaffolding.init,
    scaffolding.new_plugin,
):
    main.add_command(_command)
