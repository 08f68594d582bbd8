"""Models by Hub id."""

import json
import socket
import ssl
import subprocess

import pytest
from huggingface_hub import scan_cache_dir, snapshot_download

from support import oracle
from support.hub import COMMIT, REPOSITORY, Hub
from support.models import make_model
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
