"""Tiny LLaVAs with their processors, and pictures that they can learn to name."""

import random

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from support.families import LLAMA

COLOURS = ["red", "green", "blue"]
QUESTION = "What colour is it?"
# As LLaVA-1.5's does, it reads only parts and does not end an answer.
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role | upper }}: "
    "{% for part in turn.content if part.type == 'image' %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)
END_TOKEN, IMAGE_TOKEN = 2, 3
TILE, PATCH = 24, 8
CANVASES = [[24, 48], [48, 24], [48, 48], [72, 24]]
TOWER = dict(
    hidden_size=16,
    intermediate_size=40,
    num_hidden_layers=3,
    num_attention_heads=2,
    image_size=TILE,
    patch_size=PATCH,
)


def make_tokenizer(special=("<pad>", "<s>", "</s>", "<image>")):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    words.train_from_iterator(
        [f"USER: {QUESTION} ASSISTANT: {colour}" for colour in COLOURS], trainer
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def make_image_processor(kind, tower):
    square = {"height": TILE, "width": TILE}
    if kind == "llava" and tower == "siglip":
        return transformers.SiglipImageProcessorPil(size=square)
    sizes = dict(size={"shortest_edge": TILE}, crop_size=square)
    if kind == "llava":
        return transformers.CLIPImageProcessorPil(**sizes)
    return transformers.LlavaNextImageProcessorPil(**sizes, image_grid_pinpoints=CANVASES)


def save_disturbed(model, folder, dtype=torch.float32, **saving):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)


def make_llava(
    folder,
    kind="llava",
    tower="clip",
    language="llama",
    old_layout=True,
    text=None,
    vision=None,
    **changes,
):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    strategy = "default" if tower == "clip" else "full"
    config = AutoConfig.for_model(
        kind,
        text_config=LLAMA
        | dict(model_type=language, vocab_size=320, max_position_embeddings=256)
        | (text or {}),
        vision_config=TOWER | dict(model_type=f"{tower}_vision_model") | (vision or {}),
        image_token_index=IMAGE_TOKEN,
        vision_feature_select_strategy=strategy,
        **({"image_grid_pinpoints": CANVASES} if kind == "llava_next" else {}),
        **changes,
    )
    save_disturbed(
        AutoModelForImageTextToText.from_config(config), folder, save_original_format=old_layout
    )
    processor = transformers.LlavaProcessor if kind == "llava" else transformers.LlavaNextProcessor
    processor(
        make_image_processor(kind, tower),
        tokenizer,
        patch_size=PATCH,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=int(tower == "clip"),
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    return folder


def make_tower(folder, family="clip"):
    text = dict(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, intermediate_size=8)
    config = AutoConfig.for_model(family, vision_config=TOWER, text_config=text)
    save_disturbed(transformers.AutoModel.from_config(config), folder)
    make_image_processor("llava", family).save_pretrained(folder)
    return folder


def draw(path, colour, rng):
    """An ellipse on noise, of any proportions."""
    size = rng.randrange(20, 90), rng.randrange(20, 90)
    picture = Image.frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1]))
    ImageDraw.Draw(picture).ellipse((2, 2, size[0] - 3, size[1] - 3), fill=colour)
    picture.save(path)
    return str(path)


def naming_rows(folder, count, seed=0):
    """In LLaVA's own shape. Only its picture tells a row's answer."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        colour = COLOURS[index % len(COLOURS)]
        turns = [
            {"from": "human", "value": f"<image>\n{QUESTION}"},
            {"from": "gpt", "value": colour},
        ]
        rows.append(
            {"image": draw(folder / f"{seed}-{index}.png", colour, rng), "conversations": turns}
        )
    return rows


def pictures_and_answers(folder, counts, seed):
    """For each count, so many pictures and their colours, or four colours without any."""
    rng = random.Random(seed)
    for index, count in enumerate(counts):
        colours = rng.choices(COLOURS, k=count)
        paths = [
            draw(folder / f"{seed}-{index}-{n}.png", name, rng) for n, name in enumerate(colours)
        ]
        yield paths, " ".join(colours or rng.choices(COLOURS, k=4))


def token_rows(folder, model, counts, seed=0):
    """As the model's processor writes them, with those counts of images."""
    processor = transformers.AutoProcessor.from_pretrained(model)
    rng = random.Random(seed)
    rows = []
    for index, count in enumerate(counts):
        colours = rng.choices(COLOURS, k=count)
        paths = [
            draw(folder / f"{seed}-{index}-{n}.{rng.choice(['png', 'jpg', 'webp'])}", colour, rng)
            for n, colour in enumerate(colours)
        ]
        answer = " ".join(colours or rng.choices(COLOURS, k=4))
        text = f"USER: {'<image> ' * count}{QUESTION} ASSISTANT: {answer}</s>"
        images = [Image.open(path) for path in paths]
        [ids] = processor(text=[text], images=images or None)["input_ids"]
        rows.append(
            {
                "input_ids": ids,
                "labels": [-100 if token == IMAGE_TOKEN else token for token in ids],
                "images": paths,
            }
        )
    return rows
