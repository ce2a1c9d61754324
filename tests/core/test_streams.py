"""Iterable sources give the samples of an uninterrupted run across a stop."""

import random

import numpy as np
import pytest
import torch
from torchdata import nodes

import drawbar
import tiny
from drawbar.testing import tiny_run

SIZE = 40


def samples_of(source, save_dir, steps=25, accept_changes=False, stop_after=None, **keys):
    seen = []
    watch = tiny.on("on_batch_end", lambda batch: seen.extend(batch.tolist()))
    training = {"global_batch_size": 4, "save_dir": save_dir}
    loss = lambda model, batch: model[0].bias.sum()  # noqa: E731
    trainer = tiny.trainer(steps, training, loss=loss, train_data=source, callbacks=[watch], **keys)
    trainer.fit(stop_after=stop_after, accept_changes=accept_changes)
    return seen


class Counter:
    position = 0

    def __iter__(self):
        while self.position < SIZE:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StateOnTheIterator:
    def __iter__(self):
        return CountingIterator()


class CountingIterator(Counter):
    def __iter__(self):
        return self

    def __next__(self):
        if self.position == SIZE:
            raise StopIteration
        self.position += 1
        return self.position - 1


class BufferNotInTheState(Counter):
    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


class AlwaysFromTheLoadedState(Counter):
    start = 0

    def __iter__(self):
        self.position = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["position"]


class OwnGenerator:
    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(self.generator.permutation(SIZE).tolist())


class ReusedBuffer:
    def __iter__(self):
        buffer = torch.tensor(0)
        return (buffer.fill_(number) for number in range(SIZE))


class EpochSampler:
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(SIZE).tolist())


def node():
    return nodes.Mapper(nodes.SamplerWrapper(EpochSampler()), int)


@pytest.mark.parametrize("stops", [(3, 14), (10, 20)], ids=["within epochs", "at their ends"])
@pytest.mark.parametrize(
    ("make", "replays"),
    [
        (StateOnTheIterator, False),
        (node, False),
        (lambda: nodes.Loader(node()), False),
        (lambda: nodes.IterableWrapper(Counter()), False),
        (BufferNotInTheState, True),
        (AlwaysFromTheLoadedState, True),
        (OwnGenerator, True),
        (ReusedBuffer, True),
    ],
)
def test_each_sample_comes_once_an_epoch_across_stops(make, replays, stops, caplog):
    whole = samples_of(make(), "whole")
    assert sorted(whole[:SIZE]) == sorted(whole[SIZE : 2 * SIZE]) == list(range(SIZE))
    assert [each for stop in (*stops, None) for each in samples_of(make(), "cut", stop_after=stop)] == whole
    assert ("read again" in caplog.text) == replays


def test_a_stream_that_does_not_repeat_itself_resumes_only_if_that_is_accepted():
    samples_of(OwnGenerator(seed=1), "run", stop_after=3)
    with pytest.raises(drawbar.DataError, match="train_data gives other samples than before"):
        samples_of(OwnGenerator(seed=2), "run")
    assert len(samples_of(OwnGenerator(seed=2), "run", accept_changes=True)) == 22 * 4


def test_each_evaluation_of_a_stream_with_state_starts_at_its_front():
    seen = []
    watch = tiny.on("on_eval_batch", lambda batch: seen.append(batch.tolist()))
    keys = {"loss": lambda model, batch: model[0].bias.sum(), "validation_data": Counter(), "callbacks": [watch]}
    tiny.trainer(3, {"global_batch_size": 2, "eval_every_n": 1, "num_eval_steps": 1}, **keys).fit()
    assert seen == [[0, 1]] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("key", "indexed"), [("train_data", False), ("validation_data", True)])
def test_a_source_that_splits_itself_by_rank_is_refused(key, indexed):
    pytest.importorskip("drawbar_distributed")

    def files():
        return [f"images/{number}.png" for number in range(torch.distributed.get_rank(), 16, 2)]

    class Sharded:
        def __iter__(self):
            return iter(files())

    keys = {"train_data": list("abcd"), "validation_data": None, key: {"use": files} if indexed else Sharded()}
    with pytest.raises(drawbar.DrawbarError, match=f"{key}: gives rank 1 other samples"):
        tiny_run(ranks=2, backend="ddp", model=torch.nn.Linear(1, 1), loss=lambda model, _: model.bias.sum(), **keys)
