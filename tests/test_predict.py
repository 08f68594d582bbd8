"""`hone predict` gives what transformers gives, for every row of a file and in its order."""

import pytest
import torch
from pytest import approx
from transformers import AutoTokenizer

from support import oracle
from support.methods import load_scorer, make_scorer, make_writer, pairs
from support.parity import warm_cluster
from support.programs import hone, json_lines, refusal, write_rows

ROWS = pairs(9)
TEXTS = [row["prompt"][0]["content"] for row in ROWS]


def predict(folder, rows, run=hone, **keys):
    file = rows if not isinstance(rows, list) else write_rows(folder / "rows.jsonl", rows)
    run("predict", "--overwrite", input=file, output=folder / "out.jsonl", **keys)
    return json_lines((folder / "out.jsonl").read_text())


def test_answers_of_a_jobs_result_to_a_table(tmp_path):
    model, cluster = make_writer(tmp_path / "model"), warm_cluster()
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
    job = cluster.submit(
        model=model,
        train_file=write_rows(tmp_path / "train.jsonl", rows),
        lora_r=4,
        learning_rate=0.01,
    )
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=tmp_path / "adapter")
    table = tmp_path / "rows.csv"
    table.write_text(
        "Id;Question;Answer\n" + "".join(f"{n};{text};ba\n;;\n" for n, text in enumerate(TEXTS))
    )
    found = predict(tmp_path, table, cluster.hone, job=job, max_new_tokens=5)

    tuned, tokenizer = (
        oracle.load(model, tmp_path / "adapter").eval(),
        AutoTokenizer.from_pretrained(model),
    )
    assert [line["row"] for line in found] == list(range(9))
    for row, line in zip(ROWS, found, strict=True):
        asked = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        assert (
            line["token_ids"]
            == tuned.generate(**asked, max_new_tokens=5, do_sample=False)[
                0, asked["input_ids"].shape[1] :
            ].tolist()
        )
    assert predict(tmp_path, rows, model=tmp_path / "adapter", max_new_tokens=5) == found


@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("bert", "single_label_classification"),
        ("llama", "multi_label_classification"),
        ("modernbert", "regression"),
    ],
)
def test_classes_and_scores(tmp_path, family, problem):
    model = make_scorer(
        tmp_path / "model", family, 1 if problem == "regression" else 3, problem_type=problem
    )
    found = predict(tmp_path, [{"text": text, "label": "ignored"} for text in TEXTS], model=model)
    scorer, tokenizer = load_scorer(model).eval(), AutoTokenizer.from_pretrained(model)
    for text, line in zip(TEXTS, found, strict=True):
        logits = scorer(torch.tensor([tokenizer.encode(text)])).logits[0].detach()
        if problem == "regression":
            assert line["score"] == approx(logits.item(), abs=1e-5)
        elif family == "bert":
            assert list(line["scores"].values()) == approx(logits.softmax(0).tolist(), abs=1e-5)
            assert line["label"] == f"LABEL_{logits.argmax()}"
        else:
            assert list(line["scores"].values()) == approx(logits.sigmoid().tolist(), abs=1e-5)
            assert line["labels"] == [f"LABEL_{n}" for n in range(3) if logits[n] > 0]


def test_a_reward_model_scores_answers_and_pairs(tmp_path):
    model = make_scorer(tmp_path / "model", "qwen3")
    scorer, tokenizer = load_scorer(model).eval(), AutoTokenizer.from_pretrained(model)

    def score(row, side):
        chat = tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")
        return approx(scorer(**chat).logits.item(), abs=1e-5)

    first, second, third = ROWS[:3]
    rows = [
        {"prompt": first["prompt"], "completion": first["chosen"]},
        second,
        {"messages": third["prompt"] + third["rejected"]},
    ]
    assert predict(tmp_path, rows, model=model) == [
        {"row": 0, "score": score(first, "chosen")},
        {"row": 1, "chosen": score(second, "chosen"), "rejected": score(second, "rejected")},
        {"row": 2, "score": score(third, "rejected")},
    ]


def test_nothing_is_written_over_and_no_row_is_passed_over(tmp_path):
    model = make_writer(tmp_path / "model")
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "ba"}, {"city": "be"}])
    keys = dict(model=model, input=file, output=tmp_path / "out.jsonl")
    assert "rows.jsonl, line 2: it has the fields [city], and no prompt" in refusal(
        "predict", **keys
    )
    write_rows(file, [{"id": 1, "prompt": "ba"}, {"id": 2, "prompt": " "}])
    assert "line 2: its prompt is empty" in refusal("predict", **keys)
    assert not keys["output"].exists()
    assert "--output is the input" in refusal("predict", "--overwrite", **keys | dict(output=file))
    keys["output"].write_text("mine")
    assert "pass --overwrite" in refusal("predict", **keys) and keys["output"].read_text() == "mine"
