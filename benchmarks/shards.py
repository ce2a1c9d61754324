"""The `webdataset` source beside the stock webdataset pipeline and `tarfile`, on the same local shards.

Both sides shuffle, give lists of 64 samples, run in one thread, and read from the page cache.
"""

from __future__ import annotations

import io
import json
import random
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from PIL import Image

import drawbar
from benchmarks.flatness import peak_allocated
from benchmarks.measuring import Bench, Row
from drawbar.assembly.specs import train_data_spec
from drawbar.data.loader import Loader
from drawbar.data.plan import Cursor
from drawbar_webdataset import WebDataset

BATCH, SHARDS = 64, 8
ORDER_CHUNK = 8192  # as the loader asks for it


def write_shards(folder: Path, count: int, field: str, content: Callable[[int], bytes], pax: bool = True) -> list[str]:
    """By default the library gives each member a pax header too, for a time with fractions of a second."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with webdataset.ShardWriter(
        f"{folder}/%03d.tar", maxcount=count // SHARDS, verbose=0, mtime=None if pax else 0
    ) as writer:
        for number in range(count):
            writer.write({"__key__": f"{number:08d}", field: content(number), "cls": number % 1000})
    return sorted(map(str, folder.iterdir()))


def noise(size: int, seed: int) -> bytes:
    return random.Random(seed).randbytes(size)


def jpeg(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(coarse).resize((256, 256), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def our_epoch(shards: list[str], decode: bool | str) -> int:
    """Opens the source too, with its indexes in the cache."""
    source, count = WebDataset(shards, decode=decode), 0
    for first in range(0, len(source), ORDER_CHUNK):
        indices = source.shuffled(np.arange(first, min(first + ORDER_CHUNK, len(source))), 0, 0).tolist()
        batches = (source.__getitems__(indices[start : start + BATCH]) for start in range(0, len(indices), BATCH))
        count += sum(len(batch) for batch in batches)
    return count


def stock_epoch(shards: list[str], decode: bool | str) -> int:
    pipeline = webdataset.WebDataset(shards, shardshuffle=SHARDS).shuffle(1000)
    batches = (pipeline.decode(decode) if decode else pipeline).batched(BATCH, collation_fn=None)
    return sum(len(batch) for batch in batches)


def our_indexing(shards: list[str]) -> int:
    """Includes grouping by key, the digest, and writing the indexes."""
    with tempfile.TemporaryDirectory() as empty:
        return len(WebDataset(shards, decode=False, cache_dir=empty))


def stock_indexing(shards: list[str]) -> int:
    members = 0
    for shard in shards:
        with tarfile.open(shard) as archive:
            members += len(archive.getmembers())
    return members // 2


def race(bench: Bench, what: str, count: int, ours: Callable[[], int], stock: Callable[[], int], least: float) -> Row:
    def all_samples(work: Callable[[], int]) -> None:
        if (done := work()) != count:
            raise RuntimeError(f"{what}: a contender gave {done:,} samples of {count:,}")

    contenders = {"ours": bench.timed(partial(all_samples, ours)), "stock": bench.timed(partial(all_samples, stock))}
    rates = [[count / seconds for seconds in side] for side in bench.take_turns(contenders, rounds=4).values()]
    return Row(what, rates[0], rates[1], "/s")


def throughput(bench: Bench) -> Iterator[Row]:
    folder = bench.folder / "shards"
    for size, count, least in (2_000, bench.size(24_000, 80), 10), (110_000, bench.size(4_000, 16), 5):
        for headers in "pax", "plain":
            shards = write_shards(folder, count, "bin", partial(noise, size), pax=headers == "pax")
            case = f"{size // 1000} kB, {headers} headers"
            epochs = partial(our_epoch, shards, False), partial(stock_epoch, shards, False)
            yield race(bench, f"samples read, {case} / webdataset", count, *epochs, least)
            indexing = partial(our_indexing, shards), partial(stock_indexing, shards)
            yield race(bench, f"samples indexed, {case} / tarfile", count, *indexing, 5)
    shards = write_shards(folder, count := bench.size(800, 16), "jpg", jpeg)
    epochs = partial(our_epoch, shards, "torchrgb"), partial(stock_epoch, shards, "torchrgb")
    yield race(bench, "samples read and decoded, 256 px JPEG / webdataset", count, *epochs, 1)


def assembly_of(settings: dict[str, Any], steps: int) -> Any:
    training = {"num_train_steps": steps, "global_batch_size": BATCH}
    return drawbar.Trainer(model=torch.nn.Identity(), training=training, **settings)._assembly


def planner_of(assembly: Any) -> Any:
    return assembly.build_planner(train_data_spec(assembly.spec))


def first_batch(settings: dict[str, Any], steps: int, cursor: Cursor) -> None:
    """From the config to the first batch, through the trainer's own loader, set to where a checkpoint would set it."""
    assembly = assembly_of(settings, steps)
    planner = planner_of(assembly)
    with assembly.start_fetcher(assembly.start_mesh(), planner.sources.values()) as fetcher:
        loader = Loader(planner, fetcher, steps)
        loader.load_state_dict(loader.state_dict() | cursor._asdict())
        assert loader.next().parts[0].size == BATCH


def resuming(bench: Bench) -> Iterator[Row]:
    count, listed, step = bench.size((8_000, 100_000, 10**6), (80, 100, 10))
    shards = write_shards(bench.folder / "shards", count, "bin", partial(noise, 2_000))
    # The same few files are listed many times, but each entry is opened as a shard of its own.
    entries = [{"url": shards[number % SHARDS], "nsamples": count // SHARDS} for number in range(listed)]
    (manifest := bench.folder / "large.json").write_text(json.dumps({"wids_version": 1, "shardlist": entries}))

    def source(shards: Any) -> dict[str, Any]:
        return {"use": "webdataset", "shards": shards, "decode": False}

    mixer = {"use": "weighted", "weights": {"a": 0.7, "b": 0.3}, "per": "sample"}
    cases: dict[str, dict[str, Any]] = {
        f"{SHARDS} shards": {"train_data": {"a": source(shards)}},
        "a mixture": {"train_data": {"a": source(shards[:5]), "b": source(shards[5:])}, "mixer": mixer},
        f"{listed:,} shards": {"train_data": {"a": source(str(manifest))}},
    }
    for name, settings in cases.items():
        cursors = {
            "late": planner_of(assembly_of(settings, step + 1)).advance(Cursor(0, {}), step),
            "early": Cursor(0, {}),
        }
        starts = {when: partial(first_batch, settings, step + 1, cursor) for when, cursor in cursors.items()}
        seconds = bench.take_turns({when: bench.timed(start) for when, start in starts.items()}, rounds=4)
        what = f"at step {step:,} / at step 0"
        yield Row(f"the first batch of {name}: {what}", seconds["late"], seconds["early"], "s")
        late, early = ([peak_allocated(start)] for start in starts.values())
        yield Row(f"its peak allocation: {what}", late, early, "B")


def rows(bench: Bench) -> Iterator[Row]:
    yield from throughput(bench)
    yield from resuming(bench)
