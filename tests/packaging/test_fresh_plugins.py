"""A plugin of each kind from `drawbar new-plugin`, and the example plugin, as their authors and users meet them."""

import json
import re
import shutil
from pathlib import Path

import pytest

from drawbar.base import registry
from drawbar.cli.main import main
from environments import MARKS, TOX_DIR, Environment
from harness import ROOT, checkpoint_steps, read_metrics

pytestmark = MARKS

KINDS = list(registry.KINDS.values())
# In one process, which spares each command the import of torch.
RUN_ALL = """
import json, sys
from drawbar.cli.main import main
for words in json.loads(sys.argv[1]):
    assert not main(words, standalone_mode=False), words
"""


@pytest.fixture
def environment():
    return Environment("venv", "fresh", "tools", "base")


def generate(name=lambda kind: f"my_{kind}"):
    for kind in KINDS:
        main(["new-plugin", name(kind), "--kind", kind], standalone_mode=False)
    return {kind: Path(f"drawbar-{name(kind).replace('_', '-')}").absolute() for kind in KINDS}


def use_each(environment, projects):
    """Trains the starter of `drawbar init` with the line from each plugin's README."""
    shutil.copytree(ROOT / "core/drawbar/scaffold/starter", "first")
    commands = []
    for kind, project in projects.items():
        if kind != "command":
            (line,) = re.findall("```yaml\n(.*)\n```", (project / "README.md").read_text())
            Path(f"first/{kind}_line.yaml").write_text(line)
            Path(f"first/{kind}.yaml").write_text(f"include: [config.yaml, {kind}_line.yaml]")
            commands.append(["run", f"first/{kind}.yaml", f"training.save_dir={kind}", "training.num_train_steps=60"])
            commands += [[*commands[-1], "--mode", "inference"]] * (kind == "writer")
    printed = environment.run("python", "-c", RUN_ALL, json.dumps([*commands, ["my_command", "model"]]))
    assert re.search(r"train/loss was [\d.]+ at step 60", printed)
    assert len(Path("predictions/part-000000.csv").read_text().splitlines()) == 101
    assert "schedule:\n  use: cosine" in Path("preset/config.yaml").read_text()
    for kind in set(KINDS) - {"command", "writer", "preset"}:
        manifest = json.loads(Path(kind, "checkpoints/step-000000060/manifest.json").read_text())
        assert f"drawbar-my-{kind}" in str(manifest["versions"])


def test_they_pass_ruff_and_strict_mypy(environment):
    projects = list(generate().values())
    longest = list(generate(lambda kind: f"{kind}_".ljust(40, "x")).values())
    environment.run("python", "-m", "ruff", "check", *projects, *longest)
    environment.run("python", "-m", "ruff", "format", "--check", *projects, *longest)
    # Their settings are the same, and one run reads torch once.
    folders = [project / part for project in projects for part in ("src", "tests")]
    cache = Path(TOX_DIR, "fresh-mypy-cache")
    printed = environment.run("python", "-m", "mypy", "--cache-dir", cache, *folders, cwd=projects[0])
    assert f"no issues found in {2 * len(KINDS)} source files" in printed


def test_from_wheels_they_pass_their_tests_and_train(environment):
    projects = generate()
    for project in projects.values():
        environment.run("python", "-m", "build", "--no-isolation", "--outdir", "dist", project)
        shutil.rmtree(project / "src")
    environment.run("pip", "install", "--no-index", *Path("dist").glob("*.whl"))
    assert len(list(environment.site.glob("drawbar_my_*/py.typed"))) == len(KINDS)
    printed = environment.run("pytest", "-q", *(project / "tests" for project in projects.values()))
    assert re.search(r"^3\d passed in", printed, re.MULTILINE), printed
    use_each(environment, projects)


def test_editable_they_train_and_follow_an_edit(environment):
    projects = generate()
    environment.run("pip", "install", "--no-index", "--no-build-isolation", *(f"-e{p}" for p in projects.values()))
    source = projects["callback"] / "src/drawbar_my_callback/__init__.py"
    source.write_text(source.read_text().replace("train/smoothed_loss", "train/edited"))
    use_each(environment, projects)
    assert "train/edited" in read_metrics("callback")[0]


def test_the_page_on_writing_a_plugin_works_as_written(environment):
    environment.follow("docs/plugins.md")
    assert "train/smoothed_loss" in read_metrics("trial/runs/first")[0]
    assert list(Path("dist").glob("drawbar_smooth-*.whl"))
    page = (ROOT / "docs/plugins.md").read_text("utf-8")
    for language, file in {"python": "src/drawbar_smooth/__init__.py", "toml": "pyproject.toml"}.items():
        (shown,) = re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)
        assert shown in Path("drawbar-smooth", file).read_text()


def test_the_example_plugin_works_as_its_readme_says(environment):
    for name in ("milestones", "masked_regression"):
        shutil.copytree(ROOT / "examples" / name, f"examples/{name}")
    printed = environment.follow("examples/milestones/README.md")
    rows = read_metrics("runs/milestones")
    reached = [next(row["step"] for row in rows if row.get("eval/dev/loss", 1) <= goal) for goal in (0.1, 0.03, 0.02)]
    assert re.findall(r"reached [\d.]+ at step (\d+)", printed) == [*map(str, reached)]
    assert checkpoint_steps("runs/milestones") == reached
