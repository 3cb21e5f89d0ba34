"""The Faust pipelines: an agent and a RocksDB table, with Faust's defaults. --paper selects the paper's model."""

import faust

from benchmarks.peers.job import NearestPoiJob, parse_arguments

options = parse_arguments()
if options.paper:
    from benchmarks.peers.paper_model import PaperModelJob

    job: NearestPoiJob = PaperModelJob(options.city)
else:
    job = NearestPoiJob(options.city)

app = faust.App(
    options.group,
    broker=f"kafka://{options.broker}",
    store="rocksdb://",
    datadir=options.data_dir,
    topic_partitions=options.partitions,
    web_enabled=False,
)
visits_topic = app.topic(options.visits_topic)
history_table = app.Table("history", default=list)


@app.agent(app.topic(options.stays_topic))
async def attribute_stays(stays: faust.StreamT) -> None:
    async for stay in stays:
        user_id = stay["user_id"]
        visit, history = job.process_stay(stay, history_table[user_id])
        history_table[user_id] = history
        await visits_topic.send(key=user_id.encode(), value=visit)


app.finalize()
# At the level WARN, Faust shows a spinner, which enables DEBUG logging.
faust.Worker(app, loglevel="info").execute_from_commandline()
