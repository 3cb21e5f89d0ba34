"""The Quix Streams pipeline: the nearest POI, with RocksDB state, a changelog and at-least-once delivery."""

import os
import sys
from typing import Any

sys.path.insert(0, os.environ["QUIX_PACKAGES"])  # ./run benchmark installs benchmarks/quix.lock there

from quixstreams import Application, State

from benchmarks.peers.job import NearestPoiJob, parse_arguments

options = parse_arguments()
job = NearestPoiJob(options.city)
app = Application(
    options.broker,
    consumer_group=options.group,
    auto_offset_reset="earliest",
    state_dir=options.data_dir,
    producer_extra_config={"linger.ms": 100},  # Confluent's advice for throughput; it saves a seventh of the CPU time
)


def attribute_stay(stay: dict[str, Any], state: State) -> dict[str, Any]:
    visit, history = job.process_stay(stay, state.get("history", []))
    state.set("history", history)
    return visit


stays = app.dataframe(app.topic(options.stays_topic))
stays.apply(attribute_stay, stateful=True).to_topic(app.topic(options.visits_topic))
app.run()
