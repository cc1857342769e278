"""Pipelines and single models of diffusers."""

import json
import sys
from pathlib import Path

import accelerate
import diffusers
import numpy as np
import pytest
import torch

from shardprof_export import dependencies, sources, weights
from shardprof_export.errors import ExportError, UsageError, recording_warnings
from shardprof_export.options import Options, Shape, read_shapes
from support import hub

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2, "in_channels": 4}
SQUARE = HEADS | {"sample_size": 8, "out_channels": 4}
JOINT = {"joint_attention_dim": 12, "axes_dims_rope": (2, 2, 4)}
UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 12,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}
CAPTIONS = {"cross_attention_dim": 16, "caption_channels": 12}
FAMILIES = {
    "dit": ("DiTTransformer2DModel", SQUARE | {"num_embeds_ada_norm": 10}),
    "pixart": (
        "PixArtTransformer2DModel",
        SQUARE
        | CAPTIONS
        | {"num_attention_heads": 3, "cross_attention_dim": 24, "use_additional_conditions": True},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        SQUARE
        | {"joint_attention_dim": 12, "caption_projection_dim": 16, "pooled_projection_dim": 6},
    ),
    "flux": (
        "FluxTransformer2DModel",
        HEADS
        | JOINT
        | {"num_single_layers": 2, "pooled_projection_dim": 6, "guidance_embeds": True},
    ),
    "sana": (
        "SanaTransformer2DModel",
        SQUARE | CAPTIONS | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8},
    ),
    "qwen": ("QwenImageTransformer2DModel", HEADS | JOINT | {"out_channels": 1}),
    "wan": ("WanTransformer3DModel", HEADS | {"out_channels": 4, "text_dim": 12, "ffn_dim": 16}),
    "unet": ("UNet2DConditionModel", UNET),
    "sdxl": (
        "UNet2DConditionModel",
        UNET
        | {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
        | {"projection_class_embeddings_input_dim": 20},
    ),
}
TEXT = "encoder_hidden_states"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def save(family, dtype=torch.float32, changes=None, **options):
    """Writes the pipeline `saved`, whose VAE shrinks pictures 32 times, and gives its denoiser."""
    class_name, config = FAMILIES[family]
    part = "unet" if "UNet" in class_name else "transformer"
    torch.manual_seed(1)
    model = getattr(diffusers, class_name)(**config | (changes or {})).eval().to(dtype)
    model.save_pretrained(f"saved/{part}", **options)
    parts = {part: ["diffusers", class_name], "vae": ["diffusers", "AutoencoderKL"]}
    write(
        "saved/model_index.json", {"_class_name": "Pipeline", "transformer": [None, None]} | parts
    )
    write("saved/vae/config.json", {"block_out_channels": [8] * 6})
    return model


def load(source="saved", **options):
    with recording_warnings(show=False):
        return sources.load(source, Options(**options))


def shapes(model):
    return {item.name: item.shape for item in model.inputs}


def edit_config(**changes):
    path = Path("saved/transformer/config.json")
    write(path, json.loads(path.read_text()) | changes)


@pytest.mark.parametrize(
    ("family", "latents", "others"),
    [
        ("dit", (4, 8, 8), "timestep class_labels"),
        ("pixart", (4, 8, 8), f"{TEXT} timestep encoder_attention_mask resolution aspect_ratio"),
        ("sd3", (4, 8, 8), f"{TEXT} pooled_projections timestep"),
        ("flux", (64, 4), f"{TEXT} pooled_projections timestep guidance"),
        ("sana", (4, 8, 8), f"{TEXT} timestep encoder_attention_mask"),
        ("qwen", (64, 4), f"{TEXT} encoder_hidden_states_mask timestep"),
        ("wan", (4, 1, 16, 16), f"timestep {TEXT}"),
        ("unet", (4, 8, 8), f"timestep {TEXT}"),
        ("sdxl", (4, 8, 8), f"timestep {TEXT} text_embeds time_ids"),
    ],
)
def test_each_family_is_traced_for_any_batch_size(export_source, family, latents, others):
    save(family)
    script, metadata = export_source("saved").load()
    assert "batch_size" not in metadata
    assert tuple(metadata["inputs"][0]["shape"]) == latents
    assert [item["name"] for item in metadata["inputs"][1:]] == others.split()
    model = load()
    batch = model.examples(5)
    with torch.no_grad():
        torch.testing.assert_close(script(*batch), model.run(*batch))


def test_flux_gets_the_positions_that_its_pipeline_gives():
    original = save("flux")
    model = load(image_size=(128, 192), seq_len=5)
    batch = model.examples(3)
    ids = torch.tensor([[0.0, row, column] for row in range(2) for column in range(3)])
    expected = original(*batch[:4], ids, torch.zeros(5, 3), batch[4]).sample
    torch.testing.assert_close(model.run(*batch), expected)


def test_the_image_size_follows_the_vae():
    save("sd3")
    for source in ("saved", "saved/transformer"):
        assert load(source, image_size=(128, 256)).inputs[0].shape == (4, 4, 8)
    with pytest.raises(ExportError, match="give --image-size multiples of 64"):
        load(image_size=(96, 256))
    Path("saved/transformer").rename("alone")
    with recording_warnings(show=False) as warnings:
        model = sources.load("alone", Options(image_size=(128, 256)))
    assert model.inputs[0].shape == (4, 16, 32)
    assert "comes with no VAE" in warnings[0]


def test_shapes_and_arrays_replace_the_defaults():
    save("qwen")
    model = load(shapes=(Shape((6, 4)), Shape((7, 12))))
    assert list(shapes(model).values()) == [(6, 4), (7, 12), (7,), ()]
    assert model.run(*model.examples(2)).shape == (2, 6, 4)

    save("unet")
    np.savez("in.npz", sample=np.ones((2, 4, 4, 4)), encoder_attention_mask=np.ones((2, 9), bool))
    model = load(shapes=read_shapes(Path("in.npz")), seq_len=9)
    assert list(shapes(model).values()) == [(4, 4, 4), (), (9, 12), (9,)]
    assert model.run(*model.examples(3)).shape == (3, 4, 4, 4)


@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"variant": "fp16"}, {"safe_serialization": False}, {"max_shard_size": "9KB"}]
)
def test_the_type_is_the_stored_one_unless_chosen(options, random_weights):
    save("wan", torch.float16, **options)
    for chosen, expected in ((None, torch.float16), (torch.bfloat16, torch.bfloat16)):
        model = load(dtype=chosen, random_weights=random_weights)
        assert model.module.proj_out.weight.dtype == model.inputs[0].dtype == expected
        assert model.module.scale_shift_table.dtype == torch.float32  # as diffusers keeps it


def test_large_weights_stay_in_their_file(monkeypatch):
    save("dit", changes={"attention_head_dim": 64})
    monkeypatch.setattr(weights, "HELD_BYTES", 1000)
    model = load()
    file = "transformer/diffusion_pytorch_model.safetensors"
    assert model.weights.are_stand_ins
    assert model.weights.files_of(model.module) == [file]
    listed = dependencies.listing(model).splitlines()
    assert {str(Path("saved", name).absolute()) for name in (file, "vae/config.json")} < {*listed}


def test_a_full_size_denoiser_needs_only_its_config():
    write("flux/config.json", {"_class_name": "FluxTransformer2DModel"})
    with pytest.raises(ExportError, match=r"has no diffusion_pytorch_model.*--random-weights"):
        load("flux")
    model = load("flux", random_weights=True, dtype=torch.bfloat16)
    assert sum(weight.numel() for weight in model.module.parameters()) > 11e9
    storages = {w.untyped_storage().data_ptr(): w.untyped_storage() for w in model.weights.sources}
    assert sum(storage.nbytes() for storage in storages.values()) < 500e6


@pytest.mark.usefixtures("server")
def test_only_the_denoiser_is_downloaded():
    original = save("dit")
    Path("saved/vae/diffusion_pytorch_model.safetensors").write_text("weights")
    load(hub.REPOSITORY, random_weights=True)
    assert not list(Path("hub").rglob("snapshots/**/*.safetensors"))
    model = load(hub.REPOSITORY)
    assert [p.parent.name for p in Path("hub").rglob("snapshots/**/*.safetensors")] == [
        "transformer"
    ]
    assert model.module.proj_out_2.weight.equal(original.proj_out_2.weight)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_layers": 3}, "lacks transformer_blocks.2"),
        ({"in_channels": 5}, "has the wrong shape for pos_embed.proj.weight"),
        ({"_class_name": "Mine"}, "is a Mine, which is no model of diffusers"),
        ({"auto_map": {"AutoModel": "mine.Mine"}}, "needs its own code"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "is quantised"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(export_source, changes, words):
    save("dit")
    edit_config(**changes)
    assert f"the transformer of saved {words}" in export_source("saved").error()


def test_a_pipeline_s_own_code_is_never_run(export_source):
    save("dit")
    Path("saved/transformer/mine.py").write_text("open('ran', 'w')")
    write("saved/model_index.json", {"transformer": ["mine", "DiTTransformer2DModel"]})
    assert "comes from the module mine" in export_source("saved", "--trust-remote-code").error()
    assert not Path("ran").exists()
    write("saved/model_index.json", {"prior": ["diffusers", "PriorTransformer"]})
    assert "neither a transformer nor a unet" in export_source("saved").error()


def test_an_input_that_cannot_be_worked_out_is_named(export_source):
    config = {"num_layers": 1, "num_attention_heads": 1, "embedding_dim": 8}
    write("prior/config.json", config | {"_class_name": "PriorTransformer"})
    line = export_source("prior", "--random-weights").error()
    assert "cannot work out hidden_states, proj_embedding of prior" in line
    assert "--inputs" in line

    save("unet", changes={"class_embed_type": "timestep"})
    assert "and those that it needs of class_labels," in export_source("saved").error()
    np.savez("in.npz", class_labels=np.ones(2, np.int64))
    export_source("saved", "--inputs=in.npz").load()


def test_flags_that_do_not_apply_and_a_missing_library(monkeypatch):
    save("dit")
    with pytest.raises(UsageError, match="saved does not generate text"):
        load(generation=True)
    with pytest.raises(ExportError, match="takes no tokens"):
        load(seq_len=4)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ExportError, match="pip install diffusers"):
        load()


def test_a_sharded_pipeline_gives_a_device_map_that_diffusers_takes(shardprof):
    original = save("flux", max_shard_size="40KB")
    flags = ["-b", 1, "-i", 3, "--warmup-passes", 1, "--no-trial"]
    shardprof.run("profile", "-m", "saved", "-o", "results.yml", *flags)
    assert len(shardprof.rows()) == 6
    plan = shardprof.run("plan", "results.yml", "--stages", 2, "--format", "device-map")
    device_map = json.loads(plan.stdout)
    assert {"transformer_blocks.1", "single_transformer_blocks.0"} < device_map.keys()

    loaded = type(original).from_pretrained("saved/transformer", device_map=device_map)
    # A disk stands in for a second device. It too holds weights apart, and needs the hooks.
    places = {name: "disk" if "single" in name else "cpu" for name in device_map}
    loaded = accelerate.dispatch_model(loaded, places, offload_dir="disk")
    batch = load(seq_len=5).examples(2)
    arguments = (*batch[:4], torch.zeros(64, 3), torch.zeros(5, 3), batch[4])
    with torch.no_grad():
        torch.testing.assert_close(loaded(*arguments).sample, original(*arguments).sample)
