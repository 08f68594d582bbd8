"""Several servers on a real PostgreSQL and a real S3 server. `--shared` runs many more tests so."""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import threading
import time

import grpc
import pytest

import hone as python_client
from support.api import Api, code_of
from support.engines import PASSWORD, SECRET_KEY
from support.programs import (
    BIN,
    eventually,
    hone,
    interruptions,
    json_lines,
    outcome_of,
    server_command,
)
from support.relay import Cable
from support.soak import soak
from support.third_party import free_addresses
from support.web import fetch

LISTENING = dict(listen="127.0.0.1:0", metrics_listen="none", http_listen="none")


@pytest.fixture
def cluster(start_cluster, engines):
    return start_cluster(engines=engines)


@contextlib.contextmanager
def stopped(engine):
    engine.stop()
    try:
        yield
    finally:
        engine.start()


@pytest.mark.parametrize("back_end", ["both", "database", "blob_store"])
def test_the_unit_tests_hold_on_each_back_end(engines, back_end):
    place = {key: url for key, url in engines.new_place().items() if back_end in ("both", key)}
    env = os.environ | engines.env | {f"HONE_TEST_{key.upper()}": url for key, url in place.items()}
    suites = "Uploads.*:Sharing.*:Queue.*" + (":Ranks.*" if back_end == "both" else "")
    command = [BIN.parent / "tests" / "service_test", "--gtest_brief=1", f"--gtest_filter={suites}"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    assert "[  PASSED  ] 0" not in result.stdout


def test_the_model_holds_on_two_servers_while_the_engines_come_and_go(engines):
    place = {f"HONE_TEST_{key.upper()}": url for key, url in engines.new_place().items()}
    env = os.environ | engines.env | place | {"HONE_TEST_OUTAGES": "yes"}
    command = [BIN.parent / "tests" / "service_test", "--gtest_filter=Seeds/*/0"]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    output, orders = "", []
    with subprocess.Popen(command, env=env, **pipes) as model:
        for line in model.stdout:
            output += line
            if line.startswith("engines: "):
                _, action, engine = line.split()
                getattr(getattr(engines, engine), action)()
                orders.append(engine)
                print(file=model.stdin, flush=True)
    assert model.returncode == 0, output[-5000:]
    assert set(orders) == {"postgres", "s3"}


def test_a_short_soak(tmp_path, engines):
    kills, _, _ = soak(tmp_path, kills=8, seed=1, steps=300, engines=engines)
    assert kills.keys() >= {"server", "worker", "database", "bucket"}


def test_servers_that_start_together_make_the_tables_once(cluster, engines):
    place = engines.new_place()
    servers = [
        cluster.start("hone-server", engines.env, data_dir=f"new-{index}", **place, **LISTENING)
        for index in range(5)
    ]
    eventually(lambda: all(each.poll() or "listening" in each.log.read_text() for each in servers))
    logs = [each.log.read_text() for each in servers]
    assert not any(each.poll() for each in servers), logs
    assert sum("made the tables" in log for log in logs) == 1

    engines.postgres.sql(place["database"], "UPDATE settings SET value = '4' WHERE name = 'format'")
    newer = server_command(env=engines.env, data_dir=cluster.folder / "x", **place, **LISTENING)
    assert "has format 4, and this Hone reads 3" in newer.stderr


def test_a_notification_reaches_a_claim_at_the_other_server(start_cluster, engines):
    cluster = start_cluster(engines=engines, lease_seconds=600)
    one, other = Api(cluster), Api(cluster.fellow)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        claims = [pool.submit(other.claim) for _ in range(6)]
        eventually(lambda: one("ListWorkers").workers)
        names = [one.submit().name for _ in claims]
        # A claim that nothing wakes ends without a job. So may one that a rival has beaten.
        taken = [claim.result().job.name for claim in claims]
    taken = [name or other.claim().job.name for name in taken] if any(taken) else []
    assert sorted(taken) == names


def test_a_revocation_reaches_the_other_server_and_its_streams(start_cluster, engines):
    cluster = start_cluster(engines=engines, secure=True)
    ada = Api(cluster.fellow, cluster.add_user("ada"))
    stream = ada("WatchJob", name=ada.submit().name)
    next(stream)
    cluster.hone("tokens", "revoke", ada("GetCaller").name)
    assert code_of(lambda: list(stream)) == code_of(lambda: ada("ListJobs")) == "UNAUTHENTICATED"


def test_a_rolling_restart_fails_no_call_and_followers_miss_nothing(cluster):
    call, stop = Api(cluster), threading.Event()
    name = call.submit().name
    lease = call.start_attempt()
    command = [BIN / "hone", "logs", name, "--follow", "--json", "--server", cluster.addresses]
    follower = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    # Without patience, each call has one try of each server.
    client = python_client.Client(cluster.addresses, patience=0)

    def keep_calling(ask):
        count = 0
        while not stop.is_set():
            count += bool(ask())
        return count

    with concurrent.futures.ThreadPoolExecutor() as pool, client:
        followed = pool.submit(lambda: list(client.job(name).events()))
        asks = [client.workers, lambda: hone("status", name, server=cluster.addresses)]
        counts = [pool.submit(keep_calling, ask) for ask in asks]
        try:
            ends = [signal.SIGTERM, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL]
            for step, (server, end) in enumerate(
                zip([cluster, cluster.fellow] * 2, ends, strict=True)
            ):
                server.server.send_signal(end)
                assert server.server.wait() == (0 if end == signal.SIGTERM else -end)
                events = [{"metrics": {"step": step + 1}}]
                Api(server.fellow)("ReportProgress", lease=lease, first_index=step, events=events)
                server.start_server()
                # Clients look for a server that is away once a second.
                time.sleep(1.5)
        finally:
            stop.set()
            Api(cluster.fellow).finish(lease)
        assert all(count.result() > 0 for count in counts)
        assert [event.sequence for event in followed.result()] == list(range(1, 9))
    assert json_lines(follower.communicate()[0]) == cluster.events(name)


def test_a_stopping_server_finishes_its_http_requests(cluster):
    content = os.urandom(1 << 20).hex().encode()
    head = b'--frontier\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
    start = head % (b"purpose", b"") + b"fine-tune\r\n" + head % (b"file", b'; filename="a.jsonl"')

    end = b"\r\n--frontier--\r\n"

    def body():
        yield start + content
        eventually(lambda: list((cluster.data_dir / "drafts").glob("*")))
        cluster.server.terminate()
        eventually(lambda: "stopping" in cluster.log())
        yield end

    headers = dict(Content_Type="multipart/form-data; boundary=frontier")
    made = fetch(
        cluster, "POST", "/v1/files", body(), **headers, Content_Length=len(start + content + end)
    )
    assert made.status == 200 and cluster.server.wait() == 0
    assert (
        fetch(cluster.fellow, "GET", f"/v1/files/{json.loads(made.body)['id']}/content").body
        == content
    )


@pytest.mark.parametrize("away", ["database", "bucket"])
def test_while_an_engine_is_away_jobs_train_on_and_callers_hear_why(
    start_cluster, engines, job, away
):
    cluster = start_cluster(engines=engines, lease_seconds=2, stall_seconds=4, max_attempts=1)
    worker = cluster.start_worker()
    keys = job | dict(max_steps=900, save_steps=300)
    name = cluster.submit(**keys)
    cluster.wait_for_step(name, 1)
    with stopped(engines.postgres if away == "database" else engines.s3):
        with pytest.raises(grpc.RpcError) as failure:
            Api(cluster).submit(b"other rows")
        assert failure.value.code().name == "UNAVAILABLE"
        assert (
            failure.value.details().startswith(f"the {away} ")
            and "is away" in failure.value.details()
        )
        eventually(lambda: cluster.scrape()["hone_storage_up"] == 0)
        if away == "database":
            assert "hone: the database postgresql://" in cluster.refusal("jobs")
            assert fetch(cluster, "GET", "/v1/files").status == 503
            with pytest.raises(python_client.Error, match=r"^the database .* is away"):
                python_client.Client(cluster.addresses, patience=0).workers()
        else:
            assert "is away" in cluster.ask("status", name)["obstacle"]
        assert server_command("health", data_dir=cluster.data_dir).returncode == 0
        # The trainer has got to a checkpoint, and more than two leases have passed.
        eventually(lambda: list(worker.work_dir.rglob("checkpoint-*")))
        eventually(lambda: f"still trying: the {away}" in worker.log.read_text())

    assert outcome_of(cluster, name) == outcome_of(cluster, cluster.submit(**keys))
    assert interruptions(cluster, name) == []
    eventually(lambda: cluster.scrape()["hone_storage_up"] == 1)


def test_a_frozen_server_costs_no_lease(start_cluster, engines, job):
    cluster = start_cluster(engines=engines, lease_seconds=4)
    cluster.start_worker(server=cluster.addresses)
    name = cluster.submit(**job | dict(max_steps=1_000_000, save_strategy="no", logging_steps=1000))
    cluster.wait_for_step(name, 1)
    for frozen in (cluster, cluster.fellow):
        frozen.server.send_signal(signal.SIGSTOP)
        time.sleep(5)
        frozen.server.send_signal(signal.SIGCONT)
    cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 1)
    assert interruptions(cluster, name) == []


def test_a_server_that_falls_silent_amid_a_write_keeps_no_lock(cluster, engines):
    call = Api(cluster)
    name = call.submit().name
    lease = call.start_attempt()
    events = [{"message": {"text": "x" * 200_000}}]
    with contextlib.closing(Cable(engines.postgres.address)) as cable:
        database = cluster.place["database"].replace(engines.postgres.address, cable.address)
        cut_off = Api(cluster.add_server(database=database))
        cable.stalls_in_large_writes = True
        with concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(code_of, lambda: cut_off("ReportProgress", lease=lease, events=events))
            eventually(lambda: cable.has_stalled)
            call("ReportProgress", lease=lease, events=events)
            cut_off.channel.close()
    assert [event.message.text for event in call.log(name)].count("x" * 200_000) == 1


def test_behind_a_load_balancer_callers_leave_a_server_without_its_database(
    start_cluster, engines, job
):
    cluster = start_cluster(engines=engines, lease_seconds=4)
    with contextlib.closing(Cable(engines.postgres.address)) as cable:
        database = cluster.place["database"].replace(engines.postgres.address, cable.address)
        sick = cluster.add_server(database=database)
        with contextlib.closing(Cable(sick.address)) as balancer:
            cluster.start_worker(server=balancer.address)
            name = cluster.submit(
                **job | dict(max_steps=10**6, save_strategy="no", logging_steps=100)
            )
            cluster.wait_for_step(name, 1)
            with python_client.Client(balancer.address) as client:
                client.workers()
                balancer.behind = cluster.address
                cable.close()
                assert client.workers()
            since = time.monotonic()
            while time.monotonic() < since + 5:
                cluster.wait_for_step(name, cluster.ask("status", name)["step"] + 1)
    assert interruptions(cluster, name) == []


def test_a_database_that_hangs_shows_in_the_metrics(cluster, engines):
    with contextlib.closing(Cable(engines.postgres.address)) as cable:
        database = cluster.place["database"].replace(engines.postgres.address, cable.address)
        server = cluster.add_server(database=database)
        cable.has_stalled = True
        time.sleep(6.5)
        assert server.scrape()["hone_storage_up"] == 0


def test_servers_with_different_keys_refuse_a_hub_token(cluster):
    call = Api(cluster)
    call.submit(hub_token="hf_secret")
    assert Api(cluster.fellow).claim().hub_token == "hf_secret"
    loner = cluster.add_server(secret_key_file=None)
    for server in (cluster, loner):
        with pytest.raises(grpc.RpcError, match="the same --secret_key_file"):
            Api(server).submit(hub_token="hf_secret")
    call.submit()
    loner.server.terminate()
    loner.server.wait()
    call.submit(hub_token="hf_secret")


def test_a_server_with_other_files_than_its_databases_is_refused(tmp_path, cluster, engines):
    def refusal(**place):
        result = server_command(
            env=engines.env, **{"data_dir": tmp_path / "x"} | place, **LISTENING
        )
        assert result.returncode == 1
        return result.stderr

    database = cluster.place["database"]
    for other in (engines.s3.new_prefix(), None):
        assert "the --blob_store that it began with" in refusal(database=database, blob_store=other)
    alone = cluster.add_server(database=None, blob_store=None)
    alone.kill_server()
    for place in ({"blob_store": cluster.place["blob_store"]}, {"database": database}):
        assert "`hone-server migrate` moves" in refusal(data_dir=alone.data_dir, **place)


def test_no_password_and_no_key_is_shown_for_a_mistake(tmp_path, engines):
    good, host = engines.new_place(), engines.postgres.address
    [nowhere] = free_addresses(1)
    mistakes = [
        (
            {"database": f"postgresql://hone:{PASSWORD}x@{host}/postgres"},
            {},
            "authentication failed",
        ),
        ({"database": f"postgresql://hone:{PASSWORD}@{nowhere}/x"}, {}, "Connection refused"),
        (
            {"database": f"postgresql://{host}/absent?user=hone&password={PASSWORD}"},
            {},
            "not exist",
        ),
        ({"database": f"postgresql://hone:a@{PASSWORD}@{host}/x"}, {}, "write @ as %40"),
        ({"database": f"postgresql://hone:{PASSWORD}/a@{host}/x"}, {}, "/ as %2F"),
        ({"database": f"postgresql://hone:{PASSWORD}%zz@{host}/x"}, {}, "% as %25"),
        ({"database": f"mysql://hone:{PASSWORD}@{host}/x"}, {}, "is not like postgresql://"),
        ({"blob_store": f"s3://id:{SECRET_KEY}@bucket/x"}, {}, "the keys go into"),
        ({"blob_store": "s3://absent/x"}, {}, "NoSuchBucket"),
        ({}, {"AWS_SECRET_ACCESS_KEY": SECRET_KEY + "x"}, "SignatureDoesNotMatch"),
        ({}, {"AWS_ACCESS_KEY_ID": ""}, "needs AWS_ACCESS_KEY_ID"),
        ({}, {"AWS_ENDPOINT_URL": f"http://a:{SECRET_KEY}@{nowhere}"}, "without a login"),
        ({}, {"AWS_ENDPOINT_URL": f"http://{nowhere}", "AWS_SESSION_TOKEN": SECRET_KEY}, "is away"),
    ]
    for place, env, words in mistakes:
        keys = good | place | LISTENING | dict(data_dir=tmp_path, log_level="debug")
        result = server_command(env=engines.env | env | {"no_proxy": "*"}, **keys)
        assert result.returncode == 1 and words in result.stderr, result.stderr
        assert PASSWORD not in result.stderr and SECRET_KEY not in result.stderr
