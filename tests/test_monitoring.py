"""/metrics, and the alerts and dashboards in deploy/ that read it."""

import itertools
import json
import re
import shutil

import pytest
import yaml

from support import standin
from support.api import Api
from support.programs import ENDLESS, ROOT, eventually
from support.prometheus import CONFIGURATION, promtool, watching
from support.web import fetch

GRAFANA = ROOT / "deploy" / "grafana"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(GRAFANA.glob("dashboards/*.json"))]
FAULT = "SwigluBackward=wrong"
RULES = yaml.safe_load((CONFIGURATION / "alerts.yml").read_text())["groups"][0]["rules"]
REFERENCE = ROOT / "docs" / "metrics.md"


ON_A_KNOWN_CARD = {"hone_job_peak_flops_ratio": ("gauge", {"job_id"})}


def exposed(text):
    """Each metric's type and labels."""
    return {
        name: (kind, labels_of(name, text))
        for name, kind in re.findall(r"^# TYPE (hone_\w+) (\w+)$", text, re.MULTILINE)
    }


def labels_of(name, text):
    first = re.search(rf"^{name}(?:_count)?(\{{.*\}})? ", text, re.MULTILINE)
    return set(re.findall(r'(\w+)="', first[1] or ""))


def documented():
    rows = re.findall(r"^\| `(hone_\w+)` \| (\w+) \|([^|]*)\|", REFERENCE.read_text(), re.MULTILINE)
    return {name: (kind, set(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows}


def start_busy_job(cluster, job, validation_file, **keys):
    """Submits a job that logs, evaluates and saves until it is cancelled."""
    often = dict(save_strategy="steps", save_steps=20, eval_strategy="steps", eval_steps=20)
    keys = job | ENDLESS | often | dict(validation_file=validation_file, save_total_limit=1) | keys
    return cluster.submit(**keys, backend="cpu")


def wait_for_figures(cluster):
    def has_all():
        now = cluster.scrape()
        return now["hone_checkpoints_total"] and any("eval_loss" in name for name in now)

    eventually(has_all)


def test_known_series_start_at_zero(cluster):
    series = cluster.scrape()
    not_zero = {name.split("{")[0] for name, value in series.items() if value}
    disk = {f"hone_storage_{part}_bytes" for part in ("free", "size", "database")}
    assert not_zero == {"hone_build_info", "hone_storage_up", *disk}

    timeless = {
        name for name, (_, labels) in documented().items() if not labels & {"job_id", "worker"}
    }
    assert exposed(cluster.metrics_text()).keys() == timeless
    assert {
        'hone_jobs{state="FAILED"}',
        'hone_devices{state="drained"}',
        'hone_attempts_total{outcome="worker_lost"}',
        'hone_rpc_errors_total{code="UNAUTHENTICATED",method="SubmitJob"}',
    } <= series.keys()


def test_a_gpus_figures_come_from_nvml_and_leave_with_the_worker(cluster):
    def figures():
        return {
            re.sub(r',worker="[^"]+"', "", name): value
            for name, value in cluster.scrape().items()
            if name.startswith("hone_gpu_")
        }

    worker = standin.start_monitored_worker(cluster, FAULT)
    eventually(lambda: len(figures()) > 1)
    assert figures() == {
        'hone_gpu_memory_used_bytes{device="cuda:0"}': 3 * 2**30,
        'hone_gpu_memory_size_bytes{device="cuda:0"}': 8 * 2**30,
        'hone_gpu_utilization_ratio{device="cuda:0"}': 0.75,
        'hone_gpu_power_watts{device="cuda:0"}': 123.5,
        'hone_gpu_kernel_fallback{device="cuda:0",kernel="swiglu"}': 1,
    }
    worker.terminate()
    assert worker.wait() == 0
    assert not figures()


def test_a_busy_fleets_metrics_are_well_formed_and_as_documented(cluster, job, validation_file):
    cluster.start_worker()
    standin.start_monitored_worker(cluster, FAULT)
    name = start_busy_job(cluster, job, validation_file)
    wait_for_figures(cluster)
    eventually(lambda: "hone_gpu_power_watts" in cluster.metrics_text())

    text = cluster.metrics_text()
    assert promtool("check", "metrics", text=text) == ""
    assert exposed(text) | ON_A_KNOWN_CARD == documented()
    for label in ("state", "outcome"):
        for value in set(re.findall(rf'{label}="(\w+)"', text)):
            assert f"`{value}`" in REFERENCE.read_text()

    cluster.hone("cancel", name)
    cluster.wait_for(name, state="CANCELLED")
    eventually(lambda: "job_id" not in cluster.metrics_text())


def test_the_share_of_a_cards_peak_is_in_the_metrics_and_the_log(cluster):
    api = Api(cluster)
    name = api.submit().name
    figures = {"step": 1, "steps": 1, "seconds": 0.1, "peak_flops_share": 0.42}
    api("ReportProgress", lease=api.start_attempt(), step=1, events=[{"metrics": figures}])
    assert ON_A_KNOWN_CARD.items() <= exposed(cluster.metrics_text()).items()
    assert promtool("check", "metrics", text=cluster.metrics_text()) == ""
    assert cluster.scrape()['hone_job_peak_flops_ratio{job_id="1"}'] == 0.42
    assert "42% of peak FLOPs" in cluster.hone("logs", name).stdout


def test_metrics_hold_no_users_text(tmp_path, start_cluster, job, validation_file):
    cluster = start_cluster(secure=True)
    cluster.start_worker(labels="private-label")
    start_busy_job(
        cluster,
        job,
        validation_file,
        user=cluster.add_user("private-user"),
        run_name="private-run",
        worker_labels="private-label",
        model=shutil.copytree(job["model"], tmp_path / "private-model"),
        train_file=shutil.copy(job["train_file"], tmp_path / "private-rows.jsonl"),
    )
    cluster.refusal("status", "private-job")
    wait_for_figures(cluster)
    assert "private" not in cluster.metrics_text()


def test_a_thousand_jobs_leave_no_series_behind(cluster):
    api = Api(cluster)
    at_rest = cluster.scrape()
    figures = [{"metrics": {"step": 1, "steps": 1, "seconds": 0.1, "tokens": 3}}]
    for number in range(1000):
        api.submit(run_name=f"run {number}")
        lease = api.start_attempt()
        api("ReportProgress", lease=lease, step=1, events=figures)
        if number == 999:
            assert set(re.findall(r'job_id="(\d+)"', cluster.metrics_text())) == {"1000"}
        api.finish(lease)

    now = cluster.scrape()
    assert (now['hone_jobs{state="SUCCEEDED"}'], now["hone_trained_tokens_total"]) == (1000, 3000)
    assert now.keys() == at_rest.keys()


def test_the_alerts_fire_when_they_should_and_only_then():
    promtool("check", "config", "--lint=all", CONFIGURATION / "prometheus.yml")
    promtool("test", "rules", CONFIGURATION / "alerts.test.yml")

    scenes = yaml.safe_load((CONFIGURATION / "alerts.test.yml").read_text())["tests"]
    cases = [case for scene in scenes for case in scene["alert_rule_test"]]
    tried = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert tried == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def test_the_reference_lists_every_alert():
    rows = re.findall(r"^\| `(Hone\w+)` \| (\w+) \| (\w+) \|", REFERENCE.read_text(), re.MULTILINE)
    assert rows == [
        (rule["alert"], rule["labels"]["severity"], rule.get("for", "0m")) for rule in RULES
    ]


def test_prometheus_scrapes_a_real_job_and_every_query_finds_data(cluster, job, validation_file):
    scaled_job = ROOT / "deploy" / "kubernetes" / "autoscaled" / "scaled-job.yaml"
    [trigger] = next(yaml.safe_load_all(scaled_job.read_text()))["spec"]["triggers"]
    workers_wanted = trigger["metadata"]["query"]

    with watching(cluster) as prometheus:
        assert prometheus.now(workers_wanted) == [0]
        name = start_busy_job(cluster, job, validation_file)
        eventually(lambda: prometheus.now('ALERTS{alertname="HoneNoWorkers"}'))
        assert prometheus.now(workers_wanted) == [1]

        cluster.start_worker()
        standin.start_monitored_worker(cluster, FAULT)
        cluster.refusal("status", "999")
        assert fetch(cluster, "GET", "/v1/files/file-999").status == 404
        for query in ("hone_job_eval_loss", "hone_checkpoints_total > 1", "hone_gpu_power_watts"):
            eventually(lambda query=query: prometheus.now(query))
        eventually(lambda: prometheus.now("changes(hone_job_step[1h]) > 2"))
        assert prometheus.now(workers_wanted) == [1]

        # The alerts' unit tests make their series up; here each must be one that the server has.
        for rule in RULES:
            for selector in re.findall(r"hone_\w+(?:\{.*?\})?", rule["expr"]):
                assert prometheus.now(selector), rule["alert"]
            for outcomes in re.findall(r'outcome=~"(.*?)"', rule["expr"]):
                found = prometheus.now(f'hone_attempts_total{{outcome=~"{outcomes}"}}')
                assert len(found) == len(outcomes.split("|"))

        cluster.hone("cancel", name)
        eventually(lambda: prometheus.now(workers_wanted) == [0])
        eventually(lambda: not prometheus.now('{job_id!=""}'))
        eventually(lambda: prometheus.now('hone_attempts_total{outcome="cancelled"}') == [1])

        [variable] = DASHBOARDS[1]["templating"]["list"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        [job_id] = prometheus.get(f"label/{label}/values", **{"match[]": metric})
        assert job_id == name.removeprefix("jobs/")
        panels = [panel for dashboard in DASHBOARDS for panel in dashboard["panels"]]
        for target in [target for panel in panels for target in panel.get("targets", [])]:
            query = target["expr"].replace("$__rate_interval", "1m")
            lines = prometheus.drawn(query.replace(f"${variable['name']}", job_id))
            in_legend = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
            legends = {tuple(line[label] for label in in_legend) for line in lines}
            assert len(legends) == len(lines) > 0, query


@pytest.mark.parametrize("dashboard", DASHBOARDS, ids=lambda dashboard: dashboard["uid"])
def test_panels_fill_the_grid_and_have_a_unit_and_the_provisioned_source(dashboard):
    provisioned = GRAFANA / "provisioning" / "datasources" / "prometheus.yaml"
    [source] = yaml.safe_load(provisioned.read_text())["datasources"]
    panels = dashboard["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)

    cells = []
    for panel in panels:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += itertools.product(range(y, y + height), range(x, x + width))
        if panel["type"] != "row":
            assert panel["datasource"] == {"type": source["type"], "uid": source["uid"]}
            assert panel["fieldConfig"]["defaults"]["unit"]
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
