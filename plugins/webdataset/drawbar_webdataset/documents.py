"""Tells files that describe a data set, such as a README, from its samples."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

NAMES = (
    "readme|licen[cs]e|copying|notice|changelog|citation|authors|"
    "meta(?:data)?|dataset_infos?|manifest|classes|classnames|labels|_?stats"
)

_KEY = re.compile(rf"(?:.*/)?(?:{NAMES})", re.IGNORECASE | re.DOTALL)
_EXTENSIONS = {"cff", "csv", "html", "json", "jsonl", "md", "parquet", "pdf", "rst", "tsv", "txt", "yaml", "yml"}


def looks_like_document(key: str, fields: Collection[str]) -> bool:
    return bool(_KEY.fullmatch(key)) and all(field.rpartition(".")[2] in _EXTENSIONS for field in fields)


def documents(fields_by_key: Mapping[str, Collection[str]]) -> set[str]:
    """The keys that look like documents, have fields unlike any sample's, and are nested no deeper than the samples."""
    candidates = {key for key, fields in fields_by_key.items() if looks_like_document(key, fields)}
    samples = fields_by_key.keys() - candidates
    if not candidates or not samples:
        return set()
    layouts = {frozenset(fields_by_key[key]) for key in samples}
    depth = min(key.count("/") for key in samples)
    return {key for key in candidates if key.count("/") <= depth and frozenset(fields_by_key[key]) not in layouts}
