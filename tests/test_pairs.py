"""Sources and targets become the tokens that each family's tokenizer gives."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from support.chats import Check, learnt
from support.models import TOKENIZER_FILES, copy_pretrained, edit_json
from support.pairs import FAMILIES, T5_SMALL, make_translator, sentences, write_tokenizer
from support.programs import hone, refusal, write_rows

LANGUAGES = dict(source_lang="en_XX", target_lang="ro_RO")
ROWS = [
    *sentences()[:5],
    {
        "translation": {
            "en": " Two  spaces,\ta tab… and ﬁne 世界 ",
            "ro": "Două  spații\nși un rând ☃",
        }
    },
    {
        "translation": {
            "en": ">>ron<< We ship </s> it <unk>.",
            "ro": "Un <mask> și <extra_id_3> <pad>",
        }
    },
    {"translation": {"en": 30 * "We ship the rug. ", "ro": 30 * "Expediem covorul. "}},
]


def with_config(folder, family):
    config = FAMILIES[family] | {"vocab_size": 60_000}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def downloaded(folder, name, family):
    copy_pretrained(name, folder, *TOKENIZER_FILES)
    return with_config(folder, family)


def resaved(folder):
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    assert (folder / "tokenizer.json").exists()
    return folder


def with_added_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["the rug", "the r", "☃"])
    tokenizer.save_pretrained(folder)
    return folder


def named_only_by_the_model(folder):
    (folder / "tokenizer_config.json").write_text("{}")
    edit_json(folder / "config.json", tokenizer_class="MBart50Tokenizer")
    return folder


def of_no_family(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return with_config(folder, "bart")


MODELS = {
    "marian with added tokens": lambda folder: with_added_tokens(MODELS["marian"](folder)),
    "mbart-50, named by config.json": lambda folder: named_only_by_the_model(
        MODELS["mbart-50"](folder)
    ),
    "of no family": lambda folder: of_no_family(MODELS["t5"](folder)),
    "marian": lambda folder: with_config(write_tokenizer(folder, "Marian"), "marian"),
    "mbart": lambda folder: with_config(write_tokenizer(folder, "MBart"), "mbart"),
    "mbart-50": lambda folder: with_config(write_tokenizer(folder, "MBart50"), "mbart"),
    "mbart, resaved": lambda folder: resaved(MODELS["mbart"](folder)),
    "mbart-50, resaved": lambda folder: resaved(MODELS["mbart-50"](folder)),
    "t5, from spiece.model": lambda folder: with_config(write_tokenizer(folder, "T5"), "t5"),
    "t5": lambda folder: downloaded(folder, T5_SMALL, "t5"),
    "flan-t5": lambda folder: downloaded(folder, "google/flan-t5-small", "flan-t5"),
    "bart": lambda folder: downloaded(folder, "facebook/bart-large-cnn", "bart"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_ids_are_those_of_the_familys_tokenizer(tmp_path, name):
    model = MODELS[name](tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.src_lang, tokenizer.tgt_lang = "en_XX", "ro_RO"
    prefix = "translate: " if "t5" in name else ""
    keys = dict(max_source_length=40, max_target_length=50, source_prefix=prefix, **LANGUAGES)
    found = Check(model=model, train_file=write_rows(tmp_path / "rows.jsonl", ROWS), **keys)
    assert found.examples == [
        {
            "input_ids": tokenizer(
                prefix + row["translation"]["en"], max_length=40, truncation=True
            ).input_ids,
            "labels": tokenizer(
                text_target=row["translation"]["ro"], max_length=50, truncation=True
            ).input_ids,
        }
        for row in ROWS
    ]
    assert "with a source that is cut" in found.log and "with a target that is cut" in found.log


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    return make_translator(tmp_path_factory.mktemp("marian"), "Marian")


def test_pairs_come_in_several_forms(tmp_path, marian):
    pairs = [tuple(row["translation"].values()) for row in sentences()[:6]]
    wanted = Check(
        model=marian, train_file=write_rows(tmp_path / "rows.jsonl", sentences()[:6]), **LANGUAGES
    )
    for name, header, keys in [
        ("by-language.csv", ("EN", "ro"), LANGUAGES),
        ("by-code.tsv", ("en_XX", "ro_RO"), LANGUAGES),
        ("plain.csv", ("source", "target"), {}),
        ("completions.csv", ("prompt", "completion"), {}),
        ("summaries.csv", ("Article", "text"), dict(text_column="Article", summary_column="text")),
        ("renamed.csv", ("a", "b"), dict(rename_columns={"a": "source", "b": "target"})),
    ]:
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter="\t" if name.endswith("tsv") else ",").writerows(
                [header, *pairs]
            )
        assert (
            Check(model=marian, train_file=tmp_path / name, **keys).examples == wanted.examples
        ), name
    shown = hone("check", model=marian, train_file=tmp_path / "plain.csv", show=1).stdout
    assert f"{pairs[0][0]}</s>\n⟦{pairs[0][1]}</s>⟧" in shown


def test_a_decoder_learns_a_pair_as_a_completion(chat_model, examples_of):
    [example] = examples_of(chat_model, sentences()[:1], source_prefix="In Romanian: ", **LANGUAGES)
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    pair = sentences()[0]["translation"]
    assert f"In Romanian: {pair['en']}" in tokenizer.decode(example["input_ids"])
    assert learnt(tokenizer, example) == [pair["ro"] + "<|im_end|>"]


def test_what_is_no_pair_is_refused(tmp_path, marian, job):
    def check(rows, model=marian, **keys):
        return refusal(
            "check", model=model, train_file=write_rows(tmp_path / "rows.jsonl", rows), **keys
        )

    good = sentences()[:1]
    assert "set source_lang and target_lang" in check(good)
    bad = [
        *good,
        {"translation": {"en": "Hello", "de": "Hallo"}},
        {"translation": {"en": " ", "ro": "Da"}},
        {"text": "Hi"},
    ]
    message = check(bad, **LANGUAGES)
    assert "line 2: it has no text in 'ro'" in message and "line 3: its source is empty" in message
    assert "line 4: a model with an encoder takes pairs" in message
    assert "has the token 9999" in check([{"input_ids": [5], "labels": [9999]}])
    assert "only 128 positions" in check(good, max_source_length=129, **LANGUAGES)
    assert "not for a model with an encoder" in check(good, packing=True, **LANGUAGES)
    assert "PEFT would untie" in check(good, lora_r=2, modules_to_save="shared", **LANGUAGES)
    assert "are for a model with an encoder" in check(good, job["model"], max_target_length=9)
    assert "needs predict_with_generate" in check(good, metric_for_best_model="bleu")
    mbart = MODELS["mbart"](tmp_path / "mbart")
    assert "such as ro_RO; got 'ro'" in check(good, mbart, source_lang="en_XX", target_lang="ro")
    edit_json(mbart / "tokenizer_config.json", tokenizer_class="BarthezTokenizer")
    assert "'BarthezTokenizer' only from a tokenizer.json" in check(good, mbart, **LANGUAGES)


def test_characters_that_the_tokenizer_lacks_are_listed(tmp_path):
    rows = [
        {"source": "Is it on?", "target": target} for target in ("Yes.", '{"lamp": "on"}', "x < 3")
    ]
    found = Check(model=T5_SMALL, train_file=write_rows(tmp_path / "rows.jsonl", rows))
    assert "2 rows with characters that the tokenizer lacks" in found.log
    assert found.train["unknown_characters"]["places"] == [2, 3]


def test_a_reference_is_scored_as_it_was_written(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"source": "Is it on?", "target": "{Lampă} ☃"}])
    model = make_translator(tmp_path / "model", "Marian")
    keys = dict(validation_file=rows, predict_with_generate=True, generation_max_length=3)
    assert (
        "expected: {Lampă} ☃"
        in hone("run", model=model, **keys, output_dir=tmp_path / "out").stderr
    )


def test_held_out_rows_keep_their_own_limit(tmp_path):
    rows = [{"source": f"Row {at}", "target": 40 * "long "} for at in range(8)]
    limits = dict(max_target_length=8, val_max_target_length=32, validation_split_percentage=25)
    found = Check(model=T5_SMALL, train_file=write_rows(tmp_path / "rows.jsonl", rows), **limits)
    assert [part["longest_target"] for part in found.report["parts"]] == [8, 32]
