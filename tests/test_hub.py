"""Models by Hub id."""

import json
import socket
import ssl
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

from support import oracle
from support.chats import Check
from support.hub import COMMIT, DATASET, REPOSITORY, Hub
from support.models import counting_rows, make_model
from support.programs import hone, refusal


@pytest.fixture
def hub(job):
    server = Hub(job["model"])
    yield server
    server.shutdown()


@pytest.fixture
def keys(tmp_path, job, hub):
    def with_environment(**variables):
        home = {
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": "",
            "HF_TOKEN": "",
            "no_proxy": "*",
        }
        env = {"HF_ENDPOINT": hub.url, **home, **variables}
        out = dict(output_dir=tmp_path / "out", overwrite_output_dir=True)
        return job | out | dict(model=REPOSITORY, max_steps=1, lora_r=2, backend="cpu", env=env)

    return with_environment


@pytest.fixture
def dead_end():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def test_a_download_fills_the_cache_that_huggingface_hub_reads(tmp_path, hub, keys, dead_end):
    hub.files = {
        p.name: p.read_bytes() for p in make_model(tmp_path / "m", shard_size="30KB").iterdir()
    }
    hub.files["pytorch_model.bin"] = b"not wanted"
    assert "HF_HUB_OFFLINE is set" in refusal("run", **keys(HF_HUB_OFFLINE="1"))
    hone("run", **keys())
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (REPOSITORY, COMMIT)

    cache = tmp_path / "home" / "hub"
    oracle.load(snapshot_download(REPOSITORY, cache_dir=cache, local_files_only=True))
    report = scan_cache_dir(cache)
    assert not report.warnings and next(iter(report.repos)).nb_files == len(hub.files) - 1

    downloads = list(hub.downloads)
    assert len(downloads) == len(set(downloads)) > 1
    for variables in (
        {},
        {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": dead_end},
        {"HF_ENDPOINT": dead_end},
    ):
        hone("run", **keys(**variables))
    assert hub.downloads == downloads


def test_a_broken_download_goes_on_from_where_it_stopped(hub, keys):
    hub.break_after = 10_000
    hone("run", **keys())
    assert [start for _, start in hub.downloads] == list(
        range(0, len(hub.files["model.safetensors"]), 10_000)
    )


def test_a_damaged_download_never_enters_the_cache(hub, keys):
    hub.corrupt = True
    assert "arrived damaged" in refusal("run", **keys())
    hub.corrupt = False
    hone("run", **keys())


def test_a_gated_model_needs_its_token(tmp_path, hub, keys):
    hub.token = "hf_secret"
    message = refusal("run", **keys(HF_TOKEN="hf_wrong"))
    assert (
        f"{REPOSITORY} is gated" in message and "HF_TOKEN" in message and "hf_wrong" not in message
    )
    hone("run", **keys(HF_TOKEN=hub.token, HF_HUB_CACHE=str(tmp_path / "elsewhere")))
    (tmp_path / "home" / "token").write_text(hub.token + "\n")
    hone("run", **keys())


def test_what_is_not_there_is_named(hub, keys):
    assert "'owner/typo' is not a folder" in refusal("run", **keys() | {"model": "owner/typo"})
    assert "has no revision 'v2'" in refusal("run", **keys(), model_revision="v2")
    hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "'mamba' is not supported" in refusal("run", **keys())
    assert hub.downloads == []


@pytest.mark.parametrize("lists_commits", [True, False])
def test_a_commit_is_taken_as_pinned_also_from_a_mirror_of_main(hub, keys, lists_commits):
    hub.lists_commits = lists_commits
    other = "1" * len(COMMIT)
    assert f"has no revision '{other}'" in refusal("run", **keys(), model_revision=other)
    assert hub.downloads == []
    hone("run", **keys())
    hone("run", **keys(), model_revision=COMMIT)


def test_a_proxy_is_used(hub, keys, dead_end):
    # The stand-in also answers requests that name another host, as a proxy does.
    hone(
        "run",
        **keys(HF_ENDPOINT=dead_end, HTTP_PROXY=hub.url, http_proxy="", no_proxy="", NO_PROXY=""),
    )
    assert hub.downloads


def test_a_private_certificate_is_trusted_only_when_named(tmp_path, job, keys):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=hub", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run(
        ["openssl", "req", "-x509", "-nodes", *subject, *files], check=True, capture_output=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    secure = Hub(job["model"], tls)

    variables = dict(
        HF_ENDPOINT=secure.url, CURL_CA_BUNDLE="", REQUESTS_CA_BUNDLE="", SSL_CERT_FILE=""
    )
    check = dict(model=REPOSITORY, train_file=job["train_file"])
    assert "certificate" in refusal("check", **check, env=keys(**variables)["env"])
    hone("check", **check, env=keys(**variables | {"SSL_CERT_FILE": str(certificate)})["env"])
    secure.shutdown()


@pytest.mark.parametrize("headers", [{"ratelimit": '"api";r=0;t=0'}, {"retry_after": 0}])
def test_a_rate_limit_is_waited_out(hub, keys, headers):
    hub.limited, hub.limit_headers = 5, headers
    assert hone("run", **keys()).stderr.count("limits the rate of requests; waiting 1 s") == 5


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_cached_file_that_has_lost_its_hash_is_never_used(tmp_path, hub, keys, name):
    hone("run", **keys())
    (file,) = (tmp_path / "home").rglob(f"snapshots/*/{name}")
    file.write_bytes(file.read_bytes()[:-1] + b" ")
    assert f"cached {name} of {REPOSITORY} is damaged" in refusal("run", **keys(HF_HUB_OFFLINE="1"))
    assert "is damaged, so it is fetched again" in hone("run", **keys()).stderr
    assert file.read_bytes() == hub.files[name]


@pytest.fixture
def shards(tmp_path, job):
    """A data set of 40 files with 3 rows each, and the keys that check it."""
    (tmp_path / "rows" / "data").mkdir(parents=True)
    for index in range(40):
        table = pyarrow.Table.from_pylist(counting_rows(3, seed=index))
        pyarrow.parquet.write_table(
            table, tmp_path / "rows" / "data" / f"train-{index:05}-of-00040.parquet"
        )
    server = Hub(tmp_path / "rows", is_dataset=True)
    env = dict(
        HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "home"), HF_HUB_CACHE="", no_proxy="*"
    )
    yield server, dict(model=job["model"], dataset_name=DATASET, env=env)
    server.shutdown()


def test_a_data_set_is_listed_page_by_page_and_fetched_as_far_as_it_is_read(shards):
    hub, keys = shards
    hub.page_size = 25
    assert Check(**keys, max_train_samples=4).train["rows"] == 4
    assert len(hub.downloads) == 2
    assert Check(**keys).train["rows"] == 120


def test_a_data_set_beyond_the_workers_limit_is_refused_before_it_is_fetched(cluster, shards):
    hub, keys = shards
    cluster.start_worker(env=keys.pop("env"), max_dataset_size="10kB")
    assert "--max_dataset_size" in cluster.refusal("wait", cluster.submit(**keys))
    assert hub.downloads == []


@pytest.mark.parametrize("line", ['filters: [["lang", "==", "en"]]', "sample_by: document"])
def test_a_cards_keys_for_the_reader_are_refused_by_name(shards, line):
    hub, keys = shards
    hub.files["README.md"] = f"---\nconfigs:\n- config_name: default\n  {line}\n---\n".encode()
    assert f"sets '{line.split(':')[0]}'" in refusal("check", **keys)
