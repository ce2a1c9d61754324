import json
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import webdataset

import drawbar
from drawbar_webdataset import WebDataset

CLEAN = {"a.jpg": b"A", "a.cls": b"1", "b.jpg": b"B", "b.cls": b"2"}
SAMPLES = [{"__key__": "a", "jpg": b"A", "cls": b"1"}, {"__key__": "b", "jpg": b"B", "cls": b"2"}]


def read(shards, **options):
    return list(WebDataset(shards, decode=False, **options))


def by_library(shards):
    samples = webdataset.WebDataset(shards, shardshuffle=False, empty_check=False)
    return [{name: value for name, value in s.items() if name not in ("__url__", "__local_path__")} for s in samples]


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_keys_and_bytes_equal_the_librarys(write_shards, suffix):
    written = write_shards([30, 0, 1, 17], size=3000, suffix=suffix)
    pattern = f"data/s-{{000..003}}.{suffix}"
    assert read(pattern) == by_library(pattern) == written


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_odd_names_group_as_in_the_library(write_tar, format):
    long = "folder.v1/" + "long/" * 20 + "name"
    names = [f"{long}.jpg", f"{long}.seg.png", "größe/猫 1.JPG", "größe/猫 1.txt", "README", "__meta__/a.json", "_a.b"]
    write_tar("a.tar", {name: name.encode() for name in names}, format)
    assert read("a.tar") == by_library("a.tar")
    assert [sample["__key__"] for sample in read("a.tar")] == [long, "größe/猫 1", "_a"]


@pytest.mark.parametrize(
    "members",
    [
        [special(".", tarfile.DIRTYPE), *((f"./{name}", data) for name, data in CLEAN.items())],
        {"._a.jpg": b"x", ".DS_Store": b"x", "__MACOSX/._a.jpg": b"x", "d/._b.jpg": b"x", "Thumbs.db": b"x", **CLEAN},
        {name: CLEAN[name] for name in ["a.jpg", "b.jpg", "b.cls", "a.cls"]},
        {"a.JPG": b"A", "a.Cls": b"1", "b.jpg": b"B", "b.CLS": b"2"},
        [("two", b"2"), *list(CLEAN.items())[:3], special("b.cls", tarfile.LNKTYPE, "./two")],
        [*list(CLEAN.items())[:3], special("b.cls", tarfile.SYMTYPE, "labels/two"), ("labels/two", b"2")],
        {"README.md": b"x", **CLEAN, "LICENSE.txt": b"x", "metadata.json": b"{}"},
    ],
    ids=["dot slash", "OS metadata", "apart", "upper case", "hard link", "symbolic link", "documents"],
)
def test_reads_like_a_clean_tar(write_tar, members):
    assert read(write_tar("odd.tar", members)) == SAMPLES
    assert WebDataset("odd.tar").fingerprint() == WebDataset(write_tar("clean.tar", CLEAN)).fingerprint()


@pytest.mark.parametrize(
    "names",
    [
        ["a.txt", "notice.txt"],
        ["a.jpg", "license.jpg", "license.json"],
        ["a.py", "project/README.md"],
    ],
)
def test_a_sample_that_is_only_named_like_a_document_stays(write_tar, names):
    assert len(WebDataset(write_tar("a.tar", dict.fromkeys(names, b"")))) == 2


@pytest.mark.parametrize("count", [2, 3])
def test_a_manifest_decides_whether_a_readme_is_a_sample(write_tar, count):
    write_tar("a.tar", {**CLEAN, "README.md": b"x"})
    Path("wids.json").write_text(json.dumps({"shardlist": [{"url": "a.tar", "nsamples": count}]}))
    assert read("wids.json") == [*SAMPLES, {"__key__": "README", "md": b"x"}][:count]


def test_names_in_a_tar_cannot_control_the_terminal(write_tar):
    for members in ([("a\x1b[2J.cls", b"x")], [("a\x1b[2J.cls", b"1")] * 2):
        with pytest.raises(drawbar.DataError, match=r"sample a\\x1b\[2J has"):
            WebDataset(write_tar("a.tar", members))[0]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar command")
@pytest.mark.parametrize("format", ["gnu", "pax", "ustar", "v7"])
def test_the_tar_command(format):
    Path("files").mkdir()
    for name, content in CLEAN.items():
        Path("files", name).write_bytes(content)
    subprocess.run(["tar", f"--format={format}", "-cf", "a.tar", "-C", "files", "."], check=True, timeout=60)
    assert sorted(read("a.tar"), key=lambda sample: sample["__key__"]) == SAMPLES


def test_joined_and_empty_and_misnamed_tars(write_tar):
    halves = [write_tar(f"{key}.tar", {n: data for n, data in CLEAN.items() if n[0] == key}) for key in "ab"]
    Path("joined.tar").write_bytes(b"".join(Path(half).read_bytes() for half in halves))
    Path("nothing.tar").touch()
    assert read([write_tar("empty.tar", {}), "joined.tar", "nothing.tar"]) == SAMPLES
    assert read(write_tar("gzip.tar", CLEAN, mode="w:gz")) == SAMPLES


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (2560, "is truncated: it ends within b.jpg"),
        (2048, "no end mark after a.cls"),
        (2100, "no end mark after a.cls"),
    ],
)
def test_a_truncated_shard_is_named_with_the_key(write_tar, cut, message):
    Path("cut.tar").write_bytes(Path(write_tar("a.tar", CLEAN)).read_bytes()[:cut])
    with pytest.raises(drawbar.DataError, match=f"cut.tar .*{message}"):
        WebDataset("cut.tar", on_error="skip")


@pytest.mark.parametrize("suffix", ["tar.gz", "tar.xz", "tar.bz2"])
def test_bad_compressed_data(write_shards, suffix):
    write_shards([50], suffix=suffix)
    content = (path := Path(f"data/s-000.{suffix}")).read_bytes()
    path.write_bytes(content[:-100])
    with pytest.raises(drawbar.DataError, match=f"{path} is truncated"):
        WebDataset(path)
    path.write_bytes(content[:500] + bytes(50) + content[550:])
    with pytest.raises(drawbar.DataError, match=f"{path} is (damaged|truncated)"):
        WebDataset(path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([*CLEAN.items(), ("./a.JPG", b"again")], "duplicate member: sample a has two files for 'jpg'"),
        ([special("a.jpg", tarfile.SYMTYPE, "/elsewhere/a.jpg")], "a.jpg as a link to a file outside"),
        ([special("a.jpg", tarfile.SYMTYPE, "a.jpg")], "a.jpg as a link"),
        ([special("a.npy", tarfile.GNUTYPE_SPARSE)], "a.npy as a sparse file"),
    ],
)
def test_members_that_cannot_be_read(write_tar, members, message):
    with pytest.raises(drawbar.DataError, match=f"bad.tar .*{message}"):
        WebDataset(write_tar("bad.tar", members))


@pytest.mark.parametrize("content", [b"<html>Not found</html>", b"PK\3\4" + b"x" * 2000])
def test_a_file_that_is_not_a_tar(content):
    Path("a.tar").write_bytes(content)
    with pytest.raises(drawbar.DataError, match=r"a\.tar is not a tar file"):
        WebDataset("a.tar")
