"""An OpenAI-compatible server on loopback, which answers one request at a time."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def is_allowed(self):
        server = self.server
        server.keys.append(given := self.headers["Authorization"])
        if server.key and given != f"Bearer {server.key}":
            self.reply(401, json.dumps({"error": f"wrong key: {given}"}))
        elif server.fault == "redirect":
            self.reply(307, "", Location=server.elsewhere + self.path)
        else:
            return True
        return False

    def do_GET(self):
        model = {"id": "toy", "owned_by": self.server.owner, "max_model_len": self.server.context}
        if self.is_allowed():
            self.reply(
                200, "<html>" if self.server.fault == "page" else json.dumps({"data": [model]})
            )

    def do_POST(self):
        server = self.server
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(asked)
        if not self.is_allowed():
            return
        if server.fault == "busy":
            self.reply(503, "try later")
            return
        self.reply(200, "")
        count = 1 if server.fault == "short" else asked["max_tokens"]
        with server.turn, contextlib.suppress(OSError):
            while server.fault == "stall" and not server.ended.wait(0.05):
                self.wfile.write(b": still here\n\n")
            time.sleep(server.token_s * len(asked["prompt"]) / 10)
            for _ in range(count):
                time.sleep(server.token_s)
                self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')
            usage = json.dumps({"choices": [], "usage": {"completion_tokens": count}})
            self.wfile.write(f"data: {usage}\n\ndata: [DONE]\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64
    owner, context, key, fault, token_s = "vllm", 4096, "", "", 0.002


@contextlib.contextmanager
def running(**settings):
    with Server(("127.0.0.1", 0), Handler) as server:
        vars(server).update(settings, keys=[], requests=[])
        server.turn, server.ended = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
