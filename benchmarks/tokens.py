"""The `tokens` source beside a hand-written np.memmap loop, on the same windows of a file in the page cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.measuring import Bench, Row
from drawbar_data import Tokens

Reader = Callable[[NDArray[np.int64]], dict[str, Tensor]]


def by_hand(path: Path, length: int) -> Reader:
    """A slice for each sample, as in nanoGPT's `get_batch`, but with the file mapped only once."""
    data = np.memmap(path, np.uint16, "r")

    def read(indices: NDArray[np.int64]) -> dict[str, Tensor]:
        starts = (indices * length).tolist()
        inputs = torch.stack([torch.from_numpy(data[at : at + length].astype(np.int64)) for at in starts])
        targets = torch.stack([torch.from_numpy(data[at + 1 : at + 1 + length].astype(np.int64)) for at in starts])
        return {"inputs": inputs, "targets": targets}

    return read


def read_all(read: Reader, batches: NDArray[Any]) -> None:
    for indices in batches:
        read(indices)


def rows(bench: Bench) -> Iterator[Row]:
    generator, path = np.random.default_rng(0), bench.folder / "train.bin"
    generator.integers(0, 50_257, bench.size(50_000_000, 50_000), np.uint16).tofile(path)
    for batch_size, length in (64, 256), (8, 2048):
        source = Tokens(path, length)
        readers: dict[str, Reader] = {"ours": source.read_batch, "by hand": by_hand(path, length)}
        batches = generator.integers(0, len(source), (bench.size(2000, 4), batch_size))
        torch.testing.assert_close(*(read(batches[0]) for read in readers.values()), rtol=0, atol=0)
        contenders = {name: bench.timed(partial(read_all, read, batches)) for name, read in readers.items()}
        ours, theirs = ([batches.size / s for s in side] for side in bench.take_turns(contenders, rounds=6).values())
        yield Row(f"token windows read, {batch_size} of {length:,} a batch / np.memmap loop", ours, theirs, "/s")
