"""What the tests of llama.cpp share."""

import copy
import json
import re

import gguf
import numpy as np

from gguf_models import run_tool

QUICK = ("-i", 2, "--warmup-passes", 1, "--threads", 1)
LENGTHS = ("-p", 24, "-n", 8)
MEBIBYTE = 1 << 20


def profile(shardprof, model, *flags, status=0):
    return shardprof.run(
        "profile", "-M", model, "-o", "results.yml", *LENGTHS, *QUICK, *flags, status=status
    )


def write_gguf(path, architecture, keys, shapes):
    """A file with just those keys, and constant tensors of those shapes."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        writer.add_key_value(key, value, kind or gguf.GGUFValueType.get_type(value))
    for name, shape in shapes.items():
        writer.add_tensor(name, np.full(shape, 0.1, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_results(path, measured, token_s, device="cpu", without_flash=lambda _: 2, **more):
    """Every layer takes that long for each token, or so many times that without flash attention.

    A block's experts take `experts` of its time. `trial` is what the trial has found. Unless the
    file `is_here`, a plan cannot ask llama.cpp, and so contacts no server.
    """
    results = copy.deepcopy(measured)
    results["settings"]["device"] = device
    results["settings"]["model_path"] += "" if more.get("is_here") else ".elsewhere"
    results["system"]["memory_bytes"] = 64 << 30
    trial = {"alternatives": []} | more.get("trial", {})
    results["runtime"] = {"resident_bytes": 0, "device_bytes": 0, "llama_cpp": trial}
    for row in results["profile_data"]:
        row["time"] = token_s
        del row["timing"]
        for point in row["points"]:
            tokens = point["context"] if point["phase"] == "prefill" else point["batch"]
            factor = without_flash(point) if point.get("without_flash_attention") else 1
            point["time"] = token_s * tokens * factor
            del point["samples"]
            point.pop("expert_samples", None)
        for one in (row, *row["points"]) if row["expert_bytes"] else ():
            one["expert_time"] = more.get("experts", 0.5) * one["time"]
    path.write_text(json.dumps(results))


def gpu_trial(bytes_per_s=1e15, **traits):
    """Returns what the trial finds of a GPU with such a link."""
    usual = {"computes_for_cpu": True, "overlaps": True, "host_buffer": True}
    return {"device": {"latency": 0, "bytes_per_s": bytes_per_s, "detour_time": 0} | usual | traits}


def value_of(flags, name):
    words = flags.split()
    return words[words.index(name) + 1] if name in words else ""


def planned_devices(plan):
    """Returns the device of each block and of the head."""
    stages = plan["stages"]
    devices = [s["device"] for s in stages for _ in range(s["layer_start"], s["layer_end"] + 1)]
    assert devices[0] == "cpu"
    return devices[1:]


def log_of_run(model, flags, env=None):
    """What llama.cpp's own program says as it loads the model with those flags."""
    words = re.sub(r"--cache-ram \d+", "", flags).split()  # That flag is for its server alone.
    log = run_tool(
        "llama-completion", "-m", model, *words, "-p", "a", "-n", 1, "-v", env=env
    ).stderr
    # It first tries whether the model fits, with nothing allocated.
    return log[log.rindex("loading model tensors") :]


def logged_devices(log):
    return [name.replace("CPU", "cpu") for name in re.findall(r"assigned to device (\w+)", log)]


def buffer_bytes(log, kind, device="CPU"):
    return MEBIBYTE * sum(map(float, re.findall(rf"{device}\S* +{kind} buffer size = +(\S+)", log)))
