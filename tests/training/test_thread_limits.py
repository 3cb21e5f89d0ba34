"""Training, refresh and evaluation run the numerical libraries on one thread, whatever the caller has configured."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_info, threadpool_limits

import poiformer
from poiformer.batch.training_input import read_labelled_stays
from poiformer.evaluation.baselines import rank_with_boosted_trees, rank_with_nishida
from poiformer.io.sources import ReadOptions
from poiformer.priors.pois import PoiStatistics
from poiformer.training.thread_limits import limit_blas_threads, limit_torch_threads
from poiformer.utils.progress import ignore_progress

CALLER_THREAD_COUNT = 3
CALLER_SETTINGS = {name: {CALLER_THREAD_COUNT} for name in ("blas", "openmp", "torch")}


def get_thread_counts():
    """Return the distinct thread counts of the loaded BLAS libraries, of the OpenMP runtimes and of torch."""
    counts = {"blas": set(), "openmp": set(), "torch": {torch.get_num_threads()}}
    for library in threadpool_info():
        counts[library["user_api"]].add(library["num_threads"])
    return counts


@pytest.fixture(autouse=True)
def caller_settings(model):
    """Configure several threads, after `model` is trained and the libraries are loaded."""
    original_count = torch.get_num_threads()
    with threadpool_limits(CALLER_THREAD_COUNT):
        torch.set_num_threads(CALLER_THREAD_COUNT)
        assert get_thread_counts() == CALLER_SETTINGS
        yield
    torch.set_num_threads(original_count)


def record_thread_counts(monkeypatch, owner, method_name):
    """Return a list that receives the thread counts at each call of the method."""
    samples = []
    method = getattr(owner, method_name)

    def record_and_call(*args, **kwargs):
        samples.append(get_thread_counts())
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, method_name, record_and_call)
    return samples


def assert_limited_and_restored(samples, library):
    assert {count for sample in samples for count in sample[library]} == {1}
    assert get_thread_counts() == CALLER_SETTINGS


def test_train_limits_torch_and_blas_and_restores_them(city, monkeypatch):
    samples = record_thread_counts(monkeypatch, torch.Tensor, "backward")
    poiformer.train(city.pois, city.train.head(100), effort=0.01, device="cpu")
    assert_limited_and_restored(samples, "torch")
    assert_limited_and_restored(samples, "blas")


def test_interrupted_train_restores_thread_counts(city, monkeypatch):
    def interrupt(tensor):
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.Tensor, "backward", interrupt)
    with pytest.raises(KeyboardInterrupt):
        poiformer.train(city.pois, city.train.head(100), effort=0.01, device="cpu")
    assert get_thread_counts() == CALLER_SETTINGS


def test_refresh_limits_blas_and_restores_it(city, model, monkeypatch):
    samples = record_thread_counts(monkeypatch, PoiStatistics, "compute_log_kde")
    poiformer.refresh(model, pois=city.pois, stays=city.test.head(100))
    assert_limited_and_restored(samples, "blas")


def test_evaluate_limits_blas_and_restores_it(city, model):
    samples = []

    def record_at_scoring(description, total):
        if description == "Scoring":
            samples.append(get_thread_counts())
        return ignore_progress(description, total)

    poiformer.evaluate(model, city.unlabelled.head(100), progress=record_at_scoring)
    assert_limited_and_restored(samples, "blas")


@pytest.mark.parametrize(
    ("rank_with_baseline", "owner", "method_name", "library"),
    [
        (rank_with_nishida, torch.optim.LBFGS, "step", "torch"),
        (rank_with_boosted_trees, HistGradientBoostingClassifier, "fit", "openmp"),
    ],
)
def test_baseline_limits_its_library_and_restores_it(
    city, model, monkeypatch, rank_with_baseline, owner, method_name, library
):
    [stays] = read_labelled_stays(city.test.head(100), ReadOptions(), model._artifact.catalogue, ignore_progress)
    samples = record_thread_counts(monkeypatch, owner, method_name)
    rank_with_baseline(model._artifact, stays, stays)
    assert_limited_and_restored(samples, library)


def test_overlapping_blocks_in_two_threads_restore_thread_counts():
    """The first block to enter is the first to exit, so the second starts under its limits."""
    second_entered = threading.Event()
    first_exited = threading.Event()

    def run_second_block():
        with limit_blas_threads(), limit_torch_threads():
            second_entered.set()
            assert first_exited.wait(timeout=60)
            return get_thread_counts()

    with ThreadPoolExecutor(1) as executor:
        with limit_blas_threads(), limit_torch_threads():
            future = executor.submit(run_second_block)
            assert second_entered.wait(timeout=60)
        first_exited.set()
        samples = [future.result()]
    assert_limited_and_restored(samples, "torch")
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == CALLER_THREAD_COUNT
