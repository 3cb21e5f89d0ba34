"""The geographic area that a catalogue covers."""

from functools import cached_property
from typing import Any

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.geo.coordinates import to_xyz_m
from poiformer.geo.shapes import RADIUS_COLUMN
from poiformer.utils.arrays import Array, Bools, Floats, Ints

COVERAGE_RADIUS_M = 5000
_FINE_VOXEL_CM = 50_000  # one POI represents all POIs of its voxel, which keeps the k-d tree small
_COARSE_VOXEL_CM = 280_000  # any two points of such a voxel are within COVERAGE_RADIUS_M


class CoverageArea:
    """The positions that have a POI within about COVERAGE_RADIUS_M."""

    def __init__(self, catalogue: Catalogue) -> None:
        voxels = _compute_voxel_ids(catalogue.shapes.point_cm[:, :RADIUS_COLUMN], _FINE_VOXEL_CM)
        # POIs are sorted spatially, so dropping consecutive duplicates leaves little for `np.unique` to sort.
        run_starts = np.flatnonzero(np.diff(voxels, prepend=voxels[0] - 1))
        self._poi_xyz_m = catalogue.get_xyz_m(run_starts[np.unique(voxels[run_starts], return_index=True)[1]])
        self._coarse_voxels = np.unique(_compute_voxel_ids(100 * self._poi_xyz_m, _COARSE_VOXEL_CM))

    def contains_positions(self, lat: Floats, lon: Floats) -> Bools:
        xyz_m = to_xyz_m(lat, lon)
        is_inside = np.isin(_compute_voxel_ids(100 * xyz_m, _COARSE_VOXEL_CM), self._coarse_voxels)
        if not is_inside.all():
            distances_m, _ = self._tree.query(xyz_m[~is_inside], distance_upper_bound=COVERAGE_RADIUS_M)
            is_inside[~is_inside] = np.isfinite(distances_m)
        return is_inside

    def count_inside(self, lat: Floats, lon: Floats) -> int:
        return int(self.contains_positions(lat, lon).sum())

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree  # slow to import

        return KDTree(self._poi_xyz_m)


def _compute_voxel_ids(xyz_cm: Array, voxel_size_cm: int) -> Ints:
    x, y, z = (xyz_cm // voxel_size_cm).astype(np.int64).T
    voxel_ids: Ints = (x << 40) + (y << 20) + z
    return voxel_ids
