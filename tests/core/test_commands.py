import contextlib
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

import drawbar
import tiny
from drawbar.cli.main import main
from harness import LIMIT_IN_S, ROOT, read_metrics, saved_tensors
from harness import drawbar as command

TOY = ROOT / "tests/support/toy/toy.yaml"
EXAMPLE = ROOT / "examples/masked_regression/masked_regression.yaml"


def invoke(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.slow
def test_the_masked_regression_example_learns_with_core_alone():
    shutil.copytree(EXAMPLE.parent, "copy")
    out = command("run", "copy/masked_regression.yaml", fresh=True).out
    assert read_metrics("runs/masked_regression")[-1]["eval/dev/loss"] < 0.02
    for expected in (
        "226 parameters",
        "1,024 samples, 32 steps an epoch",
        "step  250/2000  train  loss",
        "Finished at step 2,000",
    ):
        assert expected in out
    assert "\x1b" not in out
    assert "\r" not in out


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar():
    near, far = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1", "TTY_COMPATIBLE": "1"}
    arguments = [sys.executable, "-m", "drawbar", "run", EXAMPLE, "training.num_train_steps=4000"]
    process, screen = subprocess.Popen(arguments, stdout=far, stderr=far, env=environment), b""
    os.close(far)
    try:
        with contextlib.suppress(OSError):
            while select.select([near], [], [], LIMIT_IN_S)[0] and (chunk := os.read(near, 65536)):
                screen += chunk
        assert process.wait(LIMIT_IN_S) == 0
    finally:
        process.kill()
        os.close(near)
    assert re.search(rb"\d+/4000\S* epoch [\d,.]+  loss [\d.]+  [\d,.]+ steps/s  \S+ left", screen)
    assert b"  train  loss" not in screen


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["plugins"], ["run", "--help"]])
def test_light_commands_do_not_import_torch(arguments):
    imported = command(*arguments, fresh=True, env={"PYTHONPROFILEIMPORTTIME": 1}).err
    assert "drawbar.base.registry" in imported
    assert not re.search(r"\| +(torch|drawbar_\w+)$", imported, re.MULTILINE)


@pytest.mark.slow
def test_exit_codes_and_tracebacks():
    assert (
        command("run", TOY, "model.widht=3", code=2).err == "error: model.widht: unknown key. Did you mean 'width'?\n"
    )
    assert command("run", "gone.yaml", code=2).err == "error: gone.yaml does not exist.\n"
    own = command("run", TOY, "callbacks.faults={step: 2, signals: [SIGNONE]}", code=1).err
    assert all(part in own for part in ("Traceback", "toy_recipe.py", "Raised by callbacks.faults in on_step_end"))
    diverged = command("run", TOY, "optimizer.lr=1e30", "training.on_nonfinite=stop", code=1).err
    assert diverged.startswith("error: step 2 has a loss")
    assert diverged.count("\n") == 1


def test_samples_lists_what_a_step_trained_on():
    Path("seen.yaml").write_text(f"include: '{TOY}'\ncallbacks: {{seen: 'tiny:Seen'}}")
    seen = tiny.Seen()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "Seen", lambda: seen)
        listed_before = invoke("samples", TOY, "--step", 11).stdout
        drawbar.from_config("seen.yaml").fit(stop_after=12)
        drawbar.from_config("seen.yaml", ["training.global_batch_size=6"]).fit(accept_changes=True)
    rows = [json.loads(line) for line in listed_before.splitlines()]
    assert [row["index"] for row in rows] == seen.batches[10]
    assert [(row["step"], row["source"], row["epoch"]) for row in rows] == [(11, "main", 1)] * 8
    after_the_change = invoke("samples", TOY, "training.global_batch_size=6", "--step", 19).stdout
    assert [json.loads(line)["key"] for line in after_the_change.splitlines()] == seen.batches[18]
    assert len(invoke("samples", TOY, "--step", 10**11).stdout.splitlines()) == 8


LOSSES = """
import drawbar, torch
def squares(model, batch): return (model(batch["inputs"]) - batch["targets"]).square() * batch["mask"]
def masked_mean(model, batch): return squares(model, batch).sum() / batch["mask"].sum()
def mean_as_total(model, batch): return drawbar.LossResult(total=squares(model, batch).mean(), weight=1)
def sum_as_mean(model, batch): return squares(model, batch).sum()
def mean(model, batch): return squares(model, batch).mean()
def noisy(model, batch): return mean(model, batch) + torch.rand(())
"""


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        ("recipe:masked_mse", "yes"),
        ("checked:mean", "yes"),
        ("checked:noisy", "not checked"),
        ("checked:masked_mean", "NO"),
        ("checked:mean_as_total", "NO"),
        ("checked:sum_as_mean", "NO"),
    ],
)
def test_check_warns_of_a_loss_that_does_not_add_up_and_writes_nothing(loss, verdict, caplog):
    Path("checked.py").write_text(LOSSES)
    Path("c.yaml").write_text(f"include: '{EXAMPLE}'")
    out = invoke("check", "c.yaml", f"loss={loss}").stdout
    assert re.search(f"additive +{verdict}", out)
    assert ("does not add up" in caplog.text) == (verdict == "NO")
    assert "  hidden_dim: 32\n" in out
    assert sorted(os.listdir()) == ["c.yaml", "checked.py"]


def test_inspect_and_export():
    invoke("run", TOY, "training.keep_best={metric: eval/dev/loss, mode: max}", "training.checkpoint_max_to_keep=2")
    Path("run/checkpoints/step-000000030/optimizer-00000.safetensors").write_bytes(b"")
    out = invoke("inspect", "run").stdout
    assert re.search(r"step-000000006 +valid, [\d.]+ kB, best\n +step-000000025 +valid", out)
    assert re.search(r"step-000000030 +DAMAGED: optimizer-00000.safetensors has 0 bytes", out)
    assert re.search(r"eval/dev/loss +[\d.]+ +step 30", out)
    for options, step in [
        ([], 30),
        (["--checkpoint", "best"], 6),
        (["--checkpoint", "run/checkpoints/step-000000025"], 25),
    ]:
        invoke("export", "run", "out/w.safetensors", *options)
        torch.testing.assert_close(safetensors.torch.load_file("out/w.safetensors"), saved_tensors("run", step=step))
    assert "It has: 30, 25, 6" in invoke("export", "run", "w.safetensors", "--checkpoint", 7, code=2).stderr
    assert "no weights named 'ema'" in invoke("export", "run", "w.safetensors", "--weights", "ema", code=2).stderr
    assert (
        "inside a checkpoint"
        in invoke("export", "run", "run/checkpoints/step-000000025/model-00000.safetensors", code=2).stderr
    )
    assert "not a run directory" in invoke("inspect", "gone", code=2).stderr
    Path("project").mkdir()
    Path("project/config.yaml").write_text("model: recipe:mlp")
    assert "not a run directory" in invoke("inspect", "project", code=2).stderr
    Path("project/config.yaml").write_bytes(Path("run/config.yaml").read_bytes())
    assert "No checkpoints yet" in invoke("inspect", "project").stdout


def test_names_are_printed_as_text(capsys):
    tiny.trainer(1, validation_data={"[/bold] :smile: \x1b[2J": drawbar.TensorSource(tiny.tensors(3))}).fit()
    assert "eval/[/bold] :smile: \\x1b[2J  loss" in capsys.readouterr().out


def test_a_trainer_runs_off_the_main_thread_and_twice_and_restores_signal_handlers():
    before, results = signal.getsignal(signal.SIGINT), []
    thread = threading.Thread(target=lambda: results.append(drawbar.from_config(TOY, ["training.save_dir=a"]).fit()))
    thread.start()
    thread.join(LIMIT_IN_S)
    interrupt = tiny.on("on_step_end", lambda run: run.step == 3 and signal.raise_signal(signal.SIGINT))
    trainer = tiny.trainer(training={"save_dir": "b"}, callbacks=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert os.listdir("b/checkpoints") == ["step-000000003"]
    assert trainer.fit().finished
    assert signal.getsignal(signal.SIGINT) is before
    drawbar.from_config(TOY).fit()
    assert results[0].finished
    assert read_metrics("run") == read_metrics("a")


def test_every_public_name_loads():
    assert all(getattr(drawbar, name) is not None for name in drawbar.__all__)
    assert not hasattr(drawbar, "Nothing")


def test_many_metrics_are_cut_down_to_the_headline_ones(capsys):
    metrics = {"auroc": 0.5} | {f"auroc/task{number}": 0.5 for number in range(20)}
    result = tiny.trainer(1, validation_data={"dev": {"evaluate": lambda model: metrics}}).fit()
    out = capsys.readouterr().out
    assert "eval/dev  auroc 0.5  and 20 more in metrics.jsonl" in out
    assert "task" not in out
    assert "eval/dev/auroc/task19" in result.metrics


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output():
    with subprocess.Popen([sys.executable, "-m", "drawbar", "run", TOY], stdout=subprocess.PIPE) as process:
        process.stdout.close()
        try:
            assert process.wait(LIMIT_IN_S) == 0
        finally:
            process.kill()
    assert read_metrics("run")[-1]["step"] == 30


def test_forced_colours_as_in_a_notebook_still_give_plain_lines(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-color")
    tiny.trainer(2).fit()
    assert "step 2/2  train  loss" in capsys.readouterr().out
