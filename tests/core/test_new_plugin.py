"""What `drawbar new-plugin` writes and refuses. tests/packaging/ installs and runs the packages."""

import ast
import configparser
import inspect
import re
import tomllib
from pathlib import Path
from typing import Protocol

import pytest
from click.testing import CliRunner

import drawbar
from drawbar.base import registry
from drawbar.cli.main import main
from harness import ROOT


def new_plugin(name, kind="callback", code=0):
    result = CliRunner().invoke(main, ["new-plugin", "--kind", kind, "--", name], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(("group", "kind"), registry.KINDS.items())
def test_each_kind_has_its_entry_point_and_uses_only_public_names(group, kind):
    new_plugin("mine", kind)
    files = {path.as_posix(): path.read_text() for path in Path().glob("drawbar-mine/**/*") if path.is_file()}
    points = tomllib.loads(files["drawbar-mine/pyproject.toml"])["project"]["entry-points"]
    module, attribute = points[f"drawbar.{group}"]["mine"].split(":")
    tree = ast.parse(files[f"drawbar-mine/src/{module}/__init__.py"])
    assert attribute in [getattr(node, "name", None) for node in tree.body]
    assert f"check_{kind}(" in files["drawbar-mine/tests/test_drawbar_mine.py"]
    everything = "".join(files.values())
    assert not re.search(r"PluginClass|plugin_name|\$", everything)
    assert set(re.findall(r"\bdrawbar\.(\w+)", everything)) <= {*drawbar.__all__, "testing", "api", group}


def test_no_command_lets_pip_look_drawbar_up():
    printed = new_plugin("mine")
    texts = [printed, *(Path("drawbar-mine", name).read_text() for name in ("README.md", "tox.ini"))]
    for text in texts:
        assert "pip install" in text
        for arguments in re.findall("pip install (.*)", text):
            assert arguments.startswith(("--no-deps ", "path/to/drawbar ", '"{env:DRAWBAR_SOURCE:}" '))
    (settings := configparser.ConfigParser()).read_string(texts[-1])
    assert {name: keys["package"] for name, keys in settings.items() if "package" in keys} == {"testenv": "skip"}


@pytest.mark.parametrize(
    ("typed", "kind", "folder", "entry_point"),
    [
        ("focal_loss", "loss", "drawbar-focal-loss", 'focal_loss = "drawbar_focal_loss:FocalLoss"'),
        ("drawbar-top5", "metric", "drawbar-top5", 'top5 = "drawbar_top5:Top5Metric"'),
        ("best-step", "command", "drawbar-best-step", 'best-step = "drawbar_best_step:plugin"'),
        ("none", "model", "drawbar-none", 'none = "drawbar_none:NoneModel"'),
        ("adamw", "schedule", "drawbar-adamw", 'adamw = "drawbar_adamw:AdamwSchedule"'),
    ],
)
def test_the_names_follow_from_the_one_that_was_typed(typed, kind, folder, entry_point):
    assert f"pytest {folder}\n" in new_plugin(typed, kind)
    assert f"\n{entry_point}\n" in Path(folder, "pyproject.toml").read_text()


@pytest.mark.parametrize(
    "name",
    ["", "My", "my plugin", "2fast", "a.b", "a:b", "../up", "-x", "a__b", "a-", "é", "a\n", "drawbar-", "a" * 41],
)
def test_a_bad_name_is_refused_with_the_rule(name):
    assert f"{name!r} cannot name a plugin. Use up to 40 characters" in new_plugin(name, code=2)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("name", "kind", "complaint"),
    [
        ("null", "loss", "has a meaning of its own in a config"),
        ("run", "command", "Drawbar has a command 'run' itself"),
        ("loss", "metric", "Drawbar logs a metric 'loss' itself"),
        ("adamw", "optimizer", f"drawbar {drawbar.__version__} already offers the optimizer 'adamw'"),
        ("counter", "callback", "drawbar_other 1.2 already offers the callback 'counter'"),
        ("ema", "callback", "drawbar-callbacks.* already offers the callback 'ema'"),
        ("losses", "loss", "drawbar-losses is one of Drawbar's own plugins"),
        ("other", "loss", "a distribution named drawbar-other is already installed"),
        ("loose", "loss", "a module named drawbar_loose can already be imported"),
    ],
)
def test_a_name_that_is_taken_is_refused(install, name, kind, complaint):
    Path("site/drawbar_loose.py").touch()
    install("drawbar_other", "")
    assert re.search(complaint, new_plugin(name, kind, code=2))
    assert list(Path().iterdir()) == [Path("site")]


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_whatever_is_in_the_place_of_the_folder_stays(make):
    make(Path("drawbar-mine"))
    assert "drawbar-mine is already there" in new_plugin("mine", code=2)
    assert list(Path().rglob("*")) == [Path("drawbar-mine")]


def test_a_wrong_kind_is_answered_with_the_kinds():
    assert "'losses' is not one of 'model', 'loss'," in new_plugin("mine", "losses", code=2)


def test_the_page_has_every_kind_and_every_method_of_the_protocols():
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    for group, kind in registry.KINDS.items():
        assert f"| `{kind}` | `{group}` |" in page
    protocols = [name for name in drawbar.__all__ if Protocol in getattr(getattr(drawbar, name), "__bases__", ())]
    assert "Backend" in protocols
    for protocol in protocols:
        (row,) = re.findall(rf"^\| `{protocol}` \|.*", page, re.MULTILINE)
        for name, method in vars(getattr(drawbar, protocol)).items():
            if inspect.isfunction(method) and name not in ("__init__", "__subclasshook__"):
                arguments = ", ".join(list(inspect.signature(method).parameters)[1:])
                assert f"`{name.removeprefix('__call__')}({arguments})`" in row
