"""Token providers for SASL OAUTHBEARER: OIDC client credentials, and IAM for Amazon MSK."""

import asyncio
import base64
import logging
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from urllib.parse import quote_plus, urlencode

import msgspec
from aiokafka.abc import AbstractTokenProvider

log = logging.getLogger(__name__)

type TokenFetcher = Callable[[], tuple[str, float]]  # returns a token and its lifetime in seconds

# A token is renewed after this fraction of its lifetime, so that a new connection has at least the remainder.
_RENEWAL_FRACTION = 0.5
_RETRY_BACKOFF_S = 2
_HTTP_TIMEOUT_S = 4


class TokenUnavailableError(ConnectionError):
    """A ConnectionError, so that aiokafka treats it as a failed connection and retries."""


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Caches and renews a token. One instance is shared by all connections of a process, and is thread-safe."""

    def __init__(self, fetch_token: TokenFetcher, extensions: dict[str, str]) -> None:
        self._fetch_token = fetch_token
        self._extensions = extensions
        self._lock = threading.Lock()
        self._token = ""
        self._renewal_time = 0.0  # this and the next are values of time.monotonic()
        self._expiry_time = 0.0
        self._last_error = ""  # empty if the last fetch succeeded

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        return await asyncio.to_thread(self._get_valid_token)

    def _get_valid_token(self) -> str:
        """Renew the token if that is due. If renewal fails, return the cached token until it expires."""
        with self._lock:
            now = time.monotonic()
            if now >= self._renewal_time:
                try:
                    self._token, lifetime_s = self._fetch_token()
                    self._renewal_time = now + _RENEWAL_FRACTION * lifetime_s
                    self._expiry_time = now + lifetime_s
                    self._last_error = ""
                except TokenUnavailableError as error:
                    if self._token and not self._last_error:
                        log.warning("Cannot renew the token for Kafka: %s", error)
                    self._renewal_time = time.monotonic() + _RETRY_BACKOFF_S
                    self._last_error = str(error)
            if self._last_error and time.monotonic() >= self._expiry_time:
                raise TokenUnavailableError(self._last_error)
            return self._token


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60


class _ErrorResponse(msgspec.Struct):
    error: str


@dataclass(frozen=True)
class ClientCredentials:
    """A TokenFetcher for the client credentials grant (RFC 6749, section 4.4)."""

    token_url: str
    client_id: str
    client_secret: str = field(repr=False)
    scope: str | None
    ssl_context: ssl.SSLContext

    def __call__(self) -> tuple[str, float]:
        form = {"grant_type": "client_credentials"} | ({"scope": self.scope} if self.scope else {})
        request = urllib.request.Request(self.token_url, urlencode(form).encode(), {"Accept": "application/json"})
        credentials = f"{quote_plus(self.client_id)}:{quote_plus(self.client_secret)}"
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials.encode()).decode()}")
        try:
            with urllib.request.urlopen(request, timeout=_HTTP_TIMEOUT_S, context=self.ssl_context) as response:
                body = msgspec.json.decode(response.read(), type=_TokenResponse, strict=False)
        except urllib.error.HTTPError as error:
            cause = error.reason
            with suppress(msgspec.DecodeError, OSError), error:
                cause = msgspec.json.decode(error.read(), type=_ErrorResponse).error
            raise TokenUnavailableError(f"the token endpoint returned HTTP {error.code} {cause:.80}") from None
        except (OSError, HTTPException) as error:
            cause = getattr(error, "reason", str(error))
            raise TokenUnavailableError(f"the token endpoint is unreachable ({cause})") from None
        except msgspec.DecodeError:
            raise TokenUnavailableError("the token endpoint's response has no access_token") from None
        return body.access_token, body.expires_in


def create_msk_token_fetcher(region: str) -> TokenFetcher:
    """Return a fetcher that signs tokens for `region` with credentials from AWS's default provider chain."""
    from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    from botocore.exceptions import BotoCoreError, ClientError

    def fetch_token() -> tuple[str, float]:
        try:
            token, expiry_time_ms = generate_auth_token(region)
        except AttributeError, ValueError:  # the signer does not check that the provider chain found credentials
            raise TokenUnavailableError("cannot obtain AWS credentials (the default provider chain has none)") from None
        except (BotoCoreError, ClientError) as error:
            raise TokenUnavailableError(f"cannot obtain AWS credentials ({error})") from None
        return token, expiry_time_ms / 1000 - time.time()

    return fetch_token
