"""A tiny model with seeded weights for each of transformers' causal language models."""

import copy
import dataclasses

import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

CAUSAL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

BLOCKS = 4
POSITIONS = 128
VOCABULARY = 128
WIDTH = 32
WINDOW = 8

# These end the vocabulary, so a prompt of ids from 3 to 119 holds no special token.
IMAGE, IMAGE_START, IMAGE_END, VIDEO, AUDIO, AUDIO_START, AUDIO_END = range(121, VOCABULARY)


def _by_key(*rows):
    return {key: value for value, keys in rows for key in keys.split()}


# A config gets each of these that it has, unless it leaves that one at None.
_SIZES = _by_key(
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size audio_vocab_size"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len context_length"),
    (POSITIONS, "max_target_positions original_max_position_embeddings"),
    (BLOCKS, "num_hidden_layers n_layer n_layers num_layers num_blocks"),
    # The cache of a decoder without its encoder is sized by the encoder's depth.
    (BLOCKS, "decoder_layers num_decoder_layers encoder_layers num_encoder_layers"),
    (2, "depth conf_num_hidden_layers"),
    (WIDTH, "hidden_size d_model n_embd emb_dim embedding_dim embed_dim out_hidden_size"),
    (WIDTH, "backbone_hidden_size"),
    (16, "embedding_size input_embedding_size output_embedding_size"),
    (16, "pronunciation_embed_dim shape_embed_dim"),
    (48, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim d_inner dff"),
    (48, "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff feed_forward_size d_ff"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads num_encoder_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (8, "head_dim d_head dim_head d_kv kv_channels attention_head_size swa_head_dim"),
    (8, "query_pre_attn_scalar"),
    (4, "rotary_dim"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size"),
    (WINDOW, "attention_chunk_size keep_window_size"),
    # These size the experts.
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "moe_shared_expert_intermediate_size expert_ffn_hidden_size router_hidden_size"),
    (1, "n_group topk_group first_k_dense_replace num_dense_layers"),
    # These size latent attention and its sparse indexer.
    (16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    (8, "qk_nope_head_dim qk_rope_head_dim v_head_dim index_topk"),
    (8, "index_n_heads"),
    # These size linear attention and state spaces.
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (4, "linear_num_value_heads linear_num_heads"),
    (2, "linear_num_key_heads n_groups"),
    (8, "state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size"),
    (4, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_head_dim"),
    (8, "hidden_size_per_layer_input laurel_rank adapter_rank"),
    (0, "pad_token_id"),
    (1, "bos_token_id cls_token_id decoder_start_token_id"),
    (2, "eos_token_id sep_token_id"),
    (IMAGE, "image_token_id image_token_index"),
    (IMAGE_START, "boi_token_id boi_token_index vision_start_token_id"),
    (IMAGE_END, "eoi_token_id eoi_token_index vision_end_token_id"),
    (VIDEO, "video_token_id"),
    (AUDIO, "audio_token_id"),
    (AUDIO_START, "boa_token_id"),
    (AUDIO_END, "eoa_token_id eoa_token_index"),
    # With the usual small weights, a model repeats one token whatever its cache holds.
    (0.3, "initializer_range init_std"),
    (True, "is_decoder"),
    # These would make `generate` choose other tokens than the likeliest.
    (None, "forced_eos_token_id begin_suppress_tokens"),
    (0, "encoder_no_repeat_ngram_size"),
    # Random weights that are tied tend to predict the token they were just given.
    (False, "tie_word_embeddings"),
)

_WINDOWED = {"sliding_window": WINDOW}
_SLIDING = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
_HYBRID = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
_DENSE_FIRST = {"mlp_layer_types": ["dense"] + ["sparse"] * 3}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_LATENT = {"num_key_value_heads": 4}
_SHARED_KV = {
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
_COMPASS_ROPE = _MROPE | {"mrope_section": [1, 1, 2]}
_QWEN3_5 = _LINEAR | {"head_dim": 32, "rope_parameters": _MROPE}
_QWEN_TOWER = {"patch_size": 4, "num_position_embeddings": 16}
_PICTURE = {"image_size": 16, "patch_size": 4}
_BLT_LOCAL = {"num_hidden_layers": 1, "hidden_size_global": 2 * WIDTH}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
_ASSISTANT = {
    "model_type": "gemma4_text",
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}

# A dict under the name of a sub-config changes that sub-config.
_OVERRIDES = _by_key(
    (_WINDOWED, "doge mixtral phi3 phimoe starcoder2"),
    (_SLIDING, "cohere2 cwm exaone4 exaone_moe gemma3_text laguna mellum olmo3"),
    (_SLIDING | {"use_sliding_window": True}, "qwen2 qwen2_moe qwen3 smollm3"),
    (_LINEAR, "granitemoehybrid olmo_hybrid qwen3_next"),
    (_QWEN3_5, "qwen3_5_moe_text qwen3_5_text"),
    (_QWEN_TOWER, "qwen3_5_moe_vision qwen3_5_vision qwen4_exp_vision"),
    (_CONVOLVING, "lfm2 lfm2_moe"),
    (_LATENT, "axk1 axk2 deepseek_v3 deepseek_v32 glm4_moe_lite minicpm3 youtu"),
    (_SHARED_KV | {"global_head_dim": 16}, "gemma4_text gemma4_unified_text"),
    (_PICTURE, "clip_vision_model git_vision_model siglip_vision_model smolvlm_vision"),
    ({"head_dim": 8}, "hunyuan_v1_dense hunyuan_v1_moe"),
    # These need weights of another size for their tokens both to vary and to follow the prompt.
    ({"initializer_range": 0.02}, "apertus"),
    ({"initializer_range": 0.11}, "codegen electra rembert roberta-prelayernorm roformer"),
    ({"initializer_range": 0.15}, "bert bert-generation big_bird camembert ctrl data2vec-text"),
    ({"initializer_range": 0.15}, "ernie git roberta roc_bert xlm-roberta"),
    ({"initializer_range": 0.6}, "megatron-bert xlm-roberta-xl"),
    ({"init_std": 0.15}, "bart blenderbot-small mvp plbart prophetnet trocr"),
) | {
    "afmoe": _SLIDING | {"initializer_range": 0.2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {
        # The cache asks for this depth, which the config otherwise lacks.
        "num_hidden_layers": BLOCKS,
        "encoder_hash_byte_group_vocab": 64,
        "patcher_config": {"num_hidden_layers": 1},
        "encoder_config": _BLT_LOCAL,
        "decoder_config": _BLT_LOCAL,
        "global_config": {"hidden_size": 2 * WIDTH},
    },
    "cohere2_moe": _SLIDING | _DENSE_FIRST | {"prefix_dense_intermediate_size": 48},
    "cohere_compass_text": _SLIDING
    | {"rope_parameters": {"sliding_attention": _COMPASS_ROPE, "full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "deepseek_v2": _LATENT | _EXPERTS,
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "index_topk": 2,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
    },
    "dots1": _SLIDING | _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_audio": {"vocab_offset": AUDIO, "vocab_size": 3},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95] * 2 + [0.0] * 4},
    "gemma3n_vision": {"architecture": "test_resnet", "vocab_offset": IMAGE, "vocab_size": 4},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_unified_assistant": {"text_config": _ASSISTANT | {"model_type": "gemma4_unified_text"}},
    "gemma4_unified": {"vision_config": None, "audio_config": None},
    "glm_moe_dsa": _LATENT | {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "inkling_text": _HYBRID | _DENSE_FIRST,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR | _LATENT,
    "llama4_text": {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2},
    "llava": {"image_seq_length": 16},
    "longcat_flash": {"num_hidden_layers": 2 * BLOCKS, "zero_expert_num": 2},
    "mamba2": {"head_dim": 16},
    "minimax_m3_vl_text": _DENSE_FIRST
    | {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 2,
    },
    "ministral": _SLIDING | {"head_dim": 8},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]},
    "phi4_multimodal_audio": {
        "num_blocks": 2,
        "ext_pw_out_channel": WIDTH,
        "depthwise_separable_out_channel": WIDTH,
        "nemo_conv_channels": WIDTH,
    },
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_vision": _QWEN_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]},
    "qwen4_exp_text": _LINEAR
    | {
        "rope_parameters": _MROPE,
        "eos_token_id": 2,
        "hc_lowrank": 8,
        "ple_layer_ids": [3],
        "ngram_vocab_size_base": 64,
        "split_ngram_parts": 2,
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "attn_layers": ["local", "lsh"] * 2,
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 16],
        "hash_seed": 0,
        "initializer_range": 0.6,
    },
    "smolvlm": {"text_config": {"model_type": "llama"}},
    "t5": {"num_layers": 3, "decoder_start_token_id": 0, "initializer_factor": 8.0},
    "whisper": {"num_mel_bins": 16, "max_source_positions": 50},
    "xlm": {"causal": True, "mask_token_id": 5, "embed_init_std": 0.3},
    # A narrower model gets a cache whose states have the wrong shape.
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX", "initializer_range": 0.11},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": _WINDOWED | _HYBRID | {"num_experts_per_tok": 1, "initializer_range": 0.6},
}


def _settings(config_class, changes):
    """The arguments that make a `config_class` tiny, with those of its sub-configs."""
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    settings = {key: value for key, value in _SIZES.items() if defaults.get(key) is not None}
    overrides = _OVERRIDES.get(config_class.model_type, {})
    settings |= overrides | changes
    for key, part in config_class.sub_configs.items():
        if settings.get(key, {}) is None:
            continue
        own = overrides.get(key, {}) | changes.get(key, {})
        if "model_type" in own:
            part_class = transformers.CONFIG_MAPPING[own["model_type"]]
        elif part is transformers.AutoConfig:
            part_class = type(getattr(config_class(), key))
        else:
            part_class = part
        if part_class is not type(None):
            tower = {"num_hidden_layers": 2} if key.startswith(("vision", "audio")) else {}
            settings[key] = _settings(part_class, tower | own)
    return copy.deepcopy(settings)


def _config(model_type, changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_settings(config_class, changes))


def _fill_zeros(model):
    """Weights that start at zero, as Gemma 3's projector does, would hide what feeds them."""
    for name, weight in model.state_dict().items():
        if weight.is_meta or weight.any() or "bias" in name or "norm" in name:
            continue
        if weight.is_floating_point():
            weight.normal_(std=0.3)
        elif name.endswith("tid2eid"):
            # This table gives each token its experts in DeepSeek-V4.
            ranks = torch.rand(len(weight), model.config.n_routed_experts).argsort()
            weight.copy_(ranks[:, : weight.shape[1]])


def _seeded(auto_class, config):
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    _fill_zeros(model)
    # A random model may well predict the end of text, which would cut a comparison short.
    model.generation_config.eos_token_id = None
    return model


def build(model_type, **changes):
    """One of `CAUSAL_TYPES`. A dict given for a sub-config changes only the keys it has."""
    return _seeded(transformers.AutoModelForCausalLM, _config(model_type, changes))


def build_other(name):
    """A model with a vision tower or an encoder."""
    changes = {"encoder_layers": 2, "is_decoder": False}
    if name == "whisper":
        return _seeded(transformers.AutoModelForSpeechSeq2Seq, _config(name, changes))
    if name == "bart":
        changes["init_std"] = 0.11
        return _seeded(transformers.AutoModelForSeq2SeqLM, _config(name, changes))
    if name == "t5":
        return _seeded(transformers.AutoModelForSeq2SeqLM, _config(name, {"is_decoder": False}))
    return _seeded(transformers.AutoModelForImageTextToText, _config(name, {}))


def _tokenizer(**named):
    """Words `w3`, `w4` and so on. Each of `named` is a special token's text and id."""
    named |= {"pad_token": ("<pad>", 0), "bos_token": ("<s>", 1), "eos_token": ("</s>", 2)}
    special = {index: text for text, index in named.values()}
    words = {special.get(index, f"w{index}"): index for index in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w3"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = {name: text for name, (text, _) in named.items()}
    return transformers.TokenizersBackend(tokenizer_object=backend, **texts)


def _template(picture):
    return (
        "{% for message in messages %}"
        "{% if message.content is string %}{{ message.content }} {% else %}"
        "{% for part in message.content %}"
        "{% if part.type == 'image' %}" + picture + "{% else %}{{ part.text }}{% endif %}{{ ' ' }}"
        "{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}w4{% endif %}"
    )


def _qwen_processor(config):
    patch = config.vision_config.patch_size
    sizes = {"patch_size": patch, "size": {"shortest_edge": 16 * 16, "longest_edge": 32 * 32}}
    return transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**sizes),
        video_processor=transformers.Qwen3VLVideoProcessor(**sizes),
        tokenizer=_tokenizer(
            image_token=("<|image_pad|>", IMAGE),
            video_token=("<|video_pad|>", VIDEO),
            vision_start_token=("<|vision_start|>", IMAGE_START),
            vision_end_token=("<|vision_end|>", IMAGE_END),
        ),
        chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )


def _gemma3_processor(config):
    side = config.vision_config.image_size
    return transformers.Gemma3Processor(
        image_processor=transformers.Gemma3ImageProcessor(size={"height": side, "width": side}),
        tokenizer=_tokenizer(
            image_token=("<image_soft_token>", IMAGE),
            boi_token=("<start_of_image>", IMAGE_START),
            eoi_token=("<end_of_image>", IMAGE_END),
        ),
        image_seq_length=config.mm_tokens_per_image,
        chat_template=_template("<start_of_image>"),
    )


def _llava_processor(config):
    side = config.vision_config.image_size
    return transformers.LlavaProcessor(
        image_processor=transformers.CLIPImageProcessor(size=side, crop_size=side),
        tokenizer=_tokenizer(image_token=("<image>", IMAGE)),
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )


def _smolvlm_processor(config):
    """SmolVLM's own processor needs num2words. That of Idefics3 makes the same inputs."""
    tower = config.vision_config
    size = {"longest_edge": tower.image_size}
    return transformers.Idefics3Processor(
        image_processor=transformers.Idefics3ImageProcessor(
            size=size, max_image_size=size, do_image_splitting=False
        ),
        tokenizer=_tokenizer(
            image_token=("<image>", IMAGE),
            fake_image_token=("<fake_token_around_image>", IMAGE_START),
            global_image_token=("<global-img>", IMAGE_END),
            end_of_utterance_token=("<end_of_utterance>", VIDEO),
        ),
        image_seq_len=(tower.image_size // tower.patch_size // config.scale_factor) ** 2,
        chat_template=_template("<image>"),
    )


def _whisper_processor(config):
    """It hears one second, which is 100 frames and so the encoder's 50 positions."""
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=1)
    return transformers.WhisperProcessor(extractor, _tokenizer())


_PROCESSORS = {
    "gemma3": _gemma3_processor,
    "llava": _llava_processor,
    "qwen3_5": _qwen_processor,
    "qwen3_vl": _qwen_processor,
    "smolvlm": _smolvlm_processor,
    "whisper": _whisper_processor,
}


def save_with_processor(model, folder):
    """Saves the model and, if it sees or hears, a processor that makes its inputs."""
    model.save_pretrained(folder)
    if processor := _PROCESSORS.get(model.config.model_type):
        processor(model.config).save_pretrained(folder)
