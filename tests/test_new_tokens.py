"""New tokens, and the rows of single tokens beside LoRA, against transformers and PEFT."""

import json
import random

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from pytest import approx
from safetensors.torch import load_file
from transformers import AutoTokenizer

from support import methods, oracle
from support.chats import Check
from support.families import VOCABULARY
from support.models import DISTILGPT2, SMOLLM, make_model, pretrained
from support.parity import HELD_OUT, compare, train_warm
from support.programs import column, generate, hone, refusal, write_rows

NEW = dict(added_tokens=["zzz", "ba"], additional_special_tokens=["<tool>"])
TIED_OR_NOT = pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])


def job_with_new_words(folder, **changes):
    draw = random.Random(0)
    rows = [
        {"prompt": methods.sentence(draw, 2, 5), "completion": " zzz <tool> ba"} for _ in range(16)
    ]
    model = methods.make_writer(folder / "model", **changes)
    return dict(model=model, train_file=write_rows(folder / "rows.jsonl", rows), **NEW)


def grown(folder):
    """As a user of transformers does it, with the mean in each new row."""
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(NEW["added_tokens"])
    tokenizer.add_special_tokens({"additional_special_tokens": NEW["additional_special_tokens"]})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[VOCABULARY:] = table.weight.data[:VOCABULARY].mean(0)
    return model, tokenizer


@TIED_OR_NOT
def test_full_tuning_follows_a_model_that_was_resized(tmp_path, tied):
    keys = job_with_new_words(tmp_path, tie_word_embeddings=tied)
    settings = dict(max_steps=12, learning_rate=3e-3, train_sampling_strategy="sequential")
    model, tokenizer = grown(keys["model"])
    examples = Check(**keys).examples
    assert examples[0]["input_ids"][-4:-1] == tokenizer("zzz <tool> ba").input_ids
    theirs = oracle.train(model, examples, **settings)
    ours = train_warm(tmp_path / "out", **keys, **settings)
    assert column(ours, "loss") == approx(column(theirs, "loss"), rel=1e-4)
    assert oracle.load(tmp_path / "out").config.vocab_size == VOCABULARY + 2
    saved = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert saved.get_vocab() == tokenizer.get_vocab()
    assert saved.decode(saved("zzz <tool>").input_ids, skip_special_tokens=True) == "zzz"


@TIED_OR_NOT
def test_the_rows_of_single_tokens_train_as_in_peft(tmp_path, tied):
    model = make_model(tmp_path / "model", tie_word_embeddings=tied)
    ids = [2, 5, 9, 30]
    tokens = ids if tied else {"embed_tokens": ids, "lm_head": ids}
    compare(
        tmp_path,
        model,
        oracle.make_adapter(tmp_path / "adapter", model, trainable_token_indices=tokens),
    )


@TIED_OR_NOT
def test_beside_lora_only_their_rows_are_trained_and_saved(tmp_path, tied):
    keys = job_with_new_words(tmp_path, tie_word_embeddings=tied)
    out = tmp_path / "out"
    state = train_warm(
        out, **keys, validation_file=keys["train_file"], lora_r=4, max_steps=40, learning_rate=2e-2
    )
    saved = load_file(out / "adapter_model.safetensors")
    assert [len(rows) for name, rows in saved.items() if "lora_" not in name] == (
        1 if tied else 2
    ) * [3]

    loaded = AutoPeftModelForCausalLM.from_pretrained(out)
    assert oracle.loss(loaded, Check(**keys).examples) == approx(
        column(state, "eval_loss")[-1], rel=1e-4
    )
    answers = generate(model=out, messages=keys["train_file"], max_new_tokens=6)
    assert any("zzz" in answer["text"] for answer in answers)

    hone("export", out, format="merged", output=tmp_path / "merged")
    merged = oracle.load(tmp_path / "merged")
    assert torch.allclose(
        oracle.logits(merged, HELD_OUT), oracle.logits(loaded, HELD_OUT), atol=1e-4
    )
    changed = (merged.lm_head.weight[:VOCABULARY] != oracle.load(keys["model"]).lm_head.weight).any(
        1
    )
    assert changed.nonzero().flatten().tolist() == [len(methods.SPECIAL)]
    again = keys | dict(adapter_name_or_path=out, added_tokens="yyy")
    assert 'cannot take the new token "yyy"' in refusal("check", **again)


@pytest.mark.parametrize("name", [SMOLLM, DISTILGPT2])
def test_a_real_tokenizer_grows_as_in_transformers(tmp_path, name):
    new = dict(
        added_tokens=["Hone wool", "hello", "naïve,x"], additional_special_tokens=["<|tool|>"]
    )
    text = "say Hone wool,<|tool|> hello naïve,x Hone"
    folder = make_model(tmp_path / "model", "gpt2", vocab_size=50257)
    theirs = AutoTokenizer.from_pretrained(pretrained(name))
    theirs.save_pretrained(folder)
    theirs.add_tokens(new["added_tokens"])
    theirs.add_tokens(new["additional_special_tokens"], special_tokens=True)
    (tmp_path / "job.json").write_text(json.dumps(new))
    keys = dict(model=folder, train_file=write_rows(tmp_path / "rows.jsonl", [{"text": text}]))
    [example] = Check(tmp_path / "job.json", **keys).examples
    assert example["input_ids"][:-1] == theirs(text).input_ids

    hone(
        "run",
        tmp_path / "job.json",
        **keys,
        max_steps=1,
        output_dir=tmp_path / "out",
        backend="cpu",
    )
    ours = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert ours(text).input_ids == theirs(text).input_ids and "<|tool|>" in ours.all_special_tokens
    assert oracle.load(tmp_path / "out").config.vocab_size == max(50257, len(theirs))


def test_an_adapter_learns_the_tokens_of_a_template_that_its_base_never_saw(tmp_path):
    template = methods.TEMPLATE.replace("{{ eos_token }}", "<system>")
    rows = [{"messages": row["prompt"] + row["chosen"]} for row in methods.pairs(16)]
    keys = dict(
        model=methods.make_writer(tmp_path / "model", template=template, tie_word_embeddings=False),
        train_file=write_rows(tmp_path / "rows.jsonl", rows),
        lora_r=2,
        max_steps=2,
    )
    log = hone("run", **keys, output_dir=tmp_path / "out", backend="cpu").stderr
    assert (
        "also trains the rows of <user>, <assistant>, <system>" in log and "are frozen" not in log
    )
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"embed_tokens": [3, 4, 5], "lm_head": [3, 4, 5]}
    oracle.load(keys["model"], tmp_path / "out")
    assert "its embeddings are frozen" in Check(**keys, trainable_token_indices="none").log


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (dict(added_tokens="a,a"), "given twice"),
        (dict(added_tokens="a"), "tokenizer that can grow"),
        (dict(lora_r=2, trainable_token_indices=VOCABULARY), "is past the model's"),
        (dict(lora_r=2, trainable_token_indices="<tool>"), "added_tokens takes their texts"),
        (dict(trainable_token_indices=3), "LoRA is off"),
    ],
    ids=str,
)
def test_tokens_that_cannot_be_had_are_refused(job, keys, words):
    assert words in refusal("check", **job | keys)
