"""Fits the kernel of the visitors' density, by the likelihood of each labelled stay under other users' positions."""

from typing import NamedTuple

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.geo.coordinates import to_xyz_m
from poiformer.geo.distance import compute_distances_m
from poiformer.geo.shapes import compute_extents
from poiformer.inference.labelled_stays import LabelledStays
from poiformer.priors.observation import ObservationModel, compute_likelihood, get_noise_scale
from poiformer.priors.visitor_density import (
    BANDWIDTHS_M,
    VisitorKernel,
    compute_prior_visitors,
    compute_student_kernel,
    get_bandwidth_scale,
)
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.schema.row_layout import get_lat_lon
from poiformer.training.em import EmResult
from poiformer.utils.arrays import Bools, Floats, Ints, concat_ranges

_FOLD_COUNT = 10
_BATCH_SIZE = 4096  # stays
_MAX_FITTED_STAYS = 30_000
_EM_ROUNDS = 50
_DEFAULT_KERNEL_STAYS = 10  # the weight of the default kernel in the fit
_PRIOR_VISITORS_GRID = np.geomspace(0.25, 4096, 29)
# The prior on `VisitorKernel.prior_visitors` is log-normal.
_MEDIAN_PRIOR_VISITORS = 8.0
_LOG_PRIOR_VISITORS_VARIANCE = 4
# The minimum rise in log likelihood per visitor. A smaller rise mostly locates visitors within a POI that the catalogue
# already identifies, and costs accuracy for a user who is in another part of it.
_MIN_GAIN_NATS = 2.0


class _HeldOutTerms(NamedTuple):
    """The terms of each stay's likelihood at its label, from the positions of the other folds' users."""

    kernel_sums: Floats  # (stays, bandwidths) Σ w_i K_k(x - x_i)
    visitors: Floats  # (stays,) Σ w_i
    prior_visitors: Floats  # (stays,) α_c
    catalogue_likelihood: Floats  # (stays,)


def fit_visitor_kernel(catalogue: Catalogue, stays: LabelledStays, observation: ObservationModel) -> VisitorKernel:
    """Return the kernel under which the labelled `stays` are most likely.

    It is the default kernel if there are too few labels, or if their positions add little to the catalogue's.
    """
    default = VisitorKernel()
    labelled = np.flatnonzero(stays.labels >= 0)
    sample = labelled[:: len(labelled) // _MAX_FITTED_STAYS + 1]
    terms = _compute_held_out_terms(catalogue, stays, sample, stays.labels[sample], default, observation)
    has_points = terms.visitors > 0
    if np.count_nonzero(has_points) < _DEFAULT_KERNEL_STAYS:
        return default
    kernel_sums, visitors, _, catalogue_likelihood = (term[has_points] for term in terms)
    visitor_keys = np.column_stack([stays.user_index, stays.labels])[sample[has_points]]
    _, visitor_index, stay_counts = np.unique(visitor_keys, axis=0, return_inverse=True, return_counts=True)
    stay_weights = 1 / stay_counts[visitor_index]  # each visitor counts once

    weights = np.full(len(BANDWIDTHS_M), 1 / len(BANDWIDTHS_M))
    grid = _PRIOR_VISITORS_GRID[:, None]
    log_prior = -0.5 * np.log(_PRIOR_VISITORS_GRID / _MEDIAN_PRIOR_VISITORS) ** 2 / _LOG_PRIOR_VISITORS_VARIANCE
    for _ in range(_EM_ROUNDS):
        likelihoods = (grid * catalogue_likelihood + kernel_sums @ weights) / (grid + visitors)  # (grid, stays)
        prior_visitors = float(_PRIOR_VISITORS_GRID[np.argmax(np.log(likelihoods) @ stay_weights + log_prior)])
        joint = kernel_sums * weights
        responsibilities = joint / (joint.sum(axis=1) + prior_visitors * catalogue_likelihood)[:, None]
        counts = stay_weights @ responsibilities + _DEFAULT_KERNEL_STAYS * np.array(default.weights)
        weights = counts / counts.sum()

    likelihood = (prior_visitors * catalogue_likelihood + kernel_sums @ weights) / (prior_visitors + visitors)
    if np.average(np.log(likelihood / catalogue_likelihood), weights=stay_weights) < _MIN_GAIN_NATS:
        return default
    return VisitorKernel(tuple(weights.tolist()), prior_visitors)


def sample_fixed_positions(
    catalogue: Catalogue,
    stays: LabelledStays,
    em_result: EmResult,
    visitor_kernel: VisitorKernel,
    rng: np.random.Generator,
) -> Bools:
    """Return (stays,) whether each stay's position comes from other users' positions, and not from the catalogue's.

    One draw decides for a whole cluster. Its probability is the visitors' mean share of the stays' likelihoods.
    """
    labels = em_result.draws[-1]
    poi_stay_indices = np.flatnonzero(labels >= 0)
    terms = _compute_held_out_terms(
        catalogue, stays, poi_stay_indices, labels[poi_stay_indices], visitor_kernel, em_result.observation
    )
    density = terms.kernel_sums @ visitor_kernel.weights
    shares = density / (density + terms.prior_visitors * terms.catalogue_likelihood)
    clusters = em_result.cluster_by_stay
    share_sums = np.bincount(clusters[poi_stay_indices], shares, len(labels))
    is_fixed: Bools = (rng.random(len(labels)) * np.bincount(clusters, minlength=len(labels)) < share_sums)[clusters]
    return is_fixed


def _compute_held_out_terms(
    catalogue: Catalogue,
    stays: LabelledStays,
    stay_indices: Ints,
    pois: Ints,
    visitor_kernel: VisitorKernel,
    observation: ObservationModel,
) -> _HeldOutTerms:
    """Evaluate the stays at `stay_indices` at `pois`. The positions are those of the labelled `stays`."""
    noise = observation.build_noise_params()
    rows = stays.rows[stay_indices]
    xyz_m = to_xyz_m(*get_lat_lon(rows))
    noise_scale = get_noise_scale(noise, rows)
    distance_m = compute_distances_m(catalogue.shapes, pois, xyz_m)
    terms = _HeldOutTerms(
        kernel_sums=np.zeros((len(rows), len(BANDWIDTHS_M))),
        visitors=np.zeros(len(rows)),
        prior_visitors=np.zeros(len(rows)),
        catalogue_likelihood=compute_likelihood(
            noise, distance_m, compute_extents(catalogue.shapes, pois), noise_scale
        ),
    )
    fold_by_stay = stays.user_index % _FOLD_COUNT
    for fold in range(_FOLD_COUNT):
        other_labels = np.where(fold_by_stay == fold, -1, stays.labels)
        positions = VisitorPositions.from_stays(catalogue, stays.rows, stays.user_index, other_labels).to_storable()
        points_m = positions.get_xyz_m()
        members = np.flatnonzero(fold_by_stay[stay_indices] == fold)
        prior_visitors = compute_prior_visitors(catalogue, positions, visitor_kernel.prior_visitors, observation.noise)
        terms.prior_visitors[members] = prior_visitors[pois[members]]
        terms.visitors[members] = np.bincount(positions.poi, positions.weight, len(catalogue))[pois[members]]
        for start in range(0, len(members), _BATCH_SIZE):
            batch = members[start : start + _BATCH_SIZE]
            first_points = positions.poi.searchsorted(pois[batch])
            point_counts = positions.poi.searchsorted(pois[batch], side="right") - first_points
            points = concat_ranges(first_points, point_counts)
            batch_index = np.arange(len(batch)).repeat(point_counts)
            squared_m2 = ((points_m[points] - xyz_m[batch][batch_index]) ** 2).sum(axis=1)
            scale = get_bandwidth_scale(noise_scale[batch])[batch_index]
            for column, bandwidth_m in enumerate(BANDWIDTHS_M):
                values = positions.weight[points] * compute_student_kernel(squared_m2, (bandwidth_m * scale) ** 2)
                terms.kernel_sums[batch, column] = np.bincount(batch_index, values, len(batch)) / np.pi
    return terms
