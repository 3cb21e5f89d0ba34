"""Converts Google Timeline to pings or to stays.

There are four layouts: Takeout's Records.json and Semantic Location History, and the exports of Android
(Timeline.json) and of iOS (location-history.json).
"""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from poiformer.errors import InvalidRecordError
from poiformer.ingest.field_mapping import FieldMap
from poiformer.ingest.raw_batch import RawBatch, RawValues
from poiformer.utils.arrays import Ints

TIMELINE_KEY_PATTERN = re.compile(
    rb'"(semanticSegments|rawSignals|timelineObjects|latitudeE7|topCandidate|timelinePath)"\s*:'
)
# A visit has the position of the place that Google chose, so measured fixes must outweigh it.
_VISIT_ACCURACY_M = 100

type _Row = tuple[Any, Any, Any, Any]  # lat and lon, then the arrival and departure, or the time and accuracy_m


def convert_timeline(
    records: list[dict[str, Any]], errors: dict[int, InvalidRecordError], row_numbers: Ints, field_map: FieldMap
) -> RawBatch:
    """Return the visits among `records` if `field_map` is that of stays, and otherwise all positions with a time."""
    is_stays = "arrival" in field_map.fields
    extract_rows = _extract_stays if is_stays else _extract_pings
    rows: list[_Row] = []
    row_counts = []
    row_errors = {}
    for index, record in enumerate(records):
        try:
            record_rows = list(extract_rows(record))
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            message = f"the record does not have the layout of Google Timeline ({type(error).__name__})"
            errors[index] = InvalidRecordError("bad_json", message)
        if index in errors:
            row_errors[len(rows)] = errors[index]
            record_rows = [(None, None, None, None)]
        rows += record_rows
        row_counts.append(len(record_rows))
    names = ("lat", "lon", "arrival", "departure") if is_stays else ("lat", "lon", "time", "accuracy_m")
    columns: dict[str, RawValues] = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    return RawBatch(np.repeat(row_numbers, row_counts), columns, row_errors, row_counts.count(0), is_personal=True)


def _extract_stays(record: dict[str, Any]) -> Iterator[_Row]:
    if visit := record.get("placeVisit"):
        position = _parse_position(visit.get("location"))
        if position[0] is None:
            position = _convert_e7(visit.get("centerLatE7"), visit.get("centerLngE7"))
        yield *position, *_get_time_span(visit)
    # A visit at a higher level is part of another one, such as a shop in a mall.
    elif (visit := record.get("visit")) and not int(visit.get("hierarchyLevel", 0)):
        yield *_parse_position(visit.get("topCandidate", {}).get("placeLocation")), *_get_time_span(record)


def _extract_pings(record: dict[str, Any]) -> Iterator[_Row]:
    if "latitudeE7" in record:
        yield *_convert_e7(record["latitudeE7"], record.get("longitudeE7")), _get_time(record), record.get("accuracy")
        return
    if signal := record.get("position"):
        yield *_parse_position(signal), _get_time(signal), signal.get("accuracyMeters")
    for point in record.get("timelinePath", ()):
        time = point.get("time") or datetime.fromisoformat(record["startTime"]) + timedelta(
            minutes=float(point["durationMinutesOffsetFromStartTime"])
        )
        yield *_parse_position(point["point"]), time, None
    for lat, lon, *times in _extract_stays(record):
        yield from ((lat, lon, time, _VISIT_ACCURACY_M) for time in times)
    if type(trip := record.get("activitySegment") or record.get("activity")) is dict:
        for name, time in zip(("start", "end"), _get_time_span(trip if "duration" in trip else record), strict=True):
            lat, lon = _parse_position(trip.get(name) or trip.get(f"{name}Location"))
            if lat is not None:
                yield lat, lon, time, None
        for point in trip.get("simplifiedRawPath", {}).get("points", ()):
            yield *_convert_e7(point["latE7"], point["lngE7"]), _get_time(point), point.get("accuracyMeters")


def _get_time(record: dict[str, Any], key: str = "timestamp") -> Any:
    return record.get(key) or record.get(f"{key}Ms")


def _get_time_span(record: dict[str, Any]) -> tuple[Any, Any]:
    if duration := record.get("duration"):
        return _get_time(duration, "startTimestamp"), _get_time(duration, "endTimestamp")
    return record.get("startTime"), record.get("endTime")


def _parse_position(value: Any) -> tuple[Any, Any]:
    """Parse "geo:60.1,24.9", "60.1°, 24.9°", an object with such a string, or one with degrees times 1e7."""
    if isinstance(value, dict):
        if "latitudeE7" in value:
            return _convert_e7(value["latitudeE7"], value.get("longitudeE7"))
        value = value.get("latLng") or value.get("LatLng")
    if value is None:
        return None, None
    lat, lon = value.removeprefix("geo:").replace("°", "").split(",")
    return lat.strip(), lon.strip()


def _convert_e7(lat_e7: Any, lon_e7: Any) -> tuple[float | None, float | None]:
    """Convert degrees times 1e7 to degrees. Some exports have negative coordinates as unsigned 32-bit integers."""
    if lat_e7 is None or lon_e7 is None:
        return None, None
    lat, lon = ((value - 2**32 if value >= 2**31 else value) / 1e7 for value in (float(lat_e7), float(lon_e7)))
    return lat, lon
