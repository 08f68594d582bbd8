"""Chats are written by their templates as in transformers, and their answers are learnt."""

import json
from itertools import pairwise

import pytest
from transformers import AutoTokenizer, GenerationConfig

from support.chats import CHAT, TEMPLATES, learnt
from support.models import DISTILGPT2, SMOLLM, copy_pretrained, edit_json, make_model, pretrained
from support.programs import ROOT, hone, refusal, train, write_rows
from support.template_trial import ASK, FIRST, MARKER, THOUGHT, TOOLS, call, result
from support.vocabularies import ROWS, save_tokenizer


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


def own_template(name):
    return ROOT / "tests" / "templates" / f"{name}.jinja"


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("headers", [["First answer.<|eot_id|>", "Last answer.<|eot_id|>"]]),
        ("default_system", [[" First answer. <|im_end|>", "Last answer.<|im_end|>"]]),
        ("folded_system", [["First answer.<end_of_turn>", "Last answer.<end_of_turn>"]]),
        ("moving_system", [[" First answer.<|im_end|>"], [" Last answer.<|im_end|>"]]),
        (
            "last_thought",
            [
                [f"<think>Hm.</think>{text}<|im_end|>"]
                for text in (" First answer. ", "Last answer.")
            ],
        ),
    ],
)
def test_each_trait_of_a_template_leaves_an_answer_its_served_prompt(
    chat_model, examples_of, name, wanted
):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    answers = [
        {**CHAT[1], "content": text, "reasoning_content": "Hm."}
        for text in (" First answer. ", "Last answer.")
    ]
    chat = [{"role": "system", "content": "Be brief."}, CHAT[0], answers[0], CHAT[2], answers[1]]
    examples = examples_of(chat_model, [{"messages": chat}], chat_template=own_template(name))
    assert [learnt(tokenizer, example) for example in examples] == wanted

    options = dict(chat_template=own_template(name).read_text(), add_generation_prompt=True)
    before_answers = [
        tokenizer.decode(example["input_ids"][:at])
        for example in examples
        for at, (last, label) in enumerate(pairwise(example["labels"]), 1)
        if last == -100 != label
    ]
    assert before_answers == [
        tokenizer.apply_chat_template(chat[:turn], tokenize=False, **options) for turn in (2, 4)
    ]


@pytest.mark.parametrize(
    ("name", "real"),
    [("llama3", "llama3"), ("gemma", "gemma3"), ("mistral", "mistral"), ("chatml", "qwen2_5")],
)
def test_a_built_in_template_writes_what_its_family_does(chat_model, examples_of, name, real):
    chat = [{"role": "system", "content": "Be brief."}, *CHAT]
    (example,) = examples_of(chat_model, [{"messages": chat}], chat_template=name)
    assert example["input_ids"] == render(AutoTokenizer.from_pretrained(chat_model), chat, real)


def test_the_alpaca_template_ends_an_answer(examples_of):
    tokenizer = AutoTokenizer.from_pretrained(pretrained(DISTILGPT2))
    (example,) = examples_of(
        DISTILGPT2, [{"instruction": "Add.", "output": "3"}], chat_template="alpaca"
    )
    assert tokenizer.decode(example["input_ids"]).endswith(
        "### Instruction:\nAdd.\n\n### Response:\n3<|endoftext|>"
    )
    assert learnt(tokenizer, example) == ["3<|endoftext|>"]


@pytest.mark.parametrize("template", ["qwen3_coder", "nemotron_3_nano"])
def test_none_is_not_iterable(chat_model, examples_of, template):
    keys = dict(chat_template=TEMPLATES / f"{template}.jinja", assistant_only_loss=False)
    (example,) = examples_of(chat_model, [{"messages": CHAT}], **keys)
    assert example["input_ids"] == render(AutoTokenizer.from_pretrained(chat_model), CHAT, template)


@pytest.mark.parametrize(
    "answer",
    [{"content": "A", "reasoning_content": "Hmm"}, {"content": "<think>\nHmm\n</think>\n\nA"}],
)
def test_reasoning_fits_the_prompt_that_is_served(chat_model, examples_of, answer):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    rows = [{"messages": [CHAT[0], CHAT[1] | answer]}]
    closed = dict(
        chat_template=TEMPLATES / "qwen3.jinja", chat_template_kwargs={"enable_thinking": False}
    )
    assert learnt(tokenizer, *examples_of(chat_model, rows, **closed)) == ["A<|im_end|>"]
    assert "1 row with reasoning that the chat template leaves out" in examples_of.log

    opened = (
        "{% for m in messages %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}<|im_end|>"
        "{% endfor %}{{ 'assistant:<think>' if add_generation_prompt }}"
    )
    (example,) = examples_of(chat_model, rows, chat_template=opened)
    assert learnt(tokenizer, example) == ["Hmm\n</think>\n\nA<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "role", "words"),
    [("smollm2", "tool", "tool call of message 2"), ("qwen2_5", "function", "text of message 3")],
)
def test_a_dropped_call_or_result_is_found_though_its_words_stand_elsewhere(
    tmp_path, chat_model, template, role, words
):
    call = {"type": "function", "function": {"name": "search", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Please search for a name"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": role, "content": '{"name": "Ada"}'},
        CHAT[1],
    ]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    keys = dict(train_file=rows, chat_template=TEMPLATES / f"{template}.jinja")
    assert f"leaves out the {words}" in refusal("check", model=chat_model, **keys)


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
    rows = [{"prompt": CHAT[:3], "completion": CHAT[3:]}]
    examples = examples_of(chat_model, rows, completion_only_loss=False, assistant_only_loss=True)
    assert examples == examples_of(chat_model, [{"messages": CHAT}])
    examples_of(chat_model, [muted, *rows], assistant_only_loss=False, skip_invalid_rows=True)
    assert "line 1: weight 0 needs assistant_only_loss" in examples_of.log


def test_a_template_that_reads_only_parts_and_ends_no_answer(chat_model, examples_of):
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    template = (
        "{% for m in messages %}{{ m.role | upper }}: "
        "{% for p in m.content %}{{ p.text }}{% endfor %}{{ ' ' }}{% endfor %}"
        "{{ 'ASSISTANT:' if add_generation_prompt else '' }}"
    )
    (example,) = examples_of(chat_model, [{"messages": CHAT}], chat_template=template)
    wanted = [f" {CHAT[turn]['content']}<|im_end|>" for turn in (1, 3)]
    assert learnt(tokenizer, example) == wanted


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


def test_a_base_model_that_is_taught_a_template_stops_at_its_end_token(tmp_path):
    model = make_model(tmp_path / "model", vocab_size=49152, eos_token_id=0)
    copy_pretrained(SMOLLM, model, "tokenizer.json", "tokenizer_config.json")
    edit_json(model / "tokenizer_config.json", chat_template=None, eos_token="<|endoftext|>")
    keys = dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}]))
    assert "set chat_template" in refusal("check", **keys)
    checked = hone("check", **keys, chat_template="chatml", lora_r=2, trainable_token_indices=5)
    assert "its embeddings are frozen" in checked.stderr

    train(tmp_path / "out", **keys, chat_template="chatml", max_steps=1)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template(CHAT[:2], tokenize=False).endswith(
        "First answer.<|im_end|>\n"
    )
    stops = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]


GEMMA4_CALL = '<|tool_call>call:tide{port:<|"|>Hull<|"|>}<tool_call|><|tool_response>'
HARMONY_CALL = ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Hull"}<|call|>'


@pytest.mark.parametrize(
    ("template", "wanted", "stops"),
    [
        (
            "gemma4_v5",
            [
                f"<|channel>thought\nPonder it.\n<channel|>{GEMMA4_CALL}",
                # After a result, the prompt has opened that channel.
                "<channel|>At five past two.<turn|>",
            ],
            ["<turn|>", "<|tool_response>"],
        ),
        (
            "gptoss",
            [
                f"<|channel|>analysis<|message|>Ponder it.<|end|><|start|>assistant{HARMONY_CALL}",
                "<|channel|>final<|message|>At five past two.<|return|>",
            ],
            ["<|return|>", "<|call|>"],
        ),
    ],
)
def test_channels_are_closed_and_the_result_stops_after_a_call(
    tmp_path, examples_of, template, wanted, stops
):
    file = TEMPLATES / f"{template}.jinja"
    model = make_model(tmp_path / "model", vocab_size=ROWS, max_position_embeddings=2048)
    save_tokenizer(model, "o200k", sorted(set(MARKER.findall(file.read_text()))))
    tokenizer = AutoTokenizer.from_pretrained(model)
    asking = call("Hull", **THOUGHT)
    asking["tool_calls"][0]["function"]["arguments"] = {"port": "Hull"}
    rows = [{"tools": TOOLS, "messages": [ASK, asking, result("t1405"), FIRST]}]
    keys = dict(chat_template=file, chat_template_kwargs={"enable_thinking": True})
    examples = examples_of(model, rows, **keys)
    found = [text for example in examples for text in learnt(tokenizer, example)]
    assert sorted(found) == sorted(wanted)

    train(tmp_path / "out", model=model, train_file=tmp_path / "rows.jsonl", max_steps=1, **keys)
    ids = GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id
    assert tokenizer.convert_ids_to_tokens(ids[1:]) == stops
    assert AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == stops[0]
