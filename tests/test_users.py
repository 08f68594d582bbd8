"""Caps, device-hours, and jobs that are shared with other users."""

import datetime

import pytest

import hone
from support.api import Api, code_of
from support.programs import ENDLESS
from support.web import fetch


@pytest.fixture
def cluster(start_cluster):
    cluster = start_cluster(secure=True)
    for name in ("ada", "bob", "cy"):
        cluster.add_user(name)
    return cluster


def client_of(cluster, user):
    return hone.Client(cluster.addresses, credentials=cluster.credentials(user))


def test_a_colleague_reads_a_job_and_uses_its_result_and_nothing_more(tmp_path, cluster, job):
    cluster.start_worker()
    name = cluster.submit(**job, lora_r=2, save_steps=4, user="ada")
    hers = cluster.ask("wait", name, user="ada")
    cluster.submit(**job | ENDLESS, worker_labels="absent", user="ada")
    assert 'no user "bobby"' in cluster.refusal("share", name, "bobby", user="ada")
    assert "is shared with bob" in cluster.hone("share", name, "bob", "ada", user="ada").stderr

    assert [job["name"] for job in cluster.ask("jobs", user="bob")] == [f"jobs/{name}"]
    assert cluster.ask("jobs", user="bob", owner="bob") == cluster.ask("jobs", user="cy") == []
    assert cluster.hone("logs", name, user="bob").stdout == cluster.hone("logs", name).stdout
    cluster.hone("download", name, output_dir=tmp_path / "result", user="bob")
    cluster.hone("download", name, output_dir=tmp_path, step=4, user="bob")
    his = cluster.submit(**job | {"model": f"job:{name}"}, user="bob")

    bob = Api(cluster, "bob")
    for words in (["cancel"], ["resume"], ["delete"], ["share", "cy"], ["share", "bob", "--undo"]):
        assert "only for reading" in cluster.refusal(words[0], name, *words[1:], user="bob")
    checkpoint = f"jobs/{name}/checkpoints/4"
    assert code_of(lambda: bob("DeleteCheckpoint", name=checkpoint)) == "PERMISSION_DENIED"
    assert code_of(lambda: list(bob("WatchRollouts", name=f"jobs/{name}"))) == "PERMISSION_DENIED"

    with client_of(cluster, "ada") as ada:
        assert ada.job(name).share("cy").share("bob", undo=True).info.readers == ["cy"]
    assert f"there is no job {name}" in cluster.refusal("status", name, user="bob")
    cluster.hone("wait", his, user="bob")
    cy = Api(cluster, "cy")
    for file in Api(cluster)("GetJob", name=hers["name"]).inputs:
        is_data = file.path.startswith("train_file/")
        assert code_of(lambda file=file: cy.read(file.sha256)) == ("NOT_FOUND" if is_data else "OK")
    assert fetch(cluster, "GET", f"/v1/fine_tuning/jobs/ftjob-{name}", user="cy").status == 200
    [weights] = [file["sha256"] for file in hers["result"] if file["path"].endswith(".safetensors")]
    assert cy("GetBlob", name=f"blobs/{weights}").complete
    cluster.hone("delete", name, user="ada")
    assert code_of(lambda: cy.read(weights)) == "NOT_FOUND"
    assert cluster.ask("jobs", user="cy") == []


def test_own_and_shared_jobs_are_listed_in_one_order_over_pages(cluster):
    ada, bob = Api(cluster, "ada"), Api(cluster, "bob")
    names = [(ada if number % 3 else bob).submit().name for number in range(9)]
    hidden = names.pop(4)
    for job in ada("ListJobs").jobs:
        ada("ShareJob", name=job.name, add_readers=["bob"] * (job.name != hidden))
    listed, token = [], ""
    while token or not listed:
        page = bob("ListJobs", page_size=3, page_token=token)
        listed, token = listed + [job.name for job in page.jobs], page.next_page_token
    assert listed == names[::-1]


def test_a_cap_holds_until_it_is_lifted_and_hours_are_counted(cluster, job):
    assert "ada may hold 1 device" in cluster.hone("users", "limit", "ada", max_devices=1).stderr
    assert 'no user "eve"' in cluster.refusal("users", "limit", "eve", max_devices=1)
    assert "give --max_devices" in cluster.refusal("users", "limit", "ada")
    cluster.start_worker(device="cpu,cpu")
    first, second = (cluster.submit(**job | ENDLESS, user="ada") for _ in range(2))
    cluster.wait_for(first, state="RUNNING")
    assert "may hold 1 device" in cluster.wait_for(second, state="QUEUED")["waiting_reason"]
    cluster.hone("wait", cluster.submit(**job, user="bob"))
    assert cluster.ask("status", second)["state"] == "QUEUED"
    wide = cluster.submit(**job, num_processes=2, user="ada")
    assert "hold more than 1 device" in cluster.hone("logs", wide).stdout
    cluster.hone("cancel", wide)

    with client_of(cluster, "admin") as admin:
        assert not admin.limit_user("ada", max_devices=None).HasField("max_devices")
        cluster.wait_for(second, state="RUNNING")
        assert [user.devices for user in admin.users()] == [2, 0, 0, 0]
        seconds = 0
        for name in (first, second):
            ended = admin.job(name).cancel().info
            seconds += (ended.end_time.ToDatetime() - ended.start_time.ToDatetime()).total_seconds()
            admin.job(name).delete()
        assert admin.users()[0].device_hours * 3600 == pytest.approx(seconds, abs=0.2)
        later = datetime.date.today() + datetime.timedelta(2)
        assert not any(user.device_hours for user in admin.users(since=later))
    assert [user["name"] for user in cluster.ask("users", user="bob")] == ["users/bob"]
    assert "a date like" in cluster.refusal("users", since="03/04/2026")
