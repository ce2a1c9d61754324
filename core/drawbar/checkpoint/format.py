"""One committed checkpoint: its manifest, its integrity, and reading its sections. docs/resume.md has the format."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from drawbar.base.codec import Reference, decode
from drawbar.base.errors import CheckpointError, DataError
from drawbar.base.protocols import TensorShard
from drawbar.base.rng import CPU
from drawbar.base.storage import Location, read_record, with_ranges
from drawbar.checkpoint.tensor_file import TensorFile

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SET_ASIDE = "manifest.damaged.json"
WEIGHTS_PREFIX = "weights."
FROZEN = "frozen"
ON_DEVICE = "on_device"

_CHUNK = 32 * 2**20

ShardOf = Callable[[Tensor], TensorShard | None]
Entries = dict[str, dict[str, Any]]
"""What a manifest says of each file, by its name."""
Verified = dict[str, str | None]
"""What is wrong with each shared file that was verified, if anything. Each is read once for all checkpoints."""


class DamagedCheckpoint(CheckpointError):
    """The checkpoint's files are not what was written."""


def unsharded(tensor: Tensor) -> None:
    return None


def checksum(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def write_manifest(folder: Location, content: Mapping[str, Any]) -> None:
    body = {"format": FORMAT_VERSION, **content}
    (folder / MANIFEST).write(json.dumps(body | {"sha256": _checksum_of(body)}, indent=1, allow_nan=False).encode())


class Checkpoint:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.manifest = _read_manifest(folder)
        self.step: int = self.manifest["step"]
        self.files: Entries = self.manifest["files"]
        self.frozen: Entries = self.manifest["frozen"]

    @cached_property
    def frozen_folder(self) -> Location:
        """It is beside the checkpoint's folder, or, if that is a link, beside what it leads to."""
        beside = self.folder.sibling(FROZEN)
        if self.folder.is_local and not beside.exists():
            return Location(os.path.realpath(self.folder.path)).sibling(FROZEN)
        return beside

    @property
    def metrics(self) -> dict[str, float]:
        """What was logged at this very step."""
        return {name: math.nan if value is None else value for name, value in self.manifest["metrics"].items()}

    @property
    def weight_names(self) -> list[str]:
        sections = {entry["section"] for entry in self.files.values()}
        return sorted(name.removeprefix(WEIGHTS_PREFIX) for name in sections if name.startswith(WEIGHTS_PREFIX))

    def verify(
        self, sections: Collection[str] | None = None, part: int = 0, parts: int = 1, verified: Verified | None = None
    ) -> str | None:
        """What is wrong with the files, if anything. Ranks share the work by each taking one `part`."""
        names = [name for name, entry in self.files.items() if sections is None or entry["section"] in sections]
        for name in names[part::parts]:
            if problem := verify_file(self.folder / name, self.files[name]):
                return f"{name} {problem}"
        verified = {} if verified is None else verified
        for name in list(self.frozen)[part::parts] if sections is None or "model" in sections else ():
            if name not in verified:
                verified[name] = verify_frozen(self.frozen_folder / name, self.frozen[name])
            if verified[name]:
                return verified[name]
        return None

    def section(self, name: str, shard_of: ShardOf = unsharded, saved_by: int = 0) -> Section:
        files = {entry["rank"]: self.folder / file for file, entry in self.files.items() if entry["section"] == name}
        return Section(files, shard_of, saved_by)

    def read(self, name: str, saved_by: int = 0, device: torch.device = CPU) -> Any:
        section = self.section(name, saved_by=saved_by)
        return section.read(section.tree, device=device)

    def frozen_section(self, file: str, shard_of: ShardOf = unsharded) -> Section:
        """With the files that hold the other rows of its tensor, if there are any."""
        files = [other for other, entry in self.frozen.items() if entry["names"] == self.frozen[file]["names"]]
        files.sort(key=lambda other: self.frozen[other].get("rows", ()))
        locations = {number: self.frozen_folder / other for number, other in enumerate(files)}
        return Section(locations, shard_of, read_ahead=_CHUNK * len(files) // len(self.frozen))


class Section:
    """A tree of state whose tensors are in the files of one or more ranks, whole or in parts."""

    def __init__(
        self, files: Mapping[int, Location], shard_of: ShardOf = unsharded, saved_by: int = 0, read_ahead: int = _CHUNK
    ) -> None:
        self._locations, self._shard_of, self._home, self._read_ahead = files, shard_of, saved_by, read_ahead
        self._files: dict[int, tuple[TensorFile, dict[str, list[int]]]] = {}
        home = self._open(saved_by)[0]
        self.tree: Any = json.loads(home.metadata["tree"]) if "tree" in home.metadata else _plain_tree(home)

    def read(self, tree: Any, like: Tensor | None = None, device: torch.device = CPU) -> Any:
        """`tree`, a part of this section's, with its tensors.

        One of `like`'s shape is laid out as that is. Any other is on `device` if it was saved from an accelerator.
        """

        def fetch(reference: Reference) -> Tensor:
            if like is not None and like.dim() and list(like.shape) == reference["shape"]:
                tensor = torch.empty_like(like.detach(), dtype=self.dtype(reference))
            else:
                place = device if reference.get(ON_DEVICE) else CPU
                tensor = torch.empty(reference["shape"], dtype=self.dtype(reference), device=place)
            self.fill(tensor, reference)
            return tensor

        return decode(tree, fetch)

    @torch.no_grad()
    def fill(self, tensor: Tensor, reference: Reference) -> None:
        """Read into `tensor`, or into this rank's part of it."""
        name, shape = reference["$tensor"], reference["shape"]
        target, offset, _ = self._shard_of(tensor) or TensorShard(tensor, (0,) * tensor.dim())
        missing = target.numel()
        for rank in self._likely_holders(reference, offset[0] if shape else 0):
            if not missing:
                return
            file, offsets = self._open(rank)
            if name in file.shapes:
                missing -= _copy_overlap(file, name, offsets.get(name, [0] * len(shape)), target, offset)
        if missing:
            raise DamagedCheckpoint(f"{self._locations[self._home]} and the files beside it do not hold all of {name}")

    def _likely_holders(self, reference: Reference, row: int) -> list[int]:
        if "rank" in reference:
            return [reference["rank"]]
        # Parts mostly are in rank order, so that a rank need not open every file.
        rows = reference["shape"][0] if reference["shape"] else 1
        guess = row // max(math.ceil(rows / len(self._locations)), 1)
        return sorted(self._locations, key=lambda rank: abs(rank - guess))

    def dtype(self, reference: Reference) -> torch.dtype:
        files = (self._open(rank)[0] for rank in self._likely_holders(reference, 0))
        return next(file.dtypes[reference["$tensor"]] for file in files if reference["$tensor"] in file.dtypes)

    def _open(self, rank: int) -> tuple[TensorFile, dict[str, list[int]]]:
        if rank not in self._files:
            file = open_tensors(self._locations[rank], read_ahead=self._read_ahead // len(self._locations))
            self._files[rank] = file, json.loads(file.metadata.get("offsets", "{}"))
        return self._files[rank]


def open_tensors(file: Location, read_ahead: int = 0) -> TensorFile:
    """Refuses a header that claims more than the file holds, before any memory is set aside for its tensors."""
    try:
        opened = TensorFile(file := with_ranges(file), read_ahead)
    except RecursionError:
        raise CheckpointError(f"{file} is not a safetensors file: its header is nested too deeply") from None
    for name, shape in opened.shapes.items():
        if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
            raise CheckpointError(f"{file} is not a safetensors file: {name} has no valid shape")
    claimed = sum(math.prod(shape) * opened.dtypes[name].itemsize for name, shape in opened.shapes.items())
    if claimed > _CHUNK and claimed > (size := file.size()):
        raise CheckpointError(f"{file} is cut short: it has {size:,} bytes, and its header lists {claimed:,}")
    return opened


def verify_frozen(file: Location, entry: Mapping[str, Any]) -> str | None:
    problem = verify_file(file, entry)
    return problem and f"{file}, which holds its frozen parameters, {problem}"


def verify_file(file: Location, entry: Mapping[str, Any]) -> str | None:
    try:
        if (size := file.size()) != entry["bytes"]:
            return f"has {size:,} bytes instead of {entry['bytes']:,}"
        file = with_ranges(file)
        content = (file.read(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK))
        return None if checksum(content) == entry["sha256"] else "does not match its checksum"
    except (FileNotFoundError, NotADirectoryError):
        return "is missing"


def _copy_overlap(file: TensorFile, name: str, stored_at: list[int], target: Tensor, target_at: tuple[int, ...]) -> int:
    """Copy what a stored part and `target` have in common, and return the number of elements."""
    if not target.dim():
        target.copy_(file.read(name))
        return 1
    source, destination = [], []
    for stored, stored_size, wanted, wanted_size in zip(
        stored_at, file.shapes[name], target_at, target.shape, strict=True
    ):
        low, high = max(stored, wanted), min(stored + stored_size, wanted + wanted_size)
        if low >= high:
            return 0
        source.append(slice(low - stored, high - stored))
        destination.append(slice(low - wanted, high - wanted))
    # Whole rows are read, so a few at a time: a rank that holds some columns must not need room for all.
    common, count = target[tuple(destination)], max(_CHUNK // 8 // math.prod(file.shapes[name][1:]), 1)
    for done in range(0, len(common), count):
        rows = range(source[0].start + done, min(source[0].start + done + count, source[0].stop))
        common[done : done + count].copy_(file.read(name, rows)[(slice(None), *source[1:])])
    return common.numel()


def _plain_tree(file: TensorFile) -> dict[str, Reference]:
    """The tree of an ordinary safetensors file, whose metadata may name a stored tensor for each tied one."""
    tree = {name: {"$tensor": name, "shape": shape, "rank": 0} for name, shape in file.shapes.items()}
    return tree | {alias: tree[name] for alias, name in file.metadata.items() if name in tree and alias not in tree}


def _read_manifest(folder: Location) -> dict[str, Any]:
    try:
        content = read_record(folder / MANIFEST)
    except DataError as error:
        raise DamagedCheckpoint(str(error)) from None
    if content is None:
        raise DamagedCheckpoint(f"{MANIFEST} is missing")
    try:
        manifest: dict[str, Any] = json.loads(content)
        claimed = manifest.pop("sha256", None)
        # A later format may check itself in another way. But this one with a changed number is only damaged.
        later = manifest["format"] > FORMAT_VERSION and claimed != _checksum_of(manifest | {"format": FORMAT_VERSION})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise DamagedCheckpoint(f"{MANIFEST} cannot be read") from None
    if later:
        raise CheckpointError(f"{folder} has format {manifest['format']}, which needs a newer Drawbar. Upgrade it.")
    if claimed != _checksum_of(manifest):
        raise DamagedCheckpoint(f"{MANIFEST} does not match its checksum")
    return manifest


def _checksum_of(body: Mapping[str, Any]) -> str:
    return checksum([json.dumps(body, sort_keys=True).encode()])
