"""Whole jobs whose rows begin alike. tests/unit/prefix_test.cpp has random trees."""

import json
import random

import pytest
from pytest import approx

from support import oracle
from support.families import VOCABULARY, each_family
from support.llava import make_llava, token_rows
from support.models import make_model
from support.parity import SETTINGS, assert_same_steps, compare, warm_cluster
from support.programs import hone, outcome_of, write_rows


def forking_rows(count, seed=0):
    """Each goes on from a part of an earlier one, and may learn what they have in common."""
    draw = random.Random(seed)
    rows = [draw.choices(range(3, VOCABULARY), k=12)]
    while len(rows) < count:
        start = draw.choice(rows[-3:])[: draw.randint(6, 18)]
        rows.append(start + draw.choices(range(3, VOCABULARY), k=draw.randrange(7)))
    prompts = [draw.randrange(1, 6) for _ in rows]
    return [
        {"input_ids": ids, "labels": [-100] * n + ids[n:]}
        for ids, n in zip(rows, prompts, strict=True)
    ]


ROWS, HELD_OUT = forking_rows(29), forking_rows(9, seed=1)


def log_of(**keys):
    cluster = warm_cluster()
    job = cluster.submit(**keys)
    cluster.hone("wait", job)
    return job, cluster.hone("logs", job).stdout


@each_family("llama", "gemma4", "gpt_oss", "qwen3_5_moe_text")
def test_each_family_follows_trainer(tmp_path, family):
    model = make_model(tmp_path / "model", family)
    # At the usual rate, Trainer's own run of Gemma 4 on these rows ends 3e-4 from its run in fp64.
    compare(tmp_path, model, rows=ROWS, held_out=HELD_OUT, learning_rate=1e-3)


def test_so_do_ranks_that_cut_a_tree_into_passes(tmp_path):
    model = make_model(tmp_path / "model", "mixtral")
    ranks = dict(num_processes=2, zero_stage=3, per_device_train_batch_size=4)
    ours = ranks | dict(gradient_checkpointing=True, max_tokens_per_pass=30)
    compare(tmp_path, model, None, ROWS, HELD_OUT, ours, per_device_train_batch_size=8)


def test_questions_about_one_picture_share_it(tmp_path):
    model = make_llava(tmp_path / "model")
    rows = [
        row | {name: [*row[name][:-1], last] for name in ("input_ids", "labels")}
        for row in token_rows(tmp_path, model, [1, 2, 1, 0])
        for last in (7, 8, 9)
    ]
    keys = SETTINGS | dict(max_steps=6, logging_steps=1)
    theirs = oracle.train(oracle.load(model), rows, **keys)
    keys |= dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", rows))
    job, log = log_of(freeze_vision_tower=False, **keys)
    assert_same_steps(outcome_of(warm_cluster(), job)["state"], theirs, 1e-4)
    # The rows have 24 pictures in all, and a step sees each of its own once.
    assert "shared prefixes saved" in log and "of 14 images" in log


@pytest.fixture
def prompted(tmp_path):
    """A step has 8 rows, with 90 tokens in common and 10 of their own."""
    draw = random.Random(0)
    common = draw.choices(range(3, 60), k=90)
    own = [[index + 3, *draw.choices(range(3, 60), k=9)] for index in range(32)]
    rows = [{"input_ids": common + ids, "labels": [-100] * 90 + ids} for ids in own]
    shape = dict(hidden_size=128, intermediate_size=384, num_hidden_layers=4)
    model = make_model(tmp_path / "model", **shape)
    return dict(model=model, train_file=write_rows(tmp_path / "rows.jsonl", rows), max_steps=4)


def test_the_check_and_the_log_say_what_is_saved_and_the_memory_plan_knows_it(prompted):
    peaks = {}
    for shares in (True, False):
        keys = prompted | dict(lora_r=8, logging_steps=1, share_prefixes=shares)
        checked = json.loads(hone("check", "--json", **keys).stdout)
        job, log = log_of(**keys)
        peaks[shares] = warm_cluster().events(job, "metrics")[-1]["peak_memory_bytes"]
        assert checked["notes"] == (
            ["shared prefixes save about 79% of the tokens"] if shares else []
        )
        assert ("shared prefixes saved 2520 of 3200 tokens (79%)" in log) == shares
        assert checked["memory"]["cpu"]["peak_bytes"] == approx(peaks[shares], rel=0.1)
    assert peaks[True] < peaks[False] / 2


def test_under_dropout_nothing_is_shared_and_the_log_says_why(prompted):
    _, log = log_of(**prompted, use_peft=True)
    assert "prefixes are not shared, as lora_dropout is 0.05" in log and "saved 2520" not in log
    assert "saved 2520" in log_of(**prompted, use_peft=True, disable_dropout=True)[1]


@pytest.mark.parametrize("shared", [True, False])
def test_a_resume_shares_as_its_checkpoint_did_and_ends_with_the_same_bytes(
    tmp_path, prompted, shared
):
    keys = prompted | dict(save_steps=2, dtype="bf16")
    cluster = warm_cluster()
    whole, _ = log_of(**keys, share_prefixes=shared)
    cluster.hone("download", whole, step=2, output_dir=tmp_path / "half")
    keys["resume_from_checkpoint"] = tmp_path / "half" / "checkpoint-2"
    resumed, log = log_of(**keys)
    assert outcome_of(cluster, resumed)["weights"] == outcome_of(cluster, whole)["weights"]
    assert ("to keep the checkpoint's rounding" in log) != shared
    assert "rounding will differ" in log_of(**keys, share_prefixes=not shared)[1]
