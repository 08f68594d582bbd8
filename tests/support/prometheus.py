"""A real Prometheus with the configuration in deploy/, sped up and pointed at a test's server."""

import contextlib
import json
import math
import re
import subprocess
import time
import urllib.parse
import urllib.request

import yaml

from support.programs import ROOT, eventually, tool
from support.third_party import free_addresses, running

CONFIGURATION = ROOT / "deploy" / "prometheus"


def promtool(*words, text=None):
    result = subprocess.run([tool("promtool"), *words], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


class Prometheus:
    def __init__(self, address):
        self.address = address
        self.start = time.time()

    def get(self, path, **parameters):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with direct.open(url) as response:
            return json.load(response)["data"]

    def now(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def drawn(self, query):
        """The labels of each line that a graph of its whole life would show."""
        # It ends a little in the future, so that a point follows the latest scrape.
        end = time.time() + 1
        found = self.get("query_range", query=query, start=self.start, end=end, step=0.2)
        return [
            series["metric"]
            for series in found["result"]
            if any(math.isfinite(float(value)) for _, value in series["values"])
        ]


@contextlib.contextmanager
def watching(cluster):
    """Yields a Prometheus that has scraped the cluster once."""
    settings = yaml.safe_load((CONFIGURATION / "prometheus.yml").read_text())
    settings["global"] |= {"scrape_interval": "300ms", "evaluation_interval": "300ms"}
    settings["rule_files"] = [str(CONFIGURATION / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"][0]["targets"] = [cluster.metrics_address]
    (cluster.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    options = {
        "config.file": "prometheus.yml",
        "storage.tsdb.path": "prometheus",
        "web.listen-address": free_addresses(1)[0],
    }
    with running("prometheus", cluster.folder, options, re.compile("Server is ready").search):
        prometheus = Prometheus(options["web.listen-address"])
        eventually(lambda: prometheus.now('up{job="hone"}') == [1])
        yield prometheus
