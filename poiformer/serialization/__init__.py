"""Conversion between bytes and records: JSON, Avro, Protobuf and the schema registry."""
