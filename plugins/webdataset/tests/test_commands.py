import json
import os
import pickle
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import webdataset

from drawbar_webdataset import WebDataset


def make_files(files, folder="files"):
    for name, content in files.items() if isinstance(files, dict) else zip(files, files, strict=True):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(content)


def packed(folder="out"):
    """As the webdataset library reads it, and the source must agree."""
    samples = list(webdataset.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=False))
    samples = [{name: s[name] for name in s.keys() - {"__url__", "__local_path__"}} for s in samples]
    assert samples == list(WebDataset(f"{folder}/index.json", decode=False))
    return {sample.pop("__key__"): {name: data.decode() for name, data in sample.items()} for sample in samples}


def test_pack_a_folder_of_files(shards):
    make_files(["a.JPG", "a.depth.png", "sub/猫.txt", ".DS_Store", "._a.JPG", "Thumbs.db", ".git/x.y", "LICENSE"])
    Path("files/sub/loop").symlink_to("..")
    said = shards("pack", "files", "out")
    assert packed() == {"a": {"jpg": "a.JPG", "depth.png": "a.depth.png"}, "sub/猫": {"txt": "sub/猫.txt"}}
    assert "left out 1 file without an extension, such as LICENSE" in said
    assert "Packed 2 samples in 1 shard" in said


def test_pack_class_folders(shards):
    names = [f"{animal}/{animal}.{number}.jpg" for animal in ("cat", "dog", "eel") for number in range(10)]
    make_files(names)
    shards("pack", "files", "out", "--samples-per-shard", 8)
    labels = {"cat": "0", "dog": "1", "eel": "2"}
    assert packed() == {name[:-4].replace(".", "_"): {"jpg": name, "cls": labels[name[:3]]} for name in names}
    manifest = json.loads(Path("out/index.json").read_text())
    assert (manifest["classes"], [row["nsamples"] for row in manifest["shardlist"]]) == ([*labels], [8, 8, 8, 6])
    assert len({sample["cls"] for sample in WebDataset("out/shard-000000.tar", decode=False)}) > 1

    make_files(["eel/x.jpg"], "few")
    shards("pack", "few", "test", "--classes-from", "out/index.json")
    assert packed("test")["eel/x"]["cls"] == "2"
    make_files(["eels/x.jpg"], "few")
    assert "Did you mean 'eel'" in shards("pack", "few", "no", "--classes-from", "out/index.json", code=2)
    shards("pack", "files", "plain", "--no-classes", "--shard-size", "12kB")
    assert {field for sample in packed("plain").values() for field in sample} == {"jpg"}
    assert len(list(Path("plain").glob("*.tar"))) == 2


def test_pack_takes_a_readme_for_neither_a_sample_nor_a_reason_to_drop_the_classes(shards):
    make_files(["README.md", "LICENSE.txt", "cat/1.jpg", "dog/1.jpg"])
    assert "Left out the documents LICENSE.txt, README.md" in shards("pack", "files", "out")
    assert {key: sample["cls"] for key, sample in packed().items()} == {"cat/1": "0", "dog/1": "1"}


def test_pack_gives_the_same_bytes_each_time_and_loses_nothing(shards):
    make_files(["a.txt", "b.txt"])
    shards("pack", "files", "out")
    shards("pack", "files", "again")
    assert Path("out/shard-000000.tar").read_bytes() == Path("again/shard-000000.tar").read_bytes()
    assert "out/index.json exists already" in shards("pack", "files", "out", code=2)
    make_files(["c.1.txt", "c_1.jpg"])
    assert "would both be sample c_1" in shards("pack", "files", "clash", code=2)
    Path("empty").mkdir()
    assert "there is no file" in shards("pack", "empty", "none", code=2)


def test_index_writes_a_wids_index_and_replaces_no_other_file(write_shards, shards):
    written = write_shards([3, 0, 4])
    assert "Indexed 7 samples in 3 shards" in shards("index", "data/s-{000..002}.tar")
    manifest = json.loads(Path("data/index.json").read_text())
    assert (manifest["__kind__"], manifest["wids_version"]) == ("wids-shard-index-v1", 1)
    rows = [(row["url"], row["nsamples"], row["filesize"]) for row in manifest["shardlist"]]
    assert rows == [(f"s-00{n}.tar", count, os.path.getsize(f"data/s-00{n}.tar")) for n, count in enumerate([3, 0, 4])]
    assert "also lists s-001.tar" in shards("index", "data/s-000.tar", code=2)
    Path("mine.json").write_text("{}")
    assert "was not written by Drawbar" in shards("index", "data", "-o", "mine.json", code=2)
    assert "--output: is required" in shards("index", "pipe:cat data/s-000.tar", code=2)
    for pattern in ("data", "pipe:cat data/s-{000..002}.tar"):
        shards("index", pattern, "-o", "elsewhere/train.json")
        assert list(WebDataset("elsewhere/train.json", decode=False, allow_pipe=True)) == written


def test_verify_lists_every_problem(write_tar, shards):
    write_tar("data/0.tar", {"a.cls": b"1", "a.pkl": b"never loaded", "b.cls": b"two", "c.cls": b"3", "c.jpg": b""})
    write_tar("data/1.tar", [("d.cls", b"1"), ("d.cls", b"2")])
    os.truncate(write_tar("data/2.tar", {"e.cls": b"1" * 900}), 1000)
    said = shards("verify", "data/{0..3}.tar", code=2)
    for part in ("0.tar: sample b has a 'cls'", "sample c has a 'jpg'", "1.tar has a duplicate", "2.tar is truncated"):
        assert part in said
    assert "3.tar does not exist" in said
    assert "found 5 problems" in said
    assert "1 with cls, pkl, such as a in data/0.tar" in shards("verify", "data/0.tar", "--no-decode")
    assert "sample b has no field 'jpg'" in shards("verify", "data/0.tar", "--no-decode", "--field=jpg", code=2)


def test_verify_compares_shards_with_their_manifest_and_each_other(write_tar, shards):
    write_tar("data/0.tar", {"a.cls": b"1"})
    shards("index", "data")
    write_tar("data/0.tar", {"b.cls": b"1"})
    assert "holds other samples than its manifest says" in shards("verify", "data/index.json", code=2)
    write_tar("texts/0.tar", {"c.txt": b"1"})
    assert "texts/0.tar lacks sample b" in shards("verify", "labels=data", "texts=texts", code=2)


def test_show(write_tar, shards):
    write_tar("a.tar", {"a.txt": b"[red]x", "a.pkl": pickle.dumps(1), "b\x1b[2J.cls": b"7", "c.jpg": b""})
    said = shards("show", "a.tar", "-n", 2)
    assert said.startswith("3 samples in 1 shard\n")
    assert "'[red]x'" in said
    assert "b\\x1b[2J  (a.tar)" in said
    assert "jpg" not in said
    assert "cannot be decoded" in shards("show", "a.tar", "--key", "c")
    assert "there is no sample d" in shards("show", "a.tar", "--key", "d", code=2)


@pytest.mark.slow
def test_indexing_shows_a_bar_on_a_terminal_and_needs_no_torch(write_shards):
    write_shards([1, 1])
    program = "import sys, drawbar_webdataset as w; w.WebDataset(sys.argv[1]); sys.exit('torch' in sys.modules)"
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", program, "pipe:sleep 0.5; cat data/s-00{0,1}.tar"]
    subprocess.run(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}, check=True, timeout=100)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as file:
        shown = file.read(10_000).decode()
    assert "Indexing shards" in shown
    assert "1/2" in shown
