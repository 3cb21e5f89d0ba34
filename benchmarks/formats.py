"""Measures the CPU cost of the Schema Registry formats in a worker, and the time of `attribute` on Spark.

As a program, this module is the Spark job:  python -m benchmarks.formats MODEL STAYS VISITS
"""

import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from confluent_kafka.schema_registry import SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import SerializationContext

from benchmarks.city import Population, Record, prepare_city, read_pois
from benchmarks.files import run_module, write_stays
from benchmarks.harness import create_service, run_broker, start_worker
from benchmarks.tables import print_table
from poiformer.serialization.registry.protobuf import ROOT_FILE_NAME, ProtobufDecoder
from tests.servers import run_apicurio

_ROUND_COUNT = 4
_FORMAT_PAIRS = (("JSON", "json"), ("Avro", "json"), ("Protobuf", "json"), ("Avro", "avro"))  # (stays, visits)
_AVRO_TIMESTAMP = {"type": "long", "logicalType": "timestamp-millis"}
_AVRO_FIELD_TYPES = {
    "user_id": "string",
    "stay_id": "string",
    "lat": "double",
    "lon": "double",
    "arrival": _AVRO_TIMESTAMP,
    "departure": _AVRO_TIMESTAMP,
}
_PROTOBUF_SCHEMA = """syntax = "proto3"; import "google/protobuf/timestamp.proto";
message Stay { string user_id = 1; string stay_id = 2; double lat = 3; double lon = 4;
  google.protobuf.Timestamp arrival = 5; google.protobuf.Timestamp departure = 6; }"""


def benchmark_registry_formats(city_directory: Path, size: float) -> None:
    """Run a worker for each pair of formats. The workers alternate."""
    model_directory = prepare_city(city_directory)
    population = Population(read_pois(city_directory), model_directory, int(20_000 * size))
    with run_broker() as broker, run_apicurio(broker.data_directory) as registry_url, ExitStack() as stack:
        encoders = _create_encoders(registry_url)
        workers = {}
        for stays_format, visits_format in _FORMAT_PAIRS:
            service = create_service(broker, model_directory)
            service.encode_record = encoders[stays_format]
            population.write_changelog(service)
            options = (
                [] if stays_format == "JSON" else ["--schema-registry", registry_url, "--visits-format", visits_format]
            )
            worker = stack.enter_context(start_worker(service, population, *options))
            worker.wait_until_ready()
            worker.warm_up(population.user_count // 4)
            workers[stays_format, visits_format] = worker
        cpu_samples_us: dict[tuple[str, str], list[float]] = {formats: [] for formats in workers}
        for _, formats in product(range(_ROUND_COUNT), workers):
            cpu_samples_us[formats].append(workers[formats].measure_throughput(population.user_count).cpu_us_per_stay)
    json_cpu_us = np.mean(cpu_samples_us["JSON", "json"])
    rows = (
        [*formats, f"{np.mean(samples_us):.0f}", f"{np.mean(samples_us) / json_cpu_us:.2f}"]
        for formats, samples_us in cpu_samples_us.items()
    )
    print_table(["stays", "visits", "CPU µs a stay", "against JSON"], rows)


def _create_encoders(registry_url: str) -> dict[str, Callable[[Record], bytes | None]]:
    """Return a function that serializes a stay for each input format. All of them write the same fields."""
    client = SchemaRegistryClient({"url": registry_url})
    config = {"subject.name.strategy": topic_subject_name_strategy}
    avro_fields = [{"name": name, "type": field_type} for name, field_type in _AVRO_FIELD_TYPES.items()]
    avro_schema = json.dumps({"type": "record", "name": "Stay", "fields": avro_fields})
    serialize_avro = AvroSerializer(client, avro_schema, conf=config)
    avro_context = SerializationContext("stays", "value")
    message_class = ProtobufDecoder({ROOT_FILE_NAME: _PROTOBUF_SCHEMA}).get_message_class((0,))
    serialize_protobuf = ProtobufSerializer(message_class, client, config)
    protobuf_context = SerializationContext("proto", "value")

    def convert_fields(stay: Record) -> Record:
        return {
            name: datetime.fromisoformat(stay[name]) if field_type is _AVRO_TIMESTAMP else stay[name]
            for name, field_type in _AVRO_FIELD_TYPES.items()
        }

    return {
        "JSON": lambda stay: json.dumps({name: stay[name] for name in _AVRO_FIELD_TYPES}).encode(),
        "Avro": lambda stay: serialize_avro(convert_fields(stay), avro_context),
        "Protobuf": lambda stay: serialize_protobuf(message_class(**convert_fields(stay)), protobuf_context),
    }


def benchmark_spark(city_directory: Path, size: float) -> None:
    """Time a local Spark job and `poiformer attribute`, from Parquet to Parquet on all cores, including startup."""
    model_directory = prepare_city(city_directory)
    rows = []
    for stay_count in (1000, int(10**6 * size)):
        with tempfile.TemporaryDirectory() as scratch:
            stays_path = write_stays(city_directory, Path(scratch, "stays.parquet"), stay_count, labelled=False)
            spark_s = run_module("benchmarks.formats", model_directory, stays_path, f"{scratch}/visits").elapsed_s
            options = ["--model", model_directory, "--stays", stays_path, "--out", f"{scratch}/visits.parquet"]
            command_s = run_module("poiformer", "attribute", *options).elapsed_s
            assert pl.read_parquet(f"{scratch}/visits/*.parquet", columns=["user_id"]).height == stay_count
            rows.append([f"{stay_count:,}", f"{spark_s:.0f}", f"{command_s:.0f}"])
    print_table(["stays", "local Spark, s", "attribute, s"], rows)


def run_spark_job(model_directory: str, stays_path: str, visits_directory: str) -> None:
    from pyspark.sql import SparkSession

    import poiformer.spark

    config = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1", "spark.ui.enabled": "false"}
    with SparkSession.builder.master("local[*]").config(map=config).getOrCreate() as session:
        poiformer.spark.attribute(session.read.parquet(stays_path), model_directory).write.parquet(visits_directory)


if __name__ == "__main__":
    run_spark_job(*sys.argv[1:])
