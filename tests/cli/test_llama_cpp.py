"""Profiles of GGUF files, against what llama.cpp's own programs say of them."""

import html
import json
import shutil
import signal

import gguf
import pytest

from gguf_models import Shape, quantise, run_tool, write_model
from support.llama import LENGTHS, MEBIBYTE, QUICK, buffer_bytes, log_of_run, profile, write_gguf
from support.product import error_line, read_yaml, wait_until

SHAPES = {
    "dense": Shape(),
    "tied experts": Shape(experts=4, is_tied=True),
    "windowed": Shape("gemma3", blocks=13, window=128, is_tied=True),
    "recurrent": Shape("mamba"),
}


@pytest.fixture
def model(shardprof):
    return write_model(shardprof.folder / "model.gguf", Shape())


def refusal(shardprof, model, *flags, status=1):
    return error_line(profile(shardprof, model, *flags, status=status))


@pytest.mark.parametrize(
    ("shape", "kind", "flags"),
    [
        ("dense", "Q4_K_M", ("--flash-attn", "off", "--ubatch-size", 128)),
        ("dense", "F16", ("--cache-type-k", "q8_0", "--cache-type-v", "q4_0")),
        ("tied experts", "Q8_0", ()),
        ("windowed", "Q8_0", ()),
        ("recurrent", "F16", ()),
    ],
)
def test_the_memory_at_a_context_that_was_not_profiled_is_what_llama_cpp_sets_aside(
    shardprof, shape, kind, flags
):
    model = quantise(write_model(shardprof.folder / "model.gguf", SHAPES[shape]), kind)
    assert kind in profile(shardprof, model, *flags).stdout.splitlines()[0]
    asked = ("results.yml", "--stages", 1, "-c", 3000, "--users", 2)
    verdict = shardprof.json("verify", *asked, "--microbatches", 2)
    assert verdict["outputs_match"]
    line = shardprof.run("plan", *asked, "--format", "llama.cpp").stdout
    assert line == verdict["flags"] + "\n"
    log = log_of_run(model, line)
    cache = buffer_bytes(log, "KV") + buffer_bytes(log, "RS")
    for side in ("predicted", "measured"):
        (stage,) = verdict[side]["stages"]
        assert stage["weights_bytes"] == pytest.approx(buffer_bytes(log, "model"), rel=0.01)
        assert stage["kv_cache_bytes"] == pytest.approx(cache, abs=0.011 * MEBIBYTE)
        assert stage["compute_buffer_bytes"] == pytest.approx(
            buffer_bytes(log, "compute"), rel=0.15
        )


def test_each_layer_has_a_row_with_its_own_time_and_both_kinds_of_attention(shardprof):
    shape = Shape(blocks=3, vocabulary=60_000, is_tied=True)
    table = profile(shardprof, write_model(shardprof.folder / "m.gguf", shape), "-i", 9).stdout
    assert "A plan takes the better" in table
    results, rows = shardprof.results(), shardprof.rows()
    assert results["settings"]["runtime"] == "llama.cpp"
    assert results["settings"]["flash_attention"] == "both"
    assert results["system"]["llama_cpp"].startswith("ggml ")
    assert [r["name"] for r in rows.values()] == ["token_embd", "blk.0", "blk.1", "blk.2", "output"]
    assert [r["kv_bytes_per_token"] for r in rows.values()] == [0, 512, 512, 512, 0]
    assert rows[5]["shared_weights"] == {"token_embd.weight": 60_000 * 256 * 2}
    # The head has 26 times a block's weights.
    assert rows[5]["timing"]["min"] > 5 * rows[3]["timing"]["min"]
    points = rows[3]["points"]
    assert {p.get("without_flash_attention") for p in points if p["phase"] == "prefill"} == {
        True,
        None,
    }
    shardprof.run("show", "results.yml", "--html", "report.html", "--stages", 1)
    assert "blk.2" in (shardprof.folder / "report.html").read_text()
    plan = shardprof.json("plan", "results.yml") | {"flags": r"-ot blk\.(1|2)\.ffn=CPU -fa on"}
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    shardprof.run("show", "results.yml", "--html", "report.html", "--plan", "plan.json")
    page = html.unescape((shardprof.folder / "report.html").read_text())
    assert r">-ot 'blk\.(1|2)\.ffn=CPU' -fa on<" in page
    plan |= {"flags": None}
    (shardprof.folder / "plan.json").write_text(json.dumps(plan))
    shardprof.run("show", "results.yml", "--html", "report.html", "--plan", "plan.json")
    assert "no flags yet" in (shardprof.folder / "report.html").read_text()
    csv = shardprof.run("show", "results.yml", "--format", "csv").stdout
    assert "prefill_1_24_without_flash_time" in csv


def test_an_interrupted_profile_resumes_and_other_settings_stay_out_of_it(shardprof, model):
    flags = ("profile", "-M", model, "-o", "results.yml", *LENGTHS, "--threads", 1)
    process = shardprof.start(*flags, "-i", 1000)
    wait_until(shardprof.samples)
    process.send_signal(signal.SIGINT)
    shardprof.finish(process, 130)
    before = shardprof.samples()
    count = max(map(len, before.values())) + 2
    shardprof.run(*flags, "-i", count, "--mode", "individual,range")
    for layer, samples in shardprof.samples().items():
        assert len(samples) == count
        assert samples[: len(before[layer])] == before[layer]
    assert shardprof.ranges()[1, 8]["kv_bytes_per_token"] == 6 * 512
    assert "--cache-type-k: f16" in refusal(shardprof, model, "--cache-type-k", "q8_0")
    assert "model hash" in refusal(shardprof, quantise(model, "Q8_0"), "-m", model.name)


@pytest.mark.parametrize("flags", [("--distinct",), ("--no-distinct",)])
def test_a_file_over_the_budget_is_measured_in_parts_that_keep_each_block_what_it_is(
    shardprof, flags
):
    model = quantise(write_model(shardprof.folder / "m.gguf", SHAPES["windowed"]), "Q4_K_M")
    profile(shardprof, model, "--flash-attn", "on")
    whole = shardprof.rows()
    shardprof.results_path.unlink()
    profile(shardprof, model, "--flash-attn", "on", "--memory-budget", "6MB", *flags)
    rows = shardprof.rows()
    assert len({row["group"]["number"] for row in rows.values()}) > 1
    assert any("same_as" in row for row in rows.values()) == (flags == ("--distinct",))
    assert [
        n for n, row in rows.items() if row["kv_bytes_per_token"] and "kv_window" not in row
    ] == [7, 13]
    for layer, row in rows.items():
        for key in ("weights_bytes", "kv_bytes_per_token", "kv_window", "compute_buffers"):
            assert row.get(key) == whole[layer].get(key)
        assert row["time"] > 1e-7
    assert not list(shardprof.folder.glob("cache/shardprof/part*"))


def test_a_split_file_is_the_same_model_and_a_missing_part_is_named(shardprof, model):
    profile(shardprof, model, "-L", 3, "-m", "same")
    run_tool("llama-gguf-split", "--split-max-tensors", 20, model, shardprof.folder / "s")
    first, second, _ = sorted(shardprof.folder.glob("s-*.gguf"))
    profile(shardprof, second, "-m", "same", "--memory-budget", "12MB")
    assert len(shardprof.rows()) == 8
    assert shardprof.json("verify", "results.yml", "--stages", 1, "-M", first)["outputs_match"]
    shutil.copy(first, shardprof.folder / "renamed.gguf")
    assert "is one of 3 files" in refusal(shardprof, "renamed.gguf")
    second.unlink()
    assert f"{second} is missing" in refusal(shardprof, first)


def test_a_file_is_known_by_its_start_and_gets_the_usual_lengths(shardprof):
    blob = write_model(shardprof.folder / "sha256-12ab", Shape(blocks=1, positions=256))
    shardprof.run("profile", "-m", blob.name, "-o", "results.yml", *QUICK)
    assert shardprof.results()["generation"]["prompt"] == 128
    verdict = shardprof.json("verify", "results.yml", "--stages", 1, "--text", "hé", "-n", 4)
    assert verdict["prompt"] == [[1, *(3 + byte for byte in "▁hé".encode())]]
    assert verdict["text"].count("w") == sum(token > 258 for token in verdict["tokens"][0])


def test_a_bad_file_is_named_with_its_fault(shardprof, model):
    content = model.read_bytes()
    for bad, fault in {
        content[:-5000]: "truncated: it ends before",
        content[:3000]: "truncated, damaged or no GGUF file",
        b"": "truncated, damaged or no GGUF file",
        content.replace(b"llama", b"llamb"): "unknown model architecture: 'llamb'",
        content.replace(b"blk.2.attn_q", b"blk.2.attn_z"): "blk.2.attn_q.weight",
    }.items():
        model.write_bytes(bad)
        error = refusal(shardprof, model)
        assert fault in error
        assert str(model) in error
    assert "No such file" in refusal(shardprof, "absent.gguf")
    (shardprof.folder / "m.onnx").write_bytes(b"\x08\x07\x12")
    assert "TorchScript, torch.export programs, GGUF files" in refusal(shardprof, "m.onnx")
    assert not shardprof.results_path.exists()


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "kind"),
    [
        ("llama", {"tokenizer.ggml.model": "llama"}, None, "only a vocabulary"),
        ("clip", {}, "mm.0.weight", "a projector"),
        ("llama", {"general.type": "adapter"}, "blk.0.attn_q.weight.lora_a", "a LoRA adapter"),
        ("controlvector", {}, "direction.1", "a control vector"),
        ("", {"general.type": "imatrix"}, "output.weight.counts", "an importance matrix"),
        ("eagle3", {}, "fc.weight", "a draft model"),
        ("nomic-bert", {}, "token_embd.weight", "an embedding model"),
        ("qwen3", {"qwen3.pooling_type": 3}, "token_embd.weight", "an embedding model"),
        ("llama", {"llama.attention.causal": False}, "token_embd.weight", "an embedding model"),
        ("qwen3", {"qwen3.pooling_type": 4}, "token_embd.weight", "a reranker"),
        ("llada", {"llada.attention.causal": False}, "token_embd.weight", "a diffusion model"),
    ],
)
def test_a_file_that_does_not_generate_is_named_in_one_error(
    shardprof, architecture, keys, tensor, kind
):
    write_gguf(shardprof.folder / "other.gguf", architecture, keys, {tensor: 8} if tensor else {})
    (line,) = profile(shardprof, "other.gguf", status=1).stderr.splitlines()
    assert f"other.gguf is {kind}" in line
    assert "; give the GGUF file of" in line


def test_a_block_that_reads_another_blocks_cache_names_its_layer(shardprof):
    keys = {
        "block_count": 6,
        "context_length": 256,
        "embedding_length": 64,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": 64,
        "attention.head_count": 1,
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 16,
        "attention.sliding_window_pattern": [True, True, False] * 2,
        "attention.shared_kv_layers": 3,
        "vocab_size": 300,
    }
    products = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
    norms = "attn attn_q attn_k post_attention ffn post_ffw"
    block = dict.fromkeys(products.split(), (64, 64)) | {f"{n}_norm": 64 for n in norms.split()}
    shapes = {"token_embd": (300, 64), "output_norm": 64, "rope_freqs": 32}
    shapes |= {f"blk.{i}.{name}": shape for i in range(6) for name, shape in block.items()}
    write_gguf(
        shardprof.folder / "shared.gguf",
        "gemma4",
        {f"gemma4.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.model": "none"},
        {f"{name}.weight": shape for name, shape in shapes.items()},
    )
    profile(shardprof, "shared.gguf", "--no-trial")
    owners = [entry.get("cache_of") for entry in shardprof.results()["structure"]]
    assert owners == [None] * 4 + [3, 3, 4, None]


def test_a_block_is_split_into_its_experts_and_the_rest(shardprof):
    shape = Shape(blocks=3, inner=2048, experts=4)
    model = write_model(shardprof.folder / "m.gguf", shape)
    profile(shardprof, model, "-i", 9, "--mode", "individual,range")
    tensors = gguf.GGUFReader(model).tensors
    of_block = sum(int(t.n_bytes) for t in tensors if "blk.1." in t.name and "_exps" in t.name)
    rows = shardprof.rows()
    assert [row["expert_bytes"] for row in rows.values()] == [0, *[of_block] * 3, 0]
    assert shardprof.ranges()[1, 5]["expert_bytes"] == 3 * of_block
    parts = dict.fromkeys(("ffn_down_exps", "ffn_gate_exps", "ffn_up_exps"), of_block // 3)
    assert rows[3]["experts"] == {"count": 4, "used": 2, "tensors": parts}
    # A token multiplies by 16 times as many weights of experts as by others.
    for one in (rows[3], *(point for point in rows[3]["points"] if point["context"] < 100)):
        assert one["time"] / 2 < one["expert_time"] < one["time"]
    assert "expert_time" not in rows[5]


def write_blocks(path, architecture, keys, blocks):
    """Writes a model of width 64 with no tokenizer. Each block is a map from names to shapes."""
    usual = {
        "block_count": len(blocks),
        "context_length": 256,
        "embedding_length": 64,
        "feed_forward_length": 64,
        "attention.head_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "vocab_size": 300,
    }
    shapes = {"token_embd": (300, 64), "output": (300, 64), "output_norm": 64}
    shapes |= {f"blk.{i}.{name}": own for i, one in enumerate(blocks) for name, own in one.items()}
    write_gguf(
        path,
        architecture,
        {f"{architecture}.{key}": value for key, value in (usual | keys).items()}
        | {"tokenizer.ggml.model": "none"},
        {
            name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight": shape
            for name, shape in shapes.items()
        },
    )


ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (64, 64)) | {
    "attn_norm": 64
}
FEED = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (64, 64)) | {"ffn_norm": 64}


def test_a_block_that_lacks_a_part_or_both_has_the_time_of_what_is_left(shardprof):
    heads = [1, 0, 1, 0, 1]
    keys = {"attention.head_count": heads, "attention.head_count_kv": heads}
    keys |= {"feed_forward_length": [64, 0, 0, 64, 64], "rope.dimension_count": 64}
    blocks = [ATTENTION | FEED, {}, ATTENTION, FEED, ATTENTION | FEED]
    write_blocks(shardprof.folder / "gaps.gguf", "deci", keys, blocks)
    profile(shardprof, "gaps.gguf")
    rows = list(shardprof.rows().values())[1:-1]
    assert [row["time"] > 1e-7 for row in rows] == [True, False, True, True, True]
    assert [row["kv_bytes_per_token"] for row in rows] == [256 * count for count in heads]
    assert rows[1]["weights_bytes"] == 0


def test_a_block_for_drafting_takes_no_time_and_only_the_memory_that_is_loaded(shardprof):
    keys = {
        "rope.dimension_sections": [6, 5, 5, 0],
        "rope.dimension_count": 32,
        "full_attention_interval": 2,
        "nextn_predict_layers": 1,
    }
    sizes = {"conv_kernel": 4, "inner_size": 64, "state_size": 64}
    keys |= {f"ssm.{key}": size for key, size in sizes.items()}
    keys |= {"ssm.time_step_rank": 1, "ssm.group_count": 1}
    feed = {name.replace("ffn_norm", "post_attention_norm"): own for name, own in FEED.items()}
    full = ATTENTION | feed | {"attn_q": (128, 64), "attn_q_norm": 64, "attn_k_norm": 64}
    recurrent = feed | {"attn_norm": 64, "attn_qkv": (192, 64), "ssm_conv1d": (192, 4)}
    recurrent |= {"attn_gate": (64, 64), "ssm_out": (64, 64), "ssm_norm": 64}
    recurrent |= {"ssm_beta": (1, 64), "ssm_alpha": (1, 64), "ssm_a": 1, "ssm_dt.bias": 1}
    drafting = full | {"nextn.eh_proj": (64, 128), "nextn.enorm": 64, "nextn.hnorm": 64}
    model = shardprof.folder / "drafting.gguf"
    write_blocks(model, "qwen35", keys, [recurrent, full, drafting])
    profile(shardprof, model)
    rows = list(shardprof.rows().values())
    assert [row["time"] > 1e-7 for row in rows[1:-1]] == [True, True, False]
    plan = shardprof.json("plan", "results.yml", "--stages", 1)
    log = run_tool("llama-bench", "-m", model, "-p", 1, "-n", 0, "-r", 1, "-v").stderr
    loaded = buffer_bytes(log, "model")
    assert plan["stages"][0]["weights_bytes"] == pytest.approx(loaded, abs=0.01 * MEBIBYTE)


def test_a_model_that_llama_cpp_knows_by_its_depth_is_measured_in_parts(shardprof):
    keys = {
        "leading_dense_block_count": 27,
        "attention.kv_lora_rank": 32,
        "attention.key_length": 64,
        "attention.value_length": 32,
        "attention.key_length_mla": 64,
        "attention.value_length_mla": 32,
        "rope.dimension_count": 32,
        "expert_feed_forward_length": 64,
        "expert_shared_count": 1,
    }
    latent = {"attn_norm": 64, "attn_kv_a_norm": 32, "attn_output": (64, 32)}
    latent |= dict.fromkeys(("attn_q", "attn_kv_a_mqa"), (64, 64))
    latent |= dict.fromkeys(("attn_k_b", "attn_v_b"), (1, 32, 32))
    model = shardprof.folder / "lite.gguf"
    write_blocks(model, "deepseek2", keys, [latent | FEED] * 27)
    profile(shardprof, model, "--distinct", "--memory-budget", "2MB", "--flash-attn", "on")
    rows = shardprof.rows().values()
    assert len(rows) == 29
    assert sum(row["weights_bytes"] for row in rows) == sum(
        tensor.n_bytes for tensor in gguf.GGUFReader(model).tensors
    )


def test_a_file_that_makes_llama_cpp_abort_is_an_error(shardprof, model):
    field = gguf.GGUFReader(model, "r+").fields["llama.attention.head_count_kv"]
    field.parts[field.data[0]][0] = 0
    assert refusal(shardprof, model)


def test_flags_that_do_not_apply_are_refused(shardprof, model):
    for flags, advice in {
        ("--ops", 3): "is for TorchScript",
        ("--runtime", "torchscript"): "no other runtime",
        ("--cache-type-v", "q8_0", "--flash-attn", "off"): "only with flash attention on",
        ("--rpc", "a;b:1"): "not an rpc-server's address",
    }.items():
        assert advice in refusal(shardprof, model, *flags, status=2)
    assert "is for llama.cpp" in shardprof.error("profile", "--ubatch-size", 8, status=2)
    assert "no device cuda7; it lists" in refusal(shardprof, model, "-d", "CUDA7")
    assert "needs no splitting" in shardprof.error("split", model, "-o", "layers")
    assert "compare the results" in shardprof.error("compare", model, model, status=2)


def test_quantisations_are_set_side_by_side(shardprof, model):
    files = {"F16": model, "Q8_0": quantise(model, "Q8_0"), "Q4_K_M": quantise(model, "Q4_K_M")}
    for kind, file in files.items():
        profile(shardprof, file, "-o", f"{kind}.yml")
    names = [f"{kind}.yml" for kind in files]
    memory = read_yaml(shardprof.folder / names[0])["runtime"]["resident_bytes"] + 25_000_000
    compared = shardprof.json("compare", *names, "--memory", memory)["files"]
    assert [one["quantisation"] for one in compared] == list(files)
    for one, file in zip(compared, files.values(), strict=True):
        assert one["weights_bytes"] == sum(t.n_bytes for t in gguf.GGUFReader(file).tensors)
        asked = (one["results"], "--stages", 1, "--memory", memory)
        shardprof.run("plan", *asked, "-c", one["max_context"])
        shardprof.run("plan", *asked, "-c", one["max_context"] + 1024, status=1)
    assert compared[0]["max_context"] < compared[2]["max_context"]
    table = shardprof.run("compare", *names[:2]).stdout
    assert "blk.3" in table
    assert "longest context" in table
    assert "files" not in shardprof.json("compare", names[0], names[0])


def test_a_fleet_shares_the_file_and_its_cluster_names_the_servers(ranks, model):
    product = ranks.product
    flags = ("-M", model.name, "-o", "out", *LENGTHS, *QUICK, "--type", "x")
    product.finish(ranks.start("fleet", *flags))
    assert {row["measured_on"] for row in ranks.rows("x").values()} == {"a", "b"}
    assert ranks.output("cluster.yml")["types"]["x"]["rpc"] == ["local", "unknown"]
    plan = json.loads(
        product.run("plan", "--cluster", "out/cluster.yml", "--format", "json").stdout
    )
    assert plan["flags"].startswith("-ngl 0 --device none")
    assert "without mpirun" in product.finish(ranks.start_verify(), 2).stderr
