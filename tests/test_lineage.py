"""Jobs that go on from other jobs, and runs by their names."""

import json

import pytest
import torch
from pytest import approx

from support import methods, oracle
from support.parity import HELD_OUT
from support.programs import Cluster, column, json_lines, read_state, refusal, write_rows


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("lineage"), secure=True)
    cluster.start_worker()
    yield cluster
    cluster.close()


def finished(service, **keys):
    name = service.submit(**keys)
    service.hone("wait", name)
    return name


def fetched(service, name, **keys):
    folder = service.folder / f"result-{name}"
    service.hone("download", name, output_dir=folder, **keys)
    return folder


def weights(service, name):
    return [
        file
        for file in service.ask("status", name)["result"]
        if file["path"].endswith(".safetensors")
    ]


@pytest.mark.parametrize("lora_r", [None, 4])
def test_sft_then_dpo_then_export_needs_no_transfer_and_survives_a_deletion(
    service, tmp_path, lora_r
):
    model, pairs = methods.make_writer(tmp_path / "model"), methods.pairs(8)
    chats = write_rows(
        tmp_path / "chats.jsonl", [{"messages": row["prompt"] + row["chosen"]} for row in pairs]
    )
    first = finished(
        service,
        model=model,
        train_file=chats,
        max_steps=4,
        learning_rate=1e-2,
        lora_r=lora_r,
        run_name=f"sft{lora_r}",
    )
    folder = fetched(service, first)
    dpo = dict(
        method="dpo",
        train_file=write_rows(tmp_path / "pairs.jsonl", pairs),
        max_steps=3,
        learning_rate=1e-2,
    )
    second = service.submit(model=f"job:sft{lora_r}", **dpo)
    service.hone("delete", first)
    service.hone("wait", second)
    by_hand = dict(model=model, adapter_name_or_path=folder) if lora_r else dict(model=folder)
    assert weights(service, second) == weights(service, finished(service, **by_hand, **dpo))

    result = fetched(service, second)
    card = (result / "README.md").read_text()
    assert (
        f"| `job:{first}` | sft{lora_r} |" in card
        and "chats.jsonl" in card
        and str(tmp_path) not in card
    )
    service.hone("export", f"job:{second}", format="merged", output=tmp_path / "merged")
    wanted = oracle.load(model, result) if lora_r else oracle.load(result)
    assert torch.allclose(
        oracle.logits(oracle.load(tmp_path / "merged"), HELD_OUT),
        oracle.logits(wanted, HELD_OUT),
        atol=1e-4,
    )


def test_a_checkpoint_is_a_model_or_a_place_to_resume(service, job):
    whole = finished(service, **job, save_steps=4)
    assert weights(
        service, finished(service, **job, resume_from_checkpoint=f"job:{whole}@4")
    ) == weights(service, whole)
    onward = finished(service, **job | dict(model=f"job:{whole}@4"))
    paths = [file["path"] for file in service.ask("status", onward)["inputs"]]
    assert "model_name_or_path/model.safetensors" in paths and "optimizer" not in str(paths)
    step = fetched(service, whole, step=4) / "checkpoint-4"
    assert weights(service, onward) == weights(service, finished(service, **job | dict(model=step)))
    assert "the job has the steps [4, 8]" in service.refusal(
        "submit", **job | dict(model=f"job:{whole}@5")
    )


def test_a_new_adapter_on_a_merged_one_holds_its_base(service, job, validation_file):
    first = finished(service, **job, lora_r=4)
    assert "--format merged" in service.refusal(
        "submit", **job | dict(model=f"job:{first}", use_peft=False)
    )
    merged = service.hone("export", f"job:{first}", format="merged").stdout.strip()
    second = finished(
        service, **job | dict(model=f"job:{merged}", lora_r=2, validation_file=validation_file)
    )
    for name in (first, merged):
        service.hone("delete", name)
    assert [one["reference"] for one in service.ask("status", second)["lineage"]] == [
        f"job:{merged}",
        f"job:{first}",
    ]
    folder = fetched(service, second)
    loss = oracle.loss(
        oracle.AutoModelForCausalLM.from_pretrained(folder), json_lines(validation_file.read_text())
    )
    assert loss == approx(column(read_state(folder), "eval_loss")[-1], rel=1e-5)
    finished(service, **job | dict(model=None, adapter_name_or_path=f"job:{second}"))
    taught = dict(
        method="distill", lmbda=0, teacher_model_name_or_path=f"job:{second}", max_steps=1
    )
    finished(service, **job | taught)


def test_a_job_is_checked_on_the_server(service, job, tmp_path):
    name = finished(service, **job)
    here = json.loads(service.hone("check", "--json", **job, show=1).stdout)
    there = json.loads(
        service.hone("check", "--json", **job | dict(model=f"job:{name}"), show=1).stdout
    )
    assert (
        there["shown"] == here["shown"] and there["total_steps"] == 8 and "cuda" in there["memory"]
    )
    bad = write_rows(tmp_path / "bad.jsonl", [{"input_ids": [3, 4]}, {"input_ids": [999]}])
    assert "line 2" in service.refusal("check", model=f"job:{name}", train_file=bad)
    assert service.ask("jobs", kind="check") == []


def test_what_cannot_stand_for_a_model_is_refused(service, job, tmp_path):
    whole = finished(service, **job, run_name="twice")
    waiting = service.submit(**job, run_name="twice", worker_labels="nowhere")
    for keys, words in [
        (dict(model="job:twice"), "several jobs have the name"),
        (dict(model="job:nobody"), "no job with the id or the name"),
        (dict(model="job:"), "names no job"),
        (dict(model=f"job:{waiting}"), "has not trained a model: it is PREPARING"),
        (dict(adapter_name_or_path=f"job:{whole}"), "is a whole model"),
        (dict(resume_from_checkpoint=f"job:{waiting}"), "no checkpoint to resume from"),
    ]:
        assert words in service.refusal("submit", **job | keys)
    assert "use `hone submit`" in refusal("run", **job | dict(model="job:1"), output_dir=tmp_path)

    other = service.add_user("other")
    for name in (whole, "twice"):
        assert "there is no job" in service.refusal(
            "submit", **job | dict(model=f"job:{name}"), user=other
        )
    own = service.submit(**job, run_name="twice", user=other)
    assert service.ask("wait", "twice", user=other)["id"] == own
    assert service.ask("jobs", owner="admin", user=other) == []
    assert [one["id"] for one in service.ask("jobs", owner=other)] == [own]
