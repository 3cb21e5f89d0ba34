"""The training loop of the network."""

import math
from collections.abc import Mapping
from copy import replace
from itertools import chain, count, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR

from poiformer.backends.torch_backend import to_device
from poiformer.features.batch import FeatureBatch
from poiformer.model.artifact import ModelSettings
from poiformer.model.config import Device
from poiformer.model.device import resolve_device
from poiformer.model.network import XYZ_KM, Network, init_weights
from poiformer.priors.categories import UNKNOWN_CATEGORY, Categories
from poiformer.priors.observation import compute_offset_share
from poiformer.training.calibration import is_target_feasible
from poiformer.training.example_store import Examples, ExampleStore
from poiformer.training.thread_limits import limit_torch_threads
from poiformer.utils.arrays import Array, Bools, Floats
from poiformer.utils.progress import ProgressReporter

_BATCH_SIZE = 512  # stays
_EPOCHS = 2.0
_WARMUP_SHARE = 0.1  # of the steps
_MIN_STEPS = 20  # gives two warm-up steps; with exactly one, OneCycleLR divides by zero
_MAX_LEARNING_RATE = 8e-3
_PRETRAINED_LEARNING_RATE = 6e-3
_FINE_TUNING_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.1
_OFFSET_WEIGHT_DECAY = 3.0  # added if the noise consists of offsets alone
_MAX_GRADIENT_NORM = 1.0
_PRIOR_LOSS_WEIGHT = 0.1
_JITTER_KM = 0.01  # Gaussian noise on the coordinates, as in section 3.2.6 of the paper
_CATEGORY_DROPOUT = 0.02  # prepares the network for a later catalogue with POIs of unknown categories
_STATISTICS_SAMPLE_SIZE = 20_000  # the examples from which input statistics are measured
_MIN_VENUE_STAY_SHARE = 0.005  # of the examples, for venues of a size to count as trained
_MIN_TRAINED_LOG_EXTENT = 2.0  # a radius of about 30 m; a smaller outline is a building, which may hold homes


@limit_torch_threads()
def fit_network(
    settings: ModelSettings,
    categories: Categories,
    pretrained_weights: Mapping[str, Floats] | None,
    is_fine_tuning: bool,
    examples: ExampleStore,
    device: Device,
    rng: np.random.Generator,
    progress: ProgressReporter,
) -> Network:
    """Train from `pretrained_weights`, or from random weights if None. The returned network has NumPy weights.

    `is_fine_tuning` keeps the weights near the pretrained ones, which suits examples from few users.
    """
    config = settings.network
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**31)))
        initial_weights = init_weights(config, settings.features)
    unblended_config = replace(config, baseline_weight=0)  # the baseline is blended in only after training
    set_members, set_shares = map(to_device, categories.to_padded_arrays())
    initial_network = Network(unblended_config, settings.features, set_members, set_shares, initial_weights)
    sample = next(examples.iter_batches(_STATISTICS_SAMPLE_SIZE))
    _fit_standardization(initial_network, sample)
    if pretrained_weights is not None:
        _load_weights(initial_network, pretrained_weights)
    if config.ablation == "kde":
        _disable_kde_inputs(initial_network)
    network = _copy_to_device(initial_network, _select_device(device, initial_network, sample))

    step_count = compute_step_count(len(examples))
    parameters = [tensor for tensor in network.weights.values() if tensor.requires_grad]
    if is_fine_tuning:
        optimizer, scheduler = create_optimizer(parameters, _FINE_TUNING_LEARNING_RATE, step_count)
    else:
        learning_rate = _MAX_LEARNING_RATE if pretrained_weights is None else _PRETRAINED_LEARNING_RATE
        optimizer, scheduler = create_optimizer(parameters, learning_rate, step_count, _choose_weight_decay(settings))
    category_dropout = _CATEGORY_DROPOUT if config.method == "full" else 0.0
    advance = progress("Fitting the network", step_count)
    epochs = (examples.iter_batches(_BATCH_SIZE) for _ in count())
    for minibatch in islice(chain.from_iterable(epochs), step_count):
        if config.method == "paper":
            xyz_km = minibatch.batch.tokens[:, :, XYZ_KM]
            xyz_km += _JITTER_KM * rng.standard_normal(xyz_km.shape, np.float32)
        is_category_dropped = rng.random(len(minibatch.lookup_features)) < category_dropout
        loss, _ = _compute_loss(network, minibatch, is_category_dropped)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        advance(1)

    trained_network = network.map_tensors(lambda tensor: tensor.detach().cpu().numpy())
    config = replace(config, trained_log_extent=_measure_trained_log_extent(trained_network, sample))
    return replace(trained_network, config=config)


def compute_step_count(example_count: int) -> int:
    return max(math.ceil(_EPOCHS * example_count / _BATCH_SIZE), _MIN_STEPS)


def _choose_weight_decay(settings: ModelSettings) -> float:
    """Augmentations resample the scatter of real stays but not their offsets, which the network would memorize."""
    if settings.labels == "no stays" or settings.network.method == "paper":
        return _WEIGHT_DECAY
    offset_share = float(compute_offset_share(settings.observation.build_noise_params()))
    return _WEIGHT_DECAY + _OFFSET_WEIGHT_DECAY * offset_share


def create_optimizer(
    parameters: list[Tensor], max_learning_rate: float, step_count: int, weight_decay: float = _WEIGHT_DECAY
) -> tuple[AdamW, OneCycleLR]:
    """Return AdamW with weight decay on matrices only, and its one-cycle schedule (Smith and Topin, 2019)."""
    groups = [
        {"params": [tensor for tensor in parameters if tensor.dim() > 1], "weight_decay": weight_decay},
        {"params": [tensor for tensor in parameters if tensor.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = AdamW(groups, fused=True)
    return optimizer, OneCycleLR(optimizer, max_learning_rate, total_steps=step_count, pct_start=_WARMUP_SHARE)


def _compute_loss(network: Network[Tensor], examples: Examples, is_category_dropped: Bools) -> tuple[Tensor, Tensor]:
    """Return the loss of `examples`, and their logits. `is_category_dropped` has an entry for each pair."""

    def to_tensor(array: Array) -> Tensor:
        tensor = to_device(array, network.inverse_temperature.device)
        return tensor.float() if tensor.is_floating_point() else tensor

    # Embed only the category sets of this batch. Set s has the code 2s, and 2s + 1 with its categories dropped.
    host_batch = examples.batch
    set_codes = np.concat([2 * host_batch.token_set.ravel(), 2 * host_batch.pair_set + is_category_dropped])
    distinct_codes = np.flatnonzero(np.bincount(set_codes))
    token_set, pair_set = np.split(distinct_codes.searchsorted(set_codes), [host_batch.token_set.size])
    set_members = network.set_members.numpy()[distinct_codes // 2]
    set_shares = network.set_shares.numpy()[distinct_codes // 2]
    set_members[(distinct_codes[:, None] % 2 == 1) & (set_members > UNKNOWN_CATEGORY)] = UNKNOWN_CATEGORY
    network = replace(network, set_members=to_tensor(set_members), set_shares=to_tensor(set_shares))
    host_batch = host_batch._replace(token_set=token_set.reshape(host_batch.token_set.shape), pair_set=pair_set)
    batch = FeatureBatch(*map(to_tensor, host_batch))

    logits, log_prior = network(batch, to_tensor(examples.lookup_features))
    target_slot = to_tensor(examples.target_slot)
    weight = to_tensor(examples.weight)
    cross_entropy = nn.functional.cross_entropy(logits, target_slot, reduction="none")
    ranking_loss = cross_entropy * is_target_feasible(logits, target_slot)
    is_true_pair = batch.pair_slot == target_slot.index_select(0, batch.pair_stay)
    # The paper's loss is its equation 8, whose KDE term has no parameters. The ranking loss adds negative examples.
    is_paper = network.config.method == "paper"
    prior_term = network.sum_log_prior(batch, log_prior) if is_paper else log_prior * _PRIOR_LOSS_WEIGHT
    return (ranking_loss @ weight - (prior_term * is_true_pair).sum()) / weight.sum(), logits


def _select_device(device: Device, network: Network[Tensor], sample: Examples) -> str:
    """Resolve `device`. A GPU must pass a forward and a backward pass on one batch of `sample`."""
    trial = sample.select(np.arange(min(len(sample), _BATCH_SIZE)))

    def compute_probabilities(trial_device: str) -> Floats:
        no_dropout = np.zeros(len(trial.lookup_features), bool)
        loss, logits = _compute_loss(_copy_to_device(network, trial_device), trial, no_dropout)
        loss.backward()
        return logits.detach().softmax(dim=1).cpu().numpy()

    return resolve_device(device, compute_probabilities)


def _copy_to_device(network: Network[Tensor], device: str) -> Network[Tensor]:
    """Copy only the weights. The category sets stay on the CPU, where each step selects its own."""
    weights = {
        name: tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        for name, tensor in network.weights.items()
    }
    return replace(network, weights=weights)


def _fit_standardization(network: Network[Tensor], sample: Examples) -> None:
    """Set the scorer's input scales and shifts, in place, so that `sample` has zero mean and unit variance.

    An input that is constant or not `scored` is disabled by a scale of 0.
    """
    if network.config.method == "paper":
        return
    for input_name, values, levels in (
        ("pair", np.hstack([sample.batch.pairs, sample.lookup_features]), ("pair", "lookup")),
        ("context", sample.batch.stays, ("stay",)),
    ):
        inputs = to_device(values).float()
        definitions = network.features.get_definitions(*levels)
        is_enabled = torch.tensor([feature.scored for feature in definitions])
        std = inputs.std(dim=0).nan_to_num()
        scale = torch.where(is_enabled & (std > 1e-4), 1 / std.clamp(min=0.2), 0)
        network.weights[f"scorer.standardize_{input_name}.scale"].copy_(scale)
        network.weights[f"scorer.standardize_{input_name}.shift"].copy_(-inputs.mean(dim=0) * scale)


def _disable_kde_inputs(network: Network[Tensor]) -> None:
    is_kde = torch.tensor([feature.signal == "KDE" for feature in network.features.get_definitions("pair", "lookup")])
    for name in ("scale", "shift"):
        network.weights[f"scorer.standardize_pair.{name}"][is_kde] = 0


@torch.no_grad()
def _load_weights(network: Network[Tensor], pretrained_weights: Mapping[str, Floats]) -> None:
    """Copy `pretrained_weights` into `network`, except for the temperature.

    An input that was disabled in pretraining, such as land cover, keeps the standardization of `network` and starts
    with zero weight.
    """
    weights = {name: torch.tensor(array) for name, array in pretrained_weights.items() if name != "sharpness"}
    for input_name, layer_name in (("pair", "pair"), ("context", "stay")):
        was_disabled = weights[f"scorer.standardize_{input_name}.scale"] == 0
        weights[f"scorer.{layer_name}.weight"][:, : len(was_disabled)] *= ~was_disabled
        for name in (f"scorer.standardize_{input_name}.scale", f"scorer.standardize_{input_name}.shift"):
            weights[name][was_disabled] = network.weights[name][was_disabled]
    for name, tensor in weights.items():
        network.weights[name].copy_(tensor)


def _measure_trained_log_extent(network: Network, sample: Examples) -> float:
    """Return the `log_extent` of enclosing venues that _MIN_VENUE_STAY_SHARE of the stays in `sample` reach."""
    by_stay = np.zeros(len(sample))
    np.maximum.at(by_stay, sample.batch.pair_stay, network.get_enclosing_log_extent(sample.batch))
    return max(float(np.quantile(by_stay, 1 - _MIN_VENUE_STAY_SHARE)), _MIN_TRAINED_LOG_EXTENT)
