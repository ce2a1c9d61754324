"""The command group, its plugins' commands, and exit codes."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

import click

import drawbar
from drawbar.base import registry
from drawbar.base.secret_text import hide_in_messages, printable
from drawbar.cli import checkpoints, failures, launching, plugins, running, scaffolding

# How long torch's idle threads poll for work before they sleep. OpenMP's 300,000 take a busy machine's cores from the
# very threads that they wait for.
_SPIN_COUNT = "200"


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
        hide_in_messages(())
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)  # OpenMP reads it when torch is imported
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except click.ClickException as error:
            vars(error)["message"] = printable(error.message)
            raise
        except (click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:  # Python's own traceback would show secrets and control characters
            failures.show_before_meeting(error)
            sys.exit(failures.exit_code_of(error))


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
