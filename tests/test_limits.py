"""Past a stated limit, a quick and clear refusal."""

import shutil

import pytest

from support.api import Api, code_of
from support.models import SMOLLM, pretrained
from support.programs import refusal, write_rows

BOMB = "".join(f"k{i}: &k{i} [{', '.join([f'*k{i - 1}' if i else 'x'] * 9)}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB + "lr_scheduler_kwargs: {a: *k11}", "more than 100000 values"),
        ("lr_scheduler_kwargs: &a {a: *a}", "nested more than 32 deep"),
        ("lr_scheduler_kwargs: " + "[" * 100_000, "job.yaml"),
        ("run_name: " + "x" * 2**20, "too large for a job file"),
    ],
    ids=["aliases", "a cycle", "nesting", "size"],
)
def test_a_job_file(tmp_path, text, words):
    (tmp_path / "job.yaml").write_text(text)
    assert words in refusal("check", tmp_path / "job.yaml")


def test_a_row_and_a_config(tmp_path, job):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "' + "x" * (64 << 20) + '"}')
    assert "the row at line 1 is longer than 64 MiB" in refusal(
        "check", **job | {"train_file": rows}
    )
    rows.write_text('{"text": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert "nested more than 100 deep" in refusal("check", **job | {"train_file": rows})
    model = shutil.copytree(job["model"], tmp_path / "model")
    (model / "config.json").write_text(" " * (17 << 20))
    assert "config.json is larger than 16.0 MiB" in refusal("check", **job | {"model": model})


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (
            "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
            "takes too many steps",
        ),
        ("{{ 'x' | indent(5000000000, true) }}", "4.0 GiB of memory"),
    ],
    ids=["steps", "memory"],
)
def test_a_template(tmp_path, work, words):
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    message = refusal(
        "run",
        model=pretrained(SMOLLM),
        train_file=write_rows(tmp_path / "rows.jsonl", [chat] * 1000),
        chat_template=work + "{% for m in messages %}{{ m.content }}{% endfor %}",
        output_dir=tmp_path / "out",
        backend="cpu",
    )
    assert words in message


def test_a_request(cluster):
    call = Api(cluster)
    assert code_of(lambda: call.submit(chat_template="x" * 2**20)) == "INVALID_ARGUMENT"
    assert code_of(lambda: call.submit(chat_template="x" * 2**24)) == "RESOURCE_EXHAUSTED"
    rows = call.upload("train_file/rows", b"{}")
    inputs = [rows] + [rows | {"path": f"model_name_or_path/{index}"} for index in range(10_000)]
    job = {"spec": {"model_name_or_path": "a/b", "train_file": "x"}, "inputs": inputs}
    assert code_of(lambda: call("SubmitJob", job=job)) == "INVALID_ARGUMENT"
    call("SubmitJob", job=job | {"inputs": inputs[:-1]})
    larger_than_the_disk = dict(name="blobs/" + "0" * 64, size_bytes=2**41)
    assert code_of(lambda: call("WriteBlob", **larger_than_the_disk)) == "RESOURCE_EXHAUSTED"
