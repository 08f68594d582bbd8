"""Rows become the tokens that transformers makes of them, with the loss where it belongs."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
import trl
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, GenerationConfig

from support.models import DISTILGPT2, FAMILIES, SMOLLM, edit_json, make_model, pretrained
from support.programs import hone, json_lines, refusal, train, write_rows

# TRL ships the templates of real models.
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
MARKERS = [
    *("<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|end|>", "[INST]", "[/INST]", "<think>", "</think>"),
]
CHAT = [
    {"role": "user", "content": "Héllo, 世界 🙂"},
    {"role": "assistant", "content": "First answer."},
    {"role": "user", "content": "And then?"},
    {"role": "assistant", "content": "Second  answer\nwith 12345."},
]
AWKWARD = [
    "plain words",
    "  two  spaces\n\n\tand a tab ",
    "naïve café 世界 🙂‍↕️ 12345",
    "it's <s>a</s> b",
]


def write_config(folder, family):
    config = {"model_type": family, **FAMILIES[family], "vocab_size": 60_000}
    config |= {"n_positions" if family == "gpt2" else "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """SmolLM2's tokenizer with the markers of other families. A check needs no weights."""
    folder = tmp_path_factory.mktemp("chat")
    tokenizer = AutoTokenizer.from_pretrained(pretrained(SMOLLM))
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    write_config(folder, "llama")
    return folder


@pytest.fixture
def examples_of(tmp_path):
    def check(model, rows, **keys):
        dump = tmp_path / "dump.jsonl"
        rows = write_rows(tmp_path / "rows.jsonl", rows)
        check.log = hone("check", model=model, train_file=rows, dump=dump, **keys).stderr
        return json_lines(dump.read_text())

    return check


def learnt(tokenizer, example):
    runs = groupby(example["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for has_loss, run in runs if has_loss]


def render(tokenizer, messages, template, **options):
    text = (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer.apply_chat_template(messages, chat_template=text, **options)["input_ids"]


@pytest.mark.parametrize(
    ("template", "lead", "end"),
    [
        ("smollm2", "", "<|im_end|>"),
        ("smollm2_training", "", "<|im_end|>"),
        ("llama3_1", "", "<|eot_id|>"),
        ("qwen2_5", "", "<|im_end|>"),
        ("gemma", "", "<end_of_turn>"),
        ("phi3", "", "<|end|>"),
        ("mistral", " ", "<|im_end|>"),
    ],
)
def test_stock_templates_learn_each_answer_and_its_end(
    chat_model, examples_of, template, lead, end
):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    (example,) = examples_of(
        chat_model, [{"messages": CHAT}], chat_template=TEMPLATES / f"{template}.jinja"
    )
    assert example["input_ids"] == render(tokenizer, CHAT, template)
    assert learnt(tokenizer, example) == [lead + CHAT[i]["content"] + end for i in (1, 3)]


@pytest.mark.parametrize("thinking", [True, False])
def test_a_template_that_rewrites_turns_gives_each_its_served_prompt(
    chat_model, examples_of, thinking
):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    options = {"enable_thinking": thinking}
    examples = examples_of(
        chat_model,
        [{"messages": CHAT}],
        chat_template=TEMPLATES / "qwen3.jinja",
        chat_template_kwargs=options,
    )
    assert len(examples) == 2
    for example, turn in zip(examples, (1, 3), strict=True):
        prompt = render(tokenizer, CHAT[:turn], "qwen3", add_generation_prompt=True, **options)
        assert example["input_ids"] == render(tokenizer, CHAT[: turn + 1], "qwen3", **options)
        assert tokenizer.decode(example["input_ids"]).startswith(tokenizer.decode(prompt))
        empty_thought = "<think>\n\n</think>\n\n" if thinking else ""
        assert learnt(tokenizer, example) == [empty_thought + CHAT[turn]["content"] + "<|im_end|>"]


def test_tool_calls_are_learnt_and_their_results_are_not(chat_model, examples_of):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    arguments = {"z": "<b>é & 'x'</b>", "a": [1, 2.5, 1e-7, None, True], "empty": {}}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"z": 1, "a": {"b": []}}}}
    ]

    def chat(arguments, **content):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        answer = {"role": "assistant", **content, "tool_calls": [call]}
        return [CHAT[0], answer, {"role": "tool", "content": "secret"}, CHAT[3]]

    forms = [
        chat(arguments, content=""),
        chat(json.dumps(arguments), content=None),
        chat(arguments),
    ]
    for template in ("qwen2_5", "llama3_1"):
        rows = [{"messages": messages, "tools": tools} for messages in forms]
        first, *others = examples_of(
            chat_model, rows, chat_template=TEMPLATES / f"{template}.jinja"
        )
        assert others == [first, first]
        assert first["input_ids"] == render(tokenizer, forms[0], template, tools=tools)
        call, answer = learnt(tokenizer, first)
        assert json.dumps(arguments, ensure_ascii=False) in call
        assert "secret" not in call + answer


def test_the_forms_of_one_conversation_give_one_example(chat_model, examples_of):
    question, answer = CHAT[:2]
    parts = [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        for message in CHAT[:2]
    ]
    rows = [
        {"messages": CHAT[:2]},
        {"messages": parts, "text": None, "extra": 1},
        {
            "messages": [
                {**question, "role": " User"},
                {**answer, "role": "ASSISTANT", "name": None},
            ]
        },
        {"prompt": [question], "completion": [answer]},
        {"prompt": question["content"], "completion": answer["content"]},
    ]
    first, *others = examples_of(chat_model, rows)
    assert others == [first] * 4


def test_which_turns_are_learnt_can_be_chosen(chat_model, examples_of):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    muted = {"messages": [CHAT[0], {**CHAT[1], "weight": 0}, *CHAT[2:]]}
    for example in examples_of(chat_model, [muted, {"prompt": CHAT[:3], "completion": CHAT[3:]}]):
        assert learnt(tokenizer, example) == [CHAT[3]["content"] + "<|im_end|>"]
    (example,) = examples_of(chat_model, [{"messages": CHAT}], assistant_only_loss=False)
    assert example["labels"] == example["input_ids"]


def test_a_template_that_reads_only_parts_and_ends_no_answer(chat_model, examples_of):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    template = (
        "{% for m in messages %}{{ m.role | upper }}: "
        "{% for p in m.content %}{{ p.text }}{% endfor %}{{ ' ' }}{% endfor %}"
        "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
    )
    examples = examples_of(chat_model, [{"messages": CHAT}], chat_template=template)
    wanted = [[f" {CHAT[turn]['content']}<|im_end|>"] for turn in (1, 3)]
    assert [learnt(tokenizer, example) for example in examples] == wanted


@pytest.mark.parametrize("greeting", ["Hello", "你好"])
def test_a_greeting_that_opens_a_chat_is_learnt(chat_model, examples_of, greeting):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    (example,) = examples_of(
        chat_model, [{"messages": [{**CHAT[1], "content": greeting}, *CHAT[:2]]}]
    )
    assert learnt(tokenizer, example) == [greeting + "<|im_end|>", "First answer.<|im_end|>"]


def test_a_template_may_trim_spaces_of_any_script(chat_model, examples_of):
    padded = [{**message, "content": f"\u3000{message['content']}\u00a0\n"} for message in CHAT]
    rows = [{"messages": padded}, {"messages": CHAT}]
    first, second = examples_of(chat_model, rows, chat_template=TEMPLATES / "llama3_1.jinja")
    assert first == second


@pytest.mark.parametrize("text", ["Be brief.", "Отвечай"])
def test_text_that_a_template_drops_is_an_error(tmp_path, chat_model, text):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|im_end|>{% endfor %}"
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": [{"role": "system", "content": text}, *CHAT]}]
    )
    message = refusal("check", model=chat_model, train_file=rows, chat_template=template)
    assert "line 1: the chat template leaves out the text of message 1 (system)" in message


def test_a_token_that_spans_prompt_and_completion_is_learnt(examples_of):
    tokenizer = AutoTokenizer.from_pretrained(pretrained(DISTILGPT2))
    rows = [{"prompt": "Answer: ", "completion": "hi"}]
    (example,) = examples_of(DISTILGPT2, rows)
    assert example["input_ids"] == tokenizer.encode("Answer: hi<|endoftext|>")
    assert learnt(tokenizer, example) == [" hi<|endoftext|>"]
    (example,) = examples_of(DISTILGPT2, rows, completion_only_loss=False)
    assert example["labels"] == example["input_ids"]


def write_sentencepiece_tokenizer(folder):
    """In the form that Llama 2's repository has, which transformers 5 does not use as it stands."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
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
    stored["added_tokens"] = stored["added_tokens"][:3]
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
        for name in ("vocab.json", "merges.txt"):
            shutil.copy(Path(pretrained(DISTILGPT2)) / name, model)
    else:
        shutil.copy(Path(pretrained(source)) / "tokenizer.json", model)

    tokenizer = AutoTokenizer.from_pretrained(model)
    examples = examples_of(model, [{"text": text} for text in AWKWARD])
    assert [example["input_ids"] for example in examples] == [
        [*tokenizer.encode(text), tokenizer.eos_token_id] for text in AWKWARD
    ]
    assert all(example["labels"][1:] == example["input_ids"][1:] for example in examples)


def test_there_is_one_start_token(tmp_path, examples_of):
    write_config(tmp_path, "llama")
    write_sentencepiece_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    rows = [{"messages": CHAT[:2]}, {"text": "<s>plain words</s>"}]
    for example in examples_of(tmp_path, rows, chat_template=TEMPLATES / "mistral.jinja"):
        ids = example["input_ids"]
        assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)


def test_max_length_cuts_drops_and_says_so(tmp_path, job, examples_of):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, -100, -100, 9]},
        {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 0, 1, 1, 1]},
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]},
    ]
    labels = [example["labels"] for example in examples_of(job["model"], rows, max_length=4)]
    assert labels == [[5, 6, 7], [-100, -100, 7, 8], [5, 6]]
    assert "1 examples lose learnt tokens beyond max_length 4: line 3" in examples_of.log
    assert "dropped 1 examples with nothing to learn within max_length 4: line 2" in examples_of.log
    only_dropped = write_rows(tmp_path / "dropped.jsonl", rows[1:2])
    assert "no row has a token to learn" in refusal(
        "check", model=job["model"], train_file=only_dropped, max_length=4
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, chat_model, examples_of, encoding):
    wanted = examples_of(chat_model, [{"messages": CHAT}] * 2)
    line = json.dumps({"messages": CHAT}, ensure_ascii=False)
    (tmp_path / "saved.jsonl").write_bytes(f"{line}\r\n \r\n{line}".encode(encoding))
    hone(
        "check",
        model=chat_model,
        train_file=tmp_path / "saved.jsonl",
        dump=tmp_path / "saved-dump.jsonl",
    )
    assert json_lines((tmp_path / "saved-dump.jsonl").read_text()) == wanted


def test_a_base_model_that_is_taught_a_template_stops_at_its_end_token(tmp_path):
    model = make_model(tmp_path / "model", vocab_size=49152, eos_token_id=0)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(pretrained(SMOLLM)) / name, model / name)
    edit_json(model / "tokenizer_config.json", chat_template=None, eos_token="<|endoftext|>")
    keys = dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}]))
    assert "set chat_template" in refusal("check", **keys)
    assert (
        "its embeddings are frozen"
        in hone("check", **keys, chat_template="chatml", lora_r=2).stderr
    )

    train(tmp_path / "out", **keys, chat_template="chatml", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(CHAT[:2], tokenize=False).endswith(
        "First answer.<|im_end|>\n"
    )
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]
