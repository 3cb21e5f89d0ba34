"""Exceptions whose message is addressed to the user, one class for each kind of failure."""

from collections.abc import Iterator
from contextlib import contextmanager


class PoiformerError(Exception):
    """An error that the user can correct. The command line prints it as one line, without a traceback."""


# Options and input


class InvalidOptionError(PoiformerError):
    """An option, an argument or the --kafka-config file is invalid."""


class MissingExtraError(PoiformerError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into a MissingExtraError, which says that `feature` needs `extra`."""
    try:
        yield
    except ModuleNotFoundError:
        raise MissingExtraError(
            f'{feature} needs the {extra} extra: pip install ".[{extra}]" in the checkout'
        ) from None


class InvalidRecordError(PoiformerError):
    """One input record is invalid. `reason` is a short code from a fixed set, so it is safe as a metric label."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class InvalidInputError(PoiformerError):
    """A whole input file or data frame is unusable."""


class UnsafeOutputError(PoiformerError):
    """The output would overwrite an input, or a file that poiformer did not write."""


class StayNotFoundError(PoiformerError):
    """The requested stay is not in the input."""


# Models


class ModelNotFoundError(PoiformerError):
    """The model directory has no manifest, or no previous manifest to roll back to."""


class CorruptModelError(PoiformerError):
    """A file of the model is missing or has been modified."""


class NewerFormatError(PoiformerError):
    """A model, a user record or a journal record has a format version that only a later release can read."""


class UnsupportedFormatError(PoiformerError):
    """A model or stored state has a format version that no release wrote, so there is no migration for it."""


class RefreshRejectedError(PoiformerError):
    """A refresh would lose too much of what the model has learned, or would ignore its input."""


class ModelReplacedError(PoiformerError):
    """Another writer replaced the model that a refresh started from. Saving the refresh would undo that write."""


class DigestKeyError(PoiformerError):
    """The key file is missing, too short, inside a model directory, or not the one that the model was trained with."""


class GpuUnavailableError(PoiformerError):
    """--device cuda was given, but there is no GPU or it fails the trial batch."""


# Kafka and stored state


class KafkaClusterError(PoiformerError):
    """The cluster is unreachable, runs an unsupported version, or failed a request."""


class RegistryRequestError(PoiformerError):
    """The schema registry rejected the credentials or the visit schema, or the URL does not point to a registry."""


class AccessDeniedError(PoiformerError):
    """A required ACL is missing."""


class WorkerFencedError(PoiformerError):
    """Another worker has taken over this worker's partitions and fenced its producer."""


class TopicNotFoundError(PoiformerError):
    """A topic does not exist, and this process cannot create it."""


class CleanupPolicyError(PoiformerError):
    """A topic's cleanup.policy would lose records."""


class PartitionCountChangedError(PoiformerError):
    """--partitions differs from the partition count with which the state was stored."""


class JournalGapError(PoiformerError):
    """The journal lacks records that have not yet been applied to the stored state."""


class ChangelogTruncatedError(PoiformerError):
    """Records were deleted from the changelog, so the state cannot be restored."""


class CorruptStateError(PoiformerError):
    """A stored user record cannot be decoded."""


# Local processes


class PortInUseError(PoiformerError):
    """The port of the metrics endpoint or of the local broker is already in use."""


class ProcessFailedError(PoiformerError):
    """The local broker or the demo's worker failed to start, or exited unexpectedly."""
