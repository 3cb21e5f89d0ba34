"""The Gibbs sampler, on cases whose posterior is known."""

from dataclasses import replace

import numpy as np
import pytest

from poiformer.inference.labelled_stays import LabelledStays
from poiformer.priors.categories import NO_POI_SET, Categories
from poiformer.priors.time_prior import TIME_BIN_COUNT
from poiformer.schema.row_layout import encode_rows
from poiformer.training.em import StochasticEm
from poiformer.training.sampler import WORKPLACE_TYPE, ClusterState, run_sweep
from tests.factories import make_observation_model, make_shop_catalogue, make_stay_at

SHOPS = {"west": (-6, 0), "east": (10, 0)}


class FixedParameterChain:
    """A Markov chain without the M step. `trajectories` has a list of stays for each user."""

    def __init__(self, trajectories, pois, concentration=1.0):
        self.catalogue = make_shop_catalogue(**pois)
        rows = encode_rows([stay for trajectory in trajectories for stay in trajectory])
        user_index = np.repeat(np.arange(len(trajectories)), list(map(len, trajectories)))
        categories = Categories.from_catalogue(self.catalogue, ("shop",))
        em = StochasticEm(self.catalogue, categories, np.random.default_rng(0))
        observation = make_observation_model()
        self.stays = em.build_sampler_input(LabelledStays.from_rows(rows, user_index, self.catalogue), observation)
        self.clusters = ClusterState.create_empty(len(rows), len(pois))
        time_ratio = np.ones((categories.set_count, TIME_BIN_COUNT), np.float32)
        params = em.build_sweep_params(observation, self.clusters, time_ratio, concentration)
        self.params = params._replace(
            base_popularity=np.ones(len(pois)), cluster_type_ratio=np.ones_like(params.cluster_type_ratio)
        )

    def sample_poi_ids(self, sweep_count):
        """Return (sweeps, stays) POI ids, with None for no catalogued place."""
        samples = []
        for seed in range(sweep_count):
            run_sweep(self.stays, self.params, self.clusters, seed)
            samples.append(self.catalogue.ids.take(self.clusters.label[self.clusters.cluster_by_stay]))
        return np.array(samples)


def make_daily_stays(positions):
    return [make_stay_at(*position, hours=24 * day) for day, position in enumerate(positions)]


def compute_posterior(distances_m, popularity):
    """Return the posterior over POIs of a single stay, under Gaussian scatter of 8 m and an offset of 2 m."""
    weights = np.array(popularity) ** 0.8 * np.exp(-0.5 * np.square(distances_m) / (8**2 + 2**2))
    return weights / weights.sum()


def test_single_stay_is_sampled_from_its_posterior():
    poi_ids = FixedParameterChain([[make_stay_at(0, 0)]], SHOPS).sample_poi_ids(4000)
    assert np.mean(poi_ids == "west") == pytest.approx(compute_posterior([6, 10], [1, 1])[0], abs=0.025)


def test_each_other_user_adds_one_to_popularity():
    confirmed_stays = [make_stay_at(10, 0, day * 24, confirmed_poi_id="east") for day in range(5)]
    trajectories = [*[confirmed_stays] * 4, [make_stay_at(0, 0)]]
    chain = FixedParameterChain(trajectories, SHOPS, concentration=1e-6)  # so that each user has one cluster
    poi_ids = chain.sample_poi_ids(4000)
    assert (poi_ids[:, :-1] == "east").all()
    assert np.mean(poi_ids[:, -1] == "east") == pytest.approx(compute_posterior([6, 10], [1, 1 + 4])[1], abs=0.025)


def test_stays_at_two_pois_form_two_clusters():
    positions = np.repeat([(0, 0), (45, 0)], 20, axis=0) + np.random.default_rng(0).normal(0, 4, (40, 2))
    chain = FixedParameterChain([make_daily_stays(positions)], {"a": (0, 0), "b": (45, 0)}, concentration=0.02)
    poi_ids = chain.sample_poi_ids(200)[20:]
    assert np.mean(poi_ids == np.repeat(["a", "b"], 20)) > 0.98
    largest = np.argsort(chain.clusters.size)[-2:]
    assert chain.clusters.size[largest].sum() >= 36
    poi_xyz_m = chain.catalogue.get_xyz_m(chain.clusters.label[largest])
    assert np.linalg.norm(chain.clusters.centre_m[largest] - poi_xyz_m, axis=1).max() < 5


def test_many_stays_beside_poi_get_no_poi_but_one_stay_does_not():
    def measure_no_poi_share(positions):
        chain = FixedParameterChain([make_daily_stays(positions)], {"shop": (0, 0)}, concentration=0.02)
        return np.mean(np.equal(chain.sample_poi_ids(300)[50:], None))

    assert measure_no_poi_share([(18, 0)]) < 0.1
    assert measure_no_poi_share(np.random.default_rng(0).normal((18, 0), 8, (40, 2))) > 0.9


@pytest.mark.parametrize(
    ("hours_after_noon", "dwell_h", "is_workplace"), [(-3, 8, True), (-3, 1, False), (9, 12, False)]
)
def test_only_long_daytime_stays_form_workplace_cluster(hours_after_noon, dwell_h, is_workplace):
    stays = [make_stay_at(0, 0, 24 * day + hours_after_noon, dwell_h) for day in range(5)]
    chain = FixedParameterChain([stays], {"shop": (0, 0)}, concentration=1e-6)
    chain.params.cluster_type_ratio[NO_POI_SET, WORKPLACE_TYPE] = 1e9
    poi_ids = chain.sample_poi_ids(20)
    cluster_types = chain.clusters.cluster_type[chain.clusters.cluster_by_stay]
    assert (cluster_types == WORKPLACE_TYPE).tolist() == [is_workplace] * 5
    assert poi_ids[-1].tolist() == [None if is_workplace else "shop"] * 5


def test_em_recovers_noise_without_labels():
    rng = np.random.default_rng(0)
    pois = {f"p{index}": (300 * (index % 10), 300 * (index // 10)) for index in range(100)}
    catalogue = make_shop_catalogue(**pois)
    true_positions = np.array(list(pois.values()))[rng.integers(100, size=1500)]
    rows = encode_rows([make_stay_at(*position) for position in true_positions + rng.normal(0, 16, (1500, 2))])
    stays = LabelledStays.from_rows(rows, np.arange(len(rows)) // 5, catalogue)
    em = StochasticEm(catalogue, Categories.from_catalogue(catalogue, ("shop",)), rng)
    initial = replace(make_observation_model(sigma_m=32), uses_dwell=False)
    fitted = em.fit(stays, initial, 40, lambda increment: None).observation
    assert fitted.noise.compute_radius_m(0.68) == pytest.approx(1.51 * 16, rel=0.07)
    assert fitted.no_poi_rate < 0.02
