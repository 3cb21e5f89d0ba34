"""Classification of category names by whether they are specific enough to rule out the built-in lists of --redact."""

import re
import tomllib
from enum import Enum, auto
from functools import cache
from pathlib import Path

from poiformer.catalogue.sensitive_categories import (
    EDUCATION,
    GROUPS,
    build_pattern,
    find_groups,
    is_in_tree,
    is_unknown_code,
    normalize_category,
    parse_naics_code,
)

_MAX_PHRASE_WORDS = 4


class Specificity(Enum):
    SPECIFIC = auto()  # identifies a type of POI, sensitive or not
    GENERIC = auto()  # has only known words, which fit any type of POI: "family center"
    UNKNOWN = auto()  # has an unknown word, or is an unknown code


def classify_category(category: str) -> Specificity:
    """Look up every word of `category` in the sensitive lists and in nonsensitive_words.toml."""
    name = normalize_category(category)
    if parse_naics_code(name) or is_in_tree(name) or name in _load_phrases()["exact"]:
        return Specificity.SPECIFIC
    key, separator, _ = category.partition("=")
    if separator and find_groups(key):  # an OpenStreetMap tag such as healthcare=*, whatever its value
        return Specificity.SPECIFIC
    if is_unknown_code(category):
        return Specificity.UNKNOWN
    remainder, sensitive_count = _compile_sensitive_pattern().subn(" ", name)
    is_specific = sensitive_count > 0
    words = [word for word in remainder.split() if not word.isdecimal()]
    while words:
        specific_count = _match_prefix(words, "specific")
        word_count = specific_count or _match_prefix(words, "generic")
        if not word_count:
            return Specificity.UNKNOWN
        is_specific |= specific_count > 0
        words = words[word_count:]
    return Specificity.SPECIFIC if is_specific else Specificity.GENERIC


def _match_prefix(words: list[str], list_name: str) -> int:
    """Return the word count of the longest phrase of `list_name` with which `words` begins, or 0."""
    phrases = _load_phrases()[list_name]
    for word_count in range(min(len(words), _MAX_PHRASE_WORDS), 0, -1):
        phrase = " ".join(words[:word_count])
        if not phrases.isdisjoint((phrase, phrase.removesuffix("s"), phrase.removesuffix("es"))):
            return word_count
    return 0


@cache
def _compile_sensitive_pattern() -> re.Pattern[str]:
    phrases = ",".join([*GROUPS.values(), EDUCATION]).split(",")
    return re.compile(build_pattern(sorted(phrases, key=len, reverse=True)))


@cache
def _load_phrases() -> dict[str, frozenset[str]]:
    word_lists = tomllib.loads(Path(__file__).with_name("nonsensitive_words.toml").read_text("utf-8"))
    return {list_name: frozenset(map(normalize_category, text.split())) for list_name, text in word_lists.items()}
