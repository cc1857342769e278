"""Lists GGUF files and fetches their headers, or prints why not.

`repository NAME` and `addresses URL...` print the files as JSON. `headers PATH URL...` writes each
URL's header to the path before it, with a hole in place of the weights.
"""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._headers import build_hf_headers
from huggingface_hub.utils._http import hf_raise_for_status, http_stream_backoff

from shardprof_export.errors import ExportError, size_text, summarise
from shardprof_export.hf import hub

_FIRST_BYTES = 1 << 20
_MOST_BYTES = 128 << 20
_TEXT, _LIST = 8, 9
_VALUE_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_WAY_OUT = "download the file and name that"


def _shown(url: str) -> str:
    """An address may have a password or a signature in it."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _repository_of(url: str) -> str | None:
    found = re.match(rf"{re.escape(constants.ENDPOINT)}/([^/]+/[^/]+)/resolve/", url)
    return found[1] if found else None


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[None]:
    if repo := _repository_of(url):
        with hub.access(repo, _WAY_OUT):
            yield
        return
    try:
        yield
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise ExportError(f"{_shown(url)} answers HTTP {status}; check the address") from error
    except (hub.httpx.HTTPError, hub.httpx.InvalidURL, errors.OfflineModeIsEnabled) as error:
        cause = summarise(error).replace(url, _shown(url))
        raise ExportError(f"cannot reach {_shown(url)} ({cause}); check the network") from error


class _RemoteFile:
    """It reads a file from its start, and fetches little more than it has read."""

    def __init__(self, url: str, first_bytes: int) -> None:
        self.url = url
        self.start = bytearray()
        self.position = 0
        self.size_bytes = 0
        self.version = ""
        self._fetch(first_bytes)

    def _fetch(self, end: int) -> None:
        # The user's token is for the hub alone.
        is_hub = _repository_of(self.url) is not None
        headers = build_hf_headers(token=None if is_hub else False)
        headers |= {"Range": f"bytes={len(self.start)}-{end - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff(
            "GET", self.url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        ) as response:
            hf_raise_for_status(response)
            given = re.fullmatch(
                r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")
            )
            is_partial = response.status_code == HTTPStatus.PARTIAL_CONTENT
            if not (is_partial and given and int(given[1]) == len(self.start)):
                raise ExportError(
                    f"the server of {_shown(self.url)} ignores requests for a range, and would "
                    f"send the whole file; use another mirror, or {_WAY_OUT}"
                )
            self.size_bytes = int(given[2])
            self.version = response.headers.get("ETag", response.headers.get("Last-Modified", ""))
            for piece in response.iter_bytes():
                self.start += piece[: end - len(self.start)]
                if len(self.start) == end:
                    break
        self.require(len(self.start) == min(end, self.size_bytes))

    def require(self, is_sound: bool) -> None:
        if not is_sound:
            raise ExportError(f"{_shown(self.url)} is truncated, damaged or no GGUF file")

    def skip(self, count: int) -> None:
        self.position += count
        if self.position <= len(self.start):
            return
        self.require(self.position <= self.size_bytes)
        if self.position > _MOST_BYTES:
            raise ExportError(
                f"the header of {_shown(self.url)} is larger than {size_text(_MOST_BYTES)}, which "
                "no model's is, so it is damaged"
            )
        self._fetch(min(max(self.position, len(self.start) * 3 // 2), self.size_bytes))

    def number(self, count: int) -> int:
        self.skip(count)
        return int.from_bytes(self.start[self.position - count : self.position], "little")


def _skip_value(file: _RemoteFile) -> None:
    kind, count = file.number(4), 1
    if kind == _LIST:
        kind, count = file.number(4), file.number(8)
    file.require(kind in {_TEXT, *_VALUE_BYTES} and count < file.size_bytes)
    if kind != _TEXT:
        file.skip(count * _VALUE_BYTES[kind])
    for _ in range(count if kind == _TEXT else 0):
        file.skip(file.number(8))


def write_header(path: str, url: str) -> None:
    """This finds only where the header ends. The worker reads it."""
    with _reaching(url):
        file = _RemoteFile(url, _FIRST_BYTES)
        file.require(file.start.startswith(b"GGUF"))
        file.skip(4)
        file.require(file.number(4) in {2, 3})
        tensors, keys = file.number(8), file.number(8)
        for index in range(keys + tensors):
            name_bytes = file.number(8)
            file.require(name_bytes > 0)
            file.skip(name_bytes)
            if index < keys:
                _skip_value(file)
            else:
                file.skip(8 * file.number(4) + 12)
    try:
        Path(path).write_bytes(file.start[: file.position])
        os.truncate(path, file.size_bytes)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error.strerror}; make room there") from error


def _llama_cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "llama.cpp")
    return Path(os.environ.get("LLAMA_CACHE") or usual).absolute()


def _list_addresses(urls: list[str]) -> dict[str, Any]:
    files = []
    for url in urls:
        with _reaching(url):
            file = _RemoteFile(url, 1)
        name = urlsplit(url).path.rpartition("/")[2]
        # llama.cpp keeps a download under its bare name, which another file may have had.
        place, stamp = _llama_cache() / name, _llama_cache() / f"{name}.etag"
        is_other = place.is_file() and not (
            stamp.is_file() and stamp.read_bytes() == file.version.encode()
        )
        places = [] if is_other else [str(place)]
        files.append(
            {"name": name, "bytes": file.size_bytes, "version": file.version, "places": places}
        )
    return {"files": files}


def _snapshots(repo: str) -> list[Path]:
    """llama.cpp shares the hub's cache, unless it is given one of its own."""
    roots = filter(None, (os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE))
    folder = repo_folder_name(repo_id=repo, repo_type="model")
    return [Path(root, folder, "snapshots").absolute() for root in roots]


def _places(repo: str, commit: str, name: str, digest: str) -> list[str]:
    """Returns where this machine has that file, or will have it after a download."""
    places = [snapshots / commit / name for snapshots in _snapshots(repo)]
    earlier = (one / name for snapshots in _snapshots(repo) for one in snapshots.glob("*"))
    places += (path for path in earlier if path.resolve().name == digest)
    # The builds of llama.cpp from before 2026 keep all their files in one folder.
    flat = _llama_cache() / f"{repo}/{name}".replace("/", "_")
    return [str(path.absolute()) for path in (*places, flat)]


def _list_held(repo: str) -> dict[str, Any]:
    commits = [one for snapshots in _snapshots(repo) for one in snapshots.glob("*")]
    paths = {
        path.relative_to(commit).as_posix(): path
        for commit in sorted(commits, key=lambda one: one.stat().st_mtime)
        for path in commit.rglob("*")
        if path.is_file()
    }
    if not paths:
        raise errors.LocalEntryNotFoundError(repo)
    files = [
        {
            "name": name,
            "bytes": path.stat().st_size,
            "version": path.resolve().name if path.is_symlink() else str(path),
            "places": [str(path)],
        }
        for name, path in paths.items()
    ]
    return {"files": files, "offline": True}


def _list_repository(repo: str) -> dict[str, Any]:
    with hub.access(repo, "name a file or a folder"):
        if constants.HF_HUB_OFFLINE:
            return _list_held(repo)
        info = HfApi().model_info(repo, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = []
    for file in info.siblings or ():
        name, digest = file.rfilename, file.lfs.sha256 if file.lfs else file.blob_id
        if name.isprintable() and not name.startswith("/") and ".." not in name.split("/"):
            files.append(
                {
                    "name": name,
                    "bytes": file.size or 0,
                    "version": digest or info.sha,
                    "url": hf_hub_url(repo, name, revision=info.sha),
                    "places": _places(repo, str(info.sha), name, str(digest)),
                }
            )
    return {"files": files}


def _main(action: str, *given: str) -> None:
    # The client's warnings of a retry would show the whole address.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if action == "headers":
        for path, url in zip(given[::2], given[1::2], strict=True):
            write_header(path, url)
        return
    listing = _list_repository(given[0]) if action == "repository" else _list_addresses([*given])
    print(json.dumps(listing))


if __name__ == "__main__":
    try:
        _main(*sys.argv[1:])
    except ExportError as error:
        print(error)
        sys.exit(1)
