"""Compares our token ids with an engine's, and keeps the tokenizer variant that agrees."""

import asyncio
from collections.abc import Mapping

from extproc.engines.calls import EngineError
from extproc.fleet.endpoint import Endpoint
from extproc.logs import fields, log
from scorer.prompts import Model

TOKENIZER_FIX = (
    "set `tokenizer` to a folder saved from the engine's own environment, and mirror its --chat-template "
    "flags (docs/tokenization.md), or set `tokenize: engine`"
)


class TokenizerCheck:
    def __init__(self, endpoints: Mapping[str, Endpoint]) -> None:
        self._endpoints = endpoints
        self._one_at_a_time = asyncio.Lock()

    async def run(self, endpoint: Endpoint) -> None:
        model = endpoint.model
        endpoint.probe_answers, endpoint.tokenizer_differs = {}, False
        if model is None or model.settings.tokenize == "engine":
            return
        answers = {}
        failure = None
        for name, query in model.probes().items():
            try:
                answers[name] = await endpoint.engine.tokenize(
                    endpoint.target, {"model": endpoint.base_name, **query}
                )
            except EngineError as error:
                failure = error
                if error.status is None:
                    break
        if not answers:
            log.info(f"the tokenizer is unchecked: {failure}", extra=fields(endpoint=endpoint.address))
            return
        endpoint.probe_answers = answers
        async with self._one_at_a_time:
            variant = model.variant
            await asyncio.to_thread(model.adopt, answers)
            if model.variant == variant:
                _judge(endpoint, model)
                return
            log.info(
                "switched to the tokenizer variant that the engine agrees with",
                extra=fields(endpoint=endpoint.address, model=model.name, variant=model.variant),
            )
            for each in self._endpoints.values():
                if each.model is model:
                    _judge(each, model)


def differing_probes(endpoint: Endpoint, model: Model) -> list[str]:
    return [name for name, ids in endpoint.probe_answers.items() if model.probe_ids(name) != ids]


def _judge(endpoint: Endpoint, model: Model) -> None:
    differing = differing_probes(endpoint, model)
    if differing and not endpoint.tokenizer_differs:
        log.error(
            f"our token ids differ from the engine's, so its scores will be too low; {TOKENIZER_FIX}",
            extra=fields(endpoint=endpoint.address, model=model.name, probes=",".join(differing)),
        )
    endpoint.tokenizer_differs = bool(differing)
