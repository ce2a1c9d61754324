"""The example, shortened. It downloads distilgpt2 unless the Hugging Face cache has it."""

import json
import math
import runpy
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers
from click.testing import CliRunner

import manual
from drawbar.cli.main import main
from harness import ROOT, read_metrics
from manual_walk import run_command
from tiny_transformers import save_model

EXAMPLE = ROOT / "examples/finetune_lm"
README = "examples/finetune_lm/README.md"
reference = runpy.run_path(str(EXAMPLE / "recipe.py"))["reference"]


@pytest.mark.slow
def test_distilgpt2_learns_the_reference_and_is_exported(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    rows = sorted(reference(held_out=True), key=lambda row: len(row["text"]))[:8]
    Path("few.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shortened = ["training.num_train_steps=8", "training.global_batch_size=1", "schedule.warmup_steps=0"]
    shortened += ["validation_data.held_out.dataset=null", "validation_data.held_out.path=few.jsonl"]
    shared_cache = {"HF_HOME": huggingface_hub.constants.HF_HOME, "HF_HUB_DISABLE_TELEMETRY": 1}
    Path("examples").symlink_to(ROOT / "examples")
    training, *things_to_try = manual.commands(README)[:4]
    run_command(training, shortened, env=shared_cache, limit=280)
    for _, *arguments in things_to_try:  # in this process, which has imported transformers
        arguments += [*shortened, "predict.max_new_tokens=4"] * (arguments[0] == "run")
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output

    @torch.no_grad()
    def loss_of(name):
        model, words = (
            transformers.AutoModelForCausalLM.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
        texts = [words.encode(row["text"] + words.eos_token, return_tensors="pt") for row in rows]
        total = sum(model(text, labels=text).loss.item() * (text.numel() - 1) for text in texts)
        return total / sum(text.numel() - 1 for text in texts)

    before, after = (read_metrics(f"runs/finetune_lm{part}")[-1]["eval/held_out/loss"] for part in ("/eval", ""))
    assert [before, after] == pytest.approx([loss_of("distilbert/distilgpt2"), loss_of("tuned")], rel=1e-4)
    assert after < before - 0.2
    completions = [json.loads(line)["completion"] for line in Path("completions.jsonl").read_bytes().splitlines()]
    assert len(set(completions)) == 3


@pytest.mark.slow
def test_preferences_go_on_from_an_export_to_an_export():
    save_model("tuned", max_position_embeddings=256)
    transformers.AutoTokenizer.from_pretrained("tuned", model_max_length=256).save_pretrained("tuned")
    Path("examples").symlink_to(ROOT / "examples")
    # A tiny random model needs a higher rate and more pairs.
    overrides = ["optimizer.lr=0.003", "training.global_batch_size=32"]
    overrides.append("validation_data.written.evaluate.generation.max_new_tokens=4")
    for _, *arguments in manual.commands(README)[4:]:
        arguments += overrides * (arguments[0] == "run")
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    before, after = (
        [row["eval/pairs/loss"] for row in read_metrics(f"runs/preferences{part}") if "eval/pairs/loss" in row][-1]
        for part in ("/eval", "")
    )
    assert before == pytest.approx(math.log(2))
    assert after < before - 0.1
    assert transformers.AutoModelForCausalLM.from_pretrained("preferred").config.model_type == "gpt2"


def test_no_held_out_paragraph_is_trained_on():
    trained, held_out = ({row["text"] for row in reference(held_out)} for held_out in (False, True))
    assert len(trained) > 5 * len(held_out) > 100
    assert trained.isdisjoint(held_out)
