"""`doctor`'s prediction check on engines with unusual caches."""

from extproc.cli import doctor
from extproc.config.schema import Config
from extproc.fleet.fleet import load_models
from fleetsim.server import FakeSettings, FakeVllm, publisher
from scorer import Stored


async def examine(tiny_folder, **settings):
    async with FakeVllm(FakeSettings(**settings)) as fake:
        models = [{"name": "tiny", "tokenizer": str(tiny_folder)}]
        config = Config.model_validate({"models": models, "endpoints": [fake.address]})
        return {each.check: each for each in await doctor._examine(config, load_models(config))}


async def test_a_window_in_smaller_blocks_is_predicted(tiny_folder):
    findings = await examine(tiny_folder, block_size=64, window=128)
    assert (findings["prediction"].result, "offload" in findings) == ("ok", False)


async def test_a_dropped_block_passes_and_is_explained(tiny_folder):
    prediction = (await examine(tiny_folder, drops_last_block=True))["prediction"]
    assert (prediction.result, "EAGLE" in prediction.found) == ("ok", True)


async def test_offloaded_chunks_without_tokens_name_the_flag(tiny_folder, monkeypatch):
    wire_events = publisher._wire_events

    def with_placeholders(event, settings):
        yield from wire_events(event, settings)
        for block_hash in event.hashes[3::4] if isinstance(event, Stored) else ():
            yield {"type": "BlockStored", "block_hashes": [block_hash], "block_size": 0, "medium": "CPU"}

    monkeypatch.setattr(publisher, "_wire_events", with_placeholders)
    assert "self_describing_kv_events" in (await examine(tiny_folder))["offload"].fix
