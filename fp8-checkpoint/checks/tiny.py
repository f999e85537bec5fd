"""Builds a tiny model with random weights for any of transformers' architectures.

Widths are multiples of 128, so that no block of scales is partial. Every token goes to every
expert, so that rounding cannot change the routing.
"""

import copy
import inspect
import re
import warnings
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

Config = dict[str, Any]
WIDTH, VOCABULARY, EXPERTS, LAYERS = 128, 512, 4, 2
LARGEST = 40_000_000  # Parameters.
# The class that stands for a model type is that of the first of these tasks which it has.
TASKS = [
    "MODEL_FOR_MULTIMODAL_LM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "MODEL_FOR_MASKED_LM",
    "MODEL_FOR_TEXT_TO_WAVEFORM",
    "MODEL_FOR_CAUSAL_LM",
    "MODEL_FOR_CTC",
    "MODEL_FOR_IMAGE_CLASSIFICATION",
    "MODEL_FOR_OBJECT_DETECTION",
    "MODEL_FOR_PRETRAINING",
    "MODEL",
]
# The value for each integer setting whose whole name matches. The first match wins.
SIZES = {
    r".*(vocab_size|vocab_size_per_layer_input|ngram_vocab_size_base)": VOCABULARY,
    r"qk_(nope|rope)_head_dim": 64,
    r"qk_head_dim|index_head_dim": 128,
    r"(.*_)?(head_dim|d_head|dim_head|kv_channels)|d_kv|head_size": 64,
    r"rotary_dim": 32,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|linear_units|feed_?forward_(dim|size))"
    r"|d_ff|dff|d_inner|mlp_dim|dim_feedforward|moe_hidden_size|share_expert_dim": 2 * WIDTH,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|lora_rank|projection_dim)"
    r"|d_model|n_embd|dim|emb_dim|word_embed_proj_dim|hidden_size_(global|per_layer_input)"
    r"|lru_width|output_dim|vit_dim|codebook_dim|condition_dim": WIDTH,
    r"num_filters": 4,
    r"base_channels|upsample_initial_channel": 64,
    r"(.*_)?(heads|n_head)": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|num_experts_per_tok(en)?": EXPERTS,
    r"moe_(top)?k|top_k_experts": EXPERTS,
    r"n_groups?|topk_group|num_expert_group|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(d_state|state_size)|(mamba_)?chunk_size": 16,
}
DEPTH = r"(.*_)?(num_hidden_layers|num_layers|(en|de)coder_layers)|n_layers?|depth|layers"
# Settings that follow from the others, and are computed again if they are absent.
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config")
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
HYBRID = ["linear_attention", "full_attention"]
ROUTED = {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "n_shared_experts": 1}
GEMMA4_EXPERTS = {"num_experts": EXPERTS, "top_k_experts": EXPERTS, "moe_intermediate_size": 256}
ZAMBA = {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": WIDTH}
INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 64, "budget": 16, "compress_ratio": 4}
# What the rules above get wrong, and what the default config lacks, by model type.
OVERRIDES: dict[str, Config] = {
    "align_vision_model": {"depth_coefficient": 0.1, "width_coefficient": 0.25, "hidden_dim": 320},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": VOCABULARY},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "cohere_compass_text": ONE_HEAD
    | {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": ROUTED,
    "diffusion_gemma_text": GEMMA4_EXPERTS,
    "dory": {"num_hidden_layers": 6, "layer_types": None}
    | {f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")},
    "dots1": ROUTED,
    "dots3_note_text": {"layer_types": ["full_attention"] * 3},
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH, "adapter_out_dim": WIDTH},
    "dots3_note_audio_encoder": {"adapter_input_size": WIDTH, "adapter_output_size": WIDTH},
    "emu3": {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}},
    "ernie4_5_vl_moe_text": ONE_HEAD | {"moe_intermediate_size": [256, 256]},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 256, "mamba_d_head": 64},
    "florence_vision": {"embed_dim": [128] * 4},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": WIDTH, "intermediate_size": 32}},
    "gemma4_text": GEMMA4_EXPERTS | {"enable_moe_block": True},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hrm_text": {"num_hidden_layers": 16, "num_layers_per_stack": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 1},
    "layoutlmv3": {"coordinate_size": 24, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 768},
    "mamba2": {"num_heads": 4},
    "mimi": {"upsample_groups": WIDTH},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 96},
    "mistral4": {"head_dim": 128},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "nemotron": {"num_key_value_heads": 2},
    "perceiver": {"d_latents": WIDTH, "num_self_attends_per_block": LAYERS},
    "qwen2_5_omni": {"enable_audio_output": False},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 256},
    "qwen4_exp_text": {f"indexer_{key}": value for key, value in INDEXER.items()},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "step3p5": {"sliding_window": 16},
    "xlstm": {"num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]}
    | ZAMBA,
    "zamba2": {"mamba_headdim": 128, "hybrid_layer_ids": [2]} | ZAMBA,
}
for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral"):
    OVERRIDES[name] = {"head_dim": 64}
# Their rotary embeddings are cut into sections that need a head of 128.
for name in ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "paddleocr_vl", "glm4v_moe"):
    OVERRIDES[f"{name}_text"] = ONE_HEAD
for name in ("wav2vec2-bert", "wav2vec2-conformer"):
    OVERRIDES[name] = {"vocab_size": VOCABULARY}


def quiet_and_offline() -> None:
    """Some default configs would fetch a backbone or a kernel from the hub."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def classes(model_type: str) -> list[Any]:
    """Every class that an Auto class gives for this type, the most usual first."""
    mappings = [f"{task}_MAPPING_NAMES" for task in TASKS]
    mappings += [name for name in vars(modeling_auto) if re.fullmatch("MODEL_.*_NAMES", name)]
    names: list[str] = []
    for mapping in mappings:
        found = getattr(modeling_auto, mapping).get(model_type, ())
        names += [found] if isinstance(found, str) else found
    return [kind for name in dict.fromkeys(names) if (kind := getattr(transformers, name, None))]


def model_types() -> list[str]:
    mappings = [v for k, v in vars(modeling_auto).items() if re.fullmatch("MODEL_.*_NAMES", k)]
    return sorted({model_type for mapping in mappings for model_type in mapping})


def shrink(config: Config) -> Config:
    depths = (v for k, v in config.items() if type(v) is int and re.fullmatch(DEPTH, str(k)))
    depth = config.get("num_hidden_layers") or next(depths, None)
    lists = {k: v for k, v in config.items() if isinstance(v, list) and 2 < len(v) == depth}
    # One layer of each kind stays.
    kinds = [v for v in lists.values() if isinstance(v[0], str)]
    rows = list(zip(*kinds, strict=True))
    kept = sorted({0, 1, *map(rows.index, rows)}) if depth != 1 else [0]
    small = {key: value for key, value in config.items() if key not in DERIVED}
    for key, value in list(small.items()):
        if not isinstance(key, str):
            continue
        if isinstance(value, dict):
            small[key] = shrink(value)
        elif key in lists:
            small[key] = [value[index] for index in kept]
            small[key] = [shrink({key: item})[key] for item in small[key]]
        elif key in ("depths", "stage_num_blocks") and isinstance(value, list | tuple):
            small[key] = [min(count, LAYERS) for count in value]
        elif key == "mrope_section" and sum(value) > 32:
            small[key] = [8, 12, 12]
        elif re.search(r"(token_id|token_index|_idx)$", key) and isinstance(value, int | list):
            ids = [min(n, n % VOCABULARY) for n in (value if isinstance(value, list) else [value])]
            small[key] = ids if isinstance(value, list) else ids[0]
        elif key in ("initializer_range", "init_std") and value:
            small[key] = min(value, 0.02)
        elif type(value) is int and value > 0:
            if re.fullmatch(DEPTH, key):
                small[key] = len(kept) if value == depth else min(value, LAYERS)
            else:
                sizes = (size for name, size in SIZES.items() if re.fullmatch(name, key))
                small[key] = min(value, next(sizes, value))
    if "mamba_n_heads" in small or "mamba_num_heads" in small:
        small |= {key: 4 for key in ("mamba_n_heads", "mamba_num_heads") if key in small}
    return small | copy.deepcopy(OVERRIDES.get(str(config.get("model_type")), {}))


def config(model_type: str) -> Any:
    kind = CONFIG_MAPPING[model_type]
    return kind.from_dict(shrink(kind().to_dict()))


def parts(settings: Any) -> list[Any]:
    """A config, and all that are nested in it."""
    nested = [v for v in vars(settings).values() if isinstance(v, transformers.PreTrainedConfig)]
    return [settings, *(part for child in nested for part in parts(child))]


def skeleton(kind: Any, settings: Any) -> Any:
    """A model with no memory behind its weights."""
    with torch.device("meta"):
        return kind(copy.deepcopy(settings))


def takes_text(kind: Any) -> bool:
    names = inspect.signature(kind.forward).parameters
    # The omni models have no `forward`, and take their text in `generate`.
    return "input_ids" in names or kind.forward is torch.nn.Module.forward


def build(model_type: str) -> Any:
    kind, settings = classes(model_type)[0], config(model_type)
    size = sum(weight.numel() for weight in skeleton(kind, settings).parameters())
    if size > LARGEST:
        raise MemoryError(f"it would have {size} parameters")
    torch.manual_seed(0)
    return kind(settings).eval()


def example_inputs(model: Any) -> list[Config]:
    """Inputs to try, those that reach the most of the model first."""
    torch.manual_seed(0)
    settings, tokens = model.config, torch.arange(3, 19)[None]
    vision = getattr(settings, "vision_config", None) or getattr(settings, "encoder", settings)
    side = getattr(vision, "image_size", None) or 64
    sides = [side, side] if isinstance(side, int) else list(side)[-2:]
    audio = getattr(settings, "encoder_config", settings)
    bins, frames = getattr(audio, "num_mel_bins", 80), getattr(audio, "max_source_positions", 32)
    text: Config = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    image = {"pixel_values": torch.randn(1, 3, *sides)} if len(sides) == 2 else {}
    sounds = [
        {"input_features": torch.randn(1, bins, 2 * frames)},
        {"input_features": torch.randn(1, 64, bins)},
        {"input_values": torch.randn(1, 4000)},
    ]
    names = inspect.signature(model.forward).parameters
    decoder: Config = {"decoder_input_ids": tokens} if "decoder_input_ids" in names else {}
    decoder |= {"use_cache": False} if "use_cache" in names else {}
    boxes = {"bbox": torch.zeros(1, 16, 4, dtype=torch.long)}
    choices = [text, {"input_ids": tokens}, text | image, text | boxes, image, *sounds]
    return [inputs | decoder for inputs in choices if inputs and next(iter(inputs)) in names]


def run(model: Any, inputs: Config) -> torch.Tensor:
    """The logits, or else the first floating-point output."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = model(**copy.deepcopy(inputs))
    if isinstance(outputs, dict):
        outputs = [
            outputs.get("logits"),
            outputs.get("text_embeds"),
            outputs.get("pitch_outputs"),
            *outputs.values(),
        ]
    return next(x for x in outputs if isinstance(x, torch.Tensor) and x.is_floating_point())


def working_inputs(model: Any) -> Config:
    """Raises the first failure if the model runs on none of the examples."""
    failures: list[Exception] = []
    for inputs in example_inputs(model):
        try:
            if not run(model, inputs).isnan().any():
                return inputs
        except Exception as error:
            failures.append(error)
    raise failures[0] if failures else ValueError("no example input gives numbers")
