"""The models of the table: how shardprof is given each, and how its own library loads it.

Nothing here uses the exporter, so that its mistakes cannot reach both sides of the comparison.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers

import random_models

FOLDER = Path(__file__).resolve().parent

# `export --random-weights` gives a model of up to 600 MB the library's initial weights, after
# torch.manual_seed with this seed.
_SEED = 0


@dataclass(frozen=True)
class Case:
    label: str
    source: str
    original: Callable[[], torch.nn.Module]
    fields: tuple[str, ...] = ()
    """What to compare, where the original returns an output of transformers."""
    flags: tuple[str, ...] = ()
    pretrained: bool = True
    preset: bool = False


def _from_hub(label: str, repo: str, class_name: str, *fields: str, preset: bool = False) -> Case:
    def load() -> torch.nn.Module:
        model: torch.nn.Module = getattr(transformers, class_name).from_pretrained(repo)
        return model

    return Case(label, repo, load, fields, preset=preset)


def _seeded(label: str, source: str, build: Callable[[], Any], *flags: str, **more: Any) -> Case:
    def load() -> torch.nn.Module:
        torch.manual_seed(_SEED)
        model: torch.nn.Module = build()
        return model

    return Case(label, source, load, flags=flags, pretrained=False, **more)


def _whisper_encoder() -> torch.nn.Module:
    encoder: torch.nn.Module = transformers.WhisperModel.from_pretrained(
        "openai/whisper-tiny"
    ).encoder
    return encoder


def _llama() -> torch.nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(FOLDER / "llama"))


_OWN = FOLDER / "random_models.py"
_RESNET50 = torchvision.models.resnet50

CASES = (
    _from_hub(
        "vit-b", "google/vit-base-patch16-224", "ViTForImageClassification", "logits", preset=True
    ),
    _from_hub(
        "dinov2-small", "facebook/dinov2-small", "Dinov2Model", "last_hidden_state", "pooler_output"
    ),
    _from_hub("bert", "google-bert/bert-base-uncased", "BertModel", "pooler_output", preset=True),
    _from_hub(
        "distilbert", "distilbert/distilbert-base-uncased", "DistilBertForMaskedLM", "logits"
    ),
    _from_hub("gpt2", "openai-community/gpt2", "GPT2LMHeadModel", "logits"),
    _from_hub("t5-small", "google-t5/t5-small", "T5ForConditionalGeneration", "logits"),
    Case(
        "whisper-tiny-encoder",
        "openai/whisper-tiny#model.encoder",
        _whisper_encoder,
        ("last_hidden_state",),
    ),
    Case(
        "resnet50-timm",
        "timm:resnet50.a1_in1k",
        lambda: timm.create_model("resnet50.a1_in1k", pretrained=True),
    ),
    _seeded("resnet50-torchvision", "torchvision:resnet50", _RESNET50, "--random-weights"),
    _seeded("resnet50-scripted", f"{_OWN}:scripted_resnet50", _RESNET50, "-s", "3,224,224"),
    _seeded("llama", str(FOLDER / "llama"), _llama, "--random-weights", fields=("logits",)),
    _seeded("unet", f"{_OWN}:UNet", random_models.UNet, "-s", "3,128,128"),
)
