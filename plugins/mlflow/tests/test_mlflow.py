import shutil
import signal
from pathlib import Path

import PIL.Image
import pytest
import torch
from click.testing import CliRunner
from mlflow import MlflowClient

import drawbar
import tiny
from contracts import assert_offers_only
from drawbar import testing
from drawbar_mlflow.command import mlflow
from harness import read_metrics
from mlflow_server import QUIET, Server, unused_url

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    yield server
    server.signal(signal.SIGKILL)


@pytest.fixture(autouse=True)
def _environment(server, tmp_path, monkeypatch):
    for name, value in (QUIET | {"MLFLOW_TRACKING_URI": server.url, "MLFLOW_EXPERIMENT_NAME": tmp_path.name}).items():
        monkeypatch.setenv(name, value)


def trainer(options=(), others=(), save_dir="run", **keys):
    training = {"save_dir": save_dir, "train_log_every_n": 1, "checkpoint_every_n": 4}
    return tiny.trainer(8, training, callbacks={"mlflow": dict(options), **dict(others)}, **keys)


def runs():
    client = MlflowClient()
    return client.search_runs([client.get_experiment_by_name(Path.cwd().name).experiment_id], order_by=["start_time"])


def curve(run, name="train/loss"):
    return [(each.step, each.value) for each in MlflowClient().get_metric_history(run.info.run_id, name)]


def logged():
    return [(row["step"], row["train/loss"]) for row in read_metrics("run")]


def test_one_run_has_each_step_once_over_a_stop_and_a_crash():
    def crash(run):
        if run.step == 7:
            raise ZeroDivisionError

    trainer().fit(stop_after=2)
    assert runs()[0].info.status == "KILLED"
    with pytest.raises(ZeroDivisionError):
        trainer(others={"crash": tiny.on("on_step_end", crash)}).fit()
    assert runs()[0].info.status == "FAILED"
    trainer().fit()
    (run,) = runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert curve(run) == logged()


def test_parameters_changes_and_artifacts_arrive_without_secrets(tmp_path):
    def publish(run):
        run.publish(drawbar.Image("../grid", torch.ones(3, 2, 5)))
        run.record("../odd (name)", 1.0)

    keys = {"others": {"publish": tiny.on("on_step_end", publish)}, "vars": {"password": "hunter2222"}}
    trainer(optimizer={"use": "sgd", "lr": 0.1}, **keys).fit(stop_after=1)
    trainer(optimizer={"use": "sgd", "lr": 0.2}, **keys).fit(stop_after=2, accept_changes=True)
    (run,) = runs()
    assert (run.data.params["optimizer.lr"], run.data.tags["changed.optimizer.lr"]) == ("0.1", "0.2")
    assert any("odd _name_" in name for name in run.data.metrics)
    folder = Path(MlflowClient().download_artifacts(run.info.run_id, "", str(tmp_path)))
    assert [PIL.Image.open(path).size for path in folder.glob("_../grid/*.png")] == [(5, 2)] * 2
    assert "password: '***'" in (folder / "config.yaml").read_text()
    assert "hunter" not in str(run.to_dictionary())


def test_a_copy_and_a_fresh_start_are_runs_of_their_own():
    trainer().fit(stop_after=2)
    shutil.copytree("run", "copy")
    trainer(save_dir="copy").fit(stop_after=3)
    trainer().fit(fresh=True, stop_after=1)
    assert [len(curve(run)) for run in runs()] == [2, 3, 1]


def test_training_does_not_wait_for_a_server_that_hangs(server):
    """The server answers again only once training has ended."""
    server.signal(signal.SIGSTOP)
    trainer(others={"wake": tiny.on("on_train_end", lambda: server.signal(signal.SIGCONT))}).fit()
    assert curve(runs()[0]) == logged()


def test_a_resume_or_the_command_sends_what_an_absent_server_missed(server, caplog, capfd):
    away = unused_url().replace("//", "//me:hunter2222@")
    offline = {"tracking_uri": away, "timeout_in_s": 0.5}
    assert trainer(offline).fit(stop_after=3).step == 3
    assert "`drawbar mlflow SAVE_DIR` sends the rest" in caplog.text
    trainer({"tracking_uri": server.url.replace("//", "//me:hunter2222@")}).fit(stop_after=5)
    assert curve(runs()[0]) == logged()
    assert "hunter" not in caplog.text + "".join(capfd.readouterr())
    assert trainer(offline).fit().finished
    assert CliRunner().invoke(mlflow, ["run"]).exit_code == 0
    (run,) = runs()
    assert (curve(run), run.info.status) == (logged(), "FINISHED")


def test_the_contract():
    assert_offers_only("drawbar-mlflow", callbacks=["mlflow"], commands=["mlflow"])
    testing.check_callback("mlflow", ranks=1, ignore=["_uploader*"])
