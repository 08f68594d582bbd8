"""Classifiers are held to Trainer, on encoders and on decoders."""

import csv
import json
import random
import re
import tempfile

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from pytest import approx
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

from support.methods import (
    ENCODERS,
    WORDS,
    assert_same_log,
    load_scorer,
    make_scorer,
    save_tokenizer,
    sentence,
)
from support.models import pretrained
from support.parity import SETTINGS, train_warm
from support.programs import ROOT, column, hone, json_lines, read_state, refusal, train, write_rows

KEYS = SETTINGS | dict(max_steps=12, eval_strategy="steps", eval_steps=6, eval_on_start=True)
SCORING = re.findall(r"^\| `(\w+)` \|.*\| all \|", (ROOT / "docs/families.md").read_text(), re.M)
LABELS = {
    "one": lambda draw: draw.randrange(3),
    "two": lambda draw: draw.randrange(2),
    "several": lambda draw: sorted(draw.sample(range(4), draw.randrange(4))),
    "number": lambda draw: round(draw.uniform(-2, 2), 3),
}
OUTPUTS = {"one": 3, "two": 2, "several": 4, "number": 1}


def labelled(count, kind="one", seed=0):
    draw = random.Random(seed)
    opening = sentence(draw, 6, 6)
    return [
        {"text": f"{opening} {sentence(draw, 1, 16)}", "label": LABELS[kind](draw)}
        | ({"text_pair": sentence(draw, 1, 16)} if index % 2 else {})
        for index in range(count)
    ]


def f1(predicted, right):
    return 2 * (predicted & right).sum() / max(predicted.sum() + right.sum(), 1)


def measure(kind, scores, labels):
    if kind == "number":
        return {"mse": ((scores[:, 0] - labels) ** 2).mean()}
    if kind == "several":
        predicted, right = scores > 0, labels > 0
        return {"accuracy": (predicted == right).all(1).mean(), "f1": f1(predicted, right)}
    predicted = scores.argmax(1)
    classes = [1] if kind == "two" else {*predicted, *labels}
    each = [f1(predicted == one, labels == one) for one in classes]
    return {"accuracy": (predicted == labels).mean(), "f1": sum(each) / len(each)}


def train_in_trainer(model, folder, kind, rows, held_out, max_length, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    has_types = getattr(model.config, "type_vocab_size", 1) > 1

    def encode(row):
        label = row["label"]
        if kind == "several":
            label = [float(number in label) for number in range(OUTPUTS[kind])]
        options = dict(truncation=True, max_length=max_length, return_token_type_ids=has_types)
        return dict(tokenizer(row["text"], row.get("text_pair"), **options), label=label)

    model.config.keys_to_ignore_at_inference = ["past_key_values", "aux_loss", "router_logits"]
    options = dict(use_cpu=True, disable_tqdm=True, logging_steps=1, save_strategy="no")
    with tempfile.TemporaryDirectory() as output:
        trainer = Trainer(
            model,
            TrainingArguments(output, per_device_eval_batch_size=100, **options, **settings),
            train_dataset=list(map(encode, rows)),
            eval_dataset=list(map(encode, held_out)),
            processing_class=tokenizer,
            compute_metrics=lambda result: measure(kind, result.predictions, result.label_ids),
        )
        trainer.train()
    return vars(trainer.state)


def run(folder, model, rows, held_out, name="result", **keys):
    files = dict(
        train_file=write_rows(folder / "train.jsonl", rows),
        validation_file=write_rows(folder / "validation.jsonl", held_out),
    )
    return train_warm(
        folder / name, method="classify", model=model, logging_steps=1, **KEYS | files | keys
    )


def compare(folder, model, kind="one", adapter=None, ours=None, **keys):
    rows, held_out = labelled(24, kind), labelled(12, kind, seed=1)
    theirs = load_scorer(model, adapter)
    state = train_in_trainer(theirs, model, kind, rows, held_out, 24, **KEYS | keys)
    own = keys | (ours or {}) | dict(adapter_name_or_path=adapter, max_length=24)
    assert_same_log(run(folder, model, rows, held_out, **own), state)
    result = load_scorer(model, folder / "result") if adapter else load_scorer(folder / "result")
    ids = torch.tensor([[1, 20, 21, 30, 31, 9, 2]])
    torch.testing.assert_close(
        result.eval()(ids).logits, theirs.eval()(ids).logits, rtol=0, atol=2e-3
    )


@pytest.mark.parametrize(
    "family",
    [
        *ENCODERS,
        *(
            pytest.param(name, marks=[] if name in ("llama", "gemma3") else pytest.mark.long)
            for name in SCORING
        ),
    ],
)
def test_every_weight_follows_trainer(tmp_path, family):
    compare(tmp_path, make_scorer(tmp_path / "model", family, labels=3))


@pytest.mark.parametrize(
    ("family", "kind", "keys"),
    [
        ("bert", "several", {}),
        ("mistral", "several", {}),
        ("roberta", "number", {}),
        ("distilbert", "two", dict(label_smoothing_factor=0.1)),
    ],
    ids=str,
)
def test_so_does_each_kind_of_label(tmp_path, family, kind, keys):
    compare(tmp_path, make_scorer(tmp_path / "model", family, OUTPUTS[kind]), kind, **keys)


@pytest.mark.parametrize("family", ENCODERS)
def test_so_does_an_adapter_of_pefts(tmp_path, family):
    model = make_scorer(tmp_path / "model", family, labels=3)
    config = LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS")
    get_peft_model(load_scorer(model), config).save_pretrained(tmp_path / "adapter")
    compare(tmp_path, model, adapter=tmp_path / "adapter")


def test_so_do_ranks_that_recompute_in_several_passes(tmp_path):
    model = make_scorer(
        tmp_path / "model", "modernbert", 3, classifier_pooling="cls", norm_bias=True
    )
    ranks = dict(num_processes=2, zero_stage=3, per_device_train_batch_size=2)
    compare(tmp_path, model, ours=ranks | dict(gradient_checkpointing=True, max_tokens_per_pass=25))


def make_masked_model(folder, family, **changes):
    """As encoders are published: without a classifier, and BERT even without its pooler."""
    config = AutoConfig.for_model(family, **ENCODERS[family] | changes)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return save_tokenizer(folder, encloses=True)


def named(count, seed=0):
    """The first word tells the class."""
    draw = random.Random(seed)
    classes = [draw.randrange(3) for _ in range(count)]
    names = ["spam", "ham", "eggs"]
    return [
        {"text": f"{WORDS[one]} {sentence(draw, 0, 2)}", "label": names[one]} for one in classes
    ]


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("keys", [{}, dict(lora_r=4, load_in_4bit=True), dict(lora_r=4)], ids=str)
def test_a_new_head_is_saved_whole_with_its_names(tmp_path, family, keys):
    model, held_out = make_masked_model(tmp_path / "model", family), named(9, seed=1)
    state = run(tmp_path, model, named(24), held_out, **keys)
    result, scorers = tmp_path / "result", []
    if keys == dict(lora_r=4):
        head = json.loads((result / "head_config.json").read_text())
        head["id2label"] = dict(enumerate(head["id2label"].values()))
        scorers.append(AutoPeftModelForSequenceClassification.from_pretrained(result, **head))
    if keys:
        hone("export", result, format="merged", output=(result := tmp_path / "merged"))
    batch = AutoTokenizer.from_pretrained(result)([row["text"] for row in held_out], padding=True)
    for scorer in [*scorers, load_scorer(result)]:
        assert scorer.config.id2label == {0: "eggs", 1: "ham", 2: "spam"}
        labels = [scorer.config.label2id[row["label"]] for row in held_out]
        inputs = dict(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels)
        loss = scorer(**{name: torch.tensor(each) for name, each in inputs.items()}).loss
        assert column(state, "eval_loss")[-1] == approx(loss.item(), rel=1e-5)


def test_f1_chooses_the_best_and_a_resume_under_dropout_ends_with_the_same_bytes(tmp_path):
    dropout = dict(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    keys = dict(
        KEYS,
        method="classify",
        model=make_masked_model(tmp_path / "model", "bert", **dropout),
        train_file=write_rows(tmp_path / "rows.jsonl", named(24)),
        validation_file=write_rows(tmp_path / "held_out.jsonl", named(12, seed=1)),
        load_best_model_at_end=True,
        metric_for_best_model="f1",
        eval_on_start=False,
        eval_steps=3,
        save_steps=6,
    )
    whole = train(tmp_path / "whole", **keys)
    assert whole["best_metric"] == max(column(whole, "eval_f1"))
    train_warm(tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-6", **keys)
    train_warm(tmp_path / "undropped", disable_dropout=True, **keys)
    weights = {
        run.name: (run / "model.safetensors").read_bytes() for run in tmp_path.glob("[wru]*/")
    }
    assert weights["whole"] == weights["resumed"] != weights["undropped"]


def test_a_trained_head_keeps_its_classes_unless_the_rows_have_others(tmp_path):
    model = make_scorer(tmp_path / "model", "bert", 3, id2label={0: "Spam", 1: "Ham", 2: "Eggs"})
    rows = [row for row in named(24) if row["label"] != "ham"]
    run(tmp_path, model, rows, rows, name="kept", max_steps=1)
    assert load_scorer(tmp_path / "kept").config.id2label == {0: "Spam", 1: "Ham", 2: "Eggs"}
    others = [row | {"label": row["label"] == "spam"} for row in rows]
    run(tmp_path, model, others, others, name="new", max_steps=1)
    assert load_scorer(tmp_path / "new").config.id2label == {0: "false", 1: "true"}

    renamed = [row | {"label": row["label"].replace("spam", "junk")} for row in named(24)]
    file = write_rows(tmp_path / "renamed.jsonl", renamed)
    assert "no classifier for these labels" in refusal(
        "check", method="classify", model=model, validation_file=file
    )
    assert (
        "a new one takes its place"
        in hone("check", method="classify", model=model, train_file=file).stderr
    )
    run(tmp_path, model, renamed, renamed, name="renamed", max_steps=1, learning_rate=0)
    assert not load_scorer(tmp_path / "renamed").classifier.weight.equal(
        load_scorer(model).classifier.weight
    )


def test_an_encoder_is_refused_for_what_it_cannot_do(tmp_path):
    model = make_masked_model(tmp_path / "model", "bert")
    rows = write_rows(tmp_path / "rows.jsonl", named(6))
    assert "only method: classify or reward" in refusal("check", model=model, train_file=rows)
    assert "cannot write text" in refusal("generate", model=model, prompt="ba")
    assert "does not train one" in refusal(
        "check", method="classify", model=model, validation_file=rows
    )
    assert "does not train one" in refusal(
        "export", model, format="merged", output=tmp_path / "out"
    )


PUBLISHED = {
    "google-bert/bert-base-uncased": ["vocab.txt"],
    "google-bert/bert-base-cased": ["tokenizer.json"],
    "distilbert/distilbert-base-uncased": ["tokenizer.json"],
    "FacebookAI/roberta-base": ["vocab.json", "merges.txt"],
    "answerdotai/ModernBERT-base": ["tokenizer.json"],
}
TEXTS = [
    {"text": "Héllo, wörld! 你好 [SEP] <s> don't", "label": "a"},
    {"text": "A man plays " * 9, "text_pair": "Somebody makes music " * 4, "label": "b"},
]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_give_transformers_tokens(tmp_path, name):
    model = pretrained(name, ("config.json", "tokenizer_config.json", *PUBLISHED[name]))
    rows, dump = write_rows(tmp_path / "rows.jsonl", TEXTS), tmp_path / "tokens.jsonl"
    hone("check", method="classify", model=model, train_file=rows, max_length=32, dump=dump)
    tokenizer = AutoTokenizer.from_pretrained(model)
    for row, ours in zip(TEXTS, json_lines(dump.read_text()), strict=True):
        wanted = tokenizer(row["text"], row.get("text_pair"), truncation=True, max_length=32)
        assert ours["input_ids"] == wanted.input_ids
        if "/bert" in name and "text_pair" in row:
            assert ours["token_type_ids"] == wanted.token_type_ids


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PUBLISHED if "-cased" not in name])
def test_a_real_encoder_learns_the_example(tmp_path, monkeypatch, name):
    monkeypatch.chdir(ROOT)
    hone("run", "examples/classify/job.yaml", model=name, output_dir=tmp_path)
    state = read_state(tmp_path)
    assert column(state, "eval_f1")[0] < 0.6 < 0.9 < state["best_metric"]
    lines = (ROOT / "examples/classify/validation.csv").read_text().splitlines()[1:]
    texts, labels = zip(*csv.reader(lines), strict=True)
    answers = pipeline("text-classification", tmp_path)(list(texts), top_k=None)
    chances = [{each["label"]: each["score"] for each in answer} for answer in answers]
    loss = (
        -torch.tensor([chance[label] for chance, label in zip(chances, labels, strict=True)])
        .log()
        .mean()
    )
    results = json.loads((tmp_path / "eval_results.json").read_text())
    assert results["eval_loss"] == approx(loss.item(), rel=1e-3, abs=1e-5)
