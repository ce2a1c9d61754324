import collections
import dataclasses
import itertools
import os
import random
import signal
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import drawbar
import tiny
from drawbar.data.reading import Reader
from drawbar.data.workers import Workers

WORKERS = [0, pytest.param(2, marks=pytest.mark.slow)]


def batches_of(data, steps=6, stop_after=None, **training):
    """What reaches the loss, one entry for each micro-batch."""
    seen = []
    watch = tiny.on("on_batch_end", lambda batch: seen.append(batch))
    trainer = tiny.trainer(
        steps,
        {"global_batch_size": 4, **training},
        loss=lambda model, batch: model[0].bias.sum(),
        train_data=data,
        callbacks=[watch],
    )
    trainer.fit(stop_after=stop_after)
    return seen


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


def more_noise(sample):
    return torch.cat([sample, torch.rand(1)])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("collate", "expected"), [(None, [[1, 0], [2, 3]]), (len, 2)])
def test_a_source_collates_its_own_samples_unless_told_otherwise(workers, collate, expected):
    class Ragged(list):
        def collate_samples(self, samples):
            return [sample + [0] * (2 - len(sample)) for sample in samples]

    seen = []
    tiny.trainer(
        1,
        {"global_batch_size": 2, "num_workers": workers},
        loss=lambda model, batch: seen.append(batch) or model[0].bias.sum(),
        train_data=drawbar.Data(Ragged([[1], [2, 3]]), collate=collate, shuffle=False),
    ).fit()
    assert seen == [expected]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_augmentation_depends_on_the_place_in_the_run_alone(workers, accumulation):
    data = drawbar.Data(Noisy(), map=more_noise)
    samples = torch.cat(batches_of(data, num_workers=workers, gradient_accumulation=accumulation))
    assert torch.equal(samples, torch.cat(batches_of(data, steps=12, global_batch_size=2)))
    assert samples[:, 1:].unique().numel() == 24 * 4  # new in each epoch, and in each generator
    assert not torch.equal(samples, torch.cat(batches_of(data, seed=1)))


def test_reading_leaves_the_training_generators_alone():
    def train(map):
        model = nn.Sequential(tiny.network(), nn.Dropout(0.5))
        tiny.trainer(model=model, train_data=drawbar.Data(drawbar.TensorSource(tiny.tensors()), map=map)).fit()
        return model

    tiny.assert_same_weights(train(lambda sample: sample | {"noise": torch.rand(3)}), train(None))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    note: object


@pytest.mark.parametrize("workers", WORKERS)
def test_batches_are_any_tree(workers):
    def sample(i):
        record = Record(torch.full((2,), i, dtype=torch.bfloat16), None)
        return {
            "pair": Pair(i, np.full(2, i, np.int16)),
            "text": f"s{i}",
            "record": record,
            "empty": torch.zeros(0),
            "flag": i == 1,
        }

    (batch,) = batches_of(drawbar.Data([sample(i) for i in range(4)], shuffle=False), 1, num_workers=workers)
    assert (
        batch["pair"].left.tolist()
        == batch["pair"].right[:, 0].tolist()
        == batch["record"].value[:, 1].tolist()
        == [0, 1, 2, 3]
    )
    assert (batch["text"], batch["record"].note, batch["empty"].shape) == (["s0", "s1", "s2", "s3"], [None] * 4, (4, 0))
    assert batch["flag"].tolist() == [False, True, False, False]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_collate_keeps_its_memory_layout(workers):
    images = torch.rand(4, 3, 200, 300)
    data = drawbar.Data(
        list(images), collate=lambda samples: torch.stack(samples).to(memory_format=torch.channels_last), shuffle=False
    )
    (batch,) = batches_of(data, 1, num_workers=workers)
    assert torch.equal(batch, images)
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.slow
def test_workers_last_through_epochs_and_evaluations_and_end_with_the_run():
    seen = []
    data = drawbar.Data(drawbar.TensorSource(tiny.tensors(12)), map=lambda sample: sample | {"pid": os.getpid()})
    watch = [
        tiny.on(hook, lambda batch: seen.extend(batch["pid"].tolist())) for hook in ("on_batch_end", "on_eval_batch")
    ]
    tiny.trainer(
        training={"num_workers": 2, "eval_every_n": 2}, train_data=data, validation_data=data, callbacks=watch
    ).fit()
    assert len(set(seen) - {os.getpid()}) == len(set(seen)) == 2
    for pid in set(seen):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.slow
def test_a_killed_worker_fails_the_run_instead_of_hanging_it():
    data = drawbar.Data(range(20), map=lambda index: os.kill(os.getpid(), signal.SIGKILL) if index == 13 else index)
    with pytest.raises(drawbar.DrawbarError, match=r"data worker \d died \(killed by SIGKILL\)"):
        batches_of(data, num_workers=2)


@pytest.mark.slow
def test_a_workers_cause_of_death_is_known_also_if_another_thread_reaps_it(monkeypatch):
    reaped, asked, waitpid = threading.Event(), threading.Event(), os.waitpid

    def receiver_comes_second(*arguments):
        if threading.current_thread() is threading.main_thread():
            status = waitpid(*arguments)
            if status[0]:
                reaped.set()
                asked.wait(10)
                time.sleep(0.1)  # the status is taken, and multiprocessing has not noted it yet
            return status
        reaped.wait(10)
        asked.set()
        return waitpid(*arguments)

    with closing(Workers(Reader({}, label_batches=False), 1)) as workers:
        pid = workers._workers[0]._process.pid
        monkeypatch.setattr(os, "waitpid", receiver_comes_second)
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(drawbar.DrawbarError, match=r"data worker 0 died \(killed by SIGKILL\)"):
            workers.submit("probe", "train_data")()


@pytest.mark.parametrize("workers", WORKERS)
def test_an_error_in_a_map_names_the_sample_and_keeps_its_traceback(workers):
    def fragile(index):
        return 1 / (index - 13)

    with pytest.raises(ZeroDivisionError) as caught:
        batches_of(drawbar.Data(range(20), map=fragile), num_workers=workers)
    assert caught.value.__notes__ == ["Raised while reading train_data, sample 13."]
    assert "in fragile" in str(caught.getrepr(style="native"))


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("accumulation", [1, 4])
def test_dropped_samples_shrink_the_step_and_are_counted(workers, accumulation):
    def keep(row):
        return row % 5 != 0 and not 12 <= row < 24  # all of the second step

    data = drawbar.Data(
        drawbar.TensorSource(tiny.tensors()), map=lambda s: s if keep(s["row"]) else None, shuffle=False
    )
    trainer = tiny.trainer(4, {"num_workers": workers, "gradient_accumulation": accumulation}, train_data=data)
    trainer.fit(stop_after=2)
    assert trainer.fit().metrics["train/dropped_samples"] == sum(not keep(row) for row in range(48))
    reference = tiny.network()
    batches = [list(filter(keep, range(start, start + 12))) for start in range(0, 48, 12)]
    tiny.plain_loop(reference, torch.optim.AdamW(reference.parameters()), batches)
    tiny.assert_same_weights(trainer.model, reference, atol=1e-12)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 3), (2, 5), (0.5, 2)])
def test_num_epochs(epochs, steps):
    seen = batches_of(TensorDataset(torch.arange(10)), None, num_epochs=epochs)
    assert len(seen) == steps
    assert len(set(torch.cat([batch[0] for batch in seen])[:10].tolist())) == min(4 * steps, 10)


def test_a_resume_reads_nothing_that_came_before():
    class Counting:
        fingerprint, reads = "same", 0

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.reads += 1
            return index

    batches_of(Counting(), 50, stop_after=49, save_dir="run")
    batches_of(source := Counting(), 50, save_dir="run")
    assert source.reads == 4


def test_batched_reads_are_used_by_sources_that_draw_nothing():
    class Batched(list):
        draws_random, fingerprint = False, "same"

        def __getitem__(self, index):
            raise AssertionError

        def __getitems__(self, indices):
            return [{"__key__": f"k{index}", "value": index} for index in indices]

    seen = tiny.Seen()
    data = drawbar.Data(Batched(range(12)), map=lambda sample: sample["value"], shuffle=False)
    tiny.trainer(1, loss=lambda model, batch: model[0].bias.sum(), train_data=data, callbacks=[seen]).fit()
    assert seen.batches == [[f"k{index}" for index in range(12)]]


def test_a_source_with_a_generator_of_its_own_is_not_resumed(caplog):
    class Unseeded(Noisy):
        def __getitem__(self, index):
            return np.random.default_rng().random(2)

    batches_of(Unseeded(), stop_after=2, save_dir="run")
    assert "a resume cannot be exact" in caplog.text
    with pytest.raises(drawbar.ConfigError, match="train_data: gives different samples for the same index"):
        batches_of(Unseeded(), save_dir="run")


class Counter(IterableDataset):
    def __init__(self):
        self.yielded = self.start = self.next = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for value in range(start, 8):
            self.next, self.yielded = value + 1, self.yielded + 1
            yield torch.tensor([value, torch.rand(())])


class StatefulCounter(Counter):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = self.next = state["next"]


@pytest.mark.parametrize("stop_after", [2, 3])
@pytest.mark.parametrize("kind", [Counter, StatefulCounter])
def test_iterables_resume_by_state_or_by_replay(kind, stop_after, caplog):
    unbroken = torch.cat(batches_of(drawbar.Data(kind(), map=more_noise)))
    assert unbroken[:, 0].tolist() == [*range(8)] * 3
    before = batches_of(drawbar.Data(kind(), map=more_noise), stop_after=stop_after, save_dir="run")
    after = batches_of(drawbar.Data(source := kind(), map=more_noise), save_dir="run")
    assert torch.equal(torch.cat(before + after), unbroken)
    assert ("read again" in caplog.text) == (kind is Counter)
    assert (source.yielded == 24 - 4 * stop_after) == (kind is StatefulCounter)


def test_an_iterable_validation_set_is_read_whole_each_time():
    loss = lambda model, batch: model[0].bias.sum()  # noqa: E731
    result = tiny.trainer(
        4, {"eval_every_n": 2, "global_batch_size": 3}, loss=loss, validation_data={"dev": Counter()}
    ).fit()
    assert result.metrics["eval/dev/samples"] == 8


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "train_data: has no samples"),
        (drawbar.TensorSource(torch.zeros(0, 3)), "train_data: has no samples"),
        (iter(()), "train_data gave no samples"),
        (itertools.islice(itertools.count(), 6), "in epoch 2. .*not a generator"),
        (DataLoader(range(4)), "Give its dataset"),
        ((torch.zeros(9, 2), torch.zeros(9)), "Wrap them in drawbar.TensorSource"),
        ({"x": torch.zeros(9, 2), "y": np.zeros(9)}, "Wrap them in drawbar.TensorSource"),
        (object(), "needs __len__ and __getitem__"),
        (drawbar.Data(Counter(), shuffle=True), "train_data.shuffle: an iterable"),
        (drawbar.Data(range(9), map=lambda sample: None), "every sample .* is dropped"),
        ([{"x": torch.zeros(n)} for n in range(1, 9)], r"train_data, samples .*cannot stack the samples' field 'x'"),
        ([{"x": 1}, {"y": 1}], "only some of them have 'x'"),
        ({"a": range(4), "b": range(4)}, "mixer: is required"),
        ({"use": "tensors", "path": "gone.npz"}, "train_data.path: cannot open gone.npz"),
        ({"use": "tensors", "x": [[1], [2]], "y": [1]}, "train_data: .*'x' has 2, 'y' has 1"),
        ({"use": "tensors", "x": [[1], [2, 3]]}, "train_data.x: expected rows of numbers"),
    ],
)
def test_bad_sources_are_named(data, message):
    with pytest.raises(drawbar.DrawbarError, match=message) as caught:
        batches_of(data)
    assert caught.value.exit_code == 2


def test_the_tensor_source_reads_batches_as_it_reads_rows():
    source = drawbar.TensorSource({"a": torch.rand(6, 2), "b": (np.arange(6), torch.rand(6) > 0.5)})
    batch = source.read_batch([4, 0, 4])
    for place, index in enumerate([4, 0, 4]):
        torch.testing.assert_close(
            {"a": batch["a"][place], "b": tuple(leaf[place] for leaf in batch["b"])}, source[index]
        )
    source[0]["a"].zero_()
    assert source[0]["a"].all()


def test_the_fingerprint_follows_content():
    x = torch.arange(12.0).view(6, 2)
    variants = [{"x": x}, {"y": x}, {"x": x.view(6, 1, 2)}, {"x": x.double()}, {"x": x.where(x != 7, 0)}]
    assert len({drawbar.TensorSource(tree).fingerprint for tree in variants}) == len(variants)
    assert (
        drawbar.TensorSource({"x": x.T.contiguous().T.numpy()}).fingerprint
        == drawbar.TensorSource({"x": x}).fingerprint
    )


def test_tensors_come_from_files_that_are_never_unpickled():
    safetensors.torch.save_file({"x": torch.arange(4)}, "a.safetensors")
    np.savez("a.npz", x=np.arange(4))
    np.savez("objects.npz", x=np.array([{}, {}]))
    torch.save({"x": torch.arange(4)}, "a.pt")
    for path in ("a.safetensors", "a.npz"):
        assert batches_of({"use": "tensors", "path": path, "shuffle": False}, 1)[0]["x"].tolist() == [0, 1, 2, 3]
    for path in ("objects.npz", "a.pt"):
        with pytest.raises(drawbar.ConfigError, match=r"train_data\.path: .* is not a valid"):
            batches_of({"use": "tensors", "path": path})
