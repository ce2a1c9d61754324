"""The commands that tell what is installed."""

from __future__ import annotations

import json
import textwrap
from typing import Any

import click

from drawbar.base import registry
from drawbar.base.errors import ConfigError, suggest
from drawbar.cli.probing import examine
from drawbar.reference.usage import usage

_WIDTH = 120


@click.command()
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def plugins(name: str | None, as_json: bool) -> None:
    """List what is installed; with NAME, its options and docs."""
    installed = registry.installed()
    chosen = [o for o in installed if name in (None, o.name, o.distribution)]
    if name is not None and not chosen:
        for kind in registry.KINDS:
            if registry.first_party_home(kind, name):
                registry.find(kind, name, installed)  # raises, saying where to get it
        known = {each for plugin in installed for each in (plugin.name, plugin.distribution)}
        raise ConfigError(f"nothing named '{name}' is installed. {suggest(name, known)}")
    findings = _examined(chosen, installed, in_detail=name is not None)
    entries = [
        {"kind": plugin.kind, "name": plugin.name, "distribution": plugin.distribution, "version": plugin.version}
        | {"target": plugin.target, "problem": None}
        | {key: value for key, value in info.items() if key != "schema"}
        for plugin, info in findings.items()
    ]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    else:
        click.echo("\n".join(_table(entries)) if name is None else "\n\n".join(map(_details, entries)))


@click.command()
def schema() -> None:
    """Print a JSON Schema of the config, for editors.

    It knows the plugins that are installed. Save it beside a config, and begin that with the line
    `# yaml-language-server: $schema=FILE`.
    """
    click.echo(schema_text(), nl=False)


def schema_text() -> str:
    from drawbar.reference.config_schema import config_schema

    installed = registry.installed()
    findings = _examined([plugin for plugin in installed if plugin.kind != "commands"], installed, in_detail=True)
    for plugin, info in findings.items():
        if "problem" in info:
            what = f"the {registry.KINDS[plugin.kind]} '{plugin.name}' of {plugin.provider}"
            click.echo(f"warning: the schema lacks the options of {what}: {info['problem']}", err=True)
    return json.dumps(config_schema(findings), indent=1) + "\n"


def _examined(
    chosen: list[registry.PluginEntry], installed: list[registry.PluginEntry], in_detail: bool
) -> dict[registry.PluginEntry, dict[str, Any]]:
    findings = examine(chosen, in_detail)
    return {
        plugin: findings.get(plugin, {})
        | ({"problem": problem} if (problem := registry.problem_with(plugin, installed)) else {})
        for plugin in chosen
    }


def _table(entries: list[dict[str, Any]]) -> list[str]:
    width = max((len(entry["name"]) for entry in entries), default=0)
    lines = []
    for kind in registry.KINDS:
        of_kind = [entry for entry in entries if entry["kind"] == kind]
        if of_kind:
            lines.append(click.style(kind, bold=True))
        for entry in of_kind:
            problem = click.style(f"  BROKEN: {entry['problem']}", fg="red") if entry["problem"] else ""
            lines.append(f"  {entry['name']:<{width}}  {entry['distribution']} {entry['version']}{problem}")
    return lines


def _details(entry: dict[str, Any]) -> str:
    kind = registry.KINDS[entry["kind"]]
    lines = [f"{click.style(entry['name'], bold=True)}: {kind} from {entry['distribution']} {entry['version']}"]
    if entry["problem"]:
        lines.append(click.style(f"  BROKEN: {entry['problem']}", fg="red"))
    if "doc" not in entry:
        return "\n".join(lines)
    others = ", ".join(entry.get("other_keys", []))
    paragraphs = [
        usage(entry["kind"], entry["name"], [option["name"] for option in entry["options"] if option["required"]]),
        entry["doc"],
        "\n".join(map(_option, entry["options"])),
        "Other keys are passed on unchecked." if entry.get("takes_any_key") else "",
        f"Like every {kind}, it also takes: {others}." if others else "",
    ]
    return "\n\n".join(["\n".join(lines), *(textwrap.indent(text, "  ") for text in paragraphs if text)])


def _option(option: dict[str, Any]) -> str:
    default = "" if option["default"] is None else f" = {json.dumps(option['default'], ensure_ascii=False)}"
    required = " (required)" if option["required"] else ""
    head = f"{click.style(option['name'], bold=True)}: {option['type']}{required}{default}"
    return "\n".join([head, *textwrap.wrap(option["doc"], _WIDTH - 2, initial_indent="    ", subsequent_indent="    ")])
