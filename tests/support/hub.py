"""A stand-in for the Hugging Face hub, on loopback, that serves one folder.

A repository that is named like a folder within that one gets the inner folder's files.
"""

import contextlib
import hashlib
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "someone/model"
COMMIT = "a1" * 20


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.downloaded = []
        self.is_gated = False
        self.absence_code = "EntryNotFound"
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.busy_answers = []
        """The statuses that each request gets in turn, before it is served once."""
        self.tries = Counter()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        request, busy = (self.command, self.path), self.server.busy_answers
        turn = self.server.tries[request] % (len(busy) + 1)
        self.server.tries[request] += 1
        if turn < len(busy):
            self.send_response(busy[turn])
            self.send_header("Content-Length", "0")
            self.end_headers()
            return None, b""
        inner = self.server.folder / self.path.split("/")[2]
        path = (inner if inner.is_dir() else self.server.folder) / self.path.rpartition("/")[2]
        is_file = "/resolve/" in self.path and path.is_file()
        content = path.read_bytes() if is_file and not self.server.is_gated else b""
        if self.server.is_gated:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
        else:
            self.send_response(200 if is_file else 404)
            self.send_header("X-Error-Code", "" if is_file else self.server.absence_code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return path.name, content

    def do_GET(self):
        name, content = self.do_HEAD()
        self.server.downloaded.append(name)
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextlib.contextmanager
def serving(folder, product):
    """Meanwhile it is the only hub that the product knows."""
    with running(folder) as hub:
        product.env = {name: value for name, value in product.env.items() if name[:3] != "HF_"}
        product.env.update(
            HF_ENDPOINT=hub.address,
            HF_HOME=str(product.folder / "hub"),
            no_proxy="127.0.0.1",
        )
        yield hub
