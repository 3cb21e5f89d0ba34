"""The land cover around a stay (houses, other buildings, streets), and its effect on the prior of no POI."""

import numpy as np

from poiformer.catalogue.land_cover import LAND_COVER_RADIUS_M, CoverType, LandCover
from poiformer.geo.shapes import Shapes, compute_extent
from poiformer.geo.spatial_index import RadiusSearch, find_shapes_in_radius
from poiformer.priors.default_priors import STREET_SHARE_BY_DWELL_CLASS
from poiformer.priors.observation import NoiseParams, compute_likelihood, get_noise_scale
from poiformer.priors.time_prior import PERIOD_COUNT, get_time_bin
from poiformer.schema.row_layout import get_lat_lon
from poiformer.utils.arrays import Floats, Ints, Structs
from poiformer.utils.jit import kernel

# The shares of a typical town's area.
_TYPICAL_BUILDING_SHARE = 0.2
_TYPICAL_STREET_SHARE = 0.12
_OTHER_BUILDING_WEIGHT = 0.5  # stays at no POI per m² of another building, relative to a house
_UNIFORM_SHARE = 0.2  # of the stays at no POI, independent of land cover: maps have gaps, and some stays are outdoors


def compute_cover_shares(land_cover: LandCover | None, noise: NoiseParams, rows: Structs) -> Floats:
    """Return the share of each CoverType around each stay, weighted by the noise density: (stays, len(CoverType)).

    All shares are 0 if `land_cover` is None.
    """
    shares = np.zeros((len(rows), len(CoverType)))
    if land_cover is not None:
        search = land_cover.index.prepare_search(*get_lat_lon(rows), np.full(len(rows), LAND_COVER_RADIUS_M))
        _accumulate_shares(
            land_cover.shapes, land_cover.cover_type, search, noise, get_noise_scale(noise, rows), shares
        )
    return np.minimum(shares, 1)


@kernel
def _accumulate_shares(
    shapes: Shapes, cover_types: Ints, search: RadiusSearch, noise: NoiseParams, noise_scales: Floats, shares: Floats
) -> None:
    for stay_index in range(len(shares)):
        for i in range(find_shapes_in_radius(shapes, search, stay_index)):
            extent = compute_extent(shapes, search.matches[i])
            likelihood = compute_likelihood(noise, search.match_distances_m[i], extent, noise_scales[stay_index])
            shares[stay_index, cover_types[search.matches[i]]] += extent.area_m2 * likelihood


def compute_land_cover_ratio(
    land_cover: LandCover | None, cover_shares: Floats, noise: NoiseParams, rows: Structs
) -> Floats:
    """Return the density of uncatalogued places at each stay relative to the average, or 1 if `land_cover` is None.

    `cover_shares` is the result of `compute_cover_shares`.
    """
    if land_cover is None:
        return np.ones(len(rows))
    street_prior = STREET_SHARE_BY_DWELL_CLASS[get_time_bin(rows, noise.uses_dwell) // PERIOD_COUNT]
    indoor_share = cover_shares[:, CoverType.HOUSE] + _OTHER_BUILDING_WEIGHT * cover_shares[:, CoverType.BUILDING]
    indoor_ratio = indoor_share / _TYPICAL_BUILDING_SHARE
    ratio = street_prior * cover_shares[:, CoverType.STREET] / _TYPICAL_STREET_SHARE + (1 - street_prior) * indoor_ratio
    smoothed: Floats = _UNIFORM_SHARE + (1 - _UNIFORM_SHARE) * ratio
    return smoothed
