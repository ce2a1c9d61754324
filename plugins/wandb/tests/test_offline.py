"""What the real client writes."""

import html
import json
import math
import signal
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import torch
import wandb
import yaml

import drawbar
import tiny
from drawbar_wandb import WandB
from harness import ROOT, read_metrics, saved_tensors
from harness import drawbar as command
from wandb_runs import logs

pytestmark = pytest.mark.slow

TOY = ROOT / "tests/support/toy/toy.yaml"


def stored_id(folder="run"):
    return json.loads(Path(folder, "wandb.json").read_text())["id"]


def frames_of(file, mode):
    with PIL.Image.open(file) as image:
        return np.stack([np.atleast_3d(frame.convert(mode)) for frame in PIL.ImageSequence.Iterator(image)])


def test_scalars_and_the_config_without_its_secrets_and_training_is_unchanged(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    options = "callbacks.wandb={project: digits, tags: [a, b]}", "vars={token: '${oc.env:MY_TOKEN}', rates: {5: 1e-8}}"
    monkeypatch.setattr(sys, "argv", ["drawbar", "model.token=hunter2"])
    sent, to_proto = [], wandb.Settings.to_proto
    monkeypatch.setattr(wandb.Settings, "to_proto", lambda self: sent.append(to_proto(self)) or sent[-1])
    drawbar.from_config(TOY, options).fit()
    assert {"hunter2" in str(settings) for settings in sent} == {False}
    assert sys.argv[1:] == ["model.token=hunter2"]
    (log,) = logs()
    assert log.rows == read_metrics("run", timings=True)
    assert [metric.step_metric for metric in log.of("metric") if metric.glob_name == "*"] == ["step"]
    assert (log.run.project, log.run.tags, log.run.job_type) == ("digits", ["a", "b"], "train")
    assert (log.run.run_id, log.run.display_name) == (stored_id(), "run")
    assert [end.exit_code for end in log.of("exit")] == [0]
    config = json.loads(json.dumps(yaml.safe_load(Path("run/config.yaml").read_text())))
    assert {key: log.config[key] for key in config} == config
    assert log.config["vars"] == {"token": "${oc.env:MY_TOKEN}", "rates": {"5": 1e-8}}
    assert not any(b"hunter2" in file.read_bytes() for file in Path("run/wandb").rglob("*") if file.is_file())

    drawbar.from_config(TOY, ["training.save_dir=plain"]).fit()
    for section in ("model", "rank"):
        torch.testing.assert_close(saved_tensors("run", section), saved_tensors("plain", section), rtol=0, atol=0)


def test_media_and_tables_arrive_intact_also_from_the_last_hook():
    clip = torch.randint(0, 256, (3, 3, 5, 7), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    text, cells = "<head><b>x</b> &amp;\n  </pre>é", [["=a", 1.5, [1, 2]], [None, "b", {"c": 1}]]
    odd_names = ["../../../../up", "/a*[b]", "step", "_step"]
    artifacts = [
        *(drawbar.Image("images/colour", clip[0]), drawbar.Image("images/grey", clip[0, :1])),
        *(drawbar.Video("video", clip, fps=4), drawbar.Table("table", ["a", "b", "c"], cells)),
        *(drawbar.Table("empty", ["a"], []), drawbar.Text("text", text)),
        *(drawbar.Text(name, "torn \udc80") for name in odd_names),
    ]
    at_the_end = tiny.on("on_train_end", lambda run: list(map(run.publish, artifacts)))
    tiny.trainer(2, {"save_dir": "run"}, callbacks=["wandb", at_the_end]).fit()

    (log,) = logs()
    assert [row["step"] for row in log.rows] == [2] * (1 + len(artifacts))
    media = {key: value for row in log.rows[1:] for key, value in row.items() if key != "step"}
    assert [media[key]["_type"] for key in ("images/grey", "video", "table", "text")] == [
        *("image-file", "video-file", "table-file", "html-file")
    ]
    files, expected = {key: log.files / value["path"] for key, value in media.items()}, clip.movedim(1, -1).numpy()
    np.testing.assert_array_equal(frames_of(files["images/colour"], "RGB"), expected[:1])
    np.testing.assert_array_equal(frames_of(files["images/grey"], "L"), expected[:1, ..., :1])
    np.testing.assert_array_equal(frames_of(files["video"], "RGB"), expected)
    with PIL.Image.open(files["video"]) as video:
        assert video.info["duration"] == 250
    assert json.loads(files["table"].read_text()) == {"columns": ["a", "b", "c"], "data": cells}
    shown = files["text"].read_text().partition("<pre>")[2].removesuffix("</pre>")
    assert "<" not in shown
    assert html.unescape(shown) == text
    assert len(files) == len(artifacts)
    assert all(file.is_file() and file.resolve().is_relative_to(log.files.resolve()) for file in files.values())


def test_long_names_are_shortened_to_fit_a_file_name_and_stay_distinct():
    artifacts = [drawbar.Text("猫" * 80 + ending, ending) for ending in "ab"]
    at_the_end = tiny.on("on_train_end", lambda run: list(map(run.publish, artifacts)))
    tiny.trainer(1, {"save_dir": "run"}, callbacks=["wandb", at_the_end]).fit()
    (log,) = logs()
    media = {key: value for row in log.rows[1:] for key, value in row.items() if key != "step"}
    assert [(log.files / value["path"]).read_text()[-7:] for value in media.values()] == ["a</pre>", "b</pre>"]


def test_one_id_from_a_kill_before_the_first_checkpoint_to_the_end():
    command("run", TOY, "callbacks.wandb={}", "callbacks.faults.step=2", code=-signal.SIGKILL)
    assert not list(Path("run").glob("checkpoints/*/manifest.json"))
    first = stored_id()
    trainer = drawbar.from_config(TOY, ["callbacks.wandb={}"])
    trainer.fit(stop_after=13)
    trainer.fit()
    assert [first in folder.name for folder in Path("run/wandb").glob("offline-run-*")] == [True] * 3
    resumed = [log for log in logs() if log.of("exit") and log.rows][-2:]
    assert [log.run.run_id for log in resumed] == [first, first]
    assert [row for log in resumed for row in log.rows] == read_metrics("run", timings=True)


def test_a_signal_closes_the_run_as_not_failed():
    command("run", TOY, "callbacks.wandb={}", "callbacks.faults={step: 7, signals: [SIGTERM]}", code=143)
    (log,) = logs()
    assert log.rows == read_metrics("run", timings=True)
    assert [end.exit_code for end in log.of("exit")] == [0]


def test_disabled_logs_nothing(caplog):
    note = tiny.on("on_step_end", lambda run: run.publish(drawbar.Text("note", "text")))
    assert tiny.trainer(2, {"save_dir": "run"}, callbacks=[WandB(mode="disabled"), note]).fit().finished
    assert not logs()
    assert not [record for record in caplog.records if record.name == "drawbar.wandb"]


def test_a_remote_save_dir_keeps_the_id_and_a_given_id_wins(monkeypatch, tmp_path):
    trainer = tiny.trainer(3, {"save_dir": f"memory://{tmp_path}/remote"}, callbacks=["wandb"])
    trainer.fit(stop_after=1)
    trainer.fit(stop_after=2)
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    trainer.fit()
    first, second, third = (log.run.run_id for log in logs("."))
    assert first == second != third == "given"


def test_an_evaluation_job_has_a_persistent_run_of_its_own():
    drawbar.from_config(TOY, ["callbacks.wandb={}"]).fit()
    command("run", TOY, "callbacks.wandb={}", "--mode", "evaluate", "--checkpoint", 10)
    drawbar.from_config(TOY, ["callbacks.wandb={}"]).evaluate()
    jobs = logs("run/eval")
    assert [(log.run.run_id, log.run.display_name, log.run.job_type) for log in jobs] == [
        (stored_id("run/eval"), "run-eval", "evaluate")
    ] * 2
    assert stored_id("run/eval") != stored_id()
    assert [row for log in jobs for row in log.rows] == read_metrics("run/eval", timings=True)
    assert [len(log.of("exit")) for log in jobs] == [1, 1]
    assert len(logs()) == 1


class TwoTerms:
    def term_weights(self, batch):
        return {"masked": batch["mask"].sum(), "all": len(batch["x"])}

    def __call__(self, model, batch):
        totals = tiny.masked_loss(model, batch).total, model(batch["x"]).square().sum()
        terms = {
            name: (total, weight)
            for total, (name, weight) in zip(totals, self.term_weights(batch).items(), strict=True)
        }
        return drawbar.LossResult.from_terms(terms)


@pytest.mark.parametrize("loss", [tiny.masked_loss, TwoTerms()], ids=["one weight", "terms"])
def test_the_coarse_window_equals_a_run_that_logs_less_often(loss):
    training = {"global_batch_size": 5}
    tiny.trainer(15, training | {"save_dir": "rarely", "train_log_every_n": 6}, loss=loss).fit()
    for stop_after in (9, None):
        settings = training | {"save_dir": "run", "train_log_every_n": 2}
        tiny.trainer(15, settings, loss=loss, callbacks=[WandB(coarse_multiple=3)]).fit(stop_after=stop_after)
    rows = [row for log in logs() for row in log.rows]
    assert [row["step"] for row in rows] == [*range(2, 15, 2), 15]
    coarse = [row for row in rows if "train@6/loss" in row]
    for row, expected in zip(coarse, read_metrics("rarely"), strict=True):
        means = {name: value for name, value in expected.items() if "loss" in name or "grad_norm" in name}
        assert row["step"] == expected["step"]
        assert {name: row[name.replace("train/", "train@6/")] for name in means} == pytest.approx(means, rel=1e-12)
        assert "train@6/samples" not in row


def test_a_run_that_a_row_ends_logs_its_open_coarse_window():
    tiny.trainer(10, {"save_dir": "rarely", "train_log_every_n": 6}).fit()
    stop = tiny.on("on_metrics", lambda run, step: step == 10 and run.request_stop(finish=True))
    tiny.trainer(99, {"save_dir": "run", "train_log_every_n": 2}, callbacks=[WandB(coarse_multiple=3), stop]).fit()
    (log,) = logs()
    coarse = {row["step"]: row["train@6/loss"] for row in log.rows if "train@6/loss" in row}
    assert coarse == pytest.approx({row["step"]: row["train/loss"] for row in read_metrics("rarely")}, rel=1e-12)


def test_the_preset_can_be_overridden_and_a_failed_run_is_marked():
    Path("config.yaml").write_text(f"include: [{TOY}, 'preset:wandb']\ncallbacks: {{wandb: {{name: mine}}}}")
    with pytest.raises(AttributeError, match="NO_SUCH_SIGNAL"):
        drawbar.from_config("config.yaml", ["callbacks.faults={step: 2, signals: [NO_SUCH_SIGNAL]}"]).fit()
    (log,) = logs()
    assert log.config["callbacks"]["wandb"].items() >= {"name": "mine", "coarse_multiple": 10}.items()
    assert (log.run.display_name, log.of("exit")[0].exit_code) == ("mine", 1)


def test_an_undefined_value_is_no_zero_and_the_users_own_run_is_left_alone():
    def loss(model, batch):
        return model(batch["x"]).sum() * math.nan

    with wandb.init(dir="own") as own:
        tiny.trainer(1, {"save_dir": "run"}, loss=loss, callbacks=["wandb"]).fit()
        own.log({"still": 1})
    assert math.isnan(logs()[0].rows[0]["train/loss"])
    assert logs("own")[0].rows == [{"still": 1}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{coarse_multiple: 1}", "coarse_multiple: must be 2 or more"),
        ("{timeout_in_s: 0}", "timeout_in_s: must be"),
        ("{project: a/b}", "project: W&B refuses 'a/b'"),
        ("{id: 'a/b'}", "id: W&B refuses"),
        ("{mode: ofline}", "mode: .*offline"),
        ("{settings: {consol: wrap}}", "settings.consol: .*console"),
        ("{settings: {console: loud}}", "settings.console: W&B refuses"),
        ("{settings: {base_url: hunter2}}", "settings.base_url: W&B refuses (?!.*hunter2)"),
        ("{settings: {run_id: a}}", "settings.run_id: .*option `id`"),
        ("{settings: {api_key: a}}", "settings.api_key: would be uploaded"),
    ],
)
def test_a_bad_option_is_refused_before_training(options, message):
    with pytest.raises(drawbar.ConfigError, match=f"callbacks.wandb.{message}"):
        drawbar.from_config(TOY, [f"callbacks.wandb={options}"]).fit()
    assert not Path("run/wandb").exists()


def test_a_damaged_id_file_does_not_start_a_second_run_silently():
    Path("run").mkdir()
    Path("run/wandb.json").write_text('{"format": 1, "i')
    with pytest.raises(drawbar.ConfigError, match=r"wandb\.json is damaged"):
        drawbar.from_config(TOY, ["callbacks.wandb={}"]).fit()
