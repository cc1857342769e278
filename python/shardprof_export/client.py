"""Sends requests to an OpenAI-compatible server at given times, and prints what they took.

orchestrator/pipeline/server_check.cpp writes the question, a JSON file. Without `requests`, it asks
what the server is. The standard library's connection follows no redirect and takes no proxy, so
only the user's address is contacted. A prompt is a list of ids, so that its length is exact without
a tokenizer.
"""

import contextlib
import json
import os
import random
import re
import resource
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from http import HTTPStatus, client
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

KEY_VARIABLE = "SHARDPROF_API_KEY"
_SERVERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
_MOST_BYTES = 1 << 20
_WRONG_USAGE = 2
_FAILING = threading.Lock()


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _fail(cause: str, status: int = 1) -> NoReturn:
    """Ends all the threads. A server may quote the key in its complaint."""
    _FAILING.acquire()
    # It may have escaped any of the key's characters, as JSON does.
    spellings = "".join(rf"(?:\\*{re.escape(c)}|\\+u(?i:{ord(c):04x}))" for c in _key())
    shown = re.sub(spellings, "[the key]", cause) if spellings else cause
    print("".join(c if c.isprintable() else " " for c in shown)[:500], flush=True)
    os._exit(status)


class _Server:
    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in {"http", "https"}:
            _fail("--server takes an address such as http://127.0.0.1:8000", _WRONG_USAGE)
        if "@" in parts.netloc or parts.query:
            _fail(f"put no key in the address of --server; set {KEY_VARIABLE}", _WRONG_USAGE)
        if not (_key().isascii() and _key().isprintable()):
            _fail(f"{KEY_VARIABLE} has a character that no key can have", _WRONG_USAGE)
        self._kind = client.HTTPSConnection if parts.scheme == "https" else client.HTTPConnection
        self._path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._name = f"the server at {parts.scheme}://{parts.netloc}"
        self._timeout_s = timeout_s

    @contextlib.contextmanager
    def _reply_to(self, path: str, body: object = None) -> Iterator[client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {_key()}"} if _key() else {}
        connection = self._kind(self._host, self._port, timeout=self._timeout_s)
        try:
            text = None if body is None else json.dumps(body).encode()
            connection.request("POST" if body else "GET", f"{self._path}/v1/{path}", text, headers)
            reply = connection.getresponse()
            if reply.status != HTTPStatus.OK:
                self._refused(reply)
            yield reply
        except TimeoutError:
            _fail(
                f"{self._name} has sent no token for {self._timeout_s:g} s; if it is only slow, "
                "raise --timeout"
            )
        except (OSError, client.HTTPException) as error:
            _fail(f"{self._name} does not answer ({error}); check that it is running there")
        except (ValueError, LookupError, TypeError, AttributeError):
            _fail(f"{self._name} does not answer /v1/{path} as OpenAI's API does")
        finally:
            connection.close()

    def _refused(self, reply: client.HTTPResponse) -> NoReturn:
        lacks_key = reply.status in {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}
        fix = f"; set {KEY_VARIABLE} to its key" if lacks_key else ""
        said = " ".join(reply.read(_MOST_BYTES).decode(errors="replace").split())
        _fail(f"{self._name} refuses with {reply.status} {reply.reason}{fix}: {said}".rstrip(": "))

    def describe(self) -> dict[str, object]:
        with self._reply_to("models") as reply:
            model = json.loads(reply.read(_MOST_BYTES))["data"][0]
            return {
                "model": str(model["id"]),
                "server": _SERVERS.get(model.get("owned_by"), "other"),
                "context": model.get("max_model_len"),
            }

    def complete(self, model: str, prompt: list[int], tokens: int) -> tuple[float, float]:
        """Returns the moments of the first token and of the last."""
        body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        moments, counted, start = list[float](), None, time.perf_counter()
        with self._reply_to("completions", body) as reply:
            while line := reply.readline(_MOST_BYTES):
                now = time.perf_counter()
                event = json.loads(line[5:]) if line.startswith(b"data:") and b"{" in line else {}
                if event.get("error") or line.startswith(b"error:"):
                    _fail(f"{self._name} has failed: {line.decode(errors='replace')}")
                moments += [now] if event.get("choices") else []
                counted = (event.get("usage") or {}).get("completion_tokens", counted)
                if now - (moments[-1] if moments else start) > self._timeout_s:
                    raise TimeoutError
            if not moments or (len(moments) if counted is None else counted) != tokens:
                _fail(
                    f"{self._name} has ended an answer after {counted or len(moments)} of {tokens} "
                    "tokens; it must take ignore_eos, and have room for the context"
                )
        return moments[0], moments[-1]


def _send_all(server: _Server, question: Mapping[str, Any]) -> list[tuple[float, float]]:
    # The ids are new in every run, or the server would find the prompts in its cache. Those at
    # either end of a vocabulary are often special.
    ids = range(question["vocabulary"] // 8, question["vocabulary"] * 7 // 8 + 1)
    requests = [
        (at, random.choices(ids, k=prompt), gen) for at, prompt, gen in question["requests"]
    ]
    answers = [(0.0, 0.0)] * len(requests)

    def send(number: int, due: float) -> None:
        first, last = server.complete(question["model"], *requests[number][1:])
        answers[number] = first - due, last - due

    start, threads = time.perf_counter(), []
    for number, (arrival_s, *_) in enumerate(requests):
        time.sleep(max(start + arrival_s - time.perf_counter(), 0))
        threads.append(threading.Thread(target=send, args=(number, start + arrival_s)))
        threads[-1].start()
    for thread in threads:
        thread.join()
    return answers


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each request has a connection.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asked = json.loads(Path(sys.argv[1]).read_bytes())
    own = _Server(asked["url"], asked["timeout"])
    print(json.dumps(_send_all(own, asked) if "requests" in asked else own.describe()))
