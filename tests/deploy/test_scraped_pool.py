"""A real Prometheus scrapes a pool, and answers the queries that we ship. One engine sends no KV events."""

import json
import math
import random
import re
import time
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest

from deploy.drill import start_prometheus
from fleetsim.stack import MODEL, fetch, free_port
from fleetsim.tiny_model import words
from tests.deploy import test_dashboard
from tests.deploy.native_compose import eventually
from tests.deploy.test_alerts import RULES
from tests.deploy.test_autoscaling import QUERIES
from tests.e2e.clients import chat, send
from tests.stack import Stack
from tests.tools import tool

PANELS = {panel["title"]: panel for panel in test_dashboard.PANELS}
FIRST_SCREEN = [each["title"] for each in test_dashboard.TOP if each["type"] != "row"]
SELECTOR = re.compile(r"\b(?:prefixroute_|envoy_http_(?!conn)|envoy_cluster_up|vllm:)\w+(?:{.*?})?")
SCORED, UNSCORED = 160, 8


@dataclass
class Scraped:
    url: str
    fakes: list
    router: object
    envoy: object
    reported: dict = None
    """By engine, the (cached, prompt) tokens that it counted while Prometheus watched."""

    def query(self, text, **chosen):
        """With the variables filled in as Grafana does. Each window covers all that was scraped."""
        values = dict.fromkeys(("namespace", "job", "model", "endpoint"), ".*") | chosen
        values |= {"__interval": "1h", "__rate_interval": "1h"}
        text = re.sub(r"\$(\w+)", lambda name: values[name[1]], text.replace("[2m]", "[1h]"))
        found = json.loads(fetch(f"{self.url}/api/v1/query?{urlencode({'query': text})}"))["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def shown(self, title, **chosen):
        """A panel's values, by their legends."""
        return {
            re.sub(
                r"{{(\w+)}}", lambda name, of=labels: of.get(name[1], ""), each["legendFormat"]
            ).strip(): value
            for each in PANELS[title]["targets"]
            for labels, value in self.query(each["expr"], **chosen)
        }

    def number(self, title, **chosen):
        (value,) = self.shown(title, **chosen).values()
        return value

    def colours(self, title):
        steps = PANELS[title]["fieldConfig"]["defaults"]["thresholds"]["steps"][1:]
        return {
            legend: [step["color"] for step in steps if value >= step["value"]][-1].removeprefix("dark-")
            for legend, value in self.shown(title).items()
        }

    def counts(self):
        stats = {fake.address: fake.stats() for fake in self.fakes}
        return {address: (each["cached_tokens"], each["prompt_tokens"]) for address, each in stats.items()}

    def wait_for_scrapes(self):
        now = time.time()
        eventually(lambda: len(self.query(f"timestamp(up == 1) > {now}")) == 5, "a scrape of every target")


def send_chats(envoy, rng, count):
    """Each takes one of 12 documents and a long new question, so hits are partial."""
    documents = [words(rng, rng.randrange(200, 800)) for _ in range(12)]
    for _ in range(count):
        texts = {"system": rng.choice(documents), "user": words(rng, rng.randrange(100, 400))}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        assert send(envoy, chat(messages=messages)).status == 200


@pytest.fixture(scope="module")
def scraped():
    program = tool("prometheus")
    with Stack() as stack:
        fakes = [*stack.start_fakes(2), *stack.start_fakes(1, events=False)]
        endpoints = [*fakes[:2], {"address": fakes[2].address, "expect_events": False}]
        router = stack.start_router(endpoints)
        admin, stats = (f"127.0.0.1:{free_port()}" for _ in range(2))
        envoy = stack.start_envoy(router, admin=admin, stats=stats)
        eventually(lambda: send(envoy, chat()) and router.metric("requests_total"), "Envoy to use the router")
        addresses = [fake.address for fake in fakes]
        targets = {"prefixroute": [router.settings["metrics"]], "envoy": [stats], "engines": addresses}
        url = start_prometheus(stack, program, targets, scrape_interval="1s", evaluation_interval="1s")
        scraped = Scraped(url, fakes, router, envoy)
        scraped.wait_for_scrapes()

        before = scraped.counts()
        send_chats(envoy, random.Random(4), SCORED)
        scraped.reported = {
            address: (cached - before[address][0], prompt - before[address][1])
            for address, (cached, prompt) in scraped.counts().items()
        }
        for _ in range(UNSCORED):
            send(envoy, b"{")
        total = sum(prompt for _, prompt in scraped.reported.values())
        eventually(lambda: router.metric("engine_prompt_tokens_total") >= total, "the engines' counts")
        scraped.wait_for_scrapes()
        yield scraped


@pytest.mark.parametrize("title", PANELS)
def test_a_panel_is_valid_and_follows_each_variable_that_its_series_have_a_label_for(scraped, title):
    for target in PANELS[title]["targets"]:
        for labels, value in scraped.query(target["expr"], model=MODEL):
            assert math.isfinite(value) and set(labels) <= set(
                re.findall(r"{{(\w+)}}", target["legendFormat"])
            )
        for selector in SELECTOR.findall(target["expr"]):
            labels = {name for each, _ in scraped.query(selector) for name in each}
            # The count of all endpoints tells whether the choice leaves any out.
            follows = {"model"} if selector.startswith("prefixroute_endpoint_up") else {"model", "endpoint"}
            assert all(f"${name}" in selector for name in labels & follows), selector


def test_every_metric_that_we_query_exists(scraped):
    queries = [target["expr"] for panel in PANELS.values() for target in panel["targets"]]
    queries += [*QUERIES.values(), *(rule["expr"] for rule in RULES)]
    names = {each.partition("{")[0] for query in queries for each in SELECTOR.findall(query)}
    registered = re.findall(r"(?m)^# TYPE (\w+)", scraped.router.metrics())
    unknown = [name for name in names if name.removesuffix("_bucket") not in registered]
    assert [name for name in unknown if not scraped.query(name)] == []


@pytest.mark.parametrize("trigger", QUERIES)
def test_an_autoscaling_query_gives_one_number(scraped, trigger):
    assert len(scraped.query(QUERIES[trigger])) == 1


def test_the_variables_list_the_job_the_model_and_its_endpoints(scraped):
    found = {}
    for variable in json.loads(test_dashboard.TEXT)["templating"]["list"][2:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found[variable["name"]] = {labels[label] for labels, _ in scraped.query(series, model=MODEL)}
    assert found == {"job": {"prefixroute"}, "model": {MODEL}, "endpoint": set(scraped.reported)}


def test_a_healthy_pool_fills_the_first_screen_and_is_green(scraped):
    eventually(lambda: scraped.query("prefixroute:objective_target"), "the rules to be evaluated")
    assert [title for title in FIRST_SCREEN if not scraped.shown(title, job="prefixroute")] == []
    assert scraped.colours("Routers up") == {"1 of 1": "green"}
    eventually(lambda: scraped.colours("Engines up") == {"3 of 3": "green"}, "green engines")
    for title in ("Endpoints in trouble", "Alerts firing"):
        eventually(lambda title=title: scraped.colours(title) == {"None": "green"}, f"no {title}")
    assert scraped.number("Errors") == 0
    assert scraped.shown("Hit rate", job="another") == {}
    assert scraped.shown("Endpoints in trouble", job="another") == {"Unknown": -1}


def test_both_hit_rates_agree_with_the_engines_though_one_sends_no_events(scraped):
    cached, prompt = map(sum, zip(*scraped.reported.values(), strict=True))
    assert 0.3 < cached / prompt < 0.8
    assert scraped.reported[scraped.fakes[2].address][0] > 0.1 * cached
    assert scraped.number("Hit rate") == pytest.approx(cached / prompt, abs=0.01)
    assert scraped.number("Predicted hits") == pytest.approx(cached / prompt, abs=0.03)
    graph = scraped.shown("Hit rates")
    assert graph["possible"] > graph["predicted"] - 0.001
    for address, (cached, prompt) in scraped.reported.items():
        assert scraped.number("Hit rate", endpoint=address) == pytest.approx(cached / prompt, abs=0.03)


def test_a_bar_counts_the_first_sample_of_a_new_series(scraped):
    ((_, first_scrape),) = scraped.query("min_over_time(timestamp(prefixroute_build_info)[1h:1s])")
    now = time.time()
    query = PANELS["Not scored, by reason"]["targets"][0]["expr"]
    query = re.sub(
        r"\$\w+", ".*", query.replace("$__interval", f"{round(1000 * (now - first_scrape)) - 10}ms")
    )
    answer = json.loads(fetch(f"{scraped.url}/api/v1/query?{urlencode({'query': query, 'time': now})}"))
    counts = {each["metric"]["outcome"]: float(each["value"][1]) for each in answer["data"]["result"]}
    assert counts["bad_json"] == UNSCORED


def test_with_every_engine_down_the_first_screen_is_red_and_shows_no_hit_rate(scraped):
    """This and the next run last, since they end the pool."""

    def is_alerted():
        send(scraped.envoy, chat())
        pending = {labels["alertname"] for labels, _ in scraped.query("ALERTS")}
        is_red = scraped.colours("Errors") == {"": "red"}
        return is_red and {"PrefixrouteNoEngines", "PrefixrouteRefusingRequests"} <= pending

    for fake in scraped.fakes:
        fake.kill()
    eventually(is_alerted, "the alerts")
    assert scraped.colours("Engines up") == {"0 of 3": "red"}
    down = {f"{each} down": "red" for each in scraped.reported}
    eventually(lambda: scraped.colours("Endpoints in trouble") == down, "each engine's name")
    assert scraped.colours("Problems now")["A model has no engine"] == "red"
    assert scraped.shown("Hit rate") == scraped.shown("Predicted hits") == {}


def test_with_the_router_down_the_first_screen_says_so_and_goes_by_envoys_counts(scraped):
    def is_shown():
        send(scraped.envoy, chat())
        return scraped.colours("Routers up") == {"0 of 1": "red"} and scraped.colours("Bypass") == {"": "red"}

    scraped.router.kill()
    eventually(is_shown, "the bypass")
    assert scraped.colours("Problems now")["No router is up"] == "red"
    assert scraped.shown("Engines up") == {"? of ?": -1}
    assert scraped.number("Requests") > 0 and scraped.number("Errors") > 0
