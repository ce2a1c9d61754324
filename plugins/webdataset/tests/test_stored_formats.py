"""version_1/ was written by `drawbar shards index`, and represents what users have stored. Never write it again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from drawbar_webdataset import WebDataset

SAMPLES = [
    {"__key__": "cats/é", "cls": b"0", "left.bin": bytes(range(250)) * 20},
    {"__key__": "dogs/1", "cls": b"1", "txt": b"woof " * 200},
    {"__key__": "2", "txt": b""},
    {"__key__": "packed", "txt": b"from the compressed shard"},
]


@pytest.fixture(autouse=True)
def stored():
    shutil.copytree(Path(__file__).with_name("version_1"), "data")


def index_of_plain_shard():
    row = json.loads(Path("data/index.json").read_bytes())["shardlist"][0]
    return Path(f"data/index.indexes/{row['digest']}-{row['filesize']}.idx")


def test_a_manifest_of_version_1_reads_through_its_indexes(scans, caplog):
    assert list(WebDataset("data/index.json", decode=False)) == SAMPLES
    assert not scans
    assert not caplog.text


@pytest.mark.parametrize("shards", ["data/index.json", "data"])
def test_indexing_again_gives_the_digests_and_the_fingerprint_that_runs_have_stored(shards, scans):
    shutil.rmtree("data/index.indexes")
    source = WebDataset(shards, decode=False)
    assert (list(source), len(scans)) == (SAMPLES, 2)
    assert source.fingerprint() == "38ec8381fb8b64bf"


def test_an_index_is_laid_out_as_the_readme_says():
    arrays, content = safetensors.numpy.load_file(index_of_plain_shard()), Path("data/a.tar").read_bytes()
    fields = json.loads(arrays["header"].tobytes())["facts"]["fields"]
    keys = np.split(arrays["key_bytes"], arrays["key_start"][1:-1])
    members = np.stack([arrays["field"], arrays["offset"], arrays["size"]], axis=1)
    samples = [
        {"__key__": key.tobytes().decode()} | {fields[field]: content[at : at + size] for field, at, size in own}
        for key, own in zip(keys, np.split(members, arrays["first_member"][1:-1]), strict=True)
    ]
    assert samples == SAMPLES[:3]


def test_a_newer_index_is_named_and_left_as_it_is_and_the_shard_is_indexed_again(scans, caplog):
    arrays = safetensors.numpy.load_file(path := index_of_plain_shard())
    header = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 2})
    path.write_bytes(newer := safetensors.numpy.save(arrays | {"header": np.frombuffer(header.encode(), np.uint8)}))
    assert list(WebDataset("data/index.json", decode=False)) == SAMPLES
    assert caplog.text.count(f"{path.name} is damaged, or was written by a newer drawbar-webdataset") == 1
    assert (len(scans), path.read_bytes()) == (1, newer)
