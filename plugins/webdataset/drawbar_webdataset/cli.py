"""`drawbar shards`."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import drawbar
from drawbar_webdataset import packing
from drawbar_webdataset.cache import parse_size, show_size
from drawbar_webdataset.decoding import Decoder, SampleError
from drawbar_webdataset.listing import Entry, Lister, is_manifest
from drawbar_webdataset.manifest import Manifest
from drawbar_webdataset.progress import Progress
from drawbar_webdataset.reading import Shard
from drawbar_webdataset.store import DEFAULT_CACHE_SIZE, DEFAULT_RETRY_IN_S, Store, thread_map, threads_for
from drawbar_webdataset.urls import is_pipe, printable, reading_errors, redacted, without_query
from drawbar_webdataset.verification import Verifier

_MANIFEST = "index.json"
_MAX_VALUE = 70
_MAX_LAYOUTS = 8


def _reads_shards(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("--allow-pipe", is_flag=True, help="Run the pipe: commands that a manifest names."),
        click.option("--cache-size", type=parse_size, default=DEFAULT_CACHE_SIZE, metavar="SIZE", show_default=True),
        click.option("--cache-dir", metavar="FOLDER", help="For indexes, and copies of remote or compressed shards."),
        click.argument("patterns", metavar="SHARDS...", nargs=-1, required=True),
    ):
        command = decorate(command)
    return command


def _open(
    patterns: Sequence[str], cache_dir: str | None, cache_size: int, allow_pipe: bool
) -> tuple[Store, dict[str, list[Entry]]]:
    named = [re.fullmatch(r"([\w-]+)=(.+)", pattern) for pattern in patterns]
    # A folder such as `split=train` names no modality.
    parallel = {match[1]: match[2] for match in named if match and not os.path.exists(match[0].partition("/")[0])}
    shards = parallel if len(parallel) == len(patterns) > 1 else patterns
    return Store(cache_dir, cache_size, DEFAULT_RETRY_IN_S), Lister(DEFAULT_RETRY_IN_S, allow_pipe).modalities(shards)


@click.group()
def shards() -> None:
    """Make and check WebDataset tar shards.

    SHARDS is a brace pattern, a glob, a folder, a wids index or a wdinfo.json, on any URL. For parallel shards, give
    NAME=SHARDS for each modality.
    """


@shards.command(short_help="Pack a folder of files or of class folders.")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("output")
@click.option("--samples-per-shard", type=click.IntRange(min=1), default=10_000, show_default=True, metavar="N")
@click.option("--shard-size", type=parse_size, default="500MB", metavar="SIZE", show_default=True)
@click.option(
    "--classes/--no-classes", default=None, help="Label samples by their top folder.  [default: if all have one]"
)
@click.option("--classes-from", metavar="MANIFEST", help="Number the classes as an earlier pack did.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Mix the samples over the shards.")
def pack(
    folder: Path,
    output: str,
    samples_per_shard: int,
    shard_size: int,
    classes: bool | None,
    classes_from: str | None,
    shuffle: bool,
) -> None:
    """Pack a FOLDER of files or of class folders into shards, with a manifest, in the folder or URL OUTPUT.

    Files whose names differ only in the extension make one sample.
    """
    with reading_errors(output):
        target = drawbar.Location(output)
        existing = [name for name in target.names() if name == _MANIFEST or re.fullmatch(r"shard-\d+\.tar", name)]
    if existing:
        advice = "Remove the old shards, or choose another output."
        raise drawbar.DataError(f"{redacted((target / existing[0]).url)} exists already. {advice}")
    samples, left_out, documents = packing.gather(folder)
    if documents:
        _echo(f"Left out the documents {_abridged(documents)}.")
    if left_out:
        _echo(
            f"warning: left out {_count(len(left_out), 'file')} without an extension, such as {left_out[0]}", err=True
        )
    names = _classes_of(classes_from) if classes_from else packing.class_folders(samples)
    if classes is None:
        in_folders = all("/" in sample.key and "cls" not in sample.files for sample in samples)
        classes = bool(classes_from) or (in_folders and len(names) > 1)
        if names[1:] and not classes and (loose := [s for s in samples if "/" not in s.key]):
            file = next(iter(loose[0].files.values()))
            _echo(f"warning: the folders are not taken for classes, since {file} is in none of them.", err=True)
    samples = packing.labelled(samples, names) if classes else samples
    manifest = Manifest((target / _MANIFEST).url)
    rows = packing.pack(packing.shuffled(samples) if shuffle else samples, manifest, samples_per_shard, shard_size)
    manifest.write(rows, names if classes else None)
    fields = sorted({field for sample in samples for field in sample.files} | ({"cls"} if classes else set()))
    _echo(f"Packed {_summary(rows)}.")
    _echo(f"  fields    {_abridged(fields)}")
    if classes:
        _echo(f"  classes   {_abridged(names)}, numbered from 0")
    _echo(f"  manifest  {redacted(manifest.url)}")


@shards.command(short_help="Write a manifest, so that runs start at once.")
@_reads_shards
@click.option("--output", "-o", metavar="URL", help=f"The manifest.  [default: {_MANIFEST} beside the shards]")
def index(output: str | None, **where: Any) -> None:
    """Count and index SHARDS once, and write a manifest, so that runs start at once on any machine."""
    store, modalities = _open(**where)
    if len(modalities) > 1:
        raise drawbar.ConfigError(f"index each of the modalities {', '.join(modalities)} by itself")
    (entries,) = modalities.values()
    manifest = Manifest(output or _beside(entries))
    if not is_manifest(manifest.url):
        raise drawbar.ConfigError("must end in .json", "--output")
    for entry in entries:
        manifest.refuse_credentials(entry.url)
    classes = _check_replaceable(manifest, entries, is_named=output is not None)

    def add(entry: Entry) -> dict[str, Any]:
        file = store.file(bare := Entry(entry.url))
        return manifest.add(entry.url, file.stat.size, store.index(bare, file))

    rows = []
    with Progress("Indexing shards", len(entries)) as progress:
        for row in thread_map(add, entries, threads_for(entries)):
            rows.append(row)
            progress.advance()
    manifest.write(rows, classes)
    _echo(f"Indexed {_summary(rows)}.")
    _echo(f"  manifest  {redacted(manifest.url)}")


@shards.command()
@_reads_shards
@click.option("--decode/--no-decode", default=True, show_default=True, help="Decode each member but pickles.")
@click.option("--field", "fields", multiple=True, metavar="NAME", help="Require this field, and decode no other.")
def verify(decode: bool, fields: Sequence[str], **where: Any) -> None:
    """Read all of SHARDS, and list each damaged shard and sample. Exits with 2 if there is one."""
    store, modalities = _open(**where)
    verifier, found = Verifier(store, Decoder.without_pickles(decode, fields or None)), 0
    rows = [dict(zip(modalities, row, strict=True)) for row in zip(*modalities.values(), strict=True)]
    with Progress("Verifying shards", len(rows)) as progress:
        for row in rows:
            for problem in verifier.problems(row):
                found += 1
                progress.clear()
                _echo(problem)
            progress.advance()
    _echo(f"Read {_count(verifier.samples, 'sample')} in {_count(len(rows), 'shard')}.")
    for layout, count in verifier.layouts.most_common(_MAX_LAYOUTS):
        example = f", such as {verifier.examples[layout]}" if len(verifier.layouts) > 1 else ""
        _echo(f"  {count:,} with {_abridged(layout)}{example}")
    if found:
        raise drawbar.DataError(f"found {_count(found, 'problem')}")
    _echo("No problem found.")


@shards.command(short_help="Show the size and the first samples.")
@_reads_shards
@click.option("--count", "-n", type=click.IntRange(min=0), default=3, show_default=True, help="Samples to show.")
@click.option("--key", help="Show the samples with this key.")
def show(count: int, key: str | None, **where: Any) -> None:
    """Show the size of SHARDS, and their first samples as the source gives them."""
    store, modalities = _open(**where)
    leading, decoder, shown = next(iter(modalities.values())), Decoder.without_pickles(True, None), 0
    counted = store.index_all([entry for entry in leading if entry.samples is None])
    counts = [counted[entry.url].samples if entry.samples is None else entry.samples for entry in leading]
    spread = f", {min(counts):,} to {max(counts):,} a shard" if min(counts) < max(counts) else ""
    _echo(f"{_count(sum(counts), 'sample')} in {_count(len(counts), 'shard')}{spread}")
    for row in zip(*modalities.values(), strict=True):
        if shown == count:
            break
        shard = Shard(dict(zip(modalities, row, strict=True)), store, block=1)
        places = [place for place in range(shard.samples) if key in (None, shard.key(place))][: count - shown]
        for place in places:
            (_, name), *members = shard.read(place, None).items()
            _echo("")
            _echo(f"{name}  ({row[0].name})")
            width = max(len(field) for field, _ in members)
            for field, content in members:
                _echo(f"  {field:<{width}}  {show_size(len(content)):>9}  {_decoded(decoder, field, content)}".rstrip())
        shown += len(places)
    if key is not None and count and not shown:
        raise drawbar.DataError(f"there is no sample {key}")


def _beside(entries: Sequence[Entry]) -> str:
    if any(is_pipe(entry.url) for entry in entries):
        raise drawbar.ConfigError("is required for pipe: shards", "--output")
    levels = zip(*(without_query(entry.url).split("/")[:-1] for entry in entries), strict=False)
    shared = [level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)]
    return "/".join([*shared, _MANIFEST])


def _check_replaceable(manifest: Manifest, entries: Sequence[Entry], is_named: bool) -> list[str] | None:
    """Refuse to overwrite a foreign file, or the manifest of other shards. Returns the old manifest's classes."""
    lister = Lister(DEFAULT_RETRY_IN_S, allow_pipe=True)
    with reading_errors(manifest.url):
        if not drawbar.Location(manifest.url).exists():
            return None
    try:
        old = lister.read_json(manifest.url)
    except drawbar.DataError:
        old = {}
    if "drawbar" not in old:
        raise drawbar.DataError(
            f"{redacted(manifest.url)} exists, and was not written by Drawbar. Choose another --output."
        )
    listed = {manifest.relative(entry.url) for entry in lister.modalities(manifest.url)[""]}
    if not is_named and (lost := listed - {manifest.relative(entry.url) for entry in entries}):
        raise drawbar.DataError(
            f"{redacted(manifest.url)} also lists {redacted(min(lost))}. Name it or another file with --output."
        )
    return old.get("classes")


def _classes_of(manifest: str) -> list[str]:
    classes = Lister(DEFAULT_RETRY_IN_S, allow_pipe=False).read_json(manifest).get("classes")
    if not isinstance(classes, list):
        raise drawbar.DataError(f"{redacted(manifest)} lists no classes")
    return [str(name) for name in classes]


def _decoded(decoder: Decoder, field: str, content: bytes) -> str:
    try:
        value = decoder({"__key__": "", field: content})[field]
    except SampleError as error:
        return f"(the sample {error})"
    if hasattr(value, "shape"):
        return f"{value.dtype} {list(value.shape)}"
    text = "" if isinstance(value, bytes) else repr(value)
    return text if len(text) <= _MAX_VALUE else text[: _MAX_VALUE - 3] + "..."


def _summary(rows: Sequence[dict[str, Any]]) -> str:
    samples, size = (sum(row.get(key, 0) for row in rows) for key in ("nsamples", "filesize"))
    return f"{_count(samples, 'sample')} in {_count(len(rows), 'shard')}" + (f", {show_size(size)}" if size else "")


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _abridged(names: Sequence[str], limit: int = 10) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def _echo(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)
