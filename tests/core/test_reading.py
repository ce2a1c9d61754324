"""Reading leaves the data as it is, and each value arrives with its digits and under its own key."""

import json
import os
import random
import sqlite3
import tarfile
import tempfile
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

import drawbar
import tiny
from drawbar.base.tree import collate, to_device

TIMES = [1_700_000_000.25 + second for second in range(8)]


def train(data, watch, steps=3, callbacks=(), **training):
    def loss(model, batch):
        watch(batch)
        return model[0].bias.sum()

    settings = {"global_batch_size": 4, **training}
    tiny.trainer(steps, settings, loss=loss, train_data=data, callbacks=list(callbacks)).fit()


def predicted(data, predict, **training):
    keys = {"inference_data": data, "predict": predict, "output": "out.jsonl"}
    tiny.trainer(1, {"global_batch_size": 4, **training}, **keys).predict(checkpoint="none")
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def image_file():
    Image.new("L", (1, 1), 1).save("pixel.png")
    return Image.open("pixel.png")


def double_pixel(image):
    image.putpixel((0, 0), 2 * image.getpixel((0, 0)))
    return image.getpixel((0, 0))


def double_item(holder):
    holder[0] *= 2
    return float(holder[0])


@pytest.mark.parametrize("where", ["map", "collate", "stream"])
@pytest.mark.parametrize(
    ("make", "double"),
    [
        (lambda: torch.ones(1), double_item),
        (lambda: np.ones(1), double_item),
        (lambda: [1], double_item),
        (lambda: {0: 1}, double_item),
        (lambda: types.SimpleNamespace(x=torch.ones(1)), lambda graph: double_item(graph.x)),
        (lambda: Image.new("L", (1, 1), 1), double_pixel),
        (image_file, double_pixel),
    ],
)
def test_a_change_in_place_does_not_reach_the_next_epoch(make, double, where):
    rows, seen = [{"value": make()} for _ in range(4)], []

    class Stream:
        def __iter__(self):
            return iter(rows)

    if where == "collate":
        data = drawbar.Data(rows, collate=lambda samples: torch.tensor([double(each["value"]) for each in samples]))
    else:
        data = drawbar.Data(rows if where == "map" else Stream(), map=lambda sample: double(sample["value"]))
    train(data, lambda batch: seen.extend(batch.tolist()))
    assert set(seen) == {2}


def test_the_loss_may_change_what_was_not_stacked():
    rows = [{"image": Image.new("L", (1, 1), 1), "tags": ["a"]} for _ in range(4)]
    train(rows, lambda batch: (double_pixel(batch["image"][0]), batch["tags"][0].clear()))
    assert [(row["image"].getpixel((0, 0)), row["tags"]) for row in rows] == [(1, ["a"])] * 4


@pytest.mark.slow
def test_workers_do_not_share_a_position_in_any_file():
    texts = [f"{index:08}".encode() * 2048 for index in range(64)]
    with zipfile.ZipFile("rows.zip", "w") as zipped, tarfile.open("rows.tar", "w") as tar:
        for index, text in enumerate(texts):
            zipped.writestr(str(index), text)
            Path("member").write_bytes(text)
            tar.add("member", str(index))
    database = sqlite3.connect("rows.db")
    database.execute("create table rows (text)")
    database.executemany("insert into rows values (?)", [(text,) for text in texts])
    database.commit()
    with tempfile.TemporaryFile() as file, zipfile.ZipFile("rows.zip") as zipped, tarfile.open("rows.tar") as tar:
        file.write(b"".join(texts))
        file.seek(0)
        members, raw = tar.getmembers(), os.open("rows.zip", os.O_RDONLY)

        class Rows:
            fingerprint = "rows"

            def __len__(self):
                return len(texts)

            def __getitem__(self, index):
                os.read(raw, 1)
                file.seek(index * len(texts[0]))
                row = database.execute("select text from rows where rowid = ?", [index + 1]).fetchone()
                read = {file.read(len(texts[0])), zipped.read(str(index)), tar.extractfile(members[index]).read(), *row}
                return read == {texts[index]}

        right = []
        train(Rows(), right.extend, steps=12, num_workers=2, global_batch_size=32)
        assert all(right)
        assert (os.lseek(raw, 0, os.SEEK_CUR), os.lseek(file.fileno(), 0, os.SEEK_CUR)) == (0, 0)
    os.close(raw)
    database.close()


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, lambda generator: generator.random()),
        (np.random.RandomState, lambda generator: generator.rand()),
        (random.Random, lambda generator: generator.random()),
        (torch.Generator, lambda generator: torch.rand((), generator=generator).item()),
    ],
)
def test_generators_of_a_source_or_a_map_are_seeded_by_position(make, draw):
    class Noise:
        def __init__(self):
            self.transforms = [types.SimpleNamespace(generator=make())]

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return draw(self.transforms[0].generator)

    def noise(stop_after, save_dir):
        seen, enclosed = [], make()
        data = drawbar.Data(Noise(), map=lambda first: torch.tensor([first, draw(enclosed)]))
        watch = tiny.on("on_batch_end", lambda batch: seen.extend(batch.flatten().tolist()))
        keys = {"loss": lambda model, batch: model[0].bias.sum(), "train_data": data, "callbacks": [watch]}
        tiny.trainer(3, {"global_batch_size": 4, "save_dir": save_dir}, **keys).fit(stop_after=stop_after)
        return seen

    whole = noise(None, "whole")
    assert len(set(whole)) == 24
    assert noise(1, "cut") + noise(None, "cut") == whole


def sort_in_place(samples):
    samples.sort(key=len)
    return pad_sequence(samples, batch_first=True)


TEXTS = [torch.ones(1 + index * 3 % 8) for index in range(10)]


@pytest.mark.parametrize(
    "join",
    [
        sort_in_place,
        lambda samples: pad_sequence(sorted(samples, key=len), batch_first=True),
        lambda samples: pad_sequence(samples[::-1], batch_first=True),
        lambda samples: pad_sequence(random.sample(samples, len(samples)), batch_first=True),
    ],
)
def test_rows_keep_their_keys_under_a_collate_that_reorders(join):
    rows = predicted(drawbar.Data(TEXTS, collate=join), lambda model, batch: {"length": batch.sum(1)})
    assert rows == [{"__key__": index, "length": len(text)} for index, text in enumerate(TEXTS)]


def test_a_collate_that_keeps_the_order_keeps_its_batches():
    def join(samples):
        return {"x": torch.cat(samples), "lengths": list(map(len, samples)), "labels": torch.arange(len(samples))}

    rows = predicted(drawbar.Data(TEXTS, collate=join), lambda model, batch: {"place": batch["labels"]})
    assert [row["place"] for row in rows] == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


@pytest.mark.parametrize("join", [lambda samples: samples[1:], lambda samples: samples * 2])
def test_a_collate_that_drops_or_repeats_is_refused(join):
    with pytest.raises(drawbar.DrawbarError, match="`collate` drops or repeats"):
        predicted(drawbar.Data(list("abcd"), collate=join), lambda model, batch: {"text": batch})


@pytest.mark.parametrize("in_place", [True, False])
def test_sample_keys_follow_the_rows(in_place):
    def join(samples):
        samples = samples if in_place else list(samples)
        samples.sort(key=lambda sample: sample["row"])
        return collate(samples)

    rows, keys = [], []
    data = [{"row": row} if in_place else {"row": row, "__key__": row} for row in range(12)]
    watch = tiny.on("on_step_end", lambda run: keys.extend(run.sample_keys))
    train(drawbar.Data(data, collate=join), lambda batch: rows.extend(batch["row"].tolist()), callbacks=[watch])
    assert keys == rows[-12:]


def test_list_fields_come_back_by_sample():
    data = [{"tags": ["a", "b", "c"][:row], "ids": [row, 7, 8, 9], "pair": ("q", row)} for row in range(4)]
    assert predicted(data, lambda model, batch: batch) == [
        {**row, "__key__": key, "pair": list(row["pair"])} for key, row in enumerate(data)
    ]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], torch.bool),
        ([True, 2], torch.int64),
        ([True, 0.5], torch.float32),
        ([True, 0.1], torch.float64),
        ([1, 0.5], torch.float64),
        ([2**53 + 1, 2.0], torch.int64),
        ([np.float32(0.5), TIMES[0]], torch.float64),
        ([np.int64(2**40 + 1), np.float32(0.5)], torch.float64),
        ([torch.tensor(2**40 + 1), torch.tensor(0.5)], torch.float64),
        ([torch.tensor(1), torch.tensor(0.1)], torch.float32),
    ],
)
def test_mixed_numbers_are_stacked_exactly(values, dtype):
    batch = collate(values)
    assert batch.dtype == dtype
    assert batch.tolist() == [value.item() if hasattr(value, "item") else value for value in values]


@pytest.mark.parametrize("values", [[2**53 + 1, 0.5], [2**64, 1]])
def test_numbers_that_no_tensor_holds_are_refused(values):
    with pytest.raises(drawbar.DataError, match="field 'id'"):
        collate([{"id": value} for value in values])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (TIMES, torch.float64),
        ([1.0, 2.0**24 + 1, 3.0, 4.0], torch.float64),
        ([1e300, 1.5, 2.5, 3.5], torch.float64),
        ([0.1, 1 / 3, 123456.789, float("inf")], torch.float32),
    ],
)
def test_listed_numbers_are_float32_unless_that_distorts_them(values, dtype):
    seen = []
    train({"use": "tensors", "x": values, "shuffle": False}, seen.append, steps=1)
    assert {batch["x"].dtype for batch in seen} == {dtype}
    assert torch.equal(seen[0]["x"], torch.tensor(values[:4], dtype=dtype))


def test_mps_gets_no_float64(monkeypatch):
    moved, to = [], torch.Tensor.to

    def to_mps(tensor, target, **options):
        if target != torch.device("mps"):
            return to(tensor, target, **options)
        moved.append(tensor.dtype)
        return tensor

    batch = collate([{"score": 0.1, "time": time, "phase": np.complex128(1j), "row": 1} for time in TIMES])
    monkeypatch.setattr(torch.Tensor, "to", to_mps)
    assert to_device(batch, torch.device("mps"))["time"].tolist() == TIMES
    assert moved == [torch.float32, torch.complex64, torch.int64]
