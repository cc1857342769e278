"""Fuzzes the fetching of a GGUF file's header, which is Python's, against a server on loopback."""

import itertools
import os
import random
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

import loopback_hub
from shardprof_export.errors import ExportError
from shardprof_export.hf import gguf_files

EDGES = [0, 1, 8, 9, 13, 0xFF, 1 << 20, 1 << 31, (1 << 32) - 1, 1 << 60, (1 << 64) - 1]


def example():
    with tempfile.NamedTemporaryFile() as file:
        writer = gguf.GGUFWriter(file.name, "llama")
        writer.add_block_count(1)
        writer.add_token_list(["a", "bc"])
        writer.add_head_count([2, 4])
        writer.add_tensor("token_embd.weight", np.ones((2, 8), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file.read()


def mutated(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at, width = chance.randrange(len(content)), chance.choice([1, 4, 8])
        edge = chance.choice(EDGES).to_bytes(8, "little")[:width]
        content[at : at + width] = chance.choice([edge, chance.randbytes(width), b""])
    return content[: chance.choice([None, None, chance.randrange(1, len(content))])]


def fuzz(seconds):
    """A header is refused, or else its copy starts as the file does and has the file's size."""
    os.environ["NO_PROXY"] = "127.0.0.1"
    whole, end, copies = example(), time.monotonic() + seconds, 0
    with tempfile.TemporaryDirectory() as folder, loopback_hub.running(Path(folder)) as hub:
        source, copy = Path(folder, "m.gguf"), Path(folder, "copy")
        for seed in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            content = mutated(whole, random.Random(seed))
            source.write_bytes(content)
            try:
                gguf_files.write_header(str(copy), f"{hub.address}/a/b/resolve/main/m.gguf")
            except ExportError:
                continue
            copied = copy.read_bytes()
            assert len(copied) == len(content), seed
            assert content.startswith(copied.rstrip(b"\0")), seed
            copies += 1
    assert 0 < copies < seed
    print(f"remote_headers: {seed + 1} runs, of which {copies} gave a copy")
