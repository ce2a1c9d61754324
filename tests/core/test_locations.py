"""Paths that look like patterns, secrets in URLs, web servers, and limits on what is parsed whole."""

import http.server
import io
import json
import os
import re
import socket
import struct
import threading
import traceback
import zipfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch

import drawbar
import tiny
from drawbar.base import storage
from drawbar.checkpoint import format as checkpoint_format
from drawbar.checkpoint.staging import packed_buffers
from drawbar.rundir.eval_log import EvalLog
from unreadable import deny_listing

SECRET = "s3cr3t%2Bvalue"


@pytest.mark.parametrize("store", ["", "memory://"])
@pytest.mark.parametrize("name", ["lr[3]", "lr*", "lr?", "lr3::b", "lr3::b2"])
def test_no_character_of_a_path_is_a_pattern(store, name, tmp_path):
    folder, neighbour = (drawbar.Location(f"{store}{tmp_path}/{each}") for each in (name, "lr3"))
    (neighbour / "a/file").write(b"neighbour")
    assert not folder.exists()
    (folder / "a/file").write(b"own")
    assert (folder.names(), folder.files(), (folder / "a/file").read()) == (["a"], ["a/file"], b"own")
    assert folder.parent.names() == sorted([name, "lr3"])
    folder.remove()
    assert not folder.exists()
    assert (neighbour / "a/file").read() == b"neighbour"


def test_a_chain_of_file_systems_still_opens():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("a.txt", "inside")
    assert drawbar.Location("zip://a.txt::data.zip").read() == b"inside"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("memory://me:p@ss word@host/run", "memory://me:***@host/run"),
        ("memory://me:a/b@host/run", "memory://me:***@host/run"),
        ("memory://container@account/run", "memory://container@account/run"),
        ("http://token@127.0.0.1:80/a@b", "http://***@127.0.0.1:80/a@b"),
        ("http://127.0.0.1:80/a@b?sig=abc==&v=1", "http://127.0.0.1:80/a@b?sig=***&v=***"),
        ("runs/what?lr=3", "runs/what?lr=3"),
    ],
)
def test_str_masks_passwords_and_query_values(url, shown):
    assert (str(location := drawbar.Location(url)), location.url) == (shown, url)


@pytest.fixture
def server():
    """Serves the working folder, after answering with each of `failures`. It ignores Range unless `ranges`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            status = served.failures.pop(0) if served.failures else None
            if status == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return os.close(self.connection.detach())
            if (
                not status
                and served.ranges
                and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""))
            ):
                self.send_response(206)
                self.end_headers()
                return io.BytesIO(Path(self.translate_path(self.path)).read_bytes()[int(span[1]) : int(span[2]) + 1])
            return self.send_error(status) if status else super().send_head()

        def send_header(self, name, value):
            is_wrong = served.empty_heads and (self.command, name) == ("HEAD", "Content-Length")
            super().send_header(name, "0" if is_wrong else value)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        served.failures, served.ranges, served.host = [], False, f"127.0.0.1:{served.server_port}"
        served.empty_heads = False
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_over_http_only_404_means_missing(server):
    Path("file").write_bytes(b"content")
    folder = drawbar.Location(f"http://{server.host}?sig={SECRET}", retry_in_s=5)
    server.failures = [503, 503]
    assert ((folder / "file").name, (folder / "file").size()) == ("file", 7)
    assert not (folder / "other").exists()
    server.failures = [403] * 4
    with pytest.raises(drawbar.StorageError, match="is denied"):
        (folder / "file").exists()
    assert len(server.failures) == 2  # HEAD and GET, once


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_the_listing_of_a_subfolder_is_retried_or_named(server, chain):
    for name in ("d/top", "d/sub/file"):
        drawbar.Location(name).write(b"")
    url, listed = f"{chain}http://{server.host}/d", [None, None]  # the top folder is redirected to `d/`
    server.failures = [*listed, "reset", "reset"]  # aiohttp itself tries twice
    assert drawbar.Location(url).files() == ["sub/file", "top"]
    server.failures = [*listed, 404]
    assert drawbar.Location(url).files() == ["top"]
    for failure, message in [("reset", "could not be reached"), (403, "is denied")]:
        server.failures = listed + [failure] * 100
        with pytest.raises(drawbar.StorageError, match=f"/d/sub {message}"):
            drawbar.Location(url, retry_in_s=0.01).files()


def test_an_unreadable_folder_is_named_unless_it_is_hidden_or_skipped(monkeypatch):
    for name in ("a/file", "b/locked/file", ".cache/locked/file", "lost+found/file"):
        drawbar.Location(f"d/{name}").write(b"123")
    assert drawbar.Location("d").files() == [".cache/locked/file", "a/file", "b/locked/file", "lost+found/file"]
    deny_listing(monkeypatch, "locked", "lost+found")
    with pytest.raises(drawbar.StorageError, match="cannot list d/b/locked: Permission denied"):
        drawbar.Location("d").files()
    found = drawbar.Location("d").find(may_skip=lambda folder: folder == "b/locked")
    assert {name: info["size"] for name, info in found.items()} == {"a/file": 3}


@pytest.mark.parametrize("chain", ["", "simplecache::"])
def test_an_object_store_is_listed_flat(chain):
    class Flat(fsspec.asyn.AsyncFileSystem):
        protocol = "flat"

        async def _find(self, path, **_):
            return {f"{path}/{name}": {"size": 1} for name in ("b/file", "a/file")}

    fsspec.register_implementation("flat", Flat, clobber=True)
    assert drawbar.Location(f"{chain}flat://bucket/d").files() == ["a/file", "b/file"]


@pytest.mark.parametrize("query", ["", f"?sig={SECRET}"])
@pytest.mark.parametrize("failures", [[503, 503], [None, "reset", "reset"]], ids=["size", "content"])
def test_opening_a_remote_archive_is_retried(server, failures, query):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("a.txt", "inside")
    server.ranges, server.failures = True, list(failures)
    assert drawbar.Location(f"zip://a.txt::http://{server.host}/data.zip{query}").read() == b"inside"
    assert not server.failures


@pytest.mark.parametrize(("name", "message"), [("gone.zip", "not found"), ("bad.zip", "File is not a zip file")])
def test_a_missing_or_bad_archive_is_refused_at_once(server, name, message):
    Path("bad.zip").write_bytes(bytes(100))
    server.ranges = True
    for url in (name, f"http://{server.host}/{name}"):
        with pytest.raises(drawbar.ConfigError, match=f"{name}: {message}"):
            drawbar.Location(f"zip://a.txt::{url}")


@pytest.mark.parametrize("chain", ["", "simplecache::"])
@pytest.mark.parametrize(("content", "stated"), [(b"content", None), (b"", 0)])
def test_a_file_is_empty_only_if_its_download_is(server, chain, content, stated):
    Path("file").write_bytes(content)
    server.empty_heads = True
    file = drawbar.Location(f"{chain}http://{server.host}/file")
    assert (file.info()["size"], file.size(), file.read()) == (stated, len(content), content)


@pytest.mark.parametrize("status", [403, 404, 503])
@pytest.mark.parametrize("method", ["read", "info", "names"])
def test_errors_and_retries_show_no_secret(server, status, method, caplog):
    server.failures = [status] * 100
    location = drawbar.Location(f"http://me:{SECRET}@{server.host}/file?sig={SECRET}", retry_in_s=0.01)
    try:
        said = str(getattr(location, method)())
    except OSError:
        said = traceback.format_exc()
        assert f"{server.host}/file" in said
    assert "s3cr3t" not in said + caplog.text


def test_an_evaluation_result_holds_no_secret():
    EvalLog(drawbar.Location("run")).add(1, "abc", {"checkpoint": f"ftp://me:{SECRET}@host/run"}, {"eval/loss": 1.0})
    (result,) = Path("run/eval/results").iterdir()
    assert json.loads(result.read_bytes())["checkpoint"] == "ftp://me:***@host/run"


def test_weights_load_from_a_server_that_ignores_ranges(server):
    torch.manual_seed(0)
    saved = torch.nn.Linear(3000, 3000)  # more than one read takes
    safetensors.torch.save_file(saved.state_dict(), "model.safetensors")
    assert saved.weight.nbytes > checkpoint_format._CHUNK
    drawbar.load_weights(model := torch.nn.Linear(3000, 3000), f"http://{server.host}/model.safetensors?sig={SECRET}")
    tiny.assert_same_weights(model, saved)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 4]}}), "is cut short"),
        (json.dumps({"w": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}}), "no valid shape"),
        ("[" * 100_000, "is not a safetensors file"),
    ],
    ids=["huge", "negative", "nested"],
)
def test_a_header_that_cannot_be_true_is_refused(header, message):
    Path("w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode() + bytes(4))
    with pytest.raises(drawbar.CheckpointError, match=message):
        drawbar.load_weights(tiny.network(), "w.safetensors", strict=False)


def test_an_oversized_manifest_is_not_read():
    folder = tiny.trainer(1).fit().checkpoint
    with open(f"{folder}/manifest.json", "ab") as file:
        file.truncate(storage.MAX_RECORD_BYTES + 1)
    with pytest.raises(drawbar.CheckpointError, match="may have at most 33,554,432"):
        drawbar.load_weights(tiny.network(), folder)


def test_staging_buffers_share_blocks_whose_sizes_are_powers_of_two():
    shapes = [(128, 344)] * 96 + [(128, 128)] * 128 + [(129,), ()] * 65  # the layers of a small Llama
    tensors = {str(number): torch.full(shape, float(number)) for number, shape in enumerate(shapes)}
    buffers = packed_buffers(tensors, pin_memory=False)
    for name, tensor in tensors.items():
        buffers[name].copy_(tensor)
    assert all(buffers[name].equal(tensor) for name, tensor in tensors.items())
    blocks = {buffer.untyped_storage().data_ptr(): buffer.untyped_storage().nbytes() for buffer in buffers.values()}
    assert all(size.bit_count() == 1 for size in blocks.values())
    assert sum(blocks.values()) < 1.02 * sum(tensor.nbytes for tensor in tensors.values())
