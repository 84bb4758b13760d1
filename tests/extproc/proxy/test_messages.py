"""The fast twins must read and write what envoy-data-plane's own classes do."""

import dataclasses
import datetime

import pytest
from envoy_data_plane.envoy.service.ext_proc import v3 as ext_proc
from hypothesis import given, settings
from hypothesis import strategies as st

from extproc.pipeline.request import Summary
from extproc.proxy import messages, protocol
from extproc.proxy.names import DESTINATION

SCALARS = {
    "bool": st.booleans(),
    "string": st.text(max_size=5),
    "bytes": st.binary(max_size=5),
    "double": st.floats(allow_nan=False).filter(bool),
}


def value(draw, meta, kind, depth):
    if meta.unwrap:
        return draw(st.booleans()) if kind is bool else datetime.timedelta(seconds=draw(st.integers(1, 99)))
    if meta.proto_type == "message":
        return message(draw, kind, depth + 1)
    if meta.proto_type == "enum":
        return draw(st.sampled_from(list(kind)))
    return draw(SCALARS.get(meta.proto_type, st.integers(0, 2**31 - 1)))


def message(draw, kind, depth=0):
    classes, values, groups = kind._betterproto.cls_by_field, {}, set()
    for field in draw(st.permutations(dataclasses.fields(kind))):
        name, meta = field.name, field.metadata["betterproto"]
        if depth > 5 or meta.group in groups or not draw(st.booleans()):
            continue
        groups |= {meta.group} - {None}
        if meta.map_meta:
            key = draw(st.text(min_size=1, max_size=3))
            values[name] = {key: value(draw, meta.map_meta[1], classes[f"{name}.value"], depth)}
        else:
            one = value(draw, meta, classes[name], depth)
            values[name] = [one] if meta.repeated else one
    return kind(**values)


@pytest.mark.parametrize("name", ["ProcessingRequest", "ProcessingResponse"])
@settings(max_examples=150)
@given(data=st.data())
def test_round_trip(name, data):
    original = message(data.draw, getattr(ext_proc, name))
    twin = getattr(messages, name).FromString(bytes(original))
    # Else a field that the twin lacks would pass through unseen.
    twin.DiscardUnknownFields()
    assert type(original).parse(twin.SerializeToString()) == type(original).parse(bytes(original))


def test_joined_parts_are_one_answer():
    joined = protocol.destination("request_body", "a:1")
    joined += protocol.rewrite("request_body", {"x-data-parallel-rank": "2"}, None)
    joined += protocol.decision(Summary("a:1", 32, "scored"))
    answer = messages.ProcessingResponse.FromString(joined + protocol.scores("a:1", {"a:1": 0.5}))
    headers = answer.request_body.response.header_mutation.set_headers
    assert [(each.header.key, each.header.raw_value) for each in headers] == [
        (DESTINATION, b"a:1"),
        ("x-data-parallel-rank", b"2"),
    ]
    assert ext_proc.ProcessingResponse.parse(answer.SerializeToString()).dynamic_metadata.to_dict() == {
        "envoy.lb": {DESTINATION: "a:1", f"{DESTINATION}-scores": {"a:1": 0.5}},
        "prefixroute": {"endpoint": "a:1", "cached_tokens": 32, "reason": "scored"},
    }
