"""Prometheus metrics of a worker. No label contains a user id, a POI or a position."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import get_args

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily

from poiformer.monitoring.health import Health
from poiformer.monitoring.rate_limited_log import RateLimitedLog
from poiformer.schema.visits import Outcome, Status
from poiformer.utils.arrays import Bools, Floats, Ints

_STATUSES = get_args(Status)
_OUTCOMES = (*get_args(Outcome), "withheld")
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5, 30, 300, 3600)
_BATCH_SIZE_BUCKETS = (1, 4, 16, 64, 256, 1024, 4096)
_CONFIDENCE_BUCKETS = tuple(step / 10 for step in range(1, 11))


class ArrayHistogram:
    """A histogram that observes a whole array at once. prometheus_client's costs microseconds for each value."""

    def __init__(self, name: str, description: str, upper_bounds: Sequence[float], registry: CollectorRegistry) -> None:
        self._name = f"poiformer_{name}"
        self._description = description
        self._upper_bounds = upper_bounds
        self._bucket_counts = np.zeros(len(upper_bounds) + 1, np.int64)  # the last bucket is +Inf
        self._sum = 0.0
        registry.register(self)

    def observe(self, values: Floats | Ints) -> None:
        bucket_indexes = np.searchsorted(self._upper_bounds, values)
        self._bucket_counts = self._bucket_counts + np.bincount(bucket_indexes, minlength=len(self._bucket_counts))
        self._sum += float(values.sum())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bound_labels = [*(str(float(bound)) for bound in self._upper_bounds), "+Inf"]
        buckets = list(zip(bound_labels, self._bucket_counts.cumsum().tolist(), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()
        self.health = Health()
        self.input_log = RateLimitedLog()
        ProcessCollector(registry=self.registry)

        def add_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(name, description, labels, namespace="poiformer", registry=self.registry)

        def add_gauge(name: str, description: str, *labels: str) -> Gauge:
            return Gauge(name, description, labels, namespace="poiformer", registry=self.registry)

        def add_histogram(name: str, description: str, upper_bounds: Sequence[float]) -> ArrayHistogram:
            return ArrayHistogram(name, description, upper_bounds, self.registry)

        self.records = add_counter("records", "Valid input records, by processing result.", "result")
        self._rejections = add_counter("rejections", "Input records sent to the rejected topic.", "reason")
        self.detected_stays = add_counter("detected_stays", "Changes to stays detected in pings.", "change")
        self._unknown_confirmations = add_counter(
            "unknown_confirmations", "Stays whose confirmed POI is not in the catalogue."
        )
        self.trimmed_offsets = add_counter("trimmed_offsets", "Input offsets that Kafka deleted before they were read.")
        self.expired_users = add_counter("expired_users", "Users deleted after --retention.")
        self.changelog_bytes = add_counter("changelog_bytes", "Bytes of trajectories written to the changelog.")
        self.model_reload_failures = add_counter("model_reload_failures", "New models that failed to load.")
        self._visits = add_counter("visits", "Visits emitted.", "status", "outcome")
        self._changed_visits = add_counter("changed_visits", "Final visits whose POI differs from the provisional one.")
        self._stage_time_s = add_counter("stage_seconds", "Time spent in each stage.", "stage")

        self.lag_records = add_gauge("lag_records", "Records not yet read from this worker's partitions.", "source")
        self.users = add_gauge("users", "Users with a stored trajectory.")
        self.tracks = add_gauge("tracks", "Users with stored pings.")
        self.state_bytes = add_gauge("state_bytes", "Size of RocksDB.")
        self.pending_visits = add_gauge("pending_visits", "Stays without a final visit yet.")
        self.oldest_pending_age_s = add_gauge(
            "oldest_pending_age_seconds", "Upper bound on the age of the oldest stay without a final visit."
        )
        self.finalize_after_s = add_gauge("finalize_after_seconds", "The --finalize-after setting.")
        self.feed_warning = add_gauge("feed_warning", "1 while drift detection reports this warning.", "code")
        self.feed_signal = add_gauge("feed_signal", "Drift signals of the live and training data.", "signal", "feed")
        self.model_info = add_gauge("model_info", "The model in use.", "version", "device")
        ready = add_gauge("ready", "1 once partitions are restored and input is being consumed.")
        ready.set_function(lambda: self.health.is_ready)

        self.latency_s = add_histogram(
            "latency_seconds", "Time from a stay's Kafka timestamp to its visit.", _LATENCY_BUCKETS_S
        )
        self._batch_visits = add_histogram("batch_visits", "Visits scored in one batch.", _BATCH_SIZE_BUCKETS)
        self._confidence = add_histogram("confidence", "The probability of final visits.", _CONFIDENCE_BUCKETS)

        # Export these series at 0 from the start, so that rate() has data before their first increment.
        for status, outcome in product(_STATUSES, _OUTCOMES):
            self._visits.labels(status, outcome)
        self._rejections.labels("bad_json")

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the wall time of the block to poiformer_stage_seconds_total."""
        start_time = time.perf_counter()
        yield
        self._stage_time_s.labels(stage).inc(time.perf_counter() - start_time)

    def count_rejection(self, reason: str) -> None:
        self._rejections.labels(reason).inc()
        self.input_log.count_records(f"rejected as {reason}")

    def count_unknown_confirmations(self, count: int) -> None:
        if count:
            self._unknown_confirmations.inc(count)
            self.input_log.count_records("scored as unconfirmed (confirmed_poi_id is not in the catalogue)", count)

    def count_visits(
        self, is_final: Ints, has_poi: Bools, is_withheld: Bools, probability: Floats, changed_count: int
    ) -> None:
        """Count a batch of visits. Each array has one element for each visit, and `is_final` is 0 or 1.

        `changed_count` is the number of final visits whose POI differs from that of the provisional visit.
        """
        # `is_final` is an index into _STATUSES, and `~has_poi` is an index into _OUTCOMES.
        outcome_index = np.where(is_withheld, _OUTCOMES.index("withheld"), ~has_poi)
        counts = np.bincount(is_final * len(_OUTCOMES) + outcome_index).tolist()
        for labels, count in zip(product(_STATUSES, _OUTCOMES), counts, strict=False):
            if count:
                self._visits.labels(*labels).inc(count)
        self._changed_visits.inc(changed_count)
        self._batch_visits.observe(np.array([len(is_final)]))
        self._confidence.observe(probability[is_final == 1])
