"""Selects the wire formats of input records and visits. The registry's libraries are imported only when it is used."""

import ssl
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from poiformer.errors import InvalidRecordError, require_extra
from poiformer.ingest.event_validation import ValidationContext, build_events, validate_events, validate_pings
from poiformer.ingest.field_mapping import FieldMap
from poiformer.ingest.json_decoding import MAX_RECORD_BYTES
from poiformer.ingest.raw_batch import RawBatch
from poiformer.schema.pings import Ping
from poiformer.schema.stays import Event

if TYPE_CHECKING:
    from poiformer.serialization.registry.deserializer import RegistryDeserializer
    from poiformer.serialization.registry.serializer import AvroVisitSerializer


class SerdeConfig(Protocol):
    """The part of the Kafka connection settings that serialization depends on."""

    @property
    def registry_config(self) -> Mapping[str, str]:
        """The settings for confluent-kafka's SchemaRegistryClient; empty if no registry is used."""

    def configure_https(self, context: ssl.SSLContext, has_own_authorities: bool) -> None:
        """Make `context` accept the certificate authorities that the brokers' connections accept."""


@dataclass(frozen=True)
class Serde:
    """The deserializer of input records and the serializer of visits. None means plain JSON."""

    deserializer: RegistryDeserializer | None = None
    serializer: AvroVisitSerializer | None = None

    @classmethod
    async def from_config(cls, config: SerdeConfig, avro_topic: str | None = None) -> Self:
        """Connect to the registry, if `config` has one. Pass the visits topic as `avro_topic` to write Avro to it."""
        if not config.registry_config:
            return cls()
        # Authlib, which the registry client imports, emits a warning that overrides filters and that users cannot fix.
        with require_extra("registry", "--schema-registry"), warnings.catch_warnings(record=True):
            from poiformer.serialization.registry.client import RegistryClient
            from poiformer.serialization.registry.deserializer import RegistryDeserializer
            from poiformer.serialization.registry.serializer import AvroVisitSerializer

        registry = RegistryClient(config.registry_config, config.configure_https)
        await registry.check_connection()
        serializer = await AvroVisitSerializer.from_registry(registry, avro_topic) if avro_topic else None
        return cls(RegistryDeserializer(registry), serializer)

    def deserialize(self, records: Sequence[Any], field_map: FieldMap) -> Iterator[RawBatch]:
        """Decode the Kafka `records`, usually to one batch. Row numbers are indexes into `records`."""
        if self.deserializer:
            return self.deserializer.deserialize(records, field_map)
        return field_map.map_json(
            [record.value or b"" for record in records], np.arange(len(records)), MAX_RECORD_BYTES
        )

    def read_events(
        self, records: Sequence[Any], field_map: FieldMap, context: ValidationContext
    ) -> list[Event | Ping | InvalidRecordError | None]:
        """Return the outcome of each of `records`. None stands for a valid record without a usable position."""
        validate_batch = validate_pings if "time" in field_map.fields else validate_events
        outcomes: list[Event | Ping | InvalidRecordError | None] = [None] * len(records)
        for batch in self.deserialize(records, field_map) if records else ():
            validated = validate_batch(batch, context)
            for index, event in zip(
                batch.row_numbers[validated.indexes].tolist(), build_events(validated), strict=True
            ):
                outcomes[index] = event
            for index, error in validated.errors.items():
                outcomes[batch.row_numbers[index]] = error
        return outcomes
