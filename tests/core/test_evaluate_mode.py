"""`--mode evaluate` and `Trainer.evaluate`, against sums done by hand."""

import json
import shutil
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

import drawbar
import harness
import scoring_recipe as recipe
import tiny
from drawbar.rundir.eval_log import EvalLog
from harness import read_metrics
from scoring_recipe import files_of, loss_by_hand, model_at, write_config

NO_TRAINING = ["train_data={use: not_installed}", "optimizer={use: not_installed}", "callbacks=null"]


@pytest.fixture
def trained():
    drawbar.from_config(write_config(training={"keep_best": {"metric": "eval/dev/loss", "mode": "max"}})).fit()


def evaluate(*overrides, **options):
    return drawbar.from_config("job.yaml", [*NO_TRAINING, *overrides]).evaluate(**options)


def live(**keys):
    defaults = {"model": recipe.net(), "loss": recipe.loss, "validation_data": {"dev": recipe.rows(37, 1)}}
    return drawbar.Trainer(**defaults | keys | {"training": {"save_dir": "run", **keys.get("training", {})}})


@pytest.mark.parametrize(
    ("checkpoint", "step"), [(None, 12), (8, 8), ("8", 8), ("best", 4), (Path("run/checkpoints/step-000000004"), 4)]
)
def test_the_chosen_checkpoint_is_scored_on_every_set_and_logged_at_its_step(trained, checkpoint, step):
    metrics = evaluate(checkpoint=checkpoint)
    for name in ("dev", "test"):
        assert metrics[f"eval/{name}/loss"] == pytest.approx(loss_by_hand(model_at(step), name))
        assert metrics[f"eval/{name}/samples"] == recipe.SIZES[name]
    assert read_metrics("run/eval") == [r for r in read_metrics("run") if r["step"] == step and "train/loss" not in r]


def test_only_eval_is_written_and_the_best_stays_the_trainers(trained):
    before = files_of("run")
    evaluate("training.checkpoint_max_to_keep=1", checkpoint=8)
    assert {name: content for name, content in files_of("run").items() if not name.startswith("eval/")} == before


def test_named_weights_need_no_component_and_are_logged_apart(trained):
    evaluate(sets="dev")
    metrics = evaluate(weights="half", sets="dev")
    assert metrics["eval/dev@half/loss"] == pytest.approx(loss_by_hand(model_at(12, half=True), "dev"))
    assert [list(row)[1] for row in read_metrics("run/eval")] == ["eval/dev/loss", "eval/dev@half/loss"]


def test_a_set_that_names_weights_gets_them_and_the_next_does_not(trained):
    metrics = evaluate("validation_data.dev.weights=half")
    assert metrics["eval/dev/loss"] == pytest.approx(loss_by_hand(model_at(12, half=True), "dev"))
    assert metrics["eval/test/loss"] == pytest.approx(loss_by_hand(model_at(12), "test"))


def test_a_set_that_is_not_chosen_is_not_opened(trained):
    metrics = evaluate("validation_data.dev={use: tensors, path: missing.npz}", sets=["test"])
    assert list(metrics) == ["eval/test/loss", "eval/test/samples"]


def test_evaluating_again_replaces_a_row_and_a_partial_evaluation_does_not(trained):
    for overrides, step in [((), 12), ((), 4), ((), 12), (["training.num_eval_steps=2"], 12)]:
        evaluate(*overrides, checkpoint=step, sets="dev")
    rows = read_metrics("run/eval")
    assert [(row["step"], row["eval/dev/samples"]) for row in rows] == [(4, 37), (12, 37), (12, 16)]
    assert rows[2]["eval/dev/loss"] == pytest.approx(loss_by_hand(model_at(12), "dev", first=16))


@pytest.mark.parametrize("change", ["validation_data.dev.seed=9", "model.slope=0.5"])
def test_metrics_of_other_data_or_another_model_replace_no_row(trained, change):
    first, second = evaluate(sets="dev"), evaluate(change, sets="dev", watch=True, accept_changes=True)
    assert first != second
    assert read_metrics("run/eval") == [{"step": 12} | first, {"step": 12} | second]


def test_an_evaluation_that_timed_out_does_not_replace_a_complete_one(trained, caplog):
    complete = evaluate(sets="dev")
    assert evaluate("training.eval_timeout_in_s=1e-9", sets="dev")["eval/dev/incomplete"]
    assert read_metrics("run/eval") == [{"step": 12} | complete]
    assert "keeps the complete metrics" in caplog.text


def test_two_jobs_that_log_at_once_lose_no_row(monkeypatch):
    first, second = (EvalLog(drawbar.Location("run")) for _ in range(2))
    write = drawbar.Location.write

    def let_the_second_overtake(location, content):
        if location.name == "metrics.jsonl":
            monkeypatch.setattr(drawbar.Location, "write", write)
            second.add(2, "b", {}, {"eval/b/loss": 2.0})
        write(location, content)

    monkeypatch.setattr(drawbar.Location, "write", let_the_second_overtake)
    first.add(1, "a", {}, {"eval/a/loss": 1.0})
    assert read_metrics("run/eval") == [{"step": 1, "eval/a/loss": 1.0}, {"step": 2, "eval/b/loss": 2.0}]


def test_loggers_get_the_rows_and_artifacts_and_hooks_get_the_stored_weights(trained):
    seen = []

    class Logger:
        @drawbar.hookimpl
        def on_eval(self, run):
            with run.weights("half") as model:
                run.publish(drawbar.Text("bias", repr(model[0].bias.tolist())))

        @drawbar.hookimpl
        def on_metrics(self, run, step, metrics):
            seen.append((run.mode, run.optimizer, step, metrics))

        @drawbar.hookimpl
        def on_artifact(self, run, artifact):
            seen.append((run.step, artifact.text))

    metrics = live(callbacks=[Logger()], training={"artifact_mirror": "copy"}).evaluate(checkpoint=8)
    bias = repr(model_at(8, half=True)[0].bias.tolist())
    assert seen == [("evaluate", None, 8, metrics), (8, bias)]
    for folder in ("run", "copy"):
        assert Path(folder, "eval/artifacts/bias/step-000000008.txt").read_text() == bias


def test_a_loss_with_state_gives_the_metric_of_training():
    class Growing:
        factor = 1

        def __call__(self, model, batch):
            self.factor += model.training
            return recipe.loss(model, batch) * self.factor

        def state_dict(self):
            return {"factor": self.factor}

        def load_state_dict(self, state):
            self.factor = state["factor"]

    fitted = live(loss=Growing(), train_data=recipe.rows(64, 0), training={"num_train_steps": 3}).fit()
    assert live(loss=Growing()).evaluate()["eval/dev/loss"] == fitted.metrics["eval/dev/loss"]


def test_progress_lines_and_a_timeout(trained, caplog, capsys):
    caplog.set_level("INFO")
    evaluate("training.eval_log_every_n=2", sets="dev")
    assert [m for m in caplog.messages if "done" in m] == [f"Evaluating 'dev': {n} batches done" for n in (2, 4)]
    metrics = evaluate("training.eval_timeout_in_s=1e-9", sets="dev")
    assert (metrics["eval/dev/incomplete"], metrics["eval/dev/samples"]) == (1, 8)
    assert capsys.readouterr().out.split()[-2:] == ["incomplete", "yes"]


def test_an_evaluation_that_timed_out_never_counts_for_keep_best():
    def slow_at_the_end(run):
        time.sleep(1.1 * (run.step == 6 and run.sample_keys[0] == 0))

    training = {"num_train_steps": 6, "global_batch_size": 8, "eval_every_n": 2, "eval_timeout_in_s": 1}
    training |= {"keep_best": {"metric": "eval/dev/samples", "mode": "min"}, "checkpoint_max_to_keep": 1}
    live(train_data=recipe.rows(64, 0), callbacks=[tiny.on("on_eval_batch", slow_at_the_end)], training=training).fit()
    assert read_metrics("run")[-1]["eval/dev/incomplete"] == 1
    assert harness.checkpoint_steps("run") == [2, 6]


def test_the_newest_is_chosen_again_if_it_is_pruned_while_the_model_is_built(trained):
    shutil.move("run/checkpoints/step-000000012", "later")

    def trainer_goes_on(model):
        shutil.move("later", "run/checkpoints/step-000000012")
        shutil.rmtree("run/checkpoints/step-000000008")

    metrics = live(callbacks=[tiny.on("on_model_built", trainer_goes_on)]).evaluate()
    assert metrics["eval/dev/loss"] == pytest.approx(loss_by_hand(model_at(12), "dev"))


def test_without_a_checkpoint_a_live_model_is_scored_and_a_built_one_only_on_request():
    model = recipe.net().requires_grad_(False)
    assert live(model=model).evaluate()["eval/dev/loss"] == pytest.approx(loss_by_hand(model, "dev"))
    write_config()
    with pytest.raises(drawbar.CheckpointError, match="there is no checkpoint in run"):
        evaluate()
    trainer = drawbar.from_config("job.yaml")
    metrics = trainer.evaluate(checkpoint="none")
    with torch.no_grad():
        assert metrics["eval/dev/loss"] == pytest.approx(loss_by_hand(trainer.model, "dev"))


def test_an_exported_file_is_scored(trained):
    safetensors.torch.save_file(model_at(4).state_dict(), "four.safetensors")
    metrics = evaluate(checkpoint="four.safetensors")
    assert metrics["eval/dev/loss"] == pytest.approx(loss_by_hand(model_at(4), "dev"))


def test_a_model_with_other_options_or_shapes_is_refused(trained, caplog):
    with pytest.raises(drawbar.CheckpointError, match=r"model\.slope: 0\.1 -> 0\.5"):
        evaluate("model.slope=0.5")
    evaluate("model.slope=0.5", accept_changes=True)
    assert "model.slope: 0.1 -> 0.5" in caplog.text
    with pytest.raises(drawbar.CheckpointError, match=r"does not fit the model.*0\.weight[^`]*$"):
        live(model=torch.nn.Linear(3, 2)).evaluate()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ([], {"sets": ["dve"]}, "there is no set 'dve'. Did you mean 'dev'"),
        ([], {"weights": "hlaf"}, "no weights named 'hlaf'. Did you mean 'half'"),
        ([], {"weights": "half", "checkpoint": "none"}, "has no weights named 'half'"),
        ([], {"checkpoint": 5}, "has no checkpoint of step 5. It has: 12, 8, 4"),
        ([], {"checkpoint": "nowhere"}, "there is no checkpoint in nowhere"),
        ([], {"checkpoint": 4, "watch": True}, "checkpoint: cannot be given with watch=True"),
        (["validation_data=null"], {}, "validation_data: is required"),
        (["loss=null"], {}, "loss: is required"),
    ],
)
def test_mistakes_are_named_and_write_nothing(trained, overrides, options, message):
    with pytest.raises(drawbar.DrawbarError, match=message) as raised:
        evaluate(*overrides, **options)
    assert raised.value.exit_code == 2
    assert not Path("run/eval").exists()


def test_a_set_of_which_nothing_is_left_is_an_error():
    with pytest.raises(drawbar.DataError, match="validation_data: every sample that was tried is dropped"):
        live(validation_data=drawbar.Data(recipe.rows(9, 1), map=lambda sample: None)).evaluate()


def test_a_metric_in_the_manner_of_torchmetrics_is_refused_before_training():
    class Foreign:
        def reset(self): ...
        def update(self, predictions, targets): ...
        def compute(self): ...

    trainer = live(train_data=recipe.rows(8, 0), metrics={"main": {"f1": Foreign()}}, training={"num_train_steps": 1})
    with pytest.raises(drawbar.ConfigError, match=r"metrics\.main\.f1: Foreign\.compute must take .*use: torchmetrics"):
        trainer.fit()
    assert not Path("run/checkpoints").exists()


def test_a_metrics_complaint_gets_its_path(trained):
    class Picky:
        reset = compute = print

        def update(self, batch, result):
            raise drawbar.ConfigError("there is no such field", "stratum")

    with pytest.raises(drawbar.ConfigError, match=r"^metrics\.b\.auc\.stratum: there is no"):
        live(metrics={"a": {"auc": Picky()}, "b": {"auc": Picky()}}, which_metrics="b").evaluate()


@pytest.mark.slow
def test_the_command_prints_a_table_and_refuses_options_of_other_modes(trained):
    out = harness.drawbar("run", "job.yaml", "--mode", "evaluate", "--checkpoint", 8, "--weights", "half").out
    losses = [f"{loss_by_hand(model_at(8, half=True), name):.4g}" for name in ("dev", "test")]
    table = [["dev@half", "test@half"], ["loss", *losses], ["samples", "37", "21"]]
    assert [line.split() for line in out.splitlines()[1:]] == table
    (result, _) = sorted(Path("run/eval/results").iterdir())
    assert json.loads(result.read_text())["checkpoint"] == "run/checkpoints/step-000000008"
    assert "--watch: is for --mode evaluate, not train" in harness.drawbar("run", "job.yaml", "--watch", code=2).err
