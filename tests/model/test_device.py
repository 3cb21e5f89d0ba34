import gc
import threading

import numpy as np
import pytest
import torch

import poiformer
from poiformer.model.device import CPU, CUDA, resolve_device
from poiformer.model.engine import InferenceGraph
from poiformer.model.gpu_engine import FixedShapeEngine
from tests.inference.comparison import assert_equal_visits
from tests.kafka_harness import wait_until

requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA calls must fail in this test")


@pytest.fixture
def reported_gpu(monkeypatch, caplog):
    """Make `has_gpu` return True, whether or not a GPU works."""
    caplog.set_level("INFO")
    monkeypatch.setattr("poiformer.model.device.has_gpu", lambda: True)


@requires_no_gpu
def test_unusable_gpu_falls_back_to_cpu_with_auto_and_raises_with_cuda(
    reported_gpu, model_directory, model, city, caplog
):
    stays = city.unlabelled.head(50)
    assert_equal_visits(poiformer.load(model_directory).attribute(stays), model.attribute(stays))
    assert "Using the CPU, since the GPU failed" in caplog.text
    with pytest.raises(poiformer.PoiformerError, match="the GPU failed"):
        poiformer.load(model_directory, "cuda")


@requires_no_gpu
def test_training_with_unusable_gpu_falls_back_to_cpu(reported_gpu, city):
    stays = city.unlabelled.head(50)
    auto_model = poiformer.train(city.pois, effort=0.01, device="auto")
    cpu_model = poiformer.train(city.pois, effort=0.01, device="cpu")
    assert_equal_visits(auto_model.attribute(stays), cpu_model.attribute(stays))


@pytest.mark.parametrize(("gpu_error", "expected_device"), [(1e-5, CUDA), (1e-3, CPU), (np.nan, CPU)])
def test_auto_selects_gpu_only_if_it_matches_cpu(reported_gpu, caplog, gpu_error, expected_device):
    def score_trial_batch(device):
        return np.array([0.5 + (gpu_error if device == CUDA else 0)])

    assert resolve_device("auto", score_trial_batch) == expected_device
    assert ("Using the GPU" if expected_device == CUDA else "Using the CPU") in caplog.text


def test_engines_from_different_threads_load_run_and_free_on_one_device_thread(model):
    predictor = model._predictor
    thread_ids = []

    class ThreadRecordingGraph:
        def __init__(self):
            self._graph = InferenceGraph(predictor.artifact.build_network(), predictor.artifact.build_lookup_tables())

        def map_tensors(self, convert):
            thread_ids.append(threading.get_ident())
            self._graph = self._graph.map_tensors(convert)
            return self

        def __call__(self, batch):
            thread_ids.append(threading.get_ident())
            return self._graph(batch)

        def __del__(self):
            thread_ids.append(threading.get_ident())

    def run_new_engine():
        engine = FixedShapeEngine(ThreadRecordingGraph(), CPU)
        engine.submit(predictor._build_trial_batch())()

    loader_thread = threading.Thread(target=run_new_engine)
    loader_thread.start()
    loader_thread.join()
    run_new_engine()
    gc.collect()
    wait_until(lambda: len(thread_ids) == 6, "both engines to be freed")
    assert len(set(thread_ids)) == 1
    assert thread_ids[0] != threading.get_ident()
