import json
from pathlib import Path

import PIL.Image
import pytest

import drawbar
from harness import read_metrics


def train(config, save_dir, *overrides, **arguments):
    drawbar.from_config(config, [f"training.save_dir={save_dir}", *overrides]).fit(**arguments)


def test_keys_scores_and_the_step_at_which_runs_part(line, cli, tmp_path):
    remote = f"memory://{tmp_path.name}/c"
    train(line, "runs/a")
    train(line, "runs/b", "training.skip_steps=[7]")
    train(line, remote, "training.train_log_every_n=3", "training.lock_lease_in_s=0.5", stop_after=9)
    a, b, c = json.loads(cli("compare", "runs", remote, "--json").stdout)
    assert b["config"] == {"training.skip_steps": [7], "training.train_log_every_n": 2, "training.lock_lease_in_s": 60}
    losses = {row["step"]: row["eval/dev/loss"] for row in read_metrics("runs/a") if "eval/dev/loss" in row}
    best = min(losses, key=losses.get)
    assert a["metrics"] == {"eval/dev/loss": {"last": losses[12], "best": losses[best], "best_step": best}}
    assert [(run["parts_from_first"]["same_up_to"], run["parts_from_first"]["step"]) for run in (b, c)] == [
        (6, 8),
        (8, None),
    ]
    assert c["step"] == 9


def test_it_fits_80_columns_and_shows_names_as_text(line, cli):
    for number in range(5):
        values = [f"optimizer.{key}={number / 10}" for key in ("momentum", "dampening", "weight_decay")]
        train(line, "runs/new", *values, f"training.seed={number}", stop_after=4)
        Path("runs/new").rename(f"runs/[red]$x^$\x1b{number}")
    metrics = [f"--metric={name}" for name in ("train/loss", "eval/dev/loss", "train/lr")]
    for _ in range(2):  # the second plot replaces the first
        output = cli("compare", "runs", *metrics, "--plot=curves.png").output
    assert max(map(len, output.splitlines())) <= 80
    assert "\x1b" not in output
    assert all(text in output for text in ("[red]$x^$", "optimizer.weight_decay", "For the best train/lr"))
    assert PIL.Image.open("curves.png").height > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere is not a run"),
        (["line.yaml"], "line.yaml is not a run"),
        (["--metric=eval/dev/los"], "Did you mean 'eval/dev/loss'"),
        (["--plot=photo.png"], "is not an earlier plot"),
        (["--plot=curves.txt"], "must end in .png"),
    ],
)
def test_mistakes(line, cli, arguments, message):
    train(line, "run", stop_after=4)
    Path("photo.png").write_text("mine")
    assert message in cli("compare", "run", *arguments, code=2).output
    assert Path("photo.png").read_text() == "mine"
