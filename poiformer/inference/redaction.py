"""Decides which stays are withheld, and removes withheld POIs from a ranking without leaving evidence of them."""

from collections.abc import Sequence

import numpy as np

from poiformer.catalogue.redaction import find_withheld_pois
from poiformer.features.nearest import find_nearest_pois
from poiformer.features.windows import Windows
from poiformer.geo.coordinates import to_lat_lon, to_xyz_m, translate_points
from poiformer.inference.predictor import Predictor
from poiformer.inference.ranking import NO_POI_INDEX, Ranking
from poiformer.inference.spots import AT_NO_POI, AT_OTHER_POI, AT_WITHHELD_POI, summarize_spots
from poiformer.schema.row_layout import get_lat_lon, set_positions
from poiformer.utils.arrays import Bools, Floats, Ints

_CENTRE_NOISE_RADII = 1.0  # how far a mean position may lie from a withheld POI, in 68% radii of the noise
_MIN_SPOT_STAY_COUNT = 2
_MIN_SPOT_DWELL_SHARE = 0.5
# A visit with a role says that the user lives or works at that spot, so less evidence suffices to withhold it.
_MIN_ROLE_DWELL_SHARE = 0.25
_MIN_ROLE_PROBABILITY = 0.05


class Redactor:
    """Applies --redact with `terms` to the predictions of one model."""

    def __init__(self, predictor: Predictor, terms: Sequence[str]) -> None:
        self._catalogue = predictor.artifact.catalogue
        self._index = predictor.artifact.index
        self._noise = predictor.featurizer.noise
        self.withheld = find_withheld_pois(self._catalogue, terms)

    def is_withheld(self, pois: Ints) -> Bools:
        """Return for each POI index whether it is withheld. NO_POI_INDEX is not."""
        is_withheld: Bools = (pois >= 0) & self.withheld.is_withheld[pois]
        return is_withheld

    def find_revealing_stays(self, windows: Windows, ranking: Ranking, has_role: Bools) -> Bools:
        """Return for each target whether its position or its predicted POI would locate a withheld place.

        `ranking` is the model's, before confirmations. Other stays count by their initial or confirmed POI.
        """
        withheld_probability = (ranking.probabilities * self.is_withheld(ranking.pois)).sum(axis=1)
        row_pois = self._catalogue.find_keys(windows.rows["poi_key"])
        row_kinds = np.select([row_pois < 0, self.is_withheld(row_pois)], [AT_NO_POI, AT_WITHHELD_POI], AT_OTHER_POI)
        stay_count, dwell_share = self._measure_withheld_time(windows, row_kinds)
        is_revealing: Bools = (
            (withheld_probability >= ranking.get_predictions()[1])
            | self.withheld.footprints.contains_positions(*get_lat_lon(windows.rows[windows.target]))
            | ((stay_count >= _MIN_SPOT_STAY_COUNT) & (dwell_share >= _MIN_SPOT_DWELL_SHARE))
            | (has_role & ((dwell_share >= _MIN_ROLE_DWELL_SHARE) | (withheld_probability >= _MIN_ROLE_PROBABILITY)))
        )
        return is_revealing

    def find_adjacent_stays(self, windows: Windows, is_withheld_row: Bools) -> Bools:
        """Return for each target whether the rows marked in `is_withheld_row` are a large part of its spot."""
        row_kinds = np.where(is_withheld_row, AT_WITHHELD_POI, AT_OTHER_POI)
        stay_count, dwell_share = self._measure_withheld_time(windows, row_kinds)
        return (stay_count >= _MIN_SPOT_STAY_COUNT) & (dwell_share >= _MIN_ROLE_DWELL_SHARE)

    def _measure_withheld_time(self, windows: Windows, row_kinds: Ints) -> tuple[Ints, Floats]:
        """Return the number of withheld stays at each target's spot, and their share of the dwell there.

        An initial POI is assigned from one stay alone, so many long stays have none although the model attributes them
        to a workplace. The stays at no POI therefore count as withheld if their mean position is at a withheld place.
        """
        summary = summarize_spots(windows, row_kinds, self._noise)
        centres = windows.rows[windows.target]
        set_positions(centres, *to_lat_lon(translate_points(to_xyz_m(*get_lat_lon(centres)), summary.no_poi_offset_m)))
        nearest_pois, _ = find_nearest_pois(
            self._catalogue, self._index, centres, _CENTRE_NOISE_RADII * self._noise.typical_radius_m, 1
        )
        is_withheld_kind = np.zeros(summary.dwell_h.shape, bool)
        is_withheld_kind[:, AT_WITHHELD_POI] = True
        is_withheld_kind[:, AT_NO_POI] = self.is_withheld(nearest_pois[:, 0])
        is_withheld_kind[:, AT_NO_POI] |= self.withheld.footprints.contains_positions(*get_lat_lon(centres))
        dwell_share = summary.dwell_h.sum(axis=1, where=is_withheld_kind) / summary.dwell_h.sum(axis=1)
        return summary.stay_counts.sum(axis=1, where=is_withheld_kind), dwell_share

    def redact_ranking(self, ranking: Ranking, is_revealing: Bools) -> tuple[Ranking, Bools]:
        """Return the ranking to publish, and a mask of the stays whose POI is withheld or that `is_revealing` marks.

        Those stays get a `no_poi_probability` of 1. So do the stays that are predicted at no POI, so that the two are
        indistinguishable. In the other stays the withheld candidates are removed and the rest are renormalized, since
        a deficit in the sum would reveal them.
        """
        is_withheld_poi = self.is_withheld(ranking.pois)
        is_at_poi = ranking.get_predictions()[0] >= 0
        is_withheld_stay = is_at_poi & (is_withheld_poi[:, 0] | is_revealing)
        has_published_poi = is_at_poi & ~is_withheld_stay
        is_published = (ranking.pois >= 0) & ~is_withheld_poi & has_published_poi[:, None]
        normalizer = np.where(has_published_poi, 1 - (ranking.probabilities * is_withheld_poi).sum(axis=1), 1)
        order = np.argsort(~is_published, axis=1, kind="stable")
        pois = np.take_along_axis(np.where(is_published, ranking.pois, NO_POI_INDEX), order, 1)
        probabilities = np.take_along_axis(ranking.probabilities * is_published / normalizer[:, None], order, 1)
        no_poi_probability = np.where(has_published_poi, ranking.no_poi_probability / normalizer, 1)
        return Ranking(pois, probabilities, no_poi_probability, ranking.routines), is_withheld_stay
