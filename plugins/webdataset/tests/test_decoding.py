import gzip
import io
import pickle
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import webdataset

import drawbar
from drawbar_webdataset import WebDataset

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)


@pytest.fixture
def mixed():
    with webdataset.TarWriter("a.tar") as writer:
        fields = {"jpg": PIXELS, "mask.png": PIXELS[..., 0], "npy": np.arange(3.0), "cls": 7, "txt": "größe"}
        writer.write({"__key__": "a", **fields, "json": {"n": [1]}, "json.gz": [2], "bin": b"\0\1"})
    return "a.tar"


@pytest.mark.parametrize("decode", [True, "torchl", "torchrgba", "torchrgb8", "rgb", "l8", "pil"])
def test_values_equal_the_librarys(mixed, decode):
    (theirs,) = webdataset.WebDataset(mixed, shardshuffle=False).decode("torchrgb" if decode is True else decode)
    ours = WebDataset(mixed, decode=decode)[0]
    assert ours.keys() == theirs.keys() - {"__url__", "__local_path__"}
    for field, value in ours.items():
        assert isinstance(theirs[field], type(value))
        np.testing.assert_array_equal(np.asarray(value), np.asarray(theirs[field]), strict=True)


def test_fields_are_picked_and_renamed_and_each_has_its_decoder(mixed):
    fields = {"image": "png;JPG", "mask": "mask.png", "size": "bin", "raw": "cls", "label": "cls"}
    sample = WebDataset(mixed, fields=fields, decode={"mask": "l8", "bin": len, "raw": False})[0]
    assert list(sample) == ["__key__", *fields]
    assert (sample["image"].shape, sample["size"], sample["raw"], sample["label"]) == ((3, 6, 5), 2, b"7", 7)
    np.testing.assert_array_equal(sample["mask"], PIXELS[..., 0])
    assert WebDataset(mixed, fields=["cls", "txt"], decode=False)[0] == {
        "__key__": "a",
        "cls": b"7",
        "txt": "größe".encode(),
    }


def test_a_missing_field_is_an_error_even_when_skipping(write_tar):
    write_tar("a.tar", {"a.cls": b"1", "a.txt": b"", "b.txt": b""})
    with pytest.raises(drawbar.DataError, match=r"a\.tar: sample b has no field 'cls'"):
        list(WebDataset("a.tar", fields=["cls"], on_error="skip"))
    with pytest.raises(drawbar.DataError, match=r"has no field 'text'\. Did you mean 'txt'"):
        WebDataset("a.tar", fields=["text"])[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "torchrbg"}, "decode: there is no decoder 'torchrbg'. Did you mean 'torchrgb'"),
        ({"decode": {"imgae": "pil"}, "fields": {"image": "jpg"}}, "decode.imgae: .* Did you mean 'image'"),
        ({"decode": {"jpeg": "pil"}}, "decode.jpeg: .* Did you mean 'jpg'"),
        ({"cache_size": "a lot"}, "cache_size: expected a size"),
        ({"max_skipped": 5}, "max_skipped: must be a fraction"),
        ({"lanes": 0}, "lanes: must be at least 1"),
    ],
)
def test_bad_options(mixed, options, message):
    with pytest.raises(drawbar.ConfigError, match=message):
        WebDataset(mixed, **options)


def test_text_as_windows_saves_it(write_tar):
    write_tar("a.tar", {"a.cls": b"\xef\xbb\xbf3\r\n", "a.txt": "süß".encode("utf-16"), "a.json": b"\xef\xbb\xbf[1]"})
    assert WebDataset("a.tar")[0] == {"__key__": "a", "cls": 3, "txt": "süß", "json": [1]}


def test_a_gzipped_member_cannot_expand_without_limit(write_tar, monkeypatch):
    monkeypatch.setattr("drawbar_webdataset.decoding._MAX_GUNZIPPED_BYTES", 1000)
    source = WebDataset(write_tar("a.tar", {f"{size}.bin.gz": gzip.compress(bytes(size)) for size in (1000, 10**6)}))
    assert source[0]["bin.gz"] == bytes(1000)
    with pytest.raises(drawbar.DataError, match="expands to more than"):
        source[1]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("field", ["pkl", "pyd", "pickle", "x.PYD", "pkl.gz", "pth"])
def test_pickles_are_refused_unless_allowed_by_name(write_tar, field):
    torch.save(Trap(), file := io.BytesIO())
    content = {"pth": file.getvalue(), "pkl.gz": gzip.compress(pickle.dumps(Trap()))}.get(field, pickle.dumps(Trap()))
    write_tar("a.tar", {f"a.{field}": content, "a.cls": b"1"})
    for options in ({}, {"on_error": "skip"}, {"allow_pickle": ["other.pkl"]}):
        with pytest.raises(drawbar.DataError, match=f"a.tar: sample a has the pickle '{field.lower()}'"):
            WebDataset("a.tar", **options)[0]
    assert WebDataset("a.tar", decode=False)[0][field.lower()] == content
    assert WebDataset("a.tar", fields=["cls"])[0]["cls"] == 1
    assert not Path("ran").exists()
    WebDataset("a.tar", allow_pickle=[field])[0]
    assert Path("ran").exists()


def test_a_pickle_inside_an_array_is_not_loaded(write_tar):
    np.save(file := io.BytesIO(), np.array([Trap()]))
    with pytest.raises(drawbar.DataError, match="'npy' that cannot be decoded"):
        WebDataset(write_tar("a.tar", {"a.npy": file.getvalue()}))[0]
    assert not Path("ran").exists()


def test_an_undecodable_sample_is_named(write_tar, caplog):
    write_tar("a.tar", {"a.cls": b"1", "b.jpg": b"<html>"})
    problem = "a.tar: sample b has a 'jpg' that cannot be decoded: it is not an image."
    with pytest.raises(drawbar.DataError, match=problem):
        list(WebDataset("a.tar"))
    assert list(WebDataset("a.tar", on_error="skip")) == [{"__key__": "a", "cls": 1}, None]
    assert problem in caplog.text


def test_video(write_tar, monkeypatch):
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=16)
        for level in (20, 120, 220):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((16, 32, 3), level, np.uint8), "rgb24")))
        container.mux(stream.encode())
    write_tar("a.tar", {"a.mp4": file.getvalue(), "b.mp4": file.getvalue()[:60]})
    frames, broken = WebDataset("a.tar", on_error="skip")
    assert (frames["mp4"].shape, frames["mp4"].dtype, broken) == ((3, 3, 16, 32), torch.uint8, None)
    assert frames["mp4"].float().mean((1, 2, 3)).tolist() == pytest.approx([20, 120, 220], abs=4)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(drawbar.DataError, match=r"pip install \. 'plugins/webdataset/\[video\]'"):
        WebDataset("a.tar", on_error="skip")[0]


def test_a_source_that_was_read_can_still_be_sent_to_a_spawned_worker(write_tar):
    source = WebDataset(write_tar("a.tar", {"0.cls": b"7", "0.txt": b"seven", "0.json": b"[7]"}))
    assert source[0] == pickle.loads(pickle.dumps(source))[0] == {"__key__": "0", "cls": 7, "txt": "seven", "json": [7]}
