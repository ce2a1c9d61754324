"""Finds out which plugins load.

That takes importing them, and with them torch. So it is done in another process, where a crash harms nobody, and a
good result is remembered until the environment or the plugin's files change.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from drawbar.base.registry import PluginEntry

_LIMIT_IN_S = 120


def examine(plugins: Sequence[PluginEntry], in_detail: bool) -> dict[PluginEntry, dict[str, Any]]:
    """A "problem" for each plugin that does not load; with `in_detail`, the "doc" and "options" of the others."""
    if in_detail:
        return _load_elsewhere(plugins)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "drawbar"
    cache /= f"plugins-{_digest(sys.prefix)}.txt"
    environment = _environment()
    stamps = {
        plugin: _digest(environment, plugin, _files(plugin)) for plugin in plugins if plugin.distribution != "drawbar"
    }
    known: list[str] = []
    with suppress(OSError, ValueError):
        known = cache.read_text().split()
    findings = _load_elsewhere([plugin for plugin, stamp in stamps.items() if stamp not in known])
    problems = {plugin: finding for plugin, finding in findings.items() if "problem" in finding}
    if findings:
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_text("\n".join(stamp for plugin, stamp in stamps.items() if plugin not in problems))
    return problems


def _load_elsewhere(plugins: Sequence[PluginEntry]) -> dict[PluginEntry, dict[str, Any]]:
    findings: dict[PluginEntry, dict[str, Any]] = {}
    while waiting := [plugin for plugin in plugins if plugin not in findings]:
        with tempfile.NamedTemporaryFile("r") as answers:
            command = [sys.executable, "-P", "-m", "drawbar.cli.describing", answers.name]
            try:
                ended = subprocess.run(
                    command, input=json.dumps(waiting).encode(), capture_output=True, timeout=_LIMIT_IN_S
                )
                cause = f"importing it ends Python with exit code {ended.returncode}"
            except subprocess.TimeoutExpired:
                cause = f"importing it does not end within {_LIMIT_IN_S} s"
            # The first plugin without an answer is the one that ended the process.
            findings.update(zip(waiting, [*map(json.loads, answers), {"problem": cause}], strict=False))
    return findings


def _environment() -> list[str]:
    folders = [Path(entry) for entry in sys.path if entry]
    return [sys.version, *sorted(path.name for folder in folders for path in folder.glob("*.dist-info"))]


def _files(plugin: PluginEntry) -> list[tuple[str, int]]:
    with suppress(ImportError, ValueError, OSError):
        if spec := importlib.util.find_spec(plugin.target.partition(":")[0].partition(".")[0]):
            paths = [path for folder in spec.submodule_search_locations or [] for path in Path(folder).rglob("*.py")]
            return sorted((str(path), path.stat().st_mtime_ns) for path in paths or [Path(str(spec.origin))])
    return []


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
