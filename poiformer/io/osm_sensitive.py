"""OpenStreetMap tags that make a POI sensitive although its category is not, such as a bar's `lgbtq=primary`.

They are appended to the POI's categories, so that the model stores them and --redact can match them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import shapely

from poiformer.catalogue.sensitive_categories import find_groups

# These keys are sensitive with any suffix (lgbtq:men), unless the value is one of _NEGATIVE_VALUES.
_SENSITIVE_KEYS = frozenset(("lgbtq", "gay", "lesbian", "religion", "social_facility", "healthcare"))
_NEGATIVE_VALUES = frozenset(("no", "none", "welcome", "friendly"))
# These keys are sensitive only with a sensitive value, as in building=church.
_DESCRIPTIVE_KEYS = frozenset(("building", "landuse", "club", "community_centre"))
_BUILDING_VALUES = """barracks cathedral chapel church clinic convent hospital kindergarten kingdom_hall military
    monastery mosque prison religious school shrine synagogue temple"""
AREA_KEYS = ("building", "landuse")
AREA_TAGS = (
    *(("building", value) for value in _BUILDING_VALUES.split()),
    ("landuse", "military"),
    ("landuse", "religious"),
)


class SensitiveAreas:
    """A spatial index of the areas that have one of AREA_TAGS.

    Most of them are not POIs, so a test for containment in a redacted POI would miss them.
    """

    def __init__(self, areas: Sequence[tuple[str, str]]) -> None:
        """Each of `areas` is a tag (key=value) and a geometry as hexadecimal WKB."""
        self._tags = [tag for tag, _ in areas]
        self._tree = shapely.STRtree([shapely.from_wkb(wkb) for _, wkb in areas])

    def find_tags(self, geometry: shapely.Geometry) -> list[str]:
        """Return the tags of the areas that contain a point of `geometry` and have at least half its area."""
        indexes = sorted(self._tree.query(geometry.point_on_surface(), "intersects"))
        return [self._tags[index] for index in indexes if 2 * self._tree.geometries[index].area >= geometry.area]


def find_sensitive_tags(tags: Iterable[Any]) -> Iterator[str]:
    """Yield each of an element's `tags` that may be sensitive, as key=value."""
    for key, value in tags:
        base_key = key.partition(":")[0]
        if base_key in _DESCRIPTIVE_KEYS or (base_key in _SENSITIVE_KEYS and value not in _NEGATIVE_VALUES):
            yield f"{key}={value}"[:100]


def add_sensitive_tags(categories: list[str], tags: Iterable[str]) -> list[str]:
    """Return `categories` followed by each of `tags` that adds the POI to another built-in redaction group."""
    extended = list(categories)
    groups = frozenset[str]().union(*map(find_groups, categories))
    for tag in tags:
        if not find_groups(tag) <= groups:
            extended.append(tag)
            groups |= find_groups(tag)
    return extended
