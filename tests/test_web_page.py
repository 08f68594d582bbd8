"""The page in a real browser, against a real server and worker."""

import re
import shlex
import tarfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.api import Api
from support.llava import QUESTION, naming_rows
from support.programs import eventually, hone, write_rows
from support.vlms import make_vlm
from support.web import chromium, fetch, make_chatter, said, secret_of

MARKUP = '<img src=x onerror="document.title=1"> & </title><b>bold</b>'
ENDLESS = dict(max_steps=10**6, logging_steps=20)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    """It fails a test in which the page threw, broke its policy, or is wider than a phone."""
    context = browser.new_context(ignore_https_errors=True, viewport={"width": 1280, "height": 900})
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    yield page
    assert not [fault for fault in faults if "Failed to load resource" not in str(fault)]
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    context.close()


def visit(page, cluster, place=""):
    page.goto(f"{cluster.url}/#/{place}")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def sign_in(page, secret):
    page.get_by_label("Token", exact=True).fill(secret)
    page.keyboard.press("Enter")


def names(page):
    return page.locator("td.name a")


def test_empty_and_missing_things_say_so(page, cluster):
    for place, text in [
        ("", "No jobs yet"),
        ("workers", "No worker is connected"),
        ("playground", "No tuned model yet"),
        ("compare", "Nothing to compare"),
        ("jobs/7", "There is no job 7"),
        ("nowhere", "There is no such page"),
    ]:
        visit(page, cluster, place)
        expect(page.get_by_text(text)).to_be_visible()


def test_jobs_are_searched_filtered_and_paged_by_links_that_can_be_shared(page, cluster, job):
    cluster.submit(**job, run_name=MARKUP)
    keys = cluster.ask("status", 1)["spec"]
    for number in range(55):
        clone = {"clone_of": 1, "keys": keys | {"run_name": f"run-{number}"}}
        assert fetch(cluster, "POST", "/api/SubmitJob", clone).status == 200
    cluster.hone("cancel", "run-15")
    visit(page, cluster)
    expect(names(page)).to_have_count(50)
    page.get_by_role("link", name="Older").click()
    expect(names(page).last).to_have_text(MARKUP)
    assert page.locator("main img, main b").count() == 0

    page.get_by_label("Search by name or model").fill("RUN-1")
    expect(names(page)).to_have_count(11)
    page.get_by_label("State").select_option("Cancelled")
    expect(names(page)).to_have_text(["run-15"])
    page.reload()
    expect(names(page)).to_have_text(["run-15"])
    page.get_by_label("Kind").select_option("Exports")
    expect(page.get_by_text("No job matches")).to_be_visible()
    visit(page, cluster, "jobs/1")
    expect(page.locator("h1")).to_contain_text(MARKUP)
    assert page.title().startswith(MARKUP)


def last_step(page):
    return int(
        re.search(r"step (\d+)", page.locator("figure").first.locator("title").last.text_content())[
            1
        ]
    )


def test_a_job_is_watched_and_steered_across_a_restart(page, cluster, job, tmp_path):
    cluster.start_worker()
    name = cluster.submit(**job | ENDLESS)
    visit(page, cluster, f"jobs/{name}")
    state = page.locator("h1 .pill")
    expect(state).to_have_text("Running")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"Time left\d+ (min|h)"))
    expect(page.locator(".log")).to_contain_text("grad_norm")
    page.locator("figure").first.hover()
    expect(page.locator(".readout")).to_contain_text("step")

    cluster.kill_server()
    expect(page.locator(".banner")).to_be_visible()
    before = last_step(page)
    cluster.start_server()
    expect(page.locator(".banner")).to_be_hidden()
    eventually(lambda: last_step(page) > max(before, 4200))
    click(page, "Start")
    expect(page.locator(".log > div").first).to_contain_text("PREPARING")

    # A refresh leaves the keyboard where it is.
    page.get_by_role("button", name="Pause").focus()
    before = last_step(page)
    eventually(lambda: last_step(page) > before)
    page.keyboard.press("Enter")
    expect(state).to_have_text("Paused")
    step = cluster.ask("status", name)["step"]
    with page.expect_download() as download:
        click(page, f"Download checkpoint {step}")
    with tarfile.open(download.value.path()) as archive:
        got = {entry.name: archive.extractfile(entry).read() for entry in archive}
    cluster.hone("download", name, step=step, output_dir=tmp_path)
    wanted = (tmp_path / f"checkpoint-{step}").iterdir()
    assert got == {
        f"job-{name}-checkpoint-{step}/{file.name}": file.read_bytes() for file in wanted
    }

    click(page, "Resume")
    expect(state).to_have_text("Running")
    click(page, "Cancel")
    click(page, "Cancel job")
    expect(state).to_have_text("Cancelled")
    click(page, "Delete")
    click(page, "Delete job")
    expect(page.get_by_text("No jobs yet")).to_be_visible()


def test_a_clone_is_compared_with_its_original(page, cluster, job, tmp_path):
    cluster.start_worker()
    cluster.hone("wait", cluster.submit(**job))
    visit(page, cluster, "jobs/1")
    with page.expect_download() as download:
        click(page, "Download config.json")
    assert '"llama"' in Path(download.value.path()).read_text()
    page.get_by_role("link", name="Clone").click()
    page.get_by_label("Learning rate").fill("0.05")
    click(page, "Submit")
    expect(page.locator("h1 .pill")).to_have_text("Succeeded")
    clone = page.url.rsplit("/", 1)[1]

    visit(page, cluster, "jobs")
    for number in (1, clone):
        page.get_by_label(f"Compare job {number}").press("Space")
    click(page, "Compare 2")
    differing = page.locator("section", has_text="Settings that differ").locator("td")
    expect(differing).to_have_text(["learning_rate", "0.003", "0.05"])
    lines = page.locator("figure").first.locator("polyline")
    expect(lines).to_have_count(2)
    cluster.hone("report", 1, clone, output=tmp_path / "report.html")
    for line in lines.all():
        assert line.get_attribute("points") in (tmp_path / "report.html").read_text()


def test_a_job_is_made_from_a_dropped_file_and_tried_beside_its_base(
    page, cluster, tmp_path, monkeypatch
):
    model = make_chatter(tmp_path / "models" / "base")
    cluster.start_worker(model_root=model.parent)
    rows = [{"messages": said("Hi", "<b>Yo</b>")}] * 4
    file = write_rows(
        tmp_path / "my rows.jsonl", [*rows, {"messages": [{"role": "wizard", "content": "?"}]}]
    )
    visit(page, cluster, "new")
    expect(page.get_by_role("button", name="Submit")).to_be_disabled()
    page.get_by_label("Model", exact=True).fill(str(model))
    dropped = page.evaluate_handle(
        """([name, text]) => {
          const transfer = new DataTransfer();
          transfer.items.add(new File([text], name));
          return transfer;
        }""",
        [file.name, file.read_text()],
    )
    page.locator(".drop").first.dispatch_event("drop", {"dataTransfer": dropped})
    expect(page.locator(".findings")).to_contain_text(re.compile("line 5.*wizard"))
    click(page, "Skip bad rows")
    expect(page.locator(".example mark").first).to_have_text("<b>Yo</b><|im_end|>")
    expect(page.locator(".findings")).to_contain_text("Memory plan")

    page.get_by_label("Learning rate").fill("fast")
    expect(page.locator(".findings")).to_contain_text("expected a number")
    for label, value in {"Learning rate": "1e-2", "LoRA rank": "", "Name": "it's mine"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_label("Find a setting").fill("max_steps")
    page.get_by_label("max_steps", exact=True).fill("80")
    command = shlex.split(page.locator(".copyable pre").text_content().replace("\\\n", ""))
    click(page, "Submit")
    expect(page.locator("h1 .pill")).to_have_text("Succeeded")
    first = page.url.rsplit("/", 1)[1]

    monkeypatch.chdir(tmp_path)
    second = hone(*command[1:], env=cluster.environment()).stdout.strip()
    one, other = (
        [
            file
            for file in cluster.ask("wait", name)["result"]
            if file["path"] == "model.safetensors"
        ]
        for name in (first, second)
    )
    assert one == other != []
    eventually(lambda: page.title() and len(cluster.ask("jobs")) == 2)

    page.get_by_role("link", name="Try it").click()
    page.get_by_label("Most tokens").fill("20")
    page.get_by_label("Message").fill("Hi")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Tuned model").locator(".answer")).to_have_text("<b>Yo</b>10 tokens")
    expect(page.get_by_label("Base model").locator(".answer")).to_contain_text("20 tokens, cut")


def test_the_playground_sends_images_to_both_models(tmp_path, page, start_cluster):
    cluster = start_cluster()
    cluster.start_worker()
    rows = naming_rows(tmp_path, 6)
    keys = dict(model=make_vlm(tmp_path / "model", "qwen3_vl"), learning_rate=1e-2, max_steps=80)
    cluster.hone(
        "wait", cluster.submit(**keys, train_file=write_rows(tmp_path / "rows.jsonl", rows))
    )
    visit(page, cluster, "playground")
    page.get_by_label("Most tokens").fill("4")
    page.get_by_label("Images").set_input_files(
        [tmp_path / "rows.jsonl", rows[0]["image"], rows[1]["image"]]
    )
    expect(page.get_by_text("rows.jsonl is no JPEG, PNG or WebP")).to_be_visible()
    click(page, "Remove 0-0.png")
    page.get_by_label("Message").fill(QUESTION)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Tuned model").locator(".answer .text")).to_have_text("green")
    expect(page.get_by_label("Base model").locator(".answer")).to_contain_text("token")
    shown = page.get_by_label("Base model").get_by_alt_text("0-1.png")
    assert shown.evaluate("image => image.naturalWidth") > 0
    expect(page.get_by_role("button", name="Remove")).to_have_count(0)


def test_tokens_workers_and_what_each_role_sees(page, start_cluster, job):
    cluster = start_cluster(secure=True)
    worker = cluster.start_worker().name.removeprefix("workers/")
    cluster.submit(**job, worker_labels="absent")
    visit(page, cluster, "workers")
    sign_in(page, "hone_wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not know the token")
    sign_in(page, secret_of(cluster, "admin"))
    expect(page.locator("section", has_text="Queue")).to_contain_text("label 'absent'")
    click(page, f"Drain {worker}")
    expect(page.locator(".flush .pill")).to_have_text("Draining")

    page.get_by_role("link", name="Tokens").click()
    page.get_by_label("User", exact=True).fill("eve")
    page.get_by_label("Role").select_option("Viewer")
    click(page, "Create")
    secret = page.locator(".copyable pre").text_content()
    click(page, "Sign out")
    visit(page, cluster, "jobs/1")
    sign_in(page, secret)
    expect(page.locator("h1 .pill")).to_have_text("Preparing")
    expect(page.locator("nav a")).to_have_text(["Jobs", "Workers"])
    assert page.locator(".heading button").count() == 0
    cluster.hone("tokens", "revoke", 3)
    expect(page.get_by_role("alert")).to_contain_text("revoked")

    sign_in(page, secret_of(cluster, "admin"))
    page.get_by_role("link", name="Tokens").click()
    click(page, "Revoke token 2")
    click(page, "Revoke token")
    expect(page.locator(".pill")).to_have_text(["Revoked", "Revoked", "Active"])


def test_a_shared_job_can_be_fetched_and_tried_but_not_changed(page, start_cluster):
    cluster = start_cluster(secure=True)
    name = Api(cluster, cluster.add_user("ada")).submit().name
    worker = Api(cluster, "worker")
    worker.finish(worker.start_attempt())
    cluster.hone("share", name, cluster.add_user("bob"), user="ada")
    visit(page, cluster, name)
    sign_in(page, secret_of(cluster, "bob"))
    expect(page.get_by_text("ada · shared with bob")).to_be_visible()
    expect(page.get_by_role("link", name="Try it")).to_be_visible()
    expect(page.get_by_role("button", name="Delete")).to_have_count(0)
