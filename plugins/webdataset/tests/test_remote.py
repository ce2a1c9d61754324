"""Shards on moto's S3 server, and on a plain web server, both on loopback."""

import functools
import http.server
import json
import os
import pickle
import random
import tempfile
import threading
from pathlib import Path
from unittest.mock import ANY

import fsspec
import pytest
import s3fs

import drawbar
from counting_relay import CountingRelay
from drawbar.testing import tiny_run
from drawbar_webdataset import WebDataset

pytestmark = pytest.mark.slow


@pytest.fixture
def upload(bucket, s3_server, monkeypatch):
    """Copies the folder `data` into the bucket, and from then on reaches that through the relay that it gives."""
    with CountingRelay(s3_server) as relay:

        def put():
            s3fs.S3FileSystem.clear_instance_cache()
            files = {f"{bucket}/{path}": path.read_bytes() for path in Path("data").rglob("*") if path.is_file()}
            fsspec.filesystem("s3").pipe(files)
            for name, value in {**relay.environment, "AWS_MAX_ATTEMPTS": "1"}.items():
                monkeypatch.setenv(name, value)
            s3fs.S3FileSystem.clear_instance_cache()
            return relay

        yield put
    s3fs.S3FileSystem.clear_instance_cache()


def size_of_data():
    return sum(path.stat().st_size for path in Path("data").glob("*.tar*"))


def epoch(shards, ranks, shuffle=True, batch=96, map=None, **options):
    """What each rank trains on in each step. Ranks have a cache each. `batch` must divide the epoch."""
    folder = Path(tempfile.mkdtemp(dir="."))

    def source():
        return WebDataset(shards, decode=False, cache_dir=folder / f"cache-{os.getpid()}", **options)

    class Recorder:
        @drawbar.hookimpl
        def on_batch_end(self, run, batch):
            (folder / f"{run.step:04d}-{run.rank}.batch").write_bytes(pickle.dumps(batch))

    run = tiny_run(
        ranks=ranks,
        train_data={"main": {"use": source, "collate": list, "shuffle": shuffle, "map": map}},
        validation_data={},
        loss=lambda model, batch: sum(parameter.sum() for parameter in model.parameters()),
        callbacks=[Recorder()],
        training={"num_epochs": 1, "global_batch_size": batch},
    )
    files = (sorted(folder.glob(f"{step:04d}-*.batch")) for step in range(run.step))
    return [[pickle.loads(path.read_bytes()) for path in step] for step in files]


def with_place(sample):
    """A map's random numbers are seeded by the sample's place in the run, so a draw identifies that position."""
    return sample | {"place": random.random()}


def by_key(steps):
    return sorted((sample for step in steps for share in step for sample in share), key=lambda each: each["__key__"])


@pytest.mark.parametrize(("ranks", "shuffle"), [(3, True), (8, True), (3, False)])
def test_an_epoch_fetches_the_data_about_once_in_few_requests(write_shards, shards, upload, bucket, ranks, shuffle):
    written = write_shards([900, 1300, 37, 700, 903], size=1000)
    shards("index", "data")
    relay = upload()
    steps = epoch(f"{bucket}/data/index.json", ranks, shuffle, map=with_place, cache_size="6MB")
    for shares, [whole] in zip(steps, epoch("data", 1, shuffle, map=with_place), strict=True):
        assert by_key([shares]) == by_key([[whole]])
        assert shares == [[sample for sample in whole if sample in share] for share in shares]
    assert by_key(steps) == [sample | {"place": ANY} for sample in written]
    assert len({sample["place"] for sample in by_key(steps)}) == len(written)
    assert size_of_data() > 2 * 6e6
    assert 0.9 < relay.fetched / size_of_data() <= 1.2
    assert len(relay.answers) < len(written) / 10


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_that_must_be_fetched_whole_mostly_stay_with_one_rank(write_shards, upload, bucket, suffix):
    """Another tool's manifest comes without indexes."""
    counts = [40 + number for number in range(24)]
    written = write_shards(counts, size=2000, suffix=suffix)
    rows = [{"url": f"s-{number:03d}.{suffix}", "nsamples": count} for number, count in enumerate(counts)]
    Path("data/wids.json").write_text(json.dumps({"wids_version": 1, "shardlist": rows}))
    relay = upload()
    assert by_key(epoch(f"{bucket}/data/wids.json", 3, batch=103)) == written
    assert 1 <= relay.fetched / size_of_data() <= 1.2


@pytest.mark.parametrize("layout", ["by field", "scattered"])
def test_members_that_are_not_adjacent_take_few_requests_too(write_tar, shards, upload, bucket, layout):
    members = [(f"{number}.{field}", b"%d" % number * 300) for field in ("a", "b") for number in range(640)]
    write_tar("data/s.tar", members if layout == "by field" else random.Random(0).sample(members, len(members)))
    shards("index", "data")
    relay = upload()
    assert epoch(f"{bucket}/data/index.json", 1, batch=80) == epoch("data", 1, batch=80)
    assert relay.fetched <= 1.2 * size_of_data()
    assert len(relay.answers) < 640 / 6


def test_patterns_and_a_wdinfo_on_s3(write_shards, upload, bucket):
    written = write_shards([3, 0, 4])
    Path("data/wdinfo.json").write_text(json.dumps({"root": "data", "data_list": ["s-000.tar", "s-002.tar"]}))
    relay = upload()
    for name in ("s-{000..002}.tar", "*.tar", "", "wdinfo.json"):
        assert list(WebDataset(f"{bucket}/data/{name}", decode=False)) == written
    assert sum(size for _, path, size in relay.answers if path.endswith(".tar")) < size_of_data() + 100
    assert WebDataset(f"{bucket}/data/").fingerprint() == WebDataset("data").fingerprint()
    with pytest.raises(drawbar.DataError, match=f"{bucket}/data/s-003.tar does not exist"):
        WebDataset(f"{bucket}/data/s-003.tar")


def test_a_shard_larger_than_the_cache(write_shards, upload, bucket):
    written = write_shards([200], size=1000)
    upload()
    assert list(WebDataset(f"{bucket}/data/", decode=False, cache_size="200kB")) == written


def test_a_replaced_object_is_indexed_again(write_tar, bucket):
    for label in (1, 2):
        drawbar.Location(f"{bucket}/a.tar").write(Path(write_tar("a.tar", {"a.cls": b"%d" % label})).read_bytes())
        assert WebDataset(f"{bucket}/a.tar")[0]["cls"] == label


def test_dropped_connections_are_retried_and_a_lasting_failure_names_the_shard(
    write_shards, shards, upload, bucket, caplog, monkeypatch
):
    written = write_shards([20, 20])
    shards("index", "data")
    relay = upload()
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    relay.drops_left = 2
    assert WebDataset(f"{bucket}/data/index.json", decode=False)[0] == written[0]
    assert [line.partition("Trying again in ")[2] for line in caplog.messages] == ["0.2 s.", "0.4 s."]
    relay.drops_left = 1000
    with pytest.raises(drawbar.StorageError, match=f"{bucket}/data/s-001.tar could not be reached"):
        WebDataset(f"{bucket}/data/index.json", retry_in_s=0.3, on_error="skip")[20]


def test_pack_and_index_write_to_a_bucket(shards, bucket):
    Path("files").mkdir()
    for number in range(5):
        Path(f"files/{number}.cls").write_text(str(number))
    shards("pack", "files", f"{bucket}/packed", "--samples-per-shard=2", "--no-shuffle")
    shards("index", f"{bucket}/packed/*.tar", "-o", "local.json")
    for manifest in (f"{bucket}/packed/index.json", "local.json"):
        assert [sample["cls"] for sample in WebDataset(manifest)] == list(range(5))
    assert "No problem found" in shards("verify", f"{bucket}/packed/index.json")


def test_a_web_server_that_knows_no_ranges(write_shards, shards, monkeypatch):
    written, paths = write_shards([100, 100]), []
    shards("index", "data")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(
        http.server.SimpleHTTPRequestHandler, "log_request", lambda self, *_: paths.append(self.requestline)
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(Path("data").absolute()))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            for cache, name in enumerate(["s-{000..001}.tar", "index.json"]):
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                assert list(WebDataset(url, decode=False, cache_dir=str(cache))) == written
        finally:
            server.shutdown()
    assert sum(line.startswith("GET /s-000.tar") for line in paths) <= 4  # and not once for each of its 7 blocks
