"""The ways to name shards, and what is done to know their length."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import webdataset

import drawbar
from drawbar_webdataset import WebDataset
from unreadable import deny_listing

NAMES = ["s-000.tar", "s-001.tar", "s-002.tar"]


def read(shards, **options):
    return list(WebDataset(shards, decode=False, **options))


def save(path, document, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(document), encoding)
    return path


def wids(counts, prefix="", **more):
    return {
        "wids_version": 1,
        "shardlist": [{"url": prefix + n, "nsamples": c} for n, c in zip(NAMES, counts, strict=False)],
        **more,
    }


@pytest.mark.parametrize(
    "shards",
    [
        "data/s-{000..002}.tar",
        "data/s-{000,001}.tar::data/s-002.tar",
        "data/*.tar",
        "data/*",
        "d*/s-00?.tar",
        "**/s-00[0-2].tar",
        "data",
        "data/",
        Path("data"),
        ["data/s-000.tar", "data/s-00{1,2}.tar"],
        "pipe:cat data/s-{000..002}.tar",
    ],
)
def test_patterns(write_shards, shards):
    written = write_shards([3, 5, 2])
    Path("data/._s-000.tar").write_text("macOS")
    Path("data/notes.txt").write_text("notes")
    assert read(shards) == written


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("data/index.json", wids([3, 5, 2])),
        ("other/index.json", wids([3, 5.0, "2"], "data/")),
        ("other/index.json", wids([3, 5, 2], base="../data")),
        ("index.json", {"datasets": [{"source_url": "data/part.json"}, {"shardlist": [{"url": "data/s-002.tar"}]}]}),
        ("wdinfo.json", {"root": "data", "data_list": NAMES, "total_key_count": 10, "chunk_size": 4}),
        ("other/wdinfo.json", {"root": "data/", "data_list": NAMES, "total_key_count": 10, "chunk_size": 4}),
        ("data/wdinfo.json", {"root": "/where/it/was/made", "data_list": NAMES, "data_keys": ["bin"]}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifests_of_other_tools(write_shards, path, document, encoding):
    written = write_shards([3, 5, 2])
    save("data/part.json", wids([3, 5]))
    assert read(save(path, document, encoding)) == written


def test_a_wdinfo_with_nominal_counts_gives_the_true_length(write_shards, caplog):
    write_shards([3, 5, 2])
    save("wdinfo.json", {"root": "data", "data_list": NAMES, "total_key_count": 15, "chunk_size": 5})
    assert len(WebDataset("wdinfo.json")) == 10
    assert "wdinfo.json states 15 samples, but its shards hold 10" in caplog.text


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("data/s-{000..001}.tar", "data/s-001.tar does not exist"),
        ("data/*.tgz", r"no shard matches data/\*.tgz"),
        ("data/s-{000..001.tar", "braces"),
        ([], "names no shard"),
        ("s-{000000000..999999999}.tar", "more than the limit of 1,000,000 shards"),
        ("{0..999}/{0..999}/{a..z}.tar", "more than the limit"),
        ("{x,{0..99999}{0..99999}}.tar", "more than the limit"),
        ("{a,b}" * 40, "more than the limit"),
        ({"shardlist": [{"url": "a.tar", "nsamples": 10**30}]}, "must be a whole number up to"),
        ({"drawbar": {"indexes": "i"}, "shardlist": [{"url": "a.tar", "digest": "../x"}]}, "must be hexadecimal"),
        ({"datasets": [{"shardlist": []}] * 10_001}, "more than the limit of 10,000 manifests"),
        ("gone.json", "gone.json does not exist"),
        ({"shards": []}, "neither a wids index"),
        ({"shardlist": [{"nsamples": 1}]}, "entry 0 of `shardlist` has no `url`"),
        ({"shardlist": [{"url": "a.tar", "nsamples": "many"}]}, "`nsamples` of a.tar must be a whole number"),
        ({"shardlist": [], "drawbar": {"version": 2}}, "newer format: version 2"),
        ({"parts": [], "drawbar": {"version": 3}}, "newer format: version 3"),
        ({"shardlist": [], "wids_version": 2}, "newer format"),
        ({"datasets": [{"shardlist": [], "wids_version": 2}]}, "newer format"),
        ({"datasets": [{"source_url": "m.json"}]}, "includes itself"),
        ({"root": "elsewhere", "data_list": ["a.tar"]}, "elsewhere/a.tar, which does not exist"),
    ],
)
def test_invalid_patterns_and_manifests(write_shards, shards, message):
    write_shards([1])
    with pytest.raises(drawbar.DrawbarError, match=message) as raised:
        WebDataset(save("m.json", shards) if isinstance(shards, dict) else shards)
    assert raised.value.exit_code == 2


def test_a_manifest_runs_no_command_unless_allowed(write_shards):
    written = write_shards([3])
    save("m.json", wids([3], "pipe:touch ran; cat data/"))
    with pytest.raises(drawbar.DataError, match="asks to run a command"):
        WebDataset("m.json")
    assert not Path("ran").exists()
    assert read("m.json", allow_pipe=True) == written


def test_without_a_manifest_all_are_indexed_once(write_shards, scans):
    written = write_shards([3, 5, 2])
    assert (len(WebDataset("data")), len(scans)) == (10, 3)
    assert (read("data"), len(scans)) == (written, 3)


def test_with_counts_a_shard_is_indexed_only_when_reached(write_shards, scans):
    write_shards([3, 5, 2])
    source = WebDataset(save("data/m.json", wids([3, 5, 7])))
    assert (len(source), bool(source.fingerprint()), len(scans)) == (15, True, 0)
    assert (source[4]["__key__"], source.sample_key(5), len(scans)) == ("000004", "000005", 1)
    with pytest.raises(drawbar.DataError, match=r"s-002\.tar holds 2 samples, but its manifest says 7"):
        source[8]


def test_our_manifest_moves_with_its_shards_and_needs_no_indexing(write_shards, shards, scans):
    written = write_shards([3, 5, 2])
    shards("index", "data")
    Path("data").rename("moved")
    scans.clear()
    assert (read("moved/index.json", cache_dir="new"), scans) == (written, [])
    shutil.rmtree("moved/index.indexes")
    assert (read("moved/index.json", cache_dir="new"), len(scans)) == (written, 3)


def test_the_fingerprint_follows_content_and_options_but_not_location(write_shards, write_tar, shards):
    def fingerprint(where="data", **options):
        return WebDataset(where, **options).fingerprint()

    write_shards([3, 5])
    write_shards([3, 5], "gzipped", suffix="tar.gz")
    shards("index", "data")
    same = [fingerprint(where) for where in ("gzipped", "data/index.json", "pipe:cat data/s-00{0,1}.tar")]
    assert {*same, fingerprint(cache_dir="c", on_error="skip")} == {fingerprint()}
    others = [fingerprint(decode=False), fingerprint(fields=["cls"]), fingerprint(lanes=2), fingerprint("data/*1.tar")]
    for members in ({"a.cls": b"1"}, {"a.cls": b"2"}, {"b.cls": b"1"}, {"a.txt": b"1"}):
        others += [fingerprint(write_tar("s-000.tar", members)), fingerprint(save("counts.json", wids([1])))]
    assert len({fingerprint(), *others}) == len(others) + 1


def test_a_shard_that_changed_is_noticed(write_tar, shards):
    write_tar("data/a.tar", {"a.cls": b"1"})
    shards("index", "data")
    started, unread = WebDataset("data"), WebDataset("data")
    assert started[0]["cls"] == 1
    times = os.stat("data/a.tar")
    write_tar("data/a.tar", {"a.cls": b"2"})
    os.utime("data/a.tar", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert WebDataset("data")[0]["cls"] == 2
    for stale in (started, WebDataset("data/index.json")):
        with pytest.raises(
            drawbar.DataError, match=r"a\.tar was changed or truncated since it was indexed, at sample a"
        ):
            stale[0]
    with pytest.raises(drawbar.DataError, match=r"was changed since it was indexed\. Start the job again"):
        unread[0]
    shutil.rmtree("data/index.indexes")
    with pytest.raises(drawbar.DataError, match="holds other samples than its manifest says"):
        WebDataset("data/index.json")[0]
    os.truncate("data/a.tar", 600)
    with pytest.raises(drawbar.DataError, match="is truncated or was changed: it has 600 bytes"):
        WebDataset("data/index.json")[0]


def test_parallel_shards_are_joined_by_key(write_tar):
    for number in "01":
        write_tar(f"images/{number}.tar", {f"{number}{key}.json": b'"image %s"' % key.encode() for key in "abc"})
        write_tar(f"texts/{number}.tar", {f"{number}{key}.json": b'"text %s"' % key.encode() for key in "cab"})
    keys = [number + key for number in "01" for key in "abc"]
    joined = [{"__key__": key, "images.json": f"image {key[1]}", "texts.json": f"text {key[1]}"} for key in keys]
    assert list(WebDataset({"images": "images", "texts": "pipe:cat texts/{0,1}.tar"})) == joined
    save("wdinfo.json", {"root": ".", "data_keys": ["images", "texts"], "data_list": ["0.tar", "1.tar"]})
    assert list(WebDataset("wdinfo.json")) == joined

    write_tar("texts/1.tar", {"1a.json": b"1", "1c.json": b"1", "1x.json": b"1"})
    with pytest.raises(drawbar.DataError, match=r"texts/1\.tar lacks sample 1b of images/1\.tar"):
        list(WebDataset({"images": "images", "texts": "texts"}))
    write_tar("texts/1.tar", {f"1{key}.json": b"1" for key in "abcd"})
    with pytest.raises(drawbar.DataError, match=r"images/1\.tar lacks sample 1d of texts/1\.tar"):
        WebDataset({"images": "images", "texts": "texts"})
    with pytest.raises(drawbar.ConfigError, match="images has 2, texts has 1"):
        WebDataset({"images": "images", "texts": "texts/0.tar"})


def test_many_shards_keep_few_files_open_and_the_source_can_be_sent_to_a_worker(write_shards):
    written = write_shards([2] * 40)
    source, before = WebDataset("data", decode=False, lanes=4), len(os.listdir("/dev/fd"))
    order = source.shuffled(np.arange(80), 0, 0).tolist()
    assert source.__getitems__(order) == [written[index] for index in order]
    assert len(os.listdir("/dev/fd")) <= before + 8
    assert pickle.loads(pickle.dumps(source))[-1] == written[-1]


def test_the_fingerprint_sees_both_ends_of_a_large_member(write_tar):
    contents = bytes(200_000), b"\1" + bytes(199_999), bytes(199_999) + b"\1"
    assert len({WebDataset(write_tar("a.tar", {"a.bin": content})).fingerprint() for content in contents}) == 3


def test_arrays_that_swapped_places_under_a_manifest_are_noticed(write_tar, shards):
    members = [(f"{number}.npy", webdataset.writer.numpy_dumps(np.full(2000, number))) for number in range(2)]
    write_tar("data/a.tar", members)
    shards("index", "data")
    write_tar("data/a.tar", members[::-1])
    with pytest.raises(drawbar.DataError, match=r"a\.tar was changed .* at sample 0"):
        WebDataset("data/index.json")[0]


def test_a_shard_may_be_listed_twice_but_not_found_both_plain_and_compressed(write_shards, caplog):
    write_shards([3, 0, 0, 5])
    assert (len(WebDataset("data")), caplog.text) == (8, "")
    assert len(WebDataset(["data", "data/s-000.tar"])) == 11
    assert "hold the same samples. Both are used" in caplog.text
    write_shards([3], suffix="tar.gz")
    with pytest.raises(drawbar.DataError, match=r"s-000\.tar and data/s-000\.tar\.gz hold the same samples"):
        WebDataset("data")


@pytest.mark.parametrize("folder", ["exp[1]", "exp{1,2}", "exp?", "exp*", "exp{1"])
@pytest.mark.parametrize("rest", ["", "/", "/*.tar", "/s-{000..001}.tar", "/index.json"])
def test_a_folder_whose_name_looks_like_a_pattern(write_shards, shards, folder, rest):
    write_shards([1, 1], "exp1")
    written = write_shards([3, 4], folder)
    shards("index", folder)
    assert read(folder + rest) == written


def test_a_remote_folder_whose_name_looks_like_a_pattern(write_tar, tmp_path):
    for label, folder in enumerate(["exp1", "exp[1]"]):
        content = Path(write_tar("a.tar", {"a.cls": b"%d" % label})).read_bytes()
        drawbar.Location(f"memory://{tmp_path}/{folder}/a.tar").write(content)
    assert [WebDataset(f"memory://{tmp_path}/exp[1]/{name}")[0]["cls"] for name in ("a.tar", "*.tar", "")] == [1] * 3


@pytest.mark.parametrize("pattern", ["data/**/*.tar", "data/[ab]/*.tar"])
def test_an_unreadable_folder_is_named_if_it_may_hold_shards(pattern, write_tar, monkeypatch):
    for folder in ("a", "b", ".trash", "lost+found"):
        write_tar(f"data/{folder}/s.tar", {"0.txt": folder.encode()})
    deny_listing(monkeypatch, ".trash", "lost+found")
    assert [sample["txt"] for sample in read(pattern)] == [b"a", b"b"]
    deny_listing(monkeypatch, "b")
    with pytest.raises(drawbar.DrawbarError, match="data/b: Permission denied"):
        read(pattern)
