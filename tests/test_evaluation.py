"""Whether training worked: accuracies, calls of tools, and the answers before and after."""

import json

import pytest
import torch
from pytest import approx
from transformers import AutoTokenizer

from support import methods, oracle, vocabularies
from support.chats import Check
from support.models import make_model
from support.parity import train_warm, warm_cluster
from support.programs import column, generate, hone, refusal, write_rows

CALLING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def echoes(words):
    return [
        {
            "messages": [
                {"role": "user", "content": f"{word} ba"},
                {"role": "assistant", "content": word},
            ]
        }
        for word in words
    ]


def test_token_accuracy_is_trls_and_exact_match_is_greedys(tmp_path):
    model = methods.make_writer(tmp_path / "model")
    rows = [
        {"prompt": row["messages"][:1], "completion": row["messages"][1:]}
        for row in echoes(methods.WORDS[:12])
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    settings = dict(
        max_steps=16,
        learning_rate=5e-3,
        eval_strategy="steps",
        eval_steps=4,
        eval_on_start=True,
        train_sampling_strategy="sequential",
    )
    reference = oracle.load(model)
    theirs = methods.train_in_trl("sft", reference, model, rows, rows, **settings)
    ours = train_warm(
        tmp_path / "out",
        model=model,
        train_file=file,
        validation_file=file,
        metric_for_best_model="exact_match",
        **settings,
    )
    assert column(ours, "eval_mean_token_accuracy") == approx(
        column(theirs, "eval_mean_token_accuracy")
    )

    answers = generate(
        model=tmp_path / "out",
        messages=write_rows(tmp_path / "ask.jsonl", echoes(methods.WORDS[:12])),
        max_new_tokens=4,
    )
    hits = [
        one["text"].strip() == word and one["stopped"]
        for one, word in zip(answers, methods.WORDS, strict=False)
    ]
    assert 0 < sum(hits) < 12 and column(ours, "eval_exact_match")[-1] == approx(sum(hits) / 12)
    assert ours["best_metric"] == max(column(ours, "eval_exact_match"))


def calls(*turns):
    """Each turn is a question, and the tool and the arguments that it is to get."""
    messages = []
    for question, name, arguments in turns:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        messages += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
    return {"messages": messages}


def test_calls_are_scored_by_name_and_arguments_at_every_turn(tmp_path):
    model = make_model(tmp_path / "model", "qwen3", vocab_size=vocabularies.ROWS)
    vocabularies.save_tokenizer(model, "qwen")
    (tmp_path / "calling.jinja").write_text(CALLING)
    learnt = [calls(("x", "f", {"a": 1, "b": 2}), ("y", "g", {"a": 3}))]
    asked = [
        calls(("x", "f", {"b": 2, "a": 1})),
        calls(("x", "f", {"a": 1, "b": 2}), ("y", "g", {"a": 4})),
        calls(("x", "g", {"a": 1, "b": 2})),
    ]
    state = train_warm(
        tmp_path / "out",
        model=model,
        chat_template=tmp_path / "calling.jinja",
        max_length=256,
        train_file=write_rows(tmp_path / "train.jsonl", learnt),
        validation_file=write_rows(tmp_path / "asked.jsonl", asked),
        max_steps=150,
        learning_rate=1e-2,
        eval_steps=150,
        metric_for_best_model="tool_call_accuracy",
    )
    assert column(state, "eval_tool_call_accuracy") == [0, 2 / 4]
    assert column(state, "eval_tool_name_accuracy") == [0, 3 / 4]
    assert state["best_metric"] == 2 / 4


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("tool_name_accuracy", "no validation row calls a tool"),
        ("exact_match", "none is an answer"),
    ],
)
def test_a_metric_that_the_rows_do_not_give_is_refused(tmp_path, job, metric, words):
    file = write_rows(tmp_path / "plain.jsonl", [{"input_ids": [3, 4, 5]}])
    assert words in refusal("check", **job, validation_file=file, metric_for_best_model=metric)


def test_held_out_prompts_are_answered_before_and_after_and_a_folder_reports_them(tmp_path):
    model = methods.make_writer(tmp_path / "model")
    file = write_rows(tmp_path / "rows.jsonl", echoes(methods.WORDS[:4]))
    keys = dict(
        model=model,
        train_file=file,
        validation_file=file,
        max_steps=40,
        learning_rate=1e-2,
        save_steps=20,
        eval_steps=20,
        num_held_out_answers=2,
    )
    log = hone("run", **keys, output_dir=tmp_path / "out", backend="cpu", run_name="<b>echo").stderr
    rows = json.loads((tmp_path / "out" / "runs" / "held_out_answers.json").read_text())["rows"]
    assert [(row["prompt"], row["expected"], row["after"]) for row in rows] == [
        ("ba ba", "ba", "ba"),
        ("be ba", "be", "be"),
    ]
    assert "    expected: be" in log

    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = torch.tensor([Check(**keys).examples[0]["input_ids"][:-2]])
    first = oracle.load(model).generate(prompt, max_new_tokens=8, do_sample=False)[
        0, prompt.shape[1] :
    ]
    assert (
        rows[0]["before"].startswith(tokenizer.decode(first, skip_special_tokens=True))
        and rows[0]["before"] != "ba"
    )

    cluster = warm_cluster()
    resumed = cluster.submit(**keys, resume_from_checkpoint=tmp_path / "out" / "checkpoint-20")
    cluster.hone("wait", resumed)
    assert cluster.events(resumed, "comparison") == [{"rows": rows}]

    cluster.hone(
        "report",
        tmp_path / "out",
        tmp_path / "out" / "checkpoint-20",
        resumed,
        output=tmp_path / "page.html",
    )
    page = (tmp_path / "page.html").read_text()
    assert page.count("<td>be ba</td>") == 2 and "eval_exact_match" in page and "<b>" not in page
    assert "has no trainer_state.json" in refusal("report", model, output=tmp_path / "page.html")
