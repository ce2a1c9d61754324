"""The reader of rows, and files on a web server."""

import gzip
import os
import re
import threading
import traceback
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drawbar import ConfigError, DrawbarError
from drawbar_tables import ReadOptions, RowReader, TableSource, reader


def test_rows_of_several_formats_come_with_their_places():
    Path("a.tsv").write_text("text\tn\n leading space\t007\n")
    Path("b.json").write_text('\n[{"text": "b"}]')
    pq.write_table(pa.table({"text": ["c"], "image": [b"large"]}), "c.parquet")
    assert list(RowReader(["a.tsv", "b.json", "c.parquet"], columns=["text"])) == [
        ("a.tsv, line 2", {"text": " leading space", "n": "007"}),
        ("b.json, item 1 of the array in line 2", {"text": "b"}),
        ("c.parquet, row 1", {"text": "c", "image": None}),
    ]


def test_the_cache_key_follows_bytes_and_options(monkeypatch):
    def key(text, name="a.csv", mtime=0, **options):
        Path(name).write_text(text)
        os.utime(name, (mtime, mtime))
        return RowReader(name, ReadOptions(**options)).cache_key()

    text = "a\n" + "x\n" * 1000
    edited = text[:-4] + "y\nx\n"
    assert key(text) == key(text, "moved.csv", mtime=5)
    assert len({key(text), key(edited), key(text, skip_lines=1)}) == 3
    monkeypatch.setattr(reader, "CHECKED_WHOLE", 1000)
    monkeypatch.setattr(reader, "_BLOCK", 1)
    assert key(text) == key(edited)  # between two samples
    assert len({key(text), key(edited, mtime=5), key(text.replace("x", "y"))}) == 3


@pytest.fixture
def server():
    """Serves the working directory on loopback."""
    state = SimpleNamespace(lengths=True, ranges=True, failures=0, downloads=0, encoding=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = Path(self.path.partition("?")[0].lstrip("/"))
            state.failures -= 1
            status = 503 if state.failures >= 0 else 200 if file.is_file() else 404
            body = file.read_bytes() if status == 200 else b""
            if body and state.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            self.send_response(status)
            if state.encoding == "on request" and "gzip" in (self.headers["Accept-Encoding"] or ""):
                body = gzip.compress(body)
                self.send_header("Content-Encoding", "gzip")
            elif state.encoding == "stored":
                self.send_header("Content-Encoding", "gzip")
            if state.lengths:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                state.downloads += status == 200
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


@pytest.mark.parametrize("flaw", [{}, {"ranges": False}, {"ranges": False, "lengths": False}, {"failures": 3}], ids=str)
def test_files_on_a_web_server(server, flaw):
    Path("t.csv").write_text("x\n1\n2\n")
    pq.write_table(pa.table({"x": range(20_000)}), "t.parquet", row_group_size=2000)
    vars(server).update(flaw)
    assert TableSource(f"{server.url}/t.csv?v=1").read_batch([0, 1])["x"].tolist() == [1, 2]
    server.downloads = 0
    assert TableSource(f"{server.url}/t.parquet").read_batch([3, 19_999])["x"].tolist() == [3, 19_999]
    assert server.downloads <= 2
    if not server.ranges:
        with pytest.raises(ConfigError, match=r"memory_in_mb: .* does not serve byte ranges"):
            TableSource(f"{server.url}/t.parquet", memory_in_mb=0.1)


@pytest.mark.parametrize("name", ["bad.jsonl", "bad.parquet", "bad.csv.gz", "bad.dat", "gone.csv"])
def test_the_signature_of_a_url_is_in_no_message(server, name):
    Path(name.replace("gone", "other")).write_text("{?")
    url = f"{server.url}/{name}?signature=hunter2"
    with pytest.raises(DrawbarError, match=name) as caught:
        TableSource(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_member_of_a_remote_archive_has_the_format_of_its_own_name(server):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("t.csv", "x\n1\n2\n")
    server.failures = 2
    assert TableSource(f"zip://t.csv::{server.url}/t.zip").read_batch([0, 1])["x"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize("encoding", ["stored", "on request"])
def test_a_file_with_a_content_encoding_is_decompressed_once(server, name, encoding):
    text, server.encoding = b"x\n1\n2\n", encoding
    Path(name).write_bytes(gzip.compress(text) if encoding == "stored" or name.endswith(".gz") else text)
    assert TableSource(f"{server.url}/{name}?v=1").read_batch([0, 1])["x"].tolist() == [1, 2]
