"""Serialization with schemas from a Confluent-compatible schema registry. Requires the `registry` extra."""
