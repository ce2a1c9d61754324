"""Copies state aside, writes it in the background, and commits it once every rank has written."""

from __future__ import annotations

import functools
import json
import threading
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drawbar.base.codec import Encoder
from drawbar.base.errors import DrawbarError
from drawbar.checkpoint.format import ON_DEVICE, Checkpoint, Entries, checksum, write_manifest
from drawbar.checkpoint.ownership import file_name
from drawbar.checkpoint.staging import Reserve, host_buffers
from drawbar.checkpoint.store import CheckpointStore
from drawbar.checkpoint.tensor_file import chunks_of
from drawbar.comm.mesh import Mesh

RANK_SECTION = "rank"

_RESERVED_FROM = 2**16  # bytes of a tensor


class Snapshot(NamedTuple):
    step: int
    sections: Mapping[str, Any]
    """Trees that are the same on all ranks, but for `RANK_SECTION`."""
    learned: Collection[int]
    """The ids of the tensors that training computes: parameters and optimizer state."""
    manifest: Mapping[str, Any]
    revision: int
    """Above 0 when a step is saved again. The files then get new names, and the old manifest holds until replaced."""


class _File(NamedTuple):
    section: str
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    must_be_finite: list[str]


class _Job(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="drawbar-save", daemon=True)
        self._work = work
        self.outcome: dict[str, Any] = {}
        self.start()

    def run(self) -> None:
        try:
            self.outcome = {"result": self._work()}
        except Exception as error:
            self.outcome = {"error": str(error) or type(error).__name__}


class Saver:
    """All ranks call the same methods in the same order. Only `busy` may differ between them."""

    def __init__(self, store: CheckpointStore, mesh: Mesh, on_commit: Callable[[int, str], None]) -> None:
        self._store, self._mesh, self._on_commit = store, mesh, on_commit
        self._buffers: dict[tuple[str, str], Tensor] = {}
        self._reserve: Reserve | None = None
        self._job: _Job | None = None
        self._commit: Callable[[Entries], None] | None = None
        self._step = 0

    @property
    def busy(self) -> bool:
        return self._job is not None and self._job.is_alive()

    def prepare(self, sections: Mapping[str, Any], learned: Collection[int]) -> None:
        """Start to make the buffers that saving such sections will need."""
        own = [
            each for section, tree in sections.items() for each in self._share(section, tree, learned).tensors.values()
        ]
        if large := [each for each in own if each.nbytes >= _RESERVED_FROM]:
            self._reserve = Reserve(large)

    def save(self, snapshot: Snapshot, before: Callable[[], object], after: Callable[[Checkpoint], None]) -> None:
        """Returns once the state is copied. Rank 0 runs `before` and `after` around the commit, in the background."""
        self.wait()
        self._step, folder = snapshot.step, self._store.folder(snapshot.step)
        kept, self._buffers = self._buffers, {}
        staged = [self._stage(section, tree, snapshot.learned, kept) for section, tree in snapshot.sections.items()]
        self._reserve = None
        if self._mesh.device.type != "cpu":
            torch.get_device_module(self._mesh.device).synchronize()
        write = functools.partial(self._write, [file for file in staged if file], snapshot.revision)
        manifest = {"step": snapshot.step, "revision": snapshot.revision, **snapshot.manifest}

        def commit(files: Entries) -> None:
            if self._mesh.rank == 0:
                before()
                write_manifest(folder, manifest | {"files": files})
                after(Checkpoint(folder))

        if self._mesh.world_size == 1:  # nobody to wait for, so the commit need not wait for a step to end
            self._job = _Job(lambda: commit(write()))
        else:
            self._job, self._commit = _Job(write), commit

    def advance(self) -> None:
        """Go on from writing to committing, or from committing to done. Call it when no rank is `busy`."""
        if self._job is None:
            return
        self._job.join()
        job, commit, self._job, self._commit = self._job, self._commit, None, None
        outcomes = self._mesh.gather(job.outcome)
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                who = f" on rank {rank}" if len(outcomes) > 1 else ""
                raise DrawbarError(
                    f"saving {self._store.folder(self._step)} failed{who}: {outcome['error']}. "
                    "Earlier checkpoints are intact, and the same command resumes from the newest."
                )
        if commit:
            files = {name: entry for outcome in outcomes for name, entry in outcome["result"].items()}
            self._job = _Job(functools.partial(commit, files))
        else:
            self._on_commit(self._step, self._store.folder(self._step).url)

    def wait(self) -> None:
        while self._job is not None:
            self.advance()

    def join(self) -> None:
        """After a failure: let this rank's writing end, without counting on the other ranks."""
        if self._job is not None:
            self._job.join()

    def _stage(self, section: str, tree: Any, learned: Collection[int], kept: dict[Any, Tensor]) -> _File | None:
        file = self._share(section, tree, learned)
        if not file.tensors and "tree" not in file.metadata:
            return None
        return file._replace(tensors=self._copy(section, file.tensors, kept))

    def _share(self, section: str, tree: Any, learned: Collection[int]) -> _File:
        """What this rank writes of a section."""
        rank, encoder = self._mesh.rank, Encoder()
        encoded = encoder.encode(tree)
        home = rank if section == RANK_SECTION else 0
        tensors, offsets = {}, {}
        for name, tensor in encoder.tensors.items():
            if not tensor.is_cpu:
                encoder.references[name][ON_DEVICE] = True
            if shard := self._mesh.backend.shard_of(tensor):
                if shard.saves:
                    tensors[name], offsets[name] = shard.local, shard.offset
                continue
            # Ranks hold the same parameters and share the work of writing them. Of buffers, rank 0's count.
            owner = zlib.crc32(name.encode()) % self._mesh.world_size if id(tensor) in learned else home
            encoder.references[name]["rank"] = owner
            if owner == rank:
                tensors[name] = tensor
        metadata = {"offsets": json.dumps(offsets)} | ({"tree": json.dumps(encoded)} if rank == home else {})
        return _File(section, tensors, metadata, [name for name in tensors if id(encoder.tensors[name]) in learned])

    def _copy(self, section: str, tensors: Mapping[str, Tensor], kept: dict[Any, Tensor]) -> dict[str, Tensor]:
        buffers = {}
        for name, tensor in tensors.items():
            buffer = self._reserve.take(tensor) if self._reserve else kept.pop((section, name), None)
            if buffer is not None and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype):
                buffers[name] = buffer
        buffers |= host_buffers({name: tensor for name, tensor in tensors.items() if name not in buffers})
        self._buffers |= {(section, name): buffer for name, buffer in buffers.items()}
        return {name: buffers[name].copy_(each.detach(), non_blocking=each.is_cuda) for name, each in tensors.items()}

    def _write(self, files: list[_File], revision: int) -> Entries:
        for file in files:
            if nonfinite := next((name for name in file.must_be_finite if not _is_finite(file.tensors[name])), None):
                raise DrawbarError(
                    f"{nonfinite} in the {file.section} is not finite. Is the learning rate far too high?"
                )
        self._store.refuse_link(self._step)
        entries = {}
        for section, tensors, metadata, _ in files:
            name = file_name(section, self._mesh.rank, revision)
            chunks = chunks_of(tensors, metadata)
            (self._store.folder(self._step) / name).write(chunks)
            size = sum(map(len, chunks))
            entries[name] = {"section": section, "rank": self._mesh.rank, "bytes": size, "sha256": checksum(chunks)}
        return entries


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() < 2 or not tensor.numel():
        return True
    return all(extreme.isfinite() for extreme in torch.aminmax(tensor))  # needs no tensor-sized temporary
