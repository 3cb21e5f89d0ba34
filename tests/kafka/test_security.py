"""TLS, client certificates, SASL and ACLs, on a broker that denies every operation without an ACL."""

import asyncio
import shlex
import shutil
import subprocess

import pytest
import trustme
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from cryptography.hazmat.primitives import serialization

from poiformer.devtools.broker import Broker
from poiformer.devtools.processes import find_free_port
from poiformer.errors import PoiformerError
from poiformer.kafka.admin import AdminClient
from poiformer.kafka.client import create_topics
from poiformer.kafka.config import ConnectionConfig
from tests.faults.verifier import verify
from tests.kafka_harness import Service, to_records

pytestmark = pytest.mark.xdist_group("secured broker")  # so that only one test process starts that broker

PASSWORD = "pa%ss#word-7"
SECURITY_PACKAGE = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def secured_broker(tmp_path_factory):
    """Plaintext clients at `address` are superusers. Other clients connect to `tls_address` or `sasl_address`."""
    directory = tmp_path_factory.mktemp("secured")
    authority = trustme.CA()
    server_certificate = authority.issue_cert("127.0.0.1")
    server_key = serialization.load_pem_private_key(server_certificate.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (directory / "server.pem").write_bytes(server_key + server_certificate.cert_chain_pems[0].bytes())
    authority.cert_pem.write_to_path(directory / "ca.pem")
    client_certificate = authority.issue_cert("client", common_name="poiformer")
    client_certificate.private_key_and_cert_chain_pem.write_to_path(directory / "client.pem")

    tls_address = f"127.0.0.1:{find_free_port()}"
    sasl_address = f"127.0.0.1:{find_free_port()}"
    scram_jaas_config = f"{SECURITY_PACKAGE}.scram.ScramLoginModule required;"
    settings = {
        "listeners": f"SSL://{tls_address},SASL_SSL://{sasl_address}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "server.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": directory / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:.*CN=([^,]*).*/$1/",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{SECURITY_PACKAGE}.plain.PlainLoginModule required user_poiformer="{PASSWORD}";'
        ),
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram_jaas_config,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram_jaas_config,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    scram_users = [f"--add-scram=SCRAM-SHA-{bits}=[name=poiformer,password={PASSWORD}]" for bits in (256, 512)]
    with Broker(directory / "kafka", settings=settings, format_options=scram_users) as broker:
        broker.tls_address = tls_address
        broker.sasl_address = sasl_address
        broker.ca_path = directory / "ca.pem"
        broker.client_certificate_path = directory / "client.pem"
        yield broker
        broker.stop(0)


def write_client_config(directory, *lines):
    config_path = directory / "kafka.properties"
    config_path.write_text("\n".join(lines))
    return config_path


def build_auth_options(broker, auth_method, directory, password=PASSWORD):
    """Return a worker's --broker and --kafka-config. `auth_method` is "certificate" or a SASL mechanism."""
    lines = ["# a comment, as kcat allows", f"ssl.ca.location={broker.ca_path}"]
    if auth_method == "certificate":
        address = broker.tls_address
        lines += ["security.protocol=ssl", f"ssl.certificate.location={broker.client_certificate_path}"]
    else:
        address = broker.sasl_address
        lines += ["security.protocol = SASL_SSL", f"sasl.mechanism={auth_method}"]
        lines += ["sasl.username=poiformer", f"sasl.password={password}"]
    return "--broker", address, "--kafka-config", write_client_config(directory, *lines)


def grant_printed_acls(service):
    """Create the ACLs of the kafka-acls.sh commands that `poiformer topics` prints."""
    bindings = []
    for arguments in map(shlex.split, service.topics.format_setup_commands("User:poiformer")):
        if arguments[0] == "kafka-acls.sh":
            options = dict(zip(arguments[4::2], arguments[5::2], strict=True))
            [resource_flag] = options.keys() & {"--topic", "--group", "--transactional-id"}
            binding = AclBinding(
                ResourceType[resource_flag[2:].upper().replace("-", "_")],
                options[resource_flag],
                ResourcePatternType[options.get("--resource-pattern-type", "literal").upper()],
                options["--allow-principal"],
                "*",
                AclOperation[options["--operation"].replace("Configs", "_configs").upper()],
                AclPermissionType.ALLOW,
            )
            bindings.append(binding)
    for future in service.admin.create_acls(bindings).values():
        future.result()


@pytest.mark.parametrize("auth_method", ["certificate", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_worker_runs_with_only_the_printed_acls(secured_broker, model_directory, tmp_path, city, auth_method):
    with Service(secured_broker.address, model_directory, tmp_path) as service:
        asyncio.run(create_topics(ConnectionConfig.from_options(secured_broker.address), service.topics))
        grant_printed_acls(service)
        service.send_records([*to_records(city.unlabelled)[:300], b"bad"])
        service.drain_and_finalize(*build_auth_options(secured_broker, auth_method, tmp_path))
        assert verify(service)["stays"] == 300
        assert PASSWORD not in service.read_logs()


def test_missing_acl_exits_with_advice_and_no_traceback(secured_broker, model_directory, tmp_path):
    with Service(secured_broker.address, model_directory, tmp_path) as service:
        worker = service.start_worker(*build_auth_options(secured_broker, "PLAIN", tmp_path))
        assert worker.wait_for_exit() == 1
        assert "poiformer topics lists the required ACLs" in worker.read_log()
        assert "Traceback" not in worker.read_log()


def test_wrong_password_exits_without_logging_it(secured_broker, model_directory, tmp_path):
    options = build_auth_options(secured_broker, "SCRAM-SHA-256", tmp_path, password="wrong-secret")
    with Service(secured_broker.address, model_directory, tmp_path) as service:
        worker = service.start_worker(*options)
        assert worker.wait_for_exit() == 1
        assert "cannot connect" in worker.read_log()
        assert "wrong-secret" not in worker.read_log() and "Traceback" not in worker.read_log()


def test_untrusted_broker_certificate_fails_connection(secured_broker, tmp_path):
    # The client certificate is valid, so the missing certificate authority is the only cause of failure.
    certificate_line = f"ssl.certificate.location={secured_broker.client_certificate_path}"
    config_path = write_client_config(tmp_path, "security.protocol=SSL", certificate_line)
    with pytest.raises(PoiformerError, match="cannot connect"):
        asyncio.run(create_topics(ConnectionConfig.from_options(secured_broker.tls_address, config_path), None))


def test_hostname_mismatch_fails_unless_identification_is_disabled(secured_broker, tmp_path, caplog):
    """This also covers a directory as ssl.ca.location, and the warning about keys without effect."""
    ca_directory = tmp_path / "trusted"
    ca_directory.mkdir()
    shutil.copy(secured_broker.ca_path, ca_directory)
    subprocess.run(["openssl", "rehash", ca_directory], check=True)
    address = secured_broker.tls_address.replace("127.0.0.1", "localhost")  # a name that the certificate lacks

    async def count_brokers(*extra_lines):
        config_path = write_client_config(
            tmp_path,
            "security.protocol=SSL",
            f"ssl.ca.location={ca_directory}",
            f"ssl.certificate.location={secured_broker.client_certificate_path}",
            *extra_lines,
        )
        async with AdminClient.connect(ConnectionConfig.from_options(address, config_path)) as admin:
            return (await admin.describe_topics([])).live_broker_count

    with pytest.raises(PoiformerError, match="cannot connect"):
        asyncio.run(count_brokers("ssl.endpoint.identification.algorithm=https"))
    ineffective_lines = ("linger.ms=5", "sasl.password=secret-word")
    assert asyncio.run(count_brokers("ssl.endpoint.identification.algorithm=none", *ineffective_lines)) == 1
    assert "no effect: linger.ms, sasl.password" in caplog.text
    assert "secret-word" not in caplog.text


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("sasl.password secret-word", "key=value"),
        ("sasl.password secret-word=", "key=value"),
        ("security.protocol=SASL_SSL\nsasl.mechanism=OAUTHBEARER", "token.endpoint.url"),
        ("sasl.username=a\nsasl.password=secret-word", "security.protocol"),
        ("security.protocol=SSL\nssl.truststore.password=secret-word", "not supported"),
    ],
)
def test_invalid_config_file_is_rejected_without_quoting_secrets(tmp_path, text, expected_message):
    with pytest.raises(PoiformerError, match=expected_message) as error:
        ConnectionConfig.from_options("127.0.0.1:1", write_client_config(tmp_path, text))
    assert "secret-word" not in str(error.value)
