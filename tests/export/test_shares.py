"""The ranks' shares, against the whole model's logits. Threads stand in for the ranks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardprof_export.eager.ranks import LoneRank
from shardprof_export.eager.shares import Division
from shardprof_export.errors import UsageError
from support import tiny_models

IDS = torch.tensor([[5, 90, 41, 7, 110, 64]])


class ThreadRank(LoneRank):
    def __init__(self, rank, pieces, barrier):
        super().__init__(len(pieces))
        self.rank, self.pieces, self.barrier = rank, pieces, barrier

    def exchange(self, own):
        self.pieces[self.rank] = own
        self.barrier.wait(30)
        pieces = list(self.pieces)
        self.barrier.wait(30)
        return pieces

    def add_up(self, partial):
        return sum(self.exchange(partial))

    def gather(self, piece):
        return torch.cat(self.exchange(piece), -1)

    def holds(self, owners):
        return owners == self.rank


def share_of(whole, ranks):
    model = copy.deepcopy(whole)
    data = {weight: weight.data for weight in model.parameters()}
    division = Division("model", model, ranks)
    division.narrow()
    for weight, own in data.items():
        weight.data = division.share_of(weight, own)
    return model, division


@pytest.mark.parametrize(
    ("kind", "degree", "settings"),
    [
        ("llama", 2, {"attention_bias": True, "mlp_bias": True, "vocab_size": 127}),
        (
            "llama",
            4,
            {"tie_word_embeddings": True, "num_attention_heads": 4, "num_key_value_heads": 2},
        ),
        *(
            (kind, 2, {})
            for kind in (
                "qwen3_moe",
                "phi3",
                "gemma3_text",
                "qwen3_5_text",
                "deepseek_v3",
                "llama4_text",
            )
        ),
    ],
)
def test_the_ranks_together_give_the_logits_of_the_whole(kind, degree, settings):
    whole = tiny_models.build(kind, **settings).requires_grad_(False)
    for name, weight in whole.named_parameters():
        if name.endswith("proj.bias"):
            weight.normal_(std=0.1)
    pieces, barrier = [None] * degree, threading.Barrier(degree)
    models = [share_of(whole, ThreadRank(rank, pieces, barrier))[0] for rank in range(degree)]
    with ThreadPoolExecutor(degree) as pool:
        found = list(pool.map(lambda model: model(IDS).logits, models))
    for logits in found:
        torch.testing.assert_close(logits, whole(IDS).logits, rtol=1e-4, atol=1e-4)
    assert models[0].num_parameters() < 0.9 * whole.num_parameters()


def test_a_block_has_two_all_reduces_and_the_head_gathers_one_tokens_logits():
    whole = tiny_models.build("llama")
    model, division = share_of(whole, LoneRank(2))
    found = division.collectives_in(lambda: model(IDS, logits_to_keep=1), IDS.numel())
    added = {
        "kind": "all_reduce",
        "bytes": 4 * whole.config.hidden_size,
        "count": 1,
        "last_token": False,
    }
    assert [own for path, own in found.items() if path.startswith("model.layers.0.")] == [
        [added]
    ] * 2
    assert found["model.embed_tokens"] == [added]
    logits = {"kind": "all_gather", "bytes": 4 * whole.config.vocab_size, "last_token": True}
    assert found["lm_head"] == [added | logits]


@pytest.mark.parametrize(
    ("kind", "settings", "degree", "cause"),
    [
        (
            "llama",
            {"num_attention_heads": 4},
            3,
            "divide the 4 attention heads of model; these do: 1, 2, 4",
        ),
        (
            "llama",
            {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
            2,
            "the 3 heads of keys",
        ),
        ("llama", {"intermediate_size": 33}, 2, "the 33 features in model.layers.0.mlp.gate_proj"),
        ("gpt2", {}, 2, "has no plan for tensor parallelism"),
    ],
)
def test_a_model_that_cannot_be_divided_is_refused_with_the_cause(kind, settings, degree, cause):
    with pytest.raises(UsageError, match=cause):
        Division("model", tiny_models.build(kind, **settings), LoneRank(degree))
