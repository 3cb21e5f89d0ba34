"""The positions of each POI's labelled stays, as weighted points. A refresh adds to and subtracts from them.

A point has no user, time or order. The stays of one visitor at a POI share a weight of 1.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from poiformer.catalogue.catalogue import Catalogue
from poiformer.geo.coordinates import to_xyz_m
from poiformer.priors.counts import is_below_min_visitors
from poiformer.schema.pois import MAX_RADIUS_M
from poiformer.utils.arrays import Floats, Ints, Structs

MAX_POINTS_PER_POI = 256
_GRID_E7 = 20  # about 0.2 m; Wi-Fi positions repeat exactly, so a coarser grid costs accuracy
_MIN_WEIGHT = 1e-4  # a smaller remainder of a subtraction is a rounding error
_KEY_COLUMNS = ("poi", "lat_e7", "lon_e7")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class VisitorPositions:
    """Distinct points, sorted by POI. All arrays have the shape (points,)."""

    poi: Ints
    lat_e7: Ints
    lon_e7: Ints
    weight: Floats

    @classmethod
    def create_empty(cls) -> Self:
        return cls(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32))

    @classmethod
    def from_stays(cls, catalogue: Catalogue, rows: Structs, user_index: Ints, labels: Ints) -> Self:
        """Collect the `rows` whose entry in `labels` is a POI index. One beyond MAX_RADIUS_M of that POI is ignored."""
        stays = np.flatnonzero(labels >= 0)
        xyz_m = to_xyz_m(rows["lat_e7"][stays] / 1e7, rows["lon_e7"][stays] / 1e7)
        stays = stays[np.linalg.norm(xyz_m - catalogue.get_xyz_m(labels[stays]), axis=1) <= MAX_RADIUS_M]
        points = pl.DataFrame(
            {"poi": labels[stays], "user": user_index[stays]}
            | {name: np.rint(rows[name][stays] / _GRID_E7) * _GRID_E7 for name in ("lat_e7", "lon_e7")}
        )
        return cls._from_frame(points.with_columns(weight=1 / pl.len().over("poi", "user")))

    @classmethod
    def _from_frame(cls, points: pl.DataFrame) -> Self:
        """Sum the weights of equal points, and drop those whose sum is not positive."""
        sums = (
            points.with_columns(pl.col(_KEY_COLUMNS).cast(pl.Int32), pl.col("weight").cast(pl.Float64))
            .group_by(_KEY_COLUMNS)
            .agg(pl.col("weight").sum().cast(pl.Float32))
            .filter(pl.col("weight") > _MIN_WEIGHT)
            .sort(_KEY_COLUMNS)
        )
        return cls(*(column.to_numpy(writable=True) for column in sums))

    def _to_frame(self, sign: int = 1) -> pl.DataFrame:
        return pl.DataFrame(vars(self) | {"weight": sign * self.weight})

    def __len__(self) -> int:
        return len(self.poi)

    def __add__(self, other: Self) -> Self:
        return self._from_frame(pl.concat([self._to_frame(), other._to_frame()]))

    def __sub__(self, other: Self) -> Self:
        """Subtract point by point, clipping at 0."""
        return self._from_frame(pl.concat([self._to_frame(), other._to_frame(-1)]))

    def select(self, selector: Ints) -> Self:
        return type(self)(self.poi[selector], self.lat_e7[selector], self.lon_e7[selector], self.weight[selector])

    def get_xyz_m(self) -> Floats:
        return to_xyz_m(self.lat_e7 / 1e7, self.lon_e7 / 1e7)

    def suppress_small_counts(self) -> Self:
        """Drop the points of each POI that has fewer than MIN_VISITORS."""
        return self.select(np.flatnonzero(~is_below_min_visitors(np.bincount(self.poi, self.weight)[self.poi])))

    def to_storable(self) -> Self:
        """Return what a model may store: at most MAX_POINTS_PER_POI points of each POI with enough visitors."""
        return self.suppress_small_counts()._limit_points_per_poi()

    def _limit_points_per_poi(self) -> Self:
        """Choose each POI's points by priority sampling (Duffield et al., 2007).

        The random number is a hash of the position, so the choice is repeatable. The weights are not rescaled, so that
        a later subtraction removes a point completely.
        """
        keys = self.lat_e7.astype(np.uint64) * _HASH_MULTIPLIER + self.lon_e7.astype(np.uint64)
        order = np.lexsort((keys * _HASH_MULTIPLIER / self.weight, self.poi))
        rank = np.arange(len(self)) - self.poi.searchsorted(self.poi)
        return self.select(np.sort(order[rank < MAX_POINTS_PER_POI]))

    def replace_contribution(self, old: Self, new: Self) -> Self:
        """Return these stored points after a refresh whose stays had the points `old`, and now have `new`.

        Points are added only for a POI that has enough visitors in `new` itself, but they are always removed.
        """
        # An earlier refresh stored the points of `old` only if their POI had enough visitors then.
        small_old = old - old.suppress_small_counts()
        stored_old = old - (small_old - self)
        added = new.suppress_small_counts() - stored_old
        removed = old - new
        points = self - removed + added
        # Only a removal can leave too few visitors. The weights of a POI with limited points understate their number.
        is_retained = ~np.isin(points.poi, removed.poi) | np.isin(points.poi, points.suppress_small_counts().poi)
        return points.select(np.flatnonzero(is_retained))._limit_points_per_poi()

    def reindex_pois(self, new_index: Ints) -> Self:
        """Return the points for another catalogue, in which POI `i` has the index `new_index[i]`, or -1 to drop it."""
        points = self._to_frame().with_columns(poi=new_index[self.poi])
        return self._from_frame(points.filter(pl.col("poi") >= 0))
