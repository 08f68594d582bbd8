"""Blobs in a real S3 server: straight to it and through the server, with breaks and faults."""

import collections
import concurrent.futures
import contextlib
import hashlib
import os
import re
import shutil
import urllib.error
import urllib.request

import pytest

import hone as python_client
from support.api import Api, code_of, describe
from support.programs import eventually, server_command
from support.relay import FaultyRelay
from support.third_party import free_addresses
from support.web import openai_client

PART = 8 << 20
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def relay(engines, monkeypatch):
    with contextlib.closing(FaultyRelay(engines.s3.address)) as started:
        monkeypatch.setitem(engines.env, "AWS_ENDPOINT_URL", started.url)
        monkeypatch.setenv("no_proxy", "*")
        yield started


@pytest.fixture
def cluster(relay, engines, start_cluster):
    return start_cluster(engines=engines)


def put(url, body):
    request = urllib.request.Request(url, body, {"Content-Type": "x/y"}, method="PUT")
    try:
        return DIRECT.open(request).status
    except urllib.error.HTTPError as error:
        return error.code


def offer(call, content):
    name = f"blobs/{hashlib.sha256(content).hexdigest()}"
    return call("GetBlob", name=name, size_bytes=len(content))


def finish(call, blob, content):
    return call("WriteBlob", name=blob.name, size_bytes=len(content), offset=len(content))


def there_and_back(client, cluster, folder, content):
    """Has the client send a file and fetch it, and returns what came back."""
    (rows := folder / "rows.jsonl").write_bytes(content)
    keys = dict(model="owner/model", train_file=rows)
    with python_client.Client(cluster.addresses) as python:
        name = python.submit(**keys).id if client == "python" else cluster.submit(**keys)
        worker = Api(cluster)
        sent = worker("GetJob", name=f"jobs/{name}").inputs[0]
        lease = worker.start_attempt()
        worker("FinishLease", lease=lease, files=[describe("rows", content)])
        assert sent.sha256 == hashlib.sha256(content).hexdigest()
        if client == "python":
            python.job(name).download(folder / "out")
        else:
            cluster.hone("download", name, output_dir=folder / "out")
    return (folder / "out" / "rows").read_bytes()


def rows_of(size):
    return b'{"text": "%s"}\n' % os.urandom(size // 2).hex().encode()


@pytest.mark.parametrize("client", ["hone", "python"])
@pytest.mark.parametrize("reaches_bucket", [True, False])
def test_a_large_file_passes_the_server_only_if_it_must(
    tmp_path, cluster, relay, monkeypatch, client, reaches_bucket
):
    if not reaches_bucket:
        cluster.env = cluster.env | {"no_proxy": "*"}
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.setenv("http_proxy", f"http://{free_addresses(1)[0]}")
    content = rows_of(2 * PART + 100)
    assert there_and_back(client, cluster, tmp_path, content) == content

    # Only what the server itself has sent bears a checksum, and it reads a part at a time.
    parts = [path for method, path, size in relay.passed if method == "PUT" and size >= PART]
    assert ["content-md5" in path for path in parts] == [not reaches_bucket] * 2
    fetched = [size for method, path, size in relay.passed if method == "GET" and "/blobs/" in path]
    assert max(fetched) == (len(content) if reaches_bucket else PART)


def test_a_signed_upload_is_staged_and_verified_and_cannot_change_a_blob(cluster, engines):
    one, other = Api(cluster), Api(cluster.fellow)
    content = os.urandom(2 * PART + 5)
    blob = offer(one, content)
    assert [(part.offset, part.size_bytes) for part in blob.parts] == [
        (0, PART),
        (PART, PART),
        (2 * PART, 5),
    ]
    assert all("/staging/" in part.url and blob.name[6:] not in part.url for part in blob.parts)
    first, second, last = (part.url for part in blob.parts)
    assert put(last, b"longer than signed") == 403
    assert put(last.replace("/staging/", "/blobs/"), content[-5:]) == 403
    assert put(first, content[:PART]) == put(last, b"wrong") == 200

    # Another server knows what is missing, and nothing names the blob yet.
    again = offer(other, content)
    assert (again.received_bytes, [part.offset for part in again.parts]) == (PART, [PART])
    assert code_of(lambda: finish(other, blob, content)) == "FAILED_PRECONDITION"
    assert put(second, content[PART:-5]) == 200
    assert code_of(lambda: other.read(blob.name[6:])) == "NOT_FOUND"
    assert code_of(lambda: finish(other, blob, content)) == "DATA_LOSS"

    # Parts that went straight and chunks that pass a server make one upload.
    blob = offer(one, content)
    assert len(blob.parts) == 3 and put(blob.parts[0].url, content[:PART]) == 200
    rest = [
        {"offset": at, "data": content[at : at + 2**20]} for at in range(PART, len(content), 2**20)
    ]
    assert other("WriteBlob", rest, name=blob.name, size_bytes=len(content)).complete
    assert put(blob.parts[2].url, b"later") == 404
    assert one.read(blob.name[6:]) == content

    def kept():
        return sorted(
            name.split(".")[0] for name in engines.s3.objects(cluster.place["blob_store"])
        )

    eventually(lambda: kept() == ["blobs", blob.name])


def test_an_offered_upload_counts_against_its_user_at_once(relay, engines, start_cluster):
    call = Api(start_cluster(engines=engines, max_user_storage="20MiB"))
    assert len(offer(call, bytes(2 * PART)).parts) == len(offer(call, bytes(2 * PART)).parts) == 2
    assert code_of(lambda: offer(call, bytes(PART + 1))) == "RESOURCE_EXHAUSTED"


@pytest.mark.parametrize(
    ("settings", "is_offered"),
    [
        (dict(secure=True), False),
        (dict(secure=True, signed_urls="always"), True),
        (dict(signed_urls="never"), False),
    ],
)
def test_users_with_tls_get_no_url_without_it(engines, start_cluster, settings, is_offered):
    place = {"blob_store": engines.s3.new_prefix()}
    call = Api(start_cluster(engines=engines, place=place, **settings))
    assert bool(offer(call, bytes(PART + 1)).parts) == is_offered


def test_every_request_is_tried_again_after_a_passing_fault(cluster, relay):
    faults = [
        (503, b"<Error><Code>SlowDown</Code></Error>"),
        "hang up",
        (400, b"<Error><Code>RequestTimeout</Code></Error>"),
    ]
    tries = collections.Counter()

    def fail_every_other_try(method, path):
        request = method, re.sub(r"X-Amz-(Date|Signature)=\w+", "", path)
        tries[request] += 1
        if tries[request] % 2 == 0:
            return None
        if method == "POST" and "uploadId" in path:
            return 200, b" <Error><Code>InternalError</Code></Error>"
        return faults[len(tries) % len(faults)]

    relay.fault = fail_every_other_try
    call, content = Api(cluster), os.urandom(PART + 9)
    chunks = [
        {"offset": at, "data": content[at : at + 2**20]} for at in range(0, len(content), 2**20)
    ]
    sha256 = hashlib.sha256(content).hexdigest()
    assert call("WriteBlob", chunks, name=f"blobs/{sha256}", size_bytes=len(content)).complete
    assert call.read(sha256) == content
    assert call.read(call.upload("small", b"small")["sha256"]) == b"small"
    assert len(tries) > 10


def test_one_large_file_may_come_over_http_several_times_at_once(cluster):
    client, content = openai_client(cluster), rows_of(PART + 100)

    def send(_):
        return client.files.create(file=("rows.jsonl", content), purpose="fine-tune").id

    with concurrent.futures.ThreadPoolExecutor() as pool:
        ids = list(pool.map(send, range(3)))
    assert [client.files.content(each).content == content for each in ids] == [True] * 3


def test_a_lost_object_is_named_and_mended(tmp_path, cluster, engines):
    call = Api(cluster)
    sha256 = call.submit(b"rows").inputs[0].sha256
    objects = engines.s3.objects(cluster.place["blob_store"])
    [folder] = [folder for name, folder in objects.items() if sha256 in name]
    shutil.move(folder, tmp_path / "lost")
    assert code_of(lambda: call.read(sha256)) == "DATA_LOSS"
    found = server_command("audit", env=cluster.env, **cluster.place)
    assert f"{folder.name} is damaged or missing" in found.stdout and found.returncode == 1

    shutil.move(tmp_path / "lost", folder)
    assert call.read(sha256) == b"rows"
    shutil.rmtree(folder)
    assert call.read(call.submit(b"rows").inputs[0].sha256) == b"rows"
