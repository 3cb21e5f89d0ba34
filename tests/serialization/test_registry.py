"""Avro, Protobuf and JSON Schema records from confluent-kafka's serializers, read through a real registry."""

import asyncio
import base64
import json
import secrets
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from poiformer.errors import InvalidRecordError, RegistryRequestError
from poiformer.ingest.event_validation import ValidationContext
from poiformer.ingest.field_mapping import FieldMap
from poiformer.ingest.timestamps import TimeFormat
from poiformer.kafka.config import ConnectionConfig
from poiformer.schema.stays import EVENT_FIELDS, Stay
from poiformer.serialization.serde import Serde
from poiformer.utils.time_units import get_current_time_ms
from tests.kafka_harness import wait_until
from tests.servers import run_apicurio, serve_http
from tests.stream.helpers import filter_by_user, make_stay_record

pytestmark = pytest.mark.xdist_group("registry")
COLUMN_OVERRIDES = {"lat": "location.lat", "lon": "location.lon"}
COLUMN_OPTIONS = [f"--column={field_name}={column}" for field_name, column in COLUMN_OVERRIDES.items()]
ARRIVAL = datetime(2024, 5, 6, 16, tzinfo=UTC)
ARRIVAL_MS = 1_715_011_200_000
LOCATION_PROTO = 'syntax = "proto3"; package geo; message Location { double lat = 1; double lon = 2; }'
STAY_PROTO = """syntax = "proto3"; package acme;
import "geo/location.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
// import "missing.proto";
message Other { string note = 1; }
message Feed { message Stay {
  string userId = 1; string stay_id = 2; geo.Location location = 3; google.protobuf.Timestamp arrival = 4;
  int64 departure = 5; double duration_min = 6; google.protobuf.FloatValue accuracy_m = 7;
  map<string, string> tags = 8; repeated int32 cells = 9;
} }"""


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    with run_apicurio(tmp_path_factory.mktemp("registry")) as url:
        yield SimpleNamespace(url=url, client=SchemaRegistryClient({"url": url}))


@pytest.fixture(scope="module")
def stay_message_class(tmp_path_factory):
    """The class that a producer would generate from STAY_PROTO."""
    directory = tmp_path_factory.mktemp("proto")
    (directory / "geo").mkdir()
    (directory / "geo" / "location.proto").write_text(LOCATION_PROTO)
    (directory / "stay.proto").write_text(STAY_PROTO)
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-oout", "stay.proto"]
    subprocess.run(command, cwd=directory, check=True)
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((directory / "out").read_bytes()).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("acme.Feed.Stay"))


def make_record_type(record_name, **field_types):
    fields = [{"name": name, "type": avro_type} for name, avro_type in field_types.items()]
    return {"type": "record", "name": record_name, "fields": fields}


def make_logical_type(name, base_type="long", **attributes):
    return {"type": base_type, "logicalType": name, **attributes}


def create_serializer(serializer_class, registry, schema):
    """Return a function that serializes one record, and registers `schema` under a subject of its own."""
    arguments = (registry.client, schema) if serializer_class is AvroSerializer else (schema, registry.client)
    serializer = serializer_class(*arguments, conf={"subject.name.strategy": topic_subject_name_strategy})
    context = SerializationContext(secrets.token_hex(4), "value")
    return lambda record: serializer(record, context)


def create_avro_serializer(registry, **field_type_overrides):
    field_types = {
        "user_id": "string",
        "stay_id": "string",
        "location": make_record_type("Location", lat="double", lon="double"),
        "arrival": make_logical_type("timestamp-millis"),
    } | field_type_overrides
    return create_serializer(AvroSerializer, registry, json.dumps(make_record_type("Stay", **field_types)))


def make_nested_stay(city, index=0, user_id="ann"):
    """Return `make_stay_record` with its position under "location"."""
    record = make_stay_record(city, index, user_id)
    location = {"lat": record.pop("lat"), "lon": record.pop("lon")}
    return record | {"location": location}


def convert_arrival_to_datetime(record):
    return record | {"arrival": datetime.fromtimestamp(record["arrival"], UTC)}


def create_serde(registry_url):
    return Serde.from_config(ConnectionConfig.from_options("unused", None, registry_url))


def deserialize_event(registry, value, headers=(), timezone=None):
    """Deserialize and parse one Kafka record, as the worker does before it repartitions."""

    async def read_outcomes():
        serde = await create_serde(registry.url)
        record = SimpleNamespace(topic="stays", value=value, headers=headers)
        await serde.deserializer.wait_for_schemas([record])
        context = ValidationContext(get_current_time_ms(), TimeFormat(timezone))
        return serde.read_events([record], FieldMap(EVENT_FIELDS, COLUMN_OVERRIDES), context)

    [outcome] = asyncio.run(read_outcomes())
    if isinstance(outcome, InvalidRecordError):
        raise outcome
    return outcome


def test_mixed_formats_on_one_topic_give_the_visits_of_plain_json(service, registry, stay_message_class, city, run_cli):
    json_schema = json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", "title": "Stay", "type": "object"})
    serialize_avro = create_avro_serializer(registry)
    serialize_protobuf = create_serializer(ProtobufSerializer, registry, stay_message_class)

    def encode_protobuf(record):
        fields = convert_arrival_to_datetime(record)
        user_id = fields.pop("user_id")
        return serialize_protobuf(stay_message_class(userId=user_id, **fields))

    # Each format is sent under a user_id of its own.
    encoders = {
        "plain": lambda record: json.dumps(record).encode(),
        "avro": lambda record: serialize_avro(convert_arrival_to_datetime(record)),
        "schema": create_serializer(JSONSerializer, registry, json_schema),
        "proto": encode_protobuf,
    }
    values = [
        encode(make_nested_stay(city, index, user_id)) for index in range(6) for user_id, encode in encoders.items()
    ]
    invalid_values = [values[1][:9], values[3][:9], b"\0\0\0\7\0 unknown", b"\0\xff\xff\xff\xff beyond any id"]
    service.create_stays_topic(1)
    service.send_records([*invalid_values, *values, {"user_id": "avro", "erase": True}])
    service.drain_and_finalize("--schema-registry", registry.url, "--visits-format", "avro", *COLUMN_OPTIONS)

    rejections = service.read_records(service.topics.rejected)
    assert [rejection["reason"] for rejection in rejections] == [*["bad_encoding"] * 2, *["unknown_schema"] * 2]
    assert [base64.b64decode(rejection["value"]) for rejection in rejections] == invalid_values
    deserialize_avro = AvroDeserializer(registry.client)
    visits = [deserialize_avro(message.value()) for message in service.iter_messages(service.topics.visits)]
    provisional_visits = [visit for visit in visits if visit["status"] == "provisional"]
    expected_arrivals = [make_stay_record(city, index)["arrival"] for index in range(6)]
    for user_id in encoders:
        user_visits = filter_by_user(provisional_visits, user_id)
        assert [visit["arrival"].timestamp() for visit in user_visits] == expected_arrivals
        for actual, expected in zip(user_visits, filter_by_user(provisional_visits, "plain"), strict=True):
            assert actual["candidates"][0] == pytest.approx(expected["candidates"][0], abs=1e-4)
    assert [visit["user_id"] for visit in visits if visit["status"] == "erased"] == ["avro"]

    tail_arguments = ("tail", "--broker", service.address, "--topic", service.topics.visits, "--no-follow")
    output = run_cli(*tail_arguments, "--schema-registry", registry.url).stdout
    printed_visits = list(map(json.loads, output.splitlines()))
    assert len(printed_visits) == len(visits)
    assert min(visit["arrival"] for visit in printed_visits if visit["arrival"]) == "2024-04-24T23:06:40Z"
    assert "pass --schema-registry" in run_cli(*tail_arguments).stderr


@pytest.mark.parametrize(
    ("arrival_type", "arrival"),
    [
        (make_logical_type("timestamp-micros"), ARRIVAL),
        (["null", make_logical_type("timestamp-millis")], ARRIVAL),
        (make_logical_type("timestamp-nanos"), ARRIVAL_MS * 10**6),
        (make_logical_type("local-timestamp-millis"), ARRIVAL_MS - 4 * 3_600_000),
        (make_logical_type("local-timestamp-nanos"), (ARRIVAL_MS - 4 * 3_600_000) * 10**6),
        ("string", "2024-05-06T12:00:00-04:00"),
    ],
)
def test_avro_uuid_decimal_and_timestamp_types_are_parsed(registry, arrival_type, arrival):
    decimal_type = make_logical_type("decimal", "bytes", precision=9, scale=6)
    serialize = create_avro_serializer(
        registry,
        user_id=make_logical_type("uuid", "string"),
        location=make_record_type("DecimalLocation", lat=decimal_type, lon=decimal_type),
        arrival=arrival_type,
    )
    user_id = uuid.uuid4()
    location = {"lat": Decimal("40.75"), "lon": Decimal("-73.99")}
    value = serialize({"user_id": user_id, "stay_id": "s", "location": location, "arrival": arrival})
    assert deserialize_event(registry, value, timezone="local") == Stay(str(user_id), "s", 40.75, -73.99, ARRIVAL_MS)


def test_avro_schema_with_reference_is_resolved_from_prefix_or_header(registry):
    location_type = make_record_type("geo.Location", lat="double", lon="double")
    registry.client.register_schema("geo.Location", Schema(json.dumps(location_type)))
    stay_type = make_record_type("Stay", user_id="long", location="geo.Location", arrival="long")
    schema = Schema(json.dumps(stay_type), "AVRO", [SchemaReference("geo.Location", "geo.Location", 1)])
    serialize = create_serializer(AvroSerializer, registry, schema)
    value = serialize({"user_id": 7, "location": {"lat": 1.5, "lon": 2.5}, "arrival": ARRIVAL_MS})
    expected = Stay("7", str(ARRIVAL_MS), 1.5, 2.5, ARRIVAL_MS)
    assert deserialize_event(registry, value) == expected
    assert deserialize_event(registry, value[5:], [("__value_schema_id", value[:5])]) == expected


def test_protobuf_implicit_zero_is_a_longitude_but_not_a_departure_or_duration(registry, stay_message_class):
    # The schemas are registered as source text, as Java clients do.
    registry.client.register_schema("location-text", Schema(LOCATION_PROTO, "PROTOBUF"))
    schema = Schema(STAY_PROTO, "PROTOBUF", [SchemaReference("geo/location.proto", "location-text", 1)])
    schema_id = registry.client.register_schema("stay-text", schema)
    prefix = b"\0" + schema_id.to_bytes(4) + bytes([4, 2, 0])  # the message indexes [1, 0] select Feed.Stay
    fields = {"userId": "ann", "arrival": ARRIVAL, "accuracy_m": {"value": 12.5}, "tags": {"a": "b"}, "cells": [1]}
    payload = stay_message_class(location={"lat": 51.48}, **fields).SerializeToString()
    expected = Stay("ann", str(ARRIVAL_MS), 51.48, 0, ARRIVAL_MS, None, 12.5)
    assert deserialize_event(registry, prefix + payload) == expected
    with pytest.raises(InvalidRecordError, match="lat is missing"):
        deserialize_event(registry, prefix + stay_message_class(**fields).SerializeToString())


def test_registry_outage_delays_only_partitions_that_need_a_schema(service, registry, city, tmp_path):
    """Apicurio has no authentication of its own, so a proxy checks the password."""
    proxy = SimpleNamespace(status=200)

    def forward_request(request, body):
        if proxy.status != 200:
            return proxy.status, b"<html>no backend</html>"
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'key:s3cret:word').decode()}":
            return 401, b"{}"
        try:
            with urllib.request.urlopen(registry.url + request.path) as response:
                return 200, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    config_path = tmp_path / "kafka.properties"
    config_path.write_text("basic.auth.user.info=key:s3cret:word\n")
    avro_value = create_avro_serializer(registry)(convert_arrival_to_datetime(make_nested_stay(city, 1)))
    service.create_stays_topic(2)
    with serve_http(forward_request) as proxy_url:
        with pytest.raises(RegistryRequestError, match=r"basic\.auth\.user\.info"):
            asyncio.run(create_serde(proxy_url))

        proxy.status = 503
        options = ("--schema-registry", proxy_url, "--kafka-config", config_path, *COLUMN_OPTIONS)
        worker = service.start_worker(*options).wait_until_ready()
        service.send_records([make_nested_stay(city, 0), avro_value, make_nested_stay(city, 2)], partition=0)
        service.send_records([make_nested_stay(city, 0, "bob")], partition=1)
        assert sorted(visit["user_id"] for visit in service.wait_for_visits(2)) == ["ann", "bob"]
        wait_until(lambda: worker.read_metric("lag_records", source="stays") == 2, "the lag metric")
        worker.stop()

        worker = service.start_worker(*options).wait_until_ready()
        proxy.status = 404  # as from an ingress without a route; must not be taken for an unknown schema
        time.sleep(4)
        assert len(service.wait_for_visits()) == 2
        assert worker.fetch_endpoint("/healthz")[0] == 200

        proxy.status = 200
        visits = filter_by_user(service.wait_for_visits(4), "ann")
        assert [visit["stay_id"] for visit in visits] == ["s0", "s1", "s2"]
        service.wait_until_committed()
    assert service.read_records(service.topics.rejected) == []
    assert len(service.wait_for_visits()) == 4
    assert "registry does not answer (status 503)" in service.read_logs()
    assert "s3cret" not in service.read_logs()


def test_url_without_the_api_path_raises_error_that_suggests_it(registry):
    with pytest.raises(RegistryRequestError, match="ccompat"):
        asyncio.run(create_serde(registry.url.removesuffix("/apis/ccompat/v6")))


def test_avro_record_without_registry_option_is_rejected_with_a_hint(service, registry, city):
    serialize = create_avro_serializer(registry)
    service.send_records([serialize(convert_arrival_to_datetime(make_nested_stay(city)))])
    service.start_worker().wait_until_ready()
    [rejection] = wait_until(lambda: service.read_records(service.topics.rejected), "a rejection")
    assert rejection["reason"] == "no_schema_registry"
    assert "--schema-registry" in rejection["message"]
