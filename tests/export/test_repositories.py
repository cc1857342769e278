"""Repositories on a stand-in for the hub, and folders that hold no model of ours."""

from pathlib import Path

import peft
import pytest
import torch

import loopback_hub
from support import hub

GPT2 = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 20}
IDS = torch.arange(12).view(3, 4)


@pytest.mark.parametrize("status", [429, 503])
def test_every_request_rides_out_a_busy_hub(export_source, save_model, server, status):
    model = save_model("GPT2LMHeadModel", **GPT2)
    server.busy_answers = [status] * 2
    module, _ = export_source(hub.REPOSITORY, "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)


def test_a_mirror_may_answer_with_a_bare_404(export_source, save_model, server):
    model = save_model("GPT2LMHeadModel", **GPT2)
    Path("saved/model.safetensors").unlink()
    torch.save(model.state_dict(), "saved/pytorch_model.bin")
    server.absence_code = ""
    module, _ = export_source(hub.REPOSITORY, "--seq-len=4").load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)


def test_a_hub_that_stays_busy_is_named(export_source, server):
    server.busy_answers = [503] * 100
    assert "keeps answering HTTP 503" in export_source(hub.REPOSITORY).error()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_and_its_base_each_have_their_revision(export_source, save_model, server):
    settings = peft.LoraConfig(init_lora_weights=False)
    model = peft.get_peft_model(save_model("GPT2LMHeadModel", **GPT2), settings).eval()
    settings.base_model_name_or_path, settings.revision = hub.REPOSITORY, "old"
    model.save_pretrained("saved/tuned", save_embedding_layers=False)
    flags = ("--seq-len=4", "--revision=new", "--dependencies=used")
    module, metadata = export_source("someone/tuned", *flags).load()
    torch.testing.assert_close(module(IDS), model(IDS).logits)
    assert (metadata["name"], metadata["commit"]) == ("someone/tuned", loopback_hub.COMMIT)
    used = Path("used").read_text()
    assert "--tuned/refs/new\n" in used
    assert "--model/refs/old\n" in used
    assert "adapter_model.safetensors" in server.downloaded
