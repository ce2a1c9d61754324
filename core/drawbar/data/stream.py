"""Iterable sources, which can only be read from the front."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from drawbar.base import rng
from drawbar.base.codec import Encoder
from drawbar.base.errors import DataError, DrawbarError
from drawbar.base.rng import derive_seed
from drawbar.comm.mesh import Mesh
from drawbar.comm.rank_consistency import require_same_samples
from drawbar.data.sample_content import digest, private_copy
from drawbar.data.source import BoundSource
from drawbar.data.stream_state import adapted, has_state, scratch_copy

_END = object()
_COMPARED_SAMPLES = 8
_COMPARED_EVERY_N = 256
_log = logging.getLogger("drawbar")


class Stream:
    """A position in an iterable source. Every rank reads all of it and keeps its share."""

    def __init__(self, source: BoundSource, mesh: Mesh | None = None) -> None:
        self._source, self._mesh, self._dataset = source, mesh, adapted(source.dataset)
        self._draws = getattr(source.dataset, "draws_random", True)
        self._layout = getattr(self._dataset, "state_layout", None)
        self._iterator: Iterator[Any] | None = None
        self._loaded: Mapping[str, Any] | None = None  # until the next read, a source need not report what it loaded
        self._initial: Any = None
        self._last: Any = None
        self.epoch = self._offset = self._takes = 0

    def take(self, count: int, repeat: bool = True) -> list[Any]:
        """The next `count` samples; fewer only at the end of a source that is not to `repeat`."""
        taken: list[Any] = []
        with rng.preserved():
            while len(taken) < count:
                if (sample := self._next()) is not _END:
                    taken.append(private_copy(sample))  # at once: the source may fill the same buffer again
                elif self._offset == 0:
                    raise self._empty()
                elif repeat:
                    self._begin(self.epoch + 1)
                else:
                    break
        if taken:
            self._last = private_copy(taken[-1])
        if count and self._mesh and self._mesh.world_size > 1:
            self._takes += 1
            if self._takes.bit_count() == 1 or self._takes % _COMPARED_EVERY_N == 0:
                compared = [len(taken), taken[:_COMPARED_SAMPLES], taken[-1:]]
                require_same_samples(self._mesh, self._source.path, digest(compared))
        return taken

    def rewind(self) -> None:
        """Before each pass. After one that ended early, a source with state would go on from there."""
        self._begin(0)
        if self._initial is not None:
            self._dataset.load_state_dict(copy.deepcopy(self._initial))
        elif has_state(self._dataset):
            self._initial = copy.deepcopy(self._dataset.state_dict())

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return dict(self._loaded)
        iterator = None if self._iterator is self._dataset else self._iterator
        own = {
            key: each.state_dict() if has_state(each) else None  # type: ignore[union-attr]
            for key, each in (("source", self._dataset), ("iterator", iterator))
        }
        try:
            Encoder().encode(own)
        except DrawbarError:  # it would have to be pickled
            own = {"source": None}
        position = {"epoch": self.epoch, "offset": self._offset, "last": digest(self._last)}
        return position | own | {"layout": self._layout}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        has_own = (state["source"] is not None and has_state(self._dataset)) or state.get("iterator") is not None
        if not has_own:
            self._replay(state, "has no state_dict that can be stored")
        elif state.get("layout") != self._layout:
            self._replay(state, "was saved with a state that does not fit it")
        elif not self._state_is_complete():
            self._replay(state, "has a state_dict that does not bring back the same samples")
        else:
            self._restore(state)

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._begin(state["epoch"])
        self._announce_epoch()
        if state["source"] is not None:
            self._dataset.load_state_dict(copy.deepcopy(state["source"]))
        self._offset, self._loaded = state["offset"], state

    def _state_is_complete(self) -> bool:
        """Stop and resume copies of the source after its first samples. A shuffle buffer is often not in the state."""
        try:
            stopped, resumed, fresh = (self._on_copy() for _ in range(3))
            start = digest(stopped.take(_COMPARED_SAMPLES))
            resumed._restore(copy.deepcopy(stopped.state_dict()))
            following = digest(stopped.take(_COMPARED_SAMPLES))
            if digest(resumed.take(_COMPARED_SAMPLES)) == following:
                resumed._begin(resumed.epoch + 1)  # some start each later epoch from the loaded state as well
                if following == start or digest(resumed.take(_COMPARED_SAMPLES)) != following:
                    return True
            return digest(fresh.take(_COMPARED_SAMPLES)) != start  # then reading it again would do no better
        except Exception:  # not every source can be copied
            return True

    def _on_copy(self) -> Stream:
        stream = copy.copy(self)
        stream._dataset, stream._mesh = scratch_copy(self._dataset), None
        return stream

    def _replay(self, state: Mapping[str, Any], reason: str) -> None:
        path, epoch, offset = self._source.path, state["epoch"], state["offset"]
        if offset:
            _log.warning("%s %s, so its first %s samples are read again to find the position.", path, reason, offset)
        self._begin(epoch)
        with rng.preserved():
            self._skip_to(offset)
            if self._has_diverged(state) and epoch:
                # A generator of its own moves on with each pass, so the pass just begun was the first epoch's.
                for each in range(1, epoch + 1):
                    while self._next() is not _END:
                        pass
                    self._begin(each)
                self._skip_to(offset)
        if self._has_diverged(state):
            raise DataError(
                f"{path} gives other samples than before the stop, so resuming would repeat some and miss others. "
                "Seed its shuffle, or give it state_dict and load_state_dict. To go on regardless, accept the change "
                "(--accept-changes, or accept_changes=True)."
            )

    def _skip_to(self, offset: int) -> None:
        while self._offset < offset:
            if (sample := self._next()) is _END:
                path = self._source.path
                raise DataError(f"{path} ended after {self._offset:,} samples, before the run's position in it")
            if self._offset == offset:
                self._last = private_copy(sample)

    def _has_diverged(self, state: Mapping[str, Any]) -> bool:
        return "last" in state and state["last"] != digest(self._last)

    def _begin(self, epoch: int) -> None:
        self.epoch, self._offset, self._iterator = epoch, 0, None

    def _announce_epoch(self) -> None:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self.epoch)

    def _next(self) -> Any:
        if self._draws:
            rng.seed_host(derive_seed(self._source.seed, "stream", self.epoch, self._offset))
        try:
            if self._iterator is None:
                self._iterator = self._open()
            sample = next(self._iterator, _END)
        except Exception as error:
            error.add_note(f"Raised while reading {self._source.path}, sample {self._offset}.")
            raise
        self._offset += sample is not _END
        return sample

    def _open(self) -> Iterator[Any]:
        if self._offset == 0:
            self._announce_epoch()
        iterator, loaded, self._loaded = iter(self._dataset), self._loaded or {}, None
        if loaded.get("iterator") is not None:
            iterator.load_state_dict(loaded["iterator"])
        return iterator  # type: ignore[no-any-return]

    def _empty(self) -> DataError:
        message = f"{self._source.path} gave no samples{f' in epoch {self.epoch + 1}' if self.epoch else ''}."
        if isinstance(self._dataset, Iterator):
            message += " Use an object whose __iter__ starts anew, not a generator."
        return DataError(message)
