"""What the Python client does as the command line does."""

import json
import logging

import datasets
import pandas
import pytest
from grpc import StatusCode

import hone
from support import methods
from support.programs import json_lines, read_state, write_rows

ROWS = [
    {"prompt": row["prompt"], "completion": row["chosen"]} for row in methods.pairs(8, chats=False)
]


@pytest.fixture(scope="module")
def client(service):
    with hone.Client(service.address, credentials=service.credentials("admin")) as client:
        yield client


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    file = write_rows(folder / "rows.jsonl", ROWS)
    return dict(
        model=methods.make_writer(folder / "model"),
        train_file=file,
        lora_r=2,
        max_steps=4,
        learning_rate=1e-2,
    )


@pytest.fixture(scope="module")
def trained(client, keys):
    return client.submit(
        **keys, validation_file=keys["train_file"], logging_steps=1, eval_steps=2, run_name="first"
    ).wait()


def test_generate_predict_and_export(client, service, trained, keys, tmp_path):
    sampling = dict(max_new_tokens=5, temperature=0.8, seed=3, n=2)
    theirs = json_lines(
        service.hone(
            "generate", "--json", "--prompt=ba", "--prompt=be bi", job="first", **sampling
        ).stdout
    )
    ours = client.generate(
        ["ba", [{"role": "user", "content": "be bi"}]], model=trained, **sampling
    )
    assert [answer.text for answer in ours] == [answer["text"] for answer in theirs]

    service.hone(
        "predict",
        job=trained.id,
        input=keys["train_file"],
        output=tmp_path / "rows.jsonl",
        max_new_tokens=3,
    )
    assert client.predict(
        pandas.DataFrame(ROWS), model="job:first", max_new_tokens=3
    ) == json_lines((tmp_path / "rows.jsonl").read_text())

    service.hone("export", job=trained.id, format="merged", output=tmp_path / "theirs")
    client.export(tmp_path / "ours", model=trained.download(tmp_path / "adapter"), format="merged")
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "theirs")})
        == 1
    )
    with pytest.raises(hone.Error, match="overwrite=True"):
        client.export(tmp_path / "ours", model=trained, format="merged")
    with pytest.raises(hone.Error, match="max_new_tokens"):
        client.generate("ba", model=trained, max_new_tokens="few")


def test_check(client, service, keys):
    ours, theirs = client.check(**keys, show=2), service.ask("check", **keys, show=2)
    assert [ours[name] for name in ("parts", "shown", "total_steps")] == [
        theirs[name] for name in ("parts", "shown", "total_steps")
    ]
    with pytest.raises(hone.Error, match="line 9") as refused:
        client.check(**keys | dict(train_file=[*ROWS, {"prompt": "ba"}]))
    assert refused.value.findings["bad_row_count"] == 1 and not list(client.jobs(kind="check"))


def test_tables_are_rows_wherever_rows_go(client, keys):
    frame = pandas.DataFrame(ROWS).assign(
        note=[None, *7 * [1.5]], day=pandas.Timestamp("2026-01-02")
    )
    table = datasets.Dataset.from_list(ROWS)
    mixed = client.check(
        model=keys["model"],
        datasets=[frame, {"path": table, "weight": 2}, keys["train_file"]],
        validation_sets={"table": table.data.table},
    )
    assert [share["taken"] for share in mixed["parts"][0]["shares"]] == [8, 16, 8] and mixed[
        "parts"
    ][1]["rows"] == 8
    with pytest.raises(hone.Error, match="these are the splits train; give one"):
        client.check(model=keys["model"], train_file=datasets.DatasetDict(train=table))


def test_the_history_is_ready_for_pandas(trained, tmp_path):
    frame = pandas.DataFrame(trained.records()).set_index("step")
    theirs = (
        pandas.DataFrame(read_state(trained.download(tmp_path))["log_history"])
        .groupby("step")
        .first()
    )
    pandas.testing.assert_frame_equal(
        frame[["loss", "eval_loss", "epoch"]], theirs[["loss", "eval_loss", "epoch"]]
    )


@pytest.mark.parametrize(
    "given",
    [
        dict(dataloader_num_workers=4),
        dict(ignore_data_skip=True),
        dict(ignore_data_skip=False, label_names=["labels"], lora_task_type="CAUSAL_LM"),
        dict(cutoff_len=5),
        dict(quantization_bit=4),
        dict(
            lora_target_modules=".*(q|v){1,2}_proj, up_proj",
            added_tokens=["a b", "c,d"],
            trainable_token_indices=[3],
        ),
    ],
    ids=str,
)
def test_keys_are_taken_or_refused_alike(client, service, keys, given, caplog, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(given))
    theirs = service.hone("submit", tmp_path / "job.json", "--json", **keys, check=False)
    try:
        with caplog.at_level(logging.WARNING):
            ours = client.submit(**keys | given)
    except hone.Error as error:
        assert str(error).split(": ")[-1].split("; ")[-1] in theirs.stderr.replace("'", "")
        assert theirs.returncode == 1
    else:
        assert ours.info.spec == client.job(json.loads(theirs.stdout)["id"]).info.spec
        assert [f"warning: {line}" for line in caplog.messages] == theirs.stderr.splitlines()


def test_both_clients_find_the_same_files(client, service, keys, tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk(tmp_path / "saved" / "train", num_shards=2)
    datasets.DatasetDict(train=table, test=table).save_to_disk(tmp_path / "saved")
    (tmp_path / "loose" / ".hidden").mkdir(parents=True)
    for name in ("a.JSONL", "b.ndjson", "state.json", "README.txt", ".hidden/c.jsonl", "notes.md"):
        write_rows(tmp_path / "loose" / name, ROWS)
    entries = [
        {"path": str(tmp_path / "saved")},
        {"path": "json", "data_dir": str(tmp_path), "data_files": ["loose/[ab].*"]},
    ]
    given = keys | dict(
        train_file=None,
        validation_file=tmp_path / "loose",
        validation_sets={"saved": str(tmp_path / "saved")},
    )
    theirs = client.job(service.submit(**given, datasets=json.dumps(entries))).wait()
    ours = client.submit(**given, datasets=entries)
    assert sorted(map(str, ours.info.inputs)) == sorted(map(str, theirs.refresh().info.inputs))


def test_workers_and_tokens(client, service):
    [worker] = client.workers()
    assert client.drain(worker.name).draining and not client.drain(worker.name, undo=True).draining
    token, secret = client.create_token("reader", role="viewer")
    assert token.name in [one.name for one in client.tokens()]
    with hone.Client(
        service.address, credentials=service.credentials("admin"), token=secret
    ) as reader:
        assert reader.workers()[0].name == worker.name
        client.revoke_token(token.name)
        with pytest.raises(hone.Error) as refused:
            reader.workers()
        assert refused.value.code == StatusCode.UNAUTHENTICATED
    with pytest.raises(hone.Error, match="is not one of"):
        client.create_token("reader", role="king")
