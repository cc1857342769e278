"""Reaches a Hugging Face repository or a folder like one, and explains why it cannot."""

import contextlib
import importlib
import json
import shutil
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils._http import http_stream_backoff
from huggingface_hub.utils._validators import validate_repo_id

from shardprof_export.errors import ExportError, size_text, summarise

CONFIG_FILE = "config.json"
PIPELINE_FILE = "model_index.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
NO_DOWNLOAD = "use --random-weights, which needs no download"
NO_WEIGHTS = "use --random-weights, which needs only the configuration"

_CONNECT_TIMEOUT_S = 5
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)

# The hub's client is built on httpx, and from its version 2 on httpx2.
httpx = importlib.import_module(vars(errors)["HTTPError"].__module__)


def is_name(text: str) -> bool:
    """Whether a repository could have it."""
    try:
        validate_repo_id(text)
    except errors.HFValidationError:
        return False
    return True


def _is_reachable(repo: str) -> bool:
    timeout = httpx.Timeout(constants.HF_HUB_ETAG_TIMEOUT, connect=_CONNECT_TIMEOUT_S)
    try:
        get_session().head(hf_hub_url(repo, CONFIG_FILE), timeout=timeout)
    except httpx.TransportError:
        return False
    return True


@contextlib.contextmanager
def _retrying() -> Iterator[None]:
    """Hands each GET that finds the hub busy to its library's backoff, whoever has sent it.

    By itself the library retries no listing, and no download after a 503. It does retry a HEAD,
    unless the file is in its cache.
    """
    usual_send, mark = httpx.Client.send, "shardprof_retry"

    def send(client: Any, request: Any, **options: Any) -> Any:
        response = usual_send(client, request, **options)
        is_first_get = request.method == "GET" and mark not in request.extensions
        if not (is_first_get and response.status_code in _BUSY_STATUSES):
            return response
        response.close()
        retry = http_stream_backoff(
            "GET",
            str(request.url),
            retry_on_status_codes=_BUSY_STATUSES,
            headers=request.headers,
            extensions={**request.extensions, mark: True},
            follow_redirects=options.get("follow_redirects", client.follow_redirects),
        )
        response = responses.enter_context(retry)
        if not options.get("stream"):
            response.read()
        return response

    with contextlib.ExitStack() as responses, mock.patch.object(httpx.Client, "send", send):
        yield


@contextlib.contextmanager
def access(repo: str, way_out: str, revision: str | None = None) -> Iterator[None]:
    """Surrounds whatever reads from `repo`. `way_out` ends the message if that fails.

    Without a network it goes straight to the local cache, where the hub's client would first
    retry for half a minute.
    """
    try:
        offline = constants.HF_HUB_OFFLINE or not (Path(repo).is_dir() or _is_reachable(repo))
        with mock.patch.object(constants, "HF_HUB_OFFLINE", offline), _retrying():
            try:
                yield
            except OSError as error:
                # transformers reports weights that are not in the cache as not in the repository.
                if offline and not Path(repo).is_dir() and "does not appear to" in str(error):
                    raise errors.LocalEntryNotFoundError(repo) from error
                raise
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{_diagnose(repo, revision, error)}, or {way_out}") from error


def _causes_of(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _diagnose(repo: str, revision: str | None, error: BaseException) -> str:
    """The cause and a fix. The libraries wrap the telling exception in vaguer ones."""
    chain = _causes_of(error)
    text = " ".join(map(str, chain))
    if "trust_remote_code" in text:
        return f"{repo} needs its own code to be run; read that code and add --trust-remote-code"
    if "Weights only load failed" in text:
        return (
            f"the pickled weights of {repo} hold more than tensors, and loading them could run "
            "code; save them as safetensors"
        )
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in chain):
        return f"{repo} has no revision {revision}; check --revision"
    if any(isinstance(cause, errors.GatedRepoError) for cause in chain):
        return (
            f"{repo} is gated; accept its terms on its page of the Hugging Face hub, and set "
            "HF_TOKEN"
        )
    if revision is not None:
        repo = f"{repo} at the revision {revision}"
    if any(isinstance(c, errors.RemoteEntryNotFoundError) for c in chain) and "config.json" in text:
        return f"{repo} has no config.json; if it has GGUF files, add --runtime llama.cpp"
    return _diagnose_transfer(repo, error)


def _diagnose_transfer(repo: str, error: BaseException) -> str:
    chain = _causes_of(error)
    for status in map(_status_of, chain):
        if status in _BUSY_STATUSES:
            return (
                f"the Hugging Face hub keeps answering HTTP {status} for {repo}, as it is busy or "
                "limits your requests; try again later"
            )
        if status in {401, 403, 404}:
            return (
                f"{repo} is not on the Hugging Face hub or not open to you (HTTP {status}); "
                "check the name and HF_TOKEN"
            )
    if any(isinstance(c, errors.LocalEntryNotFoundError | httpx.TransportError) for c in chain):
        return (
            f"cannot reach the Hugging Face hub, and {repo} is not in its local cache; "
            "check the network and HF_HUB_OFFLINE"
        )
    fix = "check its files" if Path(repo).is_dir() else "download it again"
    return f"cannot load {repo}: {summarise(error)}; {fix}"


def _status_of(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def fetch(repo: str, name: str, revision: str | None) -> Path:
    """Where that file of `repo` is on this machine."""
    if Path(repo).is_dir():
        return Path(repo, name)
    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        # Callers take this error to mean that there is no such file, which a busy hub has not said.
        if _status_of(error.__cause__) in _BUSY_STATUSES:
            raise OSError(f"cannot download {name}") from error.__cause__
        raise


def _size_bytes(repo: str, name: str, revision: str | None) -> int | None:
    """None if there is no such file."""
    url = hf_hub_url(repo, name, revision=revision)
    try:
        return get_hf_file_metadata(url, retry_on_errors=True).size or 0
    except errors.HfHubHTTPError as error:
        # A mirror need not say that it is the file which it lacks, as the hub itself does.
        if _status_of(error) == HTTPStatus.NOT_FOUND:
            return None
        raise


def has_file(repo: str, name: str, revision: str | None) -> bool:
    """It downloads nothing."""
    if Path(repo).is_dir():
        return Path(repo, name).is_file()
    if isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
        return True
    return not constants.HF_HUB_OFFLINE and _size_bytes(repo, name, revision) is not None


def fetch_weights(repo: str, names: Sequence[str], revision: str | None) -> list[Path]:
    """The same for large files on the hub. It downloads none unless there is room for all."""
    known = {name: try_to_load_from_cache(repo, name, revision=revision) for name in names}
    lacking = [name for name, path in known.items() if not isinstance(path, str)]
    if lacking and not constants.HF_HUB_OFFLINE:
        needed = sum(_size_bytes(repo, name, revision) or 0 for name in lacking)
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(cache).free):
            raise ExportError(
                f"the weights of {repo} need {size_text(needed)} in {cache}, but {size_text(free)} "
                f"is free; make room, set HF_HOME to a larger disk, or {NO_WEIGHTS}"
            )
    return [fetch(repo, name, revision) for name in names]


def read_json(repo: str, name: str, revision: str | None) -> dict[str, Any]:
    content = json.loads(fetch(repo, name, revision).read_text(encoding="utf-8"))
    if not isinstance(content, dict):
        raise ValueError(f"{name} holds no JSON object")
    return content


def read_optional_json(repo: str, name: str, revision: str | None) -> dict[str, Any]:
    """Empty if `repo` has no such file."""
    try:
        return read_json(repo, name, revision)
    except (FileNotFoundError, errors.EntryNotFoundError):
        return {}


def _cached(repo: str, *parts: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"), *parts)


def _ref(repo: str, revision: str | None) -> Path:
    return _cached(repo, "refs", revision or constants.DEFAULT_REVISION)


def commit_of(repo: str, revision: str | None) -> str:
    """That of the files which have been fetched; empty for a folder."""
    if Path(repo).is_dir():
        return ""
    if _ref(repo, revision).is_file():
        return _ref(repo, revision).read_text(encoding="utf-8").strip()
    return revision or ""  # A commit has no such file.


def local_files(repo: str, revision: str | None) -> list[Path]:
    """A folder's files, or those cached of a repository and the one that names their commit."""
    if Path(repo).is_dir():
        return [path for path in Path(repo).iterdir() if path.is_file()]
    commit = commit_of(repo, revision)
    paths = _cached(repo, "snapshots", commit).rglob("*") if commit else ()
    return [path for path in (_ref(repo, revision), *paths) if path.is_file()]
