"""The options that say how a file is read."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from typing import Literal

import attrs

import drawbar

Format = Literal["parquet", "csv", "jsonl"]


@attrs.frozen(kw_only=True)
class ReadOptions:
    """How to read files, where their names and content leave it open. The README of drawbar-tables lists each."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    quoting: bool | None = None
    escape: str | None = None
    names: Sequence[str] | None = None
    skip_lines: int | None = None
    skip_last_rows: int | None = None
    skip_repeated_header: bool | None = None
    missing: Sequence[str] = ()

    def __attrs_post_init__(self) -> None:
        for key, character in {"delimiter": self.delimiter, "escape": self.escape}.items():
            if character is not None and (len(character) != 1 or character in '"\r\n'):
                raise drawbar.ConfigError('must be one character; a tab is "\\t", in double quotes', key)
        for key, count in {"skip_lines": self.skip_lines, "skip_last_rows": self.skip_last_rows}.items():
            if count is not None and count < 0:
                raise drawbar.ConfigError(f"must be 0 or more, not {count}", key)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise drawbar.ConfigError(f"'{self.encoding}' is not an encoding, such as cp1252", "encoding") from None

    def check_used(self, formats: set[Format]) -> None:
        """Refuse an option that applies to none of these formats."""
        for key, value in attrs.asdict(self).items():
            # `quoting: true` is what the other formats do anyway.
            if key == "format" or value in (None, [], ()) or (key == "quoting" and value) or "csv" in formats:
                continue
            if key != "encoding" or "jsonl" not in formats:
                kind = "text files" if key == "encoding" else "CSV"
                raise drawbar.ConfigError(f"is for {kind}, and these files are {min(formats)}", key)
