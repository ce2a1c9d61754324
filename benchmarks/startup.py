"""How long commands take to start, each in a new process, with the files in the page cache."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.measuring import ROOT, Bench, Row

DRAWBAR = str(Path(sys.executable).with_name("drawbar"))

# Both sides leave at once after their first update, so that the whole process is the time to it.
PLAIN_SCRIPT = """
import os, torch
from torch import nn
x = torch.randn(1024, 4)
targets = torch.stack([x[:, 0] + 0.5 * x[:, 1] - 0.25 * x[:, 2], x[:, 0].sin() + x[:, 3]], dim=1)
mask = torch.stack([torch.ones(1024, dtype=torch.bool), x[:, 0] > 0], dim=1)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
rows = torch.randperm(1024)[:32]
(torch.where(mask[rows], model(x[rows]) - targets[rows], 0.0).square().sum() / mask[rows].sum()).backward()
optimizer.step()
print("stepped", flush=True)
os._exit(0)
"""
CALLBACK = """
import os, drawbar
class Leave:
    @drawbar.hookimpl
    def on_step_end(self):
        print("stepped", flush=True)
        os._exit(0)
"""


def run(*command: str, expected: Sequence[str] = (), **environment: str) -> None:
    ended = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    missing = [text for text in expected if text not in ended.stdout]
    if ended.returncode or missing or "BROKEN" in ended.stdout:
        raise RuntimeError(f"{' '.join(command)} went wrong, or lacks {missing}:\n{ended.stdout}{ended.stderr}")


def listing(bench: Bench) -> Iterator[Row]:
    every_plugin = [
        tomllib.loads(path.read_text())["project"]["name"] for path in ROOT.glob("plugins/*/pyproject.toml")
    ]
    plugins = partial(run, DRAWBAR, "plugins", expected=bench.size(every_plugin, ["adamw"]))
    import_torch = bench.timed(partial(run, sys.executable, "-c", "import os, torch; os._exit(0)"))

    def first_listing() -> None:
        """It imports every plugin to find the broken ones, and remembers the others."""
        shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "drawbar"), ignore_errors=True)
        plugins()

    commands = {
        "drawbar plugins, the first after an install": first_listing,
        "drawbar plugins": plugins,
        "drawbar --help": partial(run, DRAWBAR, "--help", expected=["Commands"]),
    }
    contenders = {name: bench.timed(command) for name, command in commands.items()} | {"torch": import_torch}
    seconds = bench.take_turns(contenders, rounds=5)
    for name in reversed(commands):
        yield Row(f"{name} / import torch", seconds[name], seconds["torch"], "s")


def to_first_step(bench: Bench) -> Callable[..., None]:
    """A function that runs masked_regression until then, with further overrides and environment variables."""
    example = shutil.copytree(ROOT / "examples/masked_regression", bench.folder / "example")
    (example / "leaving.py").write_text(CALLBACK)

    def with_drawbar(*overrides: str, **environment: str) -> None:
        save_dir = tempfile.mkdtemp(dir=bench.folder)
        overrides += f"training.save_dir={save_dir}", "training.device=cpu", "callbacks.leave.use=leaving:Leave"
        run(DRAWBAR, "run", str(example / "masked_regression.yaml"), *overrides, expected=["stepped"], **environment)

    return with_drawbar


def first_step(bench: Bench) -> Iterator[Row]:
    with_drawbar = to_first_step(bench)
    plain = partial(run, sys.executable, "-c", PLAIN_SCRIPT, expected=["stepped"])
    seconds = bench.take_turns({"Drawbar": bench.timed(with_drawbar), "plain": bench.timed(plain)}, rounds=5)
    yield Row("command to first step / a plain torch script", *seconds.values(), "s")


def rows(bench: Bench) -> Iterator[Row]:
    if not bench.tiny:  # pip compiled torch's bytecode; that of an editable install comes with the warm-up round
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with bench.attempt("drawbar --help and plugins"):
        yield from listing(bench)
    with bench.attempt("command to first step"):
        yield from first_step(bench)
