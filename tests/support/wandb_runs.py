"""Keeps W&B's client on this machine, mocks its server, and reads back the files that it writes."""

import gzip
import json
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _FILE_HEAD, _CHUNK_HEAD = 32768, 7, struct.Struct("<IHB")


def environment(home, url):
    """By default the client contacts W&B and a cloud's metadata address. This points it at `url` instead."""
    assert url.startswith("http://127.0.0.1:")
    off = ["STATS", "META", "MACHINE_INFO"]
    return {
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": url,
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_SAVE_REQUIREMENTS": "false",
        "WANDB_SAGEMAKER_DISABLE": "true",
        **{f"WANDB_X_DISABLE_{name}": "true" for name in off},
        **{f"WANDB_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "CACHE", "DATA")},
        "NETRC": str(home / "netrc"),
        "NO_PROXY": "127.0.0.1",
    }


def logs(folder="run"):
    """One for each start of the client, oldest first."""
    return [Log(file) for file in sorted(Path(folder).glob("wandb/*run-*/*.wandb"), key=lambda f: f.stat().st_mtime_ns)]


class Log:
    def __init__(self, file):
        self.folder, self.files = file.parent, file.parent / "files"
        self.records = [Record.FromString(content) for content in _contents(file.read_bytes())]

    def of(self, kind):
        return [getattr(record, kind) for record in self.records if record.WhichOneof("record_type") == kind]

    @property
    def run(self):
        return self.of("run")[0]

    @property
    def config(self):
        return _tree(self.run.config.update)

    @property
    def rows(self):
        """Without W&B's own fields."""
        return [{k: v for k, v in _tree(row.item).items() if not k.startswith("_")} for row in self.of("history")]


def _tree(items):
    tree = {}
    for item in items:
        *parents, last = item.nested_key or [item.key]
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = json.loads(item.value_json)
    return tree


def _contents(data):
    """The file is a LevelDB log: a record is cut into chunks so that none crosses a block."""
    place, content = _FILE_HEAD, b""
    while place + _CHUNK_HEAD.size <= len(data):
        if (left := _BLOCK - place % _BLOCK) < _CHUNK_HEAD.size:
            place += left
            continue
        checksum, length, kind = _CHUNK_HEAD.unpack_from(data, place)
        place += _CHUNK_HEAD.size + length
        assert zlib.crc32(bytes([kind]) + data[place - length : place]) == checksum
        content += data[place - length : place]
        if kind in (1, 4):  # whole, or last
            yield content
            content = b""


class Server(ThreadingHTTPServer):
    """Enough of W&B's server to start, resume and stream a run."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.history, self.hanging, self.stopped = {}, False, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def hang(self):
        self.hanging = True

    def close(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if path.endswith("/file_stream"):
            lines = self.history.setdefault(path.split("/")[-2], [])
            if chunk := request.get("files", {}).get("wandb-history.jsonl"):
                lines[chunk["offset"] :] = chunk["content"]
            return {}
        query, variables = request.get("query", ""), request.get("variables") or {}
        project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            bucket = {"id": "b", "name": variables["name"], "displayName": "name", "project": project}
            return {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}
        if "historyLineCount" in query:
            lines = self.history.get(variables["name"])
            bucket = lines and {
                "id": "b",
                "name": variables["name"],
                "config": "{}",
                "wandbConfig": '{"t": 1}',
                "historyLineCount": len(lines),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps(lines[-1:]),
                "eventsTail": "[]",
                "summaryMetrics": lines[-1],
            }
            return {"data": {"model": project | {"bucket": bucket}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}}
        return {"data": {"viewer": {"id": "u", "entity": "team", "username": "user"}}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.hanging:
            self.server.stopped.wait()
            return
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = json.dumps(self.server.answer(self.path, json.loads(body) if body.startswith(b"{") else {})).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass
