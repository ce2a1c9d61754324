import json
import sys
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import drawbar
import tiny
from drawbar.base import registry
from drawbar.cli.main import main
from harness import ROOT

GOOD = '''
import click, drawbar
class Callback:
    """Counts steps."""
    def __init__(self, start: int = 10): self.start = start
    @drawbar.hookimpl
    def on_step_end(self, run): run.record("count", self.start + run.step)
PRESET = {"callbacks": {"counter": {"start": 20}}, "training": {"num_train_steps": 1}}
@click.command()
def greet(): click.echo("hello")
'''


def listed(*arguments):
    result = CliRunner().invoke(main, ["plugins", *arguments, "--json"])
    return {(entry["distribution"], entry["name"]): entry for entry in json.loads(result.stdout)}


def test_a_plugin_is_imported_only_when_named_and_its_version_is_recorded(install, capsys):
    install("good", GOOD)
    assert "count" not in tiny.trainer(1).fit().metrics
    assert "good" not in sys.modules
    result = tiny.trainer(1, callbacks={"counter": {"start": 5}}).fit()
    assert result.metrics["count"] == 6
    assert "good 1.2" in capsys.readouterr().out
    assert json.loads(Path(result.checkpoint, "manifest.json").read_text())["versions"]["good"] == "1.2"


def test_presets_merge_and_null_removes_a_callback(install):
    install("good", GOOD, callbacks="counter = good:Callback", presets="counting = good:PRESET")
    Path("c.yaml").write_text(f"include: ['{ROOT}/tests/support/toy/toy.yaml', 'preset:counting']")
    cases = [[], ["callbacks.counter.start=30"], ["callbacks.counter=null"], []]
    runs = [drawbar.from_config("c.yaml", [*case, f"training.save_dir=run{n}"]).fit() for n, case in enumerate(cases)]
    assert [run.metrics.get("count") for run in runs] == [21, 31, None, 21]


def test_a_plugin_adds_a_command_that_help_lists_without_importing_it(install):
    install("good", GOOD, commands="greet = good:greet")
    assert "greet" in CliRunner().invoke(main, ["--help"]).output
    assert "good" not in sys.modules
    assert CliRunner().invoke(main, ["greet"]).output == "hello\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("import gone_away", "No module named 'gone_away'"),
        ("def", "SyntaxError"),
        ("", "Callback"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_broken_plugin_is_listed_as_broken_and_harms_only_runs_that_name_it(install, source, problem):
    install("good", GOOD)
    install("bad", source, callbacks="broken = bad:Callback")
    assert problem in listed("broken")["bad", "broken"]["problem"]
    assert tiny.trainer(1, callbacks=["counter"]).fit().finished
    with pytest.raises(drawbar.ConfigError, match=rf"callbacks.broken: .* of bad 1.2 is broken: .*{problem}"):
        tiny.trainer(callbacks=["broken"])


@pytest.mark.slow
def test_the_list_survives_a_crash_and_notices_a_plugin_that_breaks_later(install):
    install("good", GOOD)
    install("bad", "import os; os._exit(9)", callbacks="broken = bad:Callback")
    entries = listed()
    assert "exit code 9" in entries["bad", "broken"]["problem"]
    assert entries["good", "counter"]["problem"] is entries["drawbar", "adamw"]["problem"] is None
    install("good", "1 / 0")
    assert "BROKEN: ZeroDivisionError" in CliRunner().invoke(main, ["plugins"]).output


def test_a_name_offered_twice_names_both_and_can_be_spelt_out(install):
    install("good", GOOD)
    install("other", GOOD)
    with pytest.raises(drawbar.ConfigError, match=r"offered by good 1.2 and other 1.2.*good:Callback"):
        tiny.trainer(callbacks=["counter"])
    assert tiny.trainer(1, callbacks=["other:Callback"]).fit().finished


def test_a_plugin_for_another_api_is_refused_without_being_imported(install):
    install("future", GOOD, api=2)
    with pytest.raises(
        drawbar.ConfigError, match=r"of future 1.2 was built for plugin API 2, but drawbar \S+ has API 1"
    ):
        tiny.trainer(callbacks=["counter"])
    assert "future" not in sys.modules


def test_a_missing_first_party_name_says_where_to_get_it(monkeypatch):
    core = [offer for offer in registry.installed() if offer.distribution == "drawbar"]
    monkeypatch.setattr(registry, "installed", lambda: core)
    with pytest.raises(drawbar.ConfigError, match=r"^loss: .*drawbar-losses.*pip install \. plugins/losses/"):
        tiny.trainer(loss="masked_mse")


def test_the_first_party_table_matches_the_plugins():
    declared = {}
    for path in ROOT.glob("plugins/*/pyproject.toml"):
        groups = tomllib.loads(path.read_text())["project"]["entry-points"]
        assert list(groups.pop("drawbar.api")) == [registry.API_VERSION]
        groups.pop("drawbar.streams", None)  # no config names these
        declared[path.parent.name] = {group.removeprefix("drawbar."): set(names) for group, names in groups.items()}
    table = {
        plugin: {kind: set(names.split()) for kind, names in kinds.items()}
        for plugin, kinds in registry.FIRST_PARTY.items()
    }
    assert table == declared
