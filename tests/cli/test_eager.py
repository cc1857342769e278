"""The model's own Python, through the real programs. A worker takes seconds to start."""

import json
import re
import shutil
import subprocess
import sys
import wave
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from shardprof_export import archive
from support import decoders, eager, tiny_models
from support.product import files_left_by, shared_files

QUICK = ("-i", 2, "--warmup-passes", 1, "--threads", 1)
TRAINED = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Attach(torch.autograd.Function):
    @staticmethod
    def forward(context, x, loss):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, 64), nn.Linear(64, 100)
        parts = lambda: (nn.Linear(64, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 64))
        self.blocks = nn.ModuleList(nn.Sequential(*parts()) for _ in range(3))
        self.router = nn.Linear(64, 4)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return Attach.apply(self.head(x), self.router(x).square().mean())
"""


def profile(shardprof, *arguments):
    return shardprof.run("profile", "-o", "results.yml", *QUICK, *arguments)


def verify(shardprof, *arguments):
    return shardprof.json("verify", "results.yml", "--oversubscribe", *arguments)


def save_layers(folder, model):
    archive.save_manifest(eager.export(model, folder), folder)
    (folder / archive.MANIFEST_FILE).replace(folder / "manifest.yml")


def test_by_default_a_model_that_no_trace_can_hold_is_planned_and_verified(shardprof):
    model = tiny_models.build("qwen3_5_text")
    model.save_pretrained(shardprof.folder / "hybrid")
    before = shared_files()
    with shardprof.processes_seen() as profiling:
        finished = profile(shardprof, "-m", "./hybrid", "-p", 12, "-n", 5, "--distinct", "--ops", 3)
    (note,) = (line for line in finished.stderr.splitlines() if "own Python is measured" in line)
    assert "linear_attention" in note
    rows = shardprof.rows()
    assert shardprof.results()["settings"]["runtime"] == "eager"
    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    assert sum(row["weights_bytes"] for row in rows.values()) == weights_bytes
    assert rows[4]["same_as"] == 2
    assert any(one["module"].startswith("model.layers.0.") for one in rows[2]["ops"])

    with shardprof.processes_seen() as verifying:
        verdict = verify(shardprof, "--partition", "1,3,4,6", "--users", 3)
    decoders.assert_same_tokens(model, verdict)
    assert verdict["original_matches"]
    cache = decoders.generate(model, verdict["prompt"][0], 5)[1]
    assert rows[2]["state_bytes"] == eager.cache_bytes(cache.layers[0])
    assert 16 * rows[3]["kv_bytes_per_token"] == eager.cache_bytes(cache.layers[1])
    held = sum(stage["kv_cache_bytes"] for stage in verdict["measured"]["stages"])
    assert held == 3 * eager.cache_bytes(cache)
    # A plan has room for the last token too.
    planned = sum(stage["kv_cache_bytes"] for stage in verdict["predicted"]["stages"])
    assert planned == held + 3 * sum(row["kv_bytes_per_token"] for row in rows.values())
    assert "own Python" in shardprof.error(
        "plan", "results.yml", "--stages", 2, "--emit", "out", status=2
    )
    assert profiling
    assert verifying
    assert not files_left_by(profiling | verifying, before)


def test_pictures_are_in_the_prompt_and_their_tower_works_only_on_that(shardprof):
    tiny_models.save_with_processor(tiny_models.build_other("qwen3_vl"), shardprof.folder / "sees")
    profile(shardprof, "-m", "./sees", "-p", 40, "-n", 3, "--images", 2, "--image-size", "32,64")
    results = shardprof.results()
    assert (results["settings"]["images"], results["settings"]["image_size"]) == (2, "32,64")
    least = results["generation"]["least_prompt"]
    tower = [row for row in results["profile_data"] if "visual.blocks" in row["name"]]
    assert len(tower) >= 2
    for row in tower:
        assert min(one["context"] for one in row["points"] if one["phase"] == "prefill") >= least
        assert row["bytes_out"] < 1000 < row["prompt_bytes_out"]
    partition = shardprof.run("plan", "results.yml", "--stages", 2, "--format", "vllm").stdout
    assert (
        sum(map(int, re.findall(r"\d+", partition))) == 4
    )  # They are the language model's blocks.
    refusal = shardprof.error("plan", "results.yml", "--stages", 2, "-p", least - 1, status=2)
    assert f"alone take {least} tokens" in refusal


def test_training_keeps_the_models_checkpoints_and_its_backward_pass(shardprof):
    (shardprof.folder / "net.py").write_text(TRAINED)
    profile(shardprof, "-m", "net.py:Net", "-s", "32:int64", "--train", "-b", 2)
    rows = list(shardprof.rows().values())
    # A block keeps only its input. The router gets its gradient from Attach.backward alone.
    assert [row["saved_bytes"] for row in rows[1:4]] == [2 * 32 * 64 * 4] * 3
    weights = 100 * 64 + 65 * 100 + 3 * (65 * 256 + 257 * 64) + 65 * 4
    assert sum(row["gradient_bytes"] for row in rows) == 4 * weights
    assert verify(shardprof, "--stages", 2, "--microbatches", 2, "--steps", 1)["gradients_match"]


def test_a_fleet_sends_eager_layers_and_runs_them(ranks):
    product = ranks.product
    model = tiny_models.build("gemma4_text")
    save_layers(product.folder / "layers", model)
    lengths = ("-p", 100, "-n", 2)
    product.finish(
        ranks.start("fleet", "-M", "layers", "-o", "out", *lengths, *QUICK, "--type", "x")
    )
    # Python and its libraries take several times what LibTorch alone does.
    assert ranks.output("results-x.yml")["runtime"]["resident_bytes"] > 250e6
    verdict = ranks.verify("--partition", "1,2,3,5", "--users", 2)
    decoders.assert_same_tokens(model, verdict)
    # Each window holds the whole prompt at first, also that of the blocks which share their caches.
    for planned, held in zip(
        *(verdict[key]["stages"] for key in ("predicted", "measured")), strict=True
    ):
        assert planned["kv_cache_bytes"] == pytest.approx(held["kv_cache_bytes"], rel=0.02)
        assert planned["kv_cache_bytes"] >= held["kv_cache_bytes"]


def test_a_host_says_which_packages_it_lacks(shardprof):
    folder = shardprof.folder / "layers"
    save_layers(folder, tiny_models.build("llama"))
    file = folder / "layer_001.pte"
    with zipfile.ZipFile(file) as old:
        records = {name: old.read(name) for name in old.namelist()}
    whole = json.loads(records[name := "layer/shardprof/model.json"])
    whole["recipe"]["packages"]["some_kernels"] = "1.2"
    with zipfile.ZipFile(file, "w") as new:
        for own, content in (records | {name: json.dumps(whole)}).items():
            new.writestr(own, content)
    error = shardprof.error("profile", "-M", "layers", "-p", 8, *QUICK)
    python, _, command = error.split("`")[1].partition(" ")
    assert Path(python).samefile(sys.executable)
    assert command == "-m pip install some_kernels==1.2"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "x", "--images", 1], "give the prompt's whole length with -p"),
        (["-m", "x", "-p", 9, "--images", 1, "--runtime", "aoti"], "needs the model's own Python"),
        (["-m", "x", "-p", 9, "--image-size", "4,4"], "say how many with --images"),
        (["-m", "x", "-p", 9, "--images", 1, "--image-size", "1,2,3"], "height and width"),
        (["-M", __file__, "--runtime", "eager"], "has no Python to run"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(shardprof, flags, cause):
    assert cause in shardprof.error("profile", *flags, status=2)


def answer_through_two_stages(shardprof, name, arrays, prompt, count):
    np.savez(shardprof.folder / "prompt.npz", **arrays)
    profile(
        shardprof,
        "-m",
        name,
        "--dtype",
        "float32",
        "--inputs",
        "prompt.npz",
        "-p",
        prompt,
        "-n",
        count,
        "--distinct",
    )
    verdict = verify(shardprof, "--stages", 2, "--microbatches", 2)
    assert verdict["outputs_match"]
    assert verdict["original_matches"]
    return verdict


@pytest.mark.hub
def test_smolvlm_describes_a_picture_through_two_stages_as_it_does_whole(shardprof):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    picture = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), fill="red")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    arrays = processor(text=[text], images=[[picture]], return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    length = arrays["input_ids"].size(1)
    expected = model.generate(**arrays, max_new_tokens=12, do_sample=False)[0, length:].tolist()
    verdict = answer_through_two_stages(shardprof, name, arrays, length, len(expected))
    assert verdict["tokens"] == [expected]
    assert "red" in verdict["text"].lower()


@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is to speak the sentence")
def test_whisper_transcribes_through_two_stages_as_it_does_whole(shardprof):
    name, file = "openai/whisper-tiny", shardprof.folder / "spoken.wav"
    subprocess.run(["espeak-ng", "-s", "130", "-w", file, "The weather is good today."], check=True)
    with wave.open(str(file)) as spoken:
        samples = np.frombuffer(spoken.readframes(spoken.getnframes()), np.int16) / 2**15
        places = np.arange(0, len(samples), spoken.getframerate() / 16_000)
    sound = np.interp(places, np.arange(len(samples)), samples)
    processor = transformers.AutoProcessor.from_pretrained(name)
    arrays = processor(sound, sampling_rate=16_000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    expected = model.generate(**arrays, language="en", task="transcribe")[0].tolist()
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    arrays["decoder_input_ids"] = [processor.tokenizer.convert_tokens_to_ids(start)]
    verdict = answer_through_two_stages(shardprof, name, arrays, len(start), len(expected))
    assert verdict["tokens"] == [expected]
    # So small a model mishears a synthetic voice, and must do so alike.
    assert verdict["text"] == processor.decode(expected)
