"""Finds the values that a producer has encrypted under a rule of its schema.

Ciphertext is an ordinary string that differs in every record, so an encrypted user id would make each record a user.
"""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

type TaggedField = tuple[str, Iterable[str]]  # a field name, which may have wildcards, and the field's tags

_ANY_NAME = "*"
_TAGS_KEY = "confluent:tags"


class Ciphertext:
    def __init__(self, value: Any) -> None:
        self.value = value


def list_encrypted_names(schema: Any, tagged_fields: Iterable[TaggedField]) -> set[str]:
    """Return patterns for the names of the fields that the rules of the registry's `schema` encrypt.

    `tagged_fields` has the tags in the schema's text. A name counts in every nested record, which can only add fields.
    Raise ValueError if a rule encrypts the whole record.
    """
    if not schema.rule_set:
        return set()
    if any(rule.type == "ENCRYPT_PAYLOAD" and not rule.disabled for rule in schema.rule_set.encoding_rules or ()):
        raise ValueError("an ENCRYPT_PAYLOAD rule encrypts its records, and poiformer does not decrypt")
    rules = [rule for rule in schema.rule_set.domain_rules or () if rule.type == "ENCRYPT" and not rule.disabled]
    if any(not rule.tags for rule in rules):  # such a rule applies to every field
        return {_ANY_NAME}
    encrypted_tags = {tag for rule in rules for tag in rule.tags}
    tags_by_path = schema.metadata.tags.tags if schema.metadata and schema.metadata.tags else {}
    external_fields = ((path.rpartition(".")[2], tags) for path, tags in tags_by_path.items())
    return {name for name, tags in (*tagged_fields, *external_fields) if not encrypted_tags.isdisjoint(tags)}


def find_tagged_fields(node: Any, name: str = _ANY_NAME) -> Iterator[TaggedField]:
    """Yield the tags in `node`, a parsed Avro or JSON schema. A tag outside a field could belong to any field."""
    if isinstance(node, list):
        for child in node:
            yield from find_tagged_fields(child, name)
    elif isinstance(node, dict):
        if _TAGS_KEY in node:
            yield node.get("name", name), node[_TAGS_KEY]
        for key, child in node.items():
            if key == "properties" and isinstance(child, dict):
                for property_name, property_schema in child.items():
                    yield from find_tagged_fields(property_schema, property_name)
            else:
                yield from find_tagged_fields(child, name)


def mark_ciphertext(record: dict[str, Any], encrypted_names: set[str]) -> dict[str, Any]:
    """Return `record` with each string or bytes value whose key matches one of `encrypted_names` as Ciphertext."""

    def mark_value(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return mark_ciphertext(value, encrypted_names)
        is_encrypted = isinstance(value, str | bytes) and any(fnmatchcase(name, pattern) for pattern in encrypted_names)
        return Ciphertext(value) if is_encrypted else value

    return {name: mark_value(name, value) for name, value in record.items()}
