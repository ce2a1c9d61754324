"""Which of the files in a checkpoint's folder Drawbar wrote.

A manifest lists them. An interrupted save or prune leaves files without one, and those are known by their own header.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection
from urllib.parse import quote

from drawbar.base.errors import CheckpointError, DataError
from drawbar.base.local_files import is_temporary
from drawbar.base.storage import Location, read_record
from drawbar.checkpoint.format import MANIFEST, SET_ASIDE

_SECTION_FILE = re.compile(r"(model|optimizer|state|rank|weights\..*)-\d{5,}(\.r\d+)?\.safetensors")
_FROZEN_FILE = re.compile(r"[0-9a-f]{16}\.safetensors")
_MAX_STEM = 100


def file_name(section: str, rank: int, revision: int) -> str:
    """Users name their weights, so a section's name may be too long for a file, or differ from another only in case."""
    stem = quote(section, safe="", errors="replace")
    if len(stem) > _MAX_STEM or stem != stem.lower():
        stem = f"{stem[:_MAX_STEM]}~{hashlib.sha256(section.encode(errors='surrogatepass')).hexdigest()[:12]}"
    return f"{stem}-{rank:05d}{f'.r{revision}' if revision else ''}.safetensors"


def own_files(folder: Location, ignoring: Collection[str] = ()) -> list[str]:
    """A manifest that was set aside comes last, since it may be all that identifies a damaged file."""
    if not (names := [name for name in folder.names() if name not in ignoring]):
        return []
    known = listed(folder, "files")
    own = [name for name in names if name in known or is_temporary(name) or _is_section_file(folder / name)]
    manifests = [MANIFEST, SET_ASIDE] if own or known else [SET_ASIDE]
    return own + [name for name in manifests if name in names]


def listed(folder: Location, key: str) -> set[str]:
    """The names under `key` in the folder's manifests, damaged or not, as far as they can be read."""
    names: set[str] = set()
    for name in (MANIFEST, SET_ASIDE):
        try:
            manifest = json.loads(read_record(folder / name) or b"")
            if {"signature", "world_size", "sha256"} <= manifest.keys():  # other programs write a manifest.json too
                names.update(manifest[key])
        except (DataError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            continue
    return names


def is_frozen_file(file: Location) -> bool:
    return is_temporary(file.name) or (bool(_FROZEN_FILE.fullmatch(file.name)) and _has_header(file, "tree"))


def refuse_foreign_checkpoint(folder: Location) -> None:
    """Saving to `folder` must not replace another program's files of the same names."""
    taken = [name for name in folder.names() if name == MANIFEST or _SECTION_FILE.fullmatch(name)]
    if taken and not own_files(folder):
        raise CheckpointError(f"{folder} holds a {taken[0]} that Drawbar did not write. Move that folder away.")


def _is_section_file(file: Location) -> bool:
    return bool(_SECTION_FILE.fullmatch(file.name)) and _has_header(file, "offsets")


def _has_header(file: Location, key: str) -> bool:
    """Whether its metadata begins as Drawbar writes it. An empty file is what an interrupted upload may leave."""
    expected = f'{{"__metadata__":{{"format":"pt","{key}":'.encode()
    try:
        if not (size := file.size()):
            return True
        found = file.read(0, min(size, 8 + len(expected)))[8:]  # after the header's length
    except (FileNotFoundError, IsADirectoryError):
        return False
    return found == expected
