import math
import signal
from pathlib import Path

import pytest
import torch

import drawbar
import harness
from drawbar_mixers import Adaptive


def trainer(scores, mixer, sources="ab", **training):
    """Each validation set gives its `scores` in turn, one every 4 steps."""

    def evaluation(values):
        values = iter(values)
        return {"evaluate": lambda model: {"loss": next(values)}}

    defaults = {"save_dir": "run", "num_train_steps": 11, "global_batch_size": 100, "train_log_every_n": 1}
    return drawbar.Trainer(
        model=torch.nn.Linear(1, 1),
        loss=lambda model, batch: model.weight.sum(),
        train_data={name: drawbar.TensorSource(torch.zeros(5)) for name in sources},
        validation_data={name: evaluation([*values, 1.0]) for name, values in scores.items()},
        mixer=mixer,
        training=defaults | {"eval_every_n": 4} | training,
    )


def served(source):
    """Of each step's 100 samples."""
    rows = [row for row in harness.read_metrics("run") if "train/loss" in row]
    counts = torch.tensor([0, *(row[f"train/source/{source}/samples"] for row in rows)]).diff().tolist()
    assert counts == pytest.approx([100 * row[f"train/source/{source}/share"] for row in rows], abs=1)
    return counts


@pytest.mark.parametrize("lag", [1, 2, 5])
def test_an_evaluation_applies_after_exactly_the_lag(lag):
    trainer({"a": [3, 1], "b": [1, 4]}, Adaptive(per="sample", floor=0, lag=lag)).fit()
    assert served("a") == ([50] * (4 + lag) + [75] * 4 + [20] * 4)[:11]


@pytest.mark.parametrize(
    ("options", "scores", "expected"),
    [
        ({"weights": {"a": 1, "b": 3}, "floor": 0}, (3, 1), 50),
        ({"power": 2, "floor": 0}, (3, 1), 90),
        ({"power": -1, "floor": 0}, (3, 1), 25),
        ({"power": -1, "floor": 0}, (0, 1), 100),
        ({"power": 500, "floor": 0}, (1e9, 1e8), 100),
        ({}, (0, 1), 5),
        ({}, (0, 0), 50),
        ({"weights": {"a": 0, "b": 1}}, (9, 1), 0),
    ],
)
def test_shares_follow_the_metric(options, scores, expected):
    trainer({"a": scores[:1], "b": scores[1:]}, Adaptive(per="sample", lag=1, **options), num_train_steps=6).fit()
    assert served("a")[-1] == expected


def test_a_source_without_a_set_keeps_its_share():
    mixer = Adaptive(per="sample", lag=1, floor=0, weights={"a": 2, "b": 2, "c": 1}, sets={"a": "x", "b": "y"})
    trainer({"x": [3], "y": [1], "c": [50]}, mixer, "abc", num_train_steps=6).fit()
    assert [served(name)[-1] for name in "abc"] == [60, 20, 20]


def test_a_score_that_is_not_finite_leaves_the_last_one_in_force(caplog):
    trainer({"a": [3, math.nan], "b": [1, 2]}, Adaptive(per="sample", lag=1, floor=0)).fit()
    assert served("a")[-3:] == [75, 60, 60]
    assert "eval/a/loss is incomplete or not finite" in caplog.text


def test_an_evaluation_that_timed_out_is_ignored(project):
    metrics = project("{use: adaptive, lag: 1}").fit("training.eval_timeout_in_s=1e-9").metrics
    assert (metrics["eval/a/incomplete"], metrics["train/source/a/share"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ({"a": [1]}, {}, "mixer.sets.b: there is no validation set 'b'"),
        ({}, {}, "mixer.sets.a: there is no validation set 'a'"),
        ({"a": [1], "dev": [1]}, {"sets": {"a": "a", "b": "devv"}}, "mixer.sets.b: .* Did you mean 'dev'"),
        ({"a": [1], "b": [1]}, {"metric": "los"}, "mixer.metric: .* gives no 'los'. Did you mean 'loss'"),
        ({"a": [1], "b": [-2]}, {}, "mixer.metric: eval/b/loss is -2, but must not be negative"),
    ],
)
def test_a_metric_that_cannot_be_used_is_named(scores, options, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        trainer(scores, Adaptive(**options)).fit()


def test_samples_refuses_steps_that_are_not_yet_decided(project):
    project, foreseen = project("{use: adaptive, lag: 3, per: sample}"), {}
    for done in (0, 9, 10):
        if done:
            project.fit(stop_after=done)
        foreseen[done + 3] = project.listed(done + 3)
        for step in (done + 4, 10**6):
            refused = project.command("samples", "--step", step)
            assert (refused.exit_code, refused.stdout) == (2, "")
            assert f"has not decided on step {step} yet" in refused.stderr
    assert project.fit().metrics["train/source/b/share"] > 0.7, "the noisy source should have gained"
    assert foreseen == {step: project.trace()[step] for step in foreseen}


def test_a_raised_budget_gives_the_samples_of_an_unbroken_run(project):
    project = project("{use: adaptive, lag: 1, per: sample}")
    project.fit("training.num_train_steps=2")
    project.fit()
    project.fit("training.save_dir=unbroken")
    assert project.trace() == project.trace("unbroken")


def test_a_new_source_keeps_its_starting_share_until_it_is_scored(project):
    project = project("{use: adaptive, lag: 1}")
    project.fit(stop_after=7)
    new = [f"{key}.c={{use: 'mixed_recipe:points', size: 7}}" for key in ("train_data", "validation_data")]
    project.fit(*new, "training.train_log_every_n=1", accept_changes=True)
    rows = {row["step"]: row for row in harness.read_metrics("run") if "train/loss" in row}
    assert rows[11]["train/source/c/share"] == pytest.approx(1 / 3)
    assert rows[11]["train/source/b/share"] > 0.4
    assert rows[12]["train/source/c/share"] < 0.3


def test_changed_options_start_from_the_starting_weights(project):
    project = project("{use: adaptive, lag: 1}")
    assert project.fit(stop_after=16).metrics["train/source/b/share"] > 0.7
    assert project.fit("mixer.power=2", accept_changes=True, stop_after=20).metrics["train/source/b/share"] == 0.5


@pytest.mark.slow
def test_a_signal_between_two_validation_sets_loses_nothing(project):
    project = project("{use: adaptive, lag: 1, per: sample}")
    Path("signaller.py").write_text(
        "import os, signal, drawbar\n"
        "class Signal:\n"
        "    @drawbar.hookimpl\n"
        "    def on_eval(self, run, name):\n"
        "        if (run.step, name) == (10, 'a'):\n"
        "            os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    harness.drawbar("run", "config.yaml", "callbacks.signal=signaller:Signal", code=128 + signal.SIGTERM)
    assert "eval/a/loss" in harness.read_metrics("run")[-1]
    project.fit()
    project.fit("training.save_dir=unbroken")
    harness.assert_same_run("run", "unbroken")


def test_state_of_a_later_format_is_refused():
    with pytest.raises(drawbar.CheckpointError, match="Upgrade drawbar-mixers"):
        Adaptive().load_state_dict({"format": 2})
