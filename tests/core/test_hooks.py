import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import drawbar
import tiny
from drawbar.train import hookspecs as spec
from harness import assert_same_run, checkpoint_steps, read_metrics

HOOKS = [name for name in vars(spec) if name.startswith("on_")]


def dev(size=5):
    return {"dev": drawbar.TensorSource(tiny.tensors(size, seed=1))}


def recorder(calls, hooks=HOOKS, label=None):
    def method(hook):
        return drawbar.hookimpl(lambda self, **arguments: calls.append((label or hook, arguments)))

    return type("Recorder", (), {hook: method(hook) for hook in hooks})()


def test_every_hook_fires_in_its_place_with_its_arguments():
    calls = []
    publish = tiny.on("on_step_end", lambda run: run.publish(drawbar.Text("note", "hello")))
    training = {"gradient_accumulation": 2, "save_dir": "run", "global_batch_size": 48}
    tiny.trainer(1, training, validation_data=dev(), callbacks=[recorder(calls), publish]).fit()
    assert [(hook.removeprefix("on_"), *arguments) for hook, arguments in calls] == [
        ("model_built", "model", "restoring"),
        ("train_start", "run"),
        ("step_start", "run"),
        *[("batch_end", "run", "batch", "result")] * 2,
        ("before_optimizer_step", "run"),
        ("gradient_norm", "run", "groups", "loss", "grad_norm"),
        ("step_end", "run"),
        ("epoch_end", "run", "epoch"),
        ("artifact", "run", "artifact"),
        ("before_metrics", "run"),
        ("metrics", "run", "step", "metrics", "weights"),
        ("eval_start", "run", "name"),
        *[("eval_batch", "run", "name", "batch", "result")] * 2,
        ("eval", "run", "name", "metrics"),
        ("metrics", "run", "step", "metrics", "weights"),
        ("checkpoint", "run", "step", "path"),
        ("train_end", "run", "error"),
        ("job_end", "run", "error"),
    ]
    last = dict(calls)
    assert {hook for hook, _ in calls} == set(HOOKS)
    assert Path(last["on_checkpoint"]["path"], "manifest.json").exists()
    assert last["on_eval"]["metrics"]["loss"] == read_metrics("run")[-1]["eval/dev/loss"]
    assert last["on_train_end"]["error"] is None


def test_callbacks_run_in_config_order():
    calls = []
    tiny.trainer(1, callbacks={name: recorder(calls, ["on_step_end"], name) for name in "bca"}).fit()
    assert [name for name, _ in calls] == ["b", "c", "a"]


def test_the_run_view():
    views = []

    def look(run):
        views.append(
            (run.step, run.total_steps, run.rank, run.world_size, run.mode, run.save_dir, run.resumed, run.source)
        )
        assert (run.model, run.loss, run.device.type) == (trainer.model, tiny.masked_loss, "cpu")
        assert isinstance(run.optimizer, torch.optim.AdamW)
        assert run.config.training.global_batch_size == len(run.sample_keys) == 12
        assert 0 <= run.timings.data_wait <= run.timings.step <= run.timings.elapsed
        assert run.outcome.loss > 0
        assert run.gather({"a": torch.ones(2)})[0]["a"].tolist() == [1, 1]

    trainer = tiny.trainer(2, {"save_dir": "run", "device": "cpu"}, callbacks=[tiny.on("on_step_end", look)])
    trainer.fit(stop_after=1)
    trainer.fit()
    assert views == [(1, 2, 0, 1, "train", "run", False, "main"), (2, 2, 0, 1, "train", "run", True, "main")]


def test_on_model_built_comes_before_the_optimizer_and_the_restore():
    def adapt(model):
        model.requires_grad_(False)
        model.append(nn.Linear(2, 2).double())

    unbroken = tiny.trainer(callbacks=[tiny.on("on_model_built", adapt)])
    unbroken.fit()
    for stop_after in (3, None):
        trainer = tiny.trainer(training={"save_dir": "run"}, callbacks=[tiny.on("on_model_built", adapt)])
        trainer.fit(stop_after=stop_after)
    tiny.assert_same_weights(trainer.model, unbroken.model)
    tiny.assert_same_weights(trainer.model[:3], tiny.network())


@pytest.mark.parametrize(
    "hook", [hook for hook in HOOKS if hook not in ("on_model_built", "on_artifact", "on_job_end")]
)
def test_a_callback_that_raises_is_named_and_the_others_hear_the_end(hook):
    calls = []
    callbacks = {"broken": tiny.on(hook, lambda: 1 / 0), "other": recorder(calls, ["on_train_end"])}
    with pytest.raises(ZeroDivisionError) as caught:
        tiny.trainer(4, validation_data=dev(), callbacks=callbacks).fit()
    assert caught.value.__notes__ == [f"Raised by callbacks.broken in {hook}."]
    assert [arguments["error"] for _, arguments in calls] == [None if hook == "on_train_end" else caught.value]


def test_a_second_failure_at_the_end_does_not_hide_the_first(caplog):
    callbacks = {"a": tiny.on("on_step_end", lambda: 1 / 0), "b": tiny.on("on_train_end", lambda: [][0])}
    with pytest.raises(ZeroDivisionError):
        tiny.trainer(callbacks=callbacks).fit()
    assert "callbacks.b" in caplog.text


class Undecorated:
    def on_step_end(self, run): ...


class MisspeltAndUndecorated:
    def on_step_ends(self, run): ...


class HalfStateful:
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (tiny.on("on_step_ned", lambda run: None), "on_step_ned is not a hook. Did you mean 'on_step_end'"),
        (tiny.on("on_step_end", lambda trainer: None), "no argument 'trainer'. It offers: run"),
        (Undecorated(), "Put @drawbar.hookimpl above it"),
        (MisspeltAndUndecorated(), "Did you mean 'on_step_end'"),
        (Undecorated, "Give an instance"),
        (object(), "implements no hook"),
        (HalfStateful(), "no load_state_dict"),
    ],
)
def test_a_hook_that_would_be_silent_is_an_error_at_the_start(callback, message, tmp_path):
    with pytest.raises(drawbar.ConfigError, match=f"^callbacks.mine: .*{message}"):
        tiny.trainer(callbacks={"mine": callback}).fit()
    assert not list(tmp_path.glob("run*"))


def test_an_argument_with_a_default_is_passed():
    errors = []
    tiny.trainer(1, callbacks=[tiny.on("on_train_end", lambda error="unset": errors.append(error))]).fit()
    assert errors == [None]


def test_any_component_may_listen():
    class Listening:
        steps = 0

        def __call__(self, model, batch):
            return tiny.masked_loss(model, batch)

        @drawbar.hookimpl
        def on_step_end(self):
            self.steps += 1

    tiny.trainer(3, loss=(loss := Listening())).fit()
    assert loss.steps == 3


def test_recorded_values_are_weighted_means_over_the_window():
    def record(run):
        run.record("mean", torch.tensor(run.step**2.0), weight=run.step)
        run.record("nothing", 0, weight=0)

    callbacks = [tiny.on("on_step_end", record), tiny.on("on_eval", lambda run, name: run.record(f"{name}/seen", 1))]
    tiny.trainer(4, {"train_log_every_n": 2, "save_dir": "run"}, callbacks=callbacks, validation_data=dev()).fit()
    first, second, evaluation = read_metrics("run")
    assert (first["mean"], second["mean"], evaluation["dev/seen"]) == (5 / 3, 25 / 7, 1)
    assert "nothing" not in first


def test_requests_act_at_the_end_of_their_step():
    def ask(run):
        {2: run.request_checkpoint, 4: run.request_stop}.get(run.step + 1, bool)()

    trainer = tiny.trainer(
        training={"save_dir": "run"}, validation_data=dev(), callbacks=[tiny.on("on_step_start", ask)]
    )
    result = trainer.fit()
    assert (result.step, result.finished, checkpoint_steps("run")) == (4, False, [2, 4])
    assert not Path("run/metrics.jsonl").exists()
    assert trainer.fit().step == 8


def test_a_hook_may_finish_the_run_until_the_budget_changes():
    def run_with(steps):
        finish = tiny.on("on_eval", lambda run: run.step == 3 and run.request_stop(finish=True))
        return tiny.trainer(
            steps, {"eval_every_n": 3, "save_dir": "run"}, validation_data=dev(), callbacks=[finish]
        ).fit()

    assert [(result.step, result.finished) for result in map(run_with, [8, 8])] == [(3, True)] * 2
    assert [row["step"] for row in read_metrics("run")] == [3, 3]
    assert run_with(9).step == 9


def test_what_occasional_hooks_draw_does_not_reach_training():
    def draw():
        torch.rand(1), np.random.rand(), random.random()

    def train(hooks):
        model = nn.Sequential(tiny.network(), nn.Dropout(0.5))
        training = dict.fromkeys(["train_log_every_n", "eval_every_n", "checkpoint_every_n"], 2)
        tiny.trainer(
            training=training, model=model, validation_data=dev(), callbacks=[tiny.on(h, draw) for h in hooks]
        ).fit()
        return model

    tiny.assert_same_weights(
        train(["on_train_start", "on_metrics", "on_eval_start", "on_eval_batch", "on_eval", "on_checkpoint"]), train([])
    )


def test_artifacts_are_written_stay_inside_and_are_taken_back():
    def publish(run):
        run.publish(drawbar.Text("../../notes", f"=step {run.step} é"))
        run.publish(drawbar.Table("a/b", ["name", "value"], [["=1+1", torch.tensor(0.5)], ["x", float("nan")]]))
        if run.step == 3 and not run.resumed:
            run.publish(drawbar.Image("lost", torch.zeros(3, 2, 2)))
        if run.step == 4 and not run.resumed:
            raise RuntimeError

    trainer = tiny.trainer(4, {"save_dir": "run", "checkpoint_every_n": 2}, callbacks=[tiny.on("on_step_end", publish)])
    with pytest.raises(RuntimeError):
        trainer.fit()
    assert list(Path("run/artifacts/lost").iterdir())
    trainer.fit()
    assert not list(Path("run/artifacts/lost").iterdir())
    assert Path("run/artifacts/_../_../notes/step-000000004.txt").read_text("utf-8") == "=step 4 é"
    table = json.loads(Path("run/artifacts/a/b/step-000000001.json").read_text())
    assert table == {"columns": ["name", "value"], "rows": [["=1+1", 0.5], ["x", None]]}


def test_the_mirror_follows_artifacts_and_config_and_never_fails_the_run(caplog):
    def content(folder):
        files = [Path(folder, "config.yaml"), *Path(folder, "artifacts").rglob("*.txt")]
        return {file.relative_to(folder): file.read_text() for file in files}

    def publish(run):
        run.publish(drawbar.Text("late" if run.step == 5 and not Path("failed").exists() else "note", str(run.step)))
        if run.step == 6 and not Path("failed").exists():
            Path("failed").touch()
            raise RuntimeError

    training = {"save_dir": "run", "checkpoint_every_n": 2, "artifact_mirror": "mirror"}
    trainer = tiny.trainer(7, training, callbacks=[tiny.on("on_step_end", publish)])
    Path("mirror").write_text("in the way")
    trainer.fit(stop_after=2)
    assert "Could not copy artifacts/note/step-000000001.txt" in caplog.text
    Path("mirror").unlink()
    with pytest.raises(RuntimeError):
        trainer.fit()
    assert Path("mirror/artifacts/late/step-000000005.txt").exists()
    trainer.fit()
    assert content("mirror") == content("run")
    assert len(content("mirror")) == 8


def test_a_model_that_a_hook_left_in_eval_mode_trains_in_train_mode():
    def train(callbacks):
        model = nn.Sequential(tiny.network(), nn.Dropout(0.5))
        tiny.trainer(model=model, callbacks=callbacks).fit()
        return model

    tiny.assert_same_weights(train([tiny.on("on_step_end", lambda run: run.model.eval())]), train([]))


def test_the_end_can_be_told_from_a_pause():
    ends = []
    trainer = tiny.trainer(callbacks=[tiny.on("on_train_end", lambda run: ends.append(run.finished))])
    for stop_after in (3, None, None):
        trainer.fit(stop_after=stop_after)
    assert ends == [False, True]


@pytest.mark.parametrize("last_step", [8, 3], ids=["at its budget", "early"])
@pytest.mark.parametrize("failure", [ConnectionError, KeyboardInterrupt])
def test_a_rerun_makes_good_an_ending_that_failed(failure, last_step):
    ends, failures = [], [failure]

    def upload(run):
        if failures:
            raise failures.pop()
        ends.append((run.step, run.finished))
        run.publish(drawbar.Text("receipt", "uploaded"))

    def fit(save_dir):
        stop = tiny.on("on_step_end", lambda run: run.step == last_step and run.request_stop(finish=True))
        callbacks = [stop, tiny.on("on_train_end", upload)]
        return tiny.trainer(8, {"save_dir": save_dir}, validation_data=dev(), callbacks=callbacks).fit()

    with pytest.raises(failure):
        fit("run")
    assert all(fit("run").finished for _ in range(2))
    assert ends == [(last_step, True)]
    fit("unbroken")
    assert_same_run("run", "unbroken")
    assert drawbar.Location("run").files() == drawbar.Location("unbroken").files()


def test_a_source_that_listens_is_refused_with_workers():
    class Curriculum(drawbar.TensorSource):
        @drawbar.hookimpl
        def on_step_end(self): ...

    assert tiny.trainer(train_data=Curriculum(tiny.tensors())).fit().finished
    with pytest.raises(drawbar.ConfigError, match="train_data: has on_step_end, but workers"):
        tiny.trainer(training={"num_workers": 1}, train_data=Curriculum(tiny.tensors())).fit()


def test_built_in_metrics_cannot_be_recorded_over():
    with pytest.raises(ValueError, match="train/loss"):
        tiny.trainer(callbacks=[tiny.on("on_step_end", lambda run: run.record("train/loss", 1))]).fit()


def test_a_hook_finds_the_sources_by_their_keys():
    seen, train, validation = {}, drawbar.TensorSource(tiny.tensors()), dev()
    watcher = tiny.on("on_train_start", lambda run: seen.update(run.sources))
    tiny.trainer(1, train_data={"main": train}, validation_data=validation, callbacks=[watcher]).fit()
    assert seen == {"train_data.main": train, "validation_data.dev": validation["dev"]}
