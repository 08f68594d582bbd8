"""`hone check` and `hone init`, and the same findings in a job's log and its model card."""

import hashlib
import json
import re
import shutil

import numpy as np
import pytest
import yaml
from huggingface_hub import ModelCard

from support.chats import CHAT, Check
from support.models import counting_rows, edit_json, make_model
from support.programs import column, hone, refusal, train, write_rows

GOOD = {"input_ids": [5, 6, 7]}


def test_the_figures(tmp_path, job):
    rows = counting_rows(200)
    held = [rows[7], GOOD, rows[9]]
    keys = dict(
        model=job["model"],
        train_file=write_rows(tmp_path / "a.jsonl", rows),
        validation_file=write_rows(tmp_path / "b.jsonl", held),
        max_length=20,
    )
    found = Check(**keys)
    lengths = [len(row["labels"]) for row in rows]
    percentiles = np.percentile(lengths, [0, 50, 90, 99, 100], method="inverted_cdf")
    learnt = sum(label != -100 for row in rows for label in row["labels"][1:20])
    duplicates = len(rows) - len({tuple(row["input_ids"]) for row in rows})
    assert list(found.train["lengths"].values()) == list(percentiles)
    assert (found.train["rows"], found.train["learnt_tokens"]) == (200, learnt)
    assert found.train["cut"]["count"] == sum(length > 20 for length in lengths)
    assert found.train["duplicates"]["count"] == duplicates > 0
    assert found.parts["validation_file"]["overlap"] == {"count": 2, "places": [1, 3]}
    assert "b.jsonl: 2 rows overlapping with the training rows: lines 1, 3" in found.log

    text = hone("check", **keys).stdout
    for line in (
        "shape +token ids",
        "rows +200 +3",
        f"learnt tokens +{learnt} ",
        f"duplicates +{duplicates} +0",
        "overlap with training +2",
        "75 steps of 8 examples",
    ):
        assert re.search(f"^{line}", text, re.MULTILINE), text


def test_show_marks_what_is_learnt(tmp_path, job, chat_model):
    rows = [{"messages": [CHAT[0], {**CHAT[1], "content": "Oui 🙂\x1b[2J"}, *CHAT[2:]]}] * 3
    text = hone(
        "check", model=chat_model, train_file=write_rows(tmp_path / "a.jsonl", rows), show=2
    ).stdout
    assert re.findall(r"^== line (\d)", text, re.MULTILINE) == ["1", "2"]
    marked = "<|im_start|>assistant\n⟦Oui 🙂\\x1b[2J<|im_end|>⟧\n<|im_start|>user"
    assert text.count(f"{CHAT[0]['content']}<|im_end|>\n{marked}") == 2
    assert text.endswith(f"⟦{CHAT[3]['content']}<|im_end|>⟧\n\n")

    file = write_rows(
        tmp_path / "b.jsonl", [{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8]}]
    )
    (shown,) = Check(model=job["model"], train_file=file, show=5).report["shown"]
    assert shown["sequences"] == [
        [{"text": "5 6", "learnt": False}, {"text": " 7 8", "learnt": True}]
    ]


def test_every_bad_row_is_listed_whether_it_refuses_the_job_or_is_skipped(tmp_path, job):
    file = write_rows(tmp_path / "a.jsonl", [GOOD, {"input_ids": [5, 99]}] * 150)
    keys = dict(model=job["model"], train_file=file)
    refused = hone("check", "--json", check=False, **keys)
    assert refused.returncode == 1
    assert "Correct the 150 bad rows, or set skip_invalid_rows" in refused.stderr
    assert [rows["first"] for rows in json.loads(refused.stdout)["bad_rows"]] == [*range(2, 301, 2)]

    skipped = Check(**keys, skip_invalid_rows=True)
    assert (len(skipped.examples), skipped.report["bad_row_count"]) == (150, 150)
    assert "150 bad rows skipped" in skipped.log
    for log in (refused.stderr, skipped.log):
        listed = ", ".join(re.findall(r"a.jsonl, lines ([\d, ]+\d)", log))
        assert listed == ", ".join(map(str, range(2, 301, 2))) and log.count("input_ids gives") == 1


def test_a_long_run_of_one_fault_is_one_line(tmp_path, job):
    file = write_rows(tmp_path / "a.jsonl", [GOOD] + [{"body": "x"}] * 5000)
    message = refusal("check", model=job["model"], train_file=file)
    assert "a.jsonl, lines 2 to 5001 (5000 rows): it has the fields [body]" in message


def test_rows_are_held_out_by_seed(tmp_path, job):
    rows = [{"input_ids": [5 + number // 10, 5 + number % 10]} for number in range(100)]
    keys = dict(model=job["model"], train_file=write_rows(tmp_path / "a.jsonl", rows))
    assert list(Check(**keys).parts) == ["train_file"]
    first, again, other = (
        Check(**keys, validation_split_percentage=10, seed=seed) for seed in (1, 1, 2)
    )
    assert first.examples == again.examples != other.examples
    held = first.parts["validation_file"]
    assert (first.train["rows"], held["rows"], held["overlap"]["count"]) == (90, 10, 0)


def test_a_queued_job_has_the_submitted_bytes_and_the_checks_findings(tmp_path, cluster, job):
    file = write_rows(tmp_path / "a.jsonl", [GOOD, {"body": "x"}, GOOD])
    submitted = hashlib.sha256(file.read_bytes()).hexdigest()
    keys = job | dict(train_file=file, max_steps=1)
    strict, lenient = cluster.submit(**keys), cluster.submit(**keys, skip_invalid_rows=True)
    write_rows(file, counting_rows(9))
    cluster.start_worker()

    assert (
        "a.jsonl, line 2: it has the fields [body]"
        in cluster.hone("wait", strict, check=False).stderr
    )
    cluster.hone("wait", lenient)
    log = cluster.hone("logs", lenient).stdout
    assert re.search(r"1 bad row skipped:\s+\S*a.jsonl, line 2", log)
    assert "1 row duplicating an earlier one: line 3" in log
    cluster.hone("download", lenient, output_dir=tmp_path / "out")
    assert submitted in (tmp_path / "out" / "README.md").read_text()


def test_tokens_are_cached_by_all_that_decides_them(tmp_path, chat_model):
    model = shutil.copytree(chat_model, tmp_path / "model")
    file = write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": CHAT[:2]}] * 2)
    cache = tmp_path / "cache"

    def check(**keys):
        return Check(model=model, train_file=file, env={"HONE_TOKEN_CACHE": str(cache)}, **keys)

    first, again = check(), check(learning_rate=1, seed=7, max_steps=5)
    assert (first.report["from_cache"], again.report["from_cache"]) == (False, True)
    assert (again.examples, again.log, again.report["total_steps"]) == (
        first.examples,
        first.log,
        5,
    )
    for tokens in cache.glob("*/*.tokens"):
        tokens.write_bytes(tokens.read_bytes()[:-4] + bytes(4))
    assert check().examples == first.examples

    for keys in (
        dict(overwrite_cache=True),
        dict(max_length=60),
        dict(packing=True),
        dict(chat_template="chatml"),
        dict(assistant_only_loss=False),
        dict(validation_split_percentage=50, seed=1),
        dict(validation_split_percentage=50, seed=2),
    ):
        assert not check(**keys).report["from_cache"], keys
    for change in (
        lambda: write_rows(file, [{"messages": CHAT}]),
        lambda: edit_json(model / "tokenizer_config.json", eos_token="<|endoftext|>"),
        lambda: (model / "chat_template.jinja").write_text(
            "{{ messages | map(attribute='content') | join(' ') }}"
        ),
        lambda: edit_json(model / "config.json", max_position_embeddings=999),
    ):
        assert check().report["from_cache"]
        change()
        assert not check().report["from_cache"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict(vocab_size=999), "model.embed_tokens.weight has the shape"),
        (dict(num_hidden_layers=1), "which the config does not account for"),
        (dict(num_hidden_layers=9), "model.safetensors lacks model.layers."),
    ],
    ids=str,
)
def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, job, changes, words):
    model = shutil.copytree(job["model"], tmp_path / "model")
    edit_json(model / "config.json", **changes)
    assert words in refusal("check", **job | dict(model=model))
    (model / "model.safetensors").unlink()
    hone("check", **job | dict(model=model))


def test_an_adapter_or_a_checkpoint_of_other_sizes_is_refused(tmp_path, job):
    train(tmp_path / "out", **job, lora_r=4, save_steps=4)
    resumed = dict(resume_from_checkpoint=tmp_path / "out" / "checkpoint-4", lora_alpha=16)
    assert "lora_A.weight has the shape [4, " in refusal("check", **job, **resumed, lora_r=8)
    wider = job | dict(model=make_model(tmp_path / "wider", intermediate_size=200))
    assert "has the shape" in refusal("check", **wider, adapter_name_or_path=tmp_path / "out")


def test_init_writes_a_job_that_runs(tmp_path, job):
    rows = write_rows(tmp_path / "my: rows #1.jsonl", counting_rows(120))
    file = tmp_path / "job.yaml"
    hone("init", model=job["model"], train_file=rows, output=file, hub_token="hf_secret")
    text = file.read_text()
    assert "120 rows of token ids" in text and "hf_secret" not in text
    assert all(block.startswith("# ") for block in text.split("\n\n"))
    assert yaml.safe_load(text)["train_file"] == str(rows)
    hone("run", file, output_dir=tmp_path / "out", max_steps=2, backend="cpu", hub_token=False)
    assert {"adapter_config.json", "eval_results.json"} <= {
        p.name for p in (tmp_path / "out").iterdir()
    }

    assert "job.yaml exists" in refusal("init", **job, output=file)
    assert file.read_text() == text


def test_init_says_what_stands_in_a_jobs_way(tmp_path, job):
    rows = write_rows(tmp_path / "a.jsonl", [{"ask": "a", "reply": "b"}])
    result = hone("init", model=job["model"], train_file=rows, output=tmp_path / "job.yaml")
    assert "it has the fields [ask, reply]" in result.stderr
    assert "\n# rename_columns: " in (tmp_path / "job.yaml").read_text()


def test_a_model_card_says_how_to_make_the_result_again(tmp_path, job, validation_file):
    state = train(
        tmp_path / "out", **job, validation_file=validation_file, lora_r=2, hub_token="hf_secret"
    )
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.library_name == "peft"
    losses = column(state, "eval_loss")
    assert f"| `eval_loss` | {losses[0]:.4f} | {losses[-1]:.4f} |" in card.text
    assert f"Hone {hone('--version').stdout.strip()} trained" in card.text
    for file in (job["train_file"], validation_file):
        assert hashlib.sha256(file.read_bytes()).hexdigest() in card.text
    assert "hf_secret" not in card.text

    given, defaults = re.findall(r"```yaml\n(.*?)```", card.text, re.DOTALL)
    assert yaml.safe_load(defaults)["adam_beta2"] == 0.999
    (tmp_path / "job.yaml").write_text(given)
    assert yaml.safe_load(given)["train_file"] == "train.jsonl"
    paths = dict(model=job["model"], train_file=job["train_file"], validation_file=validation_file)
    hone("run", tmp_path / "job.yaml", **paths, output_dir=tmp_path / "again")
    first, second = (tmp_path / name / "adapter_model.safetensors" for name in ("out", "again"))
    assert first.read_bytes() == second.read_bytes()
