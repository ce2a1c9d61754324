"""The manual misses no page, command, flag, key, option or public name. test_manual.py checks the reverse."""

import importlib
import inspect
import operator
import re

import attrs
import click
import pytest
import yaml

import drawbar
import manual
from drawbar.base import registry
from drawbar.cli.describing import describe
from drawbar.cli.main import main
from drawbar.config.schema import Config
from harness import ROOT

PLUGINS = sorted(path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml"))
OFFERS = [
    offer for offer in registry.installed() if offer.distribution in ["drawbar", *(f"drawbar-{p}" for p in PLUGINS)]
]


def words(page):
    """Those in the code of its prose and tables."""
    return set(re.findall(r"[\w-]+", " ".join(manual.spans(manual.read(page)))))


def page_of(offer):
    if offer.distribution != "drawbar":
        return f"plugins/{offer.distribution.removeprefix('drawbar-')}/README.md"
    topics = {"sources": "data", "optimizers": "training", "schedules": "training", "writers": "evaluation"}
    topics |= {"updates": "updates"}
    return f"docs/{topics.get(offer.kind, 'scaling')}.md"


def commands_in(command, name):
    if isinstance(command, click.Group):
        for word, inner in command.commands.items():
            yield from commands_in(inner, f"{name} {word}")
    yield name, command


def unlisted(name, command, spans):
    given = set(re.findall(r"[\w-]+", " ".join(spans)))
    flags = [[*option.opts, *option.secondary_opts] for option in command.params if isinstance(option, click.Option)]
    absent = [] if any(span.startswith(name) for span in spans) else [name]
    return absent + [f"{name} {spellings[0]}" for spellings in flags if given.isdisjoint(spellings)]


def test_the_readme_leads_to_every_page():
    assert set(manual.PAGES) - set(re.findall(r"\]\(([^)#]+)", manual.read("README.md"))) == {"README.md"}


def test_every_command_and_flag_is_listed():
    reference, missing = manual.spans(manual.read("docs/reference.md")), []
    for name, command in commands_in(main, "drawbar"):
        missing += unlisted(name, command, [span for span in reference if f"{span} ".startswith(f"{name} ")])
    for offer in [offer for offer in OFFERS if offer.kind == "commands"]:
        assert any(span.startswith(f"drawbar {offer.name}") for span in reference), offer.name
        for name, command in commands_in(offer.load(), f"drawbar {offer.name}"):
            missing += unlisted(name, command, manual.spans(manual.read(page_of(offer))))
    assert missing == []


def test_every_key_is_listed_with_its_default():
    page = manual.read("docs/config.md")
    assert attrs.fields_dict(Config).keys() <= words("docs/config.md")
    rows = dict(re.findall(r"^\| `([\w.]+)` \| ([^|]*)\|", page.partition("## `training`")[2], re.MULTILINE))
    training = drawbar.TrainingConfig(keep_best={"metric": "m"}, fork_from={"run": "r"})
    defaults, required = {}, ("keep_best.metric", "fork_from.run")
    for key, value in attrs.asdict(training, value_serializer=lambda _, __, v: [] if v == () else v).items():
        inner = value if isinstance(value, dict) else {"": value}
        defaults |= {f"{key}.{name}".rstrip("."): default for name, default in inner.items()}
    assert rows.keys() == defaults.keys()
    stated = {key: default for key, default in defaults.items() if default is not None and key not in required}
    assert {key: yaml.safe_load(rows[key].replace("`", "")) for key in stated} == stated


@pytest.mark.parametrize("page", sorted({page_of(offer) for offer in OFFERS}))
def test_every_component_and_option_is_named_on_its_page(page):
    named, missing = words(page), []
    for offer in [offer for offer in OFFERS if page_of(offer) == page and offer.kind != "commands"]:
        names = [offer.name, *(option["name"] for option in describe(offer)["options"])]
        missing += [(offer.name, name) for name in names if name not in named]
    assert missing == []


def test_every_public_name_is_listed_with_its_arguments():
    core, _, plugins = manual.read("docs/reference.md").partition("## Python")[2].partition("### Of the plugins")
    cells = " ".join(re.findall(r"^\| (.*?) \|", core, re.MULTILINE))
    listed = dict(re.findall(r"`(\w+(?:\.\w+)?)(\(.*?\))?`", cells))
    methods = [f"Trainer.{name}" for name, member in vars(drawbar.Trainer).items() if inspect.isfunction(member)]
    assert {name.partition(".")[0] for name in listed} == set(drawbar.__all__)
    assert {name for name in methods if "._" not in name} <= listed.keys()
    for name, arguments in listed.items():
        if arguments:
            parameters = inspect.signature(operator.attrgetter(name)(drawbar)).parameters.values()
            written = [
                "*" * (p.kind is p.VAR_POSITIONAL) + p.name + "=" * (p.default is not p.empty) for p in parameters
            ]
            assert arguments == f"({', '.join(word for word in written if word != 'self')})", name

    assert set(importlib.import_module("drawbar.testing").__all__) <= words("docs/testing.md")
    rows = dict(re.findall(r"^\| \[`(drawbar_\w+)`\]\S* \| (.*) \|", plugins, re.MULTILINE))
    assert {package: set(re.findall(r"`(\w+)`", names)) for package, names in rows.items()} == {
        f"drawbar_{plugin}": set(importlib.import_module(f"drawbar_{plugin}").__all__) for plugin in PLUGINS
    }
