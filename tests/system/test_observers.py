"""A diffusion run with every observing callback on ends with the same bits as one with none."""

import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import wandb_runs
from drawbar.base.registry import FIRST_PARTY
from harness import ROOT, read_metrics
from ranks import on_ranks

pytestmark = pytest.mark.slow

PRESETS = ["basic", "cluster_speed", "wandb", "viz_online_sampling", "log_sigma_loss"]
DRAWING = {"every_n": 2, "steps": 2}
OBSERVERS = {
    "samples": DRAWING,
    "samples_ema": DRAWING,
    "denoising": DRAWING | {"use": "draw_samples", "x0": True, "batch": "current"},
    "frame_loss": {"save_multiple": 2},
    "sigma_loss": {"plot_multiple": 4},
    "manual_gc": {"every_n": 2},
    "profiler": {"start_step": 2, "steps": 1},
    "early_stop": {"metric": "eval/dev/loss", "patience": 99},
    "time_limit": {"limit_in_s": 1e6},
    "spike_report": {"window": 3, "threshold": 0.01},
    "spike_skip": {"threshold": 1e6},
    "watchdog": {},
    "tensorboard": {},
}
BARE = {
    "model": {"use": "diffusion_recipe:Denoiser", "dropout": 0.2},
    "loss": {"use": "edm", "conditions": {"label": "label", "control": "edges"}, "unconditional": {"label": 3}},
    "train_data": {
        "images": {"use": "diffusion_recipe:source"},
        "clips": {"use": "diffusion_recipe:source", "frames": 3},
    },
    "mixer": {"use": "weighted", "weights": {"images": 1, "clips": 1}},
    "validation_data": {"dev": {"use": "diffusion_recipe:source", "size": 3, "frames": 2}},
    "optimizer": {"use": "adamw", "lr": 0.01},
    "training": {
        "num_train_steps": 8,
        "global_batch_size": 5,
        "gradient_accumulation": 2,
        "max_grad_norm": 1.0,
        "train_log_every_n": 2,
        "eval_every_n": 4,
    },
}


@pytest.fixture
def environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    server = wandb_runs.Server()
    yield wandb_runs.environment(tmp_path / "home", server.url) | {"PYTHONPATH": ROOT / "tests/support"}
    server.close()


def last_tensors(save_dir):
    """Each rank's weights, optimizer state and generators."""
    folder = Path(save_dir, "checkpoints/step-000000008")
    return {
        (entry["section"], entry["rank"], name): tensor
        for file, entry in json.loads((folder / "manifest.json").read_text())["files"].items()
        if entry["section"] in ("model", "optimizer", "rank")
        for name, tensor in safetensors.torch.load_file(folder / file).items()
        if not name.startswith("components/")
    }


@pytest.mark.parametrize(
    ("count", "backend"), [(1, "single"), (2, "ddp"), (2, {"use": "fsdp", "units": "blocks"})], ids=["1", "ddp", "fsdp"]
)
def test_observers_change_no_bit(count, backend, environment):
    observed = {"include": [f"preset:{name}" for name in PRESETS], "callbacks": OBSERVERS}
    for name, keys in {"bare": {}, "observed": observed}.items():
        Path(f"{name}.json").write_text(json.dumps(BARE | keys | {"backend": backend}))
    on_ranks(count, "run", "bare.json", env=environment)
    on_ranks(count, "run", "observed.json", "--stop-after", 3, env=environment)
    printed = on_ranks(count, "run", "observed.json", env=environment).out

    torch.testing.assert_close(last_tensors("runs/observed"), last_tensors("runs/bare"), rtol=0, atol=0)
    for row, bare in zip(read_metrics("runs/observed"), read_metrics("runs/bare"), strict=True):
        assert row.items() >= bare.items()

    (listed,) = (line for line in printed.splitlines() if line.startswith("  callbacks "))
    every = {name for kinds in FIRST_PARTY.values() for name in kinds.get("callbacks", "").split()}
    assert every - {"load_base_model", "draw_samples", "mlflow"} <= set(listed.replace(",", "").split())
    published = {path.name for path in Path("runs/observed/artifacts").iterdir()}
    assert published >= {"samples", "x0", "frame_loss", "sigma_loss", "profiler"}
    assert any("grad/norm" in row for log in wandb_runs.logs("runs/observed") for row in log.rows)
