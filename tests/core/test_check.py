"""`drawbar check` on configs for every mode, and on mistakes that a run would show only late."""

import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import drawbar
from drawbar.cli.main import main
from scoring_recipe import files_of, write_config

PARTS = """
import contextlib, torch, drawbar

def errors(model, batch):
    return (model(batch["x"]) - batch["y"]).square()

def metrics(model, batch):
    e = errors(model, batch)
    metrics = {"summed": e.sum(), "averaged": e.mean(), "rare": (e.sum() * 0, 0)}
    return drawbar.LossResult(total=e.sum(), weight=e.numel(), metrics=metrics)

def nan(model, batch):
    return errors(model, batch).mean() * torch.nan

def masked(model, batch):
    return drawbar.LossResult(total=errors(model, batch).sum() * 0, weight=0)

class Recorder:
    @drawbar.hookimpl
    def on_eval(self, run):
        run.record("eval/dev/bleu", 1)

class Overflowing:
    def active(self, device):
        return contextlib.nullcontext(self)
    def autocast(self, device):
        return contextlib.nullcontext()
    def scale(self):
        return torch.tensor(3e38)
    def update(self, overflowed, weight):
        return overflowed
"""


@pytest.fixture(autouse=True)
def _project(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("parts.py").write_text(PARTS)
    write_config()
    yield
    sys.modules.pop("parts", None)


def check(*arguments, code=0):
    before = files_of(".")
    result = CliRunner().invoke(main, ["check", "job.yaml", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert files_of(".") == before
    return " ".join((result.stderr if code else result.stdout.partition("The config is valid.")[2]).split())


def test_a_config_without_training_is_checked_for_the_modes_that_it_has():
    assert "checkpoint none yet in run" in check("train_data=null")
    drawbar.from_config("job.yaml").fit()
    facts = check("train_data=null", "optimizer=not_installed")
    for expected in ("evaluate, inference", "one batch of dev", "8 rows of __key__, id, score", "012 fits the model"):
        assert expected in facts
    assert "modes inference output" in check("train_data=null", "validation_data=null", "loss=null")
    assert "no weights named 'ema'" in check("--mode", "evaluate", "validation_data.dev.weights=ema", code=2)


def test_inference_is_checked_beside_training_unless_a_mode_is_named():
    wrong = ["predict=scoring_recipe:loss", "inference_data=${validation_data.dev}"]
    assert "predict: must return a dict" in check(*wrong, code=2)
    assert check(*wrong, "--mode", "train").startswith("modes train model")
    assert "inference will need output=URL" in check("output=null")
    assert "output: is required" in check("output=null", "--mode", "inference", code=2)


def test_a_mean_given_where_a_sum_is_due_is_named(caplog):
    assert "additive NO" in check("loss=parts:metrics")
    (warning,) = caplog.messages
    assert warning.startswith("The metric 'averaged' of the loss does not add up")


def test_a_first_step_that_would_be_skipped_fails_unless_it_only_lowers_the_loss_scale():
    assert "loss: the first step would be skipped" in check("loss=parts:nan", code=2)
    assert "skipped, to lower the loss scale" in check("precision=parts:Overflowing")


def test_a_first_step_without_weight_is_warned_of(caplog):
    check("loss=parts:masked")
    assert "The first step has no weight" in caplog.text


def test_a_keep_best_metric_that_nothing_logs_fails_and_one_that_a_hook_might_is_warned_of(caplog):
    assert "Did you mean 'eval/dev/loss'" in check("training.keep_best={metric: eval/dev/los}", code=2)
    check("training.keep_best={metric: eval/dev/rare}", "loss=parts:metrics")
    assert "keep_best" not in caplog.text
    check("training.keep_best={metric: eval/dev/bleu}", "callbacks.recorder=parts:Recorder")
    check("training.keep_best={metric: train/los}")
    assert "gave no 'eval/dev/bleu'" in caplog.text
    assert "gave no 'train/los'. Did you mean 'train/loss'" in caplog.text


def test_an_evaluate_function_is_reported_as_not_tried():
    assert "function judge not tried" in check("validation_data.judge={evaluate: 'builtins:abs'}")
