import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.special import expit
from torch import nn

import poiformer
from poiformer.backends import get_backend
from poiformer.batch.training_input import read_labelled_stays
from poiformer.features.feature_set import FeatureSet
from poiformer.features.slots import FIRST_CANDIDATE_SLOT, UNLISTED_SLOT
from poiformer.io.sources import ReadOptions
from poiformer.model.config import NetworkConfig
from poiformer.model.engine import InferenceGraph
from poiformer.model.gpu_engine import FixedShapeEngine
from poiformer.model.network import MASKED_LOGIT, XYZ_KM, Linear, Scope, TransformerBlock, init_weights
from poiformer.priors.categories import MASKED_SET
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.utils.progress import ignore_progress


def build_windows(predictor, stays):
    catalogue = predictor.artifact.catalogue
    [labelled] = read_labelled_stays(stays, ReadOptions(), catalogue, ignore_progress)
    return labelled.build_windows(predictor.assign_initial_pois(labelled.apply_labels(catalogue)), LOOKAHEAD_STAYS)


def build_batch(predictor, stays, stay_count=None):
    return predictor.featurizer.build_batch(build_windows(predictor, stays).select(slice(stay_count)))


def build_graph(artifact):
    return InferenceGraph(artifact.build_network(), artifact.build_lookup_tables())


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.clone], ids=["numpy", "torch"])
@torch.no_grad()
def test_transformer_block_matches_torch_modules_for_all_tokens_and_for_one(convert):
    torch.manual_seed(0)
    reference = nn.ModuleDict(
        {
            "attention_norm": nn.LayerNorm(16),
            "query": nn.Linear(16, 16),
            "key": nn.Linear(16, 16, bias=False),
            "value": nn.Linear(16, 16, bias=False),
            "output": nn.Linear(16, 16),
            "feed_forward": nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)),
        }
    )
    states = torch.randn(5, 7, 16)
    mask = MASKED_LOGIT * (torch.rand(5, 7) < 0.3)
    mask[:, 3] = 0
    query, key, value = (
        reference[name](reference.attention_norm(states)).unflatten(2, (2, 8)).transpose(1, 2)
        for name in ("query", "key", "value")
    )
    attended = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
    residual = states + reference.output(attended.transpose(1, 2).flatten(2))
    expected = (residual + reference.feed_forward(residual)).numpy()

    weights = {name: convert(tensor) for name, tensor in reference.state_dict().items()}
    block = TransformerBlock(Scope.from_weights(weights), width=16, head_count=2)
    np.testing.assert_allclose(block(convert(states), convert(mask)), expected, atol=1e-5)
    np.testing.assert_allclose(block.forward_token(convert(states), convert(mask), 3), expected[:, 3], atol=1e-5)


def test_weight_with_wrong_shape_raises_error_with_its_name():
    scope = Scope.from_weights({"head.weight": np.zeros((4, 3))})
    with pytest.raises(ValueError, match=r"head\.weight has shape \(4, 3\), expected \(3, 4\)"):
        Linear(scope / "head", input_size=4, output_size=3)


def test_initial_weights_follow_the_seed_and_only_parameters_require_gradients():
    config = NetworkConfig("full", category_count=10, feasible_radius_m=30.0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        weights = init_weights(config, FeatureSet.create_default())
        torch.manual_seed(0)
        expected_embedding = 0.1 * torch.randn(10, config.category_width)
        expected_projection = nn.Linear(weights["prior.project.weight"].shape[1], config.width)
    assert weights["embedding.vectors"].equal(expected_embedding)
    assert weights["prior.project.weight"].equal(expected_projection.weight)
    assert weights["prior.project.bias"].equal(expected_projection.bias)
    assert not weights["scorer.output.weight"].any()
    assert {name for name, weight in weights.items() if not weight.requires_grad} == {
        "sharpness",
        "prior.position",
        *(f"scorer.standardize_{inputs}.{name}" for inputs in ("pair", "context") for name in ("scale", "shift")),
    }


def test_scoring_on_cpu_does_not_import_torch(city, model_directory, tmp_path):
    city.unlabelled.head(50).write_parquet(tmp_path / "stays.parquet")
    program = (
        "import sys, poiformer;"
        "visits = poiformer.load(sys.argv[1], 'cpu').attribute('stays.parquet');"
        "print(len(visits), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, model_directory], cwd=tmp_path) == b"50 False\n"


def test_target_categories_are_masked(city, model):
    batch = build_batch(model._predictor, city.test)
    target_token = model._artifact.settings.features.build_params().earlier_token_count
    assert set(batch.token_set[:, target_token]) == {MASKED_SET}
    assert (batch.token_set[:, target_token - 1] != MASKED_SET).mean() > 0.9


@pytest.mark.parametrize("convert", [np.copy, torch.tensor], ids=["numpy", "torch"])
def test_attention_matches_its_formula(convert):
    rng = np.random.default_rng(0)
    biases, queries, keys, values = (
        rng.normal(0, 3, shape).astype(np.float32) for shape in ((3, 7, 12), (3, 7), (3, 4, 12), (4, 12, 8))
    )
    biases[0, 0] = -200
    query_stay = np.array([0, 0, 1, 1, 1, 3, 3], np.int32)
    weights = expit(biases + queries[:, :, None] + keys[:, query_stay])
    expected = np.einsum("his,isv->hvi", weights, values[query_stay]).reshape(24, 7)
    arguments = [convert(array) for array in (biases, queries, keys, values, query_stay)]
    np.testing.assert_allclose(get_backend(arguments[0]).attend(*arguments), expected, atol=1e-4)


def test_network_reads_spots_in_any_order_and_ignores_padding(city, model):
    graph = build_graph(model._artifact)
    batch = build_batch(model._predictor, city.unlabelled, 600)
    expected = graph(batch)
    reversed_batch = batch._replace(spots=batch.spots[:, ::-1], links=batch.links[:, ::-1])
    np.testing.assert_allclose(graph(reversed_batch), expected, atol=1e-4)
    is_padding = batch.spots[:, :, :1] == 0
    np.testing.assert_allclose(
        graph(batch._replace(links=batch.links + is_padding[batch.pair_stay])), expected, atol=1e-4
    )
    assert np.abs(graph(batch._replace(spots=0 * batch.spots)) - expected).max() > 0.1


def test_fixed_shape_engine_matches_numpy_engine_with_two_batches_in_flight(city, model):
    predictor = model._predictor
    engine = FixedShapeEngine(build_graph(predictor.artifact), "cuda" if torch.cuda.is_available() else "cpu")
    windows = build_windows(predictor, city.test)
    for stay_counts in ((127, 100), (1, 3), (128, 600)):
        batches = [predictor.featurizer.build_batch(windows.select(slice(count))) for count in stay_counts]
        futures = [engine.submit(batch) for batch in batches]
        for batch, get_probabilities in zip(batches, futures, strict=True):
            np.testing.assert_allclose(get_probabilities(), predictor.engine.submit(batch)(), atol=1e-5)


def test_paper_method_scores_by_equation_6_in_both_backends(city):
    predictor = poiformer.train(city.pois, city.train, method="paper", effort=0.03, device="cpu")._predictor
    graph = build_graph(predictor.artifact)
    batch = build_batch(predictor, city.test, 50)
    torch_probabilities = FixedShapeEngine(graph, "cpu").submit(batch)()
    np.testing.assert_allclose(torch_probabilities, predictor.engine.submit(batch)(), atol=1e-4)

    assert not batch.tokens[:, 8, XYZ_KM].any()  # the target's position is masked

    network = graph.network
    lookup_features = graph.tables(batch)
    log_kde = lookup_features[:, network.features.lookup.index("log_kde")]
    scores = network(batch, lookup_features).logits / network.inverse_temperature
    _, category_log_prior = network.predict_categories(batch)
    distance_m = network.get_pair_feature(batch, "distance_m")
    is_feasible = (batch.pair_slot >= FIRST_CANDIDATE_SLOT) & (distance_m <= network.config.feasible_radius_m)
    set_shares = predictor.artifact.build_categories().shares
    checked_set_sizes = set()
    for pair in np.flatnonzero(is_feasible):
        stay = batch.pair_stay[pair]
        categories = set_shares[[int(batch.pair_set[pair])]].indices
        same_set_pairs = np.flatnonzero((batch.pair_stay == stay) & (batch.pair_set == batch.pair_set[pair]))
        nearest_pair = same_set_pairs[distance_m[same_set_pairs].argmin()]
        expected = log_kde[nearest_pair] + category_log_prior[stay, categories].sum() - distance_m[pair] / 1000
        assert float(scores[stay, batch.pair_slot[pair]]) == pytest.approx(float(expected), abs=1e-3)
        checked_set_sizes.add(len(categories))
    assert checked_set_sizes == {1, 2}


def test_baseline_is_blended_with_full_weight_without_confirmations(city, model):
    network = model._artifact.build_network()
    batch = build_batch(model._predictor, city.unlabelled)
    weight = network.config.baseline_weight
    assert 0 < weight <= 1 / (1 + 240 / 15)  # the limit for 240 training users with complete labels
    baseline = sum(network.get_pair_feature(batch, name) for name in ("context_free", "run_gain", "cluster_fit")) / 2
    blended = network.blend_with_baseline(batch, np.ones(len(baseline)))
    is_listed = batch.pair_slot != UNLISTED_SLOT
    np.testing.assert_allclose(blended[is_listed], (1 - weight + weight * baseline)[is_listed], atol=1e-5)


def test_baseline_weight_falls_with_confirmations(city, model):
    network = model._artifact.build_network()
    weights = network.compute_baseline_weights(build_batch(model._predictor, city.test))
    assert np.median(weights) < network.config.baseline_weight / 4
