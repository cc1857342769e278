"""Finding the user's llama.cpp, and measuring it whatever its age."""

import shutil
import subprocess

import pytest

from gguf_models import LLAMA_CPP, Shape, rpc_server, stand_in_gpus, write_model
from support.llama import LENGTHS, QUICK, buffer_bytes, log_of_run, profile, write_gguf
from support.product import PROGRAM, ROOT, error_line

OLDEST = ROOT / ".toolchain/oldest-llama-cpp"


@pytest.fixture
def model(shardprof):
    return write_model(shardprof.folder / "model.gguf", Shape(blocks=2, experts=4))


def link_programs(folder, *names):
    folder.mkdir(parents=True)
    for name in names:
        (folder / name).symlink_to(LLAMA_CPP / name)
    return folder


def refusal(shardprof, model, *flags):
    return error_line(profile(shardprof, model, *flags, status=1))


@pytest.mark.skipif(not OLDEST.exists(), reason="`make test` installs that build")
def test_the_oldest_build_with_fit_is_profiled_planned_and_verified(shardprof, model):
    old = ("--llama-cpp", OLDEST)
    assert "warning: no usable GPU" not in profile(shardprof, model, *old).stderr
    assert shardprof.results()["system"]["llama_cpp"].startswith("ggml 0.9.4")
    assert 0 < shardprof.rows()[2]["expert_time"] < shardprof.rows()[2]["time"]
    asked = ("results.yml", "--stages", 1, "-c", 1024, "--users", 2, *old)
    plan = shardprof.json("plan", *asked)
    verdict = shardprof.json("verify", *asked, "--microbatches", 2)
    assert verdict["outputs_match"]
    (found,) = verdict["measured"]["stages"]
    taken = found["weights_bytes"] + found["kv_cache_bytes"] + found["compute_buffer_bytes"]
    planned = plan["stages"][0]["memory_bytes"] - shardprof.results()["runtime"]["resident_bytes"]
    assert plan["memory_from"] == "dry run"
    assert taken <= planned <= taken + (3 << 20)
    assert "has no RPC backend" in refusal(shardprof, model, *old, "--rpc", "127.0.0.1:1")


@pytest.mark.parametrize("inner", ["bin", "build/bin", "llama-b9999", "build-cuda/bin"])
def test_a_prefix_a_checkout_or_an_unpacked_release_names_the_programs(shardprof, inner):
    folder = link_programs(shardprof.folder / "my llama" / inner, "llama-completion")
    assert f"in {folder}," in shardprof.run("doctor", "--llama-cpp", "my llama").stdout


def test_the_one_on_the_path_comes_before_our_own_and_may_be_a_script(shardprof, model):
    del shardprof.env["SHARDPROF_LLAMA_CPP"]
    shardprof.env["PATH"] = "/nowhere"
    assert f"in {LLAMA_CPP}," in shardprof.run("doctor").stdout
    script = link_programs(shardprof.folder / "bin") / "llama-completion"
    script.write_text(f'#!/bin/sh\n: > started\nexec "{LLAMA_CPP}/llama-completion" "$@"\n')
    script.chmod(0o755)
    shardprof.env["PATH"] = str(script.parent)
    profile(shardprof, model)
    assert (shardprof.folder / "started").exists()
    plan = shardprof.run("plan", "results.yml", "--format", "llama.cpp")
    assert "has no llama-fit-params" in plan.stderr


def test_its_variables_do_not_change_what_is_measured(shardprof, model):
    shardprof.env |= {"LLAMA_ARG_CACHE_TYPE_K": "f32", "LLAMA_API_KEY": "secret"}
    profile(shardprof, model)
    assert shardprof.rows()[2]["kv_bytes_per_token"] == 512
    assert shardprof.json("verify", "results.yml", "--stages", 1)["outputs_match"]


def test_its_config_file_changes_neither_the_profile_nor_what_the_flags_load(shardprof, model):
    config = shardprof.folder / "config/llama.cpp/config.ini"
    config.parent.mkdir(parents=True)
    config.write_text("[*]\ncache-type-k = q4_0\ncache-type-v = q4_0\nubatch-size = 64\n")
    home = {"XDG_CONFIG_HOME": str(config.parents[1])}
    shardprof.env |= home
    profile(shardprof, model)
    assert shardprof.rows()[2]["kv_bytes_per_token"] == 512
    flags = shardprof.run("plan", "results.yml", "-c", 2048, "--format", "llama.cpp").stdout
    assert buffer_bytes(log_of_run(model, flags, home), "KV") == 2 * 2048 * 512


def test_a_build_that_cannot_be_measured_gets_a_sentence_that_says_why(shardprof, model):
    def error(folder):
        return error_line(profile(shardprof, model, "--llama-cpp", folder, status=1))

    assert "has none of llama.cpp's programs" in error(".")
    assert "before December 2025" in error(link_programs(shardprof.folder / "old", "llama-bench"))
    static = link_programs(shardprof.folder / "static")
    shutil.copy(shutil.which("true"), static / "llama-completion")
    assert "is linked statically" in error(static)
    alone = link_programs(shardprof.folder / "alone")
    shutil.copy(LLAMA_CPP / "llama-completion", alone)
    assert "a library of llama.cpp is missing" in error(alone)
    assert "has several builds" in error(".")


def test_the_worker_brings_no_library_into_llama_cpp_and_needs_no_libtorch(shardprof, model):
    folder = link_programs(shardprof.folder / "with a space")
    command = [shutil.copy(PROGRAM, folder), "profile", "-M", model, *LENGTHS, *QUICK]
    assert "copy it along" in error_line(shardprof.finish(shardprof.start_command(command), 1))
    worker = shutil.copy(PROGRAM.with_name("libshardprof-llama.so"), folder)
    needed = subprocess.check_output(["ldd", worker], text=True)
    assert [name for name in ("llama", "ggml", "stdc++", "zip") if f"lib{name}" in needed] == []
    shardprof.finish(shardprof.start_command(command))


def test_an_abort_names_the_file_and_what_llama_cpp_said(shardprof):
    keys = {"block_count": 1, "context_length": 64, "embedding_length": 64, "expert_count": 10**6}
    write_gguf(
        shardprof.folder / "bad.gguf",
        "llama",
        {f"llama.{key}": value for key, value in keys.items()},
        {"token_embd.weight": (8, 64)},
    )
    error = refusal(shardprof, "bad.gguf")
    assert "bad.gguf" in error
    assert "expert" in error.lower()


def test_a_server_that_offers_no_usable_device_is_named_as_the_cause(shardprof, model):
    variables = [f"{name}={value}" for name, value in stand_in_gpus(0, 64).items()]
    with rpc_server(["env", *variables], "GPU0") as address:
        assert f"{address} offers no usable device" in refusal(shardprof, model, "--rpc", address)
    assert f"answers at {address}" in refusal(shardprof, model, "--rpc", address)
    with rpc_server(["env", *variables], "GPU1,CPU") as address:
        assert f"{address} offers several" in refusal(shardprof, model, "--rpc", address)
