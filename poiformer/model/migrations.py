"""Converts what earlier releases stored to the current model format, in memory, when a model is loaded.

- Format 1 has no feature list, ledger, pooled counts, POI classes, outlines, parents, opening hours or brands.
- Format 5 differs from the current format, 6, in its ledger, which is unkeyed and has no visitors, and in
  having no visitor positions.
- The networks of both have no attention over spots, and read the features in features/definitions/retired.py.
- Formats 2 to 4 were never released, and are rejected.

The functions here work on stored names. Loading never rewrites a file, so a migrated model keeps its version.
"""

from pathlib import Path
from typing import Any

import h3.api.basic_int as h3
import msgspec
import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import create_default_traits
from poiformer.catalogue.classes import classify_category_sets
from poiformer.catalogue.opening_hours import OpeningHoursTable
from poiformer.errors import NewerFormatError, UnsupportedFormatError
from poiformer.features.feature_set import FeatureSet
from poiformer.features.params import ARRAY_SHAPES
from poiformer.geo.shapes import Shapes
from poiformer.model import tensor_codec
from poiformer.model.artifact import ModelArtifact
from poiformer.model.ledger import Ledger
from poiformer.model.tensor_codec import CATEGORIES_COLUMN, CLASS_COLUMN, Tensors
from poiformer.priors.counts import SUM_COLUMN_COUNT
from poiformer.priors.time_prior import DWELL_EDGES_MS, PERIOD_COUNT
from poiformer.utils.string_array import StringArray

type Document = dict[str, Any]  # a manifest as decoded JSON

FORMAT_VERSION = 6
_READABLE_FORMATS = (1, 5, FORMAT_VERSION)

_FORMAT_1_FEATURES_PATH = Path(__file__).with_name("format_1_features.json")
# The values that reproduce the behaviour of format 1, for the settings that it does not store.
_FORMAT_1_SETTINGS: Document = {"classes": [], "feed": None, "read_until": {}}
_FORMAT_1_NETWORK = {"hedge": 0.0}
_FORMAT_1_OBSERVATION = {"accuracy_trust": 1.0, "no_poi_base": 0.0}
_FORMAT_1_NOISE = {"far_share": 0.0, "place_share": 0.0, "blurs_edges": False, "search_ratio": None}
_FORMAT_1_RENAMED_TENSORS = {
    "counts.rhythms": "counts.by_time_bin",
    "beliefs.mass": "priors.popularity",
    "beliefs.rhythm": "priors.time_ratio",
    "beliefs.log_rhythm": "priors.log_time_ratio",
    "beliefs.profile_row": "priors.profile_row",
    "beliefs.bias_m": "priors.bias_m",
    "crowd.profiles": "lookups.profiles",
    "crowd.log_kde": "lookups.log_kde",
}
_H3_RADIUS_TOLERANCE_M = 0.01


def check_format_version(format_version: int, directory: Path) -> None:
    if format_version > FORMAT_VERSION:
        raise NewerFormatError(
            f"the model in {directory} has format {format_version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade poiformer"
        )
    if format_version not in _READABLE_FORMATS:
        raise UnsupportedFormatError(
            f"the model in {directory} has format {format_version}, which no release wrote; this release reads "
            f"formats {', '.join(map(str, _READABLE_FORMATS))}: train it again"
        )


def get_versioned_content(document: Document) -> object:
    """Return the part of the unmigrated `document` whose digest is the model's version."""
    if document["format_version"] == 1:
        return [[document["tables"], document["weights"], document["kinds"]], document["settings"]]
    return document | {"model_version": None}


def has_valid_h3_settings(format_version: int, artifact: ModelArtifact) -> bool:
    """The version of format 1 does not cover the H3 settings, so compare them with the data that they derive from."""
    if format_version != 1:
        return True
    index = artifact.index
    expected_resolution: int = h3.get_resolution(int(index.cells[0]))
    expected_radius_m = artifact.settings.observation.noise.compute_search_radius_m()
    radius_error_m = abs(index.indexed_radius_m - expected_radius_m)
    return index.resolution == expected_resolution and radius_error_m <= _H3_RADIUS_TOLERANCE_M


def load_format_1_features() -> FeatureSet:
    """Return the features of format 1. Their `params` also give each later parameter its backward-compatible value."""
    return msgspec.json.decode(_FORMAT_1_FEATURES_PATH.read_bytes(), type=FeatureSet)


def migrate_manifest(document: Document) -> Document:
    """Return `document` with the keys that it lacks. `format_version` is unchanged, as it describes the data files."""
    format_1_features = msgspec.to_builtins(load_format_1_features())
    settings = document["settings"]
    if document["format_version"] == 1:
        observation = _FORMAT_1_OBSERVATION | settings["conditions"]
        observation["noise"] = _FORMAT_1_NOISE | observation["noise"]
        # `migrate_tables` converts the tables to the current dwell classes.
        shapes = format_1_features["shapes"] | {"dwell_edges_ms": ARRAY_SHAPES["dwell_edges_ms"]}
        settings = _FORMAT_1_SETTINGS | settings
        settings["network"] = _FORMAT_1_NETWORK | settings["network"]
        settings["conditions"] = observation
        settings["features"] = format_1_features | {"shapes": shapes}
    if settings["network"]["method"] == "full":
        settings = {"visitor_kernel": {}} | settings  # the default kernel, for the positions that refreshes add
    # A feature parameter can be added without a new format, so a manifest of any format may lack some.
    features = settings["features"] | {"params": format_1_features["params"] | settings["features"]["params"]}
    # `params` has the number of tokens, which was an array shape.
    features["shapes"] = {name: value for name, value in features["shapes"].items() if name != "earlier_tokens"}
    return document | {"settings": settings | {"features": features}}


def migrate_category_sets(format_version: int, category_sets: pl.DataFrame) -> pl.DataFrame:
    if format_version != 1:
        return category_sets
    categories = category_sets.to_series()
    return pl.DataFrame({CATEGORIES_COLUMN: categories, CLASS_COLUMN: classify_category_sets(categories)})


def migrate_tables(format_version: int, tensors: Tensors) -> Tensors:
    if format_version != 1:
        return tensors
    tensors = {_FORMAT_1_RENAMED_TENSORS.get(name, name): tensor for name, tensor in tensors.items()}
    point_cm = tensors.pop("places.point_cm")
    category_count = len(tensors["counts.by_time_bin"])
    return {
        **tensors,
        **_split_dwell_classes(tensors, load_format_1_features().shapes["dwell_edges_ms"]),
        "counts.pooled": np.zeros((category_count, SUM_COLUMN_COUNT), np.float32),
        "places.traits": tensor_codec.encode_structs(create_default_traits(len(point_cm))),
        **tensor_codec.encode_shapes("shapes", Shapes.from_discs(point_cm)),
        **tensor_codec.encode_opening_hours(OpeningHoursTable.create_empty()),
        **tensor_codec.encode_strings("brands", StringArray.from_series(pl.Series(dtype=pl.String))),
    }


def _split_dwell_classes(tensors: Tensors, stored_edges_ms: list[int]) -> Tensors:
    """Return the tables that are indexed by time bin, for DWELL_EDGES_MS, which subdivides `stored_edges_ms`.

    The classes that a stored class is split into each copy its ratios, and share its counts equally.
    """
    stored_classes = np.searchsorted(stored_edges_ms, (-1, *DWELL_EDGES_MS), side="right")
    stored_bins = (stored_classes[:, None] * PERIOD_COUNT + np.arange(PERIOD_COUNT)).ravel()  # by current bin
    split_counts = np.bincount(stored_bins)[stored_bins].astype(np.float32)
    return {
        "priors.time_ratio": tensors["priors.time_ratio"].take(stored_bins, axis=1),
        "priors.log_time_ratio": tensors["priors.log_time_ratio"].take(stored_bins, axis=1),
        "counts.by_time_bin": tensors["counts.by_time_bin"].take(stored_bins, axis=1) / split_counts,
    }


def migrate_ledger(format_version: int, tensors: Tensors) -> Tensors:
    """Move the entries of format 5 to `Ledger.migrated_stays`.

    They stay unkeyed until a refresh, which has the key, calls `Ledger.bind_key`. Their visitors are recorded when a
    refresh reads those stays again.
    """
    if format_version != 5:
        return tensors
    return tensor_codec.encode_ledger(Ledger(migrated_stays=tensors["fingerprints"]))
