"""A job's figures as a page, as CSV and for TensorBoard."""

import csv
import os
import signal

import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.api import Api
from support.models import with_stray_tensor
from support.programs import (
    Cluster,
    children,
    column,
    eventually,
    hone,
    json_lines,
    read_state,
    train,
)
from support.web import chromium

MARKUP = '<img src=x onerror="document.title=1"> & </title><b>bold</b> "é"'


@pytest.fixture(scope="module")
def service(tmp_path_factory, job, validation_file):
    """Job 1 was interrupted, job 2 is longer and has other settings, and job 3 failed."""
    cluster = Cluster(tmp_path_factory.mktemp("reports"))
    worker = cluster.start_worker()
    keys = job | dict(validation_file=validation_file, eval_steps=100, report_to="tensorboard")
    cluster.submit(**keys | dict(max_steps=400, save_steps=150, run_name=MARKUP))
    eventually(lambda: cluster.ask("checkpoints", 1) and cluster.ask("status", 1)["step"] > 160)
    os.kill(*children(worker), signal.SIGKILL)
    cluster.submit(
        **keys | dict(max_steps=600, lora_r=4, lr_scheduler_type="cosine", warmup_steps=50)
    )
    cluster.submit(
        **job | dict(model=with_stray_tensor(cluster.folder / "model", "<i>none</i>")), lora_r=2
    )
    cluster.refusal("wait", 3)
    cluster.hone("wait", 2)
    cluster.hone("download", 1, output_dir=cluster.folder / "first")
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def show():
    with chromium() as browser:

        def open_report(cluster, *jobs):
            file = cluster.folder / "report.html"
            cluster.hone("report", *jobs, output=file)
            page, asked = browser.new_page(), []
            page.on("request", lambda request: asked.append(request.url))
            page.on("console", lambda message: asked.append(message.text))
            page.goto(file.as_uri())
            assert asked == [file.as_uri()]
            return page

        yield open_report


def rows_of(page, title):
    rows = page.locator(f"section:has(h2:text-is('{title}')) tr:has(td)")
    return [row.locator("td").all_inner_texts() for row in rows.all()]


def test_the_report_overlays_runs_and_shows_what_differs(service, show):
    page = show(service, 1, 2, 3)
    titles = ["Loss", "Evaluation loss", "Learning rate", "Tokens a second", "Gradient norm"]
    titles += ["eval_exact_match", "eval_mean_token_accuracy"]
    assert page.locator("figcaption").all_inner_texts() == titles
    for figure in page.locator("figure").all():
        frame = figure.locator("svg").bounding_box()
        first, second = (line.bounding_box() for line in figure.locator("polyline").all())
        assert first["width"] / second["width"] == approx(400 / 600, abs=0.02)
        for box in (first, second, *(text.bounding_box() for text in figure.locator("text").all())):
            assert (
                frame["x"] - 1
                <= box["x"]
                <= box["x"] + box["width"]
                <= frame["x"] + frame["width"] + 1
            )
            assert (
                frame["y"] - 1
                <= box["y"]
                <= box["y"] + box["height"]
                <= frame["y"] + frame["height"] + 1
            )
    colours = page.eval_on_selector_all(
        "polyline", "all => all.map(e => getComputedStyle(e).stroke)"
    )
    assert colours == colours[:2] * len(titles) and len({*colours, "none"}) == 3

    # Each step is drawn once, with the result's value, and a higher loss lies higher.
    dots = page.locator("figure").first.locator("g").first.locator("circle")
    drawn = dots.evaluate_all("all => all.map(e => [e.textContent, e.getBoundingClientRect().y])")
    losses = column(read_state(service.folder / "first"), "loss")
    assert [float(text.split(": ")[-1]) for text, _ in drawn] == approx(losses, rel=1e-5)
    assert drawn[losses.index(max(losses))][1] == min(height for _, height in drawn)

    settings = {key: values for key, *values in rows_of(page, "Settings that differ")}
    assert settings["lr_scheduler_type"] == ["linear", "cosine", "linear"]
    assert settings["lora_r"] == ["", "4", "2"] and "learning_rate" not in settings
    attempts = [row[5].split(":")[0] for row in rows_of(page, "Attempts")]
    assert attempts == ["CRASHED", "SUCCEEDED", "SUCCEEDED"]
    assert rows_of(page, "Attempts")[1][3] in ("150", "300")
    assert [row[1] for row in rows_of(page, "Checkpoints")] == ["150", "300", "400", "500", "600"]

    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_markup_in_a_report_stays_text(service, show):
    page = show(service, 1)
    assert page.title() == page.inner_text("h1") == f"Hone: job 1: {MARKUP}"
    assert page.locator("img, b, script").count() == 0
    page = show(service, 3)
    assert "<i>none</i>" in rows_of(page, "Runs")[0][1] and page.locator("i, figure").count() == 0


def test_a_report_of_odd_figures(cluster, show):
    call = Api(cluster)
    call.submit()
    losses = [float("nan"), 1e300, -1e300, float("inf")]
    events = [{"metrics": {"step": step, "loss": loss}} for step, loss in enumerate(losses, 1)]
    call("ReportProgress", lease=call.start_attempt(), events=events)
    page = show(cluster, 1)
    assert page.locator("figure").first.locator("circle").count() == 2
    assert rows_of(page, "Attempts")[0][5] == "RUNNING"


def test_the_log_as_csv_and_json_lines_has_each_step_once(service):
    state = read_state(service.folder / "first")
    rows = list(csv.DictReader(service.hone("logs", 1, format="csv").stdout.splitlines()))
    for name in ("loss", "learning_rate", "eval_loss"):
        assert [float(row[name]) for row in rows if row[name]] == column(state, name)
    events = json_lines(service.hone("logs", 1, format="jsonl").stdout)
    assert [event["metrics"]["step"] for event in events if "metrics" in event] == list(
        range(1, 401)
    )
    assert len(service.events(1, "metrics", "--all")) > 400
    assert "contradicts" in service.refusal("logs", 1, "--json", format="csv")


def assert_board_has(folder, state):
    board = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    for tag, name in [
        ("train/loss", "loss"),
        ("train/learning_rate", "learning_rate"),
        ("eval/loss", "eval_loss"),
    ]:
        entries = [entry for entry in state["log_history"] if name in entry]
        assert [event.step for event in board.Scalars(tag)] == [entry["step"] for entry in entries]
        assert [event.value for event in board.Scalars(tag)] == approx(column(state, name))


def test_tensorboard_reads_a_download_and_a_run(tmp_path, service, job, validation_file):
    assert_board_has(service.folder / "first" / "runs", read_state(service.folder / "first"))
    keys = job | dict(validation_file=validation_file, report_to="tensorboard")
    assert_board_has(tmp_path / "a" / "runs", train(tmp_path / "a", **keys))
    assert_board_has(
        tmp_path / "board", train(tmp_path / "b", **keys, logging_dir=tmp_path / "board")
    )
    assert not (tmp_path / "b" / "runs").exists()
    assert "report_to has no effect for neptune" in hone("check", **job, report_to="neptune").stderr
