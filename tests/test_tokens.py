"""Text becomes the tokens that transformers makes of it, within `max_length`."""

import json
import random
from itertools import pairwise

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, GenerationConfig

from support.chats import CHAT, TEMPLATES, learnt, write_config
from support.families import WITH_TOWER, of_text_model
from support.hub import REPOSITORY, Hub
from support.llava import make_llava, make_tower
from support.models import DISTILGPT2, SMOLLM, copy_pretrained, edit_json, make_model, pretrained
from support.programs import generate, hone, refusal, train, write_rows
from support.vocabularies import ROWS, TEXTS, save_tokenizer

T5 = "google-t5/t5-small"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
AWKWARD = [
    "plain words",
    "  two  spaces\n\n\tand a tab ",
    "naïve café 世界 🙂‍↕️ 12345",
    "it's <s>a</s> b",
    "e\u0301 \ufb01 \uff21 \u2460 \u00a0\u3000\u200b\ufeff \u202eשלום\u202c",
    "\u0085\u2028 İß 𝕏 \U0010ffff",
    "\r\ncontrol \x00\x01\x7f\ufffd characters▁\r",
]


def test_a_token_that_spans_prompt_and_completion_is_learnt(examples_of):
    tokenizer = AutoTokenizer.from_pretrained(pretrained(DISTILGPT2))
    rows = [{"prompt": "Answer: ", "completion": "hi"}]
    (example,) = examples_of(DISTILGPT2, rows)
    assert example["input_ids"] == tokenizer.encode("Answer: hi<|endoftext|>")
    assert learnt(tokenizer, example) == [" hi<|endoftext|>"]
    (example,) = examples_of(DISTILGPT2, rows, completion_only_loss=False)
    assert example["labels"] == example["input_ids"]


def write_sentencepiece_tokenizer(folder, *added):
    """In the form that Llama 2's repository has, which transformers 5 does not use as it stands."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    named = ["<unk>", "<s>", "</s>", *added]
    special = [*named, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(
        AWKWARD[:2] * 3, trainers.BpeTrainer(special_tokens=special, show_progress=False)
    )
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(4)
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = stored["added_tokens"][: len(named)]
    (folder / "tokenizer.json").write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("family", "source", "config"),
    [
        ("llama", SMOLLM, {"tokenizer_class": "GPT2Tokenizer"}),
        (
            "llama",
            SMOLLM,
            {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
        ),
        (
            "qwen2",
            SMOLLM,
            {"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["<s>"]},
        ),
        (
            "qwen3",
            SMOLLM,
            {"added_tokens_decoder": {"49152": {"content": "</s>", "special": True}}},
        ),
        ("gpt2", "vocab.json", {"add_prefix_space": True}),
        ("llama", "sentencepiece", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", "sentencepiece", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("mistral", "sentencepiece", {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}),
        ("phi3", "sentencepiece", {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}),
        ("olmo2", SMOLLM, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|im_end|>"}),
        ("llama", T5, {"tokenizer_class": "T5Tokenizer"}),
        ("llama", T5, {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}),
        ("llama", XLM_ROBERTA, {"tokenizer_class": "XLMRobertaTokenizer"}),
    ],
)
def test_text_has_autotokenizers_ids_and_an_end(tmp_path, examples_of, family, source, config):
    model = tmp_path / "model"
    model.mkdir()
    write_config(model, family)
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    if source == "sentencepiece":
        write_sentencepiece_tokenizer(model)
    elif source == "vocab.json":
        copy_pretrained(DISTILGPT2, model, "vocab.json", "merges.txt")
    else:
        copy_pretrained(source, model, "tokenizer.json")

    tokenizer = AutoTokenizer.from_pretrained(model)
    examples = examples_of(model, [{"text": text} for text in AWKWARD])
    end = [] if tokenizer.encode("a")[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
    assert [example["input_ids"] for example in examples] == [
        tokenizer.encode(text) + end for text in AWKWARD
    ]
    assert all(example["labels"][1:] == example["input_ids"][1:] for example in examples)


@pytest.mark.parametrize(
    "family",
    [
        *("gemma2", "gemma3_text", "gemma4_text", "olmo3", "smollm3", "granite"),
        *("granitemoehybrid", "ministral", "ministral3", "mixtral", "qwen3_moe", "gpt_oss"),
        *("qwen3_5_text", "qwen3_5_moe_text", *WITH_TOWER),
    ],
)
def test_a_family_takes_the_class_that_autotokenizer_does(tmp_path, examples_of, family):
    """Each class would split these files' texts in its own way."""
    write_config(tmp_path, family)
    if family.startswith("gemma"):
        save_tokenizer(tmp_path, "gemma")
        edit_json(tmp_path / "tokenizer.json", normalizer=dict(type="Lowercase"))
        classes = ["GemmaTokenizer"]
    else:
        save_tokenizer(tmp_path, "cl100k")
        classes = ["GPT2Tokenizer", "Qwen3_5Tokenizer"]
    texts = [*AWKWARD, *TEXTS]
    for name in [*classes, None]:
        edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=name)
        examples = examples_of(tmp_path, [{"text": text} for text in texts])
        wanted = AutoTokenizer.from_pretrained(tmp_path)(texts).input_ids
        assert [example["input_ids"][:-1] for example in examples] == wanted, name


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS_FIRST = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]


@pytest.mark.parametrize(
    ("steps", "added"),
    [
        ({}, ["<s><s>", "  ", " <a>"]),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(True)}, [AddedToken("<a>", normalized=True)]),
        ({"pre_tokenizer": pre_tokenizers.Sequence(DIGITS_FIRST)}, []),
        ({"pre_tokenizer": split_by(LLAMA_3_PATTERN), "normalizer": normalizers.NFC()}, []),
        # With each of these, a word's tokens depend on its neighbours.
        ({"pre_tokenizer": split_by(r"\S+\s*")}, []),
        ({"pre_tokenizer": pre_tokenizers.ByteLevel(False, use_regex=False)}, []),
        ({"normalizer": normalizers.Strip()}, []),
        ({}, ["a cat"]),
        ({}, [AddedToken("<a>", lstrip=True, normalized=False)]),
        ({}, [AddedToken("<a>", rstrip=True, normalized=False)]),
        ({}, [AddedToken("cat", single_word=True, normalized=False)]),
    ],
)
def test_remembering_words_changes_no_token_and_no_label(tmp_path, examples_of, steps, added):
    draw = random.Random(0)
    bits = ["a", "cat", "'s", "é", "e\u0301", "\u0301", "世", "🙂", "7", "1234", ".", "?!", "<a>"]
    bits += ["<s>", "\n", "\t", "\u00a0", *" " * 8]
    texts = ["".join(draw.choices(bits, k=12)) + "." for _ in range(600)]

    tokenizer = Tokenizer(models.BPE())
    # Merges that are learnt across words show any cut in a wrong place.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    options = dict(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=900, special_tokens=["<s>"], **options)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.add_tokens(added)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    write_config(tmp_path, "llama")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')

    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairwise(texts)]
    for row, example in zip(rows, examples_of(tmp_path, rows), strict=True):
        whole = tokenizer.encode(row["prompt"] + row["completion"] + "<s>")
        assert example["input_ids"] == whole.ids
        is_learnt = [end > len(row["prompt"]) for _, end in whole.offsets]
        assert [label != -100 for label in example["labels"]][1:] == is_learnt[1:]


@pytest.mark.parametrize("is_new", [False, True])
def test_a_llava_and_its_result_keep_one_tokenizer(tmp_path, examples_of, is_new):
    """transformers rebuilds Llama's for a language model, but not for a LLaVA."""
    model = tmp_path / "model"
    if is_new:
        keys = dict(vision_tower=make_tower(tmp_path / "tower"))
        write_sentencepiece_tokenizer(make_model(model, vocab_size=512))
    else:
        keys = dict(lora_r=2)
        write_sentencepiece_tokenizer(make_llava(model, text=dict(vocab_size=512)), "<image>")
    (model / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}'
    )
    wanted = AutoTokenizer.from_pretrained(model)(AWKWARD)["input_ids"]
    examples = examples_of(model, [{"text": text} for text in AWKWARD], **keys)
    assert [example["input_ids"][:-1] for example in examples] == wanted
    train(tmp_path / "out", model=model, train_file=tmp_path / "rows.jsonl", max_steps=1, **keys)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(AWKWARD)["input_ids"] == wanted


def test_there_is_one_start_token(tmp_path, examples_of):
    write_config(tmp_path, "llama")
    write_sentencepiece_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    rows = [{"messages": CHAT[:2]}, {"text": "<s>plain words</s>"}]
    for example in examples_of(tmp_path, rows, chat_template=TEMPLATES / "mistral.jinja"):
        ids = example["input_ids"]
        assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)


def test_gemmas_start_token_is_not_doubled_in_training_or_in_a_prompt(tmp_path, examples_of):
    model = make_model(tmp_path / "model", "gemma3_text", vocab_size=ROWS)
    save_tokenizer(model, "gemma", ["<start_of_turn>", "<end_of_turn>"])
    (model / "chat_template.jinja").write_text((TEMPLATES / "gemma3.jinja").read_text())
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, tokenize=False)
    rows = [{"messages": CHAT[:2]}, {"prompt": prompt, "completion": "A"}, {"text": prompt}]
    for example in examples_of(model, rows):
        assert tokenizer.decode(example["input_ids"]).startswith(prompt)

    asked = write_rows(tmp_path / "asked.jsonl", [{"messages": CHAT[:1]}, {"prompt": prompt}])
    as_chat, as_text = generate(model=model, messages=asked, max_new_tokens=8)
    assert as_chat["token_ids"] == as_text["token_ids"]


def test_a_checkpoint_with_a_tower_keeps_its_processor_and_its_stops(tmp_path, service):
    model = make_model(tmp_path / "model", "qwen3_5", **of_text_model("qwen3_5", vocab_size=ROWS))
    save_tokenizer(model, "qwen3.5", ["<|im_start|>", "<|im_end|>"])
    # As published: the only stop token is in the text model's config, and it is not that of turns.
    (model / "generation_config.json").unlink()
    edit_json(model / "tokenizer_config.json", eos_token="<|im_end|>")
    template = (TEMPLATES / "qwen3_5_nothink.jinja").read_text()
    files = {
        "preprocessor_config.json": {"processor_class": "Qwen3VLProcessor", "patch_size": 4},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
        "chat_template.json": {"chat_template": template},
    }
    for name, content in files.items():
        (model / name).write_text(json.dumps(content))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT[:2]}])
    keys = dict(model=model, train_file=rows, max_steps=1, lora_r=2)
    assert "embeddings are frozen" not in hone("check", **keys).stderr

    name = service.submit(**keys)
    service.hone("wait", name)
    service.hone("download", name, output_dir=tmp_path / "adapter")
    hone("export", tmp_path / "adapter", format="merged", output=tmp_path / "merged")
    end_of_turn = AutoTokenizer.from_pretrained(model).eos_token_id
    hub = Hub(model)
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": "", "no_proxy": "*"}
    try:
        train(tmp_path / "from the hub", **keys | dict(model=REPOSITORY), env=env)
    finally:
        hub.shutdown()
    for folder in (tmp_path / name for name in ("adapter", "merged", "from the hub")):
        assert {name: json.loads((folder / name).read_text()) for name in files} == files
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, end_of_turn]


def test_a_checkpoint_that_trains_as_text_refuses_images(tmp_path, examples_of):
    write_config(tmp_path, "mistral3")
    save_tokenizer(tmp_path, "gemma")
    parts = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    rows = [
        {"messages": CHAT[:2], "images": []},
        {"messages": CHAT[:2], "images": ["a.png"]},
        {"messages": [{"role": "user", "content": parts}, CHAT[1]]},
    ]
    assert len(examples_of(tmp_path, rows, chat_template="gemma", skip_invalid_rows=True)) == 1
    for what in ("the field images", "a part of type image"):
        assert f"without its vision tower, so it cannot read {what}" in examples_of.log
    keys = dict(model=tmp_path, train_file=tmp_path / "rows.jsonl", freeze_vision_tower=False)
    assert "Hone trains mistral3 as text" in refusal("check", **keys)


def test_max_length_cuts_drops_and_says_so(tmp_path, job, examples_of):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, -100, -100, 9]},
        {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]},
    ]
    labels = [example["labels"] for example in examples_of(job["model"], rows, max_length=4)]
    assert labels == [[5, 6, 7], [-100, -100, 7, 8], [5, 6]]
    assert "1 row cut, with learnt tokens beyond max_length 4: line 3" in examples_of.log
    assert "1 row dropped, with nothing to learn within max_length 4: line 2" in examples_of.log
    only_dropped = write_rows(tmp_path / "dropped.jsonl", rows[1:2])
    assert "no row has a token to learn" in refusal(
        "check", model=job["model"], train_file=only_dropped, max_length=4
    )
