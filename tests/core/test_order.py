import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import drawbar
from drawbar.data.plan import Cursor, Planner
from drawbar.data.source import BoundSource
from drawbar.data.split import Splitter

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def planner(size, batch_size, seed=0):
    return Planner({"main": BoundSource("main", "main", drawbar.Data(range(size)), seed, True)}, None, batch_size)


@seeded
@given(st.integers(1, 5000), st.integers(0, 2**63 - 1), st.integers(0, 10**9))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(drawbar.permute(range(size), size, seed, epoch)) == list(range(size))


@seeded
@given(st.integers(1, 200), st.integers(1, 70), st.integers(1, 9), st.integers(1, 5), st.integers(0, 1000))
def test_every_sample_comes_once_an_epoch_for_any_size_and_split(size, batch_size, world_size, accumulation, seed):
    plans = planner(size, batch_size, seed)
    splitters = [Splitter(plans.sources, rank, world_size, accumulation) for rank in range(world_size)]
    cursor, by_position = Cursor(0, {}), {}
    while len(by_position) < 2 * size:
        samples, cursor = plans.plan(cursor)
        shares = [splitter.split(samples) for splitter in splitters]
        rows = [row for share in shares for part in share for row in part.rows()]
        assert sorted(rows) == samples.rows()
        assert len(rows) == batch_size
        assert len({len(share) for share in shares}) == 1
        sizes = [sum(map(len, share)) for share in shares]
        assert max(sizes) - min(sizes) <= 1
        by_position |= {position: index for _, position, index in rows}
    for epoch in range(2):
        assert sorted(by_position[epoch * size + offset] for offset in range(size)) == list(range(size))


@seeded
@given(st.integers(1, 300), st.integers(1, 50), st.integers(1, 400))
def test_jumping_to_a_step_equals_walking_there(size, batch_size, step):
    walker, cursor = planner(size, batch_size), Cursor(0, {})
    for _ in range(step):
        walked, cursor = walker.plan(cursor)
    jumper = planner(size, batch_size)
    assert jumper.plan(jumper.advance(Cursor(0, {}), step - 1))[0].rows() == walked.rows()


def test_a_dataset_too_large_for_any_table_is_shuffled():
    indices = drawbar.permute(np.arange(10**15 - 1000, 10**15), 10**15, seed=1)
    assert len(set(indices)) == 1000
    assert set(indices * 10 // 10**15) == set(range(10))


def test_seeds_and_epochs_give_unrelated_orders():
    orders = [drawbar.permute(range(2000), 2000, seed, epoch) for seed in (0, 1) for epoch in (0, 1)]
    for one, other in itertools.combinations([np.arange(2000), *orders], 2):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.1


def test_all_orders_of_a_tiny_dataset_are_about_equally_likely():
    epochs = np.arange(24_000)[:, None]
    counts = Counter(map(tuple, drawbar.permute(np.tile(range(4), (len(epochs), 1)), 4, 0, epochs).tolist()))
    assert len(counts) == 24
    assert 850 < min(counts.values()) <= max(counts.values()) < 1150


def test_the_order_never_changes():
    """Stored runs hold only a position, so a new order would make them repeat and miss samples."""
    assert drawbar.permute(range(10), 10, 1).tolist() == [4, 5, 9, 1, 7, 6, 8, 2, 3, 0]
    assert planner(1024, 32).plan(Cursor(4, {"main": 128}))[0].indices[:2].tolist() == [877, 288]


def test_offsets_outside_the_range_are_refused():
    with pytest.raises(ValueError, match="range"):
        drawbar.permute([5], 5, 0)
