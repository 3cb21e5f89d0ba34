"""The HTTP server for /metrics, /healthz and /readyz."""

from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from prometheus_client.exposition import choose_encoder

from poiformer.errors import PortInUseError
from poiformer.monitoring.health import Health
from poiformer.monitoring.metrics import Metrics


def serve_endpoints(metrics: Metrics, host: str, port: int) -> None:
    """Start the server on a daemon thread, so that it responds while the event loop is busy or blocked."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                status = HTTPStatus.OK
                body = encode(metrics.registry)
            else:
                content_type = "text/plain"
                status = _get_probe_status(metrics.health, path)
                body = f"{status.phrase}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            """Disable the access log, which would get a line for every scrape."""

    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except OSError as error:
        raise PortInUseError(
            f"cannot serve metrics on {host}:{port} ({error.strerror}): choose another --metrics-port"
        ) from None
    Thread(target=server.serve_forever, daemon=True).start()


def _get_probe_status(health: Health, path: str) -> HTTPStatus:
    probe_results = {"/healthz": health.is_alive, "/readyz": health.is_alive and health.is_ready}
    if path not in probe_results:
        return HTTPStatus.NOT_FOUND
    return HTTPStatus.OK if probe_results[path] else HTTPStatus.SERVICE_UNAVAILABLE
