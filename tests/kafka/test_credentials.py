"""The HTTPS services beside the brokers under a private certificate authority, and MSK without credentials."""

import asyncio
import os
import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from poiformer.kafka.auth import TokenUnavailableError
from poiformer.kafka.config import ConnectionConfig
from poiformer.serialization.serde import Serde
from tests.servers import serve_http

OIDC_SETTINGS = """security.protocol=SASL_SSL
sasl.mechanism=OAUTHBEARER
sasl.oauthbearer.client.id=poiformer
sasl.oauthbearer.client.secret=secret
sasl.oauthbearer.token.endpoint.url={url}/token
"""
REGISTRY_OIDC_SETTINGS = """bearer.auth.credentials.source=OAUTHBEARER
bearer.auth.client.id=poiformer
bearer.auth.client.secret=secret
bearer.auth.scope=registry
bearer.auth.logical.cluster=lsrc-1
bearer.auth.issuer.endpoint.url={url}/token
"""


def issue_certificate(name, key, issuer_name, issuer_key, extension):
    """Return a PEM certificate without key identifiers, as `keytool` makes them. Python's strict mode rejects it."""
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        *map(x509.Name.from_rfc4514_string, (issuer_name, name)),
        key.public_key(),
        x509.random_serial_number(),
        now - timedelta(days=1),
        now + timedelta(days=1),
    )
    certificate = builder.add_extension(extension, critical=False).sign(issuer_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)


@pytest.fixture
def connect(tmp_path):
    """A function from settings to a ConnectionConfig, and to the paths that an HTTPS server has been asked for."""
    ca_key = ec.generate_private_key(ec.SECP256R1())
    server_key = ec.generate_private_key(ec.SECP256R1())
    ca_path = tmp_path / "ca.pem"
    ca_path.write_bytes(issue_certificate("CN=ca", ca_key, "CN=ca", ca_key, x509.BasicConstraints(True, None)))
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    key_pem = server_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "server.pem").write_bytes(
        key_pem + issue_certificate("CN=server", server_key, "CN=ca", ca_key, address)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem")
    requested_paths = []

    def handle_request(request, body):
        requested_paths.append(request.path)
        return 200, b'{"access_token": "token", "token_type": "Bearer", "expires_in": 60}'

    def create_connection(settings):
        (tmp_path / "kafka.properties").write_text(settings.format(url=url, ca_path=ca_path))
        return ConnectionConfig.from_options("127.0.0.1", tmp_path / "kafka.properties", url), requested_paths

    with serve_http(handle_request, context) as url:
        yield create_connection


@pytest.mark.parametrize("key", ["ssl.ca.location", "https.ca.location"])
def test_token_endpoint_accepts_private_authority(connect, key):
    connection, _ = connect(OIDC_SETTINGS + key + "={ca_path}")
    assert asyncio.run(connection.token_provider.token()) == "token"


@pytest.mark.parametrize(
    ("settings", "expected_paths"),
    [
        ("schema.registry.ssl.ca.location={ca_path}", ["/schemas/types"]),
        ("security.protocol=SSL\nssl.ca.location={ca_path}", ["/schemas/types"]),
        (REGISTRY_OIDC_SETTINGS + "security.protocol=SSL\nssl.ca.location={ca_path}", ["/token", "/schemas/types"]),
    ],
)
def test_registry_accepts_private_authority(connect, settings, expected_paths):
    connection, requested_paths = connect(settings)
    asyncio.run(Serde.from_config(connection))
    assert requested_paths == expected_paths


def test_authority_that_is_not_configured_is_not_trusted(connect, caplog):
    connection, requested_paths = connect(OIDC_SETTINGS)
    with pytest.raises(TokenUnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
        asyncio.run(connection.token_provider.token())
    asyncio.run(Serde.from_config(connection))
    assert "certificate is not trusted" in caplog.text
    assert requested_paths == []


def test_msk_without_credentials_names_the_cause(tmp_path, monkeypatch):
    """With these settings, AWS's provider chain reads only missing files and opens no connection."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    config_path = tmp_path / "msk.properties"
    config_path.write_text("security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM\naws.region=eu-west-1")
    connection = ConnectionConfig.from_options("127.0.0.1:9098", config_path)
    with pytest.raises(TokenUnavailableError, match="cannot obtain AWS credentials"):
        asyncio.run(connection.token_provider.token())
