"""Requests and events recorded from a real vLLM or SGLang, and the model that each scenario ran."""

import base64
import gzip
import json
import tempfile
from functools import cache
from pathlib import Path

from extproc.engines.sglang import kv_wire as sglang_wire
from extproc.engines.vllm.kv_wire import decode_batch
from scorer import Candidates, Router, cached_tokens
from scorer.prompts import Model, ModelError, ModelSettings, parse_body
from scorer.prompts.tokenizer.files import read_model
from tests.tools import missing

DATA = Path(__file__).resolve().parent / "data"
FOLDER = DATA / "vllm-recordings"
SGLANG_FOLDER = DATA / "sglang-recordings"
SCENARIOS = sorted(path.stem for path in FOLDER.glob("*.jsonl"))
SGLANG_SCENARIOS = sorted(path.name.partition(".")[0] for path in SGLANG_FOLDER.glob("*-page-*"))
assert SCENARIOS, f"{FOLDER} has no recordings"


def records(name, folder=FOLDER):
    """Return a scenario's records in time order. The first is the `meta` record."""
    path = folder / f"{name}.jsonl"
    data = path.read_bytes() if path.exists() else gzip.decompress(path.with_suffix(".jsonl.gz").read_bytes())
    return [json.loads(line) for line in data.splitlines()]


def predictions(meta, steps):
    """Play the steps to a router. Return the cached tokens that it predicted, and those of vLLM."""
    model = model_for(meta)
    router = Router()
    holder = router.add_holder("engine:8000", model.name)
    predicted, actual = [], []
    is_after_silent_reset = False
    for step in steps:
        if step["kind"] == "event":
            batch = decode_batch(base64.b64decode(step["frames"][2]))
            assert batch.counts.keys() <= {"stored", "removed", "cleared"}
            assert router.apply(holder, batch.events, 0).orphaned == 0
            is_after_silent_reset = False
        elif step["kind"] == "reset":
            is_after_silent_reset = True
        elif step["kind"] == "request":
            body = parse_body(step["path"], json.dumps(step["body"]).encode())
            request = model.read(body, body.model if body.model in meta.get("lora_adapters", ()) else None)
            # An idle engine announces a reset only with its next step.
            if not is_after_silent_reset:
                predicted.append(cached_tokens(router.index, request, [holder])[holder])
                actual.append(step["cached_tokens"])
            router.release(router.book(router.decide(request, Candidates([holder]), 0), 0))
    return predicted, actual


def sglang_readings(meta, steps):
    """Play the steps to a router. Yield each served request's step, its reading and its predicted hit."""
    model, router = model_for(meta), Router()
    holder = router.add_holder("engine:30000", model.name)
    for step in steps:
        if step["kind"] == "event":
            batch = sglang_wire.decode_batch(base64.b64decode(step["frames"][2]))
            assert batch.counts.keys() <= {"stored", "removed", "cleared"}
            assert router.apply(holder, batch.events, 0).orphaned == 0
        elif step["kind"] == "request":
            body = parse_body(step["path"], json.dumps(step["body"]).encode())
            request = model.read(body, body.model if body.model in meta.get("lora_adapters", ()) else None)
            assert body.fields == step["body"]
            yield step, request, cached_tokens(router.index, request, [holder])[holder]
            router.release(router.book(router.decide(request, Candidates([holder]), 0), 0))


def model_for(meta):
    flags = meta["flags"].split()
    is_sglang = "sglang_version" in meta
    model = _model(
        meta["model"],
        meta.get("tokenizer", meta["model"]),
        meta.get("chat_template"),
        meta.get("tokenizer_adds_first_token"),
        int(flags[flags.index("--context-length" if is_sglang else "--max-model-len") + 1]),
    ).for_engine("sglang" if is_sglang else "vllm")
    if is_sglang:
        model.server_flags = {"reasoning_parser": None}  # as /server_info says
    return model


@cache
def _hub_files(hub_id):
    try:
        return read_model(hub_id, None).data
    except ModelError as error:
        return error


def write_tokenizer(folder, hub_id, first_token=None):
    """Copy a tokenizer from the hub. With `first_token`, it starts each prompt with that token."""
    files = _hub_files(hub_id)
    if isinstance(files, ModelError):
        missing(f"the recorded model's tokenizer could not be downloaded: {files}")
    if first_token is not None:
        files = files | {"tokenizer.json": _with_first_token(files["tokenizer.json"], first_token)}
    Path(folder).mkdir(exist_ok=True)
    for file_name, data in files.items():
        Path(folder, file_name).write_bytes(data)


@cache
def _model(name, hub_id, template, first_token, max_model_len):
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(folder, hub_id, first_token)
        template_path = template and str(FOLDER / template)
        return Model.load(
            ModelSettings(
                name=name, tokenizer=folder, chat_template=template_path, max_model_len=max_model_len
            )
        )


def _with_first_token(data, token_id):
    definition = json.loads(data)
    text = next(token["content"] for token in definition["added_tokens"] if token["id"] == token_id)
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    definition["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {text: {"id": text, "ids": [token_id], "tokens": [text]}},
    }
    return json.dumps(definition).encode()
