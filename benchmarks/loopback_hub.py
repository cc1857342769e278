"""A stand-in for the Hugging Face hub, on loopback, that serves one folder. The tests use it too.

A repository that is named like a folder within that one gets the inner folder's files. It answers
the requests of the hub's own client, and those of llama.cpp's.
"""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "a1" * 20
_MOST_HASHED_BYTES = 1 << 26


class Hub(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.is_gated = False
        self.ignores_ranges = False
        self.store = ""
        """Like the hub, it sends a GET of a GGUF file on to this address, if it has one."""
        self.absence_code = "EntryNotFound"
        self.busy_answers: list[int] = []
        """The statuses that each request gets in turn, before it is served once."""
        self.tries: Counter[tuple[str, str]] = Counter()
        self.downloaded: list[str | None] = []
        self.sent_bytes = 0
        self.tokens: set[str | None] = set()


def _digest(path: Path) -> str:
    status = path.stat()
    is_small = status.st_size <= _MOST_HASHED_BYTES
    stamp = f"{path} {status.st_size} {status.st_mtime_ns}".encode()
    return hashlib.sha256(path.read_bytes() if is_small else stamp).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def _start(self, status: int, headers: Mapping[str, object], length: int = 0) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _folder_of(self, name: str) -> Path:
        inner = self.server.folder / name
        return inner if inner.is_dir() else self.server.folder

    def _list(self, repo: str, request: str) -> None:
        folder = self._folder_of(repo.partition("/")[2])
        if repo.startswith("nobody/"):
            self._start(404, {"X-Error-Code": "RepoNotFound"})
            return
        files = []
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            name, size, digest = str(path.relative_to(folder)), path.stat().st_size, _digest(path)
            large = {"size": size, "sha256": digest, "oid": digest, "pointerSize": 134}
            files.append(
                {"type": "file", "path": name, "rfilename": name, "size": size, "lfs": large}
            )
        answers = {
            "": {"id": repo, "sha": COMMIT, "siblings": files},
            "refs": {"branches": [{"name": "main", "targetCommit": COMMIT}]},
            "tree": files,
        }
        body = json.dumps(answers[request]).encode()
        self._start(200, {"Content-Type": "application/json"}, len(body))
        self.wfile.write(body)

    def _send(self, path: Path) -> None:
        size = path.stat().st_size
        headers = {"X-Repo-Commit": COMMIT, "ETag": _digest(path), "Accept-Ranges": "bytes"}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and not self.server.ignores_ranges:
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            self._start(
                206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, end - start
            )
        else:
            start, end = 0, size
            self._start(200, headers, size)
        if self.command == "GET":
            self.server.sent_bytes += end - start
            with path.open("rb") as file, contextlib.suppress(ConnectionError):
                if end > start:
                    self.connection.sendfile(file, start, end - start)

    def do_HEAD(self) -> None:
        hub, route = self.server, unquote(urlsplit(self.path).path)
        turn = hub.tries[self.command, self.path] % (len(hub.busy_answers) + 1)
        hub.tries[self.command, self.path] += 1
        hub.tokens.add(self.headers.get("Authorization"))
        is_busy = turn < len(hub.busy_answers)
        if self.command == "GET":
            hub.downloaded.append(None if is_busy else route.rpartition("/")[2])
        listed = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?(refs|tree|)(/\w{40})?", route)
        named = re.fullmatch(r"/[^/]+/([^/]+)/resolve/[^/]+/(.+)", route)
        path = self._folder_of(named[1]) / named[2] if named else None
        if is_busy:
            self._start(hub.busy_answers[turn], {})
        elif listed:
            self._list(listed[1], listed[2])
        elif hub.is_gated:
            self._start(401, {"X-Error-Code": "GatedRepo"})
        elif not (path and path.is_file()):
            self._start(404, {"X-Error-Code": hub.absence_code, "X-Repo-Commit": COMMIT})
        elif hub.store and self.command == "GET" and path.suffix == ".gguf":
            self._start(302, {"Location": hub.store + self.path})
        else:
            self._send(path)

    def do_GET(self) -> None:
        self.do_HEAD()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def running(folder: Path) -> Iterator[Hub]:
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def variables_for(hub: Hub, others: Mapping[str, str], home: Path) -> dict[str, str]:
    """Returns an environment in which it is the only hub."""
    kept = {name: value for name, value in others.items() if not name.startswith("HF_")}
    return kept | {"HF_ENDPOINT": hub.address, "HF_HOME": str(home), "no_proxy": "127.0.0.1"}
