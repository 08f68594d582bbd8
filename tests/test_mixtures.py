"""Mixtures, slices, saved data sets, packing and truncation, against datasets and TRL."""

import json
import random
from collections import Counter

import datasets
import pyarrow.feather
import pytest
import trl
from trl.scripts.utils import DatasetMixtureConfig, get_dataset

from support.chats import Check
from support.parity import train_warm
from support.programs import column, hone, refusal, write_rows


def numbered(source, count):
    return [{"input_ids": [source, 3 + n // 60, 3 + n % 60]} for n in range(count)]


def ids_of(rows):
    return [row["input_ids"] for row in rows]


@pytest.fixture
def files(tmp_path):
    counts = {"a": (10, 41), "b": (11, 10)}
    return [
        str(write_rows(tmp_path / f"{name}.jsonl", numbered(*one))) for name, one in counts.items()
    ]


@pytest.fixture
def taken(job):
    return lambda **keys: ids_of(Check(model=job["model"], **keys).examples)


@pytest.mark.parametrize("fractions", [None, (0.5, 0.5), (0.9, 0.1)], ids=str)
def test_a_mixture_has_trls_rows(files, taken, fractions):
    entries = [{"path": "json", "data_files": file} for file in files]
    for entry, fraction in zip(entries, fractions or (), strict=False):
        entry["fraction"] = fraction
    theirs = get_dataset(DatasetMixtureConfig(datasets=[dict(entry) for entry in entries]))["train"]
    assert sorted(taken(datasets=json.dumps(entries))) == sorted(ids_of(theirs))


def test_weights_repeat_rows_evenly_and_leave_none_out(job, files):
    found = Check(
        model=job["model"], datasets=json.dumps([{"path": file, "weight": 1} for file in files])
    )
    copies = Counter(map(tuple, ids_of(found.examples)))
    assert len(copies) == 51 and {n for row, n in copies.items() if row[0] == 11} == {4, 5}
    assert [share["taken"] for share in found.train["shares"]] == [41, 41]
    assert found.train["duplicates"]["count"] == 0

    held = Check(
        model=job["model"],
        datasets=json.dumps([{"path": file, "weight": 1} for file in files]),
        test_split_size=12,
    )
    validation = held.parts["validation_file"]
    assert (validation["rows"], validation["overlap"]["count"]) == (12, 0)


@pytest.mark.parametrize(
    "split", ["train[:5%]", "train[10:20]", "train[-7:]+test[50%:]", "train[25%:-25%]", "extra"]
)
def test_slices_of_a_saved_folder_are_those_of_datasets(tmp_path, taken, split):
    splits = {"train": numbered(10, 50), "test": numbered(11, 9), "extra": numbered(12, 4)}
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    )
    saved.save_to_disk(tmp_path / "saved", num_shards={"train": 3, "test": 1, "extra": 1})
    files = {
        name: str(write_rows(tmp_path / f"{name}.jsonl", rows)) for name, rows in splits.items()
    }
    wanted = ids_of(
        datasets.load_dataset("json", data_files=files, split=split, cache_dir=tmp_path / "cache")
    )
    assert taken(dataset_name=tmp_path / "saved", dataset_train_split=split) == wanted
    assert taken(datasets=json.dumps([{"path": str(tmp_path / "saved"), "split": split}])) == wanted


def test_arrow_files_and_patterns_of_paths(tmp_path, job, taken, files):
    rows = numbered(10, 30)
    datasets.Dataset.from_list(rows * 2).save_to_disk(tmp_path / "one", num_shards=3)
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "one")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), tmp_path / "rows.feather")
    assert (
        taken(train_file=tmp_path / "one")
        == taken(train_file=tmp_path / "rows.feather")
        == ids_of(rows)
    )
    assert taken(train_file=tmp_path / "*.jsonl") == taken(train_file=files)

    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tmp_path / "all")
    assert "holds several splits" in refusal(
        "check", model=job["model"], train_file=tmp_path / "all"
    )
    (tmp_path / "cut.arrow").write_bytes((tmp_path / "rows.feather").read_bytes()[:200])
    assert "cut.arrow" in refusal("check", model=job["model"], train_file=tmp_path / "cut.arrow")


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_is_trls(tmp_path, job, strategy):
    draw = random.Random(0)
    rows = [
        {"input_ids": draw.choices(range(3, 60), k=draw.choice([*range(2, 24), 40]))}
        for _ in range(150)
    ]
    theirs = trl.pack_dataset(datasets.Dataset.from_list(rows), 24, strategy)
    keys = dict(train_file=write_rows(tmp_path / "rows.jsonl", rows), packing=True, max_length=24)
    ours = Check(
        model=job["model"], packing_strategy=None if strategy == "bfd" else strategy, **keys
    )
    assert ids_of(ours.examples) == [ids for ids in ids_of(theirs) if len(ids) > 1]


def test_keep_end_keeps_the_end(tmp_path, job):
    file = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(3, 23))}])
    [example] = Check(
        model=job["model"], train_file=file, max_length=5, truncation_mode="keep_end"
    ).examples
    assert example == {"input_ids": [18, 19, 20, 21, 22], "labels": [-100, 19, 20, 21, 22]}


def test_each_validation_set_has_its_own_metrics(tmp_path, job, files, validation_file):
    keys = job | dict(eval_steps=4, save_steps=4)
    sets = {"a": files[0], "b": {"path": files[1], "split": "train[:5]"}}
    best = dict(load_best_model_at_end=True, metric_for_best_model="eval_b_loss")
    both = train_warm(
        tmp_path / "both", **keys, validation_file=validation_file, validation_sets=sets, **best
    )
    alone = train_warm(tmp_path / "alone", **keys, validation_file=files[1], max_eval_samples=5)
    assert column(both, "eval_b_loss") == column(alone, "eval_loss")
    assert both["best_metric"] == min(column(both, "eval_b_loss")[1:])
    assert len(column(both, "eval_a_mean_token_accuracy")) == len(column(both, "eval_loss")) == 3
    card = (tmp_path / "both" / "README.md").read_text()
    assert "eval_a_loss" in card and str(tmp_path) not in card


def test_a_mixture_resumes_with_the_same_bytes_and_only_as_it_was(tmp_path, job, files):
    entries = [{"path": file, "weight": 1} for file in files]
    keys = job | dict(
        train_file=None,
        datasets=json.dumps(entries),
        packing=True,
        max_length=8,
        save_steps=4,
        backend="cpu",
    )
    hone("run", **keys, output_dir=tmp_path / "whole")
    keys["resume_from_checkpoint"] = tmp_path / "whole" / "checkpoint-4"
    train_warm(tmp_path / "rest", **keys)
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "rest")})
        == 1
    )
    entries[0]["weight"] = 2
    assert "training tokens" in refusal("check", **keys | dict(datasets=json.dumps(entries)))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"weight": -1}, "weight must be from 0"),
        ({"fraction": 0.5}, "give every entry a fraction"),
        ({"weight": 1e6}, "more than 1000 times"),
        ({"wieght": 2}, "unknown key 'wieght'"),
        ({"split": "train[5"}, "is no split"),
        ({"split": "test"}, "files have one split"),
        ({"type": "alpaca"}, "hone init --from"),
        ({"path": "nowhere/rows.jsonl"}, "datasets.0: there is no file"),
    ],
    ids=str,
)
def test_a_bad_entry_is_named(job, files, entry, words):
    entries = [{"path": files[0]} | entry, {"path": files[1]}]
    assert words in refusal("check", model=job["model"], datasets=json.dumps(entries))
