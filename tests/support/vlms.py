"""Tiny vision-language models with their real processors, and chats as those write them."""

import copy
import functools
import importlib
import json
import sys

import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from support.families import GEMMA3, GEMMA4_LARGE, GEMMA4_SHARING, LLAMA, QWEN3_5, QWEN3_5_MOE
from support.llava import COLOURS, QUESTION, pictures_and_answers

END, IMAGE, START, STOP = 2, 3, 4, 5
TEXT = dict(vocab_size=384, max_position_embeddings=1024, eos_token_id=END)
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}{{ turn.role + '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '</s>' }}{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
)
SIGLIP = dict(
    hidden_size=16,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=2,
    image_size=24,
    patch_size=4,
)
QWEN_TOWER = dict(depth=3, hidden_size=32, intermediate_size=40, num_heads=2, patch_size=4)
QWEN_IDS = dict(image_token_id=IMAGE, vision_start_token_id=START, vision_end_token_id=STOP)
GEMMA_IDS = dict(image_token_id=IMAGE, boi_token_id=START, eoi_token_id=STOP)
GEMMA4_TOWER = dict(
    hidden_size=16,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    patch_size=2,
    pooling_kernel_size=2,
    position_embedding_size=64,
)


def rope(**settings):
    return dict(rope_parameters=dict(rope_type="default", rope_theta=100.0, **settings))


def qwen3_tower(width=32, **changes):
    return dict(QWEN_TOWER, out_hidden_size=width, num_position_embeddings=25, **changes)


# Gemma's windows of 6 are shorter than its images. Those of 80 are longer, and yet cut some rows.
CONFIGS = {
    "qwen2_5_vl": dict(
        QWEN_IDS,
        text_config=LLAMA | rope(mrope_section=[1, 1, 2]),
        vision_config=dict(
            QWEN_TOWER, out_hidden_size=32, window_size=16, fullatt_block_indexes=[1]
        ),
    ),
    "qwen3_vl": dict(
        QWEN_IDS,
        text_config=LLAMA | rope(mrope_section=[4, 2, 2]) | dict(head_dim=16, num_hidden_layers=3),
        vision_config=qwen3_tower(deepstack_visual_indexes=[0, 1]),
    ),
    "qwen3_5": dict(QWEN_IDS, text_config=QWEN3_5, vision_config=qwen3_tower()),
    "qwen3_5_moe": dict(QWEN_IDS, text_config=QWEN3_5_MOE, vision_config=qwen3_tower(64)),
    "gemma3": dict(GEMMA_IDS, text_config=GEMMA3, vision_config=SIGLIP, mm_tokens_per_image=9),
    "gemma4": dict(
        GEMMA_IDS,
        text_config=GEMMA4_SHARING
        | dict(
            vocab_size_per_layer_input=384, use_bidirectional_attention="vision", sliding_window=80
        ),
        vision_config=dict(GEMMA4_TOWER, use_clipped_linears=True, standardize=True),
    ),
    "gemma4_unified": dict(
        GEMMA_IDS,
        text_config=GEMMA4_LARGE,
        vision_config=dict(
            patch_size=2,
            pooling_kernel_size=2,
            mm_embed_dim=16,
            mm_posemb_size=32,
            output_proj_dims=16,
        ),
    ),
    "idefics3": dict(image_token_id=IMAGE, text_config=LLAMA, vision_config=SIGLIP, scale_factor=3),
    "smolvlm": dict(image_token_id=IMAGE, text_config=LLAMA, vision_config=SIGLIP, scale_factor=2),
}


def each_vlm(*in_ci):
    """Parametrises a test over all of them. The others than these run with --long."""
    cases = [
        pytest.param(name, marks=[] if name in in_ci else pytest.mark.long) for name in CONFIGS
    ]
    return pytest.mark.parametrize("family", cases)


def make_tokenizer(family):
    if family.startswith("qwen"):
        own = dict(image_token="<|image_pad|>", start="<|vision_start|>", stop="<|vision_end|>")
    elif family.startswith("gemma"):
        own = dict(image_token="<|image|>", boi_token="<|image>", eoi_token="<image|>")
        own |= dict(audio_token="<|audio|>", boa_token="<|audio>", eoa_token="<audio|>")
    else:
        own = dict(image_token="<image>", fake_image_token="<fake_token_around_image>")
        own |= dict(global_image_token="<global-img>", end_of_utterance_token="<end_of_utterance>")
    words = Tokenizer(models.BPE())
    # Line feeds merge across the edge of an image's text, as in the real ones.
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "</s>", *own.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator(
        [f"user {QUESTION} assistant\n{colour}\n\n\n" for colour in COLOURS], trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=own,
    )


def part(family, module, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.{module}_{family}"), name)


def image_processor_class(family):
    """Those on Pillow. Gemma 4 Unified has none, and is Gemma 4's with larger patches."""
    owner, name = {
        "gemma3": ("gemma3", "Gemma3"),
        "gemma4": ("gemma4", "Gemma4"),
        "gemma4_unified": ("gemma4", "Gemma4"),
        "idefics3": ("idefics3", "Idefics3"),
        "smolvlm": ("smolvlm", "SmolVLM"),
    }.get(family, ("qwen2_vl", "Qwen2VL"))
    return part(owner, "image_processing_pil", name + "ImageProcessorPil")


def image_settings(family):
    if family.startswith("qwen"):
        return dict(patch_size=4, size=dict(shortest_edge=16 * 16, longest_edge=48 * 48))
    if family == "gemma3":
        return dict(size=dict(height=24, width=24))
    if family.startswith("gemma4"):
        return dict(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    return dict(size=dict(longest_edge=40), max_image_size=dict(longest_edge=24))


@functools.cache
def processor_of(folder):
    """The family's own, but without its parts for video and sound, which need torchvision."""
    config = AutoConfig.from_pretrained(folder)
    family = config.model_type
    owner, name = {
        "qwen2_5_vl": ("qwen2_5_vl", "Qwen2_5_VL"),
        "gemma3": ("gemma3", "Gemma3"),
        "gemma4": ("gemma4", "Gemma4"),
        "gemma4_unified": ("gemma4", "Gemma4"),
        "idefics3": ("idefics3", "Idefics3"),
        "smolvlm": ("idefics3", "Idefics3"),
    }.get(family, ("qwen3_vl", "Qwen3VL"))

    # Gemma 4's processor imports one function from there, which the module on Pillow has too.
    on_pillow = sys.modules[image_processor_class("gemma4").__module__]
    sys.modules.setdefault(on_pillow.__name__.replace("_pil", ""), on_pillow)

    class Processor(part(owner, "processing", name + "Processor")):
        def check_argument_for_proper_class(self, *_):
            pass

    images = image_processor_class(family).from_pretrained(folder)
    parts = dict(
        image_processor=images, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)
    )
    if family == "gemma4_unified":
        images.patch_size, images.pooling_kernel_size = (
            images.patch_size * images.pooling_kernel_size,
            1,
        )
    if owner == "gemma4":
        parts |= dict(feature_extractor=None, video_processor=None)
    elif owner == "gemma3":
        parts["image_seq_length"] = config.mm_tokens_per_image
    elif owner == "idefics3":
        tower = config.vision_config
        parts["image_seq_len"] = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
    older = folder / "chat_template.json"
    template = json.loads(older.read_text())["chat_template"] if older.exists() else None
    return Processor(**parts, chat_template=template or parts["tokenizer"].chat_template)


@torch.no_grad()
def disturb(model):
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor -= 4
        elif "gemma4" in model.config.model_type and name.endswith(
            ("q_norm.weight", "k_norm.weight")
        ):
            tensor *= 0.4
        elif name.endswith(("std_bias", "std_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("position_embedding_table"):
            tensor -= 1
        elif name.endswith(("put_min", "put_max")):
            # The first block's parts clip their one input alike, and the second's do not.
            bound = 1.5 if ".0." in name else 1 + torch.rand(()).item()
            tensor.fill_(bound if name.endswith("max") else -bound)


def make_vlm(folder, family, text=None, vision=None, **changes):
    torch.manual_seed(0)
    settings = copy.deepcopy(CONFIGS[family]) | changes
    settings["text_config"] |= TEXT | (text or {})
    settings["vision_config"] |= vision or {}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **settings))
    disturb(model)
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(family)
    start, image, stop = tokenizer.convert_ids_to_tokens([START, IMAGE, STOP])
    mark = (
        start + image + stop
        if family.startswith("qwen")
        else start
        if family == "gemma3"
        else image
    )
    tokenizer.chat_template = TEMPLATE.replace("MARK", mark)
    tokenizer.save_pretrained(folder)
    image_processor_class(family)(**image_settings(family)).save_pretrained(folder)
    return folder


def asking(paths, question=QUESTION):
    """A message with text between its first two images."""
    parts = [{"type": "image"} for _ in paths]
    parts.insert(1, {"type": "text", "text": question})
    return {"role": "user", "content": parts}


def inputs_for(model, messages, paths, **options):
    processor = processor_of(model)
    text = processor.apply_chat_template(messages, **options)
    images = [[Image.open(path).convert("RGB") for path in paths]] if paths else None
    inputs = processor(text=[text], images=images, return_tensors="pt", add_special_tokens=False)
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def as_row(model, question, answer, paths):
    """For the oracle, with what a user would give Hone under `typed`."""
    messages = [question, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
    inputs = dict(inputs_for(model, messages, paths))
    ids = inputs.pop("input_ids")[0].tolist()
    asked = inputs_for(model, [question], paths, add_generation_prompt=True)["input_ids"].shape[1]
    inputs.pop("attention_mask")
    return dict(
        input_ids=ids,
        labels=[-100] * asked + ids[asked:],
        tensors=inputs,
        typed=dict(messages=messages, images=paths),
    )


def chat_rows(folder, model, counts, seed=0):
    """With those counts of images, of mixed sizes."""
    return [
        as_row(model, asking(paths), answer, paths)
        for paths, answer in pictures_and_answers(folder, counts, seed)
    ]


def as_pixels(processed):
    """What an image processor made of one image, as [tiles, height, width, 3]."""
    values = processed["pixel_values"]
    if "image_grid_thw" in processed:
        _, rows, columns = processed["image_grid_thw"][0].tolist()
        squares = values.view(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[:, :, :, :, :, 0]
        return squares.permute(0, 2, 5, 1, 3, 6, 4)
    if "image_position_ids" in processed:
        columns, rows = (processed["image_position_ids"][0].amax(0) + 1).tolist()
        return values[0, : rows * columns].view(rows, columns, 2, 2, 3).transpose(1, 2)
    return values.movedim(-3, -1)
