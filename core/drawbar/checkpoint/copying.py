"""Copies a checkpoint into another run. The ranks share the work, and the manifest commits the copy."""

from __future__ import annotations

from collections.abc import Iterator

from drawbar.base.errors import CheckpointError
from drawbar.base.storage import Location, with_ranges
from drawbar.checkpoint.format import Checkpoint, Entries, write_manifest
from drawbar.checkpoint.store import CheckpointStore
from drawbar.comm.mesh import Mesh

_CHUNK = 32 * 2**20


def copy_frozen_files(checkpoint: Checkpoint, store: CheckpointStore, mesh: Mesh) -> None:
    _copy(checkpoint.frozen, checkpoint.frozen_folder, store.frozen, mesh)


def copy_files(checkpoint: Checkpoint, store: CheckpointStore, mesh: Mesh) -> None:
    _copy(checkpoint.files, checkpoint.folder, store.folder(checkpoint.step), mesh)


def copy_manifest(checkpoint: Checkpoint, store: CheckpointStore) -> None:
    write_manifest(store.folder(checkpoint.step), checkpoint.manifest)


def _copy(files: Entries, source: Location, target: Location, mesh: Mesh) -> None:
    if strays := [name for name in files if "/" in name or not name.endswith(".safetensors")]:
        raise CheckpointError(f"the manifest in {source} lists {strays[0]!r}, which is no file of a checkpoint")
    for name in list(files)[mesh.rank :: mesh.world_size]:
        (target / name).write(_Chunks(source / name, files[name]["bytes"]))
    mesh.backend.agree([0])  # all ranks are done


class _Chunks:
    """A file's content, which can be read again when a write is retried."""

    def __init__(self, file: Location, size: int) -> None:
        self._file, self._size = with_ranges(file), size

    def __iter__(self) -> Iterator[bytes]:
        return (self._file.read(start, min(start + _CHUNK, self._size)) for start in range(0, self._size, _CHUNK))
