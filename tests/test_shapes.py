"""Every shape of a conversation gives the tokens of the same `messages`."""

import json

import pytest
from transformers import AutoTokenizer

from support.chats import CHAT, TEMPLATES, Check, learnt
from support.programs import refusal, write_rows

SYSTEM = {"role": "system", "content": "Be brief."}
Q1, A1, Q2, A2 = (message["content"] for message in CHAT)


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def test_the_shapes_of_one_exchange(chat_model, examples_of):
    question, rest = "Add these.", "1 and 2"
    asked = f"{question}\n{rest}"
    rows = [
        {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": "3"}]},
        {"conversations": share_gpt(("human", asked), ("gpt", "3")), "id": 7},
        {"instruction": question, "input": rest, "output": "3"},
        {"instruction": asked, "input": "", "output": "3", "text": "the same, as one string"},
        {"question": asked, "answer": 3},
        {" Prompt": asked, "COMPLETION ": "3"},
    ]
    first, *others = examples_of(chat_model, rows)
    assert others == [first] * 5


def test_the_shapes_of_a_longer_conversation(chat_model, examples_of):
    turns = share_gpt(("Human", Q1), (" GPT", A1), ("user", Q2), ("assistant", A2))
    rows = [
        {"messages": [SYSTEM, *CHAT]},
        {"messages": json.dumps([SYSTEM, *CHAT])},
        {"conversations": share_gpt(("system", "Be brief.")) + turns},
        {"conversations": turns, "system": "Be brief."},
        {"system": "Be brief.", "history": [[Q1, A1]], "instruction": Q2, "output": A2},
    ]
    first, *others = examples_of(chat_model, rows)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    assert first["input_ids"] == tokenizer.apply_chat_template([SYSTEM, *CHAT])["input_ids"]
    assert others == [first] * 4


def test_share_gpts_tool_calls_are_openais(chat_model, examples_of):
    tool = {"name": "add", "parameters": {"type": "object"}}
    call = {"name": "add", "arguments": {"a": 1}}
    calling = {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
    turns = [("human", Q1), ("function_call", json.dumps(call)), ("observation", "2"), ("gpt", A1)]
    rows = [
        {
            "messages": [CHAT[0], calling, {"role": "tool", "content": "2"}, CHAT[1]],
            "tools": [{"type": "function", "function": tool}],
        },
        {"conversations": share_gpt(*turns), "tools": json.dumps([tool])},
    ]
    first, second = examples_of(chat_model, rows, chat_template=TEMPLATES / "qwen2_5.jinja")
    assert first == second


def test_reasoning_is_learnt_or_its_loss_is_reported(chat_model, examples_of):
    parts = [{"type": "thinking", "thinking": "Let me see."}, {"type": "text", "text": A1}]
    forms = [{"reasoning_content": "Let me see."}, {"thinking": "Let me see."}, {"content": parts}]
    rows = [{"messages": [CHAT[0], CHAT[1] | form]} for form in forms]
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    examples = examples_of(chat_model, rows, chat_template=TEMPLATES / "qwen3.jinja")
    wanted = [f"<think>\nLet me see.\n</think>\n\n{A1}<|im_end|>"]
    assert [learnt(tokenizer, example) for example in examples] == [wanted] * 3
    examples_of(chat_model, rows)
    assert "3 rows with reasoning that the chat template leaves out" in examples_of.log


def test_columns_and_roles_can_be_renamed(chat_model, examples_of):
    wanted = examples_of(chat_model, [{"messages": CHAT[:2]}])
    names = {"Query": "prompt", "reply": "completion", "absent": "system"}
    assert (
        examples_of(chat_model, [{"query": Q1, "Reply": A1, "text": "x"}], rename_columns=names)
        == wanted
    )
    assert "rename_columns: no row has 'absent'" in examples_of.log

    row = {"dialog": [{"who": "Customer", "said": Q1}, {"who": "agent", "said": A1}]}
    names = {"dialog": "messages", "who": "role", "said": "content"}
    roles = {"customer": "user", "agent": "assistant"}
    assert examples_of(chat_model, [row], rename_columns=names, rename_roles=roles) == wanted


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "query": Q1, "reply": A1},
        {"instruction": Q1, "reply": A1},
        {"input": Q1, "output": A1},
    ],
)
def test_an_unknown_shape_is_refused_with_a_key_that_maps_it(
    tmp_path, chat_model, examples_of, row
):
    keys = dict(model=chat_model, train_file=write_rows(tmp_path / "strange.jsonl", [row]))
    message = refusal("check", **keys)
    assert f"strange.jsonl, line 1: it has the fields [{', '.join(row)}]" in message
    advised = message.split("rename_columns, as in '")[1].split("'")[0]
    assert Check(**keys, rename_columns=advised).examples == examples_of(
        chat_model, [{"messages": CHAT[:2]}]
    )


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ("instruction context reply category", {"context": "input", "reply": "output"}),
        ("id question title", {"question": "prompt", "YOUR_ANSWER": "completion"}),
        ("id dialog", {"dialog": "messages"}),
        ("id Body", {"Body": "text"}),
    ],
)
def test_advice_maps_only_what_is_plain(tmp_path, chat_model, fields, advice):
    file = write_rows(tmp_path / "rows.jsonl", [dict.fromkeys(fields.split(), "x")])
    assert json.dumps(advice, separators=",:") in refusal(
        "check", model=chat_model, train_file=file
    )


def test_blank_fields_and_quoted_messages_hide_no_shape(chat_model, examples_of):
    rows = [
        {"messages": CHAT[:2]},
        {"messages": "", "prompt": "", "completion": " ", "question": Q1, "answer": A1},
        {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:2])},
        {"prompt": Q1, "completion": json.dumps(CHAT[1:2])},
    ]
    first, *others, as_text = examples_of(chat_model, rows)
    assert others == [first] * 2
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    assert learnt(tokenizer, as_text) == [rows[3]["completion"] + "<|im_end|>"]


def test_doubtful_text_gets_a_warning(chat_model, examples_of):
    rows = [{"instruction": Q1, "output": None, "text": "Half a row"}]
    examples_of(chat_model, rows)
    assert "are learnt from their field 'text'" in examples_of.log
    examples_of(chat_model, rows, dataset_text_field="text")
    assert examples_of.log == ""
    examples_of(chat_model, [{"messages": CHAT}], dataset_text_field="bdy")
    assert "dataset_text_field: no row is read from 'bdy'" in examples_of.log


def test_the_report_names_shapes_and_ignored_fields(tmp_path, chat_model):
    rows = [{"messages": CHAT, "Source": "x"}, {"text": "a b"}, {"text": "c d", "id": 1}]
    part = Check(model=chat_model, train_file=write_rows(tmp_path / "rows.jsonl", rows)).train
    assert (part["shapes"], part["unused_fields"]) == ({"messages": 1, "text": 2}, ["Source", "id"])
