"""The training pipeline: EM, augmentation, features, the network and its calibration."""

from contextlib import closing
from copy import replace
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import get_args

import numpy as np

from poiformer.catalogue.catalogue import Catalogue
from poiformer.catalogue.classes import load_poi_classes
from poiformer.errors import InvalidOptionError
from poiformer.features.feature_set import FeatureSet
from poiformer.geo.spatial_index import CellIndex
from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.model.artifact import LabelCoverage, ModelArtifact, ModelSettings
from poiformer.model.config import Ablation, Device, Method, NetworkConfig
from poiformer.model.device import check_device_available
from poiformer.priors.categories import Categories, choose_vocabulary
from poiformer.priors.counts import VisitCounts
from poiformer.priors.default_priors import estimate_unlisted_share
from poiformer.priors.observation import SIGMAS_PER_68_RADIUS, ObservationModel, compute_offset_share
from poiformer.priors.pois import PoiStatistics
from poiformer.priors.visitor_density import VisitorKernel
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.training.augmentation import Augmentation, augment_stays, resample_cluster_offsets
from poiformer.training.bandwidth import select_bandwidth_by_scotts_rule, select_bandwidth_by_validation
from poiformer.training.calibration import calibrate_temperature, select_feasible_radius
from poiformer.training.em import EmResult, StochasticEm
from poiformer.training.example_store import Examples, ExampleStore
from poiformer.training.examples import FOLD_COUNT, ExampleBuilder, compute_out_of_fold_statistics
from poiformer.training.hot_spots import estimate_catalogue_error_m
from poiformer.training.label_sampling import SWEEP_COUNT, sample_labels
from poiformer.training.pretrained import load_pretrained_weights
from poiformer.training.synthetic_stays import generate_synthetic_stays
from poiformer.training.thread_limits import limit_blas_threads
from poiformer.training.visitor_kernel import fit_visitor_kernel, sample_fixed_positions
from poiformer.utils.arrays import Bools, Ints, Structs
from poiformer.utils.progress import ProgressReporter, ignore_progress

_MIN_EFFORT = 0.01
_MAX_EFFORT = 20
_EXAMPLE_BUDGET = 700_000  # at an effort of 1
_MAX_AUGMENTATIONS = 24
_USER_GROUP_COUNT = 2 * FOLD_COUNT  # two in each fold; the last group is the validation set
_MIN_VALIDATION_STAYS = 500  # with fewer there is no validation set, and the temperature stays at 1
_MIN_CALIBRATION_LABELS = 100
_MAX_CALIBRATION_STAYS = 20_000
_FEASIBLE_RADIUS_QUANTILES = (0.3, 0.5, 0.68, 0.8, 0.9, 0.95)  # of the noise

# Without stays, fine-tuning uses these shares of what training from scratch does. A share of users as small as that of
# the examples would leave too few for the validation set.
_SHORT_FIT_EXAMPLE_SHARE = 0.1
_SHORT_FIT_USER_SHARE = 0.3
_MAX_FINE_TUNING_USERS = 100  # with up to this many real users, the network stays near the pretrained weights
_NO_STAYS_FEATURE_PARAMS = {"user_noise_exponent": 0.8, "check_in_odds": 0.05}  # see FeatureParams

# With this many users, the network and the baseline have equal weight in the score.
_EQUAL_WEIGHT_USER_COUNTS: dict[LabelCoverage, int] = {"complete": 15, "partial": 60, "absent": 100}
_MAX_BASELINE_WEIGHT = 0.8
_NO_STAYS_BASELINE_WEIGHT = 0.35
_FULL_BASELINE_OFFSET_SHARE = 0.4  # of the noise's variance; below it, the baseline's weight falls in proportion


@dataclass(frozen=True)
class TrainOptions:
    method: Method = "full"
    effort: float = 1.0  # scales the number of examples, and so of optimizer steps
    seed: int = 0
    device: Device = "auto"
    ablation: Ablation | None = None
    from_scratch: bool = False  # do not use the pretrained weights; scripts/pretrain.py sets it to create them

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise InvalidOptionError(f"--method must be full or paper, got {self.method!r}")
        if not _MIN_EFFORT <= self.effort <= _MAX_EFFORT:
            raise InvalidOptionError(f"--effort must be between {_MIN_EFFORT} and {_MAX_EFFORT}, got {self.effort}")
        if self.seed < 0:
            raise InvalidOptionError(f"--seed must be at least 0, got {self.seed}")


def train_model(
    catalogue: Catalogue,
    stays: LabelledStays | None,
    options: TrainOptions,
    progress: ProgressReporter = ignore_progress,
) -> ModelArtifact:
    """Train on `stays`, or on synthetic stays at the POIs of `catalogue` if it is None."""
    return train_model_with_draws(catalogue, stays, options, progress)[0]


@limit_blas_threads()
def train_model_with_draws(
    catalogue: Catalogue,
    stays: LabelledStays | None,
    options: TrainOptions,
    progress: ProgressReporter = ignore_progress,
) -> tuple[ModelArtifact, Ints]:
    """Return the model, and the (DRAW_COUNT, stays) labels under which its statistics count the stays."""
    check_device_available(options.device)
    rng = np.random.default_rng(options.seed)
    vocabulary = choose_vocabulary(catalogue) if stays else ()  # synthetic stays depend only on POI classes
    poi_classes = tuple(load_poi_classes()) if options.method == "full" else ()
    categories = Categories.from_catalogue(catalogue, vocabulary, poi_classes)
    coverage = _get_label_coverage(stays)
    is_synthetic = stays is None
    uses_pretrained_weights = options.method == "full" and not options.from_scratch
    is_short_fit = is_synthetic and uses_pretrained_weights
    uses_positions = options.method == "full" and options.ablation != "kde"

    def collect_positions(stays: LabelledStays | None) -> VisitorPositions:
        if stays is None or is_synthetic or not uses_positions:
            return VisitorPositions.create_empty()
        return VisitorPositions.from_stays(catalogue, stays.rows, stays.user_index, stays.labels).to_storable()

    positions = collect_positions(stays)

    # 1. Learn the noise, and sample a label for every stay.
    em = StochasticEm(catalogue, categories, rng)
    if stays is None:
        population_scale = options.effort * (_SHORT_FIT_USER_SHARE if is_short_fit else 1)
        stays, em_result = generate_synthetic_stays(catalogue, rng, population_scale)
    else:
        em, em_result = sample_labels(em, stays, positions, progress)
    visitor_kernel = None
    if uses_positions:
        visitor_kernel = (
            VisitorKernel() if is_synthetic else fit_visitor_kernel(catalogue, stays, em_result.observation)
        )
    user_group = rng.permutation(stays.user_index.max() + 1)[stays.user_index] % _USER_GROUP_COUNT
    fold_by_stay = user_group % FOLD_COUNT

    def count_visits_by_fold(rows: Structs, draws: Ints) -> list[VisitCounts]:
        if is_synthetic:
            return [VisitCounts.create_empty(categories)] * FOLD_COUNT
        draws = draws[-1:] if coverage == "complete" else draws
        return [
            VisitCounts.from_stays(catalogue, categories, rows[indices], stays.user_index[indices], draws[:, indices])
            for indices in (np.flatnonzero(fold_by_stay == fold) for fold in range(FOLD_COUNT))
        ]

    counts_by_fold = count_visits_by_fold(stays.rows, em_result.draws)
    statistics = PoiStatistics(catalogue, categories, reduce(add, counts_by_fold), positions)
    user_count = len(stays.compute_user_offsets()) - 1
    settings = _build_settings(statistics, em_result, options, vocabulary, coverage, user_count)
    settings = replace(settings, visitor_kernel=visitor_kernel)
    noise = em_result.observation.noise
    index = CellIndex.build(catalogue.shapes, noise.compute_search_radius_m())

    # 2. Sample augmentations in which every stay has a label. Their POI statistics must be as uncertain as those at
    #    inference, so the EM runs again on the augmented positions, without the sampled labels.
    example_budget = _EXAMPLE_BUDGET * options.effort * (_SHORT_FIT_EXAMPLE_SHARE if is_short_fit else 1)
    augmentation_count = int(np.clip(example_budget / len(stays.rows), 2, _MAX_AUGMENTATIONS))
    is_position_fixed = np.zeros(len(stays.rows), bool)
    learns_positions = visitor_kernel not in (None, VisitorKernel())
    if visitor_kernel and learns_positions:
        is_position_fixed = sample_fixed_positions(catalogue, stays, em_result, visitor_kernel, rng)
    augmentations = _sample_augmentations(
        catalogue, stays, em_result, augmentation_count, is_synthetic, is_position_fixed, rng
    )
    if coverage in ("partial", "absent"):
        resampled_stays = replace(stays, rows=augmentations[0].stays.rows)
        advance = progress("Learning from sampled labels", SWEEP_COUNT)
        resampled_draws = em.fit(resampled_stays, em_result.observation, SWEEP_COUNT, advance).draws
        counts_by_fold = count_visits_by_fold(resampled_stays.rows, resampled_draws)

    # 3. Compute each user's features from the counts of the other folds.
    is_target = _sample_targets(stays, example_budget / (augmentation_count * len(stays.rows)), rng)
    is_validation = user_group == _USER_GROUP_COUNT - 1
    is_validation &= np.count_nonzero(is_validation & is_target) >= _MIN_VALIDATION_STAYS
    is_calibration = is_validation & is_target
    # Sampled labels favour the POIs that have visitor positions, so they overstate the accuracy of such a model.
    label_count = int(np.count_nonzero(stays.labels != UNLABELLED))
    calibrates_on_labels = coverage == "partial" and learns_positions and label_count >= _MIN_CALIBRATION_LABELS
    if calibrates_on_labels:
        is_calibration = _sample_labelled_stays(stays, rng)
    builder = ExampleBuilder(settings, index, stays)
    advance = progress("Computing features", FOLD_COUNT)
    with closing(ExampleStore(augmentation_count * int(np.count_nonzero(is_target)), rng)) as store:
        calibration_parts: list[Examples] = []
        for fold in range(FOLD_COUNT):
            is_in_fold = fold_by_stay == fold
            out_of_fold = compute_out_of_fold_statistics(statistics, counts_by_fold, fold)
            out_of_fold = replace(out_of_fold, positions=collect_positions(stays[~is_in_fold]))
            for examples in builder.build_examples(out_of_fold, augmentations, is_in_fold & is_target & ~is_validation):
                store.add(examples)
            calibration_parts += builder.build_examples(out_of_fold, augmentations[:1], is_in_fold & is_calibration)
            advance(1)
        augmentations.clear()  # frees their memory before torch is loaded

        # 4. Fit the network.
        from poiformer.training.loop import fit_network  # imports torch, which a refresh does not need

        pretrained_weights = load_pretrained_weights(settings) if uses_pretrained_weights else None
        is_fine_tuning = uses_pretrained_weights and (is_synthetic or user_count <= _MAX_FINE_TUNING_USERS)
        network = fit_network(
            settings, categories, pretrained_weights, is_fine_tuning, store, options.device, rng, progress
        )

    # 5. Calibrate it.
    if calibration_parts:
        validation = Examples.concat(calibration_parts)
        if options.method == "paper":
            radii_m = [noise.compute_radius_m(quantile) for quantile in _FEASIBLE_RADIUS_QUANTILES]
            network = select_feasible_radius(network, validation, radii_m)
        network = calibrate_temperature(network, validation)
    settings = replace(settings, network=network.config)
    if options.method == "full" and coverage in ("partial", "absent") and not calibrates_on_labels:
        settings = _apply_catalogue_error(settings, estimate_catalogue_error_m(catalogue, stays, noise))
    artifact = ModelArtifact.from_statistics(settings, statistics.suppress_small_counts(), index, dict(network.weights))
    return artifact, em_result.draws


def _get_label_coverage(stays: LabelledStays | None) -> LabelCoverage:
    if stays is None:
        return "no stays"
    is_labelled = stays.labels != UNLABELLED
    if is_labelled.all():
        return "complete"
    return "partial" if is_labelled.any() else "absent"


def _sample_augmentations(
    catalogue: Catalogue,
    stays: LabelledStays,
    em_result: EmResult,
    count: int,
    is_synthetic: bool,
    is_position_fixed: Bools,
    rng: np.random.Generator,
) -> list[Augmentation]:
    """Return `count` augmentations with the same cluster offsets. The first is not perturbed."""
    unlisted_share = estimate_unlisted_share(catalogue)
    resampled = resample_cluster_offsets(catalogue, stays, em_result, rng)
    return [
        augment_stays(
            stays,
            resampled,
            rng,
            perturb=index > 0,
            is_synthetic=is_synthetic,
            unlisted_share=unlisted_share,
            is_position_fixed=is_position_fixed,
        )
        for index in range(count)
    ]


def _sample_targets(stays: LabelledStays, sampling_rate: float, rng: np.random.Generator) -> Bools:
    """Return a mask of the stays that become examples. Labelled stays are oversampled, at most 1 / 0.3 times."""
    is_labelled = stays.labels != UNLABELLED
    labelled_rate = sampling_rate / np.mean(is_labelled).clip(0.3)
    is_target: Bools = rng.random(len(stays.rows)) < np.where(is_labelled, labelled_rate, sampling_rate)
    return is_target


def _sample_labelled_stays(stays: LabelledStays, rng: np.random.Generator) -> Bools:
    """Return a mask of the labelled stays, thinned to about _MAX_CALIBRATION_STAYS."""
    is_labelled: Bools = stays.labels != UNLABELLED
    return is_labelled & (rng.random(len(is_labelled)) * np.count_nonzero(is_labelled) < _MAX_CALIBRATION_STAYS)


def _apply_catalogue_error(settings: ModelSettings, error_m: float | None) -> ModelSettings:
    """Flatten the probabilities as Gaussian offsets of `error_m` would, without changing any stay's ranking."""
    if error_m is None:
        return settings
    noise_variance = (settings.observation.noise.compute_radius_m(0.68) / SIGMAS_PER_68_RADIUS) ** 2
    network = replace(settings.network, catalogue_trust=noise_variance / (noise_variance + error_m**2))
    return replace(settings, network=network, catalogue_error_m=error_m)


def _build_settings(
    statistics: PoiStatistics,
    em_result: EmResult,
    options: TrainOptions,
    vocabulary: tuple[str, ...],
    coverage: LabelCoverage,
    user_count: int,
) -> ModelSettings:
    observation = em_result.observation
    feasible_radius_m = observation.noise.compute_radius_m(0.95)
    config = NetworkConfig(options.method, len(statistics.categories), feasible_radius_m, ablation=options.ablation)
    feature_params = _NO_STAYS_FEATURE_PARAMS if coverage == "no stays" else {}
    if options.method == "paper":
        config = replace(config, layer_count=2, width=48)
        bandwidth = select_bandwidth_by_scotts_rule(statistics)
        origin_m = tuple(statistics.catalogue.get_xyz_m().mean(axis=0).tolist())
    else:
        config = replace(config, baseline_weight=_compute_baseline_weight(coverage, user_count, observation))
        bandwidth = select_bandwidth_by_validation(statistics)
        origin_m = None
    return ModelSettings(
        network=config,
        observation=observation,
        bandwidth=bandwidth,
        origin_m=origin_m,
        vocabulary=vocabulary,
        classes=statistics.categories.classes,
        labels=coverage,
        stay_count=0 if coverage == "no stays" else len(em_result.cluster_by_stay),
        effort=options.effort,
        features=FeatureSet.create_default(options.method == "paper", **feature_params),
    )


def _compute_baseline_weight(coverage: LabelCoverage, user_count: int, observation: ObservationModel) -> float:
    """Return `NetworkConfig.baseline_weight`, which falls as `user_count` grows.

    The baseline ignores the user's history. That costs too much accuracy when nearly all noise is scatter, so the
    weight is also scaled by the share of the noise that is offset.
    """
    if coverage == "no stays":
        return _NO_STAYS_BASELINE_WEIGHT
    offset_factor = min(compute_offset_share(observation.build_noise_params()) / _FULL_BASELINE_OFFSET_SHARE, 1)
    weight = min(1 / (1 + user_count / _EQUAL_WEIGHT_USER_COUNTS[coverage]), _MAX_BASELINE_WEIGHT)
    return float(weight * offset_factor)
