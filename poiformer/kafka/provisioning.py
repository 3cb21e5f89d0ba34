"""Creation of missing topics, and the start-up checks of existing ones."""

import logging

from aiokafka import errors
from aiokafka.admin import NewTopic

from poiformer.errors import CleanupPolicyError, PartitionCountChangedError, TopicNotFoundError
from poiformer.kafka.admin import AdminClient, TopicCreationResult
from poiformer.kafka.aiokafka_adapter import TopicMetadata
from poiformer.kafka.topic_validation import check_topic_configs
from poiformer.kafka.topics import ACL_ADVICE, DEFAULT_REPLICATION_FACTOR, NEW_GROUP_ADVICE, Topics

log = logging.getLogger(__name__)

_SUCCESS_CODES = (errors.NoError.errno, errors.TopicAlreadyExistsError.errno)
_CONFIG_REJECTED_CODES = (
    errors.PolicyViolationError.errno,
    errors.InvalidConfigurationError.errno,
    errors.InvalidRequestError.errno,
)


async def create_missing_topics(
    admin: AdminClient, topics: Topics, names: list[str], max_replication_factor: int = DEFAULT_REPLICATION_FACTOR
) -> dict[str, TopicMetadata]:
    """Create the topics in `names` that do not exist, and return the metadata of all of `names`.

    The replication factor starts at `max_replication_factor`, and is decremented until the controller accepts it.
    It cannot be derived from the metadata, which omits a broker that is down while the controller counts it.
    """
    existing_topics, _ = await admin.describe_topics(names)
    missing_names = [name for name in names if name not in existing_topics]
    replication_factor = max_replication_factor
    while missing_names:
        configs = topics.build_configs(replication_factor)
        new_topics = [
            NewTopic(name, topics.partition_count, replication_factor, topic_configs=configs[name])
            for name in missing_names
        ]
        results = await admin.create_topics(new_topics)
        failures = {name: result for name, result in results.items() if result.error_code not in _SUCCESS_CODES}
        for name, result in failures.items():
            if result.error_code != errors.InvalidReplicationFactorError.errno or replication_factor == 1:
                raise _build_creation_error(name, result)
        missing_names = list(failures)
        replication_factor -= 1
    return await admin.wait_for_topics(names)


def _build_creation_error(name: str, result: TopicCreationResult) -> TopicNotFoundError:
    advice = "have it created with the command that poiformer topics prints"
    if result.error_code in _CONFIG_REJECTED_CODES:
        advice = "if that names a setting, run poiformer topics --broker HOST:PORT --without SETTING"
    return TopicNotFoundError(
        f"topic {name} does not exist and cannot be created ({errors.for_code(result.error_code).__name__}). "
        f'The broker\'s message is "{result.error_message or ""}": {advice}'
    )


async def provision_topics(
    admin: AdminClient, topics: Topics, max_replication_factor: int = DEFAULT_REPLICATION_FACTOR
) -> dict[str, TopicMetadata]:
    """Create the missing `topics`, validate all of them, and return their metadata.

    A partition count or cleanup policy that would lose state is an error. A config that only weakens a guarantee
    is logged as a warning.
    """
    metadata = await create_missing_topics(admin, topics, list(topics.build_configs()), max_replication_factor)
    for name in (topics.journal, topics.changelog):
        partition_count = metadata[name].partition_count
        if partition_count != topics.partition_count:
            raise PartitionCountChangedError(
                f"topic {name} has {partition_count} partitions, but --partitions is {topics.partition_count}. "
                f"The partition count determines where each user is stored: pass --partitions {partition_count}, "
                f"or {NEW_GROUP_ADVICE}"
            )

    _, broker_count = await admin.describe_topics([])
    expected_replication_factor = min(broker_count, max_replication_factor)
    under_replicated = [
        name for name, topic in metadata.items() if topic.replication_factor < expected_replication_factor
    ]
    if under_replicated:
        log.warning(
            "These topics have fewer than the %d replicas that the cluster can provide: %s",
            expected_replication_factor,
            ", ".join(under_replicated),
        )

    configs = {name: await admin.fetch_topic_config(name) for name in metadata}
    if unauthorized := [name for name, config in configs.items() if config is None]:
        log.warning("No permission to check the config of %s: %s", ", ".join(unauthorized), ACL_ADVICE)
    readable_configs = {name: config for name, config in configs.items() if config}
    for name, config in readable_configs.items():
        _check_cleanup_config(topics, name, config)
    for warning in check_topic_configs(topics, readable_configs, metadata):
        log.warning("%s", warning)
    return metadata


def _check_cleanup_config(topics: Topics, name: str, config: dict[str, str]) -> None:
    """Raise CleanupPolicyError if Kafka would delete records that topic `name` must keep. For an input, only log it."""
    policy = config.get("cleanup.policy", "")
    if name == topics.changelog:
        expires = "delete" in policy and any(config.get(f"retention.{unit}") != "-1" for unit in ("ms", "bytes"))
        if policy and (expires or "compact" not in policy):
            raise CleanupPolicyError(
                f"topic {name} has cleanup.policy={policy}, so it would lose stored users or retain erased ones: "
                "set cleanup.policy=compact on it"
            )
    elif "compact" in policy and name not in topics.inputs:
        raise CleanupPolicyError(
            f"topic {name} has cleanup.policy={policy}, so it would retain only one record for each user: "
            "set cleanup.policy=delete on it"
        )
    elif "compact" in policy:
        log.warning("Topic %s is compacted: of unread records with the same key, Kafka may retain only the last", name)
    if name in topics.inputs and config.get("message.timestamp.type") == "CreateTime":
        log.info(
            "Topic %s has message.timestamp.type=CreateTime, so Kafka deletes records with old timestamps early: "
            "message.timestamp.type=LogAppendTime prevents that",
            name,
        )
