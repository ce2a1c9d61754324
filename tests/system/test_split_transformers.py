"""A transformers model splits by its own plan, with the plugins that touch its weights."""

import json
from pathlib import Path

import pytest
import torch

from harness import drawbar, read_metrics
from ranks import exported, on_ranks
from tiny_transformers import completions, fine_tuning, preferences, save_model, write_rows

pytestmark = pytest.mark.slow

RECIPE = """
import drawbar_hf, drawbar_hf.scoring, torch
drawbar_hf.scoring._CHUNK_ON_CPU, drawbar_hf.scoring._FEWEST_TOKENS = 0, 16
def model(lora=None):
    return drawbar_hf.causal_lm("base", lora=lora).double()
"""
FSDP = {"use": "fsdp", "units": "Qwen3DecoderLayer", "tensor_parallel": 2}
DDP = {"use": "ddp", "tensor_parallel": 2}
LORA = {"r": 2, "init_lora_weights": False}


@pytest.mark.parametrize(
    ("count", "backend", "lora", "loss"),
    [
        (4, FSDP, LORA, "hf_next_token"),
        (2, DDP, None, "hf_next_token"),
        (4, FSDP, LORA, "hf_dpo"),
        (2, "ddp", LORA, "hf_dpo"),
    ],
    ids=["2x2 lora", "2 whole", "2x2 dpo", "dpo on data ranks"],
)
def test_weights_averages_and_metrics_match_one_process(count, backend, lora, loss):
    base = save_model("base", "qwen3", vocab_size=320, tie_word_embeddings=True)
    Path("recipe.py").write_text(RECIPE)
    rows, source = (preferences(12), "hf_preferences") if loss == "hf_dpo" else (completions(12), "hf_text")
    training = {"num_train_steps": 3, "global_batch_size": 5, "max_grad_norm": 0.5, "gradient_accumulation": 2}
    config = fine_tuning(base, rows, source={"use": source}, training=training, loss=loss, callbacks={"ema": {}})
    asked = {"use": "drawbar_hf:Completions", "path": write_rows("asked.jsonl", completions(3)), "batch_size": 1}
    config |= {
        "model": {"use": "recipe:model", "lora": lora},
        "optimizer": {"use": "adamw", "lr": 0.01, "eps": 1e-3},
        "validation_data": {
            "dev": config["train_data"] | {"weights": "ema"},
            "asked": {"evaluate": asked | {"generation": {"max_new_tokens": 3, "do_sample": True}}},
        },
    }
    Path("run.json").write_text(json.dumps(config))
    Path("split.json").write_text(json.dumps(config | {"backend": backend}))
    drawbar("run", "run.json", "training.save_dir=single")
    assert "needs all columns" not in on_ranks(count, "run", "split.json", limit=200).err
    for weights in ([], ["--weights=ema"]):
        torch.testing.assert_close(exported("run", *weights), exported("single", *weights), rtol=0, atol=1e-10)
    assert read_metrics("run") == [pytest.approx(row, abs=1e-10) for row in read_metrics("single")]
    ours, theirs = (max(Path(name, "artifacts/completions/asked").iterdir()).read_text() for name in ("run", "single"))
    assert ours == theirs
