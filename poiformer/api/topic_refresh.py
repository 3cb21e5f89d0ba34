"""The implementation of `poiformer refresh --broker`."""

from pathlib import Path

from poiformer.api.model import Model
from poiformer.batch.refresh_from_topic import count_topic_events
from poiformer.batch.topic_events import TopicReader
from poiformer.inference.predictor import Predictor
from poiformer.io.sources import ReadOptions
from poiformer.kafka.config import ConnectionConfig
from poiformer.kafka.topics import Topics
from poiformer.model import persistence
from poiformer.model.config import Device
from poiformer.model.digest_key import load_key, resolve_key_file
from poiformer.model.rolled_back_offsets import read_rolled_back_ranges
from poiformer.utils.progress import ProgressReporter


def refresh_from_topic(
    model_directory: Path,
    output_directory: Path,
    connection: ConnectionConfig,
    topics: Topics,
    read_options: ReadOptions,
    ignore_warnings: bool,
    key_file: Path | None,
    device: Device,
    progress: ProgressReporter,
) -> Model:
    """Add the new records of `topics.stays` to the model's POI statistics, and save it to `output_directory`.

    The whole topic is read, because earlier stays provide context and may since have been confirmed or removed.
    """
    key_path = resolve_key_file(key_file, model_directory, output_directory)
    with persistence.begin_refresh(output_directory, key_path) as commit:
        artifact = persistence.load_model(model_directory)
        key = load_key(key_path, artifact.ledger.key_id)
        rolled_back_ranges = read_rolled_back_ranges(model_directory) + read_rolled_back_ranges(output_directory)
        reader = TopicReader(
            connection,
            topics,
            read_options.columns,
            read_options.get_time_format(),
            artifact.settings.consumed_offsets,
            rolled_back_ranges,
            read_options.create_context().user_id,
        )
        refreshed_artifact, changes, new_record_count = count_topic_events(
            Predictor(artifact, device), reader, key, ignore_warnings, progress
        )
        # An in-place refresh without new records saves nothing, so that the workers do not reload the model.
        if new_record_count or output_directory.resolve() != model_directory.resolve():
            artifact = commit(refreshed_artifact)
    return Model(artifact, device, changes)
