"""The ext_proc messages, as classes of protobuf's C codec.

envoy-data-plane defines the messages, but its codec is pure Python and would cost more than the rest of a
decision. It ships no descriptors, so we derive them from its field metadata. The derived classes have no
static types, so the protocols here name the fields that we read.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from envoy_data_plane.envoy.service.ext_proc import v3 as ext_proc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.struct_pb2 import Struct

_Field = descriptor_pb2.FieldDescriptorProto
_PACKAGE = "prefixroute.derived"


class Header(Protocol):
    key: str
    value: str
    raw_value: bytes


class _HeaderMap(Protocol):
    headers: Sequence[Header]


class Headers(Protocol):
    headers: _HeaderMap
    end_of_stream: bool


class BodyChunk(Protocol):
    body: bytes
    end_of_stream: bool


class _Metadata(Protocol):
    filter_metadata: Mapping[str, Struct]


class _ProtocolConfig(Protocol):
    request_body_mode: int
    response_body_mode: int


class ProxyMessage(Protocol):
    """A `ProcessingRequest`."""

    request_headers: Headers
    request_body: BodyChunk
    response_headers: Headers
    response_body: BodyChunk
    metadata_context: _Metadata
    protocol_config: _ProtocolConfig

    def WhichOneof(self, group: str) -> str | None: ...

    def HasField(self, name: str) -> bool: ...


class _Descriptors:
    def __init__(self) -> None:
        self.file = descriptor_pb2.FileDescriptorProto(
            name="derived.proto", package=_PACKAGE, syntax="proto3"
        )
        self._names: dict[type, str] = {}

    def add(self, source: Any) -> str:
        """Describes a message class and all that it refers to. Returns its full name."""
        if source in self._names:
            return self._names[source]
        message = self.file.message_type.add(name=f"{source.__name__}{len(self._names)}")
        full_name = self._names[source] = f"{_PACKAGE}.{message.name}"
        classes = source._betterproto.cls_by_field
        groups: list[str] = []
        for name, meta in source._betterproto.meta_by_field_name.items():
            field = message.field.add(name=name, number=meta.number)
            field.label = _Field.LABEL_REPEATED if meta.repeated or meta.map_meta else _Field.LABEL_OPTIONAL
            if meta.map_meta:
                entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
                entry.options.map_entry = True
                for part, part_meta in zip(("key", "value"), meta.map_meta, strict=True):
                    part_field = entry.field.add(
                        name=part, number=part_meta.number, label=_Field.LABEL_OPTIONAL
                    )
                    self._set_type(part_field, part_meta, classes.get(f"{name}.{part}"))
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{full_name}.{entry.name}"
            else:
                self._set_type(field, meta, classes.get(name))
            if meta.group:
                if meta.group not in groups:
                    groups.append(meta.group)
                    message.oneof_decl.add(name=meta.group)
                field.oneof_index = groups.index(meta.group)
        return full_name

    def _set_type(self, field: _Field, meta: Any, inner: Any) -> None:
        # An enum is an int32 on the wire, and envoy-data-plane's own enums name the values.
        kind = "int32" if meta.proto_type == "enum" else meta.proto_type
        field.type = getattr(_Field, f"TYPE_{kind.upper()}")
        if kind == "message":
            field.type_name = "." + self.add(meta.unwrap() if meta.unwrap else inner)


def _derive(*sources: type) -> list[Any]:
    descriptors = _Descriptors()
    names = [descriptors.add(source) for source in sources]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptors.file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


ProcessingRequest, ProcessingResponse = _derive(ext_proc.ProcessingRequest, ext_proc.ProcessingResponse)
parse_message: Callable[[bytes], ProxyMessage] = ProcessingRequest.FromString
