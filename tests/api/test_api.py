"""The Python package, as a script or a notebook uses it."""

import html
import signal
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.jit._trace import trace

import shardprof as api
from support import decoders, tiny_models
from support.product import wait_until
from support.profiles import write_profile

QUICK = {"iterations": 2, "warmup": False, "threads": 1}


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 32), nn.Linear(32, 4))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, ids, scale=None, mask=None):
        return self.head(self.table(ids) * mask[..., None] * (scale or 1))


class GivesADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        y = self.body(x)
        return {"y": y, "z": y * 2}


def test_layers_for_a_pipe_give_a_dicts_tensors():
    model, x = GivesADict().eval(), torch.randn(2, 8)
    layers = api.plan(api.profile(model, x, **QUICK), stages=1).sequential()
    torch.testing.assert_close(layers(x), tuple(model(x).values()))


def test_later_layers_are_not_given_the_models_examples():
    results = api.profile(mlp(), torch.randn(2, 8), layer_start=3, **QUICK)
    assert [row.bytes_in for row in results.rows] == [2 * 16 * 4, 2 * 32 * 4]


def test_advice_on_wrong_examples_names_no_flag():
    with pytest.raises(api.Error, match="check the shapes and types of the given inputs"):
        api.profile(mlp(), torch.randn(2, 7), **QUICK)


def test_a_plan_is_refined_once_and_can_then_be_verified():
    plan = api.plan(api.profile(mlp(), torch.randn(2, 8), **QUICK), stages=1, refine=True)
    assert [row["refined"] for row in api.load(*plan.data["results"].values()).ranges] == [True]
    assert api.verify(plan, microbatches=2).outputs_match


def test_a_live_module_is_profiled_planned_and_verified():
    results = api.profile(mlp(), (torch.randn(3, 8),), batch_size=4, label={"rev": "b"}, **QUICK)
    assert [row["weights_bytes"] for row in results.rows] == [144 * 4, 0, 544 * 4, 132 * 4]
    assert results.rows[0].bytes_in == 4 * 8 * 4
    assert results.data["settings"]["labels"] == {"rev": "b"}
    assert results.data["settings"]["warmup_passes"] == 0
    assert api.load(results.path).rows == results.rows

    plan = api.plan(results, stages=2, partition=(1, 2, 3, 4))
    assert (len(plan.stages), plan.stages[-1].layer_end) == (2, 4)
    assert plan.format("pt").endswith(",4\n")
    run = api.verify(plan, microbatches=2, oversubscribe=True)
    assert run.outputs_match
    assert [s["layer_end"] for s in run.measured["stages"]] == [s.layer_end for s in plan.stages]


def test_the_module_and_the_random_numbers_are_left_as_they_were():
    model = mlp()
    model[0].requires_grad_(False).eval()
    example = torch.randn(2, 8)
    state = torch.get_rng_state()
    api.profile(model, example, **QUICK)
    assert [part.training for part in model] == [False, True, True, True]
    assert [weight.requires_grad for weight in model.parameters()] == [False] * 2 + [True] * 4
    assert torch.equal(torch.get_rng_state(), state)


def test_the_same_module_resumes_and_a_changed_one_does_not(shardprof):
    model, example = mlp(), torch.randn(2, 8)
    first = api.profile(model, example, results_yml="r.yml", layer_end=1, **QUICK)
    whole = api.profile(model, example, results_yml="r.yml", **QUICK)
    assert (len(whole.rows), whole.rows[0]) == (4, first.rows[0])
    assert "Sequential" in shardprof.run("cache").stdout

    model[1] = nn.Tanh()
    with pytest.raises(api.Error, match="model hash"):
        api.profile(model, example, results_yml="r.yml", **QUICK)
    assert api.verify(api.plan(whole, stages=1), microbatches=2).outputs_match


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_by_name_and_in_the_models_type(dtype):
    model = Masked().to(dtype)
    inputs = {"mask": torch.ones(2, 3, dtype=dtype), "ids": torch.tensor([[4, 0, 1], [2, 2, 3]])}
    results = api.profile(model, inputs, **QUICK)
    assert results.data["dtype"] == str(dtype)
    layers = api.plan(results, stages=1).sequential()
    torch.testing.assert_close(layers((inputs["ids"], inputs["mask"])), model(**inputs))


def test_a_model_by_name_or_as_a_file():
    named = api.profile("torch.nn:PReLU", shape_input=(3, 5), batch_size=2, **QUICK)
    assert named.rows[0].shape_in == [[3, 5]]

    model, example = mlp().eval(), torch.randn(2, 8)
    trace(model, example).save("model.pt")
    results = api.profile(model_file="model.pt", shape_input=8, **QUICK)
    layers = api.plan(results, stages=1).sequential()
    torch.testing.assert_close(layers(example), model(example))


def test_results_give_a_data_frame_and_draw_themselves(shardprof):
    write_profile(shardprof.results_path, [0.1, 0.3], model_name='<script>"toy"')
    results = api.load("results.yml")
    frame = results.to_dataframe()
    assert frame[["layer", "time"]].to_numpy().tolist() == [[1, 0.1], [2, 0.3]]
    page = html.unescape(results._repr_html_().split('"')[3])
    assert page == results.html()
    assert "<svg" in page
    assert '<script>"' not in page + api.plan(results, stages=2)._repr_html_()


def test_errors_are_the_commands_own(shardprof):
    write_profile(shardprof.results_path, [0.1, 0.3])
    with pytest.raises(api.Error) as raised:
        api.plan("results.yml", stages=2, memory="50MB")
    flags = ["--stages", 2, "--memory", "50MB"]
    assert f"error: {raised.value}" == shardprof.error("plan", "results.yml", *flags)
    with pytest.raises(api.UsageError, match="--stagse"):
        api.plan("results.yml", stagse=2)
    with pytest.raises(api.Error, match=r"absent\.yml"):
        api.load("absent.yml")


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (None, "needs example inputs"),
        ((), "no example inputs"),
        ((3,), "not a tensor"),
        ((torch.ones(2, 8),) * 2, "cannot be called with 2"),
        ((torch.ones(2, 7),), "shapes cannot be multiplied"),
    ],
)
def test_wrong_examples_are_explained(examples, message):
    with pytest.raises(api.Error, match=message):
        api.profile(mlp(), examples)


def test_an_interrupt_keeps_the_samples_and_leaves_no_process(shardprof):
    shardprof.save_layers(nn.Linear(64, 64))
    script = (
        f"import sys; sys.path = {sys.path!r}; import shardprof, signal;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # background jobs ignore it
        "shardprof.profile(model_file='layers', shape_input=64, iterations=10**6,"
        " results_yml='results.yml')"
    )
    python = shardprof.start_command([sys.executable, "-c", script])
    wait_until(shardprof.results_path.exists)
    python.send_signal(signal.SIGINT)  # as a notebook does, to its kernel alone
    assert "KeyboardInterrupt" in shardprof.finish(python, -signal.SIGINT).stderr
    wait_until(lambda: not shardprof.processes())
    assert not shardprof.rows()[1]["complete"]


@pytest.mark.gpu
def test_a_module_that_is_on_a_gpu_already():
    model = Masked().cuda()
    inputs = {"ids": torch.tensor([[4, 0, 1]]).cuda(), "mask": torch.ones(1, 3).cuda()}
    results = api.profile(model, inputs, device="cuda", **QUICK)
    assert results.rows[0].device_weights_bytes > 0
    assert api.verify(api.plan(results, stages=1), microbatches=2).outputs_match


class TakesADict(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(torch.compile(nn.Linear(4, 4)) for _ in range(3)))

    def forward(self, batch, *, shift):
        return self.blocks(batch["left"] @ batch["right"]) + shift


def test_a_dict_a_keyword_and_compiled_blocks():
    model = TakesADict()
    batch = {"left": torch.ones(2, 3, 5), "right": torch.ones(2, 5, 4)}
    rows = api.profile(model, (batch, torch.ones(2, 1, 1)), iterations=1).rows
    assert [row.name for row in rows][-2:] == ["blocks.1", "blocks.2"]
    assert "blocks.0._orig_mod.weight" in model.state_dict()


def test_a_live_decoder_is_planned_within_limits_and_generates():
    model = decoders.build("qwen3").train()
    results = api.profile(model, prompt=6, gen=5, **QUICK)
    assert model.training
    assert results.rows[1].kv_bytes_per_token == 2 * 2 * 16 * 4
    plan = api.plan(results, stages=1, users=2, max_tpot="1 min")
    assert plan.tokens_per_s == pytest.approx(2 / plan.tpot_s)
    assert plan.stages[0].kv_cache_bytes == 2 * 11 * 4 * results.rows[1].kv_bytes_per_token
    verdict = api.verify(plan, microbatches=2)
    assert len(verdict.data["tokens"]) == 2
    decoders.assert_same_tokens(model.eval(), verdict.data)


def test_a_live_model_that_no_trace_can_hold_is_measured_unless_it_was_changed():
    model = tiny_models.build("qwen3_5_text")
    results = api.profile(model, prompt=6, gen=3, **QUICK)
    assert results.data["settings"]["runtime"] == "eager"
    model.model.layers[0].mlp.act_fn = nn.Tanh()
    with pytest.raises(api.UsageError, match="give its name"):
        api.profile(model, prompt=6, gen=3, **QUICK)


def test_the_layers_of_a_named_model_run_with_its_weights(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=128,
        num_attention_heads=1,
        intermediate_size=128,
        num_hidden_layers=2,
        image_size=16,
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path / "vit")
    results = api.profile("./vit", batch_size=2, iterations=1, threads=1)
    plan = api.plan(results, stages=1, add="1")
    image = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(plan.sequential()(image), model(image).logits)
    assert api.verify(plan, microbatches=2, oversubscribe=True).original_matches

    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "vit")
    with pytest.raises(api.Error, match="this is not what was profiled"):
        plan.sequential()


def test_a_decoder_whose_code_has_changed_is_traced_again(monkeypatch):
    model = decoders.build("llama", num_hidden_layers=2)
    flags = {"prompt": 4, "gen": 4, "threads": 1, "iterations": 1}
    first, again = (api.profile(model, **flags).data["settings"] for _ in range(2))
    assert first["model_path"] == again["model_path"]
    monkeypatch.setattr(
        type(model.model.layers[0].mlp), "forward", lambda s, x: s.down_proj(s.up_proj(x))
    )
    plan = api.plan(api.profile(model, **flags), stages=1)
    decoders.assert_same_tokens(model, api.verify(plan, microbatches=2).data)


def test_the_layers_of_a_stage_that_recomputes_keep_only_their_inputs():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 4)) for _ in range(3))
    )
    batch = torch.randn(2, 4)
    results = api.profile(model, (batch,), train=True, iterations=1, at=["1", "2"])
    model(batch).sum().backward()
    for recompute, widest in (("never", 64), ("always", 4)):
        layers = api.plan(results, stages=1, recompute=recompute).sequential()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            output = layers(batch)
        output.sum().backward()
        assert max(tensor.size(-1) for tensor in saved if tensor.dim()) == widest
        for ours, theirs in zip(layers.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_module_takes_the_type_auto_and_a_device_in_any_case():
    results = api.profile(mlp(), (torch.ones(2, 8),), dtype="auto", device="CPU", **QUICK)
    assert (results.data["dtype"], results.data["settings"]["device"]) == ("torch.float32", "cpu")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return 2 * x


class Doubles(nn.Module):
    doubled = Doubled.apply

    def forward(self, x):
        return self.doubled(x)


def test_a_function_that_was_bound_earlier_runs_but_is_not_trained():
    model, example = nn.Sequential(nn.Linear(8, 8), Doubles()), torch.randn(2, 8)
    assert len(api.profile(model, example, **QUICK).rows) == 2
    with pytest.raises(api.Error, match=r"Doubled\.backward"):
        api.profile(model, example, train=True, **QUICK)


def test_a_decoder_that_checkpoints_its_blocks_is_not_trained():
    model = decoders.build("qwen3")
    model.gradient_checkpointing_enable()
    with pytest.raises(api.Error, match="a checkpoint of its own"):
        api.profile(model, torch.ones(2, 4, dtype=torch.int64), train=True, **QUICK)
