"""Synchronize a DuckDB table with the visits topic, and print the daily visitor count of each POI.

    python examples/visits_to_duckdb.py 127.0.0.1:9092 visits visits.duckdb

The script is idempotent: reading a visit twice does not change the table.
"""

import sys
from pathlib import Path

import duckdb
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

CREATE_TABLES_SQL = """
CREATE TABLE IF NOT EXISTS visits (
    user_id TEXT, stay_id TEXT, revision BIGINT, status TEXT, local_date DATE, poi_id TEXT,
    PRIMARY KEY (user_id, stay_id));
CREATE TABLE IF NOT EXISTS erasures (user_id TEXT PRIMARY KEY, revision BIGINT);
CREATE TABLE IF NOT EXISTS positions (part INTEGER PRIMARY KEY, next_offset BIGINT);
"""
LOAD_BATCH_SQL = """
CREATE OR REPLACE TEMP TABLE batch AS SELECT unnest(from_json(value, '{"user_id": "TEXT", "stay_id": "TEXT",
    "revision": "BIGINT", "status": "TEXT", "local_date": "DATE", "poi_id": "TEXT"}')) FROM unnest(?) AS records(value)
"""
# The highest revision wins. A withdrawal is kept as a row without a POI, so that a duplicate cannot restore it.
MERGE_BATCH_SQL = """
INSERT INTO erasures SELECT user_id, max(revision) FROM batch WHERE status = 'erased' GROUP BY user_id
    ON CONFLICT DO UPDATE SET revision = greatest(revision, excluded.revision);
INSERT INTO visits SELECT DISTINCT ON (user_id, stay_id) * FROM batch WHERE status <> 'erased' ORDER BY revision DESC
    ON CONFLICT DO UPDATE SET revision = excluded.revision, status = excluded.status,
        local_date = excluded.local_date, poi_id = excluded.poi_id
    WHERE excluded.revision > revision;
DELETE FROM visits USING erasures WHERE visits.user_id = erasures.user_id AND visits.revision < erasures.revision;
"""
DAILY_VISITORS_SQL = """
SELECT local_date, poi_id, count(DISTINCT user_id) FROM visits WHERE poi_id IS NOT NULL GROUP BY ALL ORDER BY ALL
"""

broker, topic, database_path = sys.argv[1:]
with duckdb.connect(Path(database_path)) as database:
    database.execute(CREATE_TABLES_SQL)
    next_offsets = dict(database.execute("FROM positions").fetchall())
    consumer = Consumer(
        {
            "bootstrap.servers": broker,
            "group.id": "duckdb",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "earliest",
        }
    )
    remaining_partitions = set(consumer.list_topics(topic, timeout=30).topics[topic].partitions)
    consumer.assign(
        [TopicPartition(topic, partition, next_offsets.get(partition, 0)) for partition in remaining_partitions]
    )
    while remaining_partitions:
        values = []
        for message in consumer.consume(50_000, timeout=1):
            if not message.error():
                values.append(message.value().decode())
                next_offsets[message.partition()] = message.offset() + 1
            elif message.error().code() == KafkaError._PARTITION_EOF:
                remaining_partitions.discard(message.partition())
            else:
                raise KafkaException(message.error())
        if values:
            database.begin()  # the visits and the offsets are committed atomically
            database.execute(LOAD_BATCH_SQL, [values]).execute(MERGE_BATCH_SQL)
            database.executemany("INSERT OR REPLACE INTO positions VALUES (?, ?)", list(next_offsets.items()))
            database.commit()
    consumer.close()
    for local_date, poi_id, visitor_count in database.execute(DAILY_VISITORS_SQL).fetchall():
        print(local_date, poi_id, visitor_count, sep="\t")
