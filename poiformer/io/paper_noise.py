"""Gives NUMOSIM's stays, which have only their true POI, a position as in section 4.1.2 of the POIFormer paper."""

import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import Catalogue
from poiformer.geo.coordinates import to_lat_lon
from poiformer.ingest.batch_validator import BatchValidator, ValidatedBatch
from poiformer.ingest.event_validation import ValidationContext, validate_events
from poiformer.ingest.raw_batch import RawBatch
from poiformer.schema.fields import Field, FieldType
from poiformer.schema.keys import hash_id
from poiformer.schema.stays import EVENT_FIELDS

PAPER_NOISE_FIELDS = {
    **{name: field for name, field in EVENT_FIELDS.items() if name not in ("lat", "lon", "geometry")},
    "confirmed_poi_id": Field(FieldType.ID, ("poi_id",), required=True),
}
_SIGMAS_DEGREES = (0.0002, 0.0001, 0.00005)


def validate_with_paper_noise(batch: RawBatch, context: ValidationContext, catalogue: Catalogue) -> ValidatedBatch:
    """Validate `batch` with each stay at the position of its true POI, and then add noise to that position.

    The noise is seeded by `user_id` and the arrival, so a stay gets the same position in every run.
    """
    validator = BatchValidator(batch)
    is_stay = validator.has_value("arrival")
    poi_ids = validator.convert_ids("confirmed_poi_id").fill_null("")
    poi_indexes = catalogue.find_ids(poi_ids.to_list())
    validator.reject(
        is_stay & (poi_indexes < 0),
        "unknown_poi",
        lambda index: f"poi_id {poi_ids[index]!r:.60} is not in the catalogue",
    )
    batch.errors = validator.finish({}).errors
    for name, degrees in zip(("lat", "lon"), to_lat_lon(catalogue.get_xyz_m(np.maximum(poi_indexes, 0))), strict=True):
        batch.columns[name] = pl.Series(np.where(is_stay, degrees, np.nan), nan_to_null=True)

    validated = validate_events(batch, context)
    columns = validated.columns
    noise_degrees = np.zeros((2, len(validated.indexes)))
    for index, (user_id, arrival_ms) in enumerate(zip(columns["user_id"], columns["arrival_ms"], strict=True)):
        rng = np.random.default_rng(hash_id(f"{user_id} {arrival_ms}"))
        noise_degrees[:, index] = rng.normal(0, _SIGMAS_DEGREES[rng.integers(3)], 2)
    columns["lat"] += pl.Series(noise_degrees[0])
    columns["lon"] += pl.Series(noise_degrees[1])
    return validated
