"""Small models that see, with random weights, and rows with pictures of mixed sizes for them."""

import json
import random
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file
from service import Keys
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "cambrian")
SPECIAL = ["<pad>", "<s>", "</s>", "<img>", "<boi>", "<eoi>"]
WORDS = [f"w{number}" for number in range(122)]


def text_config(width: int) -> Keys:
    sizes = dict(hidden_size=width, intermediate_size=2 * width, num_hidden_layers=2)
    heads = dict(num_attention_heads=2, num_key_value_heads=1)
    return sizes | heads | dict(vocab_size=len(SPECIAL + WORDS), eos_token_id=2)


def describe(family: str, width: int) -> tuple[Keys, Keys]:
    """Its config, and the settings of its image processor."""
    text, tower = text_config(width), dict(hidden_size=width, intermediate_size=2 * width)
    if family.startswith("qwen"):
        pairs = width // 4
        text["rope_parameters"] = dict(
            rope_type="default", rope_theta=1e4, mrope_section=[pairs // 2, pairs // 4, pairs // 4]
        )
        tower |= dict(depth=2, num_heads=2, patch_size=14, out_hidden_size=width)
        own: Keys = dict(fullatt_block_indexes=[1], deepstack_visual_indexes=[0])
        ids = dict(image_token_id=3, vision_start_token_id=4, vision_end_token_id=5)
        config = dict(text_config=text | dict(head_dim=width // 2), vision_config=tower | own)
        return config | ids, dict(patch_size=14)
    # Gemma 3's image fits in the window, and Gemma 4's is longer.
    text |= dict(
        head_dim=width // 2, sliding_window=24, layer_types=["sliding_attention", "full_attention"]
    )
    tower |= dict(num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    ids = dict(image_token_id=3, boi_token_id=4, eoi_token_id=5)
    if family == "gemma3":
        config = dict(text_config=text, vision_config=tower | dict(image_size=64))
        return config | ids | dict(mm_tokens_per_image=16), dict(size=64)
    text |= dict(
        use_bidirectional_attention="vision", global_head_dim=width, hidden_size_per_layer_input=0
    )
    own = dict(
        num_key_value_heads=2,
        head_dim=width // 2,
        use_clipped_linears=True,
        pooling_kernel_size=2,
        position_embedding_size=64,
    )
    config = dict(text_config=text, vision_config=tower | own)
    return config | ids, dict(patch_size=8, pooling_kernel_size=2, max_soft_tokens=70)


def write_convnext(folder: Path, width: int) -> None:
    shapes = {"stem.0": [width, 3, 4, 4], "stem.1": [width]}
    for stage in range(4):
        block = f"stages.{stage}.blocks.0"
        shapes |= {f"{block}.conv_dw": [width, 1, 7, 7], f"{block}.norm": [width]}
        shapes |= {f"{block}.mlp.fc1": [4 * width, width], f"{block}.mlp.fc2": [width, 4 * width]}
        if stage > 0:
            shapes[f"stages.{stage}.downsample.0"] = [width]
            shapes[f"stages.{stage}.downsample.1"] = [width, width, 2, 2]
    weights = {f"stages.{stage}.blocks.0.gamma": torch.ones(width) for stage in range(4)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = 0.05 * torch.randn(shape) + (len(shape) == 1)
        weights[f"{name}.bias"] = torch.zeros(shape[0])
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    config = {
        "architecture": "convnext_tiny",
        "model_args": {"depths": 4 * [1], "dims": 4 * [width]},
        "pretrained_cfg": {"input_size": [3, 64, 64]},
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_model(model: Path, family: str, width: int) -> None:
    torch.manual_seed(0)
    if family == "cambrian":
        language = AutoConfig.for_model("llama", **text_config(width))
        AutoModelForCausalLM.from_config(language).save_pretrained(model)
        dino = AutoConfig.for_model(
            "dinov2", hidden_size=width, num_attention_heads=2, num_hidden_layers=1, image_size=70
        )
        AutoModel.from_config(dino).save_pretrained(model / "dinov2")
        (model / "dinov2" / "preprocessor_config.json").write_text('{"do_normalize": true}')
        write_convnext(model / "convnext", width // 2)
    else:
        settings, pixels = describe(family, width)
        config = AutoConfig.for_model(family, **settings)
        AutoModelForImageTextToText.from_config(config).save_pretrained(model)
        (model / "preprocessor_config.json").write_text(json.dumps(pixels))
    words = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(SPECIAL + WORDS)}, "<pad>")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(model)


def write_image_job(folder: Path, family: str, width: int) -> Keys:
    """Each step has rows of one, two and no images, and trains the towers."""
    model = folder / family
    if not model.exists():
        write_model(model, family, width)
    draw = random.Random(0)
    rows = []
    for number, count in enumerate(4 * [1, 2, 0]):
        paths = [str(folder / f"{number}-{index}.png") for index in range(count)]
        for path in paths:
            size = draw.randrange(90, 200), draw.randrange(90, 200)
            Image.frombytes("RGB", (8, 8), draw.randbytes(3 * 64)).resize(size).save(path)
        prompt, completion = (" " + " ".join(draw.choices(WORDS, k=20)) for _ in range(2))
        rows.append({"images": paths, "prompt": prompt, "completion": completion})
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys: Keys = {
        "model": model,
        "train_file": file,
        "per_device_train_batch_size": 3,
        "max_steps": 4,
    }
    keys |= {"method": "sft", "freeze_vision_tower": False, "train_sampling_strategy": "sequential"}
    if family == "cambrian":
        keys |= {
            "vision_tower_aux_list": f"{model / 'dinov2'},{model / 'convnext'}",
            "vision_tower_aux_token_len_list": "16,256",
            "image_token_len": 16,
            "vision_hidden_size": width,
            "connector_only": False,
            "num_of_vision_sampler_layers": 1,
            "start_of_vision_sampler_layers": 0,
        }
    return keys | {"logging_steps": 1, "save_strategy": "no"}
