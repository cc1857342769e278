"""Models as people have them are taken, and measured as they are."""

import runpy
import shutil

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from shardprof_export import cli
from support.product import FIXTURES, error_line, read_yaml, run_chain, warning

MODELS = runpy.run_path(str(FIXTURES / "models.py"))
LINEAR_BYTES = 4 * (8 * 8 + 8)


@pytest.fixture
def split(shardprof):
    """Exports a model in this process, which saves seconds, and gives its manifest's layers."""

    def run(source, *flags):
        name = source if "/" in source else f"{FIXTURES}/models.py:{source}"
        flags = flags or ["--shape=8"]
        assert cli.main([f"--source={name}", f"--output={shardprof.folder}/m.pt", *flags]) == 0
        shardprof.run("split", "m.pt", "-o", "layers", *(f for f in flags if "--inputs" in f))
        return read_yaml(shardprof.folder / "layers/manifest.yml")["layers"]

    return run


def built(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


@pytest.mark.parametrize(
    ("name", "extra_floats"),
    [("weight_norm", 8), ("spectral_norm", 16), ("parametrised", 8), ("pruned", 64), ("hooked", 8)],
)
def test_what_a_hook_computes_belongs_to_its_module(split, name, extra_floats):
    found = [(one["name"], one["weights_bytes"], len(one["outputs"])) for one in split(name)]
    assert found == [(str(index), LINEAR_BYTES + 4 * extra_floats, 1) for index in range(3)]


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "pruned"])
def test_so_it_does_in_a_trace_of_the_users_own(shardprof, name):
    torch.jit.trace(built(name), torch.ones(2, 8)).save(shardprof.folder / "m.pt")
    shardprof.run("split", "m.pt", "-s", 8, "-o", "layers")
    layers = read_yaml(shardprof.folder / "layers/manifest.yml")["layers"]
    assert [len(one["outputs"]) for one in layers] == [1, 1, 1]
    assert len({one["weights_bytes"] for one in layers}) == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_complex_buffer_keeps_its_imaginary_part(shardprof, split, dtype):
    split("Turns", "--shape=8", f"--dtype={dtype}")
    x = torch.randn(2, 8)
    found = run_chain(shardprof.folder / "layers", x.to(getattr(torch, dtype)))
    torch.testing.assert_close(found, built("Turns")(x), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("name", "size"),
    [("sparse_coo", 8 * (16 + 4)), ("sparse_csr", 9 * 8 + 8 * 12), ("quantised_and_tied", 64 + 32)],
)
def test_weights_of_any_layout_are_shared_and_counted_once(shardprof, split, name, size):
    layers = split(name)
    shares = [size in one["shared_weights"].values() for one in layers]
    assert sum(shares) >= 2
    shardprof.profile("--mode", "range", "-i", 1)
    each = sum(one["weights_bytes"] for one in layers)
    whole = shardprof.ranges()[1, len(layers)]["weights_bytes"]
    assert whole == pytest.approx(each - size * (sum(shares) - 1), abs=16)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_int8_model_is_called_so_and_not_advised_to_become_one(shardprof, split, has_manifest):
    split("quantised")
    if not has_manifest:
        (shardprof.folder / "layers/manifest.yml").unlink()
    finished = shardprof.profile("-s", 8, "--ops", 2, "-i", 1)
    results = shardprof.results()
    assert (results["dtype"], results["float_dtype"]) == ("torch.qint8", "torch.float32")
    assert "int8" not in finished.stdout.partition("hot paths")[2]
    assert "FLOPs leave out quantized::linear_dynamic" in finished.stdout
    assert "gflops_per_s" not in shardprof.rows()[1]
    lines = [line for line in finished.stderr.splitlines() if "arning" in line]
    assert len(set(lines)) == len(lines)

    shardprof.run("convert", "device-types", "box", "-dtm", 1, "-dtb", 1, "-i", "results.yml")
    (profile,) = read_yaml(shardprof.folder / "device_types.yml")["box"]["model_profiles"]["layers"]
    assert profile["dtype"] == "torch.float32"


def test_flops_are_whole_or_say_what_they_lack(shardprof, split):
    split("Recurrent", "--shape=5,8")
    shardprof.profile("--ops", 1, "-i", 1, "-b", 2)
    *linear, last = shardprof.rows().values()
    assert [row.get("flops_leave_out") for row in linear] == [None] * len(linear)
    assert last.get("flops_leave_out") == ["aten::lstm"] or last["flops"] >= 2 * 10 * 8 * 8 * 8


class Warns(nn.Module):
    def forward(self, x):
        return x + x.std(dim=0)


def test_a_warning_of_libtorchs_is_printed_once_for_all_workers(shardprof):
    shardprof.save_layers(Warns(), Warns(), Warns())
    assert shardprof.profile("-s", 4, "-b", 1).stderr.count("degrees of freedom") == 1


@pytest.mark.parametrize(
    "name",
    ["KeywordOnly", "Optional", "DictInput", "Keywords", "scripted_dict", "scripted_keyword"],
)
def test_arrays_reach_the_model_by_name(shardprof, split, name):
    left, right = torch.randn(2, 4, 8)
    np.savez(shardprof.folder / "in.npz", right=right, left=left)
    inputs = split(name, f"--inputs={shardprof.folder}/in.npz")[0]["inputs"]
    given = {item["name"]: {"left": left, "right": right}[item["name"]] for item in inputs}
    arguments = [given] if name == "scripted_dict" else given.values()
    expected = built("Blocks").blocks(left) - right
    torch.testing.assert_close(run_chain(shardprof.folder / "layers", *arguments), expected)
    for flags in (["--inputs", "in.npz"], ["-b", 3]):
        shardprof.results_path.unlink(missing_ok=True)
        shardprof.profile(*flags, "-i", 1)
        assert shardprof.rows()[1]["shape_in"] == [[8], [8]]


@pytest.mark.parametrize("name", ["KeywordOnly", "DictInput", "ListInput"])
def test_shapes_reach_it_in_order(shardprof, split, name):
    split(name, "--shape=8", "--shape=1")
    left, right = torch.randn(4, 8), torch.randn(4, 1)
    expected = built("Blocks").blocks(left) - right
    torch.testing.assert_close(run_chain(shardprof.folder / "layers", left, right), expected)


def test_a_transformers_model_gets_the_optional_inputs_in_the_file(shardprof):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=2, initializer_range=1.0, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    model.save_pretrained(shardprof.folder / "saved")
    given = {
        "input_ids": torch.randint(20, (2, 6)),
        "token_type_ids": torch.randint(2, (2, 6)),
        "attention_mask": torch.tensor([[1] * 6, [1, 1, 0, 0, 0, 0]]),
    }
    np.savez(shardprof.folder / "in.npz", **given, offsets=np.zeros((2, 6)))
    finished = shardprof.run("profile", "-m", "saved", "--inputs", "in.npz", "-i", 1, "-o", "r.yml")
    assert "no argument for offsets of" in warning(finished, "left out")
    (layers,) = shardprof.folder.glob("cache/shardprof/*/layers")
    found = run_chain(layers, *given.values())
    torch.testing.assert_close(found, model(**given).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "traced_for_gpu",
        "scripted_for_gpu",
        "compiled_whole",
        "compiled_blocks",
        "compiled_in_place",
    ],
)
def test_a_model_for_a_gpu_or_a_compiler_runs_as_it_is_written(shardprof, split, name):
    split(name)
    shardprof.profile("-i", 1)
    assert [row["name"] for row in shardprof.rows().values()] == ["0", "1", "2"]


def test_torchvisions_operators_are_loaded_for_every_command(shardprof, split):
    split("Suppress")
    shardprof.profile("-i", 1, "--ops", 1)
    assert list(shardprof.rows().values())[-1]["flops_leave_out"] == ["torchvision::nms"]
    verdict = shardprof.json("verify", "results.yml", "--stages", 1, "--microbatches", 2)
    assert verdict["outputs_match"]


def test_a_warning_of_the_export_reaches_the_report(shardprof, split):
    split("Branches")
    assert warning(shardprof.profile("-i", 1), "branches on the values")
    shardprof.run("show", "results.yml", "--html", "page.html")
    assert "branches on the values" in (shardprof.folder / "page.html").read_text()


def test_a_layer_is_named_for_its_heaviest_module_too_even_if_that_is_tied(shardprof):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(100, 8)
            self.blocks = MODELS["linears"]()
            self.norm = nn.LayerNorm(8)
            self.scores = nn.Linear(8, 100, bias=False)
            self.scores.weight = self.table.weight

        def forward(self, ids):
            return self.scores(self.norm(self.blocks(self.table(ids))))

    torch.jit.trace(Tied(), torch.ones(2, 3, dtype=torch.int64)).save(shardprof.folder / "m.pt")
    table = shardprof.profile("-M", "m.pt", "-s", 3, "--at", "blocks,norm", "-i", 1).stdout
    assert [row["heaviest_module"] for row in shardprof.rows().values()] == [
        "table",
        "blocks.0",
        "scores",
    ]
    assert "norm + scores" in table
    assert "blocks + " not in table


# Errors, and whether their advice works.


class Refuses(nn.Module):
    def forward(self, x):
        if x.sum() < 1e9:
            raise RuntimeError("no licence")
        return x


def test_only_a_failure_that_inputs_could_cause_is_blamed_on_them(shardprof, split, capfd):
    def export_error(name, shape):
        source = f"--source={FIXTURES}/models.py:{name}"
        assert cli.main([source, f"--output={shardprof.folder}/m.pt", f"--shape={shape}"]) == 1
        return capfd.readouterr().out

    line = export_error("Raises", 8)
    assert "no licence" in line
    assert "give -s" not in line
    assert "give -s" in export_error("linears", 5)
    assert len(split("linears", "--shape=8")) == 3

    torch.jit.script(Refuses()).save(shardprof.folder / "refuses.pt")
    line = shardprof.error("split", "refuses.pt", "-s", 8, "-o", "out")
    assert "no licence" in line
    assert "-s" not in line


@pytest.mark.parametrize("name", ["weights.pt", "weights.pth", "model.bin"])
def test_a_state_dict_gets_the_same_advice_either_way_and_it_works(shardprof, name):
    torch.save(nn.Linear(4, 4).state_dict(), shardprof.folder / name)
    (line,) = {shardprof.error("profile", flag, name, "-s", 4) for flag in ("-m", "-M")}
    assert "a state_dict" in line
    assert "loads its weights, and give that with -m FILE.py:FUNCTION" in line
    if name == "weights.pt":
        code = "import torch\ndef build():\n  model = torch.nn.Linear(4, 4)\n"
        code += f"  model.load_state_dict(torch.load('{name}'))\n  return model"
        (shardprof.folder / "mine.py").write_text(code)
        shardprof.run("profile", "-m", "mine.py:build", "-s", 4, "-i", 1)


def test_torchscript_is_sent_to_the_flag_that_takes_it_whatever_its_name(shardprof):
    shutil.copy(shardprof.save_layers(nn.ReLU()) / "layer1.pt", shardprof.folder / "m.pt2")
    assert "profile -M" in shardprof.error("profile", "-m", "m.pt2", "-s", 4)
    shardprof.profile("-M", "m.pt2", "-s", 4, "-i", 1)


@pytest.mark.parametrize("source", ["torchvision:resnet18", "torch.nn:ReLU", "bert-base-uncased"])
def test_a_revision_is_refused_where_it_would_have_no_effect(shardprof, source):
    finished = shardprof.run(
        "export", source, "--revision", "v1", "--random-weights", "-o", "m.pt", status=1
    )
    assert "leave out --revision" in error_line(finished)


@pytest.mark.parametrize(
    ("forward", "status", "said"),
    [
        ("batch): return batch['x'] * batch.get('mask', 2)", 0, "never reads the input padding"),
        ("x, mask=None): return x * 2", 0, "no argument for padding; if that is meant for mask"),
        ("batch): return batch['x'].nothing", 1, "has no attribute 'nothing'"),
        ("batch=None): return batch['x'] * batch['padding']", 0, ""),
    ],
)
def test_no_given_input_is_dropped_in_silence(tmp_path, capfd, forward, status, said):
    (tmp_path / "given.py").write_text(
        f"import torch\nclass Net(torch.nn.Module):\n  def forward(self, {forward}"
    )
    np.savez(tmp_path / "in.npz", x=np.ones((2, 4), "f"), padding=np.ones((2, 4), "f"))
    flags = [f"--source={tmp_path}/given.py:Net", f"--inputs={tmp_path}/in.npz"]
    assert cli.main([*flags, f"--output={tmp_path}/m.pt"]) == status
    text = "".join(capfd.readouterr())
    assert said in text if said else "warning" not in text


def test_a_checkpoint_may_be_loaded_to_a_gpu(split, tmp_path):
    torch.save(nn.Linear(8, 8).state_dict(), tmp_path / "w.pt")
    code = "import torch\ndef build():\n  model = torch.nn.Linear(8, 8)\n"
    code += f"  model.load_state_dict(torch.load('{tmp_path}/w.pt', 'cuda'))\n  return model"
    (tmp_path / "loads.py").write_text(code)
    assert split(f"{tmp_path}/loads.py:build")[0]["weights_bytes"] == LINEAR_BYTES
