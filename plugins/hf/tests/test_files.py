"""Files as people save them, and the cache of their tokens."""

import gzip
import json
import os
import pickle
from pathlib import Path

import datasets
import fsspec
import pytest
import torch

import drawbar
from drawbar_hf import ClassSource, TextSource, corpus
from tiny_transformers import completions, write_rows

TEXTS = ["über naïve 猫", "red\u2028cat\x85dog", "  blue\r\n\tbird ", "007 and 1e3"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def texts_of(path, words):
    return [words.decode(sample["input_ids"][:-1]) for sample in TextSource(path, tokenizer=words)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jsonl", CLEAN.encode()),
        ("windows.jsonl", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.jsonl", CLEAN.encode("utf-16")),
        ("gaps.jsonl", ("\n" + CLEAN.replace("\n", " \n\n")).rstrip().encode()),
        ("joined.jsonl", CLEAN.replace("\n{", "\n\ufeff{").encode()),
        ("escaped.json", "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS).encode()),
        ("array.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode("utf-16")),
        ("no_suffix", CLEAN.encode()),
        ("compressed.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("my data [v2].jsonl", CLEAN.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_stays_as_it_was_written(words, name, content):
    Path(name).write_bytes(content)
    assert texts_of(name, words) == TEXTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN[:-5].encode(), "line 4: invalid JSON"),
        ('{"text": "cat"}\n{"text": "über"}'.encode("cp1252"), "line 2: this is not UTF-8.*`read_options`"),
        (b'{"text": "cat", "text": "dog"}', "line 1: .*duplicate key 'text'"),
        (b"", "gives no sample from its 0 rows"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(words, content, message):
    Path("bad.jsonl").write_bytes(content)
    with pytest.raises(drawbar.DataError, match=f"bad.jsonl,? {message}"):
        TextSource("bad.jsonl", tokenizer=words)


def test_an_archive_that_was_cut_short_is_refused(words):
    Path("cut.jsonl.gz").write_bytes(gzip.compress(CLEAN.encode())[:-12])
    with pytest.raises(drawbar.DataError, match="damaged or cut short"):
        TextSource("cut.jsonl.gz", tokenizer=words)


def test_patterns_and_lists_name_several_files(words):
    for name in ("b", "a", "._a"):
        write_rows(f"{name}.jsonl", [{"text": f"cat {name}"}])
    assert texts_of("*.jsonl", words) == ["cat a", "cat b"]
    assert texts_of(["b.jsonl", "a*"], words) == ["cat b", "cat a"]
    assert texts_of(".", words) == ["cat a", "cat b"]
    for path, message in [("c.jsonl", "not found"), ("c*", "no file matches"), ([], "names no file")]:
        with pytest.raises(drawbar.ConfigError, match=f"^path: .*{message}"):
            TextSource(path, tokenizer=words)


def test_a_patterns_files_are_in_plain_order(words):
    for name in ("2", "10", "_more"):
        write_rows(f"{name}.jsonl", [{"text": f"cat {name}"}])
    assert texts_of("*.jsonl", words) == ["cat 10", "cat 2", "cat _more"]


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_what_datasets_writes_gives_the_samples_of_the_dataset(words, format):
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 1, 0]})
    if format == "parquet":  # which keeps the names of the classes, here in another order than the model's
        dataset = dataset.cast_column("label", datasets.ClassLabel(names=["yes", "no"]))
    getattr(dataset, f"to_{format}")(path := f"rows.{format}")
    assert texts_of(path, words) == TEXTS
    labels = [sample["labels"].item() for sample in ClassSource(path, tokenizer=words, labels=["no", "yes"])]
    assert labels == ([1, 0, 0, 1] if format == "parquet" else [0, 1, 1, 0])


def test_read_options_reach_the_reader_and_the_cache_key(words):
    Path("rows.csv").write_bytes("text\nüber ¤\n".encode("latin-1"))
    for encoding, text in {"latin-1": "über ¤", "iso8859-15": "über €"}.items():
        (sample,) = TextSource("rows.csv", tokenizer=words, read_options={"encoding": encoding}, cache_dir="cache")
        assert words.decode(sample["input_ids"][:-1]) == text
    assert len(list(Path("cache").glob("*/tokens"))) == 2
    with pytest.raises(drawbar.ConfigError, match=r"^read_options\.encodng: .*'encoding'"):
        TextSource("rows.csv", tokenizer=words, read_options={"encodng": "latin-1"})


def test_a_file_that_changes_while_it_is_tokenized_is_not_cached(words, monkeypatch):
    def edit_then_write(*arguments):
        write_rows("rows.jsonl", [{"text": "red dog"}])
        write(*arguments)

    write = corpus._write
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_write", edit_then_write)
        with pytest.raises(drawbar.DataError, match="changed while it was being tokenized"):
            TextSource(write_rows("rows.jsonl", [{"text": "red cat"}]), tokenizer=words)
    assert texts_of(write_rows("rows.jsonl", [{"text": "red cat"}]), words) == ["red cat"]


def test_a_dataset_is_cached_by_its_rows_and_not_by_its_own_fingerprint(words):
    for text in ("red cat", "red dog"):
        dataset = datasets.Dataset.from_dict({"text": [""]}).map(
            lambda _, text=text: {"text": text}, new_fingerprint="a"
        )
        assert words.decode(TextSource(dataset=dataset, tokenizer=words)[0]["input_ids"][:-1]) == text


@pytest.mark.slow
def test_files_are_read_from_a_store_and_a_change_there_is_seen(words, bucket):
    fs, path = fsspec.url_to_fs(bucket)
    for text in ("red cat", "red dog"):
        fs.pipe(f"{path}/rows.jsonl.gz", gzip.compress(json.dumps({"text": text}).encode()))
        assert texts_of(f"{bucket}/*.gz", words) == [text]


def test_rows_are_tokenized_once_wherever_they_are(words, monkeypatch):
    first = TextSource(write_rows("rows.jsonl", completions(20)), tokenizer=words)
    monkeypatch.setattr(corpus, "_write", None)
    moved = TextSource(Path("rows.jsonl").rename("moved.jsonl"), tokenizer=words)
    assert moved.fingerprint == first.fingerprint
    copy = pickle.dumps(moved)
    assert len(copy) < 1000
    torch.testing.assert_close(list(pickle.loads(copy)), list(first))


def test_the_cache_follows_content_options_and_tokenizer(words):
    path = Path(write_rows("rows.jsonl", [{"text": "red cat runs", "other": "blue dog"}]))
    seen = [
        TextSource(path, tokenizer=words, **options)
        for options in ({}, {"max_length": 2}, {"columns": {"text": "other"}})
    ]
    before = path.stat()
    path.write_text(path.read_text().replace("cat", "dog"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(TextSource(path, tokenizer=words))
    words.add_tokens(["dog runs"])
    seen.append(TextSource(path, tokenizer=words))
    assert len({source.fingerprint for source in seen}) == len({tuple(s[0]["input_ids"].tolist()) for s in seen}) == 5


@pytest.mark.parametrize("name", ["tokens", "metadata.json"])
def test_a_cache_that_was_left_half_written_is_made_again(words, name):
    def read():
        return list(TextSource(dataset=completions(20), tokenizer=words, cache_dir=Path("cache")))

    whole = read()
    (file,) = Path("cache").glob(f"*/{name}")
    file.write_bytes(file.read_bytes()[:40])
    torch.testing.assert_close(read(), whole)


def test_a_cache_that_cannot_be_written_says_what_to_set(words):
    Path("taken").touch()
    with pytest.raises(drawbar.StorageError, match="Set another cache_dir"):
        TextSource(dataset=completions(2), tokenizer=words, cache_dir=Path("taken"))
