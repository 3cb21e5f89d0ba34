"""The learned baselines: a nearest-neighbour vote, and two from the paper, as their authors describe them."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from poiformer.evaluation.rules import rank_by_score
from poiformer.features.nearest import find_nearest_pois
from poiformer.features.slots import MAX_CANDIDATES
from poiformer.geo.coordinates import to_xyz_m
from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.inference.ranking import Ranking
from poiformer.model.artifact import ModelArtifact
from poiformer.priors.categories import get_category_sets
from poiformer.priors.local_time import get_dwell_ms, get_local_hour, get_local_weekday
from poiformer.priors.time_prior import compute_time_ratios, count_time_bins, get_time_bin
from poiformer.schema.row_layout import get_lat_lon
from poiformer.training.thread_limits import limit_openmp_threads, limit_torch_threads
from poiformer.utils.arrays import Bools, Floats, Ints

_MAX_TRAINING_STAYS = 80_000
_MAX_CATEGORY_CODE = 250  # scikit-learn allows 255 values of a categorical feature; rarer categories share this code
_LEAF_COUNT_GRID = (8, 31)
_L2_GRID = (1.0, 300.0)
_VOTER_COUNT = 15


def rank_by_nearest_labels(training: LabelledStays, stays: LabelledStays) -> Ranking:
    """Rank by the labels of each stay's _VOTER_COUNT nearest labelled `training` stays. The nearest breaks a tie."""
    from scipy.spatial import KDTree  # slow to import

    labelled = training[training.labels != UNLABELLED]
    ranks = np.arange(min(_VOTER_COUNT, len(labelled.labels)))
    _, neighbours = KDTree(to_xyz_m(*get_lat_lon(labelled.rows))).query(to_xyz_m(*get_lat_lon(stays.rows)), ranks + 1)
    labels = labelled.labels[neighbours]  # (stays, voters), nearest first
    is_same = labels[:, :, None] == labels[:, None]
    is_first = is_same.argmax(axis=2) == ranks
    votes = (is_same.sum(axis=2) - ranks / len(ranks)) * is_first
    ranking = rank_by_score(np.where(is_first, labels, -1), votes)
    is_no_poi = np.take_along_axis(labels, votes.argmax(axis=1)[:, None], axis=1)[:, 0] < 0
    return ranking._replace(no_poi_probability=is_no_poi.astype(float))


@limit_torch_threads()
def rank_with_nishida(artifact: ModelArtifact, training: LabelledStays, stays: LabelledStays) -> Ranking:
    """Fit a log-linear model after Nishida et al. (2014) on `training`, and rank the candidates of `stays`.

    Its terms are the distance and, for the POI's first category, the popularity, the time and dwell ratio, and the
    user's preference. The weights of the distance terms determine the width of the noise.
    """
    import torch  # takes seconds to import

    training_candidates = _Candidates.from_stays(artifact, training)
    poi_category = training_candidates.poi_category
    category_count = int(poi_category.max()) + 1
    has_poi = training.labels >= 0
    true_category = poi_category[training.labels[has_poi]]
    visit_counts = np.bincount(true_category, minlength=category_count) + 1
    log_popularity = np.log(visit_counts / (np.bincount(poi_category, minlength=category_count) + 1))
    time_counts = count_time_bins(true_category, training_candidates.time_bin[has_poi], category_count)
    log_time_ratio = np.log(compute_time_ratios(time_counts))
    pseudocounts = 20 * visit_counts / visit_counts.sum()  # smooth a user's preferences towards the population's
    noise_radius_m = artifact.settings.observation.noise.compute_radius_m(0.68)

    def compute_terms(candidates: _Candidates) -> torch.Tensor:
        """Return (stays, MAX_CANDIDATES, terms)."""
        distance = np.nan_to_num(candidates.distance_m, posinf=0) / noise_radius_m
        terms = [
            distance**2,
            distance,
            np.log(0.3 + distance),
            log_popularity[candidates.category],
            log_time_ratio[candidates.category, candidates.time_bin[:, None]],
            np.log1p(candidates.count_earlier_in_category() / pseudocounts[candidates.category]),
        ]
        return torch.from_numpy(np.stack(terms, axis=2)).float()

    is_sampled = training_candidates.sample_training_stays()
    inputs = compute_terms(training_candidates)[torch.from_numpy(is_sampled)]
    is_padding = torch.from_numpy(training_candidates.pois[is_sampled] < 0)
    targets = torch.from_numpy(training_candidates.is_true_poi[is_sampled].argmax(axis=1))
    weights = torch.zeros(inputs.shape[2], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=40, line_search_fn="strong_wolfe")

    def compute_loss_and_gradient() -> torch.Tensor:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy((inputs @ weights).masked_fill(is_padding, -1e4), targets)
        loss.backward()
        return loss

    optimizer.step(compute_loss_and_gradient)
    candidates = _Candidates.from_stays(artifact, stays)
    return rank_by_score(candidates.pois, (compute_terms(candidates) @ weights).detach().numpy())


def rank_with_boosted_trees(artifact: ModelArtifact, training: LabelledStays, stays: LabelledStays) -> Ranking:
    """Fit gradient-boosted trees on `training`, and rank the candidates of `stays`.

    This follows SafeGraph's method without its building polygons: the features are distance, category and time. The
    leaf count and the L2 regularization are selected on a fifth of the training users.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier  # takes seconds to import

    training_candidates = _Candidates.from_stays(artifact, training)
    inputs = _compute_tree_features(training_candidates)
    is_true_poi = training_candidates.is_true_poi
    is_sampled = training_candidates.sample_training_stays()
    is_validation = is_sampled & (training.user_index % 5 == 0)
    # Candidates beyond the distance of nearly all true POIs would only slow down the fit.
    max_distance_m = np.quantile(training_candidates.distance_m[is_true_poi], 0.9995)
    is_in_range = (training_candidates.pois >= 0) & (training_candidates.distance_m <= max_distance_m)

    def fit_trees(stay_mask: Bools, leaf_count: int, l2: float) -> HistGradientBoostingClassifier:
        trees = HistGradientBoostingClassifier(
            max_iter=150, max_leaf_nodes=leaf_count, l2_regularization=l2, categorical_features=[0], random_state=0
        )
        pair_mask = is_in_range & stay_mask[:, None]
        return trees.fit(inputs[pair_mask], is_true_poi[pair_mask])

    def rank_candidates(trees: HistGradientBoostingClassifier, features: Floats, pois: Ints) -> Ranking:
        scores = np.zeros(pois.shape)
        scores[pois >= 0] = trees.decision_function(features[pois >= 0])
        return rank_by_score(pois, scores)

    def compute_validation_accuracy(hyperparameters: tuple[int, float]) -> float:
        trees = fit_trees(is_sampled & ~is_validation, *hyperparameters)
        ranking = rank_candidates(trees, inputs[is_validation], training_candidates.pois[is_validation])
        return float(np.mean(ranking.pois[:, 0] == training.labels[is_validation]))

    grid = list(product(_LEAF_COUNT_GRID, _L2_GRID))
    can_tune = is_validation.any() and (is_sampled & ~is_validation).any()
    candidates = _Candidates.from_stays(artifact, stays)
    with limit_openmp_threads():
        hyperparameters = max(grid, key=compute_validation_accuracy) if can_tune else grid[0]
        trees = fit_trees(is_sampled, *hyperparameters)
        return rank_candidates(trees, _compute_tree_features(candidates), candidates.pois)


@dataclass(frozen=True)
class _Candidates:
    """The POIs nearest to each of `stays`."""

    stays: LabelledStays
    pois: Ints  # (stays, MAX_CANDIDATES), nearest first and padded with -1
    distance_m: Floats  # (stays, MAX_CANDIDATES)
    poi_category: Ints  # (POIs,) the first category of every POI in the catalogue, numbered from 1
    category: Ints  # (stays, MAX_CANDIDATES)
    time_bin: Ints  # (stays,)

    @classmethod
    def from_stays(cls, artifact: ModelArtifact, stays: LabelledStays) -> Self:
        radius_m = artifact.settings.observation.noise.compute_search_radius_m()
        pois, distance_m = find_nearest_pois(artifact.catalogue, artifact.index, stays.rows, radius_m, MAX_CANDIDATES)
        shares = artifact.build_categories().shares
        poi_category = shares.indices[shares.indptr[:-1]][get_category_sets(artifact.catalogue)].astype(np.int64)
        return cls(stays, pois, distance_m, poi_category, poi_category[pois], get_time_bin(stays.rows))

    @property
    def is_true_poi(self) -> Bools:
        """(stays, MAX_CANDIDATES)"""
        is_true_poi: Bools = (self.pois == self.stays.labels[:, None]) & (self.pois >= 0)
        return is_true_poi

    def sample_training_stays(self) -> Bools:
        """Return a mask of the stays whose true POI is a candidate, subsampled to about _MAX_TRAINING_STAYS."""
        is_usable = np.asarray(self.is_true_poi.any(axis=1))
        sampling_rate = _MAX_TRAINING_STAYS / max(int(is_usable.sum()), 1)
        return is_usable & (np.random.default_rng(0).random(len(is_usable)) < sampling_rate)

    def count_earlier_in_category(self) -> Ints:
        """Return, for each candidate, the number of the user's earlier stays whose nearest POI has its category."""
        stay_count = len(self.pois)
        stay_index = np.arange(stay_count)
        # A key sorts by user, then category, then stay, so each count is the length of a range of sorted keys.
        group = self.stays.user_index[:, None] * (self.poi_category.max() + 1) + self.category
        range_starts = group * stay_count
        keys = np.sort((range_starts[:, 0] + stay_index)[self.pois[:, 0] >= 0])
        counts: Ints = keys.searchsorted(range_starts + stay_index[:, None]) - keys.searchsorted(range_starts)
        return counts


def _compute_tree_features(candidates: _Candidates) -> Floats:
    """Return (stays, MAX_CANDIDATES, features). The first feature is categorical."""
    rows = candidates.stays.rows
    distance_m = np.nan_to_num(candidates.distance_m, posinf=1e4)
    frequency_rank = np.argsort(np.argsort(-np.bincount(candidates.poi_category)))  # by category
    pair_features = [
        np.minimum(frequency_rank[candidates.category], _MAX_CATEGORY_CODE),
        distance_m,
        distance_m - distance_m[:, :1],
        np.arange(MAX_CANDIDATES)[None],
    ]
    stay_features = [
        get_local_hour(rows),
        get_local_weekday(rows),
        get_dwell_ms(rows),
        rows["accuracy_dm"],
        distance_m[:, 0],
        distance_m[:, 1],
        (distance_m < 50).sum(axis=1),
    ]
    columns = np.broadcast_arrays(*pair_features, *(feature[:, None] for feature in stay_features))
    return np.stack(columns, axis=2, dtype=np.float32)
