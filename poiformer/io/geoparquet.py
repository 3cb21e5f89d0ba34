"""The GeoParquet reader. It converts the geometry column that the metadata name to WKB in WGS84."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import shapely

from poiformer.errors import InvalidInputError
from poiformer.io.reprojection import create_transform, encode_geometries, reproject_wkb


@dataclass(frozen=True)
class GeoParquet:
    """The geometry metadata of one file."""

    geometry_column: str
    encoding: str  # "WKB", or a GeoArrow geometry type such as "polygon"
    crs: Any  # PROJJSON or a name; None means WGS84 or unspecified
    has_native_type: bool  # whether it uses the logical types of GeoParquet 2, which Polars cannot read

    @classmethod
    def from_footer(cls, footer: Any) -> Self | None:
        """Parse the PyArrow FileMetaData `footer`. Return None if the file has no geometry column."""
        logical_types = {column.name: msgspec.json.decode(column.logical_type.to_json()) for column in footer.schema}
        native_columns = [
            name for name, logical in logical_types.items() if logical["Type"] in ("Geometry", "Geography")
        ]
        try:
            if encoded_metadata := (footer.metadata or {}).get(b"geo"):
                metadata = msgspec.json.decode(encoded_metadata)
                column = metadata["primary_column"]
                column_metadata = metadata["columns"][column]
                if column in footer.schema.to_arrow_schema().names:  # the metadata remain after a column is dropped
                    return cls(column, column_metadata["encoding"], column_metadata.get("crs"), bool(native_columns))
        except msgspec.DecodeError, KeyError, TypeError:
            raise InvalidInputError("its GeoParquet metadata (the footer key 'geo') are malformed") from None
        if not native_columns:
            return None
        crs = logical_types[native_columns[0]].get("crs") or None
        return cls(native_columns[0], "WKB", crs, True)

    def convert_geometry(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        """Add the column `geometry`, as WKB in WGS84, to the file's rows in `frame`."""
        to_wgs84 = create_transform(self.crs)
        column = pl.col(self.geometry_column).ext.storage()
        if self.encoding == "WKB" and not to_wgs84:
            return frame.with_columns(geometry=column)
        column = column.map_batches(partial(self._convert_to_wkb, to_wgs84), pl.Binary, is_elementwise=True)
        frame = frame.with_columns(geometry=column)
        return frame if self.geometry_column == "geometry" else frame.drop(self.geometry_column)

    def _convert_to_wkb(self, to_wgs84: Any, column: pl.Series) -> pl.Series:
        if self.encoding == "WKB":
            return reproject_wkb(column, to_wgs84)
        return encode_geometries(self._decode_geoarrow(column.rechunk().to_arrow()), to_wgs84)

    def _decode_geoarrow(self, column: Any) -> Any:
        """Return an array of Shapely geometries, with None for each null in `column`."""
        values = column
        offsets: list[Any] = []  # innermost list level first
        while not pa.types.is_struct(values.type):
            offsets.insert(0, values.offsets.to_numpy())
            values = values.values
        coordinates = np.column_stack([values.field(axis).to_numpy(zero_copy_only=False) for axis in "xy"])
        geometry_type = shapely.GeometryType[self.encoding.upper()]
        geometries = shapely.from_ragged_array(geometry_type, coordinates, offsets or None)
        return np.where(column.is_valid().to_numpy(zero_copy_only=False), geometries, None)
