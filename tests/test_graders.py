"""Graders give a job's rewards. Here each grades a field of the row, in place of the answer."""

import json

import pytest
import sacrebleu
from pytest import approx

from support.methods import make_writer
from support.parity import train_warm
from support.programs import column, refusal, write_rows

GUESS, TRUTH = "the cat sat on a mat by the door", "the cat sat on the mat near the door today"
SCHEMA = {
    "$defs": {"Size": {"enum": ["S", "M"]}},
    "type": "object",
    "required": ["size"],
    "properties": {"size": {"$ref": "#/$defs/Size"}, "inner": {"$ref": "#"}},
}


def check(operation):
    return dict(type="string_check", operation=operation, reference="{{ item.truth }}")


def similar(metric):
    return dict(type="text_similarity", evaluation_metric=metric, reference="{{item.truth}}")


NUMBER = dict(type="number", reference="{{item.truth}}")
CAPTURE = dict(type="regex", pattern=r"(?s)<answer>(.*)</answer>", reference="{{item.truth}}")
# A grader, and then an answer, its row's truth and its reward.
CASES = [
    (check("eq"), [("Paris", "Paris", 1), ("paris", "Paris", 0), ("7", 7, 1)]),
    (check("ne"), [("a", "b", 1), ("a", "a", 0)]),
    (check("like"), [("It is Paris.", "Paris", 1), ("it is paris", "Paris", 0)]),
    (check("ilike"), [("in KÖLN (1.5)", "köln (1.5)", 1), ("axb", "a.b", 0)]),
    (similar("bleu"), [(GUESS, TRUTH, sacrebleu.sentence_bleu(GUESS, [TRUTH]).score / 100)]),
    (similar("rouge_1"), [(GUESS, TRUTH, 14 / 19), ("no", TRUTH, 0)]),
    (similar("rouge_2"), [(GUESS, TRUTH, 8 / 17)]),
    (similar("rouge_l"), [("b a c", "a b c", 2 / 3)]),
    (similar("gleu"), [(GUESS, TRUTH, 14 / 34)]),
    (similar("fuzzy_match"), [("kitten", "sitting", 8 / 13), ("é", "é", 1)]),
    (dict(type="regex", pattern=r"^\d+$"), [("123", "", 1), ("12a", "", 0)]),
    (CAPTURE, [("<answer>\n42\n</answer>", 42, 1), ("<answer>4</answer> 42", 42, 0)]),
    (
        NUMBER,
        [
            ("3 + 4 is 7.", 7, 1),
            ("7, no: 8", 7, 0),
            ("$1,250.00", "#### 1250", 1),
            ("none", 0, 0),
            ("so -3", -3, 1),
            ("5-3", 3, 1),
        ],
    ),
    (NUMBER | dict(tolerance=0.01), [("3.14", 3.14159, 1), ("3.1", 3.14159, 0)]),
    (
        dict(type="json_schema", schema=SCHEMA),
        [
            ('{"size": "M"}', "", 1),
            ('{"size": "L"}', "", 0),
            ('{"size": "M", "inner": {}}', "", 0),
            ("{", "", 0),
            (9999 * "[", "", 0),
        ],
    ),
]


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    model = make_writer(tmp_path_factory.mktemp("writer"))
    return dict(
        method="grpo",
        model=model,
        num_generations=2,
        per_device_train_batch_size=2,
        max_completion_length=1,
        shuffle_dataset=False,
        num_train_epochs=1,
    )


def rewards_of(folder, keys, grader, rows):
    file = write_rows(folder / "rows.jsonl", [{"prompt": "ba"} | row for row in rows])
    return column(
        train_warm(folder / "out", train_file=file, graders=json.dumps([grader]), **keys), "reward"
    )


@pytest.mark.parametrize(("grader", "cases"), CASES, ids=[grader["type"] for grader, _ in CASES])
def test_each_grader(tmp_path, keys, grader, cases):
    rows = [{"guess": guess, "truth": truth} for guess, truth, _ in cases]
    found = rewards_of(tmp_path, keys, grader | dict(input="{{item.guess}}"), rows)
    assert found == approx([reward for *_, reward in cases])


def test_a_formula_joins_graders_that_read_nested_fields(tmp_path, keys):
    parts = dict(
        same=check("eq") | dict(input="{{item.guesses[1].text}}"),
        lacking=check("eq") | dict(input="{{sample.output_json.city}}"),
    )
    grader = dict(type="multi", graders=parts, calculate_output="max(same, lacking) * 3 - 0.5 ^ 2")
    rows = [{"guesses": [{}, {"text": text}], "truth": "a"} for text in "ab"]
    assert rewards_of(tmp_path, keys, grader, rows) == [2.75, -0.25]


@pytest.mark.parametrize(
    ("grader", "cause"),
    [
        (check("eq") | dict(reference="{{item.answer}}"), "line 2"),
        (NUMBER, "needs a number, and its reference is 'many'"),
        (check("equals"), "the choices are eq, ilike, like, ne"),
        (check("eq") | dict(refrence="a"), "refrence"),
        (check("eq") | dict(input="{{completion}}"), "completion"),
        (similar("cosine"), "'cosine' is not supported"),
        (dict(type="regex", pattern="("), "the grader 'regex'"),
        (dict(type="python", source="print(1)"), "a worker runs no code"),
        (dict(type="json_schema", schema={"$ref": "other.json"}), "the grader 'json_schema'"),
        (dict(type="json_schema", schema={"anyOf": [{"$ref": "#"}]}), "leads back to itself"),
        (dict(type="json_schema", schema={"$ref": "#/$defs/none"}), "#/$defs/none"),
        (
            dict(type="multi", graders=dict(a=check("eq")), calculate_output="a + b"),
            "calculate_output",
        ),
    ],
    ids=str,
)
def test_a_grader_that_cannot_work_is_refused_before_any_step(tmp_path, keys, grader, cause):
    rows = [{"prompt": "ba", "truth": 1, "answer": "a"}, {"prompt": "be", "truth": "many"}]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    assert cause in refusal("check", train_file=file, graders=json.dumps(grader), **keys)


@pytest.mark.parametrize("formula", ["log(a)", "a / a"])
def test_a_reward_that_is_not_finite_fails_the_job_with_its_row(tmp_path, keys, formula):
    grader = dict(type="multi", graders=dict(a=check("eq")), calculate_output=formula)
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "ba", "truth": "never"}])
    message = refusal(
        "run", train_file=file, graders=json.dumps(grader), output_dir=tmp_path / "out", **keys
    )
    assert "the grader multi, on an answer to rows.jsonl, line 1: it gave" in message
