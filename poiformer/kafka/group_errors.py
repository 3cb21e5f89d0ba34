"""Error messages for a JoinGroup request that the broker rejects."""

from aiokafka import errors

from poiformer.errors import AccessDeniedError, KafkaClusterError, PoiformerError
from poiformer.kafka.admin import translate_error
from poiformer.kafka.aiokafka_adapter import GroupMaxSizeReachedError
from poiformer.kafka.topics import ACL_ADVICE


def translate_group_error(error: Exception, group: str, session_timeout_ms: int) -> PoiformerError:
    prefix = f"Kafka refuses to let this worker join group {group!r}"
    if isinstance(error, errors.GroupAuthorizationFailedError):
        return AccessDeniedError(f"{prefix}: no Read permission on the group; {ACL_ADVICE}")
    if isinstance(error, errors.InvalidSessionTimeoutError):
        cause = (
            f"--session-timeout {session_timeout_ms / 1000:g}s is outside the broker's range from "
            "group.min.session.timeout.ms to group.max.session.timeout.ms, which is 6s to 30m by default"
        )
    elif isinstance(error, errors.InconsistentGroupProtocolError):
        cause = "the group has members that are not poiformer workers; stop them, or choose another --group"
    elif isinstance(error, GroupMaxSizeReachedError):
        cause = "the group already has the broker's group.max.size members; run fewer workers"
    else:
        return translate_error(error)
    return KafkaClusterError(f"{prefix}: {cause}")
