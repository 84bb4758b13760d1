"""Where the config names no model, the models are those that the engines list."""

from collections.abc import Iterable, Mapping

from extproc.errors import ConfigError
from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log
from extproc.threads import in_thread
from scorer.prompts import Model, ModelSettings


async def listed_models(endpoints: Iterable[Endpoint], known: Mapping[str, Model]) -> dict[str, Model]:
    """Loads those that are not `known`. While no engine has given a list, the known ones stay."""
    models: dict[str, Model] = {}
    for endpoint in list(endpoints):
        base = next((each for each in endpoint.names or () if each.parent is None), None)
        if base and base.id not in models:
            # vLLM's `root` is what followed `vllm serve`, whatever name the model is served by.
            settings = ModelSettings(name=base.id, tokenizer=base.root or base.id)
            models[base.id] = known.get(base.id) or await _load(settings, endpoint)
    return models or dict(known)


async def _load(settings: ModelSettings, endpoint: Endpoint) -> Model:
    where = fields(model=settings.name, tokenizer=settings.tokenizer, endpoint=endpoint.address)
    try:
        model = await in_thread(Model.load, settings)
    except ConfigError as error:
        can_tokenize = endpoint.engine.kind != "other"
        then = "the engines tokenize, at one more call a request" if can_tokenize else "hits are estimated"
        log.warning(
            f"the tokenizer cannot be loaded, so {then}. Give --model and --tokenizer: {error}", extra=where
        )
        return Model.load(ModelSettings(name=settings.name, tokenize="engine" if can_tokenize else "none"))
    log.info("took a model from an engine's list", extra=where)
    return model
