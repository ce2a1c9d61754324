import json
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import drawbar

main = entry_points(group="console_scripts")["drawbar"].load()

RECIPE = """
import torch
from torch import nn

class Rows:
    def __init__(self, bad):
        self.bad = float(bad)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        x = torch.tensor([index / 16 + 1, self.bad if index == 6 else 1.0])
        return {"x": x, "y": x[:1] / 2, "text": f"row {index}"}

    def sample_key(self, index):
        return f"[red]row\\x1b{index}"

class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()

class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.factor

def model():
    return nn.Sequential(Scale(), Root(), nn.BatchNorm1d(2), nn.Linear(2, 1))

def loss(model, batch):
    print("noise on stdout")
    return (model(batch["x"]) - batch["y"]).square().mean()

def spread(model, batch):
    return (model[3](batch["x"]) - model[3](batch["x"]).T).square().mean()

spread.couples_samples = True
"""


def trained(bad, loss="loss"):
    Path("recipe.py").write_text(RECIPE)
    Path("run.yaml").write_text(
        f"model: 'recipe:model'\nloss: 'recipe:{loss}'\n"
        f"train_data: {{use: 'recipe:Rows', bad: '{bad}', shuffle: false}}\n"
        "training: {num_train_steps: 4, global_batch_size: 4, train_log_every_n: 1, checkpoint_every_n: 1}\n"
    )
    drawbar.from_config("run.yaml").fit()


def replay(*arguments, code=0, **options):
    result = CliRunner().invoke(main, ["replay", "run.yaml", *arguments], **options)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.parametrize("loss", ["loss", "spread"])
def test_blame_puts_the_outlier_first(loss):
    trained(1e4, loss)
    found = json.loads(replay("--step=2", "--blame", "--json").stdout)
    assert (found["match"], found["from_step"], found["first_nonfinite"]) == ("same", 1, None)
    assert found["samples"][0]["index"] == 6
    assert sorted(row["index"] for row in found["samples"]) == [4, 5, 6, 7]
    assert sum(row["gradient_share"] for row in found["samples"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("bad", "fields", "module", "what"),
    [
        (-1, [], "model.1", "its output"),
        (0, [], "model.0", "the gradient of its output"),
        ("nan", ["x"], "model.0", "its output"),
    ],
)
def test_blame_names_the_sample_and_the_first_module_that_is_not_finite(bad, fields, module, what):
    trained(bad)
    found = json.loads(replay("--step=2", "--blame", "--json").stdout)
    assert [row["index"] for row in found["samples"] if not row["finite"]] == [found["samples"][0]["index"]] == [6]
    assert (found["skipped"], found["match"], found["nonfinite_fields"]) == (True, "same", fields)
    assert (found["first_nonfinite"]["module"], found["first_nonfinite"]["what"]) == (module, what)


def test_the_text_fits_80_columns_and_shows_keys_as_they_are():
    trained(-1)
    text = replay("--step=2", "--blame", env={"COLUMNS": "80"}).stdout
    assert "[red]row\\x1b6" in text
    assert "model.1 (Root)" in text
    assert max(map(len, text.splitlines())) <= 80


def test_save_writes_the_batch_and_replaces_nothing():
    trained(3)
    replay("--step=2", "--save=out")
    torch.testing.assert_close(
        safetensors.torch.load_file("out/batch.safetensors")["x"][:, 1], torch.tensor([1.0, 1, 3, 1])
    )
    with safetensors.safe_open("out/batch.safetensors", "pt") as file:
        assert json.loads(file.metadata()["text"]) == ["row 4", "row 5", "row 6", "row 7"]
    assert [json.loads(line)["index"] for line in Path("out/samples.jsonl").read_text().splitlines()] == [4, 5, 6, 7]
    assert "already holds" in replay("--step=3", "--save=out", code=2).stderr


@pytest.mark.slow
def test_pdb_stops_at_the_step():
    trained(3)
    command = [sys.executable, "-m", "drawbar", "replay", "run.yaml", "--step=2", "--pdb"]
    done = subprocess.run(command, input="p step, batch['text']\nc\n", capture_output=True, text=True, check=True)
    assert "(2, ['row 4', 'row 5', 'row 6', 'row 7'])" in done.stdout
    assert "matches the log" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--step=9"], "has no step 9"), (["--step=2", "--loss=x"], "no loss 'x'")]
)
def test_bad_input_is_named(arguments, message):
    trained(3)
    assert message in replay(*arguments, code=2).stderr
