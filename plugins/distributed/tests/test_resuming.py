"""Checkpoints of several ranks: exact with the same topology, and good for any other."""

import json
import signal
from pathlib import Path

import pytest
import safetensors.torch

import rank_recipe as recipe
from harness import checkpoint_steps, drawbar, read_metrics
from rank_recipe import assert_near, mean_of, plain_loop, seen, write_config
from ranks import Ranks, exported, on_ranks

pytestmark = pytest.mark.slow

FSDP = {"use": "fsdp", "units": "Block"}
BACKENDS = pytest.mark.parametrize("backend", ["ddp", FSDP], ids=["ddp", "fsdp"])
VALIDATION = {"dev": {"use": "rank_recipe:rows", "size": 22}}


def stored(save_dir, *sections):
    folder = Path(f"{save_dir}/checkpoints/step-{checkpoint_steps(save_dir)[-1]:09d}")
    files = json.loads((folder / "manifest.json").read_text())["files"]
    return {
        (entry["section"], entry["rank"]): safetensors.torch.load((folder / name).read_bytes())
        for name, entry in files.items()
        if entry["section"] in sections
    }


@BACKENDS
def test_sigkill_of_one_rank_and_a_rerun_give_the_same_bits(backend):
    config = write_config(
        backend=backend,
        model={"use": "rank_recipe:Net", "dropout": 0.3, "norm": True},
        validation_data=VALIDATION,
        training={"checkpoint_every_n": 3, "eval_every_n": 2, "num_train_steps": 12},
    )
    on_ranks(3, "run", config, "training.save_dir=unbroken")
    # The save of step 6 begins only once that of step 3 is committed.
    with Ranks(3, "run", config, "callbacks.kill={use: 'rank_recipe:Event', what: SIGKILL, step: 7}") as ranks:
        assert ranks.wait().codes == [1, -signal.SIGKILL, 1]
    assert "resuming" in on_ranks(3, "run", config).out
    sections = "model", "optimizer", "rank"
    assert_near(stored("run", *sections), stored("unbroken", *sections), 0)
    assert read_metrics("run") == read_metrics("unbroken")


@BACKENDS
def test_a_stream_resumes_at_a_step_that_is_dropped_whole(backend):
    data = {"use": "rank_recipe:Streamed", "map": "rank_recipe:but_the_second_step"}
    config = write_config(train_data=data, training={"num_train_steps": 3})
    drawbar("run", config, "training.save_dir=unbroken")
    drawbar("run", config, "--stop-after", 1)
    on_ranks(2, "run", config, f"backend={json.dumps(backend)}")
    assert_near(exported("run"), exported("unbroken"))


def test_a_run_moves_between_backends_and_rank_counts():
    config = write_config(callbacks={"seen": {"use": "rank_recipe:Seen"}, "lag": {"use": "rank_recipe:Lagging"}})
    drawbar("run", config, "training.save_dir=unbroken")
    stages = [(1, "single"), (3, FSDP), (2, "ddp"), (4, FSDP | {"ranks_per_copy": 2}), (2, "fsdp"), (1, "single")]
    for step, (count, backend) in enumerate(stages, 1):
        on_ranks(count, "run", config, f"backend={json.dumps(backend)}", "--stop-after", step)
    assert seen() == seen("unbroken")
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen()))
    assert_near(exported("run", "--weights", "lagging"), exported("unbroken", "--weights", "lagging"))
    assert read_metrics("run") == [pytest.approx(row) for row in read_metrics("unbroken")]


@pytest.mark.parametrize(("count", "backend"), [(3, "ddp"), (3, FSDP), (4, FSDP | {"ranks_per_copy": 2})], ids=str)
def test_each_number_is_stored_once_and_by_several_ranks(count, backend):
    on_ranks(count, "run", write_config(backend=backend))
    sizes = [sum(tensor.numel() for tensor in tensors.values()) for tensors in stored("run", "model").values()]
    whole = sum(parameter.numel() for parameter in recipe.Net().parameters())
    assert sum(sizes) == whole
    assert max(sizes) < 0.7 * whole


@BACKENDS
def test_named_weights_and_calls_between_steps_do_not_affect_training(backend):
    """After a pass without a backward, FSDP would keep the gathered parameters in the model."""
    sets = VALIDATION | {"slow": VALIDATION["dev"] | {"weights": "lagging"}}
    callbacks = {"lag": {"use": "rank_recipe:Lagging"}, "peek": {"use": "rank_recipe:Peeking"}}
    config = write_config(
        validation_data=sets, callbacks=callbacks, training={"eval_every_n": 1, "checkpoint_every_n": 2}
    )
    drawbar("run", config, "training.save_dir=single")
    on_ranks(2, "run", config, f"backend={json.dumps(backend)}")
    assert_near(exported("run"), exported("single"))
    rows = read_metrics("run")
    assert rows == [pytest.approx(row, rel=1e-9) for row in read_metrics("single")]
    assert rows[-1]["eval/slow/loss"] != rows[-2]["eval/dev/loss"]


def test_a_commit_waits_for_a_slow_rank_while_training_goes_on():
    callbacks = {"slow": {"use": "rank_recipe:SlowDisk", "rank": 1, "until_step": 4}}
    on_ranks(2, "run", write_config(backend=FSDP, callbacks=callbacks, training={"checkpoint_every_n": 5}))
    commits = [Path(f"commits.{rank}").read_text().splitlines() for rank in range(2)]
    assert commits[0] == commits[1]
    assert [json.loads(line)["saved"] for line in commits[0]] == [1, 5, 6]
    assert json.loads(commits[0][0])["committed_at"] >= 4


@BACKENDS
def test_batch_norm_scores_as_its_checkpoint_does(backend):
    model = {"use": "rank_recipe:Net", "norm": True}
    recomputing = ({"use": backend} if backend == "ddp" else backend) | {"recompute": "Block"}
    on_ranks(2, "run", write_config(backend=recomputing, model=model, validation_data=VALIDATION))
    (net := recipe.Net(norm=True).eval()).load_state_dict(exported("run"))
    assert net.blocks[0].norm.num_batches_tracked == recipe.STEPS
    expected = mean_of(recipe.masked)(net, recipe.table(22)).item()
    assert read_metrics("run")[-1]["eval/dev/loss"] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("optimizer", [{"use": "sgd", "momentum": 0.9}, {"use": "muon"}], ids=["sgd", "muon"])
def test_other_optimizers_resume_under_fsdp(optimizer):
    config = write_config(optimizer=optimizer)
    drawbar("run", config, "training.save_dir=single")
    on_ranks(3, "run", config, "backend=fsdp", "--stop-after", 3)
    on_ranks(2, "run", config, "backend=fsdp")
    assert_near(exported("run"), exported("single"))


NOISY = """
import torch
class Noisy(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad += torch.randn(parameter.shape)
        super().step()
"""


def test_an_optimizer_that_cannot_step_shards_is_named():
    Path("noisy.py").write_text(NOISY)
    config = write_config(optimizer={"use": "noisy:Noisy"}, backend="fsdp")
    assert "Noisy uses an operation that torch lacks for sharded" in on_ranks(2, "run", config, code=2).err


def test_a_warm_start_fills_a_model_built_on_meta():
    drawbar("run", config := write_config(), "training.save_dir=base")
    backend = json.dumps(FSDP | {"build_on_meta": True})
    on_ranks(3, "run", config, f"backend={backend}", "training.initial_checkpoint_dir=base")
    (model := recipe.Net()).load_state_dict(exported("base"))
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), seen(), model=model))
