"""Any number of ranks takes the step that a plain torch loop takes on the whole batch."""

from types import SimpleNamespace

import pytest
import torch

import rank_recipe as recipe
from harness import drawbar, read_metrics
from rank_recipe import assert_near, mean_of, plain_loop, seen, write_config
from ranks import exported, on_ranks

pytestmark = pytest.mark.slow

FSDP = {"use": "fsdp", "units": "Block"}
BACKENDS = pytest.mark.parametrize("backend", ["ddp", FSDP], ids=["ddp", "fsdp"])


@pytest.fixture(scope="module")
def order(tmp_path_factory):
    """The samples of each step in one process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("single"))
        drawbar("run", write_config())
        steps = seen()
    assert [len(step) for step in steps] == [recipe.BATCH] * recipe.STEPS
    return steps


@BACKENDS
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_same_samples_and_weights(order, backend, count, accumulation):
    on_ranks(count, "run", write_config(backend=backend, training={"gradient_accumulation": accumulation}))
    assert seen() == order
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), order))
    assert all(row["train/grad_norm"] > recipe.MAX_NORM for row in read_metrics("run"))  # so clipping was active


@pytest.mark.parametrize(
    ("count", "backend"),
    [
        (4, FSDP | {"ranks_per_copy": 2}),
        (2, {"use": "fsdp", "ranks_per_copy": 8}),
        (2, {"use": "fsdp", "units": ["blocks.*", "Linear"], "recompute": "Block", "reduce_every_micro_batch": True}),
        (2, FSDP | {"reshard_after_forward": False}),
        (2, {"use": "ddp", "recompute": "blocks.*"}),
    ],
    ids=["hybrid", "one unit", "nested units", "kept gathered", "ddp recomputing"],
)
def test_options_do_not_change_the_result(order, count, backend):
    on_ranks(count, "run", write_config(backend=backend, training={"gradient_accumulation": 2}))
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), order))


@BACKENDS
def test_a_loss_that_calls_another_method(order, backend):
    on_ranks(2, "run", write_config(backend=backend, loss="rank_recipe:encoding"))
    weights = exported("run")
    assert_near(weights, plain_loop(mean_of(recipe.encoding), order))
    assert torch.equal(weights["head.weight"], recipe.built().head.weight)  # not even decayed


@BACKENDS
def test_distillation(order, backend):
    teacher = recipe.built()
    frozen = {"teacher": "rank_recipe:teacher"}
    on_ranks(2, "run", write_config(backend=backend, loss="rank_recipe:distilling", frozen=frozen))
    context = SimpleNamespace(frozen={"teacher": teacher})
    assert_near(exported("run"), plain_loop(lambda model, batch: recipe.distilling(model, batch, context), order))


@BACKENDS
@pytest.mark.parametrize(("count", "batch"), [(2, recipe.BATCH), (3, 2)], ids=["uneven", "an empty rank"])
def test_a_contrastive_loss(backend, count, batch):
    config = write_config(backend=backend, loss="rank_recipe:contrastive", training={"global_batch_size": batch})
    on_ranks(count, "run", config)
    alone = SimpleNamespace(all_gather=lambda rows: rows)
    assert_near(exported("run"), plain_loop(mean_of(recipe.contrastive, context=alone), seen()))


def test_a_contrastive_loss_with_a_head_that_only_some_ranks_use(order):
    """Some ranks reduce the head's gradient before the gathered rows' gradient, and the others after it."""
    model, loss = "rank_recipe:with_a_large_head", "rank_recipe:contrastive_and_rarely"
    on_ranks(2, "run", write_config(model=model, loss=loss), limit=60)
    mean = mean_of(recipe.contrastive_and_rarely, context=SimpleNamespace(all_gather=lambda rows: rows))
    assert_near(exported("run"), plain_loop(mean, order, model=recipe.with_a_large_head()))


@BACKENDS
def test_terms_with_their_own_denominators(order, backend):
    def mean(model, batch):
        return mean_of(recipe.masked)(model, batch) + model(batch["x"]).square().sum(1).mean()

    config = write_config(backend=backend, loss="rank_recipe:two_terms", training={"gradient_accumulation": 2})
    on_ranks(3, "run", config)
    assert_near(exported("run"), plain_loop(mean, order))


@pytest.mark.parametrize(("backend", "accumulation"), [("ddp", 1), ("ddp", 3), (FSDP, 1), (FSDP, 3)], ids=str)
def test_parameters_that_some_ranks_or_all_leave_unused(order, backend, accumulation):
    model = {"use": "rank_recipe:Net", "spare": True}
    training = {"gradient_accumulation": accumulation}
    on_ranks(3, "run", write_config(backend=backend, model=model, loss="rank_recipe:rarely", training=training))
    assert {any(index % 20 == 0 for index in step) for step in order} == {True, False}
    assert_near(exported("run"), plain_loop(mean_of(recipe.rarely), order, model=recipe.built(spare=True)))


@pytest.mark.parametrize(
    ("backend", "loss"),
    [
        ("ddp", "masked"),
        (FSDP, "masked"),
        ("ddp", "zero_without_the_model"),
        ("fsdp", "zero_without_the_model"),
        (FSDP, "zero_after_the_model"),
    ],
    ids=str,
)
def test_ranks_without_a_valid_target(order, backend, loss):
    data = recipe.table(targets_every=13)
    valid = [int(data["mask"][step].any(1).sum()) for step in order]
    assert set(valid) == {0, 2}  # on some steps no rank has one, and on none do all three
    train_data = {"use": "rank_recipe:rows", "targets_every": 13}
    training = {"gradient_accumulation": 2}
    on_ranks(
        3, "run", write_config(backend=backend, loss=f"rank_recipe:{loss}", train_data=train_data, training=training)
    )
    assert_near(exported("run"), plain_loop(mean_of(recipe.masked), order, data))


@BACKENDS
def test_nan_on_one_rank_skips_the_step_on_all(order, backend):
    on_ranks(3, "run", write_config(backend=backend, loss={"use": "rank_recipe:nan_on", "index": order[1][0]}))
    assert_near(exported("run"), plain_loop(mean_of(recipe.nan_on, index=order[1][0]), order))
    assert read_metrics("run")[-1]["train/skipped_steps"] == sum(order[1][0] in step for step in order)


@pytest.mark.parametrize(("count", "batch"), [(3, 2), (2, 3)], ids=["an empty rank", "an empty micro-batch"])
def test_a_dummy_batch_brings_no_nan_from_outside_the_step(count, batch):
    training = {"global_batch_size": batch, "gradient_accumulation": 2}
    on_ranks(count, "run", write_config(loss={"use": "rank_recipe:nan_on", "index": 0}, training=training))
    assert read_metrics("run")[-1]["train/skipped_steps"] == sum(0 in step for step in seen()) < recipe.STEPS
    assert_near(exported("run"), plain_loop(mean_of(recipe.nan_on, index=0), seen()))


@pytest.mark.parametrize(("count", "backend"), [(1, None), (2, "ddp"), (3, "ddp"), (2, FSDP), (3, FSDP)], ids=str)
def test_each_validation_sample_counts_once(order, count, backend):
    sizes = {"odd": 101, "tiny": 2}
    sets = {name: {"use": "rank_recipe:rows", "size": size} for name, size in sizes.items()}
    on_ranks(count, "run", write_config(backend=backend, validation_data=sets, training={"eval_every_n": 2}))
    model = recipe.built()
    model.load_state_dict(plain_loop(mean_of(recipe.masked), order))
    logged = {name: value for row in read_metrics("run") for name, value in row.items()}
    for name, size in sizes.items():
        assert logged[f"eval/{name}/samples"] == size
        expected = mean_of(recipe.masked)(model, recipe.table(size)).item()
        assert logged[f"eval/{name}/loss"] == pytest.approx(expected, abs=1e-10)
