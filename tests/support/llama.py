"""What the tests of llama.cpp share."""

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


def log_of_run(model, flags):
    """What llama.cpp's own program says as it loads the model with those flags."""
    words = re.sub(r"--cache-ram \d+", "", flags).split()  # That flag is for its server alone.
    log = run_tool("llama-completion", "-m", model, *words, "-p", "a", "-n", 1, "-v").stderr
    # It first tries whether the model fits, with nothing allocated.
    return log[log.rindex("loading model tensors") :]


def buffer_bytes(log, kind, device="CPU"):
    return MEBIBYTE * sum(map(float, re.findall(rf"{device}\S* +{kind} buffer size = +(\S+)", log)))
