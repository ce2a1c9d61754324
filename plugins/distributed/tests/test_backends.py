"""What the backends send, how they build and divide a model, and their options."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import drawbar
import rank_recipe as recipe
from drawbar_distributed import DDP
from drawbar_distributed.modules import select
from harness import LIMIT_IN_S, read_metrics
from rank_recipe import assert_near, mean_of, plain_loop, seen, write_config
from ranks import LOOPBACK, exported, free_port, on_ranks

FSDP = {"use": "fsdp", "units": "Block"}
BACKENDS = pytest.mark.parametrize("backend", ["ddp", FSDP], ids=["ddp", "fsdp"])
SEEN = {"seen": {"use": "rank_recipe:Seen"}}
ON_META = {"use": "fsdp", "units": ["blocks.*", "first"], "build_on_meta": True}


def collectives(count, backend, **changes):
    training = {"train_log_every_n": 100, **changes.pop("training", {})}
    callbacks = SEEN | {"count": {"use": "rank_recipe:Counting"}}
    on_ranks(count, "run", write_config(backend=backend, callbacks=callbacks, training=training, **changes))
    return json.loads(Path("collectives.1").read_text())


def trainer(**keys):
    defaults = {"model": recipe.built(), "loss": recipe.masked, "train_data": recipe.rows()}
    training = {"num_train_steps": 3, "save_dir": "run", "device": "cpu"}
    return drawbar.Trainer(**(defaults | keys), training=training)


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])


@pytest.mark.slow
@pytest.mark.parametrize(("count", "accumulation"), [(2, 1), (3, 3)])
def test_ddp_reduces_gradients_once_beside_two_small_collectives(count, accumulation):
    calls = collectives(count, "ddp", training={"gradient_accumulation": accumulation})
    parameters = list(recipe.Net().parameters())
    sums, requests = 4 + len(parameters), 7
    assert calls == [["all_reduce", size] for size in (sum(p.numel() for p in parameters), sums, requests)]
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()))


@pytest.mark.slow
@pytest.mark.parametrize("accumulation", [1, 3])
def test_fsdp_reduces_each_unit_once_beside_three_small_collectives(accumulation):
    calls = collectives(2, FSDP, training={"gradient_accumulation": accumulation})
    # The model is gathered once, and each of its two blocks for the forward and for the backward pass.
    assert sum(name == "all_gather" for name, _ in calls) == 5 * accumulation
    reductions = [size for name, size in calls if name != "all_gather"]
    block, rest, gain = 8 * 7 + 8, 8 * 5 + 8 + 2 * 7 + 2, 1  # rows are padded to an even number
    assert reductions == [block, block, rest, gain, 4 + len(list(recipe.Net().parameters())), 1, 7]


@pytest.mark.slow
def test_a_hook_sees_and_changes_sharded_gradients():
    def editing(zeroing):
        return write_config(backend=FSDP, callbacks=SEEN | {"edit": {"use": "rank_recipe:Editing", "zeroing": zeroing}})

    on_ranks(2, "run", editing(True))
    model = recipe.built()
    model.stem.weight.register_hook(torch.zeros_like)
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen(), model=model))
    on_ranks(2, "run", editing(False), "training.save_dir=looking")
    on_ranks(2, "run", write_config(backend=FSDP), "training.save_dir=alone")
    assert_near(exported("looking"), exported("alone"), 0)


@pytest.mark.slow
@BACKENDS
def test_the_step_that_keeps_its_scalars_on_the_device(backend):
    callbacks = SEEN | {"path": {"use": "rank_recipe:OnDevicePath"}}
    loss, model = {"use": "rank_recipe:nan_on", "index": 4}, {"use": "rank_recipe:Net", "spare": True}
    on_ranks(3, "run", write_config(backend=backend, model=model, loss=loss, callbacks=callbacks))
    assert read_metrics("run")[-1]["train/skipped_steps"] == sum(4 in step for step in seen()) > 0
    assert_near(exported("run"), plain_loop(mean_of(recipe.nan_on, index=4), seen(), model=recipe.built(spare=True)))


@pytest.mark.slow
@BACKENDS
def test_modules_that_differ_between_ranks_start_from_rank_0(backend):
    unlike = "rank_recipe:unlike_on_each_rank"
    config = write_config(backend=backend, model=unlike, frozen={"teacher": unlike}, loss="rank_recipe:distilling")
    on_ranks(2, "run", config)
    teacher = recipe.built()
    expected = plain_loop(lambda model, b: (model(b["x"]) - teacher(b["x"].flip(1))).square().sum(1).mean(), seen())
    assert_near(exported("run"), expected)


@pytest.mark.slow
@BACKENDS
def test_compiling(backend):
    """With one block compiled by the user as well. The saved names are the plain model's."""
    model = {"use": "rank_recipe:Net", "compile_inner": True}
    validation = {"dev": {"use": "rank_recipe:rows", "size": 22}}
    training = {"compile": True, "global_batch_size": 12, "gradient_accumulation": 2}
    on_ranks(
        2,
        "run",
        write_config(backend=backend, model=model, validation_data=validation, training=training),
    )
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()))


@pytest.mark.slow
def test_building_on_meta_gives_the_same_weights_on_any_number_of_ranks():
    optimizer, callbacks = {"use": "sgd", "lr": 0}, {"adapt": {"use": "rank_recipe:Adapting"}}
    config = write_config(model="rank_recipe:Wide", backend=ON_META, optimizer=optimizer, callbacks=callbacks)
    assert on_ranks(1, "run", config, "training.save_dir=one").err == ""
    on_ranks(3, "run", config, "backend.units=Sequential", "training.save_dir=three")
    weights = exported("one")
    assert_near(exported("three"), weights, 0)
    assert weights["blocks.0.0.weight"].std() == pytest.approx(0.02, rel=0.2)
    assert weights["blocks.1.0.weight"].std() == pytest.approx(0.1, rel=0.2)
    assert not torch.equal(weights["blocks.0.0.weight"], weights["blocks.2.0.weight"])
    assert weights["offset"].tolist() == [0.25] * 5
    assert not weights["adapter.weight"].any()
    assert "second.weight" not in weights  # it is still tied


@pytest.mark.slow
@BACKENDS
def test_a_hook_may_freeze_and_unfreeze(backend):
    config = write_config(callbacks={"unfreeze": {"use": "rank_recipe:Unfreezing"}})
    on_ranks(1, "run", config, "training.save_dir=single")
    on_ranks(2, "run", config, f"backend={json.dumps(backend)}")
    assert_near(exported("run"), exported("single"))


def test_ddp_refuses_to_unfreeze_what_it_does_not_reduce():
    (model := recipe.built()).blocks[0].requires_grad_(False)
    with (
        trainer(model=model, backend="ddp", callbacks=[recipe.Unfreezing()]) as unfreezing,
        pytest.raises(drawbar.ConfigError, match=r"blocks\.0\.linear\.weight was frozen"),
    ):
        unfreezing.fit()


@pytest.mark.slow
@BACKENDS
def test_checking_a_config(backend):
    assert "The config is valid" in on_ranks(2, "check", write_config(backend=backend)).out


@pytest.mark.slow
def test_the_timeout_holds_under_hybrid_sharding():
    backend, callbacks = FSDP | {"ranks_per_copy": 1, "timeout_in_s": 77}, {"timeouts": {"use": "rank_recipe:Timeouts"}}
    on_ranks(2, "run", write_config(backend=backend, callbacks=callbacks, training={"num_train_steps": 1}))
    assert json.loads(Path("timeouts.1").read_text()) == [77, 77]


@pytest.mark.slow
def test_units_that_all_ranks_skip_alike():
    backend = {"use": "fsdp", "units": ["Block", "head"]}
    on_ranks(2, "run", write_config(backend=backend, loss="rank_recipe:encoding"))
    assert_near(exported("run"), plain_loop(mean_of(recipe.encoding), seen()))


@pytest.mark.parametrize(
    ("patterns", "chosen"),
    [
        ("Block", ["blocks.0", "blocks.1"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        (["blocks.*.linear", "head"], ["blocks.0.linear", "blocks.1.linear", "head"]),
    ],
)
def test_modules_are_chosen_by_class_or_name(patterns, chosen):
    assert list(select(recipe.Net(), patterns, "units")) == chosen


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        ({"use": "fsdp", "units": "Blok"}, r"backend.units: 'Blok' matches no module. Did you mean 'Block'\?"),
        ({"use": "fsdp", "units": "blocks"}, r"container .* Try 'blocks\.\*'"),
        ({"use": "ddp", "recompute": "nothing"}, "backend.recompute: 'nothing' matches no module"),
        ({"use": "fsdp", "ranks_per_copy": 0}, "backend.ranks_per_copy: must be 1 or more"),
        ({"use": "ddp", "timeout_in_s": 0}, "backend.timeout_in_s: must be greater than 0"),
        ({"use": "ddp", "units": "Block"}, "backend.units"),
    ],
)
def test_bad_options_are_named(backend, message):
    with pytest.raises(drawbar.ConfigError, match=message), trainer(backend=backend) as bad:
        bad.fit()
    assert not dist.is_initialized()


def test_recomputing_keeps_fewer_activations():
    def kept(backend):
        sizes = []
        with trainer(backend=backend) as each:
            model = each.model
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            model(recipe.table()["x"])
        return sum(sizes)

    assert kept(DDP(recompute="Block")) < 0.8 * kept(DDP())


def test_sparse_gradients_under_ddp():
    def fitted(save_dir, backend):
        torch.manual_seed(0)
        model = nn.ModuleDict({name: nn.Embedding(recipe.SAMPLES, 2, sparse=True) for name in ("used", "unused")})
        with drawbar.Trainer(
            model=model,
            loss=lambda model, batch: (model["used"](batch["index"]) - batch["y"]).square().mean(),
            train_data=recipe.rows(),
            optimizer="sgd",
            backend=backend,
            training={"num_train_steps": 3, "save_dir": save_dir, "device": "cpu"},
        ) as each:
            each.fit()
        return model.state_dict()

    assert_near(fitted("ddp", "ddp"), fitted("single", None), 1e-7)


def test_sparse_gradients_are_refused_for_nccl():
    backend, model = DDP(), nn.Embedding(3, 2, sparse=True)
    backend.start(torch.device("cpu"))
    with contextlib.closing(backend):
        wrapped = backend.wrap(model, model)
        backend.device = torch.device("cuda", 0)
        with pytest.raises(drawbar.ConfigError, match=r"sparse=True, which NCCL cannot reduce"):
            wrapped(torch.tensor([1]))


PROGRAM = """
import torch, torch.distributed as dist
import drawbar, rank_recipe as recipe

def train(backend, save_dir):
    return drawbar.Trainer(
        model=recipe.unlike_on_each_rank(), loss=recipe.masked, train_data=recipe.rows(), backend=backend,
        validation_data=recipe.rows(7), callbacks=[recipe.Seen()],
        optimizer={"use": "adamw", "lr": recipe.RATE, "weight_decay": 0.1},
        training={"num_train_steps": 3, "save_dir": save_dir, "max_grad_norm": recipe.MAX_NORM, "device": "cpu"},
    )

with train(None, "first") as first:
    first.fit()
assert not dist.is_initialized()
second = train("fsdp", "second")
second.fit(stop_after=1)
with train("ddp", "third") as third:  # while the second is still open
    third.fit()
second.fit()
assert second.evaluate()["eval/main/samples"] == 7
"""


@pytest.mark.slow
def test_a_program_with_several_trainers(monkeypatch):
    write_config()
    for name, value in (LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}).items():
        monkeypatch.setenv(name, str(value))
    processes = []
    try:
        for rank in range(2):
            monkeypatch.setenv("RANK", str(rank))
            processes.append(subprocess.Popen([sys.executable, "-c", PROGRAM]))
        assert [process.wait(LIMIT_IN_S) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for name in ("first", "second", "third"):
        assert_near(exported(name), plain_loop(mean_of(recipe.masked), seen(name)))


def test_a_group_that_the_program_made_is_left_to_it():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with trainer(backend="fsdp") as guest:
            assert guest.fit().finished
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.slow
@BACKENDS
@pytest.mark.parametrize("count", [1, 2])
def test_nccl_ends_where_a_plain_loop_does(backend, count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")
    config = write_config(backend=backend, training={"device": "cuda", "gradient_accumulation": 2})
    on_ranks(count, "run", config, "--stop-after", 3, env={"NCCL_SOCKET_IFNAME": "lo"})
    on_ranks(count, "run", config, env={"NCCL_SOCKET_IFNAME": "lo"})
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()), 1e-6)
