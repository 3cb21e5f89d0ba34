"""SASL OAUTHBEARER, on a broker that validates signed tokens and closes a connection when its token expires."""

import asyncio
import base64
import json
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey

from poiformer.devtools.broker import Broker
from poiformer.devtools.processes import find_free_port
from poiformer.errors import KafkaClusterError
from poiformer.kafka.client import create_topics
from poiformer.kafka.config import ConnectionConfig
from tests.faults.verifier import verify
from tests.kafka_harness import Service, to_records
from tests.servers import serve_http

pytestmark = pytest.mark.xdist_group("oauth broker")

TOKEN_LIFETIME_S = 5
CLIENT_SECRET = "s+cret"  # the "+" must be URL-encoded in the Authorization header
OAUTH_PACKAGE = "org.apache.kafka.common.security.oauthbearer"


@pytest.fixture(scope="module")
def identity_provider():
    """A stub token endpoint. It returns 503 while `is_available` is False."""
    key = RSAKey.generate_key(2048, {"kid": "one", "alg": "RS256"})
    provider = SimpleNamespace(key=key, issued_count=0, is_available=True)

    def handle_token_request(request, body):
        if not provider.is_available:
            return 503, b""
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'poiformer:s%2Bcret').decode()}":
            return 401, b'{"error": "invalid_client"}'
        assert parse_qs(body.decode()) == {"grant_type": ["client_credentials"], "scope": ["kafka"]}
        now_s = int(time.time())
        claims = {"sub": "poiformer", "iss": "idp", "aud": "kafka", "iat": now_s, "exp": now_s + TOKEN_LIFETIME_S + 1}
        token = jwt.encode({"alg": "RS256", "kid": "one"}, claims, key)
        provider.issued_count += 1
        return 200, json.dumps({"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_LIFETIME_S}).encode()

    with serve_http(handle_token_request) as provider.url:
        yield provider


@pytest.fixture(scope="module")
def oauth_broker(identity_provider, tmp_path_factory):
    """A broker with a plaintext listener at `address`, and an OAUTHBEARER listener at `oauth_address`."""
    directory = tmp_path_factory.mktemp("oauth")
    oauth_address = f"127.0.0.1:{find_free_port()}"
    jwks_path = directory / "keys.json"
    jwks_path.write_text(json.dumps({"keys": [identity_provider.key.as_dict(private=False)]}))
    listener_prefix = "listener.name.sasl_plaintext.oauthbearer"
    settings = {
        "listeners": f"SASL_PLAINTEXT://{oauth_address}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        f"{listener_prefix}.sasl.jaas.config": f"{OAUTH_PACKAGE}.OAuthBearerLoginModule required;",
        f"{listener_prefix}.sasl.server.callback.handler.class": f"{OAUTH_PACKAGE}.OAuthBearerValidatorCallbackHandler",
        "sasl.oauthbearer.jwks.endpoint.url": jwks_path.as_uri(),
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.expected.issuer": "idp",
        "sasl.oauthbearer.clock.skew.seconds": "0",
        "connections.max.reauth.ms": "3600000",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_TOOL_OPTIONS", f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={jwks_path.as_uri()}")
        with Broker(directory / "kafka", settings=settings) as broker:
            broker.oauth_address = oauth_address
            yield broker
            broker.stop(0)


def write_client_config(identity_provider, directory, client_secret=CLIENT_SECRET):
    oauth_settings = {
        "method": "oidc",
        "client.id": "poiformer",
        "client.secret": client_secret,
        "scope": "kafka",
        "token.endpoint.url": identity_provider.url,
        "extensions": "logicalCluster=lkc-1, identityPoolId=pool-1",
    }
    lines = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=OAUTHBEARER"]
    lines += [f"sasl.oauthbearer.{key}={value}" for key, value in oauth_settings.items()]
    config_path = directory / "kafka.properties"
    config_path.write_text("\n".join(lines))
    return config_path


def test_worker_survives_token_expiry_and_provider_outage(
    oauth_broker, identity_provider, model_directory, tmp_path, city
):
    config_path = write_client_config(identity_provider, tmp_path)
    options = ("--broker", oauth_broker.oauth_address, "--kafka-config", config_path, "--session-timeout", "10s")
    records = to_records(city.unlabelled)[:400]
    with Service(oauth_broker.address, model_directory, tmp_path) as service:
        service.create_stays_topic()
        worker = service.start_worker(*options).wait_until_ready()
        initial_issued_count = identity_provider.issued_count
        for second in range(20):
            identity_provider.is_available = not 7 <= second < 14  # longer than a token's lifetime
            service.send_records(records[20 * second : 20 * second + 20])
            time.sleep(1)
        service.wait_until_committed()
        assert worker.process.is_alive(), worker.read_log()
        assert 2 <= identity_provider.issued_count - initial_issued_count <= 20, worker.read_log()
        service.drain_and_finalize(*options)
        assert verify(service)["stays"] == 400
        assert "Cannot renew the token" in worker.read_log()
        assert CLIENT_SECRET not in service.read_logs()


def test_wrong_client_secret_reports_provider_error(oauth_broker, identity_provider, tmp_path):
    config_path = write_client_config(identity_provider, tmp_path, "wrong")
    connection = ConnectionConfig.from_options(oauth_broker.oauth_address, config_path)
    with pytest.raises(KafkaClusterError, match="401 invalid_client"):
        asyncio.run(create_topics(connection, None))


def test_msk_token_is_signed_for_region_of_broker_address(tmp_path, monkeypatch):
    """The token is signed locally, so this test opens no connection."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    config_path = tmp_path / "msk.properties"
    config_path.write_text("security.protocol=SASL_SSL\nsasl.mechanism=AWS_MSK_IAM")
    connection = ConnectionConfig.from_options("boot-x.c1.kafka-serverless.eu-west-1.amazonaws.com:9098", config_path)

    token = asyncio.run(connection.token_provider.token())

    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert "/eu-west-1/kafka-cluster/" in query["X-Amz-Credential"][0]
    assert connection.get_client_options()["sasl_mechanism"] == "OAUTHBEARER"
