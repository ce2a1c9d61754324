"""Online, against a server on loopback that is there, is away, or goes away."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import drawbar
import tiny
from drawbar_wandb import WandB
from harness import LIMIT_IN_S, ROOT, Command, read_metrics, wait_until
from harness import drawbar as command
from wandb_runs import logs

pytestmark = pytest.mark.slow

TOY = ROOT / "tests/support/toy/toy.yaml"


@pytest.fixture(autouse=True)
def online(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)


def train(*callbacks, stop_after=None, **options):
    training = {"save_dir": "run", "train_log_every_n": 1}
    return tiny.trainer(6, training, callbacks=[WandB(**options), *callbacks]).fit(stop_after=stop_after)


def uploaded(server):
    (lines,) = server.history.values()
    return [{name: value for name, value in json.loads(line).items() if name[0] != "_"} for line in lines]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "drawbar.wandb"]


def test_a_resume_goes_on_in_the_servers_run(server, caplog):
    train(stop_after=4)
    train()
    assert uploaded(server) == read_metrics("run", timings=True)
    assert not warnings(caplog)


@pytest.mark.parametrize("how", ["close", "hang"])
def test_a_server_that_is_away_at_the_start_means_offline_and_the_command_ends(server, how):
    getattr(server, how)()
    done = command("run", TOY, "callbacks.wandb={timeout_in_s: 1}", fresh=True)
    assert "W&B could not start online, and logs offline" in done.err
    assert "Traceback" not in done.err
    (log,) = [log for log in logs() if log.rows]
    assert f"wandb sync {shlex.quote(str(log.folder.resolve()))}" in done.err
    assert log.rows == read_metrics("run", timings=True)


def test_the_parts_of_an_offline_run_are_joined_by_wandb_sync(server):
    train(stop_after=4, mode="offline")
    train(mode="offline")
    assert not server.history
    folders = [str(log.folder) for log in logs()]
    subprocess.run([sys.executable, "-m", "wandb", "sync", *folders], check=True, timeout=LIMIT_IN_S)
    assert sorted(uploaded(server), key=lambda row: row["step"]) == read_metrics("run", timings=True)


def test_a_missing_key_means_offline(monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    assert train().finished
    (warning,) = warnings(caplog)
    assert "API key" in warning
    assert logs()[-1].rows == read_metrics("run", timings=True)


@pytest.mark.parametrize("how", ["close", "hang"])
def test_a_server_that_goes_away_costs_a_warning_and_no_row(server, caplog, how):
    def fail(run):
        if run.step == 2:
            getattr(server, how)()
        run.publish(drawbar.Text("note", f"step {run.step}"))

    assert train(tiny.on("on_step_end", fail), settings={"finish_timeout": 1}).finished
    (warning,) = warnings(caplog)
    assert warning.startswith("W&B could not finish")
    assert "wandb sync" in warning
    assert [row for row in logs()[0].rows if "note" not in row] == read_metrics("run", timings=True)


HOOKS = """
import drawbar, wandb

class Killer:
    @drawbar.hookimpl
    def on_step_end(self, run):
        if run.step == 2:
            helper = wandb.setup().assert_service()._proc._process
            helper.kill()
            helper.wait()

class Flood:
    @drawbar.hookimpl
    def on_step_end(self, run):
        for number in range(300):
            run.record(f"{'long' * 48}/{number}", number)
"""


def start_with(hook, *options):
    """In a new interpreter, since the client also waits in an exit handler."""
    Path("hooks.py").write_text(HOOKS)
    return Command("run", TOY, f"callbacks.extra=hooks:{hook}", *options, env={"PYTHONPATH": "."}, fresh=True)


def test_the_death_of_the_clients_helper_process_does_not_stop_training():
    with start_with("Killer", "callbacks.wandb={}") as job:
        assert job.wait().code == 0
    assert job.err.count("W&B could not log metrics") == 1
    assert "Finished" in job.out


def test_an_outage_that_fills_the_clients_queues_holds_up_neither_training_nor_the_exit(server):
    options = "callbacks.wandb.settings={finish_timeout: 1}", "callbacks.faults={step: 1, where: pause}"
    training = "training={num_train_steps: 400, train_log_every_n: 1, eval_every_n: 400, checkpoint_every_n: 400}"
    with start_with("Flood", *options, training) as job:
        wait_until(Path("paused").exists)
        server.hang()
        Path("paused").unlink()
        assert job.wait().code == 0
    assert "The server did not take all rows in time. To upload the run later" in job.err
    assert "Traceback" not in job.err
    assert [row["step"] for row in logs()[0].rows] == [row["step"] for row in read_metrics("run")]
