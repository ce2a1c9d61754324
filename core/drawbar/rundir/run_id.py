"""A logger's id for a run. It has a file of its own, because a run may be killed before its first checkpoint."""

from __future__ import annotations

import json
import os
import secrets
from typing import Any

from drawbar.base.errors import ConfigError, DrawbarError
from drawbar.base.storage import Location, address_of

_FORMAT = 1


def persistent_id(file: Location, given: str | None = None) -> str:
    """`given`, or else the id in `file`, or else a new one. It is stored there.

    A run that was moved keeps its id. A copy gets a new one, so that two runs never log to one place.
    """
    content, folder = file.read_if_present(), file.parent
    stored = _parse(content)
    if content is not None and stored is None:
        if given:
            return given  # the file may be someone else's, so it is not replaced
        advice = "Give the id, or remove the file to log to a new run."
        raise ConfigError(f"{file} is damaged, or from a newer Drawbar. {advice}", "id")
    run_id = given or (stored["id"] if stored and not _is_copy(folder, file.name, stored) else secrets.token_hex(6))
    if (wanted := {"format": _FORMAT, "id": run_id, "folder": address_of(folder)}) != stored:
        file.write(json.dumps(wanted).encode() + b"\n")
    return run_id


def _is_copy(folder: Location, name: str, stored: dict[str, Any]) -> bool:
    """Whether the folder in which the id was stored is another one, and still has that id."""
    if not isinstance(address := stored.get("folder"), str) or address == address_of(folder):
        return False
    try:
        original = Location(address, folder.retry_in_s)
        if (theirs := _parse((original / name).read_if_present())) is None:
            return False
        is_same = folder.is_local and original.is_local and os.path.samefile(folder.path, original.path)
    except (DrawbarError, OSError, TypeError, ValueError):
        return True  # the original may still be in use, and a new id overwrites nothing
    return theirs["id"] == stored["id"] and not is_same


def _parse(content: bytes | None) -> dict[str, Any] | None:
    try:
        stored = json.loads(content or b"")
    except ValueError:
        return None
    is_valid = isinstance(stored, dict) and stored.get("format") == _FORMAT and isinstance(stored.get("id"), str)
    return stored if is_valid else None
