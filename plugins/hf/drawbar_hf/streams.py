"""Exact resumes of shuffled `datasets` streams, whose own state leaves out the shuffle buffer and its generator.

`datasets` has no public way into its pipeline. The buffer here gives the order that the library's gives, and takes
its place in a copy of the stream. With another version of the library, Drawbar reads the epoch again.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import datasets
import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import BufferShuffledExamplesIterable

_VERSIONS = ("5.2.",)


def resumable(stream: Any) -> Any:
    known = datasets.__version__.startswith(_VERSIONS) and type(stream).__iter__ is datasets.IterableDataset.__iter__
    return _ShuffledStream(stream) if known and any(_shuffles(stream._ex_iterable)) else stream


class _ShuffledStream:
    def __init__(self, stream: Any) -> None:
        self._stream = copy.copy(stream)
        self._stream._ex_iterable = _with_saved_buffers(stream._ex_iterable)
        self._stream._prepare_ex_iterable_for_iteration()  # sets up the state
        # A seed also orders the shards, so a position under one means nothing under another.
        seeds = [int(copy.deepcopy(each.generator).integers(1 << 32)) for each in _shuffles(stream._ex_iterable)]
        self.state_layout = f"shuffle buffers {seeds}"

    def __iter__(self) -> Iterator[Any]:
        yield from self._stream

    def set_epoch(self, epoch: int) -> None:
        self._stream.set_epoch(epoch)

    def state_dict(self) -> Any:
        return _stored(self._stream.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self._stream.load_state_dict(_loaded(state))


class _Round(NamedTuple):
    """The buffer after a shuffle. The library copies its state for each sample, so this is never changed or copied."""

    rows: Any
    """A table, or a list of (key, example)."""
    generator: Any

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Buffer(BufferShuffledExamplesIterable):  # type: ignore[misc]
    """Fills up, shuffles, gives out all but half a buffer, and fills up again."""

    _state_dict: Any

    def _init_state_dict(self) -> Any:
        self._state_dict = {"input": self.ex_iterable._init_state_dict(), "round": None, "given": 0, "to_give": 0}
        return self._state_dict

    def load_state_dict(self, state_dict: Any) -> Any:
        return super(BufferShuffledExamplesIterable, self).load_state_dict(state_dict)  # past its warning

    def __iter__(self) -> Iterator[Any]:
        for state in self._rounds(([row] for row in self.ex_iterable), _shuffle_list):
            while state["given"] < state["to_give"]:
                key, example = state["round"].rows[state["given"]]
                state["given"] += 1
                yield key, dict(example)

    def _iter_arrow(self) -> Iterator[Any]:
        key = None

        def tables() -> Iterator[pa.Table]:
            nonlocal key
            for key, table in self.ex_iterable.iter_arrow():  # noqa: B007
                yield table

        for state in self._rounds(tables(), _shuffle_table):
            if state["given"] < state["to_give"]:
                state["given"] = state["to_give"]
                yield key, state["round"].rows[: state["to_give"]]

    def _rounds(self, chunks: Iterator[Any], shuffle: Callable[[list[Any], Any], Any]) -> Iterator[Any]:
        """The state after each shuffle, starting with the one that was loaded."""
        state = self._state_dict or {"round": None}
        generator, held = copy.deepcopy(self.generator), []
        if state["round"] is not None:
            generator.bit_generator.state = state["round"].generator
            yield state
            held = [state["round"].rows[state["to_give"] :]]
        count = sum(map(len, held))

        def shuffled(kept: int) -> Any:
            rows = shuffle(held, generator.permutation(count))
            state.update(round=_Round(rows, generator.bit_generator.state), given=0, to_give=count - kept)
            return rows[count - kept :]

        for chunk in chunks:
            held.append(chunk)
            if (count := count + len(chunk)) >= self.buffer_size:
                held, count = [shuffled(self.buffer_size // 2)], self.buffer_size // 2
                yield state
        if count:
            shuffled(0)
            yield state

    # Each of these makes a new instance of the library's class.
    def shift_rngs(self, value: int) -> Any:
        return _as_buffer(super().shift_rngs(value))

    def shuffle_data_sources(self, generator: np.random.Generator) -> Any:
        return _as_buffer(super().shuffle_data_sources(generator))

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        return _as_buffer(super().shard_data_sources(num_shards, index, contiguous))


def _shuffle_list(chunks: list[Any], order: Any) -> list[Any]:
    rows = [row for chunk in chunks for row in chunk]
    return [rows[index] for index in order]


def _shuffle_table(chunks: list[Any], order: Any) -> pa.Table:
    return pa.concat_tables(chunks).take(order)


def _as_buffer(stage: Any) -> _Buffer:
    return _Buffer(stage.ex_iterable, stage.buffer_size, stage.generator)


def _shuffles(stage: Any) -> Iterator[Any]:
    if isinstance(stage, BufferShuffledExamplesIterable):
        yield stage
    for each in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", []):
        yield from _shuffles(each)


def _with_saved_buffers(stage: Any) -> Any:
    stage = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _with_saved_buffers(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = list(map(_with_saved_buffers, stage.ex_iterables))
    return _as_buffer(stage) if isinstance(stage, BufferShuffledExamplesIterable) else stage


def _stored(state: Any) -> Any:
    """With each buffer as plain values, or as bytes in Arrow's stream format."""
    if isinstance(state, _Round):
        rows = state.rows
        if isinstance(rows, pa.Table):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
                writer.write_table(rows)
            rows = np.frombuffer(sink.getvalue(), np.uint8)
        else:
            rows = [(str(key), example) for key, example in rows]
        return {"buffered_rows": rows, "generator": state.generator}
    if isinstance(state, dict):
        return {key: _stored(value) for key, value in state.items()}
    return list(map(_stored, state)) if isinstance(state, list) else state


def _loaded(state: Any) -> Any:
    if isinstance(state, dict) and "buffered_rows" in state:
        rows = state["buffered_rows"]
        rows = pa.ipc.open_stream(rows.tobytes()).read_all() if isinstance(rows, np.ndarray) else rows
        return _Round(rows, state["generator"])
    if isinstance(state, dict):
        return {key: _loaded(value) for key, value in state.items()}
    return list(map(_loaded, state)) if isinstance(state, list) else state
