"""GGUF models with seeded random weights, and servers to run them on. The tests use them too."""

import contextlib
import functools
import math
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
    architecture: str = "llama"  # or gemma3, qwen3moe, mamba or jamba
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
    head_width: int = 0  # By default the heads share the width.
    attention_every: int = 2  # In jamba, the other blocks are recurrent.


def _attention_block(shape: Shape) -> Sizes:
    width, inner, head = shape.width, shape.inner, shape.head_width or shape.width // shape.heads
    sizes: Sizes = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
    sizes |= {"attn_q": (shape.heads * head, width), "attn_output": (width, shape.heads * head)}
    sizes |= dict.fromkeys(("attn_k", "attn_v"), (shape.kv_heads * head, width))
    feed = {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    if shape.experts:
        sizes["ffn_gate_inp"] = (shape.experts, width)
        sizes |= {f"{name}_exps": (shape.experts, *own) for name, own in feed.items()}
    else:
        sizes |= feed
    if shape.architecture == "gemma3":
        sizes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
    if shape.architecture in {"gemma3", "qwen3moe"}:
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


def _blocks(shape: Shape, writer: gguf.GGUFWriter) -> list[Sizes]:
    if shape.architecture == "jamba":
        attention, recurrent = _attention_block(shape), _mamba_block(shape, writer)
        recurrent |= {name: own for name, own in attention.items() if name.startswith("ffn")}
        recurrent |= {"ssm_dt_norm.weight": (32,), "ssm_b_norm.weight": (16,)}
        recurrent |= {"ssm_c_norm.weight": (16,)}
        every = shape.attention_every
        attends = [index % every == every // 2 for index in range(shape.blocks)]
        writer.add_head_count_kv([shape.kv_heads * one for one in attends])
        return [attention if one else recurrent for one in attends]
    writer.add_head_count_kv(shape.kv_heads)
    is_mamba = shape.architecture == "mamba"
    return [_mamba_block(shape, writer) if is_mamba else _attention_block(shape)] * shape.blocks


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"\u2581w{number}": kinds.NORMAL for number in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * size)


def _describe(shape: Shape, writer: gguf.GGUFWriter) -> Sizes:
    """Adds the model's keys, and returns its tensors."""
    writer.add_block_count(shape.blocks)
    writer.add_context_length(shape.positions)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.head_width:
        writer.add_key_length(shape.head_width)
        writer.add_value_length(shape.head_width)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
        writer.add_expert_feed_forward_length(shape.inner)
    if shape.window:
        writer.add_sliding_window(shape.window)
    _add_tokenizer(writer, shape.vocabulary)
    table = (shape.vocabulary, shape.width)
    sizes: Sizes = {"token_embd.weight": table, "output_norm.weight": (shape.width,)}
    sizes |= {} if shape.is_tied else {"output.weight": table}
    for index, block in enumerate(_blocks(shape, writer)):
        sizes |= {f"blk.{index}.{name}": own for name, own in block.items()}
    return sizes


def _is_small(name: str, sizes: tuple[int, ...]) -> bool:
    return len(sizes) == 1 or any(part in name for part in ("ssm_a", "conv1d", "gate_inp"))


def _values(name: str, sizes: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    values: np.ndarray = random.standard_normal(sizes, np.float32) * sizes[-1] ** -0.5
    if len(sizes) == 1 or name.endswith("ssm_a"):
        values = np.full(sizes, 1 if len(sizes) == 1 else -1, np.float32)
    return values if _is_small(name, sizes) else values.astype(np.float16)


def write_model(path: Path, shape: Shape) -> Path:
    """In F16."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    random = np.random.default_rng(0)
    for name, own in _describe(shape, writer).items():
        writer.add_tensor(name, _values(name, own, random))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _type_in_mix(kind: str, name: str, shape: Shape) -> str:
    """Follows the outline of llama-quantize's mixes, which give some tensors more bits."""
    plain = kind.removesuffix("_M").removesuffix("_S")
    if name == ("token_embd.weight" if shape.is_tied else "output.weight"):
        return plain if plain == "Q8_0" else "Q6_K"
    if not kind.endswith("_M") or not ("ffn_down" in name or "attn_v" in name):
        return plain
    index, eighth = int(name.split(".")[1]), shape.blocks // 8
    if kind == "Q3_K_M":
        return "Q5_K" if index < shape.blocks // 16 else "Q4_K"
    has_more = not eighth <= index < 7 * eighth or (index - eighth) % 3 == 2
    return "Q6_K" if has_more else plain


@functools.cache
def _quantised_values(kind: str, folder: Path) -> np.ndarray:
    """Returns an odd number of blocks that llama-quantize has made."""
    shape = Shape(blocks=1, width=2048, inner=256, heads=16, vocabulary=512)
    source, pure = write_model(folder / "values.tmp", shape), folder / "pure.tmp"
    run_tool("llama-quantize", "--pure", source, pure, kind)
    query = next(one for one in gguf.GGUFReader(pure).tensors if "attn_q" in one.name)
    values = np.array(query.data).ravel()[gguf.GGML_QUANT_SIZES[query.tensor_type][1] :]
    source.unlink()
    pure.unlink()
    return values


def write_large_model(path: Path, shape: Shape, kind: str, has_weights: bool = True) -> Path:
    """It repeats a few quantised values, which takes seconds. Otherwise the weights are a hole."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    # Real tokenizers have these, and they make up half of a header.
    writer.add_token_merges([f"w{number} w{number}" for number in range(shape.vocabulary)])
    tensors = []
    for name, sizes in _describe(shape, writer).items():
        is_plain = _is_small(name, sizes) or sizes[-1] % 256 != 0
        own = gguf.GGMLQuantizationType["F32" if is_plain else _type_in_mix(kind, name, shape)]
        count = math.prod(gguf.quant_shape_to_byte_shape(sizes, own))
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), count, own)
        tensors.append((name, sizes, own.name, count))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    random = np.random.default_rng(0)
    with path.open("r+b") as file:
        end = path.stat().st_size
        for name, sizes, type_name, count in tensors:
            end = file.seek(writer.ggml_pad(end, writer.data_alignment)) + count
            if has_weights and type_name == "F32":
                _values(name, sizes, random).astype(np.float32).tofile(file)
            elif has_weights:
                np.resize(_quantised_values(type_name, path.parent), count).tofile(file)
        file.truncate(writer.ggml_pad(end, writer.data_alignment))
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
