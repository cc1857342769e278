"""`tune`, against a hub on loopback and the real llama.cpp."""

import hashlib
import html
import json
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest

import loopback_hub
from gguf_models import (
    LLAMA_CPP,
    Shape,
    quantise,
    rpc_server,
    run_tool,
    stand_in_gpus,
    write_large_model,
    write_model,
)
from support import decoders, hub
from support.llama import MEBIBYTE, buffer_bytes, log_of_run, value_of, write_gguf
from support.product import (
    PROGRAM,
    ROOT,
    answer_of_server,
    error_line,
    read_yaml,
    wait_until,
    warning,
)

QUICK = ("-p", 24, "-n", 8, "-i", 2, "--threads", 1)
SHAPE = Shape(blocks=8, experts=16, inner=256, vocabulary=512)
REPOSITORY = "someone/tiny-GGUF"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """One quantisation is split and lies in a folder, as the hub has the large ones."""
    folder = tmp_path_factory.mktemp("repository")
    whole = write_model(folder / "tiny.gguf", SHAPE)
    quantise(whole, "Q4_K_M")
    large = quantise(whole, "Q8_0")
    (folder / "Q8_0").mkdir()
    run_tool("llama-gguf-split", "--split-max-tensors", 50, large, folder / "Q8_0/tiny-Q8_0")
    large.unlink()
    whole.unlink()
    return folder


@pytest.fixture
def served(shardprof, files):
    folder = shutil.copytree(files, shardprof.folder / "served")
    with hub.serving(folder, shardprof) as server:
        yield server


def tune(shardprof, *arguments):
    return shardprof.json("tune", *arguments, *QUICK)


def refusal(shardprof, *arguments, status=1):
    return shardprof.error("tune", *arguments, *QUICK, status=status)


def tensors_of(*paths):
    return [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]


def test_it_compares_a_repositorys_files_by_their_headers(shardprof, served, files):
    answer = tune(shardprof, REPOSITORY, "-c", "1k")
    parts = [[files / "tiny-Q4_K_M.gguf"], sorted(files.glob("Q8_0/*"))]
    assert served.sent_bytes <= MEBIBYTE * sum(map(len, parts))
    assert [file["quantisation"] for file in answer["files"]] == ["Q4_K_M", "Q8_0"]
    for file, own in zip(answer["files"], parts, strict=True):
        tensors = tensors_of(*own)
        weights = sum(tensor.n_bytes for tensor in tensors)
        assert (file["weights_bytes"], file["fits"], file["path"]) == (weights, True, None)
        assert file["file_bytes"] == sum(path.stat().st_size for path in own)
        values = sum(tensor.n_elements for tensor in tensors)
        assert file["bits_per_weight"] == pytest.approx(8 * weights / values)
        assert (value_of(file["flags"], "-c"), file["max_context"]) == ("1024", SHAPE.positions)
        # The memory is what llama.cpp takes as it loads the whole file.
        log, stage = log_of_run(own[0], file["flags"]), file["stages"][0]
        assert stage["kv_cache_bytes"] == pytest.approx(buffer_bytes(log, "KV"), rel=0.01)
        assert stage["compute_buffer_bytes"] == pytest.approx(
            buffer_bytes(log, "compute"), rel=0.01
        )
    assert answer["recommended"] == 1

    # A second question needs no server, and measures nothing.
    served.tries.clear()
    again = shardprof.run("tune", REPOSITORY, *QUICK, "-c", "2k", "--min-speed", "1e9")
    assert not served.tries
    assert "measuring" not in again.stderr
    files_then = tune(shardprof, REPOSITORY, "-c", "2k")["files"]
    fastest = max(files_then, key=lambda file: file["tokens_per_s"])
    assert f"{fastest['name']}: no file reaches 1e+09 tokens/s" in again.stdout
    assert "does not judge" in again.stdout


def test_the_command_downloads_the_file_and_starts_a_server_that_answers(shardprof, served):
    name = f"{REPOSITORY}:q8_0"
    printed = shardprof.run("tune", name, *QUICK, "--verify")
    assert "is not on this machine" in warning(printed, "nothing was verified")
    command = printed.stdout.splitlines()[-1]
    assert f"/llama-server -hf {REPOSITORY}:Q8_0 " in command
    assert len(answer_of_server(shardprof, command)["tokens"]) == 4

    # llama.cpp now has the file, which is used in place.
    served.sent_bytes = 0
    answer = tune(shardprof, name, "--verify", "--html", "page.html")
    page = html.unescape((shardprof.folder / "page.html").read_text())
    assert answer["files"][0]["command"] in page
    assert "The run against the plan" in page
    assert f">{answer['files'][0]['gain']:+.0%}<" in page
    assert "even split" not in page
    assert answer["files"][0]["path"].startswith(shardprof.env["HF_HOME"])
    assert answer["verification"]["outputs_match"]
    assert value_of(answer["verification"]["flags"], "-t") == "1"
    assert served.sent_bytes == 0


def test_it_finds_gpus_and_servers_and_says_what_more_memory_would_give(shardprof, files):
    model = files / "tiny-Q4_K_M.gguf"
    variables = stand_in_gpus(256)
    shardprof.env.update(variables)
    with rpc_server() as address:
        answer = tune(shardprof, model, "-c", 256, "--rpc", address, "--reserve", 0, "-o", "kept")
        types = read_yaml(shardprof.folder / "kept/cluster.yml")["types"]
        assert list(types) == ["cpu", "GPU0", address]
        again = shardprof.json("plan", "--cluster", "kept/cluster.yml", "-c", 256, "--reserve", 0)
    file = answer["files"][0]
    assert again["flags"].partition("--cache-ram")[0] == file["flags"].partition("--cache-ram")[0]
    assert file["baseline"]["from"] == "llama.cpp"
    assert "has no device cuda7; it lists CPU, GPU0" in refusal(
        shardprof, model, "-d", "CUDA7", status=2
    )
    assert "no rpc-server" in refusal(shardprof, model, "--rpc", address)

    # On a GPU that is ten times as quick, the CPU's experts are what limits it.
    flags = (model, "-c", 256, "--reserve", "242MiB", "--flash-attn", "on")
    file = tune(shardprof, *flags)["files"][0]
    for device, seconds in (("cpu", 1e-2), ("GPU0", 1e-3)):
        set_times(file["results"][device], seconds)
    answer = tune(shardprof, *flags, "--html", "page.html")
    assert answer["limit"].startswith("experts are read from main memory; ")
    assert answer["limit"] in html.unescape((shardprof.folder / "page.html").read_text())
    more, speed = answer["limit"].partition("; ")[2].split(" more on GPU0 would give ")
    reserve = 242 * MEBIBYTE - float(more.removesuffix(" MB")) * 1e6
    roomier = tune(shardprof, *flags, "--reserve", int(reserve))["files"][0]
    assert float(speed.split()[0]) == pytest.approx(roomier["tokens_per_s"], rel=0.02)
    assert roomier["tokens_per_s"] > 1.5 * answer["files"][0]["tokens_per_s"]


def set_times(path, token_s):
    results = read_yaml(path)
    for row in results["profile_data"]:
        del row["timing"]
        for one in (row, *row["points"]):
            one["time"] = token_s * (one["context"] if one.get("phase") == "prefill" else 1)
            one.pop("samples", None)
            one.pop("expert_samples", None)
            one.update({"expert_time": one["time"] / 2} if row["expert_bytes"] else {})
    Path(path).write_text(json.dumps(results))


def test_the_recommendation_has_the_most_bits_among_the_files_that_will_do(shardprof, files):
    deeper = write_model(shardprof.folder / "deeper.gguf", replace(SHAPE, blocks=20))
    names = (files, quantise(deeper, "Q4_0"), "--flash-attn", "on")

    def recommended(*flags):
        answer = tune(shardprof, *names, *flags)
        return answer["files"][answer["recommended"]]["quantisation"], answer["rule"]

    layer_s = {"Q4_K_M": 0.002, "Q8_0": 0.005, "Q4_0": 0.002}
    found = {file["quantisation"]: file for file in tune(shardprof, *names)["files"]}
    for kind, file in found.items():
        set_times(file["results"]["cpu"], layer_s[kind])
    # They give 50, 20 and 23 tokens a second, and the last is the largest.
    assert recommended()[0] == "Q8_0"
    assert recommended("--min-speed", 21)[0] == "Q4_K_M"
    tight = ("--memory", found["Q8_0"]["stages"][0]["memory_bytes"] - 4 * MEBIBYTE)
    assert recommended(*tight, "-c", 256)[0] == "Q8_0"
    kind, rule = recommended(*tight)
    assert kind == "Q4_K_M"
    assert "little room for a context" in rule


@pytest.mark.alone
def test_a_context_that_nobody_asked_for_takes_only_free_memory(shardprof):
    shape = Shape(blocks=64, kv_heads=4, positions=1 << 20, vocabulary=512)
    model = write_large_model(shardprof.folder / "long.gguf", shape, "Q8_0", has_weights=False)

    def available_bytes():
        return int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) << 10

    before = available_bytes()
    (file,) = tune(shardprof, model, "--flash-attn", "on", "--reserve", "2GiB")["files"]
    assert file["stages"][0]["memory_bytes"] < max(before, available_bytes()) - (1 << 30)
    assert file["context"] > 4096


def test_a_gpu_with_no_room_is_left_out(shardprof, files):
    shardprof.env |= stand_in_gpus(2048, 8)
    asked = ("tune", files / "tiny-Q4_K_M.gguf", *QUICK, "-c", 256)
    done = shardprof.run(*asked)
    assert "no more than the reserve" in warning(done, "GPU1 is left out")
    assert "error" not in done.stderr
    done = shardprof.run(*asked, "--reserve", 0, "-d", "GPU1")
    assert "too little memory" in warning(done, "GPU1 is left out")
    assert "--device none" in done.stdout


def test_kept_profiles_serve_when_they_are_whole_and_keep_their_warnings(shardprof, files):
    model = files / "tiny-Q4_K_M.gguf"
    path = Path(tune(shardprof, model)["files"][0]["results"]["cpu"])
    (path.parents[2] / "1000-8-1").mkdir()  # An interrupted question leaves such a folder.
    path.write_text(json.dumps(read_yaml(path) | {"warnings": ["the machine was busy"]}))
    again = shardprof.run("tune", model, *QUICK, "-p", 16)
    assert "measuring" not in again.stderr
    assert warning(again, "when cpu was measured, the machine was busy")
    other = shardprof.json("tune", files / "Q8_0", *QUICK, "-p", 16)["files"][0]
    assert read_yaml(other["results"]["cpu"])["generation"]["prompt"] == 16


def test_a_file_that_llama_cpp_has_fetched_from_an_address_is_used_in_place(shardprof, served):
    url = f"{served.address}/a/b/resolve/main/tiny-Q4_K_M.gguf"
    (file,) = tune(shardprof, url, "-c", 256)["files"]
    assert answer_of_server(shardprof, file["command"])["tokens"]
    path = str(shardprof.folder / "cache/llama.cpp/tiny-Q4_K_M.gguf")
    assert tune(shardprof, url)["files"][0]["path"] == path
    model = served.folder / "tiny-Q4_K_M.gguf"
    model.write_bytes(model.read_bytes()[:-64] + bytes(64))
    assert tune(shardprof, url, "--force")["files"][0]["path"] is None


def test_a_large_model_has_a_few_blocks_measured_and_shares_them(shardprof):
    """Q4_K_M has blocks with six bits in some tensors, and blocks like those of plain Q4_K."""
    shape = Shape(blocks=400, width=1024, inner=1024, heads=8, experts=16, vocabulary=512)
    for kind in ("Q4_K_M", "Q4_K_S"):
        write_large_model(shardprof.folder / f"large-{kind}.gguf", shape, kind, has_weights=False)
    answer = tune(shardprof, ".", "--memory", "64GB", "--flash-attn", "on", "-c", 256)
    small, large = (read_yaml(file["results"]["cpu"]) for file in answer["files"])
    assert small["settings"]["random_weights"]
    measured = [
        [row["timing"]["samples"] for row in one["profile_data"][1:-1] if "same_as" not in row]
        for one in (small, large)
    ]
    assert len(measured[0]) < shape.blocks / 2
    assert 0 < sum(samples in measured[0] for samples in measured[1]) < len(measured[1])
    assert sum(path.stat().st_blocks for path in shardprof.folder.rglob("*")) * 512 < 64 * MEBIBYTE


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        (Shape("jamba", blocks=4, vocabulary=512), "Q5_K_M"),
        (Shape("gemma3", blocks=6, window=16, vocabulary=512, is_tied=True), "IQ4_XS"),
        (Shape("qwen3moe", blocks=3, experts=4, vocabulary=512), "MXFP4_MOE"),
    ],
    ids=["hybrid", "windows", "experts"],
)
def test_a_header_gives_the_rows_of_the_whole_file(shardprof, shape, kind):
    model = quantise(write_model(shardprof.folder / "model.gguf", shape), kind)
    shardprof.run("profile", "-M", model, "-o", "results.yml", *QUICK)
    results = tune(shardprof, model)["files"][0]["results"]["cpu"]
    keys = (
        "name",
        "weights_bytes",
        "kv_bytes_per_token",
        "state_bytes",
        "compute_buffers",
        "experts",
    )
    real, seeded = (
        [[row.get(key) for key in keys] for row in read_yaml(path)["profile_data"]]
        for path in (shardprof.results_path, results)
    )
    assert seeded == real
    verify = ("verify", results, "--stages", 1, "--microbatches", 2)
    assert "needs its weights; give the file with -M" in shardprof.error(*verify)
    assert "of another model" in shardprof.error(*verify, "-M", "model.gguf")


def test_a_projector_is_counted_and_names_stay_text(shardprof, served):
    name = "a b'$(touch pwned)-Q4_K_M.gguf"
    (served.folder / "tiny-Q4_K_M.gguf").rename(served.folder / name)
    shutil.copy(served.folder / name, served.folder / "other-Q4_K_M.gguf")
    write_gguf(served.folder / "mmproj-F16.gguf", "clip", {}, {"v": (1024, 1024)})
    write_gguf(served.folder / "mmproj-F32.gguf", "clip", {}, {"v": (2048, 1024)})
    flags = (f"{REPOSITORY}:Q4_K_M", "-c", 256)
    file, without = (tune(shardprof, *flags, *more)["files"][0] for more in ((), ["--no-mmproj"]))
    assert (file["projector"], without["projector"]) == ("mmproj-F16.gguf", None)
    assert "--no-mmproj" in without["flags"].split()
    added = file["stages"][0]["memory_bytes"] - without["stages"][0]["memory_bytes"]
    assert added == pytest.approx(4 * MEBIBYTE, abs=MEBIBYTE)
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {file['command']}"], text=True)
    assert words.splitlines()[1:5] == ["-hf", REPOSITORY, "-hff", name]

    # In a folder with two models, nothing says whose it is.
    assert tune(shardprof, served.folder / name)["files"][0]["projector"] is None
    (served.folder / "other-Q4_K_M.gguf").unlink()
    shutil.rmtree(served.folder / "Q8_0")
    command = shlex.split(tune(shardprof, served.folder / name)["files"][0]["command"])
    assert command[3:5] == ["--mmproj", str(served.folder / "mmproj-F16.gguf")]


def test_the_token_goes_to_the_hub_alone(shardprof, served):
    shardprof.env["HF_TOKEN"] = "hf_secret"
    served.busy_answers = [503]
    with loopback_hub.running(served.folder) as other:
        served.store = other.address
        tune(shardprof, f"{REPOSITORY}:Q4_K_M")
        url = f"{other.address}/a/b/resolve/main/Q8_0/tiny-Q8_0-00002-of-00002.gguf?key=hush"
        other.busy_answers = [503]
        done = shardprof.run("tune", url, *QUICK, "--format", "json")
    assert "hush" not in done.stderr
    file = json.loads(done.stdout)["files"][0]
    assert (served.tokens - {None}, other.tokens) == ({"Bearer hf_secret"}, {None})
    assert shlex.split(file["command"])[1:3] == ["-mu", url.replace("00002-of", "00001-of")]
    for path in (shardprof.folder / "cache").rglob("*"):
        if path.is_file() and path.suffix != ".gguf":
            assert not any(word in path.read_text() for word in ("hush", "hf_secret"))


def test_what_the_hub_cannot_give_is_named(shardprof, served):
    assert refusal(shardprof, f"{REPOSITORY}:Q5_K").endswith("Q5_K; it has Q8_0, Q4_K_M")
    assert "not on the Hugging Face hub" in refusal(shardprof, "nobody/tiny-GGUF")
    assert "there is no file or folder models/tiny.gguf" in refusal(shardprof, "models/tiny.gguf")
    name = f"{REPOSITORY}:Q4_K_M"
    served.is_gated = True
    assert "is gated; accept its terms" in refusal(shardprof, name)
    assert shardprof.run("tune", REPOSITORY, status=1).stderr.count("is gated") == 1
    assert "no device map" in refusal(shardprof, name, "--format", "device-map", status=2)
    served.is_gated, served.ignores_ranges = False, True
    assert "ignores requests for a range" in refusal(shardprof, name)
    served.ignores_ranges = False
    assert "does not fit: its weights take" in refusal(shardprof, name, "--memory", "5MB")
    next(served.folder.glob("Q8_0/*00002-of*")).unlink()
    assert "00002-of-00002.gguf is missing" in refusal(shardprof, served.folder / "Q8_0")
    among_others = shardprof.run("tune", REPOSITORY, *QUICK, "--force", status=1)
    assert "00002-of-00002.gguf is missing" in warning(among_others, "is left out")
    assert f"-hf {name} " in among_others.stdout

    served.shutdown()
    served.server_close()
    assert "cannot reach the Hugging Face hub" in refusal(shardprof, "someone/other-GGUF")
    offline = shardprof.run("tune", name, *QUICK, "--force")
    assert warning(offline, "an earlier list of its files")


HEADER = b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 1) + b"k"


@pytest.mark.parametrize(
    ("start", "size", "cause"),
    [
        (b"<html>", 5000, "is truncated, damaged or no GGUF file"),
        (HEADER + struct.pack("<IQ", 8, 1 << 60), 5000, "is truncated, damaged or no GGUF file"),
        (HEADER + struct.pack("<IQ", 8, 1 << 30), 1 << 31, "is larger than 134 MB"),
        (None, 2 * MEBIBYTE, "tiny-Q4_K_M.gguf is truncated"),
    ],
    ids=["page", "damaged", "huge", "truncated"],
)
def test_a_bad_header_is_named(shardprof, served, start, size, cause):
    with (served.folder / "tiny-Q4_K_M.gguf").open("r+b") as file:
        file.write(start or b"")
        file.truncate(size)
    assert cause in refusal(shardprof, f"{REPOSITORY}:Q4_K_M")
    assert served.sent_bytes <= MEBIBYTE


def test_a_file_that_has_changed_on_the_hub_is_not_taken_from_an_old_download(shardprof, served):
    model = served.folder / "tiny-Q4_K_M.gguf"
    root = shardprof.folder / "hub/hub/models--someone--tiny-GGUF"
    blob = root / "blobs" / hashlib.sha256(model.read_bytes()).hexdigest()
    link = root / "snapshots" / ("b2" * 20) / model.name
    for path in (blob, link):
        path.parent.mkdir(parents=True)
    link.symlink_to(shutil.copy(model, blob))
    name = f"{REPOSITORY}:Q4_K_M"
    assert tune(shardprof, name)["files"][0]["path"] == str(link)
    assert served.sent_bytes == 0
    model.write_bytes(model.read_bytes()[:-64] + bytes(64))
    assert tune(shardprof, name, "--force")["files"][0]["path"] is None


def test_an_interruption_keeps_the_samples(shardprof, files):
    flags = ("tune", files / "tiny-Q4_K_M.gguf", *QUICK, "-i", 200, "--flash-attn", "on")
    process = shardprof.start(*flags)
    wait_until(lambda: any(shardprof.folder.rglob("*.partial")) or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    assert "all that was measured is kept" in shardprof.finish(process, 130).stderr
    before = read_yaml(next(shardprof.folder.rglob("*.partial")))["profile_data"][1]["timing"]
    after = read_yaml(shardprof.json(*flags)["files"][0]["results"]["cpu"])["profile_data"][1]
    assert after["timing"]["samples"][: len(before["samples"])] == before["samples"]
    assert len(before["samples"]) < len(after["timing"]["samples"]) == 200


def test_a_full_disk_is_named(shardprof, files):
    (shardprof.folder / "cache").mkdir()
    mount = 'mount -t tmpfs -o size=4m none cache && exec "$@"'
    shardprof.wrapper = ["unshare", "-rm", "sh", "-c", mount, "sh"]
    if subprocess.run([*shardprof.wrapper, "true"], cwd=shardprof.folder, check=False).returncode:
        pytest.skip("cannot mount a small disk here")
    assert "make room" in refusal(shardprof, files / "tiny-Q4_K_M.gguf")


def test_profile_takes_the_same_names(shardprof, served):
    done = shardprof.run("profile", "-m", REPOSITORY, "-o", "results.yml", *QUICK)
    assert "measured with seeded weights" in done.stderr
    results = shardprof.results()
    assert (results["model_name"], results["settings"]["random_weights"]) == (
        "tiny-Q4_K_M.gguf",
        True,
    )
    assert shardprof.json("plan", "results.yml", "--stages", 1)["memory_from"] == "dry run"
    plain = ("profile", "-m", "someone/quants", "-o", "plain.yml", *QUICK)
    assert "add --runtime llama.cpp" in shardprof.error(*plain)
    shardprof.run(*plain, "--runtime", "llama.cpp")
    shardprof.run("profile", "-M", served.folder / "Q8_0", "-o", "folder.yml", *QUICK)
    settings = read_yaml(shardprof.folder / "folder.yml")["settings"]
    assert (settings["quantisation"], settings.get("random_weights")) == ("Q8_0", None)


def test_python_gets_the_same_answer(shardprof, files):
    script = (
        "import shardprof, sys; "
        "quick = dict(prompt=24, gen=8, iterations=2, threads=1); "
        "best = shardprof.tune(sys.argv[1], min_speed=0, memory='1GB', **quick); "
        "print(best.recommended.quantisation, best.files[0].flags)"
    )
    shardprof.env["PYTHONPATH"] = str(ROOT / "python")
    printed = shardprof.finish(
        shardprof.start_command([sys.executable, "-c", script, files])
    ).stdout
    flags = tune(shardprof, files, "--memory", "1GB")["files"][0]["flags"]
    # --cache-ram is what llama.cpp's own memory leaves over, and each run reads that anew.
    assert printed.partition("--cache-ram")[0] == f"Q8_0 {flags.partition('--cache-ram')[0]}"
    assert int(printed.split()[-1]) == pytest.approx(int(value_of(flags, "--cache-ram")), rel=0.02)


def test_the_flags_work_in_a_command_substitution(shardprof, files):
    model = files / "tiny-Q4_K_M.gguf"
    inner = shlex.join(map(str, [PROGRAM, "tune", model, *QUICK, "--format", "llama.cpp"]))
    assert answer_of_server(shardprof, f"{LLAMA_CPP}/llama-server -m {model} $({inner})")["tokens"]


def test_a_model_of_transformers_gets_a_device_map_without_its_weights(shardprof):
    saved = shardprof.folder / "saved"
    decoders.save(saved, "llama")
    with hub.serving(saved, shardprof) as server:
        answer = shardprof.json("tune", hub.REPOSITORY, "-i", 2, "--threads", 1)
        assert "model.safetensors" not in server.downloaded
    assert set(answer["device_map"].values()) == {"cpu"}
    assert {"lm_head", "model.embed_tokens", "model.layers.0"} <= answer["device_map"].keys()
    positions = json.loads((saved / "config.json").read_text())["max_position_embeddings"]
    assert answer["prompt"] + answer["gen"] == positions
    done = shardprof.run("tune", saved, *QUICK, "--rpc", "127.0.0.1:1", status=2)
    assert "leave out the flags for llama.cpp" in error_line(done)
