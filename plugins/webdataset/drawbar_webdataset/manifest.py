"""Writes a manifest: a wids index that also names each shard's digest, with the shards' indexes beside it."""

from __future__ import annotations

import json
import os
from typing import Any

import drawbar
from drawbar_webdataset.index import Index
from drawbar_webdataset.listing import MANIFEST_VERSION
from drawbar_webdataset.store import index_name
from drawbar_webdataset.urls import has_credentials, is_pipe, reading_errors, redacted


class Manifest:
    def __init__(self, url: str) -> None:
        self.url = url
        self._folder = url[: url.rfind("/") + 1]
        self._indexes = url[len(self._folder) : -len(".json")] + ".indexes"

    def add(self, url: str, size: int | None, index: Index) -> dict[str, Any]:
        """Store `index`, and return the shard's row."""
        target = f"{self._folder}{self._indexes}/{index_name(index.summary.digest, size)}"
        with reading_errors(target):
            drawbar.Location(target).write(index.to_bytes())
        row = {"url": self.relative(url), "nsamples": index.summary.samples, "filesize": size}
        return {key: value for key, value in row.items() if value is not None} | {"digest": index.summary.digest}

    def write(self, rows: list[dict[str, Any]], classes: list[str] | None = None) -> None:
        own = {"version": MANIFEST_VERSION, "indexes": self._indexes}
        head = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "drawbar": own}
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
        lines += [f'  "classes": {json.dumps(classes)},'] if classes else []
        listed = ",\n".join(f"    {json.dumps(row)}" for row in rows)
        text = "\n".join(["{", *lines, '  "shardlist": [', listed, "  ]", "}\n"])
        with reading_errors(self.url):
            drawbar.Location(self.url).write(text.encode())

    def refuse_credentials(self, url: str) -> None:
        if has_credentials(self.relative(url)):
            advice = (
                "Write $NAME in its place, in single quotes, so that the command reads it from the environment."
                if is_pipe(url)
                else "Put the manifest in a folder above the shards, or use a pipe: command that reads it from $NAME."
            )
            raise drawbar.DataError(f"the manifest would store a credential that is part of {redacted(url)}. {advice}")

    def relative(self, url: str) -> str:
        """Shards below the manifest may move with it."""
        folder, url = _absolute(self._folder).rstrip("/") + "/", _absolute(url)
        return url.removeprefix(folder)


def _absolute(url: str) -> str:
    return url if "://" in url or is_pipe(url) else os.path.abspath(os.path.expanduser(url))
