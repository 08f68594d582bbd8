"""What `hone check` makes of the rows and the keys of the methods beside supervised tuning."""

import json

import pytest

from support.methods import make_scorer, make_writer
from support.programs import hone, json_lines, refusal, write_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


PAIR = {"prompt": "ba be", "chosen": "ca ce", "rejected": "da"}
TOKENS = {"prompt_ids": [1, 3, 7, 8, 2, 4], "chosen_ids": [12, 13, 2], "rejected_ids": [17, 2]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    writer = make_writer(tmp_path_factory.mktemp("writer"))
    encoder = make_scorer(tmp_path_factory.mktemp("encoder"), "bert", labels=2)
    return dict(sft=writer, dpo=writer, kto=writer, reward=writer, classify=encoder)


@pytest.fixture
def check(tmp_path, models):
    """Takes rows, or the text of a CSV file. Gives all that was printed, and the rows of tokens."""

    def keys_for(method, rows, **keys):
        file = tmp_path / "rows.csv"
        if isinstance(rows, str):
            file.write_text(rows)
        else:
            file = write_rows(tmp_path / "rows.jsonl", rows)
        return dict(method=method, model=models[method], train_file=file) | keys

    def run(method, rows, **keys):
        result = hone("check", **keys_for(method, rows, **keys), dump=tmp_path / "dump.jsonl")
        return result.stdout + result.stderr, json_lines((tmp_path / "dump.jsonl").read_text())

    run.refusal = lambda method, rows, **keys: refusal("check", **keys_for(method, rows, **keys))
    return run


def test_every_way_to_write_a_pair_gives_the_same_tokens(check):
    question, chosen, rejected = user("ba be"), assistant("ca ce"), assistant("da")
    rows = [
        PAIR,
        TOKENS,
        {"Question": "ba be", "Chosen": "ca ce", "Rejected": "da"},
        {"instruction": "ba", "input": "be", "chosen": "ca ce", "rejected": "da"},
        {"prompt": [question], "chosen": [chosen], "rejected": [rejected]},
        {"prompt": json.dumps([question]), "chosen": json.dumps([chosen]), "rejected": [rejected]},
        {"chosen": [question, chosen], "rejected": [question, rejected]},
        {"prompt": "ba be", "chosen": [question, chosen], "rejected": [question, rejected]},
        {"prompt": "ba be", "chosen": [chosen], "rejected": [rejected]},
        {"prompt": [question], "chosen": [question, chosen], "rejected": [question, rejected]},
        {
            "messages": [question, chosen],
            "chosen": [question, chosen],
            "rejected": [question, rejected],
        },
        {"prompt": "", "question": "ba be", "chosen": "ca ce", "rejected": "da"},
        {
            "input": {"messages": [question]},
            "preferred_output": [chosen],
            "non_preferred_output": [rejected],
        },
        {
            "conversations": [{"from": "human", "value": "ba be"}],
            "chosen": {"from": "gpt", "value": "ca ce"},
            "rejected": {"from": "gpt", "value": "da"},
        },
    ]
    assert check("dpo", rows)[1] == len(rows) * [TOKENS]
    assert check("dpo", "Pairs\nPrompt;Chosen;Rejected\n\nba be;ca ce;da\n")[1] == [TOKENS]


def test_kto_takes_verdicts_as_users_spell_them_and_splits_pairs(check):
    good, bad = (
        {"prompt_ids": TOKENS["prompt_ids"], "completion_ids": TOKENS[side], "label": label}
        for side, label in (("chosen_ids", True), ("rejected_ids", False))
    )
    rows = [PAIR, good, {"messages": [user("ba be"), assistant("da")], "kto_tag": False}]
    assert check("kto", rows)[1] == [good, bad, good, bad]
    table = "prompt,completion,label\nba be,ca ce,TRUE\nba be,da,0\nba be,ca ce,Yes\nba be,da,bad\n"
    printed, tokens = check("kto", table)
    assert tokens == 2 * [good, bad] and "answers weigh" not in printed
    assert (
        "the good answers weigh 6 in all, and the bad ones 2"
        in check("kto", table, desirable_weight=3)[0]
    )


def test_pairs_that_teach_nothing_are_named(check):
    rows = [
        PAIR,
        PAIR | {"rejected": "ca ce"},
        PAIR | {"chosen": "ca ce ci co", "rejected": "ca ce ci cu"},
        PAIR | {"prompt": "ba " * 9},
    ]
    printed, tokens = check("dpo", rows, max_length=9, show=1)
    assert "1 row whose two answers are equal: line 2" in printed
    assert "1 row whose two answers are equal once cut to max_length 9: line 3" in printed
    assert "1 row dropped, with nothing to learn within max_length 9: line 4" in printed
    assert "-- chosen:\n<s> <user> ba be </s> <assistant>⟦ ca ce </s>⟧\n-- rejected:" in printed
    assert len(tokens) == 3
    assert "1 row whose two answers are equal: line 2" in check("kto", rows)[0]
    assert (
        "2 rows dropped, being longer than max_length 9" in check("reward", rows, max_length=9)[0]
    )


@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_a_blank_prompt_is_still_a_prompt(check, method):
    printed, _ = check(method, "prompt,chosen,rejected\n,ca ce,ca da\n", show=1)
    assert "1 row with an empty prompt: line 2" in printed and "<user> </s> <assistant>" in printed


def labels_of(check, labels, **keys):
    printed, rows = check("classify", [{"text": "ba", "label": label} for label in labels], **keys)
    return printed, [row["label"] for row in rows]


@pytest.mark.parametrize(
    ("labels", "keys", "wanted"),
    [
        (["b", "a", "c"], {}, ["b", "a", "c"]),
        ([10, "9", 10.0, " 2 "], {}, ["10", "9", "10", "2"]),
        (["007", "010", "1E3"], {}, ["007", "010", "1E3"]),
        ([-1, 0, 1], dict(do_regression=False), ["-1", "0", "1"]),
        ([0.5, 2, "1.25"], {}, [0.5, 2, 1.25]),
        (["0,5", 3], dict(do_regression=True), [0.5, 3]),
        ([0.5, 1.5, 2.5], dict(do_regression=False), ["0.5", "1.5", "2.5"]),
        ([["b", "a"], [], '["c"]', "a"], {}, [["b", "a"], [], ["c"], ["a"]]),
        ([[0, 1, 1], [1.0, 0, 0]], {}, [["1", "2"], ["0"]]),
    ],
    ids=str,
)
def test_the_kind_of_label_follows_from_the_rows(check, labels, keys, wanted):
    assert labels_of(check, labels, **keys)[1] == wanted


def test_a_class_that_is_spelt_two_ways_or_never_trained_on_is_named(tmp_path, check):
    held_out = write_rows(tmp_path / "held_out.jsonl", [{"text": "be", "label": "neutral"}])
    printed, labels = labels_of(
        check, ["good", "Good ", "good", "bad"], validation_file=held_out, show=1
    )
    assert labels == ["good", "good", "good", "bad"]
    assert 'the labels "Good" and "good" are taken as one class, "good"' in printed
    assert 'no training row has the label "neutral"' in printed
    assert "bad (1), good (3)" in printed and 'label "good"\n<s> ba </s>' in printed


def test_smoothing_is_only_for_one_class_a_text(check):
    assert (
        "label_smoothing_factor has no effect"
        in labels_of(check, [0.5, 2], label_smoothing_factor=0.1)[0]
    )


def test_columns_may_be_named_as_for_transformers_script(check):
    table = "title,body,stars\nba,be bi,5\nca,ce,3\n"
    _, rows = check("classify", table, text_column_names="title,body", label_column_name="stars")
    assert rows[0] == {"input_ids": [1, 7, 8, 9, 2], "label": "5"}


TEXT = {"text": "ba", "label": "a"}


@pytest.mark.parametrize(
    ("method", "rows", "keys", "words"),
    [
        ("sft", [PAIR], {}, "set method to dpo, kto or reward"),
        ("sft", [{"sentence": "ba", "label": 1}], {}, "for method: classify"),
        ("dpo", [{"prompt": "ba", "completion": "be"}], {}, "such rows are for method: sft"),
        ("dpo", [{"prompt": "ba", "completion": "be", "label": 1}], {}, "for method: kto"),
        ("classify", [PAIR], {}, "needs [text, label]; such rows are for method: dpo"),
        ("kto", [{"prompt": "ba", "completion": "be"}], {}, "needs [completion, label]"),
        ("kto", [{"prompt": "ba", "completion": "be", "label": 3}], {}, "true or false, got 3"),
        ("dpo", [PAIR | {"chosen": [assistant("ca")]}], {}, "both be texts"),
        ("dpo", [{"chosen": [user("ba")], "rejected": [user("be")]}], {}, "no common message"),
        ("reward", [PAIR | {"margin": "wide"}], {}, "margin must be one number"),
        ("dpo", [{"query": "ba", "chosen": "ca ce", "rejected": "ca da"}], {}, "among [query]"),
        (
            "dpo",
            [{"messages": [user("ba"), assistant("ca")], "chosen": "ca", "rejected": "da"}],
            {},
            "its messages end with an answer",
        ),
        ("kto", [PAIR], dict(per_device_train_batch_size=1), "a step needs at least 2"),
        (
            "classify",
            [TEXT, TEXT | {"label": "b"}],
            dict(text_column_names="text,bdy"),
            "it has no field bdy",
        ),
        ("classify", [TEXT | {"label": label} for label in (0, 1, 2, -1)], {}, "the label -1"),
        ("classify", [TEXT | {"label": label} for label in ("a", "b", "a, b")], {}, "joins other"),
        ("classify", [TEXT | {"label": "[0 1 1]"}], {}, "a list that is not JSON"),
        ("classify", [TEXT | {"label": "1,200"}], dict(do_regression=True), "could mark thousands"),
        ("classify", [TEXT], {}, "every row has the label 'a'"),
        ("classify", [TEXT | {"label": " "}], {}, "its label is empty"),
        ("classify", [TEXT, TEXT | {"label": 0.5}], {}, "'0.5' and 'a'; set do_regression"),
        ("classify", [TEXT | {"label": "0,5"}], {}, "'0,5'; set do_regression"),
        ("classify", [TEXT | {"label": "['a', 'b']"}], {}, "Python's single quotes"),
        ("classify", [TEXT], dict(do_regression=True), "must be one number"),
        ("sft", [PAIR], dict(beta=0.2), "beta is for method: dpo or kto"),
        ("sft", [PAIR], dict(loss_type="ipo"), "ipo is for method: dpo"),
        ("dpo", [PAIR], dict(loss_type="aot"), "'aot' is not supported; method: dpo has sigmoid"),
        (
            "dpo",
            [PAIR],
            dict(loss_weights=[1, 2]),
            "loss_weights has 2 values, and loss_type has 1",
        ),
        ("dpo", [PAIR], dict(packing=True), "packing is for method: sft"),
        ("dpo", [PAIR], dict(ld_alpha=0.5), "ld_alpha"),
        ("dpo", [PAIR], dict(metric_for_best_model="f1"), "rewards/accuracies"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_meant_is_refused_by_name(check, method, rows, keys, words):
    assert words in check.refusal(method, rows, **keys)
