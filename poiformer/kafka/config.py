"""Connection settings for Kafka and the schema registry: addresses, TLS and SASL."""

import logging
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from poiformer.errors import InvalidOptionError, require_extra
from poiformer.kafka.auth import ClientCredentials, TokenProvider, create_msk_token_fetcher
from poiformer.kafka.config_file import ConfigFile

log = logging.getLogger(__name__)

_SECURITY_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_REGISTRY_KEY_PATTERN = re.compile(r"schema\.registry\.(?!url$)(.+)|((?:basic|bearer)\.auth\..+)")
# These keys are rejected, not ignored, because they determine which servers are trusted or the client's identity.
_UNSUPPORTED_KEY_PATTERN = re.compile(
    r"ssl\.(truststore|keystore|engine|key\.pem|certificate\.pem|providers|curves|sigalgs)|sasl\.jaas"
)


class Authorities(NamedTuple):
    """Certificate authorities from --kafka-config. If neither field is set, the system's are trusted."""

    location: str | None = None  # a PEM file, or an `openssl rehash` directory
    pem: str | None = None

    def create_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(**self._get_locations())
        _disable_strict_mode(context)
        return context

    def configure_https(self, context: ssl.SSLContext, has_own_authorities: bool) -> None:
        """Make the `context` of an HTTPS client trust these authorities too, unless it `has_own_authorities`."""
        _disable_strict_mode(context)
        if any(self) and not has_own_authorities:
            context.load_verify_locations(**self._get_locations())

    def _get_locations(self) -> dict[str, Any]:
        return {
            "capath" if self.location and Path(self.location).is_dir() else "cafile": self.location,
            "cadata": self.pem,
        }


@dataclass(frozen=True)
class ConnectionConfig:
    brokers: str  # comma-separated bootstrap addresses
    client_options: dict[str, Any] = field(default_factory=dict, repr=False)  # for aiokafka
    registry_config: dict[str, str] = field(default_factory=dict, repr=False)  # for confluent-kafka's registry client
    broker_authorities: Authorities = field(default=Authorities(), repr=False)
    # The addresses in the latest cluster metadata. All clients of this config update and share the list.
    live_brokers: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def from_options(cls, brokers: str, config_file: Path | None = None, registry_url: str | None = None) -> Self:
        """Parse the values of --broker, --kafka-config and --schema-registry.

        Error messages do not quote the values, since a URL may contain a password.
        """
        brokers = brokers.replace(" ", "")
        if not re.fullmatch(r"((\[[\w:]+\]|[\w.-]+)(:\d{1,5})?(,(?!$)|$))+", brokers):
            raise InvalidOptionError("--broker must be HOST:PORT, or a comma-separated list of such addresses")
        if registry_url and not re.fullmatch(r"(https?://[^\s,]+(,(?!$)|$))+", registry_url):
            raise InvalidOptionError("--schema-registry must be a URL that starts with http:// or https://")
        registry_config = {"url": registry_url} if registry_url else {}
        if not config_file:
            return cls(brokers, registry_config=registry_config)

        config = ConfigFile(config_file)
        if registry_url:
            for key in list(config.unread_entries):
                if match := _REGISTRY_KEY_PATTERN.fullmatch(key):
                    registry_config[match[1] or match[2]] = config.unread_entries.pop(key)
        client_options, broker_authorities = _parse_security_options(config, brokers)
        client_options["client_id"] = config.pop_optional("client.id") or "poiformer"
        if config.unread_entries:
            log.warning("%s: these keys have no effect: %s", config_file, ", ".join(config.unread_entries))
        return cls(brokers, client_options, registry_config, broker_authorities)

    def get_client_options(self) -> dict[str, Any]:
        """Return the keyword arguments that are common to all aiokafka clients."""
        return {"bootstrap_servers": self.brokers.split(","), "client_id": "poiformer", **self.client_options}

    def configure_https(self, context: ssl.SSLContext, has_own_authorities: bool) -> None:
        self.broker_authorities.configure_https(context, has_own_authorities)

    @property
    def token_provider(self) -> TokenProvider | None:
        return self.client_options.get("sasl_oauth_token_provider")


def _parse_security_options(config: ConfigFile, brokers: str) -> tuple[dict[str, Any], Authorities]:
    """Return the options for aiokafka, and the authorities that are trusted for the brokers."""
    for key in config.unread_entries:
        if _UNSUPPORTED_KEY_PATTERN.match(key):
            raise config.build_error(
                f"{key} is not supported: set ssl.*.location to PEM files, and use librdkafka's sasl.* keys"
            )
    # A file with security keys must name its protocol, so that it never falls back to plaintext.
    has_security_keys = any(key.startswith(("ssl.", "sasl.", "security")) for key in config.unread_entries)
    protocol = config.pop_choice("security.protocol", _SECURITY_PROTOCOLS, "" if has_security_keys else "PLAINTEXT")
    options: dict[str, Any] = {"security_protocol": protocol}
    authorities = Authorities()
    try:
        if protocol.endswith("SSL"):
            authorities = _parse_authorities(config, "ssl")
            options["ssl_context"] = _build_ssl_context(config, authorities)
        if protocol.startswith("SASL"):
            options |= _parse_sasl_options(config, brokers, authorities)
    except OSError as error:
        raise config.build_error(f"cannot load the configured PEM files or ciphers: {error}") from None
    return options, authorities


def _parse_authorities(config: ConfigFile, key_prefix: str) -> Authorities:
    """librdkafka's location "probe" stands for the system's authorities."""
    location = config.pop_optional(f"{key_prefix}.ca.location")
    pem = config.pop_optional(f"{key_prefix}.ca.pem")
    return Authorities(location if location not in ("", "probe") else None, pem.replace(r"\n", "\n") if pem else None)


def _disable_strict_mode(context: ssl.SSLContext) -> None:
    """Python's strict mode rejects many private certificate authorities that librdkafka and Java accept."""
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT


def _build_ssl_context(config: ConfigFile, authorities: Authorities) -> ssl.SSLContext:
    context = authorities.create_context()
    if certificate_path := config.pop_optional("ssl.certificate.location"):
        context.load_cert_chain(
            certificate_path, config.pop_optional("ssl.key.location"), config.pop_optional("ssl.key.password") or ""
        )
    if ciphers := config.pop_optional("ssl.cipher.suites"):
        context.set_ciphers(ciphers)
    if crl_path := config.pop_optional("ssl.crl.location"):
        context.load_verify_locations(crl_path)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    algorithm = config.pop_choice("ssl.endpoint.identification.algorithm", ("https", "none", ""), "https")
    should_verify = config.pop_choice("enable.ssl.certificate.verification", ("true", "false"), "true") == "true"
    context.check_hostname = should_verify and algorithm == "https"
    context.verify_mode = ssl.CERT_REQUIRED if should_verify else ssl.CERT_NONE
    return context


def _parse_sasl_options(config: ConfigFile, brokers: str, broker_authorities: Authorities) -> dict[str, Any]:
    mechanism_key = "sasl.mechanism" if "sasl.mechanism" in config.unread_entries else "sasl.mechanisms"
    mechanism = config.pop_choice(mechanism_key, _SASL_MECHANISMS, "PLAIN")
    if mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
        provider = (
            _create_oidc_provider(config, broker_authorities)
            if mechanism == "OAUTHBEARER"
            else _create_iam_provider(config, brokers)
        )
        return {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": provider}
    return {
        "sasl_mechanism": mechanism,
        "sasl_plain_username": config.pop_required("sasl.username", mechanism),
        "sasl_plain_password": config.pop_required("sasl.password", mechanism),
    }


def _create_oidc_provider(config: ConfigFile, broker_authorities: Authorities) -> TokenProvider:
    config.pop_choice("sasl.oauthbearer.method", ("oidc",), "oidc")
    config.pop_choice("sasl.oauthbearer.grant.type", ("client_credentials",), "client_credentials")
    token_url = config.pop_required("sasl.oauthbearer.token.endpoint.url", "OAUTHBEARER")
    client_id = config.pop_required("sasl.oauthbearer.client.id", "OAUTHBEARER")
    client_secret = config.pop_required("sasl.oauthbearer.client.secret", "OAUTHBEARER")
    if not token_url.startswith(("https://", "http://")):
        raise config.build_error("sasl.oauthbearer.token.endpoint.url must start with https:// or http://")
    extension_entries = (config.pop_optional("sasl.oauthbearer.extensions") or "").split(",")
    pairs = [entry.partition("=") for entry in extension_entries if entry]
    extensions = {name.strip(): value.strip() for name, _, value in pairs}
    scope = config.pop_optional("sasl.oauthbearer.scope")
    authorities = _parse_authorities(config, "https")
    ssl_context = authorities.create_context()
    broker_authorities.configure_https(ssl_context, any(authorities))
    return TokenProvider(ClientCredentials(token_url, client_id, client_secret, scope, ssl_context), extensions)


def _create_iam_provider(config: ConfigFile, brokers: str) -> TokenProvider:
    """Create a provider for the region in `aws.region`, or by default the one in the host names of `brokers`."""
    region = config.pop_optional("aws.region")
    if not region:
        match = re.search(r"\.([a-z0-9-]+)\.amazonaws\.com", brokers)
        region = match[1] if match else config.pop_required("aws.region", "AWS_MSK_IAM")
    with require_extra("msk", "AWS_MSK_IAM"):
        return TokenProvider(create_msk_token_fetcher(region), {})
