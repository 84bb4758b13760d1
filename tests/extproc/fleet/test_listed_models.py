"""With no model in the config, the router takes them from the engines."""

import asyncio

from tests.waiting import until


async def test_a_model_is_served_under_another_name_than_its_tokenizers(bench, tiny_folder):
    fake = await bench.fake(model=str(tiny_folder), aliases=("chat",), adapters=("north",))
    await bench.start(fake, models=[])
    model, adapter = bench.fleet.catalog.meaning("north")
    assert (model.settings.tokenize, adapter) == ("local", "north")
    assert bench.fleet.catalog.meaning("chat") == (model, None)
    assert bench.endpoint(fake).probe_answers and not bench.endpoint(fake).tokenizer_differs


async def test_the_engines_tokenize_where_the_files_are_on_their_machine(bench, caplog):
    await bench.start(await bench.fake(model="/models/elsewhere"), models=[])
    assert bench.fleet.models["/models/elsewhere"].settings.tokenize == "engine"
    assert "Give --model and --tokenizer" in caplog.text


async def test_models_come_and_go_with_their_engines(bench):
    early, late = await bench.fake(model="/early"), await bench.fake(model="/late")
    await late.stop()
    await bench.start(early, late, models=[])
    following = asyncio.create_task(bench.fleet.follow_listed_models())
    await late.start()
    await until(lambda: bench.fleet.models.keys() == {"/early", "/late"})
    assert [each.endpoint for each in bench.candidates("/late").holders] == [late.address]
    bench.fleet.sync([bench.endpoint(late).spec])
    await until(lambda: bench.fleet.models.keys() == {"/late"})
    following.cancel()


async def test_an_engine_whose_list_needs_a_key_still_gets_requests(bench):
    fake = await bench.fake(api_key="hush")
    await bench.start(fake, models=[])
    assert bench.fleet.members().takes_unpicked == {fake.address}
    assert not bench.fleet.catalog.needs_picks
