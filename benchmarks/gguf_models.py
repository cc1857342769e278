"""GGUF models with seeded random weights, and servers to run them on. The tests use them too."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

_ROOT = Path(__file__).resolve().parents[1]
LLAMA_CPP = _ROOT / ".toolchain/llama-cpp/bin"
LLAMA_SOURCES = _ROOT / ".toolchain/llama-cpp/sources/vendor/llama.cpp"

Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Shape:
    architecture: str = "llama"  # or gemma3 or mamba
    blocks: int = 6
    width: int = 256
    inner: int = 512
    heads: int = 4
    kv_heads: int = 2
    vocabulary: int = 2048
    positions: int = 4096
    experts: int = 0
    used_experts: int = 2
    window: int = 0
    is_tied: bool = False


def _attention_block(shape: Shape) -> Sizes:
    width, inner, head = shape.width, shape.inner, shape.width // shape.heads
    sizes: Sizes = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    sizes |= dict.fromkeys(("attn_q", "attn_output"), (width, width))
    sizes |= dict.fromkeys(("attn_k", "attn_v"), (shape.kv_heads * head, width))
    feed = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.experts:
        sizes["ffn_gate_inp"] = (shape.experts, width)
        sizes |= {f"{name}_exps": (shape.experts, *own) for name, own in feed.items()}
    else:
        sizes |= feed
    if shape.architecture == "gemma3":
        sizes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
        sizes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head,))
    return {f"{name}.weight": own for name, own in sizes.items()}


def _mamba_block(shape: Shape, writer: gguf.GGUFWriter) -> Sizes:
    width, inner, kernel, state, rank = shape.width, 2 * shape.width, 4, 16, 32
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    return {
        "attn_norm.weight": (width,),
        "ssm_in.weight": (2 * inner, width),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (width, inner),
    }


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"\u2581w{number}": kinds.NORMAL for number in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * size)


def write_model(path: Path, shape: Shape) -> Path:
    """In F16."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(shape.blocks)
    writer.add_context_length(shape.positions)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
    if shape.window:
        writer.add_sliding_window(shape.window)
    _add_tokenizer(writer, shape.vocabulary)
    is_mamba = shape.architecture == "mamba"
    block = _mamba_block(shape, writer) if is_mamba else _attention_block(shape)
    table = (shape.vocabulary, shape.width)
    sizes: Sizes = {"token_embd.weight": table, "output_norm.weight": (shape.width,)}
    sizes |= {} if shape.is_tied else {"output.weight": table}
    sizes |= {f"blk.{i}.{name}": own for i in range(shape.blocks) for name, own in block.items()}
    random = np.random.default_rng(0)
    for name, own in sizes.items():
        values = random.standard_normal(own, np.float32) * own[-1] ** -0.5
        if len(own) == 1 or name.endswith("ssm_a"):
            values = np.full(own, 1 if len(own) == 1 else -1, np.float32)
        is_small = len(own) == 1 or any(part in name for part in ("ssm_a", "conv1d", "gate_inp"))
        writer.add_tensor(name, values if is_small else values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_tool(
    name: str, *arguments: object, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """One of llama.cpp's programs."""
    return subprocess.run(
        [LLAMA_CPP / name, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=True,
        env=os.environ | dict(env or {}),
    )


def quantise(path: Path, kind: str) -> Path:
    quantised = path.with_stem(f"{path.stem}-{kind}")
    run_tool("llama-quantize", path, quantised, kind)
    return quantised


def stand_in_gpus(*mebibytes: int) -> dict[str, str]:
    """Returns the variables that give llama.cpp the GPUs GPU0, GPU1 and so on, with that memory."""
    return {
        "GGML_BACKEND_PATH": str(_ROOT / "build/tests/libstand_in_gpu.so"),
        "STAND_IN_MIB": ",".join(map(str, mebibytes)),
    }


@contextlib.contextmanager
def rpc_server(wrapper: Sequence[str] = (), device: str = "CPU") -> Iterator[str]:
    """On loopback, with one thread. Yields its address. `wrapper` is a command that runs it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    program = str(LLAMA_CPP / "ggml-rpc-server")
    command = [*wrapper, program, "-H", host, "-p", str(port), "-t", "1", "-d", device]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection((host, port)):
                    break
                time.sleep(0.02)
            yield f"{host}:{port}"
        finally:
            server.kill()
