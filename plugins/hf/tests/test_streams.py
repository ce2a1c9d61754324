"""Shuffled `datasets` streams, against the order that the library itself gives."""

import datasets
import pytest
import torch

import drawbar

SIZE, BATCH = 120, 10


def table(shards=4):
    return datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(num_shards=shards)


def numbers(shards):
    yield from ({"id": number} for shard in shards for number in range(shard, SIZE, 3))


STREAMS = {
    "plain": table,
    "tables": lambda: table().shuffle(seed=1, buffer_size=25),
    "larger than the data": lambda: table(1).shuffle(seed=1),
    "examples": lambda: datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": [0, 1, 2]}).shuffle(
        seed=2, buffer_size=16
    ),
    "mapped": lambda: table().map(dict).shuffle(seed=3, buffer_size=16).map(dict, batched=True, batch_size=7),
    "twice": lambda: table().shuffle(seed=4, buffer_size=30).shuffle(seed=5, buffer_size=8).with_format("torch"),
}


def samples_of(stream, save_dir, stop_after=None):
    seen = []

    class Watch:
        @drawbar.hookimpl
        def on_batch_end(self, batch):
            seen.extend(batch["id"].tolist())

    drawbar.Trainer(
        model=torch.nn.Linear(1, 1),
        loss=lambda model, batch: model.bias.sum(),
        train_data=stream,
        callbacks=[Watch()],
        training={"save_dir": str(save_dir), "num_train_steps": 3 * SIZE // BATCH, "global_batch_size": BATCH},
    ).fit(stop_after=stop_after)
    return seen


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_resumes_in_the_order_of_the_library_without_reading_again(name, tmp_path, caplog):
    stream, expected = STREAMS[name](), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        expected += [int(row["id"]) for row in stream]
    seen = [each for stop in (1, 5, 11, 12, 17, None) for each in samples_of(STREAMS[name](), tmp_path, stop)]
    assert seen == expected
    assert "read again" not in caplog.text


def test_a_shuffle_with_another_seed_is_refused(tmp_path):
    samples_of(table().shuffle(seed=1), tmp_path, 3)
    with pytest.raises(drawbar.DataError, match="Seed its shuffle"):
        samples_of(table().shuffle(seed=2), tmp_path)
