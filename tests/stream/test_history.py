"""Backfilling users' state with `send --history`."""

import polars as pl

from poiformer.schema.row_layout import LOOKBACK_STAYS
from poiformer.simulation.city import simulate_stays
from tests.faults.verifier import JSON_VISIT_SCHEMA, assert_visits_match
from tests.kafka_harness import to_records


def test_live_visits_after_history_match_attribution_of_the_whole_file(service, city, model, run_cli, tmp_path):
    stays = simulate_stays(city.pois, 4, 90).drop("confirmed_poi_id", "confirmed_no_poi").sort("user_id", "arrival")
    rank_from_end = pl.int_range(pl.len(), 0, -1).over("user_id")
    history = stays.filter(rank_from_end > 10)
    live_stays = stays.filter(rank_from_end <= 12)  # two stays of each user are also in the history
    history_counts = history["user_id"].value_counts()["count"]
    assert history_counts.max() > 300
    history.write_parquet(tmp_path / "history.parquet")

    service.create_stays_topic()
    topic_options = ("--broker", service.address, "--stays-topic", service.topics.stays)
    result = run_cli("send", "--history", "--stays", "history.parquet", *topic_options)
    sent_count = history_counts.clip(upper_bound=LOOKBACK_STAYS).sum()
    assert f"Sent {sent_count:,} records" in result.stdout
    worker = service.start_worker().wait_until_ready()
    service.wait_until_committed()
    assert service.wait_for_visits() == []
    assert worker.read_metric("records_total", result="history") == sent_count

    service.send_records(to_records(live_stays))
    # Resend the whole history, including the stays that are too old to be stored.
    service.send_records([record | {"history": True} for record in to_records(history)])
    service.drain_and_finalize()
    assert service.read_records(service.topics.rejected) == []
    lines = b"\n".join(message.value() for message in service.iter_messages(service.topics.visits))
    final_visits = pl.read_ndjson(lines, schema=JSON_VISIT_SCHEMA).filter(status="final")
    assert final_visits.height == live_stays.height
    # The overlapping stays are not compared. Only the last LOOKBACK_STAYS of the history were sent, so they have up to
    # two earlier stays fewer than in the file.
    keys = stays.filter(rank_from_end <= 10).select("user_id", "stay_id")
    actual = final_visits.join(keys, on=keys.columns)
    assert actual.height == keys.height
    assert_visits_match(actual, model.attribute(stays).join(keys, on=keys.columns), keys.columns)
