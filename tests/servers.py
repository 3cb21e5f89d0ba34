"""Servers on loopback for the tests: a schema registry, an S3 server and a stub HTTP server."""

import json
import shutil
import subprocess
import tarfile
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from poiformer.devtools.processes import find_free_port, stop_process
from poiformer.utils.user_cache import get_user_cache_directory
from tests.kafka_harness import wait_until

_APICURIO_ARTIFACT = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"
_MAVEN_COPY_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy"
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "lake", "AWS_SECRET_ACCESS_KEY": "lake-secret"}


@contextmanager
def _run_process(command, directory):
    """Run `command` in `directory` for the duration of the block. Its output goes to the file "log" there."""
    with (directory / "log").open("wb") as log_file:
        process = subprocess.Popen(list(map(str, command)), cwd=directory, stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        stop_process(process, 0)


def _fetch_apicurio_jar():
    install_directory = get_user_cache_directory() / "apicurio-2.3.1"
    if not install_directory.is_dir():
        with tempfile.TemporaryDirectory(dir=get_user_cache_directory()) as temp_directory:
            command = ["mvn", "-q", "-B", _MAVEN_COPY_GOAL, f"-Dartifact={_APICURIO_ARTIFACT}", "-DoutputDirectory=."]
            subprocess.run(command, cwd=temp_directory, check=True)
            with tarfile.open(next(Path(temp_directory).glob("*.tar.gz"))) as archive:
                archive.extractall(Path(temp_directory, "extracted"), filter="data")
            Path(temp_directory, "extracted").rename(install_directory)
    return next(install_directory.glob("*-runner.jar"))


@contextmanager
def run_apicurio(directory):
    """Run Apicurio Registry in `directory`, and yield the URL of its Confluent-compatible API."""
    jar_path = _fetch_apicurio_jar()
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    command = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    command += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-jar", jar_path]

    def is_responding():
        with suppress(OSError), urllib.request.urlopen(f"{url}/subjects", timeout=30):
            return True

    with _run_process(command, directory):
        wait_until(is_responding, (directory / "log").read_text, 180)
        yield url


def find_seaweedfs():
    """Return the path of SeaweedFS's executable, or None if `./run test` could not install it."""
    return shutil.which("weed") or shutil.which("weed", path=get_user_cache_directory() / "seaweedfs" / "bin")


@contextmanager
def run_seaweedfs(directory):
    """Run SeaweedFS in `directory`, and yield the address of its S3 API."""
    credentials = dict(zip(("accessKey", "secretKey"), S3_CREDENTIALS.values(), strict=True))
    identity = {"name": "lake", "credentials": [credentials], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{component}.port{suffix}": find_free_port()
        for component in ("master", "volume", "filer", "s3")
        for suffix in ("", ".grpc")
    }
    command = [find_seaweedfs(), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=30", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with _run_process(command, directory):
        yield f"127.0.0.1:{ports['s3.port']}"


@contextmanager
def serve_http(handle_request, ssl_context=None):
    """Run an HTTP or HTTPS server, and yield its URL. `handle_request(request, body)` returns a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = handle_request(self, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()
