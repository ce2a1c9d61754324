"""Starting over, the history, dry runs, and how a trainer prints."""

import math
from pathlib import Path

import pytest
import torch

import drawbar
import tiny
from harness import assert_same_run, checkpoint_steps, read_metrics


def trainer(save_dir="run", steps=4, training=(), **keys):
    return tiny.trainer(steps, {"save_dir": save_dir, "train_log_every_n": 2, **dict(training)}, **keys)


def contents(folder):
    location = drawbar.Location(folder)
    return {name: (location / name).read() for name in location.files() if name not in (".lock", ".owner")}


@pytest.mark.parametrize("root", [".", "memory://fresh[1]"])
def test_each_old_run_is_kept_whole_and_the_new_one_is_as_a_first(root, tmp_path):
    run, quick = f"{root}/{tmp_path.name}", {"lock_lease_in_s": 0.5}
    trainer(run, 6, quick, optimizer={"use": "sgd"}).fit()
    drawbar.Location(f"{run}/notes [a].txt").write(b"mine")
    for number in (1, 2):
        before = contents(run)
        trainer(run, training=quick).fit(fresh=True)
        assert contents(f"{run}.old-{number}") == before
    trainer("first").fit()
    assert checkpoint_steps("first") == drawbar.StoredRun(run).checkpoints()
    assert [row["train/loss"] for row in trainer(run).history()] == [row["train/loss"] for row in read_metrics("first")]


@pytest.mark.slow
def test_a_run_in_a_bucket_is_moved_aside(bucket):
    trainer(f"{bucket}/run", 2, {"lock_lease_in_s": 2}).fit()
    before = contents(f"{bucket}/run")
    trainer(f"{bucket}/run", 1, {"lock_lease_in_s": 2}).fit(fresh=True)
    assert contents(f"{bucket}/run.old-1") == before
    assert checkpoint_steps(f"{bucket}/run") == [1]


def test_a_trainer_that_builds_its_model_starts_over_from_the_same_weights():
    same = trainer(model={"use": tiny.network})
    same.fit(fresh=True)
    assert not Path("run.old-1").exists()
    same.fit(fresh=True)
    assert_same_run("run", "run.old-1")


def test_a_trained_model_is_refused_until_it_is_reset():
    (first := trainer(model=(model := tiny.network()))).fit()
    for again in (first, trainer(model=model)):
        with pytest.raises(drawbar.ConfigError, match=r"fresh=True would not start over\. Create the model"):
            again.fit(fresh=True)
    assert not Path("run.old-1").exists()
    model.load_state_dict(tiny.network().state_dict())
    trainer(model=model).fit(fresh=True)
    assert_same_run("run", "run.old-1")


def test_an_optimizer_that_has_stepped_is_refused():
    optimizer = torch.optim.Adam((model := tiny.network()).parameters())
    trainer(model=model, optimizer=optimizer).fit()
    model.load_state_dict(tiny.network().state_dict())
    with pytest.raises(drawbar.ConfigError, match="optimizer: has the state that an earlier job left"):
        trainer(model=model, optimizer=optimizer).fit(fresh=True)


def test_a_second_fit_says_what_to_pass(capsys):
    trainer().fit()
    trainer().fit()
    assert "To start over, pass fresh=True." in capsys.readouterr().out
    with pytest.raises(drawbar.ConfigError, match=r"start over with fresh=True, or .* accept_changes=True"):
        trainer(optimizer={"use": "sgd"}).fit()


def test_data_in_the_folder_stays_and_a_start_from_the_old_run_is_refused():
    def rows(path):
        return drawbar.TensorSource(torch.load(path, weights_only=True))

    Path("run/data").mkdir(parents=True)
    torch.save(tiny.tensors(), "run/data/rows.pt")
    for fresh in (False, True):
        trainer(train_data={"use": rows, "path": "run/data/rows.pt"}).fit(fresh=fresh)
    assert_same_run("run", "run.old-1")
    with pytest.raises(drawbar.ConfigError, match="initial_checkpoint_dir: is in the run that"):
        trainer(training={"initial_checkpoint_dir": "run"}).fit(fresh=True)
    trainer(".").fit()
    with pytest.raises(drawbar.ConfigError, match="holds the working directory"):
        trainer(".").fit(fresh=True)


def test_a_running_job_is_not_moved():
    def intrude(run):
        with pytest.raises(drawbar.ConfigError, match="is in use"):
            trainer().fit(fresh=True)

    assert trainer(steps=1, callbacks=[tiny.on("on_step_end", intrude)]).fit().finished
    assert not Path("run.old-1").exists()


def test_a_requeued_job_starts_over_only_once(monkeypatch):
    trainer().fit()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "drawn for one launch")
    trainer().fit(fresh=True, stop_after=2)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "and for the next")
    trainer().fit(fresh=True)
    assert checkpoint_steps("run") == [2, 4]
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    trainer().fit(fresh=True)
    assert sorted(path.name for path in Path().glob("run*")) == ["run", "run.old-1", "run.old-2"]


def test_the_history_is_the_log_with_nan_for_undefined_values():
    run = trainer(training={"skip_steps": ["1-2"]})
    assert run.history() == []
    run.fit()
    first, second = run.history()
    assert math.isnan(first["train/loss"])
    assert second == read_metrics("run", timings=True)[1]


def test_a_dry_run_has_the_first_rows_and_leaves_nothing():
    class Logger:
        only_observes = True
        on_metrics = drawbar.hookimpl(lambda self: Path("logged").touch())

    run = trainer(model={"use": tiny.network}, callbacks=[Logger()])
    (row,) = run.dry_run(2)
    assert not list(Path().iterdir())
    run.fit()
    assert row["train/loss"] == read_metrics("run")[0]["train/loss"]


def test_a_trainer_and_its_result_print_readably():
    run = trainer(optimizer={"use": "sgd", "lr": 0.5})
    assert repr(run).splitlines()[2:] == [
        "  loss       tiny:masked_loss",
        "  optimizer  sgd, lr 0.5",
        "  budget     4 steps, batches of 12",
        "  save_dir   run",
    ]
    result = run.fit()
    assert repr(result).splitlines() == [
        "FitResult: finished at step 4",
        f"  train/loss  {result.metrics['train/loss']:.4g}",
        "  checkpoint  run/checkpoints/step-000000004",
    ]
