"""The first step of training: the runs of the EM that learn the noise and sample a label for every stay."""

from dataclasses import replace
from typing import NamedTuple

from poiformer.inference.labelled_stays import UNLABELLED, LabelledStays
from poiformer.priors.visitor_density import VisitorDensity
from poiformer.priors.visitor_positions import VisitorPositions
from poiformer.training.em import EmResult, StochasticEm, init_observation_model
from poiformer.training.visitor_kernel import fit_visitor_kernel
from poiformer.utils.progress import ProgressReporter

SWEEP_COUNT = 40
_FULLY_LABELLED_SWEEP_COUNT = 16


class LabelSample(NamedTuple):
    em: StochasticEm  # as configured for the run that gave `result`
    result: EmResult


def sample_labels(
    em: StochasticEm, stays: LabelledStays, positions: VisitorPositions, progress: ProgressReporter
) -> LabelSample:
    """Run `em` on `stays`. `positions` are those of the labelled stays, and guide the labels of the others."""
    catalogue = em.catalogue
    initial_observation = init_observation_model(catalogue, stays)
    is_labelled = stays.labels != UNLABELLED
    if is_labelled.all() or len(positions):
        advance = progress("Learning from the labels", _FULLY_LABELLED_SWEEP_COUNT)
        result = em.fit(stays[is_labelled], initial_observation, _FULLY_LABELLED_SWEEP_COUNT, advance)
        if is_labelled.all():
            return LabelSample(em, result)
        visitor_kernel = fit_visitor_kernel(catalogue, stays, result.observation)
        density = VisitorDensity.build(catalogue, positions, visitor_kernel, result.observation.noise)
        em = replace(em, visitor_density=density)

    result = em.fit(stays, initial_observation, SWEEP_COUNT, progress("Learning noise and popularity", SWEEP_COUNT))
    return LabelSample(em, result)
