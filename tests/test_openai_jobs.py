"""Files, uploads, fine-tuning jobs and models, through the unchanged `openai` package."""

import csv
import hashlib
import io
import os
import re
from pathlib import Path

import httpx2
import openai
import pytest
from pytest import approx, raises

from support.programs import ROOT, Cluster, eventually, server_command
from support.web import as_lines, fetch, make_chatter, openai_client, said

ROWS = [{"messages": said(f"Count {n}", f"{n + 1} {n + 2}")} for n in range(12)]
SHORT = {"hone": {"max_steps": 2}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(make_chatter(tmp_path_factory.mktemp("models") / "base"))


@pytest.fixture(scope="module")
def service(tmp_path_factory, model):
    cluster = Cluster(tmp_path_factory.mktemp("openai"), secure=True)
    cluster.start_worker(model_root=Path(model).parent)
    cluster.add_user("ada")
    yield cluster
    cluster.close()


@pytest.fixture
def client(service):
    return openai_client(service, "ada")


def send(client, rows=ROWS, name="rows.jsonl"):
    return client.files.create(file=(name, as_lines(rows)), purpose="fine-tune").id


def ended(client, job, seconds=90):
    def look():
        now = client.fine_tuning.jobs.retrieve(job.id)
        return now.status in ("succeeded", "failed", "cancelled") and now

    return eventually(look, seconds)


@pytest.mark.one_folder
def test_a_files_life(cluster):
    client, content = openai_client(cluster), os.urandom(3_000_000) + b"\r\n--\r\n"
    made = client.files.create(file=("é 1.jsonl", content), purpose="fine-tune")
    twin = client.files.create(file=content, purpose="user_data")
    assert (made.bytes, made.filename, made.expires_at) == (len(content), "é 1.jsonl", None)
    assert client.files.wait_for_processing(made.id) == made
    assert [file.id for file in client.files.list(limit=1)] == [twin.id, made.id]
    assert [file.id for file in client.files.list(limit=1, order="asc")] == [made.id, twin.id]
    assert list(client.files.list(purpose="fine-tune")) == [made]

    assert (
        server_command(
            "backup", data_dir=cluster.data_dir, output_dir=cluster.folder / "copy"
        ).returncode
        == 0
    )
    assert client.files.delete(twin.id).deleted
    cluster.kill_server()
    cluster.start_server()
    assert client.files.content(made.id).content == content
    for file in client.files.list(limit=1):
        client.files.delete(file.id)
    with raises(openai.NotFoundError):
        client.files.content(made.id)
    eventually(lambda: not list((cluster.data_dir / "blobs").glob("?" * 64)))

    cluster.kill_server()
    cluster.data_dir = cluster.folder / "copy"
    cluster.start_server()
    assert client.files.content(twin.id).content == content


def test_files_expire_and_bad_ones_are_refused(client):
    lifetime = {"anchor": "created_at", "seconds": 2}
    brief = client.files.create(file=b"{}", purpose="fine-tune", expires_after=lifetime)
    assert brief.expires_at - brief.created_at in (1, 2)
    with raises(openai.BadRequestError, match="purpose must be fine-tune"):
        client.files.create(file=b"{}", purpose="assistants")
    with raises(openai.BadRequestError, match="empty"):
        client.files.create(file=b"", purpose="fine-tune")
    eventually(lambda: brief.id not in [file.id for file in client.files.list()])


def test_an_upload_in_parts(client):
    pieces = [os.urandom(70_000) for _ in range(3)]
    whole = b"".join(pieces)
    described = dict(filename="big.jsonl", mime_type="text/jsonl", purpose="fine-tune")
    upload = client.uploads.create(bytes=len(whole), **described)
    ids = [client.uploads.parts.create(upload.id, data=piece).id for piece in pieces[::-1]][::-1]
    with raises(openai.BadRequestError, match="the parts have 140000 bytes"):
        client.uploads.complete(upload.id, part_ids=ids[:2])
    checksum = hashlib.md5(whole).hexdigest()
    with raises(openai.BadRequestError, match="md5"):
        client.uploads.complete(upload.id, part_ids=ids[::-1], md5=checksum)
    done = client.uploads.complete(upload.id, part_ids=ids, md5=checksum)
    assert done.status == "completed" and client.files.content(done.file.id).content == whole
    assert client.uploads.complete(upload.id, part_ids=ids) == done

    given_up = client.uploads.create(bytes=5, **described)
    assert client.uploads.cancel(given_up.id).status == "cancelled"
    with raises(openai.BadRequestError, match="cancelled"):
        client.uploads.parts.create(given_up.id, data=b"12345")


@pytest.mark.one_folder
def test_a_large_file_takes_little_memory_and_counts_against_its_owner(start_cluster, tmp_path):
    cluster = start_cluster(max_user_storage="450MiB")
    client, file = openai_client(cluster), tmp_path / "large.jsonl"
    with file.open("wb") as stream:
        stream.truncate(200 << 20)
    made = client.files.create(file=file, purpose="fine-tune")
    with client.files.with_streaming_response.content(made.id) as response:
        assert sum(map(len, response.iter_bytes())) == 200 << 20
    status = Path(f"/proc/{cluster.server.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s+(\d+)", status)[1]) < 100_000 or "asan" in status
    with raises(openai.RateLimitError, match="max_user_storage"):
        client.uploads.create(bytes=300 << 20, filename="a", mime_type="x", purpose="fine-tune")


def test_a_job_from_its_file_to_its_model(service, client, model):
    jobs = client.fine_tuning.jobs
    files = dict(training_file=send(client), validation_file=send(client, ROWS[:3]))
    job = jobs.create(model=model, **files, suffix="count", seed=7, metadata={"team": "a"})
    assert (job.status, job.fine_tuned_model, job.seed) == ("validating_files", None, 7)
    became = {"n_epochs": 8, "batch_size": 1, "learning_rate_multiplier": 1}
    assert (
        job.hyperparameters.to_dict() == job.method.supervised.hyperparameters.to_dict() == became
    )
    client.files.delete(files["training_file"])

    job = ended(client, job)
    number = job.hone["id"]
    assert (job.status, job.error, job.metadata) == ("succeeded", None, {"team": "a"})
    assert (
        job.fine_tuned_model == f"ft:base:ada:count:{number}" and job.hone["keys"]["lora_r"] == 16
    )
    assert (job.training_file, job.validation_file) == tuple(files.values())
    steps = service.events(number, "metrics")
    assert job.trained_tokens == sum(step["tokens"] for step in steps) and len(steps) == 96

    events = list(jobs.list_events(job.id, limit=7))
    assert len(events) == len(service.events(number)) and events[0].message == "SUCCEEDED"
    losses = [event.data["train_loss"] for event in events if "train_loss" in event.data]
    assert losses[::-1] == [step["loss"] for step in steps]

    text = client.files.content(job.result_files[0]).text
    assert client.files.retrieve(job.result_files[0]).bytes == len(text)
    table = list(csv.DictReader(io.StringIO(text)))
    assert [float(row["train_loss"]) for row in table[1:]] == approx(losses[::-1])
    assert float(table[-1]["valid_loss"]) < float(table[0]["valid_loss"])

    checkpoints = list(jobs.checkpoints.list(job.id, limit=2))
    assert [checkpoint.step_number for checkpoint in checkpoints] == [96, 84, 72]
    for checkpoint in checkpoints:
        row = table[checkpoint.step_number]
        assert checkpoint.metrics.train_loss == approx(float(row["train_loss"]))
        assert checkpoint.metrics.full_valid_loss == approx(float(row["valid_loss"]))

    assert {job.fine_tuned_model, model} <= {listed.id for listed in client.models.list()}
    earlier = checkpoints[-1].fine_tuned_model_checkpoint
    for name in (job.fine_tuned_model, earlier, model):
        assert client.models.retrieve(name).id == name
    again = jobs.create(model=earlier, training_file=files["validation_file"], extra_body=SHORT)
    with raises(openai.NotFoundError):
        client.models.delete(f"ft:other:ada:count:{number}")
    assert client.models.delete(job.fine_tuned_model).deleted
    keys = service.ask("status", again.hone["id"])["spec"]
    clone = {"clone_of": int(again.hone["id"]), "keys": keys}
    assert fetch(service, "POST", "/api/SubmitJob", clone, user="ada").status == 200
    assert (ended(client, again).status, again.model) == ("succeeded", earlier)
    with raises(openai.NotFoundError) as caught:
        client.models.retrieve(job.fine_tuned_model)
    assert caught.value.code == "model_not_found"


def test_dpo_and_reinforcement(client, model):
    pair = {
        "input": {"messages": said("Hi")},
        "preferred_output": [{"role": "assistant", "content": "Hello"}],
        "non_preferred_output": [{"role": "assistant", "content": "Go away"}],
    }
    asked = {"beta": 0.3, "n_epochs": 2, "batch_size": "auto", "learning_rate_multiplier": 0.3}
    method = {"type": "dpo", "dpo": {"hyperparameters": asked}}
    job = client.fine_tuning.jobs.create(
        model=model, training_file=send(client, [pair] * 2), method=method
    )
    assert job.method.dpo.hyperparameters.to_dict() == asked | {"batch_size": 1}
    assert job.hone["keys"]["learning_rate"] == approx(6e-6)
    assert ended(client, job).status == "succeeded"

    grader = dict(type="string_check", name="same", operation="like")
    grader |= dict(input="{{sample.output_text}}", reference="{{item.wanted}}")
    asked = {"batch_size": 2, "compute_multiplier": 0.5}
    job = client.fine_tuning.jobs.create(
        model=model,
        training_file=send(client, [{"messages": said("Hi"), "wanted": "e"}] * 2),
        method={
            "type": "reinforcement",
            "reinforcement": dict(grader=grader, hyperparameters=asked),
        },
        extra_body={"hone": {"max_steps": 2, "max_completion_length": 4}},
    )
    assert job.method.reinforcement.grader.to_dict() == grader
    assert asked.items() <= job.method.reinforcement.hyperparameters.to_dict().items()
    assert job.hone["keys"]["per_device_train_batch_size"] == 8
    assert ended(client, job).status == "succeeded"
    assert any("train_mean_reward" in e.data for e in client.fine_tuning.jobs.list_events(job.id))


def test_pause_resume_and_cancel(client, model):
    jobs, endless = client.fine_tuning.jobs, {"hone": {"max_steps": 10**6, "save_steps": 10**6}}
    job = jobs.create(model=model, training_file=send(client), extra_body=endless)
    assert eventually(lambda: jobs.retrieve(job.id).estimated_finish) > job.created_at
    jobs.pause(job.id)
    eventually(lambda: jobs.retrieve(job.id).hone["state"] == "PAUSED")
    paused = jobs.retrieve(job.id)
    assert paused.status == "queued"
    jobs.resume(job.id)
    eventually(lambda: jobs.retrieve(job.id).hone["step"] > paused.hone["step"])
    assert jobs.cancel(job.id).status == "cancelled"
    with raises(openai.BadRequestError, match="CANCELLED"):
        jobs.pause(job.id)


@pytest.mark.parametrize("role", ["training_file", "validation_file"])
def test_a_bad_file_fails_with_its_line_and_cause(client, model, role):
    bad = send(client, [*ROWS[:2], {"messages": [{"role": "wizard", "content": "?"}]}], "bad.jsonl")
    files = {"training_file": send(client), role: bad}
    error = ended(client, client.fine_tuning.jobs.create(model=model, **files)).error
    assert (error.code, error.param) == (f"invalid_{role}", role)
    assert re.search(r"bad\.jsonl, line 3: .*wizard", error.message)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(integrations=[{"type": "wandb", "wandb": {"project": "p"}}]), "integrations is not"),
        (dict(training_file="file-999999"), "training_file is not valid"),
        (dict(validation_file="/etc/hosts"), "validation_file is not valid"),
        (dict(hyperparameters={"n_epochs": 0}), "hyperparameters.n_epochs must be"),
        (dict(hyperparameters={"beta": 1}), "does not support hyperparameters.beta"),
        (
            dict(hyperparameters={"n_epochs": 1}, extra_body={"hone": {"num_train_epochs": 2}}),
            "give one",
        ),
        (dict(method={"type": "distilled"}), "method.type must be"),
        (dict(method={"type": "dpo", "supervised": {}}), "method.supervised"),
        (dict(metadata={"k" * 65: ""}), "64 characters"),
        (dict(extra_body={"sufix": "a"}), "did you mean 'suffix'"),
        (dict(extra_body={"hone": {"lora_rank_": 4}}), "unknown key"),
        (dict(extra_body={"hone": {"method": "grpo", "reward_command": "true"}}), "reward_command"),
        (dict(extra_body={"hone": {"push_to_hub": True}}), "push_to_hub"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, model, changes, named):
    with raises(openai.BadRequestError, match=named):
        client.fine_tuning.jobs.create(**dict(model=model, training_file=send(client)) | changes)


def test_lists_have_cursors_and_filter_by_metadata(cluster, model, job):
    client = openai_client(cluster)
    jobs, file = client.fine_tuning.jobs, send(client)
    labels = [{"a": "1"}, {"a": "1", "b": 'x"\n'}, {"a": "11"}, None]
    ids = [jobs.create(model=model, training_file=file, metadata=entry).id for entry in labels]
    ids.append("ftjob-" + cluster.submit(**job))
    assert [found.id for found in jobs.list(limit=2)] == ids[::-1]
    assert [found.id for found in jobs.list(limit=1, metadata={"a": "1"})] == ids[1::-1]
    assert [found.id for found in jobs.list(metadata=labels[1])] == [ids[1]]
    assert [found.id for found in jobs.list(extra_query={"metadata": "null"})] == ids[:2:-1]


class LosingAnswers(httpx2.HTTPTransport):
    """Every request reaches the server, and only each third answer comes back."""

    count = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        self.count += 1
        if self.count % 3:
            response.close()
            raise httpx2.ReadError("lost")
        return response


def test_retries_make_no_second_job_and_repeats_do(cluster, model):
    client = openai_client(cluster)
    asked = dict(model=model, training_file=send(client))
    flaky = openai_client(cluster, transport=LosingAnswers(), max_retries=2)
    assert [flaky.fine_tuning.jobs.create(**asked).id for _ in range(2)] == ["ftjob-1", "ftjob-2"]
    keyed = dict(extra_headers={"Idempotency-Key": "one"})
    assert {client.fine_tuning.jobs.create(**asked, **keyed).id for _ in range(2)} == {"ftjob-3"}
    with raises(openai.ConflictError):
        client.fine_tuning.jobs.create(**asked, **keyed, seed=1)
    assert len(cluster.ask("jobs")) == 3
    client.fine_tuning.jobs.cancel("ftjob-2")
    never_arrived = {"x-stainless-retry-count": "1"}
    assert client.fine_tuning.jobs.create(**asked, extra_headers=never_arrived).id == "ftjob-4"


def test_rows_are_counted_alike_and_tokens_only_if_all_were_logged(client, model):
    for end in ("\n", "\r\n", "\r"):
        table = end.join(["prompt,completion", *["a,b"] * 25, ""]).encode()
        file = client.files.create(file=("rows.csv", table), purpose="fine-tune").id
        keys = {"hone": {"max_steps": 3, "logging_steps": 2, "lr_scheduler_type": "cosine"}}
        job = client.fine_tuning.jobs.create(model=model, training_file=file, extra_body=keys)
        assert job.hyperparameters.n_epochs == 4 and job.hone["keys"]["warmup_steps"] == 0.03
    job = ended(client, job)
    assert (job.status, job.trained_tokens) == ("succeeded", None)
    blank = client.files.create(file=b"\n\n", purpose="fine-tune").id
    job = ended(client, client.fine_tuning.jobs.create(model=model, training_file=blank))
    assert job.error.code == "invalid_training_file"


def test_a_user_reaches_only_their_own(service, client, model):
    file = send(client)
    job = ended(
        client, client.fine_tuning.jobs.create(model=model, training_file=file, extra_body=SHORT)
    )
    upload = client.uploads.create(bytes=1, filename="a", mime_type="x", purpose="fine-tune")
    bob = openai_client(service, service.add_user("bob"))
    assert not [*bob.files.list(), *bob.fine_tuning.jobs.list(), *bob.models.list()]
    for reach in (
        lambda: bob.files.content(file),
        lambda: bob.files.delete(file),
        lambda: bob.files.content(job.result_files[0]),
        lambda: bob.uploads.parts.create(upload.id, data=b"x"),
        lambda: bob.fine_tuning.jobs.list_events(job.id),
        lambda: bob.fine_tuning.jobs.create(model=job.fine_tuned_model, training_file=send(bob)),
        lambda: bob.fine_tuning.jobs.create(
            model=model, training_file=send(bob), extra_body={"hone": {"test_file": file}}
        ),
        lambda: bob.models.delete(job.fine_tuned_model),
        lambda: bob.chat.completions.create(model=job.fine_tuned_model, messages=said("Hi")),
        lambda: bob.chat.completions.create(model=f"base:{job.hone['id']}", messages=said("Hi")),
    ):
        with raises(openai.NotFoundError):
            reach()
    number = int(job.hone["id"])
    for path, body in [
        (f"/api/charts?jobs={number}", None),
        (f"/api/jobs/{number}/log", None),
        ("/api/downloads", {"job": number}),
        ("/api/SubmitJob", {"clone_of": number}),
    ]:
        assert fetch(service, "POST" if body else "GET", path, body, user="bob").status == 404


@pytest.mark.long
def test_the_manuals_script_teaches_a_real_model_with_auto(cluster, monkeypatch, capsys):
    cluster.start_worker(threads=2, share_hub_login=True)
    monkeypatch.chdir(ROOT)
    script = "".join(
        re.findall(r"```python\n(.*?)```", Path("docs/openai.md").read_text(), re.DOTALL)
    )
    exec(script.replace("127.0.0.1:7375", cluster.http_address), {})
    assert capsys.readouterr().out == "TICKET 2 x latte | small | takeaway\n"
    assert (
        ended(
            openai_client(cluster), next(iter(openai_client(cluster).fine_tuning.jobs.list())), 300
        ).status
        == "succeeded"
    )
