"""TLS, tokens and roles."""

import os
import re
import shutil
import stat
import subprocess

import pytest

from support.api import METHODS, Api, code_of, describe
from support.hub import REPOSITORY, Hub
from support.programs import (
    BIN,
    ENDLESS,
    eventually,
    flags,
    hone,
    refusal,
    server_command,
    write_rows,
)

RULES = {
    "admin user": "SubmitJob CancelJob PauseJob ResumeJob DeleteJob DeleteCheckpoint WatchRollouts"
    " SubmitScores ShareJob",
    "admin user viewer": "GetJob ListJobs WatchJob GetCheckpoint ListCheckpoints ListWorkers"
    " ListUsers",
    "admin user worker": "GetBlob WriteBlob ReadBlob",
    "worker": "AnnounceWorker ClaimJob ReportProgress RequestScores"
    " PullChats PushChats FinishLease",
    "admin": "DrainWorker CreateToken ListTokens RevokeToken LimitUser",
    "admin user viewer worker": "GetCaller",
}
MAY_CALL = {rpc: roles.split() for roles, rpcs in RULES.items() for rpc in rpcs.split()}


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(secure=True, max_attempts=1)


def outcome(call, rpc, **fields):
    streams = METHODS[rpc].server_streaming
    return code_of(lambda: list(call(rpc, **fields)) if streams else call(rpc, **fields))


def test_every_rpc_against_every_role(cluster):
    for role in ("user", "viewer"):
        cluster.add_user(role, role)
    callers = {role: Api(cluster, role) for role in ("admin", "user", "viewer", "worker")}
    revoked = Api(cluster, cluster.add_user("gone", "admin"))
    cluster.hone("tokens", "revoke", revoked("GetCaller").name)
    absent, unknown = Api(cluster), Api(cluster)
    absent.token, unknown.token = None, "hone_0123"

    assert MAY_CALL.keys() == METHODS.keys()
    for rpc, roles in MAY_CALL.items():
        for role, call in callers.items():
            fields = {"lease_id": "none"} if role == "worker" and rpc.endswith("Blob") else {}
            code = outcome(call, rpc, **fields)
            assert code not in ("UNAUTHENTICATED", "INTERNAL"), (rpc, role)
            assert (code != "PERMISSION_DENIED") == (role in roles), (rpc, role)
        for call in (absent, unknown, revoked):
            assert outcome(call, rpc) == "UNAUTHENTICATED", rpc


def test_a_user_reaches_only_their_own_jobs_and_files(cluster):
    ada, bob = (Api(cluster, cluster.add_user(name)) for name in ("ada", "bob"))
    viewer, worker = Api(cluster, cluster.add_user("eve", "viewer")), Api(cluster, "worker")
    hers = ada.submit(b"her rows", request_id="first")
    lease = worker.start_attempt()
    saved = worker.upload("weights", b"her weights", lease.id)
    worker("ReportProgress", lease=lease, events=[{"checkpoint": {"step": 1, "files": [saved]}}])
    assert [list(call("ListWorkers").workers[0].jobs) for call in (ada, bob)] == [[hers.name], []]
    worker.finish(lease)

    for rpc in ("GetJob", "WatchJob", "CancelJob", "PauseJob", "ResumeJob", "DeleteJob"):
        assert outcome(bob, rpc, name=hers.name) == "NOT_FOUND", rpc
    assert outcome(bob, "ListCheckpoints", parent=hers.name) == "NOT_FOUND"
    assert outcome(bob, "GetCheckpoint", name=f"{hers.name}/checkpoints/1") == "NOT_FOUND"
    asking = {"kind": "GENERATE", "generation": {"source_job": hers.name, "rows": ["{}"]}}
    assert outcome(bob, "SubmitJob", job=asking) == "NOT_FOUND"
    bob("DeleteJob", name=hers.name, allow_missing=True)
    assert not bob("ListJobs").jobs
    for call in (ada, viewer, Api(cluster)):
        assert [job.owner for job in call("ListJobs").jobs] == ["ada"]

    # Knowing a hash is no permission, and tells nothing.
    for file in (saved, describe("weights", b"her rows")):
        name = f"blobs/{file['sha256']}"
        assert ada.read(file["sha256"]) == Api(cluster).read(file["sha256"]) != b""
        assert outcome(bob, "ReadBlob", name=name) == "NOT_FOUND"
        assert not bob("GetBlob", name=name).complete
        assert not bob("WriteBlob", name=name, size_bytes=file["size_bytes"]).complete
        assert outcome(bob, "WriteBlob", name=name, size_bytes=1, data=b"x") == "DATA_LOSS"
        job = {
            "spec": {"model_name_or_path": "a/b", "train_file": "x"},
            "inputs": [file | {"path": "train_file/x"}],
        }
        assert outcome(bob, "SubmitJob", job=job) == "FAILED_PRECONDITION"
    assert bob.submit(b"her rows", request_id="first").name != hers.name


def test_a_worker_reaches_only_what_its_lease_covers(cluster):
    ada, worker = Api(cluster, cluster.add_user("ada")), Api(cluster, "worker")
    stranger = Api(cluster, cluster.add_user("other-fleet", "worker"))
    held, other = (ada.submit(rows).inputs[0] for rows in (b"held", b"another job's"))
    lease = worker.claim().lease
    assert worker.read(held.sha256, lease.id) == b"held"

    assert code_of(lambda: worker.read(held.sha256)) == "PERMISSION_DENIED"
    assert code_of(lambda: worker.read(other.sha256, lease.id)) == "NOT_FOUND"
    assert outcome(worker, "FinishLease", lease=lease, files=[other]) == "FAILED_PRECONDITION"
    assert code_of(lambda: stranger.read(held.sha256, lease.id)) == "ABORTED"
    assert outcome(stranger, "ReportProgress", lease=lease) == "ABORTED"
    assert outcome(worker, "ReportProgress", lease={"job": "jobs/2", "id": lease.id}) == "ABORTED"
    for path in ("../x", "/x", "a/../../x"):
        escaping = worker.upload(path, b"x", lease.id)
        assert outcome(worker, "FinishLease", lease=lease, files=[escaping]) == "INVALID_ARGUMENT"
    worker.finish(lease)
    assert code_of(lambda: worker.read(held.sha256, lease.id)) == "ABORTED"


def test_revoking_a_token_ends_its_streams_and_its_workers_and_lasts(cluster):
    ada = Api(cluster, cluster.add_user("ada"))
    stream = ada("WatchJob", name=ada.submit(worker_labels=["none"]).name)
    next(stream)
    worker = cluster.start_worker()
    tokens = {token["user"]: token["name"] for token in cluster.ask("tokens")}
    assert "is the last admin token" in cluster.refusal("tokens", "revoke", tokens["admin"])
    for user in ("ada", "worker"):
        cluster.hone("tokens", "revoke", tokens[user])
    assert code_of(lambda: list(stream)) == "UNAUTHENTICATED"
    assert worker.wait() == 1 and "the token has been revoked" in worker.log.read_text()

    # The worker's is among the first tokens, which the server reads at each start.
    cluster.kill_server()
    cluster.start_server()
    for user in ("ada", "worker"):
        assert "has been revoked" in cluster.refusal("jobs", user=user)


def test_tls_is_demanded_and_checked(tmp_path, cluster):
    assert "with TLS and only to those with a token" in cluster.log()
    assert "if it uses TLS, pass --credentials" in refusal("jobs", server=cluster.address)
    server_command("init", output_dir=tmp_path / "other")
    assert "be signed by ca.crt" in refusal(
        "jobs", server=cluster.address, credentials=tmp_path / "other" / "admin"
    )

    secret = cluster.hone("tokens", "create", "ada").stdout.strip()
    (tmp_path / "trust").mkdir()
    shutil.copy(cluster.secrets / "admin" / "ca.crt", tmp_path / "trust")
    trusting = dict(server=cluster.address, credentials=tmp_path / "trust")
    assert "needs a token" in refusal("jobs", **trusting)
    hone("jobs", **trusting, env={"HONE_TOKEN": secret})

    cluster.kill_server()
    cluster.server_flags["mutual_tls"] = True
    cluster.start_server()
    assert "it may want one of ours" in refusal("jobs", **trusting, env={"HONE_TOKEN": secret})
    cluster.start_worker()
    assert len(cluster.ask("workers")) == 1


def test_init_makes_what_openssl_accepts_and_only_its_owner_reads(tmp_path):
    secrets = tmp_path / "secrets"
    assert server_command("init", output_dir=secrets, host="hone.example,10.1.2.3").returncode == 0
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [secrets, *secrets.rglob("*")]
    )
    verify = ["openssl", "verify", "-x509_strict", "-CAfile", secrets / "admin" / "ca.crt"]
    for demand, holder, accepted in [
        (["-purpose", "sslserver", "-verify_hostname", "hone.example"], "server", True),
        (["-purpose", "sslserver", "-verify_ip", "10.1.2.3"], "server", True),
        (["-purpose", "sslclient"], "worker", True),
        (["-purpose", "sslserver"], "worker", False),
    ]:
        result = subprocess.run(
            [*verify, *demand, secrets / holder / "tls.crt"], capture_output=True
        )
        assert (result.returncode == 0) == accepted, result
    assert "is not empty" in server_command("init", output_dir=secrets).stderr
    assert (
        "without a port" in server_command("init", output_dir=tmp_path / "b", host="a:7373").stderr
    )


@pytest.mark.parametrize(
    ("removed", "words"),
    [
        (["tokens.json"], "has no tokens"),
        (["tls.crt", "tls.key"], "has no TLS"),
        (["tls.key"], "only one of"),
    ],
)
def test_beyond_loopback_it_needs_both_tls_and_tokens(tmp_path, removed, words):
    server_command("init", output_dir=tmp_path / "secrets")
    credentials = tmp_path / "secrets" / "server"
    for name in removed:
        (credentials / name).unlink()
    refused = server_command(
        data_dir=tmp_path / "data", listen="0.0.0.0:0", credentials=credentials
    )
    assert refused.returncode == 1 and words in refused.stderr


def test_an_unconfigured_server_says_whom_it_admits(tmp_path, start_cluster):
    (tmp_path / "server").mkdir(mode=0o755)
    cluster = start_cluster()
    assert "without encryption and only to this account" in cluster.log()
    assert "hone-server init" in cluster.refusal("tokens", "create", "ada")
    assert all(path.stat().st_mode & 0o077 == 0 for path in cluster.data_dir.iterdir())


def test_the_private_server_is_closed_to_other_users_and_deaf_to_the_variables(tmp_path, job):
    command = [
        BIN / "hone",
        "run",
        *flags(**job | ENDLESS, output_dir=tmp_path / "out", backend="cpu"),
    ]
    meant_for_others = {
        "HONE_CREDENTIALS": "/nowhere",
        "HONE_LABELS": "x",
        "HONE_KEEP_DAYS": "soon",
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=meant_for_others) as run:
        try:
            assert any(line.startswith("step 10 ") for line in run.stderr)
            processes = subprocess.check_output(
                ["ps", "-ww", "--ppid", str(run.pid), "-o", "args"], text=True
            )
            assert "--metrics_listen none" in processes
            for pattern in (r"--listen unix:(\S+)/socket", r"--data_dir (\S+)/server"):
                assert stat.S_IMODE(os.stat(re.search(pattern, processes)[1]).st_mode) == 0o700
        finally:
            run.terminate()
            run.communicate()


def test_a_hub_token_opens_a_model_for_its_job_alone_and_is_never_shown(tmp_path, cluster, job):
    hub = Hub(job["model"])
    hub.token = "hf_AdasOwnSecret"
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": "",
        "HF_TOKEN": "",
        "no_proxy": "*",
    }
    worker = cluster.start_worker(env=env, model_root="/", log_level="debug")
    ada, bob = (cluster.add_user(name) for name in ("ada", "bob"))
    keys = job | dict(model=REPOSITORY, lora_r=2)
    hers = cluster.submit(**keys, hub_token=hub.token, user=ada)
    shown = [cluster.hone("wait", hers, "--json", user=ada)]
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6]}])
    shown.append(cluster.hone("generate", job=hers, messages=prompts, user=ada))

    def failure_of(**changes):
        return cluster.refusal("wait", cluster.submit(**keys | changes, user=bob), user=bob)

    assert "is gated" in failure_of() and "is gated" in failure_of(hub_token="hf_guess")
    (snapshot,) = {path.parent for path in worker.work_dir.rglob("model.safetensors")}
    name = Api(cluster, bob).submit(model_name_or_path=str(snapshot)).name
    assert "not under this worker's --model_root" in cluster.refusal("wait", name, user=bob)
    hub.shutdown()
    hub.server_close()
    assert "cannot fetch" in failure_of()

    hone_token = (cluster.secrets / "ada" / "token").read_text().strip()
    assert "put it in HONE_TOKEN" in cluster.refusal("submit", **keys, token=hone_token, user=ada)
    cluster.hone("download", hers, output_dir=tmp_path / "result", user=ada)
    cluster.hone("report", hers, output=tmp_path / "result" / "report.html")
    shown += [
        cluster.hone(*words, "--json")
        for words in (["jobs"], ["status", hers], ["logs", hers], ["tokens"])
    ]
    texts = [result.stdout + result.stderr for result in shown] + [cluster.metrics_text()]
    files = [
        *tmp_path.glob("*.log"),
        *(tmp_path / "result").iterdir(),
        *(cluster.data_dir / "blobs").glob("[0-9a-f]*"),
    ]
    everything = "".join(texts).encode() + b"".join(file.read_bytes() for file in files)
    assert hub.token.encode() not in everything and hone_token.encode() not in everything
    assert all(
        hone_token.encode() not in file.read_bytes() for file in cluster.data_dir.glob("hone.db*")
    )


def test_no_link_or_name_in_a_model_leads_out_of_the_root(tmp_path, cluster, job):
    root = tmp_path / "models"
    (tmp_path / "private.json").write_text("{}")
    linked = shutil.copytree(job["model"], root / "linked")
    (linked / "tokenizer_config.json").symlink_to(tmp_path / "private.json")
    indexed = shutil.copytree(job["model"], root / "indexed")
    (indexed / "model.safetensors").unlink()
    (indexed / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../../private.json"}}'
    )
    cluster.start_worker(model_root=root)
    for model, words in [
        (linked, "tokenizer_config.json is not under"),
        (indexed, "not a plain relative path"),
    ]:
        name = (
            Api(cluster).submit(job["train_file"].read_bytes(), model_name_or_path=str(model)).name
        )
        assert words in cluster.refusal("wait", name)


def test_a_user_has_a_share_of_the_storage_and_of_the_streams(start_cluster):
    cluster = start_cluster(secure=True, max_user_storage="10KB", max_user_streams=2)
    ada, bob = (Api(cluster, cluster.add_user(name)) for name in ("ada", "bob"))
    first = ada.submit(b"a" * 6000)
    ada.submit(b"a" * 6000)
    # It is refused by its declared size, before its bytes are sent.
    large = dict(name="blobs/" + describe("", b"b" * 6000)["sha256"], size_bytes=6000, data=b"b")
    assert outcome(ada, "WriteBlob", **large) == "RESOURCE_EXHAUSTED"
    assert outcome(bob, "WriteBlob", **large) == "OK"
    for name in (first.name, "jobs/2"):
        cluster.hone("cancel", name)
        cluster.hone("delete", name)
    job = ada.submit(b"b" * 6000)
    assert code_of(lambda: ada.submit(b"b" * 6000, run_name="x" * 6000)) == "RESOURCE_EXHAUSTED"

    streams = [ada("WatchJob", name=job.name) for _ in range(2)]
    assert all(next(stream) for stream in streams)
    assert "a user may have 2 streams open" in cluster.refusal("logs", job.name, user="ada")
    cluster.hone("logs", job.name)
    streams[0].cancel()
    eventually(lambda: outcome(ada, "WatchJob", name=job.name, stop_at_end=True) == "OK")
