"""Models whose weights stay in their checkpoint, or come from a seed.

A sharded checkpoint is never loaded, however small, so tiny ones stand for large ones.
"""

import json
import os
import shutil
import signal

import pytest
import torch
import transformers
from torch import nn
from torch.jit._serialization import load
from torch.jit._trace import trace

from shardprof_export import cli
from support import decoders, hub
from support.product import error_line, read_yaml, run_chain, wait_until

QUICK = ("-i", 1, "--no-warmup", "--threads", 1)
BRIEF = ("--microbatches", 2)
LENGTHS = ("-p", 12, "-n", 6)
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def save_sharded(folder, family="llama", dtype=torch.float32, **changes):
    """Returns the model in float32."""
    model = decoders.build(family, **changes)
    decoders.build(family, **changes).to(dtype).save_pretrained(folder, max_shard_size="15KB")
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.to(dtype))
    return model


def shard_of(folder, key):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return index["weight_map"][key]


def export_here(source, layers, *flags):
    """With references, as for the cache. Exporting in this process saves seconds."""
    layers.mkdir()
    assert (
        cli.main([f"--source={source}", f"-o{layers}", "--generation", "--references", *flags]) == 0
    )
    (layers / "manifest.json").replace(layers / "manifest.yml")


def bytes_under(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*"))


def save_config(folder, **sizes):
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(folder)


@pytest.mark.parametrize("family", decoders.FAMILIES)
def test_layers_that_read_a_checkpoint_in_place_generate_what_the_model_does(shardprof, family):
    model = save_sharded(shardprof.folder / "model", family, torch.bfloat16)
    export_here(shardprof.folder / "model", shardprof.folder / "layers", "--dtype=float32")
    for layer in (shardprof.folder / "layers").glob("*.pt"):
        assert {weight.dtype for weight in load(layer).parameters()} == {torch.uint8}
    shardprof.profile(*LENGTHS, *QUICK)
    decoders.assert_same_tokens(
        model, shardprof.json("verify", "results.yml", "--stages", 2, *BRIEF)
    )


@pytest.mark.parametrize("shard_size", ["1GB", "1MB"])
def test_the_cache_holds_no_copy_of_a_checkpoint_and_an_export_holds_all(shardprof, shard_size):
    config = transformers.ViTConfig(
        **WIDE, num_hidden_layers=3, num_attention_heads=4, image_size=32
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(shardprof.folder / "model", max_shard_size=shard_size)
    shardprof.run("profile", "-m", "model", "-o", "results.yml", "-b", 2, *QUICK)
    weights_bytes = sum(weight.nbytes for weight in model.parameters())
    assert sum(row["weights_bytes"] for row in shardprof.rows().values()) == weights_bytes
    assert bytes_under(shardprof.folder / "cache") < weights_bytes / 10

    shardprof.run("export", "model", "-o", "whole.pt")
    shutil.move(shardprof.folder / "model", shardprof.folder / "elsewhere")
    assert "its new place with -M" in shardprof.error("verify", "results.yml", "--stages", 1)
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(load(shardprof.folder / "whole.pt")(images), model(images).logits)
    # The hash of layers that hold their weights says nothing of those that were profiled.
    assert shardprof.json("verify", "results.yml", "--stages", 1, "-M", "whole.pt", *BRIEF)[
        "outputs_match"
    ]
    shardprof.save_layers(*(nn.ReLU() for _ in shardprof.rows()))
    assert "another model" in shardprof.error(
        "verify", "results.yml", "--stages", 1, "-M", "layers"
    )


def test_only_the_shards_of_the_chosen_layers_are_downloaded(shardprof):
    folder = shardprof.folder / "served"
    model = save_sharded(folder)
    profile = ("profile", "-m", hub.REPOSITORY, "-o", "results.yml", *LENGTHS, *QUICK)
    with hub.serving(folder, shardprof) as server:
        server.is_gated = True
        assert "is gated; accept its terms" in shardprof.error(*profile)
        server.is_gated = False
        shardprof.run(*profile, "-L", 2)
        names = [name for name, _ in model.named_parameters()]
        needed = {shard_of(folder, n) for n in names if "embed" in n or ".layers.0." in n}
        assert {name for name in server.downloaded if name.endswith(".safetensors")} == needed
        assert len(needed) < len(list(folder.glob("*.safetensors"))) / 2
        shardprof.run(*profile)
    decoders.assert_same_tokens(
        model, shardprof.json("verify", "results.yml", "--stages", 2, *BRIEF)
    )


def test_a_missing_or_truncated_shard_is_named(shardprof, capfd):
    folder = shardprof.folder / "model"
    save_sharded(folder)
    export_here(folder, shardprof.folder / "layers")
    shard = folder / shard_of(folder, "model.layers.2.mlp.up_proj.weight")
    shard.write_bytes(shard.read_bytes()[:-1000])
    assert f"{shard} is truncated" in shardprof.profile(*LENGTHS, *QUICK, status=1).stderr
    assert cli.main([f"--source={folder}", f"-o{shardprof.folder / 'm.pt'}"]) == 1
    assert f"{shard} is truncated" in capfd.readouterr().out

    shard.unlink()
    shardprof.profile(*LENGTHS, *QUICK, "-L", 2, "--force")
    error = error_line(shardprof.profile(*LENGTHS, *QUICK, status=1))
    assert f"{shard}, which is missing" in error


@pytest.mark.skipif(MEMORY_BYTES > 250e9, reason="such a block would fit")
def test_a_model_whose_blocks_fit_nowhere_needs_only_its_config_to_be_refused(shardprof):
    sizes = {"hidden_size": 1 << 16, "intermediate_size": 1 << 18, "vocab_size": 64}
    save_config(shardprof.folder / "model", **sizes, num_hidden_layers=4, num_attention_heads=512)
    finished = shardprof.run(
        "profile",
        "-m",
        "model",
        "--random-weights",
        "-o",
        "results.yml",
        *LENGTHS,
        *QUICK,
        status=1,
    )
    assert "as with --distinct" in finished.stderr
    assert "layer 2 failed: its 275 GB of weights do not fit" in finished.stderr
    assert list(shardprof.rows()) == [1, 6]
    failures = shardprof.results()["failures"]
    assert [(f["layer_start"], f["too_large"]) for f in failures] == [
        (n, True) for n in range(2, 6)
    ]
    assert "no host has measured layer 2" in shardprof.error("plan", "results.yml", "--stages", 99)
    save_config(shardprof.folder / "model", **sizes, num_hidden_layers=400, num_attention_heads=512)
    error = shardprof.error("export", "model", "--random-weights", "-o", "model.pt")
    assert "needs 110 TB of disk" in error


def test_an_interrupted_export_keeps_the_layers_that_it_has_written(shardprof):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 512}
    save_config(shardprof.folder / "model", **sizes, num_hidden_layers=40, num_attention_heads=8)
    export = ("export", "model", "--random-weights", "--generation", "-o", "layers")
    process = shardprof.start(*export)
    written = shardprof.folder / "layers/.shardprof-written"
    wait_until(lambda: any(written.glob("2-*")))
    process.send_signal(signal.SIGINT)
    assert "again to resume" in shardprof.finish(process, 130).stderr
    inode = next(written.glob("2-*")).stat().st_ino

    assert "resuming, with" in shardprof.run(*export).stderr
    assert not written.exists()
    assert (shardprof.folder / "layers/layer_002.pt").stat().st_ino == inode
    assert (
        "referenced_bytes" not in read_yaml(shardprof.folder / "layers/manifest.yml")["layers"][1]
    )
    hidden = load(shardprof.folder / "layers/layer_001.pt")(torch.arange(64)[None], torch.tensor(0))
    for number in range(2, 42):
        cache = [torch.zeros(1, 8, 64, 64) for _ in "kv"]
        block = load(shardprof.folder / f"layers/layer_{number:03}.pt")
        hidden = block(hidden, torch.tensor(0), *cache)
    # Seeded weights keep the states of a size, and those of different tokens apart.
    assert 0.5 < hidden.std() < 20
    assert torch.cosine_similarity(hidden[0, 32:-1], hidden[0, 33:], dim=1).mean() < 0.95
    shutil.rmtree(shardprof.folder / "layers")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(18)))
        self.blocks[17].weight = self.blocks[0].weight
        self.register_buffer("table", torch.randn(32, 2048))

    def forward(self, x):
        return self.blocks(x) + self.table.sum(0)


def test_a_large_file_is_split_without_being_read_into_memory(shardprof):
    model, x = Wide().eval(), torch.randn(2, 2048)
    trace(model, x).save(shardprof.folder / "model.pt")
    shardprof.run("split", "model.pt", "-o", "layers", "-s", 2048)
    torch.testing.assert_close(run_chain(shardprof.folder / "layers", x), model(x))
    layers = read_yaml(shardprof.folder / "layers/manifest.yml")["layers"]
    assert layers[0]["shared_weights"] == {"blocks.0.weight": 4 * 2048 * 2048}
    shutil.rmtree(shardprof.folder / "layers")
    (shardprof.folder / "model.pt").unlink()


@pytest.mark.parametrize(
    ("family", "changes", "classes"),
    [
        ("gemma3_text", {}, [2, 3, 2, 3]),
        (
            "qwen3_moe",
            {"mlp_only_layers": [0, 1], "num_experts": 8, "moe_intermediate_size": 48},
            [2, 2, 4, 4],
        ),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 0]}, [2, 2, 2, 5]),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, [2, 3, 4, 5]),
    ],
)
def test_blocks_that_only_look_alike_are_told_apart(shardprof, family, changes, classes):
    model = decoders.export(shardprof.folder / "layers", family, **changes)
    shardprof.profile(*LENGTHS, *QUICK, "--distinct")
    rows = shardprof.rows()
    sources = [rows[layer].get("same_as", layer) for layer in range(2, 6)]
    assert [classes[source - 2] for source in sources] == classes
    assert len(set(sources)) == sum((classes.count(one) + 1) // 2 for one in set(classes))
    decoders.assert_same_tokens(
        model, shardprof.json("verify", "results.yml", "--stages", 2, *BRIEF)
    )


def test_a_host_without_the_checkpoint_gets_only_its_own_layers_with_their_weights(ranks):
    product = ranks.product
    model = save_sharded(product.folder / "model")
    export_here(product.folder / "model", product.folder / "layers")
    product.profile(*LENGTHS, *QUICK)
    # The layers are at a path that only the first host has.
    verify = [
        "verify",
        "results.yml",
        "-M",
        "layers",
        "--partition",
        "1,4,5,6",
        "--oversubscribe",
        *BRIEF,
    ]
    finished = product.finish(ranks.start(*verify, "--format", "json"))
    decoders.assert_same_tokens(model, json.loads(finished.stdout))
    received = sorted(ranks.home("b").glob("cache/shardprof/*/layers/*.pt"))
    assert [path.name for path in received] == ["layer_005.pt", "layer_006.pt"]
    assert {weight.dtype for weight in load(received[0]).parameters()} == {torch.float32}
    shard = product.folder / "model" / shard_of(product.folder / "model", "model.norm.weight")
    shard.touch()
    assert "sending" not in product.finish(ranks.start(*verify)).stderr
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    product.results_path.unlink()
    product.profile(*LENGTHS, *QUICK)
    assert "sending" in product.finish(ranks.start(*verify)).stderr


def small_t5(folder):
    """Its config ties the head to the embedding, but its checkpoint does not."""
    config = transformers.T5Config(
        vocab_size=256, d_model=64, d_kv=16, d_ff=64, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id = 0
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(folder, max_shard_size="70KB")
    return transformers.T5ForConditionalGeneration.from_pretrained(folder).eval()


def test_weights_that_only_the_config_ties_stay_apart(shardprof):
    model = small_t5(shardprof.folder / "model")
    assert not model.lm_head.weight.equal(model.shared.weight)
    shardprof.run("export", "model", "--seq-len", 8, "-o", "whole.pt")
    ids = torch.randint(256, (2, 8))
    expected = model(ids, decoder_input_ids=ids).logits
    torch.testing.assert_close(load(shardprof.folder / "whole.pt")(ids, ids), expected)


def test_a_module_gets_no_constant_that_comes_from_a_stand_in(tmp_path):
    model = small_t5(tmp_path / "model")
    source = f"--source={tmp_path / 'model'}#encoder.block.1"
    assert cli.main([source, "--seq-len=8", f"-o{tmp_path / 'block.pt'}"]) == 0
    hidden = torch.randn(2, 8, 64)
    bias = model.encoder.block[0].layer[0].SelfAttention.compute_bias(8, 8)
    actual = load(tmp_path / "block.pt")(hidden)
    torch.testing.assert_close(actual[0], model.encoder.block[1](hidden, position_bias=bias)[0])
