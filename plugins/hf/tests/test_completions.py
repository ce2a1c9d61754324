"""Generation during validation."""

import json
from pathlib import Path

import pytest

import drawbar
from drawbar_hf.completions import word_f1
from harness import checkpoint_steps, read_metrics, saved_tensors
from tiny_transformers import fine_tuning, write_rows

ROWS = [{"prompt": "red:", "completion": " cat runs"}, {"prompt": "blue green:", "completion": " dog"}]


def says_cat(row):
    return float("cat" in row["completion"])


def with_completions(folder, rows=ROWS, training=None, **options):
    options = {"use": "drawbar_hf:Completions", "path": write_rows("asked.jsonl", rows), **options}
    options["generation"] = {"max_new_tokens": 4} | options.get("generation", {})
    training = {"num_train_steps": 40, "eval_every_n": 20} | (training or {})
    return fine_tuning(folder, ROWS, training=training, validation_data={"asked": {"evaluate": options}})


def test_answers_are_scored_shown_and_ranked(gpt2):
    asked = [*ROWS, {"prompt": "red:", "completion": " cat sleeps"}]
    training = {"keep_best": {"metric": "eval/asked/exact_match", "mode": "max"}, "checkpoint_max_to_keep": 1}
    keys = with_completions(gpt2, asked, training, batch_size=2, metrics={"cats": {"use": says_cat}})
    metrics = drawbar.Trainer(**keys).fit().metrics
    scores = [metrics[f"eval/asked/{name}"] for name in ("exact_match", "word_f1", "cats", "samples")]
    assert scores == pytest.approx([2 / 3, 2.5 / 3, 2 / 3, 3])
    assert checkpoint_steps("run") == [20, 40]
    table = json.loads(max(Path("run/artifacts/completions/asked").iterdir()).read_text())
    assert table["rows"][1:] == [["blue green:", " dog", " dog"], ["red:", " cat runs", " cat sleeps"]]


def test_sampling_leaves_trainings_bits_alone(gpt2):
    keys = with_completions(gpt2, training={"num_train_steps": 4, "eval_every_n": 1}, generation={"do_sample": True})
    keys["model"]["config"] = {"resid_pdrop": 0.3}
    drawbar.Trainer(**keys).fit()
    drawbar.Trainer(**keys | {"validation_data": None, "training": keys["training"] | {"save_dir": "plain"}}).fit()
    assert all(each.equal(saved_tensors("plain")[name]) for name, each in saved_tensors("run").items())


def test_other_prompts_do_not_get_the_former_ones_scores(gpt2):
    training = {"num_train_steps": 2, "keep_best": {"metric": "eval/asked/word_f1", "mode": "max"}, "eval_every_n": 1}
    drawbar.Trainer(**with_completions(gpt2, training=training)).fit(stop_after=1)
    with pytest.raises(drawbar.DrawbarError, match=r"validation_data\.asked \(content\)"):
        drawbar.Trainer(**with_completions(gpt2, ROWS[:1], training)).fit()


def test_a_row_without_an_answer_is_refused_before_training(gpt2):
    with pytest.raises(drawbar.DataError, match="line 3: it has no answer"):
        drawbar.Trainer(**with_completions(gpt2, [*ROWS, {"prompt": "red:"}])).fit()
    assert not Path("run/metrics.jsonl").exists() or not read_metrics("run")


def test_word_f1_counts_repeated_words_as_often_as_both_have_them():
    assert word_f1({"completion": "A a b", "answer": "a c"}) == pytest.approx(2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2))
