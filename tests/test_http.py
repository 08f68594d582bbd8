"""What guards the HTTP port: roles, other sites, limits and slow clients."""

import contextlib
import http.server
import json
import re
import socket
import threading
import time

import pytest

from support.programs import eventually, server_command
from support.web import chromium, connect, fetch, secret_of, trust

JOBS = "/v1/fine_tuning/jobs"
ROUTES = {
    "admin user": [
        *("POST /v1/files", "GET /v1/files", "GET /v1/files/{}", "DELETE /v1/files/{}"),
        *("GET /v1/files/{}/content", "POST /v1/uploads", "POST /v1/uploads/{}/parts"),
        *("POST /v1/uploads/{}/complete", "POST /v1/uploads/{}/cancel", f"POST {JOBS}"),
        *(f"POST {JOBS}/{{}}/{action}" for action in ("cancel", "pause", "resume")),
        *("DELETE /v1/models/{*}", "POST /v1/chat/completions", "POST /api/downloads"),
        *(f"POST /api/{action}Job" for action in ("Submit", "Cancel", "Pause", "Resume", "Delete")),
    ],
    "admin user viewer": [
        *(f"GET {JOBS}{rest}" for rest in ("", "/{}", "/{}/events", "/{}/checkpoints")),
        *("GET /v1/models", "GET /v1/models/{*}", "GET /api/keys", "GET /api/charts"),
        *("GET /api/jobs/{}/log", "POST /api/GetJob", "POST /api/ListJobs"),
        *("POST /api/ListCheckpoints", "POST /api/ListWorkers"),
    ],
    "admin": [
        f"POST /api/{rpc}" for rpc in ("DrainWorker", "CreateToken", "ListTokens", "RevokeToken")
    ],
    "admin user viewer worker": ["POST /api/GetCaller"],
}
OPEN = [f"GET /{name}" for name in ("", "icon.svg", "main.js", "main.css", "chart.css")]
# It takes a ticket, and no token.
BY_TICKET = "GET /downloads/{}"


def test_every_route_against_every_role(start_cluster):
    cluster = start_cluster(secure=True)
    for role in ("user", "viewer"):
        cluster.add_user(role, role)
    cluster.add_user("gone", "admin")
    cluster.hone("tokens", "revoke", 5)
    roles_of = {route: roles.split() for roles, routes in ROUTES.items() for route in routes}
    served = re.findall(
        r'http_request_duration_seconds_count\{route="(.*)"\}', cluster.metrics_text()
    )
    assert set(served) == {*roles_of, *OPEN, BY_TICKET, "other"}

    for route, roles in roles_of.items():
        method, path = re.sub(r"\{.?\}", "1", route).split()
        for role in ("admin", "user", "viewer", "worker"):
            status = fetch(cluster, method, path, user=role).status
            assert status in ((200, 400, 404) if role in roles else (403,)), (route, role)
        for who in (dict(user=None), dict(user="gone"), dict(Authorization="Bearer hone_0")):
            response = fetch(cluster, method, path, **who)
            assert response.status == 401, route
            assert json.loads(response.body)["error"]["code"] == "invalid_api_key"
    for route in OPEN:
        response = fetch(cluster, *route.split(), user=None)
        assert (
            response.status == 200
            and "default-src 'none'" in response.headers["Content-Security-Policy"]
        )
    assert fetch(cluster, "GET", "/downloads/AAAA").status == 401
    assert fetch(cluster, "GET", "/v1/embeddings").status == 404
    assert fetch(cluster, "OPTIONS", "/v1/files").status == 405
    eventually(lambda: cluster.scrape()['hone_http_errors_total{route="other",status="4xx"}'] == 2)


def test_a_download_link_ends_with_its_token(service, job):
    service.add_user("ada")
    number = service.hone("submit", **job, user="ada").stdout.strip()
    service.hone("wait", number)
    wanted = {"job": int(number), "path": "config.json"}
    link = (
        "/" + json.loads(fetch(service, "POST", "/api/downloads", wanted, user="ada").body)["url"]
    )
    assert secret_of(service, "ada") not in link
    assert json.loads(fetch(service, "GET", link, user=None).body)["model_type"] == "llama"
    service.hone("tokens", "revoke", 3)
    assert fetch(service, "GET", link, user=None).status == 401


def test_headers_of_other_sites_and_names_are_refused(cluster):
    port = cluster.http_address.split(":")[1]
    for headers, status in [
        (dict(Origin=cluster.url), 200),
        (dict(Host=f"localhost:{port}"), 200),
        (dict(Host=f"[::1]:{port}"), 200),
        (dict(Origin="http://127.0.0.1:1"), 403),
        (dict(Origin="null"), 403),
        (dict(Sec_Fetch_Site="same-site"), 403),
        (dict(Host=f"other.example:{port}", Sec_Fetch_Site="same-origin"), 403),
    ]:
        assert fetch(cluster, "POST", "/api/ListJobs", **headers).status == status, headers


def test_another_site_in_the_browser_can_do_nothing(cluster, job):
    cluster.submit(**job)

    class Blank(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(
                f'<a href="{cluster.url}/">Hone</a><iframe src="{cluster.url}/"></iframe>'.encode()
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank) as site, chromium() as browser:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{site.server_port}/")
        outcomes = page.evaluate(
            """url => Promise.allSettled([
              fetch(url + "/v1/fine_tuning/jobs").then(response => response.text()),
              fetch(url + "/api/CancelJob",
                    {method: "POST", mode: "no-cors", body: '{"name": "jobs/1"}'}),
            ])""",
            cluster.url,
        )
        assert outcomes[0]["status"] == "rejected"
        assert (
            cluster.scrape()['hone_http_errors_total{route="POST /api/CancelJob",status="4xx"}']
            == 1
        )
        assert cluster.ask("status", 1)["state"] == "PREPARING"
        assert page.frames[1].locator("aside").count() == 0
        page.click("a")
        page.get_by_role("link", name="Job 1").wait_for()
        site.shutdown()


def test_mutual_tls_demands_a_certificate_here_too(start_cluster):
    cluster = start_cluster(secure=True, mutual_tls=True)
    assert fetch(cluster, "GET", "/v1/models").status == 403
    context, admin = trust(cluster), cluster.credentials("admin")
    context.load_cert_chain(admin / "tls.crt", admin / "tls.key")
    connection = connect(cluster, context)
    connection.request(
        "GET", "/v1/models", headers={"Authorization": f"Bearer {secret_of(cluster, 'admin')}"}
    )
    assert connection.getresponse().status == 200


def test_addresses(cluster, tmp_path):
    def refusal(address):
        rest = dict(data_dir=tmp_path / "other", listen="127.0.0.1:0", metrics_listen="none")
        return server_command(**rest, http_listen=address).stderr

    assert "cannot serve HTTP" in refusal(cluster.http_address)
    assert "needs TLS and tokens" in refusal("0.0.0.0:0")
    assert "neither HOST:PORT nor none" in refusal("7375")
    with socket.socket() as holder:
        # If something else has the port, that serves as well.
        with contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", 7375))
            holder.listen()
        rest = dict(data_dir=tmp_path / "other", listen="127.0.0.1:0", metrics_listen="none")
        second = cluster.start("hone-server", **rest)
        eventually(lambda: "listening on" in second.log.read_text())
    assert "there is no web page" in second.log.read_text()


def test_bodies_and_headers_have_limits(cluster):
    assert fetch(cluster, "POST", JOBS, b" " * (17 << 20)).status == 413
    assert fetch(cluster, "POST", JOBS, iter([b" " * (1 << 20)] * 17)).status == 413
    assert fetch(cluster, "POST", JOBS, b"", Content_Length=str(1 << 40)).status == 413
    assert fetch(cluster, "GET", JOBS, Padding="x" * 30_000).status == 200
    with contextlib.suppress(ConnectionError):
        assert fetch(cluster, "GET", JOBS, Padding="x" * 140_000).status == 431
    for body in (b"{", b"[]", b'{"model": "\xff"}', b"[" * 100_000):
        assert fetch(cluster, "POST", JOBS, body).status == 400
    form = dict(Content_Type="multipart/form-data; boundary=bb")
    opened = b'--bb\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
    opened += b'--bb\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}{}{}{}{}'
    for body in (b"", b"text", opened):
        assert fetch(cluster, "POST", "/v1/files", body, **form).status == 400
    assert fetch(cluster, "POST", "/v1/files", opened + b"\r\n--bb--\r\n", **form).status == 200
    assert not [
        path for path in (cluster.data_dir / "blobs" / "partial").rglob("*") if path.is_file()
    ]


@pytest.mark.parametrize(
    "opening",
    [
        b"GET / HTTP/1.1\r\nX: ",
        b"POST /api/ListJobs HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n",
    ],
)
def test_a_client_that_trickles_is_cut_off(start_cluster, opening):
    host, port = start_cluster(http_timeout_seconds=1).http_address.split(":")
    with socket.create_connection((host, int(port))) as slow, pytest.raises(ConnectionError):
        slow.sendall(opening)
        for _ in range(200):
            slow.sendall(b" ")
            time.sleep(0.1)


def test_open_streams_are_bounded_and_cost_no_lease(start_cluster, job):
    cluster = start_cluster(lease_seconds=3, max_user_streams=300, chat_wait_seconds=600)
    cluster.start_worker()
    name = cluster.submit(**job | dict(max_steps=10**6, logging_steps=100, save_steps=100))
    cluster.wait_for_step(name, 1)
    chat = {"model": "/nowhere", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    waiting = [connect(cluster) for _ in range(300)]
    for connection in waiting:
        connection.request("POST", "/v1/chat/completions", json.dumps(chat))
    eventually(lambda: fetch(cluster, "POST", "/v1/uploads").status == 429)
    time.sleep(4)
    assert fetch(cluster, "GET", JOBS).status == 200
    cluster.wait_for(name, state="RUNNING", attempt=1)
    for connection in waiting:
        connection.close()
    eventually(lambda: fetch(cluster, "POST", "/v1/uploads").status == 400)
