"""The Prometheus configuration, the alert rules and the Grafana dashboard, against a running worker."""

import json
import subprocess
import urllib.parse
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import yaml

from poiformer.devtools.processes import find_free_port, is_listening
from tests.faults import fault_injection
from tests.kafka_harness import to_records, wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"


def test_promtool_accepts_configuration_and_rules():
    command = ["promtool", "check", "config", DEPLOY_DIRECTORY / "prometheus.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "10 rules found" in result.stdout


@pytest.fixture
def worker(service):
    return service.start_worker(fault=fault_injection.shorten_drift_interval).wait_until_ready()


@pytest.fixture
def query_prometheus(worker, tmp_path):
    """A function that evaluates a PromQL expression on a Prometheus that scrapes `worker`, and returns the values."""
    port = find_free_port()
    scrape_config = {"job_name": "poiformer", "static_configs": [{"targets": [f"127.0.0.1:{worker.port}"]}]}
    config = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [scrape_config]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))

    def run_query(expression):
        url = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.urlopen(url) as response:
                return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]
        except urllib.error.HTTPError as error:
            assert error.code == 503, expression  # Prometheus is still starting
            return []

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            wait_until(lambda: is_listening(port) and run_query("up") == [1], "the first scrape")
            yield run_query
        finally:
            prometheus.kill()


def test_every_dashboard_and_alert_query_returns_data(service, city, worker, query_prometheus):
    def has_scraped(record_count):
        is_counted = query_prometheus("sum(poiformer_records_total)") == [record_count]
        return is_counted and query_prometheus("poiformer_users > 0")

    records = to_records(city.unlabelled)
    for sent_count in (1000, 2000):  # rate() needs an increase between two scrapes
        service.send_records([*records[sent_count - 1000 : sent_count], b"bad"])
        wait_until(partial(has_scraped, sent_count), f"a scrape with {sent_count} records")
    wait_until(lambda: query_prometheus('poiformer_feed_signal{signal="log_return_m"}'), worker.read_log)

    panels = json.loads((DEPLOY_DIRECTORY / "grafana" / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    assert expressions
    for expression in expressions:
        values = query_prometheus(expression.replace("$__rate_interval", "1m"))
        assert values and all(value >= 0 for value in values), expression

    rules = yaml.safe_load((DEPLOY_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]
    assert rules
    for rule in rules:
        left_operand, _, _ = rule["expr"].rsplit(" ", 2)
        assert query_prometheus(left_operand), rule["alert"]
        if rule["alert"] != "PoiformerSlow":  # that one depends on the speed of the machine
            assert not query_prometheus(rule["expr"]), rule["alert"]

    _, metrics_text = worker.fetch_endpoint("/metrics")
    assert metrics_text
    assert subprocess.run(["promtool", "check", "metrics"], input=metrics_text, text=True).returncode == 0


def test_restoring_worker_is_healthy_but_not_ready(service):
    worker = service.start_worker(fault=fault_injection.delay_restore)
    wait_until(lambda: "restoring" in worker.read_log(), worker.read_log)
    assert worker.fetch_endpoint("/healthz")[0] == 200
    assert worker.fetch_endpoint("/readyz")[0] == 503
    assert worker.wait_until_ready().read_metric("ready") == 1
