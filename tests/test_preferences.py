"""DPO, KTO and reward models are held to TRL, in every figure that it logs."""

import json
import math

import numpy
import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from pytest import approx
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from support import oracle
from support.methods import (
    assert_same_log,
    load_scorer,
    make_scorer,
    make_writer,
    pairs,
    save_tokenizer,
    train_in_trl,
)
from support.models import make_model
from support.parity import train_warm, warm_cluster
from support.programs import ROOT, column, generate, hone, read_state, train, write_rows

SETTINGS = dict(
    max_steps=12,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    warmup_steps=2,
    train_sampling_strategy="sequential",
    eval_strategy="steps",
    eval_steps=6,
    eval_on_start=False,
    logging_steps=1,
)
ROWS, HELD_OUT = pairs(24), pairs(6, seed=1)


def run(folder, method, model, rows=ROWS, held_out=HELD_OUT, name="result", **keys):
    files = dict(
        train_file=write_rows(folder / "train.jsonl", rows),
        validation_file=write_rows(folder / "validation.jsonl", held_out),
    )
    return train_warm(folder / name, method=method, model=model, **SETTINGS | files | keys)


def compare(folder, method, model, adapter=None, rows=ROWS, held_out=HELD_OUT, ours=None, **keys):
    load = load_scorer if method == "reward" else oracle.load
    theirs = load(model, adapter)
    # Beside an adapter TRL keeps a copy of that, and otherwise a second model.
    reference = None if adapter or method == "reward" else {"ref_model": load(model)}
    given = rows
    if method == "kto":
        # TRL shuffles the rows once, and this undoes it.
        order = numpy.random.default_rng(42).permutation(len(rows))
        given = [rows[index] for index in numpy.argsort(order)]
    state = train_in_trl(method, theirs, model, given, held_out, reference, **SETTINGS | keys)
    own = keys | (ours or {}) | dict(adapter_name_or_path=adapter)
    assert_same_log(run(folder, method, model, rows, held_out, **own), state)
    result = load(model, folder / "result") if adapter else load(folder / "result")
    ids = torch.tensor([[1, 3, 20, 21, 2, 4, 30, 31, 2]])
    torch.testing.assert_close(
        result.eval()(ids).logits, theirs.eval()(ids).logits, rtol=0, atol=1e-3
    )


def verdicts(rows):
    return [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
        for index, row in enumerate(rows)
        for side in ["chosen" if index % 3 else "rejected"]
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_writer(tmp_path_factory.mktemp("writer"))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        dict(loss_type=["ipo"], beta=0.5),
        dict(loss_type=["hinge", "sigmoid_norm"], beta=1.5),
        dict(loss_type=["robust"], label_smoothing=0.2),
        dict(loss_type=["sigmoid", "bco_pair", "sft"], loss_weights=[0.8, 0.2, 1.0]),
        dict(
            loss_type=["apo_zero", "apo_down", "nca_pair", "sppo_hard"], loss_weights=[1, 2, 3, 0.1]
        ),
        dict(max_length=17),
    ],
    ids=str,
)
def test_dpo_follows_trl(tmp_path, model, keys):
    compare(tmp_path, "dpo", model, **keys)


@pytest.mark.parametrize("chats", [True, False], ids=["chats", "texts"])
@pytest.mark.parametrize("method", ["dpo", "reward"])
def test_a_prompt_may_be_the_common_start_of_the_answers(tmp_path, method, chats):
    make = make_writer if method == "dpo" else make_scorer
    model = make(tmp_path / "model", "llama", **({} if chats else {"template": None}))
    rows, held_out = (
        [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in some]
        for some in (pairs(24, 0, chats), pairs(6, 1, chats))
    )
    compare(tmp_path, method, model, rows=rows, held_out=held_out)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "mixtral"])
def test_the_reference_of_an_adapter_that_is_continued_includes_it(tmp_path, family):
    model = make_writer(tmp_path / "model", family)
    settings = dict(init_lora_weights=False, target_modules=["q_proj", "o_proj"], lora_dropout=0.3)
    compare(tmp_path, "dpo", model, oracle.make_adapter(tmp_path / "adapter", model, **settings))


@pytest.mark.parametrize(
    "keys",
    [
        dict(beta=0.5, desirable_weight=0.7, undesirable_weight=1.4),
        dict(loss_type="apo_zero_unpaired"),
    ],
    ids=str,
)
def test_kto_follows_trl(tmp_path, model, keys):
    compare(tmp_path, "kto", model, rows=verdicts(ROWS), held_out=verdicts(HELD_OUT[:4]), **keys)
    if "loss_type" not in keys:
        assert max(column(read_state(tmp_path / "result"), "kl")) > 0.01


def test_kto_sets_no_side_of_a_pair_against_the_other(tmp_path, model):
    """So each side meets the rejected answer of the pair before, which is here always the same."""
    sides = {side: ROWS[0][side] for side in ("chosen", "rejected")}
    held_out = [{"prompt": row["prompt"]} | sides for row in HELD_OUT]
    rejected_only = [
        {"prompt": row["prompt"], "completion": sides["rejected"], "label": False}
        for row in HELD_OUT
    ]
    rows = [
        {"prompt": row["prompt"], "completion": sides["rejected"], "label": True} for row in ROWS
    ]
    found = [
        column(run(tmp_path, "kto", model, rows, some, name=str(index)), "eval_kl")[-1]
        for index, some in enumerate((held_out, rejected_only))
    ]
    assert found[0] == approx(found[1], rel=1e-4) and found[0] > 0.1


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("quantised", [False, True], ids=["lora", "qlora"])
def test_a_new_adapter_turned_off_gives_what_kept_scores_do(tmp_path, model, method, quantised):
    keys = dict(lora_r=4, load_in_4bit=quantised, train_sampling_strategy="random")
    turned_off = run(tmp_path, method, model, name="off", **keys)
    assert_same_log(run(tmp_path, method, model, precompute_ref_log_probs=True, **keys), turned_off)
    assert column(turned_off, "loss")[0] == approx(math.log(2) if method == "dpo" else 0.5)
    margins = column(turned_off, "rewards/margins")
    assert margins[0] == 0 and sum(margins[6:]) > 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "bert"])
def test_reward_follows_trl(tmp_path, family):
    # Without a padding token, the end token is one, and the score is read before it.
    model = make_scorer(
        tmp_path / "model", family, pad_token=None if family == "llama" else "<pad>"
    )
    rows = [row | {"margin": index / 10} for index, row in enumerate(ROWS)]
    compare(tmp_path, "reward", model, rows=rows, center_rewards_coefficient=0.05, max_length=25)


def test_so_does_a_reward_models_adapter(tmp_path):
    model = make_scorer(tmp_path / "model", "qwen3")
    config = LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS")
    get_peft_model(load_scorer(model), config).save_pretrained(tmp_path / "adapter")
    compare(tmp_path, "reward", model, tmp_path / "adapter")


@pytest.mark.parametrize("lora", [False, True], ids=["every weight", "lora"])
def test_a_language_model_becomes_a_reward_model_that_transformers_loads(tmp_path, lora):
    model = save_tokenizer(make_model(tmp_path / "model", "mistral"), pad_token=None)
    rows, held_out = pairs(24, chats=False), pairs(6, 1, chats=False)
    state = run(tmp_path, "reward", model, rows, held_out, lora_r=4 if lora else None)
    result = tmp_path / "result"
    head = json.loads((result / "head_config.json").read_text()) if lora else {}
    kind = AutoPeftModelForSequenceClassification if lora else AutoModelForSequenceClassification
    scorers = [kind.from_pretrained(result, **head)]
    if lora:
        hone("export", result, format="merged", output=tmp_path / "merged")
    scorers.append(load_scorer(tmp_path / "merged" if lora else result))
    tokenizer = AutoTokenizer.from_pretrained(result)
    texts = [
        row["prompt"] + row[side] + "</s>" for row in held_out for side in ("chosen", "rejected")
    ]
    for scorer in scorers:
        rewards = scorer(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
        margin = (rewards[:, 0] - rewards[:, 1]).mean().item()
        assert column(state, "eval_margin")[-1] == approx(margin, rel=1e-4)


def model_for(folder, method):
    return make_scorer(folder, "llama") if method == "reward" else make_writer(folder)


@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("dpo", dict(zero_stage=3, loss_type=["sigmoid", "sft"])),
        ("kto", dict(zero_stage=3, lora_r=4)),
        ("reward", dict(zero_stage=2)),
    ],
    ids=str,
)
def test_ranks_and_passes_change_only_the_rounding(tmp_path, method, keys):
    model = model_for(tmp_path / "model", method)
    common = {name: value for name, value in keys.items() if name != "zero_stage"}
    # An epoch's last step has one row.
    whole = run(tmp_path, method, model, ROWS[:21], name="whole", share_prefixes=False, **common)
    pieces = dict(
        per_device_train_batch_size=2, max_tokens_per_pass=30, gradient_checkpointing=True
    )
    assert_same_log(
        run(tmp_path, method, model, ROWS[:21], num_processes=2, **keys | pieces), whole
    )


@pytest.mark.parametrize("method", ["dpo", "kto", "reward"])
@pytest.mark.parametrize("lora", [False, True], ids=["every weight", "lora"])
def test_a_resume_ends_with_the_same_bytes(tmp_path, method, lora):
    keys = SETTINGS | dict(
        method=method,
        model=model_for(tmp_path / "model", method),
        train_file=write_rows(tmp_path / "rows.jsonl", ROWS),
        validation_file=write_rows(tmp_path / "held_out.jsonl", HELD_OUT),
        train_sampling_strategy="random",
        lora_r=4 if lora else None,
        dtype="bf16",
        save_steps=5,
        logging_steps=2,
    )
    cluster = warm_cluster()
    job = cluster.submit(**keys)
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=tmp_path / "whole")
    cluster.hone("download", job, step=5, output_dir=tmp_path / "fifth")
    checkpoint = tmp_path / "fifth" / "checkpoint-5"
    assert (checkpoint / "reference_scores.bin").exists() == (method != "reward" and not lora)
    resumed = train_warm(tmp_path / "resumed", resume_from_checkpoint=checkpoint, **keys)
    for name in ("loss", "eval_loss", "margin" if method == "reward" else "rewards/chosen"):
        assert column(resumed, name) == column(read_state(tmp_path / "whole"), name)
    file = "adapter_model.safetensors" if lora else "model.safetensors"
    assert (tmp_path / "resumed" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


def test_a_longer_resume_still_has_the_first_model_as_its_reference(tmp_path, model):
    keys = dict(lr_scheduler_type="constant", warmup_steps=0, train_sampling_strategy="random")
    whole = run(tmp_path, "kto", model, name="whole", max_steps=20, **keys)
    files = dict(train_file=tmp_path / "train.jsonl", validation_file=tmp_path / "validation.jsonl")
    train(
        tmp_path / "short", method="kto", model=model, **SETTINGS | files | keys | dict(max_steps=6)
    )
    checkpoint = tmp_path / "short" / "checkpoint-6"
    longer = run(tmp_path, "kto", model, max_steps=20, resume_from_checkpoint=checkpoint, **keys)
    assert column(longer, "loss") == column(whole, "loss")


def test_the_metrics_reach_the_log_the_report_and_tensorboard(tmp_path, model):
    cluster = warm_cluster()
    job = cluster.submit(
        method="dpo",
        model=model,
        train_file=write_rows(tmp_path / "rows.jsonl", ROWS),
        validation_file=write_rows(tmp_path / "held_out.jsonl", HELD_OUT),
        report_to="tensorboard",
        load_best_model_at_end=True,
        metric_for_best_model="rewards/margins",
        **SETTINGS,
    )
    cluster.hone("wait", job)
    cluster.hone("download", job, output_dir=tmp_path / "out")
    state = read_state(tmp_path / "out")
    margins = column(state, "rewards/margins")
    assert state["best_metric"] == max(column(state, "eval_rewards/margins"))
    assert f"rewards/margins {margins[-1]:.4f}" in cluster.hone("logs", job).stdout
    assert str(margins[-1]) in cluster.hone("logs", job, format="csv").stdout
    cluster.hone("report", job, output=tmp_path / "report.html")
    assert "eval_rewards/accuracies" in (tmp_path / "report.html").read_text()
    [file] = (tmp_path / "out").rglob("events.out.*")
    scalars = EventAccumulator(str(file)).Reload().Scalars("train/rewards/margins")
    assert [scalar.value for scalar in scalars] == approx(margins)


# As TRL's examples have them, but for the model, the data and the length of the run.
@pytest.mark.parametrize(
    "command",
    [
        "dpo --learning_rate 5.0e-7 --num_train_epochs 1 --per_device_train_batch_size 2"
        " --gradient_accumulation_steps 8 --eval_strategy steps --eval_steps 50"
        " --no_remove_unused_columns --use_peft --lora_r 32 --lora_alpha 16",
        "kto --per_device_train_batch_size 8 --num_train_epochs 1 --learning_rate 5e-7"
        " --lr_scheduler_type=cosine --gradient_accumulation_steps 1 --eval_steps 500"
        " --warmup_steps 0.1 --logging_first_step --use_peft --load_in_4bit"
        " --lora_target_modules=all-linear --lora_r=16 --lora_alpha=16",
        "reward --per_device_train_batch_size 8 --num_train_epochs 1 --learning_rate 1.0e-4"
        " --eval_strategy steps --eval_steps 50 --max_length 2048 --use_peft"
        " --lora_task_type SEQ_CLS --lora_r 32 --lora_alpha 16",
    ],
    ids=lambda command: command.split()[0],
)
def test_trls_commands_run_with_a_method(tmp_path, model, command):
    (tmp_path / "data").mkdir()
    for split, rows in {"train": ROWS, "test": HELD_OUT}.items():
        write_rows(tmp_path / "data" / f"{split}.jsonl", rows)
    keys = dict(
        model_name_or_path=model, dataset_name=tmp_path / "data", output_dir=tmp_path / "out"
    )
    hone("run", "--method", *command.split(), **keys)
    assert load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert column(read_state(tmp_path / "out"), "eval_loss")


@pytest.mark.long
@pytest.mark.parametrize("method", ["dpo", "kto", "reward"])
def test_a_real_model_learns_the_examples_preference(tmp_path, monkeypatch, method):
    monkeypatch.chdir(ROOT)
    hone("run", f"examples/preferences/{method}.yaml", output_dir=tmp_path)
    state = read_state(tmp_path)
    margins = column(state, "eval_margin" if method == "reward" else "eval_rewards/margins")
    assert margins[-1] > margins[0] + 2
    if method == "dpo":
        rows = "examples/preferences/validation.jsonl"
        answers = generate(model=tmp_path, messages=rows, max_new_tokens=30)
        assert all(answer["text"].endswith(", coming up.") for answer in answers)
