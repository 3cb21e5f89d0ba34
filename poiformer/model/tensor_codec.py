"""Converts a model's arrays to and from the named tensors that its data files store.

Every stored name is a literal in this module, so renaming an attribute does not change the format. The exception is
the weights, which `poiformer.model.network` declares by their stored names. This module knows only the current format.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import DETAIL, TRAITS, Catalogue, PoiArrays
from poiformer.catalogue.land_cover import LAND_COVER_RADIUS_M, LandCover
from poiformer.catalogue.opening_hours import OpeningHoursTable
from poiformer.geo.shapes import OUTLINE, Shapes
from poiformer.geo.spatial_index import CellIndex
from poiformer.model.artifact import ModelArtifact
from poiformer.model.ledger import Ledger
from poiformer.priors.counts import VisitCounts
from poiformer.priors.pois import PoiPriors
from poiformer.priors.visitor_density import KERNEL_RADIUS_M, Patches, VisitorDensity
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.utils.arrays import Array, Floats, Structs
from poiformer.utils.string_array import StringArray

type Tensors = dict[str, Array]

# The columns of the Parquet file, which has a row for each category set.
CATEGORIES_COLUMN = "categories"
CLASS_COLUMN = "class"


class DecodedTables(NamedTuple):
    """The fields of `ModelArtifact` that the tables file holds."""

    catalogue: Catalogue
    cell_index: CellIndex
    counts: VisitCounts
    positions: VisitorPositions
    visitor_density: VisitorDensity | None
    priors: PoiPriors
    profiles: Floats
    log_kde: Floats


def encode_tables(artifact: ModelArtifact) -> Tensors:
    tensors = {
        **_encode_catalogue(artifact.catalogue),
        **_encode_index("index", artifact.index),
        **_encode_positions(artifact.positions),
        **_encode_visitor_density(artifact.visitor_density),
        "counts.pois": artifact.counts.pois,
        "counts.by_poi": artifact.counts.by_poi,
        "counts.by_time_bin": artifact.counts.by_time_bin,
        "counts.pooled": artifact.counts.pooled,
        "priors.popularity": artifact.priors.popularity,
        "priors.time_ratio": artifact.priors.time_ratio,
        "priors.log_time_ratio": artifact.priors.log_time_ratio,
        "priors.profile_row": artifact.priors.profile_row,
        "priors.bias_m": artifact.priors.bias_m,
        "lookups.profiles": artifact.profiles,
        "lookups.log_kde": artifact.log_kde,
    }
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def decode_tables(
    tensors: Tensors, category_sets: pl.DataFrame, h3_resolution: int, h3_radius_m: float
) -> DecodedTables:
    """Invert `encode_tables` and `encode_category_sets`. The manifest stores `h3_resolution` and `h3_radius_m`."""
    return DecodedTables(
        catalogue=_decode_catalogue(tensors, category_sets),
        cell_index=_decode_index("index", tensors, h3_resolution, h3_radius_m),
        counts=VisitCounts(
            pois=tensors["counts.pois"],
            by_poi=tensors["counts.by_poi"],
            by_time_bin=tensors["counts.by_time_bin"],
            pooled=tensors["counts.pooled"],
        ),
        positions=_decode_positions(tensors),
        visitor_density=_decode_visitor_density(tensors),
        priors=PoiPriors(
            popularity=tensors["priors.popularity"],
            time_ratio=tensors["priors.time_ratio"],
            log_time_ratio=tensors["priors.log_time_ratio"],
            profile_row=tensors["priors.profile_row"],
            bias_m=tensors["priors.bias_m"],
        ),
        profiles=tensors["lookups.profiles"],
        log_kde=tensors["lookups.log_kde"],
    )


def encode_category_sets(catalogue: Catalogue) -> pl.DataFrame:
    return pl.DataFrame({CATEGORIES_COLUMN: catalogue.category_sets, CLASS_COLUMN: catalogue.classes})


def encode_ledger(ledger: Ledger) -> Tensors:
    """The manifest stores `ledger.key_id`."""
    return {
        "stays": ledger.stays,
        "migrated_stays": ledger.migrated_stays,
        "visitors": ledger.visitors,
        "visitor_weights": ledger.visitor_weights,
        "visitor_stay_counts": ledger.visitor_stay_counts,
        "removed_poi_keys": ledger.removed_poi_keys,
    }


def decode_ledger(tensors: Tensors, key_id: str | None) -> Ledger:
    return Ledger(
        key_id=key_id,
        stays=tensors["stays"],
        migrated_stays=tensors["migrated_stays"],
        visitors=tensors["visitors"],
        visitor_weights=tensors["visitor_weights"],
        visitor_stay_counts=tensors["visitor_stay_counts"],
        removed_poi_keys=tensors["removed_poi_keys"],
    )


def _encode_catalogue(catalogue: Catalogue) -> Tensors:
    pois = catalogue.arrays
    tensors = {
        "places.detail": encode_structs(pois.detail),
        "places.by_key": pois.by_key,
        "places.traits": encode_structs(pois.traits),
        **encode_shapes("shapes", pois.shapes),
        **encode_opening_hours(pois.hours),
        **encode_strings("ids", catalogue.ids),
        **encode_strings("names", catalogue.names),
        **encode_strings("brands", catalogue.brands),
    }
    if catalogue.land_cover is not None:
        tensors |= _encode_land_cover(catalogue.land_cover)
    return tensors


def _decode_catalogue(tensors: Tensors, category_sets: pl.DataFrame) -> Catalogue:
    return Catalogue(
        arrays=PoiArrays(
            shapes=_decode_shapes("shapes", tensors),
            detail=decode_structs(tensors["places.detail"], DETAIL),
            by_key=tensors["places.by_key"],
            traits=decode_structs(tensors["places.traits"], TRAITS),
            hours=_decode_opening_hours(tensors),
        ),
        ids=_decode_strings("ids", tensors),
        names=_decode_strings("names", tensors),
        brands=_decode_strings("brands", tensors),
        category_sets=category_sets[CATEGORIES_COLUMN],
        classes=category_sets[CLASS_COLUMN],
        land_cover=_decode_land_cover(tensors) if "ground.cover" in tensors else None,
    )


def _encode_land_cover(land_cover: LandCover) -> Tensors:
    return {
        "ground.cover": land_cover.cover_type,
        "ground.resolution": np.array([land_cover.index.resolution]),
        **encode_shapes("ground_shapes", land_cover.shapes),
        **_encode_index("ground_index", land_cover.index),
    }


def _decode_land_cover(tensors: Tensors) -> LandCover:
    return LandCover(
        shapes=_decode_shapes("ground_shapes", tensors),
        cover_type=tensors["ground.cover"],
        index=_decode_index("ground_index", tensors, int(tensors["ground.resolution"][0]), LAND_COVER_RADIUS_M),
    )


def _encode_positions(positions: VisitorPositions) -> Tensors:
    if not len(positions):
        return {}
    return {
        "positions.poi": positions.poi,
        "positions.lat_e7": positions.lat_e7,
        "positions.lon_e7": positions.lon_e7,
        "positions.weight": positions.weight,
    }


def _decode_positions(tensors: Tensors) -> VisitorPositions:
    if "positions.poi" not in tensors:
        return VisitorPositions.create_empty()
    return VisitorPositions(
        poi=tensors["positions.poi"],
        lat_e7=tensors["positions.lat_e7"],
        lon_e7=tensors["positions.lon_e7"],
        weight=tensors["positions.weight"],
    )


def _encode_visitor_density(density: VisitorDensity | None) -> Tensors:
    if density is None:
        return {}
    patches = density.patches
    return {
        "patches.poi": patches.poi,
        "patches.starts": patches.starts,
        "patches.east_m": patches.east_m,
        "patches.north_m": patches.north_m,
        "patches.weight": patches.weight,
        **encode_shapes("patch_shapes", patches.shapes),
        **_encode_index("patch_index", density.index),
        "patch_index.resolution": np.array([density.index.resolution]),
        "visitors.catalogue_share": density.catalogue_share,
        "visitors.kernel_weights": density.kernel_weights,
    }


def _decode_visitor_density(tensors: Tensors) -> VisitorDensity | None:
    if "patches.poi" not in tensors:
        return None
    return VisitorDensity(
        patches=Patches(
            shapes=_decode_shapes("patch_shapes", tensors),
            poi=tensors["patches.poi"],
            starts=tensors["patches.starts"],
            east_m=tensors["patches.east_m"],
            north_m=tensors["patches.north_m"],
            weight=tensors["patches.weight"],
        ),
        index=_decode_index("patch_index", tensors, int(tensors["patch_index.resolution"][0]), KERNEL_RADIUS_M),
        catalogue_share=tensors["visitors.catalogue_share"],
        kernel_weights=tensors["visitors.kernel_weights"],
    )


def encode_shapes(prefix: str, shapes: Shapes) -> Tensors:
    return {
        f"{prefix}.point_cm": shapes.point_cm,
        f"{prefix}.outline": shapes.outline_index,
        f"{prefix}.outlines": encode_structs(shapes.outlines),
        f"{prefix}.edges_m": shapes.edges_m,
    }


def _decode_shapes(prefix: str, tensors: Tensors) -> Shapes:
    return Shapes(
        point_cm=tensors[f"{prefix}.point_cm"],
        outline_index=tensors[f"{prefix}.outline"],
        outlines=decode_structs(tensors[f"{prefix}.outlines"], OUTLINE),
        edges_m=tensors[f"{prefix}.edges_m"],
    ).pad_edges()


def _encode_index(prefix: str, index: CellIndex) -> Tensors:
    return {f"{prefix}.cells": index.cells, f"{prefix}.starts": index.starts, f"{prefix}.members": index.members}


def _decode_index(prefix: str, tensors: Tensors, resolution: int, radius_m: float) -> CellIndex:
    return CellIndex(
        resolution=resolution,
        indexed_radius_m=radius_m,
        cells=tensors[f"{prefix}.cells"],
        starts=tensors[f"{prefix}.starts"],
        members=tensors[f"{prefix}.members"],
    )


def encode_opening_hours(hours: OpeningHoursTable) -> Tensors:
    return {"hours.week": hours.week_index, "hours.closed": hours.closed_bits}


def _decode_opening_hours(tensors: Tensors) -> OpeningHoursTable:
    return OpeningHoursTable(week_index=tensors["hours.week"], closed_bits=tensors["hours.closed"])


def encode_strings(prefix: str, strings: StringArray) -> Tensors:
    return {f"{prefix}.utf8": strings.utf8, f"{prefix}.starts": strings.starts}


def _decode_strings(prefix: str, tensors: Tensors) -> StringArray:
    return StringArray(utf8=tensors[f"{prefix}.utf8"], starts=tensors[f"{prefix}.starts"])


def encode_structs(structs: Structs) -> Array:
    """View `structs` as int64, since safetensors has no structured dtypes. Their field names are not stored."""
    return structs.view("<i8")


def decode_structs(tensor: Array, dtype: np.dtype[np.void]) -> Structs:
    return tensor.reshape(-1).view(dtype)
