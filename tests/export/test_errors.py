"""Every failure is one line on stdout, with the cause and the fix."""

import http.server
import os
import resource
import threading

import pytest

from shardprof_export import trace


@pytest.fixture
def empty_hub():
    """The address of a server that has no models."""

    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def empty_cache(tmp_path):
    return {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": str(tmp_path / "hf"), "HF_TOKEN": ""}


@pytest.mark.usefixtures("no_network")
def test_no_network(export, tiny):
    line = export(tiny("vit-base")).error()
    assert line.startswith("cannot reach the Hugging Face hub")
    assert "--random-weights" in line


def test_model_not_on_the_hub(export_as_child, tiny, empty_cache, empty_hub):
    env = empty_cache | {"HF_ENDPOINT": empty_hub, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    line = export_as_child(tiny("bert-large"), env=env).error()
    assert line.startswith("google-bert/bert-large-uncased is not on the Hugging Face hub")
    assert "--random-weights" in line


def test_torch_not_importable(export_as_child, tiny, tmp_path):
    # The working directory comes first in the module path.
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch.so is missing')")
    line = export_as_child(tiny("vit-base"), cwd=tmp_path).error()
    assert "cannot import torch (libtorch.so is missing)" in line


@pytest.mark.parametrize(
    ("stem", "tokens", "expected"),
    [
        ("vit-base", "64", "takes no tokens; leave out --seq-len"),
        ("bert-base", "513", "use --seq-len 512 or less"),
        ("bert-base", "0", "--seq-len must be at least 1"),
        ("bert-base", "many", "invalid int value: 'many'"),
    ],
)
def test_wrong_seq_len(export, tiny, stem, tokens, expected):
    outcome = export(tiny(stem), "--random-weights", "--seq-len", tokens)
    assert expected in outcome.error()
    assert not outcome.path.exists()


@pytest.mark.parametrize(
    ("output", "cause"), [("absent/model.pt", "No such file or directory"), (".", "it is a folder")]
)
def test_unwritable_output(export, tiny, output, cause):
    outcome = export(tiny("vit-base"), "--random-weights", output=output)
    assert outcome.error().startswith(f"cannot write {outcome.path}: {cause}")


def test_no_room_for_the_output_keeps_the_old_file(export_as_child, tiny, tmp_path):
    (tmp_path / "model.pt").write_text("an older export")
    outcome = export_as_child(
        tiny("vit-base"),
        "--random-weights",
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert outcome.error().startswith(f"cannot write {outcome.path}: File too large")
    assert outcome.path.read_text() == "an older export"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "preset.yml"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"class": "ViTForCooking"}, "has no model class ViTForCooking"),
        ({"blocks": "vit.blocks"}, "has no module vit.blocks"),
        ({"block_cuts": ["mlp.fc3"]}, "has no module vit.layers.0.mlp.fc3"),
        ({"block_cuts": "mlp"}, "`block_cuts` must be of type list"),
        ({"output": "scores"}, "to one of logits"),
        ({"checkpoint": {"url": "x"}}, "`checkpoint` has the unknown key `url`"),
        ({"inputs": [{"name": "x"}]}, "needs either `shape` or `tokens`"),
        ({"inputs": [{"name": "x", "shape": [0]}]}, "must be positive integers"),
        ({"inputs": [{"name": "pixel_values", "shape": [3, 32, 32]}]}, "Input image size"),
    ],
)
def test_wrong_preset(export, tiny, change, expected):
    assert expected in export(tiny("vit-base") | change, "--random-weights").error()


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", "must be a mapping"), ("name: x", "lacks the key `class`"), ("name: [", "line 1")],
)
def test_file_that_is_no_preset(export, text, expected):
    line = export(text).error()
    assert "preset.yml is not a valid preset" in line
    assert expected in line


def test_what_a_library_prints_goes_to_stderr(export, tiny, monkeypatch):
    def noisy_then_interrupted(*_arguments):
        print("from Python")
        os.write(1, b"from C\n")
        raise KeyboardInterrupt

    monkeypatch.setattr(trace, "trace", noisy_then_interrupted)
    outcome = export(tiny("vit-base"), "--random-weights")
    assert (outcome.status, outcome.stdout, outcome.stderr) == (130, "", "from Python\nfrom C\n")
