"""Iterable sources, which can only be read from the front."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from drawbar.base import rng
from drawbar.base.errors import DataError
from drawbar.base.rng import derive_seed
from drawbar.data.source import BoundSource

_END = object()
_log = logging.getLogger("drawbar")


class Stream:
    """A position in an iterable source. Every rank reads all of it and keeps its share, so ranks never disagree."""

    def __init__(self, source: BoundSource) -> None:
        self._source = source
        self._draws = getattr(source.dataset, "draws_random", True)
        self._has_state = hasattr(source.dataset, "state_dict") and hasattr(source.dataset, "load_state_dict")
        self._iterator: Iterator[Any] | None = None
        self.epoch = self._offset = 0

    def take(self, count: int, repeat: bool = True) -> list[Any]:
        """The next `count` samples; fewer only at the end of a source that is not to `repeat`."""
        taken: list[Any] = []
        with rng.preserved():
            while len(taken) < count:
                if (sample := self._next()) is not _END:
                    taken.append(sample)
                elif self._offset == 0:
                    message = (
                        f"{self._source.path} gave no samples{f' in epoch {self.epoch + 1}' if self.epoch else ''}."
                    )
                    if isinstance(self._source.dataset, Iterator):
                        message += " Use an object whose __iter__ starts anew, not a generator."
                    raise DataError(message)
                elif repeat:
                    self.epoch, self._offset, self._iterator = self.epoch + 1, 0, None
                else:
                    break
        return taken

    def state_dict(self) -> dict[str, Any]:
        own = self._source.dataset.state_dict() if self._has_state else None
        return {"epoch": self.epoch, "offset": self._offset, "source": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self._iterator = state["epoch"], None
        if self._has_state and state["source"] is not None:
            self._announce_epoch()
            self._source.dataset.load_state_dict(state["source"])
            self._offset = state["offset"]
            return
        self._offset = 0
        _log.warning(
            "%s is iterable and has no state_dict, so its first %s samples are read again to find the position.",
            self._source.path,
            f"{state['offset']:,}",
        )
        with rng.preserved():
            while self._offset < state["offset"]:
                if self._next() is _END:
                    raise DataError(
                        f"{self._source.path} ended after {self._offset:,} samples, before the run's position in it"
                    )

    def _announce_epoch(self) -> None:
        if hasattr(self._source.dataset, "set_epoch"):
            self._source.dataset.set_epoch(self.epoch)

    def _next(self) -> Any:
        if self._draws:
            rng.seed_host(derive_seed(self._source.seed, "stream", self.epoch, self._offset))
        try:
            if self._iterator is None:
                if self._offset == 0:
                    self._announce_epoch()
                self._iterator = iter(self._source.dataset)
            sample = next(self._iterator, _END)
        except Exception as error:
            error.add_note(f"Raised while reading {self._source.path}, sample {self._offset}.")
            raise
        self._offset += sample is not _END
        return sample
