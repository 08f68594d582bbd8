"""Data sets by name: the splits that `datasets` finds, from a folder or a stand-in for the Hub."""

import json
import shlex

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import ModelCard

from support import oracle
from support.chats import CHAT, Check
from support.hub import COMMIT, DATASET, Hub
from support.models import SMOLLM, copy_pretrained, make_model
from support.programs import column, hone, read_state, refusal, write_rows

CONFIGS = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: "small/a-*"}
  - {split: test, path: [small/b.jsonl, "**/c.jsonl"]}
- config_name: large
  default: true
  data_dir: large
---
Some rows.
"""
WITH_CONFIGS = [
    "small/a-1.jsonl",
    "small/a-2.jsonl",
    "small/b.jsonl",
    "x/y/c.jsonl",
    "large/train.jsonl",
    "large/dev.jsonl",
]


def write_dataset(folder, files, card=None):
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), folder / name)
        else:
            write_rows(folder / name, rows)
    if card:
        (folder / "README.md").write_text(card)
    return folder


def numbered(names):
    return {name: [{"input_ids": [5, 6 + number]}] for number, name in enumerate(names)}


@pytest.fixture
def serve(tmp_path):
    hubs = []

    def start(files, card=None):
        hub = Hub(write_dataset(tmp_path / "served", files, card), is_dataset=True)
        hubs.append(hub)
        return hub, {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": "",
            "HF_TOKEN": "",
        }

    yield start
    for hub in hubs:
        hub.shutdown()


@pytest.mark.parametrize(
    ("names", "card", "config"),
    [
        (["rows.jsonl", "more.jsonl", "notes.txt"], None, None),
        (
            ["train.jsonl", "my_train_2.jsonl", "valid.jsonl", "test.jsonl", "contest.jsonl"],
            None,
            None,
        ),
        (["train/a.jsonl", "train/test.jsonl", "eval/a.jsonl"], None, None),
        (
            [
                f"data/{split}-0000{n}-of-00002.parquet"
                for split in ("train_sft", "test")
                for n in (0, 1)
            ],
            None,
            None,
        ),
        (WITH_CONFIGS, CONFIGS, "small"),
        (WITH_CONFIGS, CONFIGS, None),
    ],
)
def test_splits_are_those_that_datasets_finds(tmp_path, job, names, card, config):
    folder = write_dataset(tmp_path / "set", numbered(names), card)
    splits = datasets.load_dataset(str(folder), config, cache_dir=tmp_path / "cache")
    for split, rows in splits.items():
        found = Check(
            model=job["model"],
            dataset_name=folder,
            dataset_config_name=config,
            dataset_train_split=split,
        )
        assert [example["input_ids"] for example in found.examples] == list(rows["input_ids"])


def test_only_what_a_job_uses_is_fetched_and_it_is_pinned(serve, job):
    names = [f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")]
    hub, env = serve(numbered(names))
    keys = dict(model=job["model"], dataset_name=DATASET)
    found = Check(**keys, env=env)
    assert (found.report["dataset_commit"], hub.downloads) == (COMMIT, [(names[0], 0)])
    assert Check(**keys, env=env | {"HF_HUB_OFFLINE": "1"}).examples == found.examples

    def sources(**more):
        return [part["name"] for part in Check(**keys, **more, env=env).parts.values()]

    assert sources(do_eval=True, do_predict=True) == names
    assert sources(dataset_test_split="test") == [names[0], names[2]]
    assert sources(validation_split_percentage=0) == names[:1]


def test_what_is_missing_is_named_with_what_there_is(serve, job):
    hub, env = serve(numbered(WITH_CONFIGS), CONFIGS)
    keys = dict(model=job["model"], dataset_name=DATASET, env=env)
    assert "set dataset_config_name to one of small, large" in refusal(
        "check", **keys, dataset_config_name="huge"
    )
    assert "has no split 'sft', only train, validation" in refusal(
        "check", **keys, dataset_train_split="sft"
    )
    assert "owner/other" in refusal("check", **keys | {"dataset_name": "owner/other"})
    hub.token = "hf_key"
    assert "is gated" in refusal("check", **keys)
    assert len(Check(**keys, hub_token="hf_key").examples) == 1


@pytest.fixture(scope="module")
def talking_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talking")
    make_model(
        folder, vocab_size=49152, hidden_size=8, num_attention_heads=2, max_position_embeddings=2048
    )
    copy_pretrained(SMOLLM, folder, "tokenizer.json", "tokenizer_config.json")
    return folder


# The commands of TRL's sft.py and of transformers' run_clm.py, as their makers document them.
SFT = """--model_name_or_path {model} --dataset_name {data} --learning_rate {rate}
  --num_train_epochs 1 --packing --per_device_train_batch_size 2 --gradient_accumulation_steps 8
  --eos_token '<|im_end|>' --eval_strategy steps --eval_steps 100 {lora} --output_dir {out}
  --push_to_hub"""
CLM = """--model_name_or_path {model} {data} --per_device_train_batch_size 8
  --per_device_eval_batch_size 8 --do_train --do_eval --output_dir {out}"""


@pytest.mark.parametrize(
    ("rate", "lora"), [("2.0e-5", ""), ("2.0e-4", "--use_peft --lora_r 32 --lora_alpha 16")]
)
def test_trls_commands(tmp_path, serve, talking_model, rate, lora):
    chats = [{"source": "x", "messages": CHAT, "num_turns": 4}]
    _, env = serve(
        {"data/train-00000-of-00001.parquet": chats * 30, "data/test-00000-of-00001.parquet": chats}
    )
    out = tmp_path / "out"
    words = shlex.split(
        SFT.format(model=talking_model, data=DATASET, rate=rate, lora=lora, out=out)
    )
    assert "a push needs a token" in refusal("run", *words, env=env)
    hone("run", *words, push_to_hub=False, env=env)
    assert json.loads((out / "train_results.json").read_text())["train_samples"] == 3
    assert (
        json.loads((out / "eval_results.json").read_text())["eval_loss"]
        < column(read_state(out), "eval_loss")[0]
    )
    oracle.load(*([talking_model, out] if lora else [out]))
    card = ModelCard.load(out / "README.md")
    assert card.data.datasets == [DATASET] and COMMIT in card.text


@pytest.mark.parametrize("source", ["dataset", "files"])
def test_run_clms_commands(tmp_path, serve, talking_model, source):
    lines = [
        "",
        " = A heading = \n",
        "",
        *(f" Sentence {number} of the text . \n" for number in range(16)),
    ]
    files = {
        f"raw-v1/{split}-00000-of-00001.parquet": [{"text": line} for line in lines]
        for split in ("train", "validation", "test")
    }
    _, env = serve(files)
    text = tmp_path / "text.txt"
    text.write_text("".join(lines))
    data = {
        "dataset": f"--dataset_name {DATASET} --dataset_config_name raw-v1",
        "files": f"--train_file {text} --validation_file {text}",
    }
    out = tmp_path / "out"
    hone("run", *shlex.split(CLM.format(model=talking_model, data=data[source], out=out)), env=env)
    losses = column(read_state(out), "eval_loss")
    assert losses[-1] < losses[0]
    assert json.loads((out / "eval_results.json").read_text())["perplexity"] > 1
    oracle.load(out)
