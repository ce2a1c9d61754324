"""Data that changed between two jobs is noticed, and is never read from the cache."""

from pathlib import Path

import pytest

import drawbar
from drawbar_webdataset import WebDataset


@pytest.fixture
def write(write_tar):
    """Four shards of five members. The members whose numbers are in `edited` differ in one byte in their middle."""

    def write_all(edited=(), size=9000, suffix="tar"):
        for shard in range(4):
            numbers = range(5 * shard, 5 * shard + 5)
            members = {f"{n}.bin": bytes(size // 2) + bytes([n in edited]) + bytes(size // 2) for n in numbers}
            write_tar(f"data/{shard}.{suffix}", members, mode="w:gz" if suffix == "tgz" else "w")

    return write_all


def edited_keys(source):
    return [int(sample["__key__"]) for sample in source if any(sample["bin"])]


@pytest.mark.parametrize("where", ["data", "data/index.json", "pipe:cat data/{0..3}.tar"])
def test_the_checksum_sees_one_byte_in_the_middle_of_a_member(write, shards, where):
    write()
    shards("index", "data")
    before = WebDataset(where)
    fingerprint, checksum = before.fingerprint(), before.checksum()
    write(edited=[7])
    after = WebDataset(where)
    assert (after.fingerprint(), after.checksum() != checksum) == (fingerprint, True)


def test_a_small_member_that_was_edited_under_its_manifest_is_refused(write, shards):
    write(size=2000)
    shards("index", "data")
    write(edited=[7], size=2000)
    with pytest.raises(drawbar.DataError, match=r"1\.tar holds other samples than its manifest says"):
        WebDataset("data/index.json").checksum()


@pytest.mark.parametrize("limit", [10**6, 60_000])
def test_the_checksum_stays_when_shards_are_moved_compressed_or_indexed(write, shards, tmp_path, monkeypatch, limit):
    monkeypatch.setattr("drawbar_webdataset.checksum.FULL_CHECK_BYTES", limit)
    write(edited=[0, 7])
    write(edited=[0, 7], suffix="tgz")
    shards("index", "data/*.tar")
    for path in filter(Path.is_file, Path("data").rglob("*")):
        drawbar.Location(f"memory://{tmp_path}/{path}").write(path.read_bytes())
    places = "data/*.tar", "data/*.tgz", "pipe:cat data/{0..3}.tar", f"memory://{tmp_path}/data/index.json"
    (checksum,) = {WebDataset(where).checksum() for where in places}
    assert checksum


def test_above_the_limit_the_checksum_reads_only_samples(write, monkeypatch):
    monkeypatch.setattr("drawbar_webdataset.checksum.FULL_CHECK_BYTES", 100_000)
    checksums = []
    for edited in ([], [7], [19]):
        write(edited)
        checksums.append(WebDataset("data").checksum())
    assert checksums[0] == checksums[1] != checksums[2]


def test_a_new_job_runs_a_command_again(write):
    for edited in ([], [7], [3, 12]):
        write(edited)
        assert edited_keys(WebDataset("pipe:cat data/{0..3}.tar")) == edited


def test_a_large_piped_data_set_is_not_read_again_before_the_first_step(write, write_tar, monkeypatch):
    monkeypatch.setattr("drawbar_webdataset.store.FULL_CHECK_BYTES", 100_000)
    pattern = "pipe:echo >> runs; cat data/{0..3}.tar"
    write()
    WebDataset(pattern)
    write(edited=[7])
    source = WebDataset(pattern)
    assert len(Path("runs").read_text()) == 4 + 2
    assert edited_keys(source) == [7]

    write_tar("data/1.tar", {"other.bin": b""})
    with pytest.raises(drawbar.DataError, match=r"1\.tar was changed since it was indexed"):
        list(WebDataset(pattern))
    assert len(WebDataset(pattern)) == 16
    for shard in range(4):
        write_tar(f"data/{shard}.tar", {f"{shard}.bin": b""})
    assert len(WebDataset(pattern)) == 4


@pytest.mark.parametrize("name", ["{0..3}.tar", "index.json"])
def test_a_store_without_versions_is_not_read_from_an_earlier_jobs_cache(write, shards, tmp_path, monkeypatch, name):
    monkeypatch.setattr(drawbar.Location, "info", lambda self: {"size": self.fs.size(self.path)})
    for edited in ([], [7]):
        write(edited)
        shards("index", "data")
        for path in filter(Path.is_file, Path("data").rglob("*")):
            drawbar.Location(f"memory://{tmp_path}/{path.relative_to('data')}").write(path.read_bytes())
        assert edited_keys(WebDataset(f"memory://{tmp_path}/{name}")) == edited
