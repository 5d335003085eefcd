"""A real Prometheus, with the committed configuration, scrapes a real server."""

import base64
import contextlib
import json
import math
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from lookup import EngineOptions
from lookup.pooling.loading import load_pooler
from tests.support.adapters import save_tiny_adapter
from tests.support.asking import create
from tests.support.hosting import EMBEDDER, dictated_engine, hosting_all
from tests.support.programs import free_ports, need, run, running
from tests.support.servers import serving, wait_until
from tests.support.vision import picture_bytes, save_tiny_vision

CONFIGURATION = Path("deploy/prometheus")
ALERT_TESTS = Path(__file__).with_name("alerts.yml")
MODEL = "org/tiny-1.5"
KEY = "key-for-the-test"
QUERIES = {
    f"{file.stem}: {panel['title']}: {target.get('legendFormat', panel['type'])}": target["expr"]
    for file in sorted(Path("deploy/grafana/dashboards").iterdir())
    for panel in json.loads(file.read_text())["panels"]
    for target in panel.get("targets", [])
}
# The traffic below neither fails nor overloads the server, and it has ended by the time of the queries.
# The server has no trained drafter.
ZERO = re.compile(r"serving: (Failed requests|Errors: engine|Queue|Overload|KV cache)|speculation: Drafter")
# These need a server with an adapter, a vision tower and an embedder.
BEYOND_TEXT = [name for name in QUERIES if re.match("serving: (Requests by adapter|Image|Pool)", name)]


@dataclass
class Prometheus:
    url: str

    def get(self, path, **parameters):
        with urlopen(f"{self.url}/api/v1/{path}?{urlencode(parameters)}", timeout=60) as response:
            return json.load(response)["data"]

    def series(self, query, model=".+", instance=".+"):
        for name, value in {"model": model, "instance": instance, "__rate_interval": "1h", "__range": "1h"}.items():
            query = query.replace(f"${name}", value)
        return self.get("query", query=query)["result"]

    def values(self, query, **variables):
        return [float(series["value"][1]) for series in self.series(query, **variables)]

    def wait_for_a_scrape(self):
        now = time.time()
        wait_until(lambda: self.values(f"timestamp(lookup_info) > {now}"))


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), "--served-model-name", MODEL, "--threads", 1, "--api-key", KEY) as started:
        yield started


@contextlib.contextmanager
def scraping(server, tmp_path_factory):
    program = need("prometheus")
    folder = shutil.copytree(CONFIGURATION, tmp_path_factory.mktemp("prometheus") / "configuration")
    (folder / "targets.yml").write_text(yaml.dump([{"targets": [f"127.0.0.1:{server.port}"]}]))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    client = Prometheus(f"http://{address}")
    command = [program, "--config.file", folder / "prometheus.yml", "--storage.tsdb.path", folder / "data"]
    with running([*command, "--web.listen-address", address], lambda: client.values("up") == [1]):
        yield client


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with scraping(server, tmp_path_factory) as client:
        yield client


@pytest.fixture(scope="module")
def answers(server, prometheus):
    """Two rounds with a scrape after each, because a status's series needs two samples to have a rate."""
    client = server.client.with_options(api_key=KEY)
    completions = []
    for _ in range(2):
        for mode in ("classic", "auto", "off"):
            completion = client.chat.completions.create(
                model=MODEL,
                messages=[{"role": "user", "content": "abc " * 30}],
                temperature=0,
                max_tokens=200,
                extra_body={"speculation": {"mode": mode}, "ignore_eos": True},
            )
            completions.append(completion)
        assert server.request("POST", "/v1/chat/completions", {}, {"Authorization": f"Bearer {KEY}"})[0] == 400
        assert server.request("POST", "/v1/chat/completions", {})[0] == 401
        assert server.request("GET", "/no/such/page", None, {"Authorization": f"Bearer {KEY}"})[0] == 404
        prometheus.wait_for_a_scrape()
    return completions


def total(answers, key):
    return sum(answer.metrics["speculative_decoding"][key] for answer in answers)


@pytest.mark.parametrize("name", [name for name in QUERIES if name not in BEYOND_TEXT])
def test_every_panels_query_has_data(name, server, prometheus, answers):
    values = prometheus.values(QUERIES[name], model=MODEL, instance=f"127.0.0.1:{server.port}")
    assert values and all(math.isfinite(value) and value >= 0 for value in values)
    assert any(values) != bool(ZERO.match(name))
    assert not any(prometheus.values(QUERIES[name], instance="another"))


def test_the_panels_of_adapters_images_and_embeddings_have_data(tmp_path, tmp_path_factory):
    base = save_tiny_vision(tmp_path / "base", "smolvlm")
    adapter = save_tiny_adapter(base, tmp_path / "adapter")
    loaded = {
        "sees": dictated_engine(base, lora_modules={"tuned": adapter}, bigram_table=False),
        "embeds": load_pooler(EMBEDDER, EngineOptions(device="cpu", threads=1)),
    }
    url = f"data:image/png;base64,{base64.b64encode(picture_bytes(0)).decode()}"
    with hosting_all(loaded) as server, scraping(server, tmp_path_factory) as prometheus:
        for _ in range(2):
            create(server, [{"type": "image_url", "image_url": {"url": url}}], model="tuned", max_tokens=2)
        server.client.embeddings.create(model="embeds", input="Hello")
        wait_until(lambda: prometheus.values("lookup_pooling_tokens_total > 0"))
        for name in BEYOND_TEXT:
            values = prometheus.values(QUERIES[name])
            assert values and all(math.isfinite(value) for value in values), name
            assert any(values) == ("Pooling queue" not in name), name
        assert prometheus.values(QUERIES["serving: Healthy servers: stat"]) == [1]
        assert server.metric("prompt_images_total") == 2
        assert server.metric("image_encoding_time_seconds_count") == 1
        run(need("promtool"), "check", "metrics", input=server.request("GET", "/metrics")[1])


@pytest.mark.parametrize(
    ("counter", "key"),
    [
        ("spec_decode_num_accepted_tokens", "num_accepted_draft_tokens"),
        ("spec_decode_num_accepted_tokens_per_pos", "num_accepted_draft_tokens"),
        ("spec_decode_num_draft_tokens", "num_draft_tokens"),
        ("spec_decode_num_drafts", "num_spec_steps"),
        ("decode_steps", "num_decode_steps"),
    ],
)
def test_counters_equal_the_sums_in_the_responses(counter, key, prometheus, answers):
    assert total(answers, key) > 0
    assert prometheus.values(f"sum(lookup_{counter}_total)") == [total(answers, key)]


def test_the_headline_figures_are_those_of_the_responses(prometheus, answers):
    accepted = total(answers, "num_accepted_draft_tokens")
    drafted = total(answers, "num_draft_tokens")
    for panel, expected in {
        "serving: Healthy servers": 1,
        "serving: Tokens per step": 1 + accepted / total(answers, "num_decode_steps"),
        "speculation: Acceptance rate": accepted / drafted,
        "speculation: Tokens from drafts": accepted / sum(answer.usage.completion_tokens for answer in answers),
    }.items():
        assert prometheus.values(QUERIES[f"{panel}: stat"]) == [pytest.approx(expected)], panel


def test_the_errors_panel_shows_refusals_and_leaves_out_probes(prometheus, answers):
    errors = prometheus.series(QUERIES["serving: Errors: HTTP {{status}}"])
    assert {series["metric"]["status"] for series in errors} == {"400", "401"}


def test_the_alerts_are_loaded_and_read_series_that_exist(prometheus, answers):
    [group] = prometheus.get("rules")["groups"]
    names = {name for rule in group["rules"] for name in re.findall(r"lookup_\w+", rule["query"])}
    assert names and names <= set(prometheus.get("label/__name__/values"))
    wait_until(lambda: not prometheus.get("alerts")["alerts"])  # LookupAbsent is pending until the first scrape.


def test_promtool_passes_the_metrics(server, answers):
    run(need("promtool"), "check", "metrics", input=server.request("GET", "/metrics")[1])


def test_promtool_passes_the_configuration():
    assert "rules found" in run(need("promtool"), "check", "config", CONFIGURATION / "prometheus.yml")


def test_promtool_passes_a_unit_test_of_every_alert():
    run(need("promtool"), "test", "rules", ALERT_TESTS)
    [group] = yaml.safe_load((CONFIGURATION / "alerts.yml").read_text())["groups"]
    checks = [check for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == {
        rule["alert"] for rule in group["rules"]
    }


@pytest.mark.parametrize("seconds", [0.0005, 0.002, 60])
def test_every_histogram_resolves(seconds, server, answers):
    bounds = {}
    for sample in server.samples():
        if "le" in sample.labels:
            bounds.setdefault(sample.name, []).append(float(sample.labels["le"]))
    assert bounds
    for name, edges in bounds.items():
        below = max(edge for edge in edges if edge < seconds)
        above = min(edge for edge in edges if edge >= seconds)
        assert above / below < 1.7, name
