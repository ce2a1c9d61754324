"""Parameters that are not trained: written once, to files that a run's checkpoints share.

The files are cut by size alone and named after their content, so they are the same on any number of ranks.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from drawbar.base.codec import Encoder
from drawbar.base.errors import DrawbarError, StorageError
from drawbar.base.storage import Location
from drawbar.base.tensor_bytes import bytes_of, flat_bytes
from drawbar.checkpoint.format import Checkpoint, Entries, Verified, checksum, verify_file, verify_frozen
from drawbar.checkpoint.store import CheckpointStore
from drawbar.checkpoint.tensor_file import chunks_of
from drawbar.comm.mesh import Mesh

# Below either, a self-contained checkpoint is worth more than the space.
_MIN_BYTES, _MIN_SHARE = 2**20, 0.1
_FILE_BYTES = 256 * 2**20  # what a rank holds at a time, if the model is sharded or on a device
_TRANSFER_BYTES = 32 * 2**20
_log = logging.getLogger("drawbar")

State = Mapping[str, Any]


class _Content(NamedTuple):
    """What one file holds."""

    tensors: State
    rows: range | None = None
    """Of a tensor that is too large for one file."""


class FrozenFiles:
    """Knows which shared files hold what the model holds now. All ranks call alike."""

    def __init__(self, store: CheckpointStore, mesh: Mesh) -> None:
        self._store, self._mesh = store, mesh
        self._files: Entries = {}
        self._fingerprints: dict[str, object] = {}
        self._versions: dict[str, object] = {}  # on rank 0: of each file, when it was last known to be valid

    def begin(self, state: State, restored_from: Checkpoint | None = None) -> None:
        # A hook may yet freeze what the checkpoint shares.
        self._fingerprints, self._files = (
            self._fingerprint_frozen(state, names_in(restored_from.frozen if restored_from else {})),
            {},
        )
        if restored_from is None:
            return
        for file, entry in restored_from.frozen.items():
            section = restored_from.frozen_section(file)
            if all(state[name].dtype == section.dtype(reference) for name, reference in section.tree.items()):
                self._files[file] = entry
        self._record_versions(self._files)

    def update(self, state: State) -> Entries:
        """The files for a checkpoint of `state`. Those that are new are written now, from the model's own memory.

        A parameter that changed since the last call is left to the checkpoint, since it may well go on changing.
        """
        before, self._fingerprints = self._fingerprints, self._fingerprint_frozen(state)
        unchanged = [name for name, fingerprint in self._fingerprints.items() if fingerprint == before.get(name)]
        stable = set(unchanged).intersection(*self._mesh.gather(unchanged))
        lost = self._mesh.on_rank_zero(self._lost) if self._files else []
        intact = stable - names_in({file: self._files[file] for file in lost})
        self._files = {file: entry for file, entry in self._files.items() if intact.issuperset(entry["names"])}

        rest = without(state, self._files)
        new = {name: tensor for name, tensor in rest.items() if name in stable}
        if _bytes_in(new) >= max(_MIN_BYTES, _MIN_SHARE * _bytes_in(rest)):
            self._files |= (written := _write(self._store, self._mesh, _split(new)))
            self._record_versions(written)
        return dict(self._files)

    def _lost(self) -> list[str]:
        """Files that are gone or damaged. Only those that the store reports as modified are read."""
        folder, lost = self._store.frozen, []
        for file, entry in self._files.items():
            before, self._versions[file] = self._versions.get(file), _version_of(folder / file)
            if (before is None or before != self._versions[file]) and (problem := verify_file(folder / file, entry)):
                _log.warning("%s %s. What it held is saved again.", folder / file, problem)
                lost.append(file)
        return lost

    def _record_versions(self, files: Entries) -> None:
        if files:
            self._mesh.on_rank_zero(
                lambda: self._versions.update({f: _version_of(self._store.frozen / f) for f in files})
            )

    def _fingerprint_frozen(self, state: State, also: Collection[str] = ()) -> dict[str, object]:
        """Only the content shows every change: torch's version counter misses writes through `.data` and NumPy."""
        parameters = {name: value for name, value in state.items() if isinstance(value, nn.Parameter)}
        frozen = {name: p for name, p in parameters.items() if not p.requires_grad or name in also}
        found = {}
        for parameter in set(frozen.values()):
            shard = self._mesh.backend.shard_of(parameter)
            local = shard.local if shard else parameter.detach()
            if type(local) is Tensor and local.layout == torch.strided:
                found[parameter] = parameter.dtype, parameter.shape, _fingerprint(local)
        return {name: found[parameter] for name, parameter in frozen.items() if parameter in found}


class FrozenFileRepair:
    """Before a resume, writes damaged shared files anew from the model as built. All ranks call alike."""

    def __init__(self, store: CheckpointStore, mesh: Mesh) -> None:
        self._store, self._mesh = store, mesh
        self.verified: Verified = {}
        self._tried: set[str] = set()

    def is_needed(self) -> bool:
        """Whether the model must be built with its weights, although there is a checkpoint."""
        files = self._mesh.on_rank_zero(lambda: newest.frozen if (newest := self._store.newest_committed()) else {})
        if damaged := self._damaged(files):
            self.verified.clear()  # the run is not locked yet, so another trainer may just have been pruning
        return bool(damaged)

    def repair(self, checkpoint: Checkpoint, state: State, load_initial: Callable[[Collection[str]], None]) -> None:
        """`load_initial` gives the named parameters what they had when the run began, as far as it can."""
        damaged = {file: entry for file, entry in self._damaged(checkpoint.frozen).items() if file not in self._tried}
        self._tried.update(damaged)
        contents = [
            _Content({name: state[name] for name in entry["names"]}, range(*entry["rows"]) if "rows" in entry else None)
            for entry in damaged.values()
            if all(isinstance(state.get(name), nn.Parameter) for name in entry["names"])
        ]
        if contents:
            load_initial(names_in(damaged))
        for file in _write(self._store, self._mesh, contents, only=damaged):
            _log.warning(
                "%s was damaged or missing. The model as built has written it anew.", self._store.frozen / file
            )
            self.verified[file] = None
        for file in damaged:
            if problem := self.verified[file]:
                self.verified[file] = f"{problem}, and the model as built does not have those weights"

    def _damaged(self, files: Entries) -> Entries:
        own = [file for file in files if file not in self.verified][self._mesh.rank :: self._mesh.world_size]
        for found in self._mesh.gather({f: verify_frozen(self._store.frozen / f, files[f]) for f in own}):
            self.verified |= found
        return {file: entry for file, entry in files.items() if self.verified[file]}


def names_in(files: Entries) -> set[str]:
    return {name for entry in files.values() for name in entry["names"]}


def without(state: State, files: Entries) -> dict[str, Any]:
    shared = names_in(files)
    return {name: value for name, value in state.items() if name not in shared}


def _version_of(file: Location) -> object:
    """Changes when the file is written to, even if it keeps its size."""
    try:
        info = {key.lower(): value for key, value in file.info().items()}
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [info.get(key) for key in ("size", "etag", "mtime", "created")]


def _write(
    store: CheckpointStore, mesh: Mesh, contents: Sequence[_Content], only: Collection[str] | None = None
) -> Entries:
    """Each rank takes one file a round. With `only`, a file whose content gives it another name is not written."""
    written: Entries = {}
    for first in range(0, len(contents), mesh.world_size):
        outcome: dict[str, Any]
        own = _gather_own(mesh, in_round := contents[first : first + mesh.world_size])
        try:
            outcome = {"written": _write_file(store, in_round[mesh.rank], own, only)} if own else {}
        except (DrawbarError, OSError) as error:
            outcome = {"error": str(error)}
        del own
        for each in mesh.gather(outcome):
            if "error" in each:
                raise StorageError(f"saving the frozen parameters failed: {each['error']}")
            written |= each.get("written", {})
    return written


def _write_file(
    store: CheckpointStore, content: _Content, values: Mapping[Tensor, Tensor], only: Collection[str] | None
) -> Entries:
    metadata = {"tree": json.dumps((encoder := Encoder()).encode(content.tensors))}
    entry: dict[str, Any] = {"names": list(content.tensors)}
    if (rows := content.rows) is not None:
        offsets = {name: [rows.start] + [0] * (tensor.dim() - 1) for name, tensor in encoder.tensors.items()}
        metadata["offsets"], entry["rows"] = json.dumps(offsets), [rows.start, rows.stop]
    chunks = chunks_of({name: values[tensor] for name, tensor in encoder.tensors.items()}, metadata)
    file = f"{(digest := checksum(chunks))[:16]}.safetensors"
    if only is not None and file not in only:
        return {}
    (store.frozen / file).write(chunks)
    return {file: entry | {"bytes": sum(map(len, chunks)), "sha256": digest}}


def _gather_own(mesh: Mesh, contents: Sequence[_Content]) -> dict[Tensor, Tensor]:
    """For the file that has this rank's number, the values of each tensor."""
    own = {}
    for owner, (tensors, rows) in enumerate(contents):
        for tensor in dict.fromkeys(tensors.values()):
            values = _unsharded(mesh, tensor, rows)
            if owner == mesh.rank:
                own[tensor] = values.cpu()
            del values
    return own


def _unsharded(mesh: Mesh, tensor: Tensor, rows: range | None) -> Tensor:
    if (shard := mesh.backend.shard_of(tensor)) is None:
        return tensor.detach() if rows is None else tensor.detach()[rows.start : rows.stop]
    local, offset, shape = shard.local.detach(), shard.offset, tuple(tensor.shape)
    if rows is not None:
        local = local[max(rows.start - offset[0], 0) : max(rows.stop - offset[0], 0)]
        offset, shape = (max(offset[0] - rows.start, 0), *offset[1:]), (len(rows), *shape[1:])
    values = local.new_zeros(shape)
    if shard.saves and local.numel():
        values[tuple(slice(start, start + size) for start, size in zip(offset, local.shape, strict=True))] = local
    # An all-gather would pad each rank's part to the largest. As bytes, the sum keeps every bit.
    return mesh.all_reduce_everywhere(flat_bytes(values)).view(values.dtype).view(shape)


def _split(tensors: Mapping[str, Tensor]) -> list[_Content]:
    """Up to a file's size each. The names of a tied tensor stay together."""
    groups: list[dict[str, Tensor]] = []
    group_of: dict[Tensor, dict[str, Tensor]] = {}
    room = 0
    for name, tensor in tensors.items():
        if tensor not in group_of:
            if not groups or tensor.nbytes > room:
                groups.append({})
                room = _FILE_BYTES
            group_of[tensor], room = groups[-1], room - tensor.nbytes
        group_of[tensor][name] = tensor
    return [_Content(group, rows) for group in groups for rows in _row_ranges(next(iter(group.values())))]


def _row_ranges(tensor: Tensor) -> Sequence[range | None]:
    if tensor.nbytes <= _FILE_BYTES:
        return [None]
    rows, count = range(len(tensor)), max(_FILE_BYTES * len(tensor) // tensor.nbytes, 1)
    return [rows[start : start + count] for start in rows[::count]]


def _fingerprint(tensor: Tensor) -> int:
    """Never stored. XXH3 reads faster than memory is copied, where SHA-256 would take several times as long."""
    digest = xxhash.xxh3_128()
    for part in flat_bytes(tensor).split(_TRANSFER_BYTES):
        digest.update(bytes_of(part))
    return digest.intdigest()


def _bytes_in(state: State) -> int:
    return sum(tensor.nbytes for tensor in {value for value in state.values() if isinstance(value, Tensor)})
