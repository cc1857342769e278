"""Stands in for the exporter's Python, and saves each export the seconds that its imports take.

A server imports the libraries once, and forks for each export. The program that shardprof starts
only hands it its arguments, variables and streams. It runs the real Python in the server's place if
a variable differs that the libraries could have read as they were imported.

It imports little at its top, since that program must start quickly.
"""

import json
import os
import socket
import sys

_READ_EARLY = (
    "HF_",
    "TRANSFORMERS_",
    "TORCH",
    "OMP_",
    "KMP_",
    "MKL_",
    "LD_",
    "CUDA",
    "LANG",
    "LC_",
)
_READ_EARLY += ("VIRTUAL_ENV", "CONDA")
_EXPORT = ["shardprof_export"]
_MOST_BYTES = 1 << 17


def _read_early(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_EARLY)}


def _export(connection, request, streams):
    """Runs in the fork, and never returns."""
    import runpy  # noqa: PLC0415
    import tempfile  # noqa: PLC0415
    import threading  # noqa: PLC0415

    def end_with_client():
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=end_with_client, daemon=True).start()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None
    sys.path[:0] = request["variables"]["PYTHONPATH"].split(":")
    sys.argv = ["-c", *request["arguments"]]
    status = 1
    try:
        runpy.run_module(_EXPORT[0], run_name="__main__")
    except SystemExit as end:
        status = end.code
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send(bytes([status]))
        os._exit(0)


def _import_libraries(exporter):
    import runpy  # noqa: PLC0415

    if "transformers" not in sys.modules:
        runpy.run_path(f"{exporter}/shardprof_export/openmp.py")["unregister"]()
        from transformers import AutoConfig, LlamaModel  # noqa: F401, PLC0415


def serve(listener, exporter):
    """Ends when the test run closes its standard input."""
    import select  # noqa: PLC0415
    import signal  # noqa: PLC0415

    given = _read_early(os.environ)
    del sys.path[0]  # This file's folder would hide modules of the tests' models.
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener.accept()[0]
        text, streams, _, _ = socket.recv_fds(connection, _MOST_BYTES, 3)
        request = json.loads(text)
        variables = request["variables"]
        paths = set(map(os.path.realpath, variables["PYTHONPATH"].split(":")))
        if _read_early(variables) == given and paths == {exporter}:
            _import_libraries(exporter)
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                connection.send(b"+")
                _export(connection, request, streams)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        connection.close()
        for stream in streams:
            os.close(stream)


def ask(address):
    """`sys.argv` is that of Python itself: -c, the code, the module and its arguments."""
    if sys.argv[3:4] == _EXPORT:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        connection.connect(address)
        request = {"arguments": sys.argv[4:], "variables": dict(os.environ), "folder": os.getcwd()}  # noqa: PTH109
        socket.send_fds(connection, [json.dumps(request).encode()], [0, 1, 2])
        if connection.recv(1):
            sys.exit((connection.recv(1) or b"\x01")[0])
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


def start(folder, variables, exporter):
    """Returns the server's process, and the program to give as SHARDPROF_PYTHON."""
    import subprocess  # noqa: PLC0415

    address = str(folder / "socket")
    program = folder / "python"
    program.write_text(
        f"#!{sys.executable} -IS\nimport runpy\nrunpy.run_path({__file__!r})['ask']({address!r})\n"
    )
    program.chmod(0o700)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        command = [sys.executable, __file__, str(listener.fileno()), exporter]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=variables, pass_fds=[listener.fileno()]
        )
    return server, program


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
