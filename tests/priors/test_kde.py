import numpy as np
import pytest
from sklearn.neighbors import KernelDensity

from poiformer.batch.training_input import read_labelled_stays
from poiformer.features.batch import FeatureBatch
from poiformer.features.feature_set import FeatureSet
from poiformer.io.pois import read_catalogue
from poiformer.io.sources import ReadOptions
from poiformer.model.lookups import LookupTables
from poiformer.priors.categories import Categories, choose_vocabulary
from poiformer.priors.counts import VisitCounts
from poiformer.priors.kde import Bandwidth, compute_intensity_floor
from poiformer.priors.local_time import get_local_hour
from poiformer.priors.noise import NoiseModel
from poiformer.priors.pois import PoiStatistics
from poiformer.utils.progress import ignore_progress

# Errors in log density, as docs/model.md states them.
MAX_MEDIAN_ERROR = 0.05
MAX_ERROR = 0.3
FEATURES = FeatureSet.create_default()


@pytest.mark.parametrize("bandwidth", [Bandwidth(250, 1.0), Bandwidth(1000, 2.5)])
def test_kde_lookup_matches_exact_density_of_scikit_learn(city, bandwidth):
    pois = city.pois.with_columns(categories=city.pois["categories"].list.head(1))
    catalogue = read_catalogue(pois, ReadOptions())
    categories = Categories.from_catalogue(catalogue, choose_vocabulary(catalogue))
    [stays] = read_labelled_stays(city.train, ReadOptions(), catalogue, ignore_progress)
    counts = VisitCounts.from_stays(catalogue, categories, stays.rows, stays.user_index, stays.labels[None])
    statistics = PoiStatistics(catalogue, categories, counts)
    profile_row = statistics.compute_priors(NoiseModel.from_sigma(10)).profile_row
    log_kde = statistics.compute_log_kde(bandwidth, sum_categories=False)
    tables = LookupTables(FEATURES, profile_row, statistics.compute_profiles(), log_kde)

    cafes = catalogue.find_ids(pois.filter(pois["categories"].list.contains("cafe"))["poi_id"].to_list())
    query_pois = np.repeat(cafes, 20)
    query_hours = np.random.default_rng(0).uniform(0, 24, len(query_pois))
    stay_features = np.zeros((len(query_pois), len(FEATURES.stay)), np.float32)
    stay_features[:, FEATURES.stay.index("hour")] = query_hours
    batch = FeatureBatch(*[None] * len(FeatureBatch._fields))
    batch = batch._replace(stays=stay_features, pair_poi=query_pois, pair_stay=np.arange(len(query_pois)))
    actual = tables(batch)[:, FEATURES.lookup.index("log_kde")]

    def scale_by_bandwidth(poi_indices, hours):
        return np.column_stack([catalogue.get_xyz_m(poi_indices) / bandwidth.space_m, hours / bandwidth.time_h])

    visits = stays[np.isin(stays.labels, cafes)]
    visit_hours = get_local_hour(visits.rows)
    # Three copies of each visit make the density periodic in time.
    samples = np.concatenate([scale_by_bandwidth(visits.labels, visit_hours + shift_h) for shift_h in (-24, 0, 24)])
    density = 3 * np.exp(KernelDensity().fit(samples).score_samples(scale_by_bandwidth(query_pois, query_hours)))
    density *= np.sqrt(2 * np.pi) / (bandwidth.space_m / 1000) ** 2 / bandwidth.time_h  # per km² and hour
    expected = np.log((density * len(visit_hours) + compute_intensity_floor(bandwidth)) / (len(visit_hours) + 1))
    error = np.abs(actual - expected)
    assert np.median(error) < MAX_MEDIAN_ERROR
    assert error[density > 0.01 * density.max()].max() < MAX_ERROR
