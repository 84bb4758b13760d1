"""A real Prometheus scrapes `prefixroute demo --keep`, and answers the queries that we ship."""

import json
import math
import random
import re
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest
import yaml

from extproc.config.schema import Config
from extproc.proxy.bootstrap import EnvoyOptions, bootstrap
from fleetsim.stack import MODEL, Process, Stack, fetch, free_port
from fleetsim.tiny_model import words
from tests.deploy.native_compose import eventually
from tests.deploy.test_autoscaling import QUERIES
from tests.e2e.clients import send
from tests.tools import ROOT, tool

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/prefixroute.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
RULES = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())["groups"][0]["rules"]
SCORED, UNSCORED = 160, 8
NOW = "Hit rate now, predicted"


@dataclass
class Scraped:
    url: str
    servers: list
    reported: dict = None
    """By server, the (cached, prompt) tokens that it counted while Prometheus watched."""

    def api(self, path, **parameters):
        return json.loads(fetch(f"{self.url}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def query(self, text, model=".*", endpoint=".*"):
        """With the variables filled in as Grafana does. Both windows cover all that was scraped."""
        values = {"$model": model, "$endpoint": endpoint, "$__range": "1800s", "$__rate_interval": "10m"}
        text = re.sub(r"\$\w+", lambda name: values[name[0]], text)
        return [(each["metric"], float(each["value"][1])) for each in self.api("query", query=text)["result"]]

    def number(self, title, **variables):
        ((_, value),) = self.query(PANELS[title]["targets"][0]["expr"], **variables)
        return value

    def wait_for_two_scrapes(self):
        def scrapes():
            return sum(count for _, count in self.query("count_over_time(prefixroute_build_info[1h])"))

        before = scrapes()
        eventually(lambda: scrapes() >= before + 2, "two scrapes")

    def server_counts(self):
        stats = {server: json.loads(fetch(f"http://{server}/fake/stats")) for server in self.servers}
        return {server: (each["cached_tokens"], each["prompt_tokens"]) for server, each in stats.items()}


def start_envoy_with_stats(stack, servers):
    """The demo's Envoy serves no stats. This one does, and its requests all go on without a router."""
    listen, admin, stats, router = (f"127.0.0.1:{free_port()}" for _ in range(4))
    config = Config.model_validate({"models": MODEL, "endpoints": servers, "paths": "/health"})
    return stack.start_envoy_with(
        bootstrap(config, EnvoyOptions(listen, (router,), admin, stats=stats))
    ), stats


def start_prometheus(stack, program, targets):
    """With the config that we ship, but for each job's targets and a faster pace."""
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "1s"
    config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
    for job in config["scrape_configs"]:
        job["static_configs"] = [{"targets": targets[job["job_name"]]}]
    path, address = stack.folder / "prometheus.yaml", f"127.0.0.1:{free_port()}"
    path.write_text(yaml.safe_dump(config))
    flags = {"config.file": path, "storage.tsdb.path": stack.folder / "tsdb", "web.listen-address": address}
    argv = [program, *(f"--{name}={value}" for name, value in flags.items())]
    stack.spawn(Process, "prometheus", argv, f"http://{address}/-/ready").wait_ready()
    return f"http://{address}"


def send_chats(url, rng, count):
    """Each takes one of 12 documents and a long new question, so hits are partial."""
    documents = [words(rng, rng.randrange(200, 800)) for _ in range(12)]
    for _ in range(count):
        texts = {"system": rng.choice(documents), "user": words(rng, rng.randrange(100, 400))}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        fetch(f"{url}/v1/chat/completions", {"model": MODEL, "messages": messages, "max_tokens": 1})


def send_unscored(url, count):
    for _ in range(count):
        with pytest.raises(HTTPError, match="404"):
            fetch(f"{url}/v1/completions", {"model": "another", "prompt": "hello"})


@pytest.fixture(scope="module")
def scraped():
    program = tool("prometheus")
    with Stack() as stack:
        demo = stack.spawn(Process, "demo", [sys.executable, "-m", "extproc", "demo", "--keep"], "")
        try:
            while not (servers := re.search(r"Servers: (.*)\n", demo.log())):
                assert demo.exit_code() is None, demo.log()
                time.sleep(0.2)
            envoy = re.search(r"curl -i (http://[^/]+)", demo.log())[1]
            # A series shows no rise before its first sample, so these must exist before the count starts.
            send_unscored(envoy, 2 * len(servers[1].split()))
            target = re.search(r"Metrics: http://([^/]+)", demo.log())[1]
            other_envoy, stats = start_envoy_with_stats(stack, servers[1].split())
            targets = {"prefixroute": [target], "envoy": [stats], "engines": servers[1].split()}
            scraped = Scraped(start_prometheus(stack, program, targets), servers[1].split())
            eventually(lambda: len(scraped.query("up == 1")) == 2 + len(scraped.servers), "every target")
            scraped.wait_for_two_scrapes()
            for path in ("/health", "/health", "/health", "/refused"):
                send(other_envoy, None, path)

            before = scraped.server_counts()
            send_chats(envoy, random.Random(4), SCORED)
            send_unscored(envoy, UNSCORED)
            scraped.reported = {
                server: (cached - before[server][0], prompt - before[server][1])
                for server, (cached, prompt) in scraped.server_counts().items()
            }
            scraped.wait_for_two_scrapes()
            yield scraped
        finally:
            # Asked to stop, the demo removes its temporary folder.
            demo.send(signal.SIGTERM)
            with suppress(AssertionError):
                eventually(lambda: demo.exit_code() is not None, "the demo to stop")


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_returns_data(scraped, title):
    for target in PANELS[title]["targets"]:
        for variables in ({}, {"model": MODEL, "endpoint": f"({'|'.join(scraped.servers)})"}):
            series = scraped.query(target["expr"], **variables)
            assert series, target["expr"]
            for labels, value in series:
                assert math.isfinite(value), target["expr"]
                assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) == set(labels)


def test_the_variables_list_the_model_and_its_endpoints(scraped):
    found = {}
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {labels[label] for labels, _ in scraped.query(series, model=MODEL)}
    assert found == {"model": {MODEL}, "endpoint": set(scraped.servers)}


def test_the_hit_rate_is_within_a_point_of_what_the_servers_report(scraped):
    cached, prompt = map(sum, zip(*scraped.reported.values(), strict=True))
    print(f"panel {scraped.number(NOW):.2%}, servers {cached / prompt:.2%}")
    assert 0.3 < cached / prompt < 0.8
    assert scraped.number(NOW) == pytest.approx(cached / prompt, abs=0.01)
    assert scraped.number("Token hit rate") == pytest.approx(cached / prompt, abs=0.01)
    assert scraped.number("Hit rate possible") >= scraped.number(NOW) - 0.001


def test_choosing_an_endpoint_gives_its_hit_rate(scraped):
    server, (cached, prompt) = max(scraped.reported.items(), key=lambda item: item[1])
    assert scraped.number(NOW, endpoint=server) == pytest.approx(cached / prompt, abs=0.01)


def test_the_other_numbers_of_the_top_row_agree_with_the_traffic(scraped):
    cached = sum(cached for cached, _ in scraped.reported.values())
    # increase() extends the samples at both ends, which shows in so short a series.
    assert scraped.number("Prefill tokens saved") == pytest.approx(cached, rel=0.3)
    share = pytest.approx(UNSCORED / (SCORED + UNSCORED), abs=0.01)
    # On a busy machine the demo's own traffic may have left series for other reasons.
    series = scraped.query(PANELS["Not scored, by reason"]["targets"][0]["expr"])
    by_reason = {labels["outcome"]: value for labels, value in series}
    assert [scraped.number("Not scored"), by_reason["unknown_model"], sum(by_reason.values())] == [share] * 3


def test_the_causes_add_up_to_what_the_servers_computed(scraped):
    cached, prompt = map(sum, zip(*scraped.reported.values(), strict=True))
    by_cause = scraped.query(PANELS["Uncached tokens, by cause"]["targets"][0]["expr"])
    ((_, prompt_rate),) = scraped.query("sum(rate(prefixroute_prompt_tokens_total[$__rate_interval]))")
    assert sum(rate for _, rate in by_cause) / prompt_rate == pytest.approx(1 - cached / prompt, abs=0.01)


def test_envoys_panels_agree_with_its_traffic(scraped):
    def values(title):
        return [scraped.query(target["expr"])[0][1] for target in PANELS[title]["targets"]]

    assert values("Errors that clients got") == pytest.approx([0, 1 / 4])
    retries, without_router = values("What Envoy did by itself")
    assert retries == 0 < without_router


def test_the_engines_time_each_request_for_the_ttft_panel(scraped):
    count = "vllm:time_to_first_token_seconds_count"
    assert scraped.query(f"sum({count} - min_over_time({count}[1h]))")[0][1] >= SCORED
    assert scraped.number("TTFT in the engines") > 0.001


@pytest.mark.parametrize("trigger", QUERIES)
def test_an_autoscaling_query_reads_series_that_the_router_has(scraped, trigger):
    assert len(scraped.query(QUERIES[trigger])) == 1
    assert all(scraped.query(name) for name in re.findall(r"prefixroute_\w+", QUERIES[trigger]))


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_an_alert_reads_series_that_the_router_has(scraped, rule):
    selectors = re.findall(r"prefixroute_\w+(?:{.*?})?", rule["expr"])
    assert selectors
    for selector in selectors:
        assert scraped.query(selector), selector
