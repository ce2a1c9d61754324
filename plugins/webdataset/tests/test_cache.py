import fcntl
import json
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import drawbar
from drawbar_webdataset import WebDataset
from drawbar_webdataset.cache import Cache, entry_name, parse_size

forks = multiprocessing.get_context("fork")


def stored(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir() if path.name != ".drawbar-usage")


def stored_under_lock(folder):
    with open(f"{folder}/.drawbar-usage") as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)  # no file grows meanwhile
        sizes = []
        for path in Path(folder).iterdir():
            with suppress(FileNotFoundError):
                sizes.append(0 if path.name == ".drawbar-usage" else path.stat().st_size)
        return sum(sizes)


def in_processes(count, work):
    processes = [forks.Process(target=work, daemon=True) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(100)
        process.kill()
    return [process.exitcode for process in processes]


def test_sizes():
    assert [parse_size(size) for size in (12, "1.5kB", "2 MiB", "3G", "1e9")] == [12, 1500, 2 << 20, 3 * 10**9, 10**9]


@pytest.mark.parametrize("pattern", ["data", "pipe:cat data/s-{000..011}.tar.gz"])
def test_an_epoch_stays_within_a_cache_of_half_the_data(write_shards, pattern, caplog):
    written = write_shards([20] * 12, size=2000, suffix="tar.gz")
    source = WebDataset(pattern, decode=False, lanes=2, cache_dir="cache", cache_size="700kB")
    for indices in source.shuffled(np.arange(240), 0, 0).reshape(-1, 8).tolist():
        assert source.__getitems__(indices) == [written[index] for index in indices]
        assert 0 < stored("cache/data") <= 700_000
    assert not caplog.text


def test_a_cache_too_small_for_the_lanes_warns(write_shards, caplog):
    written = write_shards([20] * 12, size=2000, suffix="tar.gz")
    source = WebDataset("data", decode=False, cache_size="300kB")
    assert all(source[index] == written[index] for index in source.shuffled(np.arange(100), 0, 0).tolist())
    assert caplog.text.count("Raise cache_size, or lower lanes") == 1
    with pytest.raises(drawbar.DataError, match=r"tar\.gz does not fit into the cache of 50 kB"):
        WebDataset("data", cache_dir="other", cache_size="50kB")


def test_the_least_recently_used_file_is_evicted_first():
    cache, names = Cache("cache", 400), [entry_name(number) for number in range(5)]
    for name in [*names[:4], names[0], names[4]]:
        os.close(cache.open_or_make(name, lambda write: write(bytes(100))))
    assert [cache.has(name) for name in names] == [True, False, False, True, True]


@pytest.mark.slow
def test_writers_that_do_not_fit_together_take_turns():
    cache, all_began = Cache("cache", 1000), forks.Barrier(4)

    def writer():
        content, tries = os.urandom(600), []

        def fill(write):
            write(content[:200])
            if not tries:
                tries.append(all_began.wait(60))  # now all that is stored is being written, and none of it can go
            write(content[200:])
            assert stored_under_lock("cache") <= 1000

        assert os.pread(cache.open_or_make(entry_name(content), fill), 1000, 0) == content

    assert in_processes(4, writer) == [0] * 4
    assert stored("cache") == 600


@pytest.mark.slow
def test_the_limit_holds_whatever_the_order_of_writers():
    cache = Cache("cache", 1000)

    def use(number):
        content = random.Random(number).randbytes(100 + 30 * number)

        def fill(write):
            for start in range(0, len(content), 150):
                write(content[start : start + 150])
                assert stored_under_lock("cache") <= 1000
                time.sleep(0)

        with open(cache.open_or_make(entry_name(number), fill), "rb") as file:
            assert os.pread(file.fileno(), 1000, 0) == content

    def rank():
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(use, random.Random(0).choices(range(30), k=200)))

    assert in_processes(3, rank) == [0] * 3


@pytest.mark.slow
def test_racing_ranks_fetch_and_index_each_shard_once(write_shards):
    written, barrier = write_shards([50] * 6), forks.Barrier(4)

    rows = [{"url": f"pipe:echo >> runs; cat data/s-{number:03d}.tar", "nsamples": 50} for number in range(6)]
    Path("wids.json").write_text(json.dumps({"shardlist": rows}))

    def rank():
        source = WebDataset("wids.json", decode=False, allow_pipe=True)
        barrier.wait(60)  # output that was cached before a source was created would be fetched again
        assert list(source) == written

    assert in_processes(4, rank) == [0] * 4
    assert Path("runs").read_text() == "\n" * 6


@pytest.mark.slow
def test_a_killed_writer_does_not_block_the_next_one():
    cache, name = Cache("cache", 1000), entry_name("a")

    def die(write):
        write(b"the first half")
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_processes(1, lambda: cache.open_or_make(name, die)) == [-signal.SIGKILL]
    assert not cache.has(name)
    os.close(cache.open_or_make(name, lambda write: write(b"all")))
    assert (Path("cache", name).read_bytes(), stored("cache")) == (b"all", 3)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:50], lambda content: content[:-90] + b"\7" + content[-89:]]
)
def test_a_damaged_index_is_made_again(write_shards, scans, damage):
    written = write_shards([20])
    WebDataset("data", cache_dir="cache")
    (index,) = Path("cache").glob("indexes-*/*")
    index.write_bytes(damage(index.read_bytes()))
    assert (list(WebDataset("data", decode=False, cache_dir="cache")), len(scans)) == (written, 2)


def test_eviction_leaves_other_files_in_the_folder_alone(write_shards):
    written = write_shards([20] * 6, size=2000, suffix="tar.gz")
    others = [Path("data", name) for name in ("used", "0123456789abcdef" * 2, "f" * 32 + ".part")]
    for path in others:
        path.write_text("not the cache's")
    assert list(WebDataset("data", decode=False, cache_dir=".", cache_size="300kB")) == written
    assert [path.read_text() for path in others] == ["not the cache's"] * 3
    assert 0 < sum(len(path.name) == 40 for path in Path("data").iterdir()) < 6


def test_nothing_is_written_beside_the_data_and_no_cache_is_needed(write_shards, caplog):
    written = write_shards([5, 5])
    Path("data").chmod(0o555)
    before = os.stat("data").st_mtime_ns
    Path("file").touch()
    assert list(WebDataset("data", decode=False)) == written
    assert list(WebDataset("data", decode=False, cache_dir="file/cache")) == written
    assert os.stat("data").st_mtime_ns == before
    assert caplog.text.count("Indexes are not kept") == 1
    with pytest.raises(drawbar.StorageError, match=r"cannot write to the cache .*file/cache.* Set cache_dir"):
        WebDataset("pipe:cat data/s-000.tar", cache_dir="file/cache")


def test_a_command_that_fails_is_run_again_and_then_named(write_shards):
    written = write_shards([5])
    once = "pipe:if test -e tried; then cat data/s-000.tar; else touch tried; head -c 3000 data/s-000.tar; exit 1; fi"
    assert list(WebDataset(once, decode=False)) == written
    with pytest.raises(drawbar.StorageError, match=r"pipe:cat gone\.tar kept failing .*exit code 1 .*No such file"):
        WebDataset("pipe:cat gone.tar", retry_in_s=0.3)
    with pytest.raises(drawbar.StorageError, match=r"true kept failing .*no output .*No such file"):
        WebDataset("pipe:cat gone.tar || true", retry_in_s=0)
    with pytest.raises(drawbar.DataError, match="cannot be run: exit code 127"):
        WebDataset("pipe:./no-such-program")


@pytest.mark.slow
@pytest.mark.parametrize("before", ["true", "head -c 3000 data/s-000.tar", "cat data/s-000.tar; exec >&-"])
def test_a_command_that_stalls_is_ended_and_named(write_shards, monkeypatch, before):
    write_shards([5])
    monkeypatch.setattr("drawbar_webdataset.pipe._MIN_TIMEOUT_IN_S", 0.2)
    with pytest.raises(drawbar.StorageError, match=r"pipe:.* kept failing .*no output for 0\.2 s"):
        WebDataset(f"pipe:{before}; exec sleep 60", retry_in_s=0)


@pytest.mark.slow
def test_a_command_that_fails_after_a_long_time_is_run_again(write_shards):
    written = write_shards([5])
    late = "pipe:if test -e tried; then cat data/s-000.tar; else touch tried; sleep 1; exit 1; fi"
    assert list(WebDataset(late, decode=False, retry_in_s=1)) == written
