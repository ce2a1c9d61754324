"""`sampler` beside a source: torch's own samplers, and the kinds that people write."""

import itertools
import pickle
import random
from collections import Counter
from contextlib import closing

import attrs
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, WeightedRandomSampler

import drawbar
import tiny
from contracts import breaks
from drawbar.data.source import BoundSource
from drawbar.jobs.samples import samples_of
from drawbar.testing import check_sampler

SIZE = 10
ROWS = drawbar.TensorSource(tiny.tensors(SIZE))


class OwnGenerator:
    def __init__(self, generator):
        self.generator, self.indices = generator, list(range(SIZE))

    def __iter__(self):
        self.generator.shuffle(self.indices)
        return iter(self.indices)


@attrs.define
class WithSlots:
    generator: np.random.Generator

    def __iter__(self):
        return iter(self.generator.permutation(SIZE))


class Rotating:
    epoch = 0

    def __init__(self, dataset):
        self.size = len(dataset)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return ((index + self.epoch) % self.size for index in range(self.size))


class Growing(Rotating):
    def __len__(self):
        return min(3 + self.epoch, SIZE)

    def __iter__(self):
        return iter(range(len(self)))


class Ragged:
    """Each epoch has another number of batches."""

    def __iter__(self):
        cuts = sorted(random.sample(range(1, SIZE), random.randint(1, 3)))
        return iter(torch.randperm(SIZE).tensor_split(cuts))


class Counting:
    """Its order follows from how often it was iterated."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(SIZE))


def iterating(function):
    return type("Made", (), {"__iter__": lambda self: iter(function())})()


SHUFFLING = {
    "global generator": lambda: RandomSampler(ROWS),
    "torch generator": lambda: RandomSampler(ROWS, generator=torch.Generator().manual_seed(3)),
    "numpy generator": lambda: OwnGenerator(np.random.default_rng(3)),
    "unseeded numpy generator": lambda: OwnGenerator(np.random.default_rng()),
    "RandomState": lambda: OwnGenerator(np.random.RandomState(3)),
    "python generator": lambda: OwnGenerator(random.Random(3)),
    "in place": lambda: OwnGenerator(random),
    "slots": lambda: WithSlots(np.random.default_rng(3)),
    "set_epoch": lambda: Rotating,
    "nested set_epoch": lambda: BatchSampler(DistributedSampler(ROWS, num_replicas=1, rank=0), 3, False),
    "nested generator": lambda: BatchSampler(RandomSampler(ROWS, generator=torch.Generator()), 3, False),
    "nested in a config": lambda: {
        "use": "torch.utils.data:BatchSampler",
        "sampler": {"use": "torch.utils.data:RandomSampler"},
        "drop_last": False,
    },
    "ragged": Ragged,
}


def run(sampler, steps=12, stop_after=None, **training):
    """The trainer, and each step's samples."""
    seen, settings = tiny.Seen(), {"global_batch_size": 4, **training}
    trainer = tiny.trainer(steps, settings, train_data=drawbar.Data(ROWS, sampler=sampler), callbacks=[seen])
    trainer.fit(stop_after=stop_after)
    return trainer, seen.batches


def listed(sampler, step, **training):
    trainer = tiny.trainer(1, {"global_batch_size": 4, **training}, train_data=drawbar.Data(ROWS, sampler=sampler))
    with closing(trainer._assembly) as assembly:
        return samples_of(assembly, step)


@pytest.mark.parametrize("make", SHUFFLING.values(), ids=SHUFFLING)
def test_each_epoch_is_new_and_a_resume_and_the_listing_agree(make):
    whole, batches = run(make())
    order = list(itertools.chain(*batches))
    epochs = [tuple(order[start : start + SIZE]) for start in (0, SIZE, 2 * SIZE)]
    assert all(sorted(epoch) == list(range(SIZE)) for epoch in epochs)
    assert len(set(epochs)) == 3

    _, before = run(make(), stop_after=5, save_dir="stopped")
    resumed, after = run(make(), save_dir="stopped")
    assert before + after == batches
    tiny.assert_same_weights(resumed.model, whole.model)
    for save_dir in ("stopped", "never run"):
        rows = listed(make(), 8, save_dir=save_dir)
        assert [row["index"] for row in rows] == batches[7]
        assert [row["position"] for row in rows] == [sum(map(len, batches[:7])) + n for n in range(len(rows))]
        assert [row["epoch"] for row in rows] == [row["position"] // SIZE for row in rows]


def test_a_batch_sampler_trains_as_a_plain_loop_does():
    trainer, _ = run(BatchSampler(SequentialSampler(ROWS), 4, drop_last=False), steps=4)
    model = tiny.network()
    batches = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9], [0, 1, 2, 3]]
    tiny.plain_loop(model, torch.optim.AdamW(model.parameters()), batches, tiny.tensors(SIZE))
    tiny.assert_same_weights(trainer.model, model, atol=1e-12)


def test_weights_are_followed():
    _, batches = run(WeightedRandomSampler([3, 1] + [0] * 8, 50), steps=2, global_batch_size=1000)
    counts = Counter(itertools.chain(*batches))
    assert counts.keys() == {0, 1}
    assert counts[0] == pytest.approx(1500, abs=80)


@pytest.mark.parametrize(
    "generator",
    [lambda seed: torch.Generator().manual_seed(seed), np.random.RandomState, np.random.default_rng, random.Random],
)
def test_both_seeds_count_and_the_live_sampler_is_left_alone(generator):
    def make(seed):
        own = generator(seed)
        return RandomSampler(ROWS, generator=own) if isinstance(own, torch.Generator) else OwnGenerator(own)

    sampler = make(1)
    assert listed(sampler, 1) == listed(sampler, 1) != listed(make(2), 1)
    assert listed(sampler, 1) != listed(sampler, 1, seed=1)
    assert list(sampler) == list(make(1))


def test_a_far_step_is_reached_without_drawing_the_epochs_before():
    step = 10**12 + 2
    expected = [(position + position // SIZE) % SIZE for position in range(4 * step - 4, 4 * step)]
    assert [row["index"] for row in listed(Rotating, step)] == expected
    rows = listed(BatchSampler(SequentialSampler(ROWS), 4, False), 3 * 10**12)
    assert [(row["position"], row["index"]) for row in rows] == [(10**13 - 2, 8), (10**13 - 1, 9)]


@pytest.mark.parametrize(
    ("sampler", "epochs", "steps"),
    [(Growing, 4, 5), ([1, 2], 7, 4), (BatchSampler(range(SIZE), 3, False), 2.5, 10)],  # 3 + 4 + 5 + 6 samples
)
def test_num_epochs_counts_the_epochs_of_the_sampler(sampler, epochs, steps):
    settings = {"steps": None, "num_epochs": epochs, "save_dir": "run"}
    counts = [len(run(sampler, stop_after=stop, **settings)[1]) for stop in (3, None, None)]
    assert counts == [3, steps - 3, 0]


def test_another_order_needs_accepting():
    run([1, 2, 3, 4, 5, 6], stop_after=1, save_dir="run")
    data, seen = drawbar.Data(ROWS, sampler=[7, 8]), tiny.Seen()
    trainer = tiny.trainer(2, {"global_batch_size": 4, "save_dir": "run"}, train_data=data, callbacks=[seen])
    with pytest.raises(drawbar.ConfigError, match=r"train_data\.main\.sampler"):
        trainer.fit()
    trainer.fit(accept_changes=True)
    assert seen.batches == [[7, 8, 7, 8]]


def test_a_sampler_that_is_changed_during_the_run_is_refused():
    sampler = WeightedRandomSampler([1.0] * SIZE, 4)
    change = tiny.on("on_epoch_end", lambda: sampler.weights[:5].zero_())
    with pytest.raises(drawbar.ConfigError, match="sampler: was changed during the run"):
        tiny.trainer(
            3, {"global_batch_size": 4}, train_data=drawbar.Data(ROWS, sampler=sampler), callbacks=[change]
        ).fit()


@pytest.mark.slow
def test_workers_change_nothing():
    assert run(Ragged(), num_workers=1)[1] == run(Ragged())[1]


def test_a_validation_set_takes_the_first_epoch_each_time():
    seen = []
    watch = tiny.on("on_eval_batch", lambda batch: seen.append(batch["row"].tolist()))
    data = drawbar.Data(ROWS, sampler=[[4, 2], [], [9]])
    tiny.trainer(2, {"eval_every_n": 1}, validation_data=data, callbacks=[watch]).fit()
    assert seen == [[4, 2], [9]] * 2


def test_a_source_that_names_the_keys_gets_them():
    def source(sampler, global_batch_size=0):
        given.append((sampler, global_batch_size))
        return ROWS

    given, seen = [], tiny.Seen()
    tiny.trainer(1, train_data={"use": source, "sampler": "own", "global_batch_size": 3}, callbacks=[seen]).fit()
    assert (given, len(seen.batches[0])) == ([("own", 3)], 12)


def test_a_sampler_that_knows_the_number_of_ranks_but_has_no_rank_is_valid():
    sampler = Rotating(ROWS)
    sampler.world_size = 8
    assert run(sampler, steps=1)[1] == [[0, 1, 2, 3]]


def test_a_spawned_worker_does_not_get_the_sampler():
    source = BoundSource("train_data", "main", drawbar.Data(ROWS, sampler=iterating(lambda: [1])), 0, True)
    assert pickle.loads(pickle.dumps(source)).length == SIZE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": DistributedSampler(ROWS, 2, 0)}, "sampler: splits the samples by rank"),
        ({"sampler": BatchSampler(DistributedSampler(ROWS, 2, 0), 2, False)}, "splits the samples by rank"),
        ({"sampler": "torch.utils.data:DistributedSampler"}, "splits the samples by rank"),
        ({"sampler": Counting()}, "gives another order when the same epoch is drawn again"),
        ({"sampler": iterating(lambda: np.random.default_rng().integers(SIZE, size=50))}, "gives another order"),
        ({"sampler": iter([1])}, "starts a new epoch each time, got a list_iterator"),
        ({"sampler": iterating(lambda: itertools.repeat([1] * 1000))}, "has not ended after 2,000,000 indices"),
        ({"sampler": []}, "gives no samples"),
        ({"sampler": [1, SIZE]}, "gives the index 10, but the source has 10 samples"),
        ({"sampler": [-1]}, "gives the index -1"),
        ({"sampler": [0.5]}, "must give indices or lists of them, got 0.5"),
        ({"sampler": [[1], 2]}, "both batches and single indices"),
        ({"sampler": [1], "shuffle": True}, "shuffle: cannot be given with a sampler"),
        ({"sampler": [[1]], "global_batch_size": 2}, "global_batch_size: would have no effect"),
        ({"sampler": [1], "source": iterating(list)}, "not an iterable"),
        ({"sampler": tiny.on("on_step_end", lambda run: None)}, "has on_step_end, but its order"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        tiny.trainer(train_data=drawbar.Data(**{"source": ROWS} | settings)).fit()


def test_the_contract_check_finds_state_outside_the_sampler():
    drawn = []

    class Remembering(Rotating):
        def __iter__(self):
            drawn.append(self.epoch)
            return iter(range(1 + len(drawn) % 7 if self.epoch else 9))

    check_sampler({"use": Rotating}, ranks=1)
    with breaks("depends only on the seed and the epoch"):
        check_sampler({"use": Remembering}, ranks=1)
