"""`--mode inference` and `Trainer.predict`."""

import io
import json
import os
import signal
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import drawbar
import harness
import scoring_recipe as recipe
from drawbar.inference.writers import JsonLines
from scoring_recipe import assert_scores, files_of, model_at, read_output, write_config

NO_TRAINING = ["train_data=null", "validation_data=null", "loss=null", "optimizer=not_installed", "callbacks=null"]
IN_PARTS = "output={path: scores, rows_per_part: 10}"


class Crash(Exception):
    pass


@pytest.fixture
def trained():
    drawbar.from_config(write_config()).fit()


def predict(*overrides, **options):
    return drawbar.from_config("job.yaml", [*NO_TRAINING, *overrides]).predict(**options)


def live(function=recipe.predict, data=None, output="scores.jsonl", **training):
    torch.manual_seed(0)
    data = recipe.unlabelled(103) if data is None else data
    training = {"global_batch_size": 8} | training
    return drawbar.Trainer(model=recipe.net(), inference_data=data, predict=function, output=output, training=training)


def crashing(at, function=recipe.noisy):
    def predict(model, batch):
        if at in batch["id"]:
            raise Crash
        return function(model, batch)

    return predict


@pytest.mark.parametrize(
    "overrides", [[], ["training.global_batch_size=7", "training.gradient_accumulation=3", "training.num_workers=2"]]
)
def test_one_row_for_each_sample_in_source_order(trained, overrides):
    before = files_of("run")
    assert predict(*overrides) == drawbar.PredictResult("scores.jsonl", rows=103, dropped_samples=0, step=12)
    assert Path("scores.jsonl").is_file()
    assert_scores(read_output("scores.jsonl"), model_at(12))
    assert files_of("run") == before
    assert not list(Path().glob(".scores.jsonl.parts/part-*"))


def test_a_step_and_named_weights_into_a_folder_of_parts(trained):
    predict(IN_PARTS, checkpoint=4, weights="half")
    assert_scores(read_output("scores"), model_at(4, half=True))
    assert [len(read_output(part)) for part in sorted(Path("scores").glob("part-*"))] == [10] * 10 + [3]


@pytest.mark.parametrize(("limit", "value", "most_rows"), [("_PART_BYTES", 1000, 14), ("_PART_IN_S", 0, 1)])
def test_by_default_a_part_ends_at_a_size_or_a_time(monkeypatch, limit, value, most_rows):
    monkeypatch.setattr(f"drawbar.inference.output.{limit}", value)
    (trainer := live(data=recipe.unlabelled(40), output="scores")).predict()
    assert_scores(read_output("scores"), trainer.model.requires_grad_(False), 40)
    assert max(len(read_output(part)) for part in Path("scores").glob("part-*")) <= most_rows


def test_keys_come_from_the_sample_the_source_or_predict():
    class Named(list):
        def sample_key(self, index):
            return f"row-{index}"

    def keys(data, output, **returned):
        live(lambda model, batch: {"x": batch["x"], **returned}, data, output).predict()
        return [row["__key__"] for row in read_output(output)]

    samples = [{"x": 1.0}, {"x": 2.0}]
    assert keys([{"__key__": "a", "x": 1.0}, {"__key__": "b", "x": 2.0}], "a.jsonl") == ["a", "b"]
    assert keys(Named(samples), "b.jsonl") == ["row-0", "row-1"]
    assert keys(samples, "bytes.jsonl", __key__=["é".encode(), b"b"]) == ["é", "b"]
    assert keys(samples, "c.jsonl", __key__=["p", "q"]) == ["p", "q"]
    tensors = drawbar.TensorSource({"__key__": torch.tensor([7, 9]), "x": torch.ones(2)})
    assert keys(tensors, "d.jsonl") == keys(drawbar.Data(tensors, map=dict), "e.jsonl") == [7, 9]


def test_values_of_every_kind_stay_what_they_were():
    text = ['=1+1 "é"\n\u2028\x85\ud800', ""]
    returned = {
        "half": torch.tensor([0.5, float("nan")], dtype=torch.bfloat16),
        "flags": np.array([[True], [False]]),
        "ragged": [torch.tensor([1, 2]), torch.tensor([], dtype=torch.int64)],
        "text": text,
        "names": np.array(["a", "b"]),
        "nested": {"big": [2**70, None], "raw": (b"\xff", b"")},
    }
    live(lambda model, batch: returned, recipe.unlabelled(2)).predict()
    assert [json.loads(line) for line in Path("scores.jsonl").read_text("utf-8").splitlines()] == [
        {"__key__": 0, "half": 0.5, "flags": [True], "ragged": [1, 2], "text": text[0], "names": "a"}
        | {"nested": {"big": 2**70, "raw": "/w=="}},
        {"__key__": 1, "half": None, "flags": [False], "ragged": [], "text": "", "names": "b"}
        | {"nested": {"big": None, "raw": ""}},
    ]


def test_predict_runs_in_eval_mode_and_may_ask_for_the_frozen_modules():
    def function(model, batch, context):
        return {"out": context.frozen["relu"](batch), "training": [model.training or torch.is_grad_enabled()] * 2}

    data, frozen = drawbar.TensorSource(torch.tensor([-1.0, 2.0])), {"relu": torch.nn.ReLU()}
    drawbar.Trainer(model=recipe.net(), frozen=frozen, inference_data=data, predict=function, output="o").predict()
    assert [(row["out"], row["training"]) for row in read_output("o")] == [(0, False), (2, False)]


@pytest.mark.parametrize("path", ["scores", "scores.jsonl"])
@pytest.mark.parametrize("source", [recipe.unlabelled(103), recipe.Stream()], ids=["indexed", "iterable"])
def test_a_job_that_fails_again_and_again_ends_with_the_bytes_of_an_unbroken_one(path, source):
    data = drawbar.Data(source, map=lambda sample: None if sample["id"] % 9 == 4 or sample["id"] > 94 else sample)
    unbroken = live(crashing(-1), data, f"whole/{path}").predict()
    assert (unbroken.rows, unbroken.dropped_samples) == (84, 19)
    output = {"path": path, "rows_per_part": 10}
    for at in (3, 30, 33, 93):
        with pytest.raises(Crash):
            live(crashing(at), data, output).predict()
    result = live(crashing(0), data, output).predict()  # which fails if it starts over
    assert (result.rows, result.dropped_samples) == (84, 19)
    assert read_output(path) == read_output(f"whole/{path}")


def test_a_stop_between_any_two_writes_loses_and_doubles_nothing(monkeypatch):
    left = 0

    def counted(method):
        def call(location, *arguments, **options):
            nonlocal left
            if (left := left - 1) == -1:
                raise Crash
            return method(location, *arguments, **options)

        return call

    for name in ("write", "remove"):
        monkeypatch.setattr(drawbar.Location, name, counted(getattr(drawbar.Location, name)))
    for allowed in range(100):
        left, trainer = (
            allowed,
            live(data=recipe.unlabelled(25), output={"path": f"{allowed}.jsonl", "rows_per_part": 10}),
        )
        try:
            trainer.predict()
            break
        except Crash:
            live(data=recipe.unlabelled(25), output=f"{allowed}.jsonl", global_batch_size=6).predict()
        assert_scores(read_output(f"{allowed}.jsonl"), trainer.model.requires_grad_(False), 25)
    assert allowed == 16  # the record, three parts between two commits each, the end, the join and its size, 3 removals


@pytest.mark.slow
@pytest.mark.parametrize("path", ["scores", "scores.jsonl"])
def test_a_killed_job_goes_on(trained, path):
    command = ["run", "job.yaml", "--mode", "inference", f"output={{path: {path}, rows_per_part: 10}}"]
    harness.drawbar(*command, env={"SIGNAL_AT": "35 SIGKILL"}, code=-signal.SIGKILL)
    assert not Path("scores.jsonl").exists()
    stopped = harness.drawbar(*command, env={"SIGNAL_AT": "57 SIGTERM"}, code=128 + signal.SIGTERM)
    assert "after 30 rows" in stopped.out
    assert "Stopped after 64 rows" in stopped.out
    harness.drawbar(*command, env={"SIGNAL_AT": "63 SIGKILL"})
    assert_scores(read_output(path), model_at(12))
    assert "Nothing to do: 103 rows" in harness.drawbar(*command, env={"SIGNAL_AT": "102 SIGKILL"}).out


@pytest.mark.parametrize("output", [IN_PARTS, "output=scores.jsonl"])
@pytest.mark.parametrize(
    ("overrides", "options", "change"),
    [
        ([], {"checkpoint": 8}, r'checkpoint: "step 12 \(\w+\)" -> "step 8 '),
        ([], {"weights": "half"}, 'weights: null -> "half"'),
        (["inference_data.seed=4"], {}, r"inference_data \(content\)"),
        (["predict=scoring_recipe:noisy"], {}, "predict: "),
        (["training.num_eval_steps=2"], {}, r'num_eval_steps \(samples\): "all" -> 16'),
    ],
)
def test_rows_of_another_checkpoint_or_other_data_are_never_mixed_in(trained, output, overrides, options, change):
    predict(output)
    before = files_of(".")
    with pytest.raises(drawbar.ConfigError, match=change):
        predict(output, *overrides, **options)
    assert files_of(".") == before


def test_rows_with_other_keys_are_not_taken_for_done():
    data = recipe.unlabelled(20)
    live(data=data).predict()
    data.sample_key = "row-{}".format  # which the fingerprint does not cover
    with pytest.raises(drawbar.ConfigError, match=r'last key\): \[0, 19\] -> \["row-0", "row-19"\]'):
        live(data=data).predict()


def test_a_finished_file_that_was_overwritten_is_not_taken_for_done():
    live().predict()
    Path("scores.jsonl").write_text("precious")
    with pytest.raises(drawbar.ConfigError, match="that this job did not write"):
        live().predict()
    assert Path("scores.jsonl").read_text() == "precious"


def test_an_unfinished_job_refuses_other_weights_of_a_live_model():
    output = {"path": "scores", "rows_per_part": 10}
    with pytest.raises(Crash):
        live(crashing(30), output=output).predict()
    trainer = live(crashing(-1), output=output)
    torch.nn.init.normal_(trainer.model[2].bias)
    with pytest.raises(drawbar.ConfigError, match="holds 20 rows of a job that computes something else:\n  checkpoint"):
        trainer.predict()


def test_removing_the_output_starts_over_and_removing_a_part_is_noticed(trained):
    predict()
    os.remove("scores.jsonl")
    predict(checkpoint=4)
    assert_scores(read_output("scores.jsonl"), model_at(4))
    predict(IN_PARTS)
    os.remove("scores/part-000003.jsonl")
    with pytest.raises(drawbar.DataError, match=r"part-000003\.jsonl is missing"):
        predict(IN_PARTS)


@pytest.mark.parametrize(("output", "file"), [("mine.jsonl", "mine.jsonl"), (".", "part-000000.jsonl")])
def test_files_of_others_are_not_overwritten(output, file):
    Path(file).write_text("precious")
    with pytest.raises(drawbar.ConfigError, match="that this job did not write"):
        live(output=output).predict()
    assert files_of(".") == {file: b"precious"}


def test_a_second_job_on_the_same_output_is_refused():
    def start_another(model, batch):
        live().predict()

    with pytest.raises(drawbar.ConfigError, match=r"^output: .* is in use by process"):
        live(start_another).predict()


def test_a_source_may_object_to_its_own_drops_and_is_not_blamed_for_those_of_map():
    class Gappy(list):
        def check_drops(self, dropped, read):
            if dropped > 1:
                raise drawbar.DataError(f"{dropped} of {read} are unreadable")

    def run(unreadable):
        source = Gappy(None if index in unreadable else sample for index, sample in enumerate(recipe.Stream()))
        return live(data=drawbar.Data(source, map=recipe.below_90), output=f"{len(unreadable)}.jsonl").predict()

    assert run([3]).dropped_samples == 14
    with pytest.raises(drawbar.DataError, match="2 of 103 are unreadable"):
        run([3, 50])


def test_num_eval_steps_and_progress_lines(caplog):
    caplog.set_level("INFO")
    assert live(num_eval_steps=5, eval_log_every_n=2).predict().rows == len(read_output("scores.jsonl")) == 40
    assert [m for m in caplog.messages if "done" in m] == [f"Inference: {n} of 103 samples done" for n in (16, 32)]
    assert "training.num_eval_steps ended the job after 40 samples" in caplog.text


def test_rows_reach_the_writer_batch_by_batch_and_are_let_go():
    alive, most = weakref.WeakValueDictionary(), 0

    class Counting(JsonLines):
        def write(self, rows, file):
            nonlocal most
            for row in rows:
                alive[row["__key__"]] = row["score"]
                most = max(most, len(alive))
                assert predicted <= row["__key__"] + 8

    def function(model, batch):
        nonlocal predicted
        predicted += len(batch["x"])
        return recipe.predict(model, batch)

    predicted = 0
    assert live(function, recipe.unlabelled(2000), {"use": Counting(), "path": "scores"}).predict().rows == 2000
    assert most <= 16


def test_a_writer_gets_its_options_and_its_state_back():
    class Numbered:
        suffix = ".txt"

        def __init__(self, word: str):
            self.word, self.parts = word, 0

        def write(self, rows, file):
            file.write(f"{self.word} {self.parts}: {len(list(rows))}".encode())
            self.parts += 1

        def state_dict(self):
            return {"parts": self.parts}

        def load_state_dict(self, state):
            self.parts = state["parts"]

    output = {"use": Numbered, "word": "part", "path": "scores", "rows_per_part": 50}
    with pytest.raises(Crash):
        live(crashing(70), output=output).predict()
    live(crashing(-1), output=output).predict()
    assert [p.read_text() for p in sorted(Path("scores").glob("part-*"))] == ["part 0: 50", "part 1: 50", "part 2: 3"]
    with pytest.raises(drawbar.ConfigError, match=r"makes a folder of \.txt files"):
        live(output=output | {"path": "scores.txt"}).predict()


def test_a_writer_that_leaves_rows_unread_is_caught():
    class Hasty(JsonLines):
        def write(self, rows, file):
            super().write([next(rows)], file)

    with pytest.raises(drawbar.DrawbarError, match="before it had read all the rows"):
        live(output={"use": Hasty, "path": "scores"}).predict()


def test_an_error_of_predict_is_not_taken_for_a_failed_write():
    def function(model, batch):
        return recipe.predict(model, batch) if batch["id"][0] < 16 else io.FileIO("missing")

    with pytest.raises(FileNotFoundError, match="missing"):
        live(function).predict()


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (torch.ones(8), "must return a dict .* got a Tensor"),
        ({"mean": torch.tensor(1.0)}, r"'mean' must have one value for each of the batch's 8 samples.* shape \[\]"),
        ({"a": {"b": [1, 2]}}, "'a.b' must have one value .* a list of 2"),
        ({"word": "12345678"}, "a single str"),
        ({"things": [object()] * 8}, "'things' holds a object"),
    ],
)
def test_what_predict_must_not_return(returned, message):
    with pytest.raises(drawbar.ConfigError, match=f"^predict: .*{message}"):
        live(lambda model, batch: returned).predict()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("inference_data=null", "inference_data: is required"),
        ("inference_data.shuffle=true", "inference_data.shuffle: must be off"),
        ("predict=null", "predict: is required"),
        ("output=null", "output: is required"),
        ("output={use: jsonl}", "output.path: is required"),
        ("output=scores.json", "there is no writer named 'json'. Did you mean 'jsonl'"),
        ("output={path: a, rows_per_part: 0}", "output.rows_per_part: must be greater than 0"),
        ("output={path: a, rows_per_prat: 1}", "Did you mean 'rows_per_part'"),
        ("output=nowhere://a", "output: cannot open nowhere://a"),
        ("training.save_dir=empty", "there is no checkpoint in empty"),
    ],
)
def test_mistakes_are_named_and_write_nothing(override, message):
    write_config()
    before = files_of(".")
    with pytest.raises(drawbar.DrawbarError, match=message) as raised:
        predict(override)
    assert raised.value.exit_code == 2
    assert files_of(".") == before


def test_one_of_several_sources_is_chosen():
    data = {"a": recipe.unlabelled(3), "b": recipe.unlabelled(5)}
    with pytest.raises(drawbar.ConfigError, match="Choose one with source=NAME"):
        live(data=data).predict()
    assert live(data=data).predict(source="b").rows == 5
