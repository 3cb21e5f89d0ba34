import numpy as np
import pytest

from poiformer.priors.noise import NoiseModel, compute_edge_density


@pytest.mark.parametrize("radius_m", [0, 3, 10, 100])
def test_edge_density_of_disc_integrates_to_one_and_approximates_sampled_tail(radius_m):
    sigma_m = 10.0
    step_m = 0.01
    area_m2 = np.pi * radius_m**2
    perimeter_m = 2 * np.pi * radius_m
    distance_m = np.arange(step_m / 2, 80, step_m)
    ring_areas_m2 = 2 * np.pi * (radius_m + distance_m) * step_m
    ring_masses = compute_edge_density(distance_m, sigma_m**2, area_m2, perimeter_m) * ring_areas_m2
    inside_mass = compute_edge_density(0.0, sigma_m**2, area_m2, perimeter_m) * area_m2
    assert inside_mass + ring_masses.sum() == pytest.approx(1, abs=0.005)

    rng = np.random.default_rng(0)
    sample_count = 10**5
    east_m = radius_m * np.sqrt(rng.random(sample_count)) + rng.normal(0, sigma_m, sample_count)
    north_m = rng.normal(0, sigma_m, sample_count)
    sampled_tail_mass = np.mean(np.hypot(east_m, north_m) > radius_m + 15)
    assert 0.9 < ring_masses[distance_m > 15].sum() / sampled_tail_mass < 1.6


def test_offsets_of_two_users_at_one_poi_correlate_by_place_share():
    noise = NoiseModel.from_sigma(10, bias_m=6)
    offsets_m = noise.sample_offsets(np.repeat(np.arange(50_000), 2), np.random.default_rng(0))
    assert np.corrcoef(offsets_m[::2, 0], offsets_m[1::2, 0])[0, 1] == pytest.approx(noise.place_share, abs=0.02)
    assert offsets_m.var() == pytest.approx(6**2 * (0.85 + 0.15 * 3**2), rel=0.03)
