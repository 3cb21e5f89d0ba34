"""POI classes: a small, fixed taxonomy to which any catalogue's categories are mapped. classes.toml defines it."""

import re
from functools import cache
from pathlib import Path

import msgspec
import polars as pl

from poiformer.catalogue.sensitive_categories import normalize_category, parse_naics_code

UNKNOWN = "unknown"
HOME = "home"
LODGING = "lodging"
MALL = "mall"
_EXCEPT_CLAUSE = re.compile(r"\(except[^)]*\)", re.IGNORECASE)  # as in NAICS: "Hotels (except Casino Hotels)"
_MAX_PHRASE_WORDS = 4


class PoiClass(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One table of classes.toml, whose header describes the fields."""

    appeal: float
    purposes: dict[str, float]
    growth: float = 0.5
    phrases: str = ""
    fallback_phrases: str = ""
    exact_names: str = ""
    naics_prefixes: str = ""


@cache
def load_poi_classes() -> dict[str, PoiClass]:
    return msgspec.toml.decode(Path(__file__).with_name("classes.toml").read_bytes(), type=dict[str, PoiClass])


def classify_category_sets(category_sets: pl.Series) -> pl.Series:
    """Return for each list in `category_sets` the class of its first category that has one, or UNKNOWN."""
    class_by_category = {name: find_poi_class(name) for name in category_sets.explode().drop_nulls().unique()}
    to_class = pl.element().replace_strict(class_by_category, default=None, return_dtype=pl.String)
    return category_sets.list.eval(to_class).list.drop_nulls().list.first().fill_null(UNKNOWN).alias("class")


def find_poi_class(category: str) -> str | None:
    """Return the name of the class of `category`, which is a name or a NAICS code, or None if no class matches."""
    name = normalize_category(_EXCEPT_CLAUSE.sub("", category))
    if code := parse_naics_code(name):
        return _match_naics_code(code)
    if class_name := _match_phrase("exact_names", name):
        return class_name
    words = name.split()
    for field_name in ("phrases", "fallback_phrases"):
        # Try the phrases that end last first, and among those the longest.
        for end in range(len(words), 0, -1):
            for start in range(max(end - _MAX_PHRASE_WORDS, 0), end):
                if class_name := _match_phrase(field_name, " ".join(words[start:end])):
                    return class_name
    return None


def _match_naics_code(code: str) -> str | None:
    """Return the class with the longest prefix of `code`."""
    matches = [
        (len(prefix), class_name)
        for class_name, poi_class in load_poi_classes().items()
        for prefix in poi_class.naics_prefixes.split()
        if code.startswith(prefix)
    ]
    return max(matches)[1] if matches else None


def _match_phrase(field_name: str, phrase: str) -> str | None:
    """Return the class whose field `field_name` lists `phrase`, its singular, or a wildcard that matches it."""
    class_by_phrase = _index_phrases(field_name)
    variants = [phrase, phrase.removesuffix("s"), phrase.removesuffix("es")]
    variants += [f"{phrase[:stem_length]}*" for stem_length in range(len(phrase), phrase.rfind(" ") + 1, -1)]
    return next((class_by_phrase[variant] for variant in variants if variant in class_by_phrase), None)


@cache
def _index_phrases(field_name: str) -> dict[str, str]:
    """Return the class name for each phrase in the field `field_name` of any class."""
    return {
        phrase.strip(): class_name
        for class_name, poi_class in load_poi_classes().items()
        for phrase in getattr(poi_class, field_name).split(",")
        if phrase.strip()
    }
