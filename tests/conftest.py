import contextlib
import os

import pytest
import torch

from support import parity
from support.chats import Check, make_chat_model
from support.engines import Engines
from support.models import counting_rows, make_model
from support.programs import Cluster, write_rows

# `scripts/test --quick` runs these: some of each part of Hone, on tiny models, with no other tool.
QUICK_FILES = {
    "test_api",
    "test_bad_input",
    "test_check",
    "test_packing",
    "test_programs",
    "test_service",
}
QUICK_TESTS = {"test_lora", "test_greedy_answers_are_transformers"}


def pytest_addoption(parser):
    parser.addoption(
        "--shared",
        action="store_true",
        help="run the tests of the service, each with two servers on PostgreSQL and S3",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("shared"):
        items[:] = [item for item in items if not item.get_closest_marker("one_folder")]
    for item in items:
        if item.path.stem in QUICK_FILES or item.originalname in QUICK_TESTS:
            item.add_marker("quick")


def pytest_configure(config):
    """Gives each of pytest's processes its own cores, as teams of threads that share one crawl."""
    os.environ["HONE_TOKEN_CACHE"] = "none"
    if worker := getattr(config, "workerinput", None):
        index, count = int(worker["workerid"].removeprefix("gw")), worker["workercount"]
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[index % len(cores) :: count])
        torch.set_num_threads(len(os.sched_getaffinity(0)))


@pytest.fixture(scope="session")
def engines(tmp_path_factory):
    """A test that stops one of them must start it again."""
    with contextlib.closing(Engines(tmp_path_factory.mktemp("engines"))) as started:
        yield started


@pytest.fixture(scope="session", autouse=True)
def choose_the_back_end(request):
    if request.config.getoption("shared"):
        Cluster.usual_engines = request.getfixturevalue("engines")


@pytest.fixture(scope="session", autouse=True)
def close_the_warm_cluster(choose_the_back_end):
    with parity.AT_THE_END:
        yield


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The keys of a small job. Its files are shared, so a test must not change them."""
    folder = tmp_path_factory.mktemp("job")
    return {
        "model": make_model(folder / "model"),
        "train_file": write_rows(folder / "train.jsonl", counting_rows(22)),
        "per_device_train_batch_size": 4,
        "learning_rate": 3e-3,
        "max_steps": 8,
    }


@pytest.fixture(scope="session")
def validation_file(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("job") / "validation.jsonl", counting_rows(9, seed=1))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def examples_of(tmp_path):
    def check(model, rows, **keys):
        found = Check(model=model, train_file=write_rows(tmp_path / "rows.jsonl", rows), **keys)
        check.log = found.log
        return found.examples

    return check


@pytest.fixture
def start_cluster(tmp_path):
    clusters = []

    def start(**settings):
        clusters.append(Cluster(tmp_path, **settings))
        return clusters[-1]

    yield start
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def cluster(start_cluster):
    return start_cluster()


@pytest.fixture(autouse=True)
def no_settings_from_outside(monkeypatch):
    for name in ("HONE_SERVER", "HONE_CREDENTIALS", "HONE_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """A secure server with a worker, shared by the tests that do it no harm."""
    cluster = Cluster(tmp_path_factory.mktemp("service"), secure=True)
    cluster.start_worker()
    yield cluster
    cluster.close()
