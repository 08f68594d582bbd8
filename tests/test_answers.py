"""What is learnt of a chat is its answers, whatever the template and however the row is written."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from support.chats import CHAT, Check, learnt
from support.models import edit_json
from support.programs import ROOT, refusal, write_rows
from support.template_trial import ASK, FIRST, TOOLS, say

CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Hull"}}</tool_call><|im_end|>'


def own(name):
    return ROOT / "tests" / "templates" / f"{name}.jinja"


def calling(arguments=None, result="14:05"):
    function = {"name": "tide", "arguments": {"port": "Hull"} if arguments is None else arguments}
    call = say("assistant", "", tool_calls=[{"type": "function", "function": function}])
    return {"tools": TOOLS, "messages": [ASK, call, say("tool", result), FIRST]}


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def answers(chat_model, examples_of, tokenizer):
    def of(row, **keys):
        examples = examples_of(chat_model, [row], **keys)
        of.texts = [tokenizer.decode(example["input_ids"]) for example in examples]
        return sorted(text for example in examples for text in learnt(tokenizer, example))

    return of


@pytest.fixture
def fault(tmp_path, chat_model):
    def of(*rows, **keys):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        return refusal("check", model=chat_model, train_file=file, **keys)

    return of


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        ("spaced_result", [CALL, "At five past two.<|im_end|>"]),
        ("opened_thought", [f"\n</think>\n\n{CALL}", "\n</think>\n\nAt five past two.<|im_end|>"]),
        (
            "last_instruction",
            [
                "At five past two.<|im_end|>",
                '{"name": "tide", "arguments": {"port": "Hull"}}<|im_end|>',
            ],
        ),
        ("text_arguments", ["At five past two.<|im_end|>", 'call tide {"port": "Hull"}<|im_end|>']),
    ],
)
def test_an_answer_takes_in_no_header_and_cuts_no_tag(answers, template, wanted):
    found = answers(calling(), chat_template=own(template))
    # A token may span the end of the prompt.
    assert [text.lstrip("\n") for text in found] == [text.lstrip("\n") for text in wanted]


@pytest.mark.parametrize(
    "answer",
    [
        say("assistant", "At two.", reasoning_content="Hm."),
        say("assistant", [{"type": "thinking", "thinking": "Hm."}, {"text": "At two."}]),
    ],
)
def test_reasoning_reaches_a_template_that_reads_it_from_a_part(answers, answer):
    found = answers({"messages": [ASK, answer]}, chat_template=own("thought_parts"))
    assert found == ["<think>Hm.</think>At two.<|im_end|>"]


@pytest.mark.parametrize("system", ["Be brief. /no_think", "/no_think Be brief."])
def test_a_template_may_take_a_switch_out_of_the_system_message(answers, fault, system):
    row = {"messages": [say("system", system), ASK, FIRST]}
    template = "{% for m in messages %}{{ m.content.replace('CUT', '') }}<|im_end|>{% endfor %}"
    assert answers(row, chat_template=template.replace("CUT", "/no_think"))
    assert "leaves out the text" in fault(row, chat_template=template.replace("CUT", "brief"))


def test_an_answer_that_would_cut_a_tag_is_a_bad_row(fault):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
        "{{ '<|im_st' if add_generation_prompt }}"
    )
    assert "inside a token or a tag" in fault({"messages": CHAT}, chat_template=template)


@pytest.mark.parametrize("name", ["alpaca", "chatml", "gemma", "llama3", "mistral"])
def test_the_built_in_templates_take_tool_calls(answers, name):
    found = answers(calling(result={"at": "14:05"}), chat_template=name)
    assert sum('"arguments": {"port": "Hull"}}\n</tool_call>' in text for text in found) == 1
    assert '{"at": "14:05"}' in answers.texts[0] and "The next tide" in answers.texts[0]
    assert not any("14:05" in text for text in found)


def test_a_template_that_drops_calls_names_one_that_keeps_them(fault):
    message = fault(calling())
    assert "such as chatml" in message and "rename_roles" not in message


@pytest.mark.parametrize(
    "expression",
    [
        "tools[0].function",
        "tools[0].function | string",
        "'a' ~ [1e-7, 1e22, 2.0, none, true, \"it's\", 'é\u200b\\n\\\\', {'k': []}] ~ none",
        "[1.5, ['integer', 'null']] | join('+')",
        "'<a>' | safe + \"it's <b>\"",
        "'{\\n\\nb\\n' | indent(2, first=true), 'a' | safe | length, 1 + 2, 0.5 + 1, [1] + [2], 0",
        "{'items': 1}.items is mapping, {}['items'] is defined, {'items': 1}['items'], "
        "namespace(items=2).items, 0",
        "'text' is sequence, {} is sequence, none is iterable, true is number, 0",
        "nothing | length, nothing | trim, nothing | items | list, 'x' | int, 0",
        "'a.b.c'.rsplit('.', 1), ' a b  c '.rsplit(none, 1), 'éa'.index('a'), [4, 5].index(5), 0",
        "'a=b'.partition('=')[2], 'éab'.rfind('b'), 'ab'.removeprefix('a'), 0",
        "'%s and %d' % ([1], 2), '{} {}'.format([1, 'a'], none), 7 % 3, -7 % 3, 0",
        "{'b': 1, 'A': 2}.items() | list, {'b': 1, 'A': 2} | dictsort, {'b': 1} | items | list, 0",
        "({'b': 1}.items() | first)[-1], {'b': 1} | dictsort | tojson, ['b', 'A', 'C'] | max, "
        "['b', 'a', 'C'] | min, 0",
        "'y' if [1] | select('even') else 'n', 'y' if [] | map('string') else 'n', "
        "tools | selectattr('nothing') | list, [1, 2] | reject('odd') | first, 0",
        '"it\'s a wORD-play (x1y" | title ~ "<\'&\'>" | e',
        "''.isspace(), ''.isdigit(), 'a1'.islower(), 'A1'.isupper(), '1'.islower(), 0",
    ],
)
def test_values_print_as_in_python(answers, tokenizer, expression):
    shown = f"[{expression}]" if expression.endswith(", 0") else expression
    template = "{{ " + shown + " }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    answers({"tools": TOOLS, "messages": [ASK, FIRST]}, chat_template=template)
    options = dict(tools=TOOLS, chat_template=template, tokenize=False)
    assert answers.texts == [tokenizer.apply_chat_template([ASK, FIRST], **options)]


def test_arguments_are_an_object_however_often_they_were_quoted(answers, fault):
    keys = dict(chat_template=own("spaced_result"))
    text = json.dumps({"port": "Hull"})
    assert CALL in answers(calling(text), **keys) and CALL in answers(
        calling(json.dumps(text)), **keys
    )
    assert "must be a JSON object, got array" in fault(calling("[1]"), **keys)
    assert "are not valid JSON" in fault(calling("port=Hull"), **keys)


def test_arguments_under_another_name_are_learnt_or_refused(answers, fault):
    def under(name):
        row = calling()
        function = row["messages"][1]["tool_calls"][0]["function"]
        function[name] = function.pop("arguments")
        return row

    keys = dict(chat_template=own("spaced_result"))
    for name in ("parameters", "args", "input", "Arguments"):
        assert CALL in answers(under(name), **keys)
    assert "has no arguments, but has 'params'" in fault(under("params"), **keys)
    assert "6.022e+23" in "".join(answers(calling({"atoms": 6.022e23}), **keys))


@pytest.mark.parametrize("template", ["spaced_result", "text_arguments"])
@pytest.mark.parametrize("result", [["4", "17", "21"], {"free": [4, 17]}, 1.5])
def test_a_result_that_is_no_text_is_written_as_json(answers, template, result):
    answers(calling(result=result), chat_template=own(template))
    assert any(f"tool\n{json.dumps(result)}" in text for text in answers.texts)


def test_rows_with_tools_take_the_template_for_tools(tmp_path, chat_model, examples_of):
    model = shutil.copytree(chat_model, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    named = {"default": own("default_system"), "tool_use": own("text_arguments")}
    templates = [{"name": name, "template": file.read_text()} for name, file in named.items()]
    edit_json(model / "tokenizer_config.json", chat_template=templates)
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = [calling('{"port":"Hull"}'), {"messages": CHAT}]
    assert [example["input_ids"] for example in examples_of(model, rows)] == [
        tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        for row in rows
    ]


@pytest.mark.parametrize(
    "mark",
    [
        {"train": False},
        {"training": "false"},
        {"loss_weight": 0.0},
        {"loss": False},
        {"masked": True},
        {"label": False},
    ],
)
def test_a_turn_that_is_marked_as_not_to_be_trained_is_not(answers, mark):
    row = {"messages": [CHAT[0], CHAT[1] | mark, *CHAT[2:]]}
    assert answers(row) == [CHAT[3]["content"] + "<|im_end|>"]


def test_ignored_fields_of_a_message_are_listed(tmp_path, chat_model):
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [CHAT[0], CHAT[1] | {"score": 3}]}])
    assert Check(model=chat_model, train_file=rows).train["unused_fields"] == ["a message's score"]


def test_a_prompt_that_has_been_through_the_template_is_joined_as_it_stands(answers):
    prompt = "<|im_start|>user\nName a bird.<|im_end|>\n<|im_start|>assistant\n"
    assert answers({"prompt": prompt, "completion": "A wren.<|im_end|>"}) == ["A wren.<|im_end|>"]
    assert answers.texts == [prompt + "A wren.<|im_end|>"]


def test_calls_as_llama_factory_writes_them(answers):
    call = '{"name": "tide", "arguments": {"port": "Hull"}}'
    turns = [
        {"from": "human", "value": "When?"},
        {"from": "function_call", "value": f"<think>Hm</think>{call}"},
    ]
    keys = dict(chat_template=own("spaced_result"))
    assert answers({"conversations": turns}, **keys) == [f"<think>Hm</think>{CALL}"]
    parts = [
        say("user", [{"type": "text", "value": "When?"}]),
        say("assistant", [{"type": "tool_call", "value": call}]),
    ]
    assert answers({"messages": parts}, **keys) == [CALL]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "6 x 7?", "completion": "54", "label": False}, "as for method: kto"),
        ({"messages": CHAT, "kto_tag": False}, "as for method: kto"),
        ({"text": "A dull film.", "label": 0}, "for method: classify"),
        ({"text": "A dull film.", "labels": [0, 2]}, "for method: classify"),
        ({"prompt": "6 x 7?", "completion": "54", "label": -1}, "as for method: kto"),
        ({"prompt": "6 x 7?", "completion": "54", "labels": "Bad"}, "as for method: kto"),
        ({"messages": CHAT, "weight": 0}, "its weight is 0"),
        ({"input_ids": [5, 6], "loss_mask": [0, 1]}, "map it to completion_mask"),
        ({"messages": [ASK, say("assistant", [{"text": "No", "weight": 0}])]}, "a part is marked"),
        ({"messages": [ASK, FIRST | {"tool_responses": [{"response": 1}]}]}, "of the role tool"),
        (
            {"messages": [say("system", [{"type": "thinking", "text": "Hm"}]), ASK, FIRST]},
            "only an",
        ),
        ({"text": str(CHAT)}, "Python's single quotes"),
        (calling({"id": 12345678901234567890123}), "more digits than can be kept"),
        (calling(result={"id": 12345678901234567890123}), "more digits than can be kept"),
        ({"messages": CHAT, "chosen": CHAT, "rejected": CHAT}, "set method to dpo"),
        ({"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}, "set method to dpo"),
        ({"prompt": str(CHAT[:1]), "completion": str(CHAT[1:2])}, "Python's single quotes"),
    ],
)
def test_rows_that_mean_something_else_are_refused(fault, row, words):
    assert words in fault(row)


def test_such_a_field_can_be_ignored(answers):
    row = {"prompt": "6 x 7?", "completion": "42", "label": 0}
    assert answers(row, rename_columns={"label": None}) == ["42<|im_end|>"]
    assert answers({"text": "Dull.", "label": 0}, dataset_text_field="text")


def test_the_fields_of_well_known_data_sets_are_read(answers):
    answers({"instruction": "Who?", "input": "It was Ada.", "output": "Ada."})
    wanted = answers.texts
    for row in [
        {"instruction": "Who?", "context": "It was Ada.", "response": "Ada.", "category": "qa"},
        {"question": "Who?", "context": "It was Ada.", "answer": "Ada."},
        {"question": "Who?\nIt was Ada.", "system_prompt": "", "response": "Ada."},
    ]:
        answers(row)
        assert answers.texts == wanted


@pytest.mark.parametrize("template", ["headers", "default_system", "folded_system"])
def test_a_long_chat_is_marked_as_a_short_one(answers, template):
    turns = [say(role, f"{role[0]}{at}.") for at in range(60) for role in ("user", "assistant")]
    found = answers({"messages": [say("system", "Be brief."), *turns]}, chat_template=own(template))
    assert [text.split("<")[0].lstrip(":") for text in found] == sorted(
        f"a{at}." for at in range(60)
    )


def test_a_long_run_of_calls_is_marked_as_a_short_one(answers):
    _, call, result, _ = calling()["messages"]
    found = answers({"messages": [ASK, *40 * [call, result]]}, chat_template=own("spaced_result"))
    assert found == 40 * [CALL]


def test_a_very_long_chat_gives_no_example_beyond_max_length(tmp_path, chat_model):
    turns = [say(role, f"{role} {at}") for at in range(3000) for role in ("user", "assistant")]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    keys = dict(model=chat_model, train_file=rows, max_length=200)
    assert len(Check(**keys).examples) == 1
    rewritten = Check(**keys, chat_template=own("last_thought"))
    assert 5 < len(rewritten.examples) < 20 and rewritten.train["cut"]["count"] == 1


@pytest.mark.parametrize(
    ("closing", "last", "wanted"),
    [
        ("</think><|eot_id|>", "", "</think><|eot_id|>"),
        ("<|end|>", "<|im_end|>", "<|end|>"),
        ("<|end|>\n<|eom_id|>", "", "<|end|>"),
    ],
)
def test_an_answer_ends_with_the_token_that_ends_its_turn(answers, closing, last, wanted):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}" + closing + "{% endfor %}"
        "{{ '<|im_start|>assistant:' if add_generation_prompt else '" + last + "' }}"
    )
    assert answers({"messages": CHAT[:2]}, chat_template=template) == ["First answer." + wanted]
