import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import drawbar
from drawbar.testing import tiny_run
from drawbar_data import Balanced, Buckets, Weighted

LABELS = ["cat"] * 50 + ["dog"] * 7 + ["eel"] * 3
PETS = [{"targets": label, "weight": torch.tensor(float(label != "cat"))} for label in LABELS]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_weighted_follows_the_weights():
    counts = Counter(Weighted(range(3), [1, 0, 3], num_samples=8000))
    assert counts.keys() == {0, 2}
    assert counts[2] == pytest.approx(6000, abs=150)


def test_weighted_without_replacement_gives_each_sample_that_has_a_weight_once():
    assert sorted(Weighted(PETS, "weight", replacement=False)) == list(range(50, 60))


@pytest.mark.parametrize("key", ["targets", LABELS, lambda sample: sample["targets"]])
def test_balanced_takes_the_classes_in_turn_and_repeats_as_little_as_it_can(key):
    sampler = Balanced(PETS, key)
    epoch = list(sampler)
    assert len(epoch) == len(sampler) == 60
    assert all(len({LABELS[index] for index in epoch[start : start + 3]}) == 3 for start in range(0, 60, 3))
    repeats = {(LABELS[index], count) for index, count in Counter(epoch).items()}
    assert repeats == {("cat", 1), ("dog", 2), ("dog", 3), ("eel", 6), ("eel", 7)}
    assert set(sampler) != set(epoch)


def test_an_attribute_of_the_source_saves_reading_it():
    class Unreadable:
        targets = np.array([0, 0, 0, 1])

        def __len__(self):
            return 4

        def __getitem__(self, index):
            raise AssertionError

    assert list(Balanced(Unreadable())).count(3) == 2


def test_a_sample_that_the_source_drops_is_never_drawn():
    assert set(Balanced([{"targets": 1}, None])) == {0}


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([4, 8, torch.tensor(4), 4.0], {"batch_sizes": {4: 3}}, [[0, 2, 3], [1]]),
        ([torch.ones(2, 3), torch.ones(4, 6), np.ones((2, 3))], {"batch_sizes": {"2x3": 2}}, [[0, 2], [1]]),
        (
            [torch.ones(1, 2, 3), Image.new("L", (6, 4)), torch.ones(3, 2)],
            {"by": "aspect_ratio", "batch_sizes": {"3:2": 2}},
            [[0, 1], [2]],
        ),
        (
            [[1], [1, 2], "abc", torch.ones(9, 2)],
            {"by": "length", "boundaries": [2], "batch_sizes": {"inf": 2}},
            [[0], [1], [2, 3]],
        ),
        ([(1, 2), (2, 1), (1, 2)], {"batch_sizes": {"1x2": 2}}, [[0, 2], [1]]),
    ],
)
def test_what_buckets_go_by(values, options, expected):
    assert sorted(map(sorted, Buckets([{"a": value} for value in values], "a", batch_size=1, **options))) == expected


def test_drop_last_leaves_out_only_short_batches():
    sampler = Buckets(PETS, "targets", batch_size=3, drop_last=True)
    assert [len(batch) for batch in sampler] == [3] * len(sampler) == [3] * (16 + 2 + 1)


def test_each_step_of_a_run_has_one_bucket_at_its_size():
    class Observer:
        @drawbar.hookimpl
        def on_step_end(self, run):
            seen.append(run.sample_keys)

    rows = [torch.ones(2 if index < 12 else 5, 4) for index in range(18)]
    sampler, seen = {"use": "buckets", "key": len, "batch_sizes": {5: 2}}, []
    tiny_run(
        train_data=drawbar.Data(rows, sampler=sampler, global_batch_size=4),
        loss=lambda model, batch: model(batch).mean(),
        training={"num_epochs": 2},
        callbacks=[Observer()],
    )
    assert Counter((len(rows[step[0]]), len(step)) for step in seen) == {(2, 4): 6, (5, 2): 6}
    assert sorted(itertools.chain(*seen[:6])) == sorted(itertools.chain(*seen[6:])) == list(range(18))
    assert seen[:6] != seen[6:]


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (Weighted, {"weights": [1]}, "weights: has 1 values, but the source has 60"),
        (Weighted, {"weights": [-1] * 60}, "0 or more; got -1"),
        (Weighted, {"weights": [0] * 60}, "are all 0"),
        (Weighted, {"weights": "weight", "replacement": False, "num_samples": 11}, "cannot exceed the 10 samples"),
        (Balanced, {"key": "target"}, "key: .*no field 'target'.*targets"),
        (Balanced, {"key": torch.ones(60, 2)}, "must be text or one whole number"),
        (Balanced, {"key": [0.5] * 60}, "must be text or one whole number"),
        (Buckets, {"batch_sizes": {"cats": 1}}, "batch_sizes.cats: there is no such bucket.*cat"),
        (Buckets, {"batch_sizes": {"cat": 0}}, "batch_sizes.cat: must be 1 or more"),
        (Buckets, {"drop_last": True}, "the whole bucket 'eel'"),
        (Buckets, {"boundaries": [2, 1]}, "must be finite and rising"),
        (Buckets, {"boundaries": [2]}, "need a number for each sample"),
        (Buckets, {"by": "aspect_ratio"}, "has no single aspect ratio"),
    ],
)
def test_refusals(sampler, options, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        sampler(PETS, **({"key": "targets", "batch_size": 4} if sampler is Buckets else {}), **options)
