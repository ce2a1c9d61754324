"""What a rank without samples runs, to stay in step with the others."""

import threading

import pytest
import torch

import drawbar
import tiny
from drawbar.data.loader import BatchFetcher, Loader
from drawbar.data.plan import Planner
from drawbar.data.reading import Reader
from drawbar.data.source import BoundSource
from drawbar.data.split import Splitter
from drawbar.data.workers import Workers
from harness import read_metrics


class Counting:
    """A stream of new samples."""

    def __iter__(self):
        return ({"raw": torch.tensor(float(number))} for number in range(12))


def on_rank(rank, count, source, **settings):
    feed = BoundSource("train_data", "main", drawbar.Data(source, shuffle=False, **settings), 0, training=True)
    feeds = {feed.path: feed}
    workers, splitter = Workers(Reader(feeds, False), 0), Splitter(feeds, rank, count, 1)
    return feed, BatchFetcher(workers, splitter, torch.device("cpu"), in_step=True)


def second_step(feed, fetcher, batch_size):
    loader = Loader(Planner({feed.name: feed}, None, batch_size), fetcher, 2)
    loader.next()
    (part,) = loader.next().parts
    return part


def in_place(keeps):
    def change(sample):
        raw = sample.pop("raw")
        return {"x": raw.add_(100)} if keeps(int(raw)) else None

    return change


@pytest.mark.parametrize("kept", [[6, 11], [7, 10], [10]], ids=str)
def test_a_dummy_batch_comes_from_the_step_however_few_of_its_samples_are_kept(kept):
    feed, fetcher = on_rank(1, 3, list(range(12)), map=lambda number: number if number < 6 or number in kept else None)
    part = second_step(feed, fetcher, 6)
    assert (part.size, part.data.tolist()) == (0, kept)


@pytest.mark.parametrize(("rank", "kept"), [(0, [8, 9]), (1, [7, 10])], ids=str)
def test_a_map_that_works_in_place_gets_no_sample_twice_in_training(rank, kept):
    feed, fetcher = on_rank(rank, 3, Counting(), map=in_place(lambda number: number < 6 or number in kept))
    part = second_step(feed, fetcher, 6)
    assert (part.size, part.data["x"].tolist()) == (0, [100 + number for number in kept])


def test_a_map_that_works_in_place_gets_no_sample_twice_in_evaluation():
    def halve(sample):
        sample["raw"] /= 2
        return sample

    feed, fetcher = on_rank(1, 2, Counting(), map=halve)
    seen = [batch.parts[0].data["raw"].tolist() for batch in fetcher.one_pass(feed, 4)]
    assert seen == [[1, 1.5], [3, 3.5], [5, 5.5]]


def test_a_batch_may_hold_what_cannot_be_copied():
    lock = threading.Lock()
    feed, fetcher = on_rank(1, 2, Counting(), collate=lambda samples: {"count": len(samples), "lock": lock})
    assert second_step(feed, fetcher, 4).data == {"count": 2, "lock": lock}


def test_a_rank_that_never_has_a_sample_gets_through_a_step_that_is_dropped_whole():
    feed, fetcher = on_rank(2, 3, Counting(), map=in_place(lambda number: number < 2))
    assert second_step(feed, fetcher, 2).data["x"].tolist() == [100, 101]


class Rows:
    def __iter__(self):
        data = tiny.tensors()
        return ({name: column[row] for name, column in data.items()} for row in range(48))


def in_terms(model, batch):
    result = tiny.masked_loss(model, batch)
    return drawbar.LossResult.from_terms({"fit": (result.total, result.weight)})


in_terms.term_weights = lambda batch: {"fit": batch["mask"].sum()}


def but_the_second_step(sample):
    return None if 12 <= sample["row"] < 24 else sample


@pytest.mark.parametrize("loss", [tiny.masked_loss, in_terms])
def test_a_stream_resumes_at_a_step_that_is_dropped_whole(loss):
    def trainer(save_dir):
        return tiny.trainer(
            4, {"save_dir": save_dir}, loss=loss, train_data=drawbar.Data(Rows(), map=but_the_second_step)
        )

    (unbroken := trainer("unbroken")).fit()
    trainer("run").fit(stop_after=1)
    (resumed := trainer("run")).fit()
    tiny.assert_same_weights(resumed.model, unbroken.model)
    assert read_metrics("run") == read_metrics("unbroken")


def test_a_stream_whose_map_returns_nothing_is_refused():
    with pytest.raises(drawbar.DataError, match="Does `map` return its result"):
        tiny.trainer(train_data=drawbar.Data(Rows(), map=lambda sample: None)).fit()
