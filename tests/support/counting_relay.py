"""A proxy for the S3 server on loopback. It counts the bytes fetched through it, and drops connections on demand."""

import http.client
import http.server
import threading


class CountingRelay(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, s3_server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.environment = s3_server.port, s3_server.environment(f"http://127.0.0.1:{self.server_port}")
        self.answers = []
        """The method, path and body size of each."""
        self.drops_left = 0
        """The number of further shard downloads to cut off half-way."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def fetched(self):
        return sum(size for _, _, size in self.answers)

    def handle_error(self, *_):
        """Clients are killed in these tests."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def relay(self):
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=60)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        answer = upstream.getresponse()
        body = answer.read()
        upstream.close()
        if self.server.drops_left > 0 and body and ".tar" in self.path:
            self.server.drops_left -= 1
            body = body[: len(body) // 2]
        self.server.answers.append((self.command, self.path, len(body)))
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = relay

    def log_message(self, *_):
        pass
