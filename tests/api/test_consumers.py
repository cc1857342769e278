"""Plans made through the package give the unsplit model's output in their real consumers."""

import json
import os
import subprocess
import sys

import accelerate
import pytest
import torch
import transformers
import yaml

import shardprof as api
from support.product import HANG_S, ROOT
from support.profiles import write_profile, write_yaml

SIZES = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
TOKENS = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
QUICK = {"iterations": 1, "warmup": False, "batch_size": 2}


def gpt2():
    config = transformers.GPT2Config(**SIZES, **TOKENS, use_cache=False)
    return transformers.GPT2LMHeadModel(config), {"input_ids": torch.randint(40, (4, 6))}


def llama():
    config = transformers.LlamaConfig(
        **SIZES, **TOKENS, intermediate_size=32, tie_word_embeddings=True, use_cache=False
    )
    return transformers.LlamaForCausalLM(config), {"input_ids": torch.randint(40, (4, 6))}


def whisper():
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{
            f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in halves.items()
        },
        **TOKENS,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=5,
        decoder_start_token_id=0,
        use_cache=False,
    )
    inputs = {
        "input_features": torch.randn(4, 8, 10),
        "decoder_input_ids": torch.randint(40, (4, 6)),
    }
    return transformers.WhisperForConditionalGeneration(config), inputs


class Case:
    """A model with profiles of two hosts. The one listed second is the faster at the start."""

    files = ("late.yml", "early.yml")

    def __init__(self, make, folder, device="cpu"):
        self.folder = folder
        self.model, self.inputs = make()
        self.model.eval().save_pretrained(folder / "model")
        with torch.no_grad():
            self.expected = self.model(**self.inputs).logits
        torch.save(tuple(self.inputs.values()), folder / "inputs.pt")
        self.results = api.profile(self.model, self.inputs, device=device, **QUICK)

    def cut_before(self, name, **settings):
        data = yaml.safe_load(self.results.path.read_text())
        rows = data["profile_data"]
        first = [row["name"] for row in rows].index(name)
        for file, fast in zip(self.files, (rows[first:], rows[:first]), strict=True):
            for row in rows:
                for key in ("timing", "compute_time", "launch_time", "device_time"):
                    row.pop(key, None)
                row["time"] = 1 / len(fast) if any(row is one for one in fast) else 100
            write_yaml(self.folder / file, {**data, "settings": data["settings"] | settings})

    def check_output(self):
        output = torch.load(self.folder / "outputs.pt", "cpu")
        torch.testing.assert_close(
            output[0] if isinstance(output, tuple) else output, self.expected
        )


def python(*arguments, ranks=None):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback]
    package = os.path.dirname(api.__path__[0])  # noqa: PTH120
    path = os.pathsep.join([package, os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    return subprocess.run(
        [sys.executable, *(torchrun if ranks else []), *arguments],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        timeout=HANG_S,
        check=True,
    ).stdout


@pytest.mark.parametrize(
    ("make", "cut"), [(gpt2, "transformer.h.2"), (whisper, "model.encoder.layers.1")]
)
def test_pipelining_and_a_balanced_pipe_run_the_layer_files(tmp_path, make, cut):
    case = Case(make, tmp_path)
    case.cut_before(cut)
    plan = api.plan(case.files)
    assert [(stage.rank, stage.name_start == cut) for stage in plan.stages] == [
        (1, False),
        (0, True),
    ]
    python(ROOT / "examples/pipelining_rank.py", "inputs.pt", "outputs.pt", *case.files, ranks=2)
    case.check_output()
    (tmp_path / "outputs.pt").unlink()
    python(ROOT / "examples/balanced_pipe.py", "inputs.pt", "outputs.pt", *case.files)
    case.check_output()


@pytest.mark.parametrize(
    ("make", "cut"), [(gpt2, "transformer.h.2"), (whisper, "model.decoder.layers.1")]
)
def test_pipelining_splits_the_model_by_the_spec(tmp_path, make, cut):
    case = Case(make, tmp_path)
    case.cut_before(cut)
    torch.save(case.inputs, "inputs.pt")
    python(ROOT / "tests/support/pipelining_rank.py", *case.files, ranks=2)
    case.check_output()
    second = json.loads((tmp_path / "rank0.json").read_text())
    assert any(name.startswith(cut) for name in second)


def test_a_spec_has_no_cut_that_a_models_input_would_cross(tmp_path, capsys):
    case = Case(whisper, tmp_path)
    case.cut_before("model.encoder.layers.1")
    with pytest.warns(UserWarning, match="other stages"):
        spec = api.plan(case.files, runtime_memory="1MB").split_spec()
    assert spec
    assert not any("encoder" in name for name in spec)
    assert "need an input of the model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "cut", "head"),
    [
        (gpt2, "transformer.h.2", "lm_head"),
        (llama, "model.layers.2", "lm_head"),
        (whisper, "model.decoder.layers.1", "proj_out"),
    ],
)
@pytest.mark.parametrize("first", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
def test_accelerate_dispatches_with_tied_weights_together(tmp_path, make, cut, head, first):
    case = Case(make, tmp_path)
    case.cut_before(cut, device="cuda:0")
    # With the head beside the embeddings, the first host must be quick at that too.
    early = yaml.safe_load((tmp_path / "early.yml").read_text())
    early["profile_data"][-1]["time"] = 0.01
    write_yaml(tmp_path / "early.yml", early)
    device_map = api.plan(case.files, cuts_for="device-map").device_map()
    assert (device_map[head], device_map[cut]) == (1, 0)

    # A disk stands in for the second GPU. It too holds weights apart, and needs the hooks.
    places = {name: first if gpu == 1 else "disk" for name, gpu in device_map.items()}
    model = accelerate.dispatch_model(case.model, places, offload_dir=tmp_path / "disk")
    with torch.no_grad():
        logits = model(**{name: value.to(first) for name, value in case.inputs.items()}).logits
    torch.testing.assert_close(logits.cpu(), case.expected)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_examples_run_on_the_profiled_device(tmp_path, device):
    case = Case(llama, tmp_path, device)
    files = ["inputs.pt", "outputs.pt", case.results.path]
    plan = api.plan(case.results, stages=1, runtime_memory="1MB")
    assert set(plan.device_map().values()) == {"cpu" if device == "cpu" else 0}
    torch.save(case.inputs, "inputs.pt")
    python(ROOT / "examples/accelerate_dispatch.py", "model", *files)
    case.check_output()

    layers = plan.sequential(device=device)
    torch.testing.assert_close(layers(case.inputs["input_ids"].to(device)).cpu(), case.expected)
    tables = [weight for weight in layers.parameters() if weight.shape == (40, 16)]
    assert [table.data_ptr() for table in tables] == [tables[0].data_ptr()] * 2


def test_a_spec_comes_with_its_ranks_and_a_warning_of_their_order(tmp_path, capsys):
    write_profile(tmp_path / "a.yml", [9, 9, 9, 1])
    write_profile(tmp_path / "b.yml", [1, 1, 1, 9])
    plan = api.plan(["a.yml", "b.yml"], runtime_memory="1MB")
    assert (plan.stage_ranks(), plan.balance()) == ([1, 0], [3, 1])
    assert "run stage i on the rank stage_ranks[i]" in capsys.readouterr().err

    write_profile(tmp_path / "b.yml", [1, 1, 9, 9])
    for use in (str, api.verify, api.Plan.device_map):
        with pytest.raises(api.Error, match=r"b\.yml has changed"):
            use(plan)


def test_the_launchers_give_the_partition_and_the_order(tmp_path, monkeypatch):
    for file, times, gpu in (("a.yml", [9, 9, 9, 1], 2), ("b.yml", [1, 1, 1, 9], 5)):
        write_profile(tmp_path / file, times, settings={"device": f"cuda:{gpu}"})
    echo = tmp_path / "vllm"
    echo.write_text('#!/bin/sh\necho "$VLLM_PP_LAYER_PARTITION $CUDA_VISIBLE_DEVICES $*"\n')
    echo.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "10,11,12,13,14,15")
    started = python(ROOT / "examples/vllm_serve.py", "toy", "a.yml", "b.yml")
    assert started == "3,1 15,12 serve toy --pipeline-parallel-size=2\n"

    (tmp_path / "runtime.py").write_text("import sys; print(*sys.argv[1:])")
    words = ["runtime.py", "1", "a.yml", "b.yml", "--", "-b", "8"]
    started = python(ROOT / "examples/pipeedge_rank.py", *words)
    assert started == "1 2 -pt 1,3,4,4 -r 1,0 -D 1 -b 8\n"


@pytest.mark.skipif(
    torch.__version__.startswith("2.11."), reason="its pipeline() wants a gradient for a mask"
)
def test_a_plan_for_training_gives_the_unsplit_losses_in_pipelining(shardprof):
    torch.manual_seed(0)
    model, _ = gpt2()
    model.config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0})
    model.save_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    results = api.profile(model, torch.randint(40, (2, 6)), train=True, threads=1, **QUICK)
    assert not model.training
    plan = api.plan(results, stages=2, microbatches=4, cuts_for="split-spec", runtime_memory="1MB")
    assert plan.step_s > 0
    assert api.verify(plan, steps=1, oversubscribe=True).gradients_match
    (shardprof.folder / "plan.json").write_text(json.dumps(plan.data))

    printed = python(ROOT / "examples/training_rank.py", "model", "6", "3", "plan.json", ranks=2)

    text = torch.randint(40, (8, 7), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for _ in range(3):
        logits = model(text[:, :-1]).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, text[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [json.loads(line)["loss"] for line in printed.splitlines()] == pytest.approx(
        losses, 1e-5
    )


def test_interleaved_stages_give_the_unsplit_gradients_in_pipelining(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(5)))
    inputs, targets = torch.randn(2, 8, 8)
    torch.save((inputs, targets), "batch.pt")
    api.profile(model, inputs[:2], train=True, results_yml="results.yml", **QUICK)
    python(ROOT / "tests/support/interleaved_rank.py", ranks=2)

    found = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [one["stages"] for one in found] == [[0, 2], [1, 3]]
    torch.nn.functional.mse_loss(model(inputs), targets).backward()
    squares = sum(weight.grad.square().sum().item() for weight in model.parameters())
    assert sum(one["squares"] for one in found) == pytest.approx(squares, 1e-4)


class FineTuned(torch.nn.Module):
    """Two frozen parts, and then norms that start out equal, of which one is used twice."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.unrecorded = nn.Linear(8, 8)
        self.frozen = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.5)).requires_grad_(False).eval()
        self.shared, self.own = nn.LayerNorm(8), nn.LayerNorm(8)
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        with torch.no_grad():
            x = self.unrecorded(x)
        return self.shared(self.head(self.own(self.shared(self.first(self.frozen(x))))))


def test_the_profiled_layers_train_as_the_module_does():
    torch.manual_seed(0)
    model, x, target = FineTuned(), torch.randn(2, 8), torch.randn(2, 8)
    results = api.profile(model, x, train=True, at=["first", "head"], **QUICK)
    assert [row.gradient_bytes for row in results.rows] == [0, (72 + 32) * 4, (72 + 16) * 4]
    assert model.unrecorded.weight.requires_grad
    layers = api.plan(results, stages=1).sequential()

    def losses(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            loss = (module(x) - target).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(layers)) == pytest.approx(list(losses(model)), 1e-5)
