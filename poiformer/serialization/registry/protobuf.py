"""Decodes Protobuf records to dictionaries, using message classes that are built from the schema at run time.

confluent-kafka's ProtobufDeserializer cannot be used, because it needs the producer's generated class.
"""

import base64
import io
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from datetime import UTC
from pathlib import Path
from typing import Any

import confluent_kafka.schema_registry.protobuf as confluent  # also registers the types that need no schema reference
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message_factory import GetMessageClass

from poiformer.serialization.registry.encryption import TaggedField

ROOT_FILE_NAME = "poiformer-root.proto"
_IMPORT_PATTERN = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']\s*;""")
_STRING_OR_COMMENT_PATTERN = re.compile(r"""("[^"\n]*"|'[^'\n]*')|//[^\n]*|/\*.*?\*/""", re.DOTALL)
# Confluent's clients register text that uses these two constructs, which protoc refuses as they are.
_MAP_ENTRY_PATTERN = re.compile(r"(message\s+(\w+)\s*\{)\s*option\s+map_entry\s*=\s*true\s*;")
_META_OPTION_PATTERN = re.compile(r"\(\s*\.?confluent\.\w+_meta\s*\)")  # without an import of _META_FILE_NAME
_META_FILE_NAME = "confluent/meta.proto"
_BASE64_PATTERN = re.compile(r"[\w+/=\s]+")
_FLOAT_TYPES = (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FLOAT)


class ImplicitZero(float):
    """The value of a float field that is absent on the wire. Proto3 omits zeros, so it is either 0 or unset."""


def is_builtin_file(file_name: str) -> bool:
    """Return whether `file_name` is one of Google's or Confluent's files, which a registry need not have."""
    try:
        descriptor_pool.Default().FindFileByName(file_name)
    except KeyError:
        return False
    return file_name.startswith(("confluent/", "google/"))


class ProtobufDecoder:
    def __init__(self, sources: Mapping[str, str]) -> None:
        """`sources` holds the schema under ROOT_FILE_NAME, and its references under their file names.

        Each is a base64-encoded FileDescriptorProto or, from a registry that does not serialize schemas, text.
        """
        self._sources = sources
        self._files: dict[str, Any] = {}  # FileDescriptorProto by file name, each after its imports
        self._root_file = self._load_file(ROOT_FILE_NAME)
        self._pool = descriptor_pool.DescriptorPool()
        for file in self._files.values():
            self._pool.Add(file)
        self._message_classes: dict[tuple[int, ...], Any] = {}

    def __call__(self, prefixed_value: bytes) -> dict[str, Any]:
        """Decode a value in Confluent's wire format: the schema id, the message indexes and the payload."""
        schema_id = SchemaId("PROTOBUF")
        payload = schema_id.from_bytes(io.BytesIO(prefixed_value)).read()
        message_indexes = tuple(schema_id.message_indexes or ())
        if message_indexes not in self._message_classes:
            self._message_classes[message_indexes] = self.get_message_class(message_indexes)
        return _convert_fields(self._message_classes[message_indexes].FromString(payload))

    def get_message_class(self, message_indexes: tuple[int, ...]) -> Any:
        """Return the class of a message of the root file. `message_indexes` has its index at each level of nesting."""
        name_parts = [self._root_file.package]
        message_types = self._root_file.message_type
        for index in message_indexes:
            if index < 0:
                raise IndexError(f"message index {index} is negative")
            name_parts.append(message_types[index].name)
            message_types = message_types[index].nested_type
        return GetMessageClass(self._pool.FindMessageTypeByName(".".join(filter(None, name_parts))))

    def find_tagged_fields(self) -> Iterator[TaggedField]:
        field_meta = descriptor_pool.Default().FindExtensionByName("confluent.field_meta")
        for file in self._files.values():
            for message in _iter_messages(file.message_type):
                yield from ((field.name, field.options.Extensions[field_meta].tags) for field in message.field)

    def _load_file(self, file_name: str) -> Any:
        """Return the FileDescriptorProto of `file_name`, after adding its imports and then itself to `_files`."""
        if file_name in self._files:
            return self._files[file_name]
        file = FileDescriptorProto()
        source = self._sources.get(file_name)
        if source is None:
            descriptor_pool.Default().FindFileByName(file_name).CopyToProto(file)
        elif _BASE64_PATTERN.fullmatch(source):
            file.ParseFromString(base64.b64decode(source))
        else:
            file = self._parse_text(_STRING_OR_COMMENT_PATTERN.sub(r"\1", source))
        for imported_name in file.dependency:
            self._load_file(imported_name)
        file.name = file_name
        self._files[file_name] = file
        return file

    def _parse_text(self, source: str) -> Any:
        """Return the FileDescriptorProto of `source`, which has no comments, after adding its imports to `_files`."""
        if _META_OPTION_PATTERN.search(source) and _META_FILE_NAME not in _IMPORT_PATTERN.findall(source):
            source += f'\nimport "{_META_FILE_NAME}";'
        for imported_name in _IMPORT_PATTERN.findall(source):
            self._load_file(imported_name)
        file = self._compile_source(_MAP_ENTRY_PATTERN.sub(r"\1", source))
        map_entry_names = {name for _, name in _MAP_ENTRY_PATTERN.findall(source)}
        for message in _iter_messages(file.message_type):
            if message.name in map_entry_names:
                message.options.map_entry = True
        return file

    def _compile_source(self, source: str) -> Any:
        """Run protoc on `source`, whose imports must be in `_files`, and return its FileDescriptorProto."""
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_in=in", "-oout", ROOT_FILE_NAME]
        with tempfile.TemporaryDirectory(prefix="poiformer-") as directory:
            Path(directory, ROOT_FILE_NAME).write_text(source, encoding="utf-8")
            Path(directory, "in").write_bytes(FileDescriptorSet(file=self._files.values()).SerializeToString())
            result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
            if result.returncode:
                raise ValueError(result.stderr.strip())
            return FileDescriptorSet.FromString(Path(directory, "out").read_bytes()).file[0]


def _iter_messages(messages: Any) -> Iterator[Any]:
    """Yield each DescriptorProto of `messages`, and those nested in them."""
    for message in messages:
        yield message
        yield from _iter_messages(message.nested_type)


def _convert_fields(message: Any) -> dict[str, Any]:
    fields = {field.name: _convert_value(field, value) for field, value in message.ListFields()}
    for field in message.DESCRIPTOR.fields:
        if field.type in _FLOAT_TYPES and not field.has_presence and not field.is_repeated:
            fields.setdefault(field.name, ImplicitZero())
    return fields


def _convert_value(field: Any, value: Any) -> Any:
    if field.is_repeated:
        if field.message_type and field.message_type.GetOptions().map_entry:
            value_field = field.message_type.fields_by_name["value"]
            return {str(key): _convert_value(value_field, value[key]) for key in value}
        return [_convert_message(item) for item in value] if field.message_type else list(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _convert_message(value) if field.message_type else value


def _convert_message(message: Any) -> Any:
    """Convert a well-known type to its Python equivalent, and any other message to a dictionary."""
    match message.DESCRIPTOR.full_name:
        case "google.protobuf.Timestamp":
            return message.ToDatetime(UTC) if message.seconds else None
        case "google.protobuf.Duration":
            return message.ToTimedelta()
        case "confluent.type.Decimal":
            return confluent.protobuf_to_decimal(message)
        case _ if message.DESCRIPTOR.file.name == "google/protobuf/wrappers.proto":
            return message.value
    return _convert_fields(message)
