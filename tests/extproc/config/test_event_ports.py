"""Event and replay ports that collide at some rank."""

import pytest
import yaml
from click.testing import CliRunner

from extproc.cli import main
from extproc.config.event_ports import find_collisions
from extproc.config.schema import Config


def engine(address="10.0.0.1:8000", events=5557, replay=5857, host="*", **more):
    return {
        "address": address,
        "events": f"tcp://{host}:{events}",
        "replay": f"tcp://{host}:{replay}",
        **more,
    }


def listening(address, url, **more):
    return {"address": address, "events_listen": url, **more}


def pods(*names, **more):
    return {"discovery": {"dns": list(names or ["vllm:8000"]), "events_port": 5557, **more}}


def collisions(settings):
    settings = {"endpoints": settings} if isinstance(settings, list) else settings
    return find_collisions(Config.model_validate({"models": "tiny", **settings}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([engine(replay=5558, ranks=2)], "(5557) and replay of 10.0.0.1:8000 (5558) collide at rank 1"),
        ([engine(replay=5550, ranks=8)], "rank 7"),
        ([engine(replay=5557)], "the same port"),
        ([engine(events=7999, ranks=2)], "the HTTP port"),
        ([engine(replay=65535, ranks=2)], "passes port 65535"),
        ([engine(ranks=4), engine("10.0.0.1:8001", 5560, 5957, "10.0.0.1")], "events of 10.0.0.1:8001"),
        ([engine("localhost:8000"), engine("127.0.0.1:8001", replay=5957)], "the same port"),
        ([listening("a:1", "tcp://*:5557", ranks=2), listening("b:1", "tcp://10.0.0.9:5558")], "rank 1"),
        ({"endpoints": [listening("a:1", "*:5557", ranks=3)], "events_listen": "*:5559"}, "rank 2"),
        ([listening("a:1", "*:9089", ranks=2)], "metrics (9090) collide at rank 1"),
        (pods(replay_port=5558, ranks=2), "discovery.events_port (5557) and discovery.replay_port (5558)"),
        (pods("vllm:8000", "vllm:8001", replay_port=5560, ranks=2), "rank 3"),
    ],
)
def test_stated_ranks_that_collide(settings, words):
    [found] = collisions(settings)
    assert found.is_certain and words in found.message


@pytest.mark.parametrize(
    "settings",
    [
        [engine(replay=5558)],
        [engine(replay=5556)],
        [engine(), engine("10.0.0.1:8001", 5558, 5957)],
        pods(replay_port=5558),
    ],
)
def test_unknown_ranks_on_adjacent_ports(settings):
    [found] = collisions(settings)
    assert not found.is_certain and "if the engine has 2 data-parallel ranks" in found.message


@pytest.mark.parametrize(
    "settings",
    [
        [engine(), engine("10.0.0.2:8000")],
        [engine(replay=5558, ranks=1)],
        [engine(replay=5565, ranks=8)],
        [engine(ranks=4), engine("10.0.0.1:8001", 5561, 5861, ranks=4)],
        [{"address": "a:1", "events": "ipc:///tmp/events", "ranks": 2}],
        [listening("a:1", "10.0.0.8:5557"), listening("b:1", "10.0.0.9:5557")],
        {"endpoints": [engine()], "events_listen": ["*:5557", "*:5558"]},
        pods(replay_port=5857, ranks=64),
    ],
)
def test_ports_with_room(settings):
    assert collisions(settings) == []


@pytest.mark.parametrize(("ranks", "code", "start"), [(2, 1, "Error: "), (None, 0, "Warning: ")])
def test_check_config(ranks, code, start, tiny_folder, tmp_path):
    models = [{"name": "tiny", "tokenizer": str(tiny_folder)}]
    path = tmp_path / "pool.yaml"
    path.write_text(yaml.safe_dump({"models": models, "endpoints": [engine(replay=5558, ranks=ranks)]}))
    result = CliRunner().invoke(main, ["check-config", "--config", str(path)])
    assert result.exit_code == code
    assert result.stderr.startswith(start) and "5857" in result.stderr
