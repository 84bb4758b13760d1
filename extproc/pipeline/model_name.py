"""Finds the model in a form or in the start of a body, so that it reaches an engine that serves it."""

import logging
import re
from contextlib import suppress

from python_multipart import FormParser
from python_multipart.multipart import Field, parse_options_header

from extproc.fleet.catalog import Catalog

_IN_JSON = re.compile(rb'"model"\s{0,8}:\s{0,8}"([^"\r]{1,256})')
_SEARCHED_BYTES = 1 << 20
_FORM = "multipart/form-data"
_MAX_PARTS = 256

# It warns of each malformed form, so any client could flood our log.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def is_form(content_type: str) -> bool:
    return content_type.lstrip()[: len(_FORM)].lower() == _FORM


def model_in_form(content_type: str, raw: bytes) -> str:
    """A malformed form names no model, and is left for an engine to refuse."""
    names: list[bytes] = []

    def on_field(field: Field) -> None:
        if field.field_name == b"model":
            names.append(field.value or b"")

    with suppress(ValueError):
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if boundary and raw.count(boundary) <= _MAX_PARTS:
            # No upload is written to disk.
            parser = FormParser(
                _FORM, on_field, None, None, boundary, config={"MAX_MEMORY_FILE_SIZE": len(raw)}
            )
            parser.write(raw)
    return names[-1].decode(errors="replace") if names else ""


def renamed_in_form(content_type: str, raw: bytes, name: str) -> bytes:
    """Gives the form's `model` field another value. Every other byte stays."""
    line = b"--" + re.escape(parse_options_header(content_type)[1].get(b"boundary", b""))
    header = rb"[^\r]++\r\n"
    disposition = rb'(?i:content-disposition):[^\r]*?;[ \t]*name="?model"?[ \t]*(?:;[^\r]*+)?\r\n'
    field = rb"(%b\r\n(?:%b){0,8}?%b(?:%b){0,8}\r\n)[^\r]*+" % (line, header, disposition, header)
    return re.sub(field, lambda found: found[1] + name.encode(), raw)


def model_in_start(raw: bytes, catalog: Catalog) -> str:
    """In the start of a body we can only guess, so we look only for names that the pool knows."""
    guesses = (found.decode(errors="replace") for found in _IN_JSON.findall(raw, 0, _SEARCHED_BYTES)[:16])
    return next((name for name in guesses if catalog.knows(name) or catalog.targets_of(name)), "")
