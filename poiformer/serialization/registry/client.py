"""An asynchronous wrapper of confluent-kafka's registry client that retries during an outage."""

import asyncio
import logging
import math
import ssl
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError

from poiformer.errors import InvalidOptionError, RegistryRequestError

log = logging.getLogger(__name__)
_REQUEST_TIMEOUT_S = 10
_RETRY_INTERVAL_S = 1
_WARNING_INTERVAL_S = 60
_INTEGER_CONFIG_KEYS = (
    "timeout",
    "cache.capacity",
    "cache.latest.ttl.sec",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
)


def derive_subject(topic: str) -> str:
    """Return the subject of the values of `topic`, under the default naming strategy."""
    return f"{topic}-value"


class RegistryClient:
    def __init__(
        self, registry_config: Mapping[str, str], configure_https: Callable[[ssl.SSLContext, bool], None]
    ) -> None:
        """`configure_https` takes a TLS context, and whether the user has set the authorities that it trusts."""
        config: dict[str, Any] = {"timeout": _REQUEST_TIMEOUT_S, "max.retries": 0, **registry_config}
        config.pop("basic.auth.credentials.source", None)  # a Java-only key that Confluent's sample files contain
        try:
            self.sync_client: Any = SchemaRegistryClient(
                config | {key: int(config[key]) for key in _INTEGER_CONFIG_KEYS if key in config}
            )
        except (ValueError, TypeError, OSError) as error:
            raise InvalidOptionError(f"the registry's settings in --kafka-config cannot be used: {error}") from None
        self._last_warning_s = -math.inf
        # confluent-kafka has no setting for a TLS context, so its own are adjusted.
        rest_client = self.sync_client._rest_client
        configure_https(rest_client.verify, "ssl.ca.location" in config)
        if rest_client.bearer_auth_credentials_source == "OAUTHBEARER":
            provider = rest_client.bearer_field_provider
            context = ssl.create_default_context()
            configure_https(context, False)
            credentials = {name: getattr(provider.client, name) for name in ("client_id", "client_secret", "scope")}
            provider.client = type(provider.client)(**credentials, verify=context)

    async def check_connection(self) -> None:
        """Raise RegistryRequestError for wrong credentials or a wrong URL. An unavailable registry is not an error."""
        try:
            await asyncio.to_thread(self.sync_client.get_schema_types)
        except SchemaRegistryError as error:
            if error.http_status_code == HTTPStatus.UNAUTHORIZED:
                raise RegistryRequestError(
                    "the schema registry refuses the login: put basic.auth.user.info=USER:PASSWORD in --kafka-config"
                ) from None
            if error.http_status_code == HTTPStatus.NOT_FOUND:
                raise RegistryRequestError(
                    "--schema-registry is not the URL of Confluent's API; Apicurio's ends in /apis/ccompat/v6 or /v7"
                ) from None
        except Exception as error:
            self._log_failure(error)

    async def call_with_retry[Result](
        self, request: Callable[[], Result], fatal_statuses: tuple[int, ...] = ()
    ) -> Result:
        """Run `request` in a thread until it succeeds, or until it fails with one of the HTTP `fatal_statuses`."""
        while True:
            try:
                return await asyncio.to_thread(request)
            except Exception as error:  # a proxy or an identity provider can cause any exception
                if isinstance(error, SchemaRegistryError) and error.http_status_code in fatal_statuses:
                    raise
                self._log_failure(error)
            await asyncio.sleep(_RETRY_INTERVAL_S)

    def _log_failure(self, error: Exception) -> None:
        """Log a warning, at most once every _WARNING_INTERVAL_S."""
        if time.monotonic() - self._last_warning_s > _WARNING_INTERVAL_S:
            self._last_warning_s = time.monotonic()
            cause = (
                f"status {error.http_status_code}" if isinstance(error, SchemaRegistryError) else type(error).__name__
            )
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                cause = "a TLS certificate is not trusted"
            log.warning("The schema registry does not answer (%s): records that need it wait", cause)
