"""Equation 6 of the paper, built from stock torch and scikit-learn classes, and applied to one stay at a time.

The transformer is untrained, because only its cost is measured.
"""

from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.neighbors import KernelDensity
from torch import nn

from benchmarks.peers.job import History, NearestPoiJob, Record

_HIDDEN_SIZE = 64
_CONTEXT_STAYS = 21
_CANDIDATE_RADIUS_M = 50
_BANDWIDTH_M = 500
_BANDWIDTH_HOURS = 1.5


class PaperModelJob(NearestPoiJob):
    def __init__(self, city_directory: Path) -> None:
        super().__init__(city_directory)
        torch.set_num_threads(1)
        categories = pl.read_parquet(city_directory / "pois.parquet").select("categories", confirmed_poi_id="poi_id")
        visits = pl.read_parquet(city_directory / "train.parquet").join(categories, on="confirmed_poi_id")
        self._kdes = {
            category: KernelDensity(rtol=1e-3).fit(
                [self._to_kde_point(visit, visit["arrival"]) for visit in category_visits.iter_rows(named=True)]
            )
            for (category,), category_visits in visits.explode("categories").group_by("categories")
        }
        self._category_indices = {category: index for index, category in enumerate(self._kdes)}
        layer = nn.TransformerEncoderLayer(_HIDDEN_SIZE, 4, 2 * _HIDDEN_SIZE, batch_first=True)
        self._prior_network = nn.Sequential(
            nn.Linear(2, _HIDDEN_SIZE), nn.TransformerEncoder(layer, 2), nn.Linear(_HIDDEN_SIZE, len(self._kdes))
        ).eval()

    @torch.inference_mode()
    def select_poi(self, stay: Record, history: History) -> Record:
        poi_indices = self.tree.query_ball_point(self.project_to_metres(stay), _CANDIDATE_RADIUS_M)
        candidates = [self.pois[index] for index in poi_indices] or [super().select_poi(stay, history)]
        points = [self._to_kde_point(stay, datetime.fromisoformat(stay["arrival"]))]
        categories = {category for poi in candidates for category in poi["categories"]}
        log_densities = {category: self._kdes[category].score_samples(points)[0] for category in categories}
        positions = [entry[2:4] for entry in history] + [[stay["lat"], stay["lon"]]]
        tokens = torch.zeros(1, _CONTEXT_STAYS, 2)
        tokens[0, : len(positions)] = torch.tensor(positions)
        for _ in ("provisional", "final"):  # one forward pass for each of poiformer's passes
            log_priors = self._prior_network(tokens)[0, len(history)].log_softmax(0).tolist()

        def score_poi(poi: Record) -> float:
            return sum(
                log_densities[category] + log_priors[self._category_indices[category]] for category in poi["categories"]
            )

        return max(candidates, key=score_poi)

    def _to_kde_point(self, stay: Record, arrival: datetime) -> np.ndarray:
        """Return the position and the hour of `stay`, in units of their bandwidths."""
        return np.array([*np.divide(self.project_to_metres(stay), _BANDWIDTH_M), arrival.hour / _BANDWIDTH_HOURS])
