"""Every dashboard and alert query, on a real Prometheus that scrapes a real server."""

import json
import math
import re
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import yaml

import gradserve
from gradserve_server.tools.child_server import ChildServer
from tests.deploy.programs import DEPLOY, find
from tests.support.networks import noise, series_model
from tests.support.waiting import free_address, wait_until

DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/gradserve.json").read_text())
PANELS = {
    f"{panel['title']} {target['refId']}": target["expr"]
    .replace("$model", "tiny")
    .replace("$__rate_interval", "1m")
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
RULES = DEPLOY / "prometheus/alerts.yaml"
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
SELECTOR = re.compile(r"\b(?:up\b|gradserve_\w+|process_\w+)(?:\{[^}]*\})?")
THRESHOLD = re.compile(r"(?:[<>]=?|==) [\d.]+")
GPU_ONLY = "gradserve_gpu_memory_bytes"


class Prometheus:
    def __init__(self, address, target):
        self.address, self.target = address, target
        self.scraped = None

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=10) as reply:
            return json.load(reply)["data"]

    def values(self, query, moment=None):
        """An invalid query raises HTTPError."""
        return [
            float(one["value"][1])
            for one in self.get("query", query=query, time=moment or self.scraped)["result"]
        ]

    def wait_for(self, query, meanwhile=lambda: None):
        """Returns the first value that it finds."""

        def look():
            meanwhile()
            with suppress(urllib.error.URLError):  # It is still starting.
                return self.values(query, time.time())

        return wait_until(look, pause=0.1)[0]


@contextmanager
def scraping(program, folder):
    """Runs with the shipped settings, but for the target and the pace."""
    address, target = free_address(), free_address()
    settings = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    settings["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    settings["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
    command = [
        program,
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield Prometheus(address, target)
        finally:
            process.kill()


def send_traffic(client):
    """Half of the maps are blank: the model has no bias, so zeros activate nothing."""
    sample = noise(64, 1)
    assert [client.explain("tiny", one).blank for one in (sample, np.zeros_like(sample))] == [
        False,
        True,
    ]
    with pytest.raises(gradserve.InvalidArgument):
        client.explain("tiny", sample[:9])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    program, folder = find("prometheus"), tmp_path_factory.mktemp("watched")
    model = folder / "models/tiny"
    for version in "12":
        (model / version).mkdir(parents=True)
    (model / "settings.toml").write_text('engine = "graph"')
    series_model(1, use_bias=False).save(model / "1/model.keras")
    (model / "2/model.keras").write_text("half copied")
    with (
        scraping(
            program, folder
        ) as prometheus,  # First, since it waits 5 s before its first scrape.
        ChildServer(
            "--repository", str(model.parent), "--metrics-listen", prometheus.target
        ) as server,
        gradserve.Client(server.address) as client,
    ):
        # A rate needs the counters to move between scrapes.
        moving = "timestamp(gradserve_maps_total) and changes(gradserve_maps_total[1m]) >= 4"
        # Queries ask about this moment, since a later scrape that times out
        # would leave every series stale.
        prometheus.scraped = prometheus.wait_for(moving, lambda: send_traffic(client))
        yield prometheus


@pytest.mark.parametrize("name", PANELS)
def test_each_panel_draws_numbers(prometheus, name):
    assert any(map(math.isfinite, prometheus.values(PANELS[name])))


@pytest.mark.parametrize("name", ALERTS)
def test_each_alert_has_a_number_to_hold_against_its_threshold(prometheus, name):
    query, thresholds = THRESHOLD.subn("> -Inf", ALERTS[name])
    assert thresholds
    assert prometheus.values(query)


@pytest.mark.parametrize("name", PANELS | ALERTS)
def test_each_selector_finds_series(prometheus, name):
    """An `or` would hide a misspelt name from the tests above."""
    selectors = SELECTOR.findall((PANELS | ALERTS)[name])
    assert selectors
    for selector in selectors:
        if selector.partition("{")[0] == GPU_ONLY:
            with urllib.request.urlopen(f"http://{prometheus.target}/metrics") as page:
                assert f"# TYPE {GPU_ONLY} gauge" in page.read().decode()
        else:
            assert prometheus.values(selector), selector


def test_the_model_menu_lists_the_model(prometheus):
    [menu] = [
        variable for variable in DASHBOARD["templating"]["list"] if variable["name"] == "model"
    ]
    selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", menu["query"]).groups()
    assert prometheus.get(f"label/{label}/values", **{"match[]": selector}) == ["tiny"]


def test_the_dashboard_shows_the_share_of_blank_maps(prometheus):
    assert prometheus.values(PANELS["Blank maps A"]) == [pytest.approx(0.5, abs=0.2)]


def test_the_broken_version_raises_its_alert(prometheus):
    prometheus.wait_for('ALERTS{alertname="GradserveReloadFailed", model="tiny"}')

    def health():
        [group] = prometheus.get("rules")["groups"]
        return {rule["name"]: rule["health"] for rule in group["rules"]}

    wait_until(lambda: "unknown" not in health().values())
    assert health() == dict.fromkeys(ALERTS, "ok")
