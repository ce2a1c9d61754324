"""Split layers give the results of one process that holds the whole model."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import drawbar as library
from drawbar_distributed.tensor_parallel import plan, tables
from harness import drawbar, read_metrics
from ranks import exported, on_ranks
from split_recipe import PLAN, Net, write_config

DDP = {"use": "ddp", "tensor_parallel": 2, "tensor_plan": PLAN}
FSDP = DDP | {"use": "fsdp", "units": "Block"}
LAYOUTS = pytest.mark.parametrize(
    ("count", "backend"), [(2, DDP), (4, FSDP), (4, DDP), (2, FSDP)], ids=["2 ddp", "2x2 fsdp", "2x2 ddp", "2 fsdp"]
)


def assert_same_results(name, reference="single", tolerance=1e-10):
    torch.testing.assert_close(exported(name), exported(reference), rtol=0, atol=tolerance)
    assert read_metrics(name) == [pytest.approx(row, abs=tolerance) for row in read_metrics(reference)]


@pytest.mark.slow
@LAYOUTS
def test_training_metrics_and_predictions_match_one_process(count, backend):
    keys = {"metrics": {"all": {"logits": "split_recipe:LogitSum"}}, "predict": "split_recipe:predict"}
    keys["inference_data"] = {"use": "split_recipe:rows", "size": 9}
    drawbar("run", single := write_config("single", output="single.jsonl", **keys))
    config = write_config(backend=backend, training={"gradient_accumulation": 2}, output="run.jsonl", **keys)
    ranks = on_ranks(count, "run", config)
    assert_same_results("run")
    assert all(row["train/grad_norm"] > 0.3 for row in read_metrics("run") if "train/loss" in row)
    assert [line.split()[1] for line in ranks.err.splitlines() if "needs all columns" in line] == ["blocks.1.mlp"]
    drawbar("run", single, "--mode=inference")
    on_ranks(count, "run", config, "--mode=inference")
    ours, theirs = ([*map(json.loads, Path(f"{name}.jsonl").read_text().splitlines())] for name in ("run", "single"))
    assert ours == [pytest.approx(row, abs=1e-10) for row in theirs]


@pytest.mark.slow
@LAYOUTS
def test_a_gathering_loss_with_a_gradient_penalty_matches_one_process(count, backend):
    drawbar("run", write_config("single", loss="split_recipe:gathering"))
    on_ranks(count, "run", write_config(backend=backend, loss="split_recipe:gathering"))
    assert_same_results("run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "backend", "keys"),
    [
        (2, DDP, {"loss": "split_recipe:gathering"}),
        (4, FSDP | {"build_on_meta": True}, {}),
        (2, DDP, {"loss": "split_recipe:unusual"}),
        (2, DDP, {"optimizer": "muon"}),
        (2, DDP, {"optimizer": {"use": "sgd", "momentum": 0.9}, "training": {"micro_batch_size": 3}}),
    ],
    ids=["penalty", "on meta", "unusual", "muon", "sgd"],
)
def test_float32_matches_to_rounding(count, backend, keys):
    keys = keys | {"model": {"use": "split_recipe:build", "double": False}}
    drawbar("run", write_config("single", backend=backend, **keys))
    on_ranks(count, "run", write_config(backend=backend, **keys))
    assert_same_results("run", tolerance=1e-3 if keys.get("optimizer") == "muon" else 2e-5)  # Muon works in bfloat16


@pytest.mark.slow
def test_ranks_that_would_split_a_layer_over_different_batches_are_refused():
    config = write_config(backend=DDP, train_data={"use": "split_recipe:Unseeded"})
    assert "different batches to ranks that split a layer" in on_ranks(2, "run", config, code=2).err


@pytest.mark.slow
def test_a_split_model_can_be_copied():
    on_ranks(2, "run", write_config(backend=DDP, callbacks={"copy": "split_recipe:ChecksACopy"}))


@pytest.mark.slow
def test_a_run_moves_between_layouts():
    drawbar("run", write_config("single", training={"num_train_steps": 5}))
    turned = DDP | {"tensor_plan": {"bag": "colwise", "blocks.*.mlp.0": "rowwise"}}
    for stop, (count, backend) in enumerate([(2, DDP), (4, FSDP), (2, "fsdp"), (2, turned), (1, DDP)], 1):
        on_ranks(count, "run", write_config(backend=backend, training={"num_train_steps": 5}), f"--stop-after={stop}")
    assert_same_results("run")


@pytest.mark.slow
def test_with_dropout_and_recomputation_a_resume_keeps_the_bits():
    keys = {"model": {"use": "split_recipe:build", "dropout": 0.5}}
    on_ranks(2, "run", write_config("whole", backend=DDP, **keys))
    for stop in (2, 4):
        on_ranks(2, "run", write_config(backend=DDP | {"recompute": "Block"}, **keys), f"--stop-after={stop}")
    torch.testing.assert_close(exported("run"), exported("whole"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "backend"), [(2, DDP), (4, FSDP | {"recompute": "Dropout"})], ids=["2", "2x2"])
def test_dropout_draws_the_masks_of_one_process(count, backend):
    keys = {"model": "split_recipe:noisy", "training": {"micro_batch_size": 3}}
    drawbar("run", write_config("single", **keys))
    ranks = on_ranks(count, "run", write_config(backend=backend, **keys))
    assert_same_results("run")
    gathering = [line.split()[1] for line in ranks.err.splitlines() if "needs all columns" in line]
    assert gathering == ["blocks.1.attention", "blocks.1.mlp"]


def initialized(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(106, 6, padding_idx=60), nn.Linear(6, 3))
    if kind == "scaled":
        nn.init.uniform_(model[0].weight, -1, 1)
        model[0].weight.data.mul_(0.1)
        model[0].weight.data[3:20] = 0
    elif kind == "xavier":
        nn.init.xavier_normal_(model[0].weight)
    elif kind == "read":
        model[0].weight.data.div_(model[0].weight.std().item())
    return (model.double() if kind == "cast" else model), torch.rand(2)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", ["default", "scaled", "xavier", "cast", "read"])
def test_a_ranks_part_of_a_table_has_the_values_of_a_plain_build(monkeypatch, kind, dim):
    monkeypatch.setattr(tables, "_CHUNK", 100)
    (plain, later), parts = initialized(kind), []
    for rank in range(2):
        with tables.lazy_tables():
            model, draws = initialized(kind)
        assert draws.equal(later)
        parts.append(tables.part_of(model[0].weight, dim, rank, 2))
    if kind == "read":  # which needs it whole
        assert parts == [None, None]
        tables.make_plain(model[0].weight)
        parts = [model[0].weight]
    assert torch.cat(parts, dim).equal(plain[0].weight)


@pytest.mark.parametrize(
    ("styles", "size", "cause"),
    [
        ({"blocks.*.mpl.0": "colwise"}, 2, r"'blocks.\*.mpl.0' matches no module"),
        ({"blocks.*.mlp.0": "colwise"}, 4, "blocks.0.mlp.0 has 10 outputs, which 4 ranks cannot share"),
        ({"positions": "rowwise"}, 2, "positions has 5 rows"),
        ({"blocks.0.norm": "colwise"}, 2, "blocks.0.norm, a LayerNorm"),
        ({"tokens": "colwise", "head": "colwise"}, 2, "shares the weight of"),
        (None, 2, "the model has no plan of its own"),
    ],
)
def test_a_plan_that_does_not_fit_names_the_module(styles, size, cause):
    with pytest.raises(library.ConfigError, match=cause):
        plan.resolve(Net(0), styles, size)
