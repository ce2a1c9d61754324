"""`micro_batch_size`, `deterministic` and `threads` in one process. tests/system/test_same_bits.py has the ranks."""

import copy
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import drawbar
import tiny
from drawbar.comm.mesh import Mesh
from drawbar.comm.ordered_sum import OrderedSum
from drawbar.data.plan import Cursor, Planner
from drawbar.data.source import BoundSource
from drawbar.data.split import FixedSplitter
from drawbar.train.accumulator import MetricAccumulator

quick = settings(max_examples=40, deadline=None, derandomize=True)


def tree_sum(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return tree_sum(terms[:half]) + tree_sum(terms[half:])


@quick
@given(st.integers(1, 40), st.integers(1, 6))
def test_ranks_add_along_one_tree_and_keep_few_partial_sums(count, ranks):
    terms = torch.randn(count, 7, generator=torch.Generator().manual_seed(count)) * 10 ** torch.arange(count)[
        :, None
    ].fmod(5)
    shares = FixedSplitter({}, 0, ranks, 1).shares(range(count))
    barrier, slots = threading.Barrier(ranks, timeout=10), [None] * ranks

    def on_rank(rank):
        def all_gather(rows):
            slots[rank] = rows.clone()
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            return gathered

        total = OrderedSum(
            Mesh(SimpleNamespace(rank=rank, world_size=ranks, device=None, all_gather=all_gather)), shares
        )
        for number in shares[rank]:
            total.add(terms[number].clone())
            assert len(total._own.sums) <= 2 * math.log2(count + 1)
        return total.total(terms[0])

    with ThreadPoolExecutor(ranks) as pool:
        assert all(torch.equal(total, tree_sum(terms)) for total in pool.map(on_rank, range(ranks)))


class Laned:
    lanes = 4

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index


@quick
@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 5), st.sampled_from([range(50), Laned()]))
def test_the_micro_batches_do_not_depend_on_the_ranks(batch, size, ranks, dataset):
    sources = {"main": BoundSource("main", "main", drawbar.Data(dataset), 0, True)}
    samples, _ = Planner(sources, None, batch).plan(Cursor(0, {}))
    alone = [part.positions.tolist() for part in FixedSplitter(sources, 0, 1, size).split(samples)]
    of_ranks = [FixedSplitter(sources, rank, ranks, size).split(samples) for rank in range(ranks)]
    assert [part.positions.tolist() for parts in of_ranks for part in parts if len(part)] == alone
    assert len(set(map(len, of_ranks))) == 1
    assert sorted(np.concatenate(alone)) == list(range(batch))
    assert [len(part) for part in alone[:-1]] == [size] * (len(alone) - 1)


def test_a_rank_stays_with_its_lanes():
    sources = {"main": BoundSource("main", "main", drawbar.Data(Laned()), 0, True)}
    planner, cursor, lanes = Planner(sources, None, 16), Cursor(0, {}), set()
    for _ in range(9):
        samples, cursor = planner.plan(cursor)
        lanes |= {place % 4 for part in FixedSplitter(sources, 1, 2, 2).split(samples) for place in part.positions}
    assert lanes == {2, 3}


@quick
@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=12), st.integers(0, 12))
def test_exact_metrics_do_not_depend_on_order_ranks_or_a_save(values, cut):
    whole, first, second = (MetricAccumulator(exact=True) for _ in range(3))
    for slot, value in enumerate(values):
        whole.add("m", value)
        (first if slot < cut else second).add("m", values[-1 - slot])
    assert whole.compute(lambda own: [own]) == first.compute(lambda own: [second.rank_state_dict(), own])


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_is_the_whole_batchs(deterministic):
    seen, reference = tiny.Seen(), tiny.network()
    training = {"micro_batch_size": 5, "deterministic": deterministic, "max_grad_norm": 0.3}
    (trainer := tiny.trainer(callbacks=[seen], training=training)).fit()
    tiny.plain_loop(reference, torch.optim.AdamW(reference.parameters()), seen.batches, max_norm=0.3)
    tiny.assert_same_weights(trainer.model, reference, 1e-12)


def test_each_micro_batch_starts_from_the_steps_buffers_and_the_first_ones_are_kept():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    reference, seen, at_start = copy.deepcopy(model), tiny.Seen(), []
    model.register_forward_pre_hook(lambda m, _: at_start.append(int(m[0].num_batches_tracked)) if m.training else None)
    watch = tiny.on("on_batch_end", lambda: counts.append(at_start[-1]))
    counts = []
    tiny.trainer(2, {"micro_batch_size": 4}, model=model, callbacks=[seen, watch]).fit()
    for rows in seen.batches:
        reference(tiny.tensors()["x"][rows[:4]])
    assert counts == [0, 0, 0, 1, 1, 1]
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)


def test_noise_is_new_for_each_micro_batch_and_step_whatever_hooks_draw():
    def drawn(callbacks):
        def loss(model, batch):
            result = tiny.masked_loss(model, batch)
            return drawbar.LossResult(total=result.total, weight=result.weight, outputs={"noise": torch.rand(())})

        noise = []
        note = tiny.on("on_batch_end", lambda result: noise.append(float(result.outputs["noise"])))
        tiny.trainer(3, {"micro_batch_size": 4}, loss=loss, callbacks=[*callbacks, note]).fit()
        return noise

    assert len(set(plain := drawn([]))) == 9
    assert drawn([tiny.on("on_step_start", lambda: torch.rand(3))]) == plain


def test_torchs_settings_hold_for_the_job_alone():
    def settings():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    seen = []
    watch = tiny.on("on_step_end", lambda: seen.append(settings()))
    tiny.trainer(1, {"threads": 2, "deterministic": True}, callbacks=[watch]).fit()
    assert (seen, settings()) == ([(2, True)], (1, False))
    torch.set_num_threads(2)
    try:
        tiny.trainer(1, {"micro_batch_size": 4, "deterministic": True}, callbacks=[watch]).fit()
        assert (seen[1], settings()) == ((1, True), (2, False))
    finally:
        torch.set_num_threads(1)


def coupled(model, batch):
    return tiny.masked_loss(model, batch)


coupled.couples_samples = True


@pytest.mark.parametrize(
    ("keys", "training", "message"),
    [
        ({}, {"gradient_accumulation": 2}, "takes the place of gradient_accumulation"),
        ({"loss": coupled}, {}, "micro_batch_size: cannot be set, since the loss couples"),
        ({"model": nn.Sequential(nn.SyncBatchNorm(4))}, {}, "SyncBatchNorm"),
        ({"loss": lambda model, batch: model(batch["x"]).var()}, {}, "does not add up"),
    ],
)
def test_what_cannot_be_combined_is_refused(keys, training, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        tiny.trainer(2, {"micro_batch_size": 4, **training}, **keys).fit()


def test_the_size_is_part_of_the_signature():
    tiny.trainer(4, {"micro_batch_size": 4, "save_dir": "run"}).fit(stop_after=2)
    with pytest.raises(drawbar.ConfigError, match=r"training\.micro_batch_size: 4 -> 3"):
        tiny.trainer(4, {"micro_batch_size": 3, "save_dir": "run"}).fit()


def hungry(most, training=True):
    def loss(model, batch):
        if len(batch["x"]) > most and model.training == training:
            torch.empty(2**60, dtype=torch.uint8)
        return tiny.masked_loss(model, batch)

    return loss


@pytest.mark.parametrize(
    ("training", "loss", "advice", "cure"),
    [
        ({"micro_batch_size": 6}, hungry(3), "Lower training.micro_batch_size to 3", {"micro_batch_size": 3}),
        ({}, hungry(6), "micro_batch_size, which is not set, to 6; or raise .* to 2", {"gradient_accumulation": 2}),
        ({}, hungry(6, training=False), "Lower training.eval_batch_size to 6", {"eval_batch_size": 6}),
        ({"micro_batch_size": 1}, hungry(0), "No batch is smaller", None),
    ],
)
def test_running_out_of_memory_says_what_to_lower(training, loss, advice, cure):
    keys = {"loss": loss, "validation_data": drawbar.TensorSource(tiny.tensors())}
    with pytest.raises(torch.OutOfMemoryError, match=advice) as caught:
        tiny.trainer(2, training, **keys).fit()
    assert isinstance(caught.value, drawbar.DrawbarError)
    assert cure is None or tiny.trainer(2, training | cure, **keys).fit().finished


@pytest.mark.gpu
def test_a_gpu_that_runs_out_of_memory_says_what_to_lower():
    def loss(model, batch):
        return model(batch["x"]).sum() + torch.empty(2**42, device="cuda").sum()

    with pytest.raises(drawbar.DrawbarError, match=r"micro_batch_size to 3(?s:.*)CUDA out of memory"):
        tiny.trainer(2, {"micro_batch_size": 6, "device": "cuda"}, loss=loss).fit()
