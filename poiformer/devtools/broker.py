"""A single-node Apache Kafka broker in KRaft mode on loopback, run from its Maven Central artifacts."""

import base64
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from poiformer.devtools.processes import find_free_port, is_listening, stop_process
from poiformer.errors import PortInUseError, ProcessFailedError
from poiformer.utils.user_cache import get_user_cache_directory

KAFKA_VERSION = "4.4.0"
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>poiformer</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
  </dependencies>
</project>
"""
_COPY_DEPENDENCIES_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy-dependencies"
_JVM_OPTIONS = (
    "-Xmx1g",
    "-XX:+UseSerialGC",  # this and the next shorten the start-up on a machine with few cores
    "-XX:TieredStopAtLevel=1",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
)
_START_TIMEOUT_S = 90


def fetch_kafka_jars() -> Path:
    """Return the directory of Kafka's JAR files. The first call downloads them into the user's cache directory."""
    cache_directory = get_user_cache_directory()
    jar_directory = cache_directory / f"kafka-{KAFKA_VERSION}"
    if not jar_directory.is_dir():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_directory) as temp_directory:
            (Path(temp_directory) / "pom.xml").write_text(_POM)
            maven = _find_executable("mvn", "Maven", "maven")
            command = [maven, "-q", "-B", _COPY_DEPENDENCIES_GOAL, "-DoutputDirectory=jars"]
            _run_command(command, "Maven could not fetch Kafka", temp_directory)
            if not jar_directory.is_dir():  # a concurrent process may have finished first
                (Path(temp_directory) / "jars").rename(jar_directory)
    return jar_directory


class Broker:
    """A broker process. As a context manager, it starts on entry and stops on exit."""

    def __init__(
        self,
        data_directory: Path,
        port: int | None = None,
        settings: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        controller_port: int | None = None,
        cluster_id: str | None = None,
    ) -> None:
        """`settings` override server.properties, and `format_options` are passed to Kafka's storage tool.

        Several brokers form one cluster if they share `cluster_id` and their `settings` list each other's controllers.
        """
        self.data_directory = data_directory.resolve()
        self.port = port or find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.log_path = self.data_directory / "kafka.log"
        self._settings = settings or {}
        self._format_options = format_options
        self._controller_port = controller_port
        self._cluster_id = cluster_id or _generate_cluster_id()
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.stop(0)
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the broker, and return once it accepts clients."""
        if is_listening(self.port):
            raise PortInUseError(f"port {self.port} is in use: choose another --port")
        java = _find_executable("java", "Java 17 or newer", "default-jre-headless")
        java_command = [java, "-cp", f"{fetch_kafka_jars()}/*", *_JVM_OPTIONS]
        self.data_directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        config_path = self.data_directory / "server.properties"
        config_path.write_text("".join(f"{key}={value}\n" for key, value in self._build_properties().items()))
        if not (self.data_directory / "logs" / "meta.properties").exists():
            format_arguments = ["format", "-t", self._cluster_id, "-c", str(config_path), *self._format_options]
            _run_command(
                [*java_command, "kafka.tools.StorageTool", *format_arguments],
                "Kafka, which needs Java 17 or newer, could not format its data directory",
            )
        # This enables the log line that signals readiness.
        log_level_option = "-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info"
        with self.log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                [*java_command, log_level_option, "kafka.Kafka", str(config_path)],
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        deadline = time.monotonic() + _START_TIMEOUT_S
        while b"Kafka Server started" not in self.log_path.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ProcessFailedError(f"Kafka did not start: {self._describe_failure()}")
            time.sleep(0.1)

    def wait(self) -> None:
        """Block until the broker exits, and raise ProcessFailedError if its exit status is not 0."""
        if self.process and self.process.wait():
            raise ProcessFailedError(f"Kafka stopped: {self._describe_failure()}")

    def stop(self, timeout_s: float = 20) -> None:
        """Terminate the broker, and kill it if it has not exited after `timeout_s`."""
        if self.process:
            stop_process(self.process, timeout_s)

    def _describe_failure(self) -> str:
        if not shutil.disk_usage(self.data_directory).free:  # then Kafka could not log the cause either
            return f"the disk of {self.data_directory} is full"
        return f"{_extract_error_line(self.log_path.read_text())} (see {self.log_path})"

    def _build_properties(self) -> dict[str, str]:
        controller = f"127.0.0.1:{self._controller_port or find_free_port()}"
        listeners = ",".join(filter(None, [f"PLAINTEXT://{self.address}", self._settings.get("listeners")]))
        return {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "log.dirs": str(self.data_directory / "logs"),
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": "0",
            "group.min.session.timeout.ms": "1000",
            "offsets.topic.num.partitions": "1",
            "offsets.topic.replication.factor": "1",
            "transaction.state.log.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            **self._settings,
            "listeners": f"{listeners},CONTROLLER://{controller}",
            "advertised.listeners": listeners,
        }


def _generate_cluster_id() -> str:
    """Return a base64 UUID. Its first byte is 0, so that it cannot start with "-" and be parsed as an option."""
    return base64.urlsafe_b64encode(b"\0" + uuid.uuid4().bytes[1:]).decode().rstrip("=")


def _find_executable(name: str, description: str, apt_package: str) -> str:
    if path := shutil.which(name):
        return path
    raise ProcessFailedError(
        f"the local broker needs {description}: install it (Debian and Ubuntu: sudo apt-get install {apt_package})"
    )


def _run_command(command: list[str], failure_message: str, working_directory: str | None = None) -> None:
    result = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    if result.returncode:
        raise ProcessFailedError(f"{failure_message}: {_extract_error_line(result.stdout + result.stderr)}")


def _extract_error_line(output: str) -> str:
    """Return the first line of `output` that reports an error, or otherwise its first line."""
    lines = output.strip().splitlines() or ["no output"]
    return next((line for line in lines if "ERROR" in line or "Exception" in line), lines[0])[:300]
