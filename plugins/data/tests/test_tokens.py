import gzip
import os
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import drawbar
from drawbar_data import Tokens
from unreadable import deny_listing

TOKENS = np.random.default_rng(0).integers(0, 50_000, 103)


def windows(tokens, length=10, stride=10):
    """By plain slicing."""
    starts = range(0, len(tokens) - length, stride)
    return [(list(tokens[at : at + length]), list(tokens[at + 1 : at + length + 1])) for at in starts]


def read(path, length=10, **options):
    source = Tokens(path, length, **options)
    batch = source.read_batch(np.arange(len(source))[::-1])
    assert all(rows.dtype == torch.int64 and rows.is_contiguous() for rows in batch.values())
    samples = [(sample["inputs"].tolist(), sample["targets"].tolist()) for sample in source]
    assert samples[::-1] == list(zip(batch["inputs"].tolist(), batch["targets"].tolist(), strict=True))
    return samples


def write(path, dtype="<u2", tokens=TOKENS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens).astype(dtype).tofile(path)
    return path


def write_megatron(prefix, dtype="<i4", code=4, lengths=(40, 3, 60)):
    write(f"{prefix}.bin", dtype)
    offsets = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    arrays = np.array(lengths, "<i4"), offsets.astype("<i8"), np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))


@pytest.mark.parametrize(("length", "stride"), [(10, None), (102, None), (17, 17), (10, 1), (10, 7), (1, 30)])
def test_windows(length, stride):
    assert read(write("a.bin"), length, stride=stride) == windows(TOKENS, length, stride or length)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<u4", "<i8"])
def test_npy(dtype):
    np.save("a.npy", TOKENS.astype(dtype))
    assert read("a.npy") == windows(TOKENS)


def test_no_window_crosses_the_rows_of_an_npy():
    np.save("a.npy", rows := TOKENS[:100].reshape(4, 25))
    assert read("a.npy") == [window for row in rows for window in windows(row)]


@pytest.mark.parametrize("name", ["a.npy", "a.bin"])
@pytest.mark.parametrize(("dtype", "scale"), [("uint32", 1), ("uint32", 5), ("int64", 1)])
def test_wider_tokens_without_a_header_need_their_dtype(name, dtype, scale):
    assert read(write(name)) == windows(TOKENS)
    write(name, dtype, TOKENS * scale)
    with pytest.raises(drawbar.ConfigError, match=r"dtype: .* 32 or 64 bits"):
        Tokens(name, 10)
    assert read(name, dtype=dtype) == windows(TOKENS * scale)


def test_a_small_vocabulary_is_not_taken_for_wider_tokens():
    assert read(write("a.bin", tokens=TOKENS % 4)) == windows(TOKENS % 4)


@pytest.mark.parametrize("path", ["data/text", "data/text.bin", "data/text.idx", "data", "data/*"])
@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4)])
def test_megatron(path, dtype, code):
    write_megatron("data/text", dtype, code)
    assert read(path) == windows(TOKENS)


def test_the_header_of_llm_c_is_not_read_as_tokens():
    header = np.array([20240520, 1, len(TOKENS), *[0] * 253], "<i4")
    Path("a.bin").write_bytes(header.tobytes() + TOKENS.astype("<u2").tobytes())
    assert read("a.bin") == windows(TOKENS)


@pytest.mark.parametrize("path", ["exp[1]", "exp[1]/*.bin", [f"exp[1]/{name}.bin" for name in "abcd"]])
def test_several_files_in_a_folder_whose_name_looks_like_a_pattern(path, monkeypatch):
    monkeypatch.setattr("drawbar_data.tokens._MAX_OPEN_FILES", 1)
    parts = TOKENS[:35], TOKENS[:0], TOKENS[35:40], TOKENS[40:]
    for name, part in zip("abcd", parts, strict=True):
        write(f"exp[1]/{name}.bin", tokens=part)
    for stray in ("exp1/a.bin", "exp[1]/._a.bin", "exp[1]/meta.pkl"):
        write(stray)
    assert read(path) == [window for part in parts for window in windows(part)]


def test_a_folder_of_several_splits_is_refused():
    files = [write("test/train.bin"), write("test/val.bin")]
    with pytest.raises(drawbar.ConfigError, match="splits train and val"):
        Tokens("test", 10)
    assert read(files) == 2 * read("test/t*.bin")


@pytest.mark.parametrize(
    ("name", "prepare", "message"),
    [
        ("m.bin", lambda: os.truncate("m.bin", 400), "m.bin is truncated or damaged: it has 400 bytes, expected 412"),
        ("m.bin", lambda: os.truncate("m.idx", 50), "m.idx is truncated"),
        ("m.bin", lambda: Path("m.idx").write_bytes(b"TNTIDX"), "m.idx is not a Megatron index"),
        ("m.idx", lambda: os.remove("m.bin"), "cannot read .*m.bin"),
        ("a.bin", lambda: os.truncate(write("a.bin"), 101), "a.bin is truncated"),
        ("a.bin", lambda: torch.save(torch.ones(99), "a.bin"), "zip archive"),
        ("a.bin", lambda: Path("a.bin").write_bytes(gzip.compress(bytes(99))), "gzip"),
        ("a.bin", lambda: Path("a.bin").write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        ("a.txt", lambda: Path("a.txt").write_text("words " * 99), "dtype: is required"),
        ("a.npy", lambda: np.save("a.npy", np.ones(99)), "holds float64"),
        ("a.npy", lambda: np.save("a.npy", np.array([{}])), "holds object"),
        ("a.npy", lambda: np.save("a.npy", TOKENS[:100].reshape(4, 25).T), "Fortran order"),
        ("a.npy", lambda: np.save("a.npy", TOKENS) or os.truncate("a.npy", 500), "a.npy is truncated"),
        ("a.npy", lambda: np.save("a.npy", TOKENS[:10]), "takes 11 tokens, but the longest file or row has 10"),
        ("gone/*.bin", lambda: None, "there is no token file"),
        ("memory://a.bin", lambda: None, "must be local"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, prepare, message):
    write_megatron("m")
    prepare()
    with pytest.raises(drawbar.DrawbarError, match=message):
        Tokens(name, 10)


def test_a_dtype_that_contradicts_the_header_is_refused():
    write_megatron("m")
    with pytest.raises(drawbar.ConfigError, match="states that it holds int32"):
        Tokens("m", 10, dtype="uint16")


def test_the_fingerprint_follows_each_token_and_the_options_but_not_the_path():
    first = Tokens(write("a.bin"), 10).fingerprint()
    assert Tokens(write("moved/b.bin"), 10).fingerprint() == first
    edited = write("c.bin", tokens=TOKENS + (np.arange(103) == 50))
    others = Tokens(edited, 10), Tokens("a.bin", 9), Tokens("a.bin", 10, stride=5), Tokens("a.bin", 10, dtype="int16")
    assert len({first, *(source.fingerprint() for source in others)}) == 5


def test_a_large_corpus_takes_no_memory_and_is_not_sent_to_workers():
    os.truncate(write("a.bin"), 2**33)  # sparse
    tracemalloc.start()
    source = Tokens("a.bin", 4, stride=1)
    assert (len(source), source[-1]["targets"].tolist()) == (2**32 - 4, [0] * 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    assert len(pickle.dumps(source)) < 2000


def test_above_the_limit_the_fingerprint_reads_blocks_from_start_to_end(monkeypatch):
    monkeypatch.setattr("drawbar_data.tokens.FULL_CHECK_BYTES", 1000)
    monkeypatch.setattr("drawbar_data.tokens._SAMPLED_BLOCKS", 2)
    files = [write(f"{at}.bin", tokens=9 + (np.arange(20_000) == at)) for at in (-1, 10_000, 0, 19_999)]
    unedited, unread, *others = (Tokens(file, 10).fingerprint() for file in files)
    assert unedited == unread not in others


@pytest.mark.parametrize("path", ["d", "d/**", "d/*/*.bin", "d/**/t.bin"])
def test_an_unreadable_folder_is_named_if_it_may_hold_tokens(path, monkeypatch):
    for folder in ("a", "b", ".trash", "lost+found/1"):
        write(f"d/{folder}/t.bin")
    deny_listing(monkeypatch, ".trash", "lost+found")
    assert read(path, dtype="uint16") == windows(TOKENS) * 2
    deny_listing(monkeypatch, "b")
    assert read("d/a*/*.bin", dtype="uint16") == windows(TOKENS)
    assert read("d/[ab]/t.bin", dtype="uint16") == windows(TOKENS) * 2
    with pytest.raises(drawbar.DataError, match="d/b: Permission denied"):
        Tokens(path, 10, dtype="uint16")
