"""Send stays in JSON Lines from standard input to Kafka, with confluent-kafka's default settings.

python examples/produce.py 127.0.0.1:9092 stays < stays.jsonl
"""

import json
import sys

from confluent_kafka import Producer

broker, topic = sys.argv[1:]
producer = Producer({"bootstrap.servers": broker})
errors = []


def on_delivery(error, message):
    if error:
        errors.append(error)


for line_number, line in enumerate(sys.stdin, 1):
    # The worker accepts any key or none, but keying by user id preserves the order of each user's stays.
    key = str(json.loads(line)["user_id"])
    producer.produce(topic, line.strip(), key, on_delivery=on_delivery)
    if line_number % 10_000 == 0:
        producer.flush()
producer.flush()
if errors:
    sys.exit(f"{len(errors)} stays were not sent: {errors[0]}")
