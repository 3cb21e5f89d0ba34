"""`refresh --broker`, which updates a model's counts from the stays topic."""

import shutil

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.priors.counts import VISITORS_COLUMN
from tests.faults import fault_injection
from tests.feed_faults import shift_positions
from tests.kafka_harness import to_records, wait_until
from tests.stream.helpers import filter_by_user, make_confirmation_record

NOON_S = 1_715_011_200


@pytest.fixture
def cafe_model(service, city, model, tmp_path):
    """Serve a model with two more cafés: "busy" is mapped 25 m from its visitors' stays, and "quiet" on top of them."""
    cafes = pl.DataFrame(
        {"poi_id": ["busy", "quiet"], "lat": [41.000225, 41.0], "lon": -75.0, "categories": [["cafe"]] * 2}
    )
    service.model_directory = tmp_path / "model"
    poiformer.refresh(model, pl.concat([city.pois, cafes], how="diagonal"), out=service.model_directory)


def make_cafe_stay(user_id):
    lat, lon = np.random.default_rng(user_id).normal((41, -75), 0.00004)
    arrival_s = NOON_S + 600 * user_id
    return {
        "user_id": user_id,
        "stay_id": "s",
        "lat": lat,
        "lon": lon,
        "arrival": arrival_s,
        "departure": arrival_s + 1800,
    }


def make_confirmed_stays(user_ids):
    return [make_cafe_stay(user_id) | {"confirmed_poi_id": "busy"} for user_id in user_ids]


def make_confirmations(user_ids, poi_id):
    return [make_confirmation_record(user_id, "s", poi_id) for user_id in user_ids]


def make_erasures(user_ids):
    return [{"user_id": user_id, "erase": True} for user_id in user_ids]


def run_refresh(service, run_cli):
    """Refresh the served model in place, and return the output of the command."""
    topic_options = ("--broker", service.address, "--stays-topic", service.topics.stays)
    result = run_cli("refresh", "--model", service.model_directory, "--out", service.model_directory, *topic_options)
    return result.stdout + result.stderr


def load_model(service):
    return poiformer.load(service.model_directory, "cpu")


def assert_visitor_counts(service, busy, quiet):
    artifact = load_model(service)._artifact
    is_cafe = artifact.counts.pois[:, None] == artifact.catalogue.find_ids(["busy", "quiet"])
    visitor_counts = artifact.counts.by_poi[:, VISITORS_COLUMN] @ is_cafe
    assert visitor_counts.tolist() == pytest.approx([busy, quiet], abs=3)


@pytest.mark.usefixtures("cafe_model")
def test_thirty_confirmations_change_the_poi_predicted_for_a_new_user(service, run_cli):
    def predict_poi_id(user_id):
        version = load_model(service).version
        wait_until(lambda: worker.read_metric("model_info", version=version), worker.read_log)
        service.send_records([make_cafe_stay(user_id)])
        visits = wait_until(lambda: filter_by_user(service.wait_for_visits(), str(user_id)), "a visit")
        return visits[0]["poi_id"]

    worker = service.start_worker().wait_until_ready()
    service.send_records(map(make_cafe_stay, range(30)))
    assert "30 stays added" in run_refresh(service, run_cli)  # without labels, they count for the wrong café
    assert predict_poi_id(100) == "quiet"
    service.send_records(make_confirmations(range(30), "busy"))
    output = run_refresh(service, run_cli)
    assert "1 stays added, and 0 skipped that it had counted before. 30 were counted anew" in output
    assert predict_poi_id(101) == "busy"


@pytest.mark.usefixtures("cafe_model")
def test_each_stay_is_counted_once_and_removed_stays_are_subtracted(service, run_cli):
    stays = make_confirmed_stays(range(40))
    corrections = [
        *make_erasures([0]),
        stays[0],
        {"user_id": 1, "stay_id": "s", "delete": True},
        *make_confirmations([99], "busy"),
    ]
    service.send_records([*stays, *stays, *corrections, b"bad"])
    output = run_refresh(service, run_cli)
    assert "38 stays added" in output
    assert "1 confirmations name stays" in output
    assert "1 records could not be read" in output
    assert_visitor_counts(service, busy=38, quiet=0)

    manifest_path = service.model_directory / "manifest.json"
    manifest = manifest_path.read_bytes()
    assert "gained nothing" in run_refresh(service, run_cli)
    assert manifest_path.read_bytes() == manifest

    next_day = [stay | {"stay_id": "t", "arrival": stay["arrival"] + 86_400, "departure": None} for stay in stays[30:]]
    service.send_records(make_erasures(range(2, 12)) + next_day + stays[12:])
    service.send_records(make_confirmations(range(12, 22), "quiet"))
    assert (
        "10 stays added, and 18 skipped that it had counted before. 10 were counted anew, as confirmed or ended, and "
        "10 taken out" in run_refresh(service, run_cli)
    )
    assert_visitor_counts(service, busy=18, quiet=10)


@pytest.mark.usefixtures("cafe_model")
def test_refresh_after_rollback_skips_rolled_back_records_except_erasures(service, run_cli):
    service.send_records(make_confirmed_stays(range(30)))
    assert "30 stays added" in run_refresh(service, run_cli)
    first_version = load_model(service).version
    service.send_records(make_confirmed_stays(range(30, 50)) + make_confirmations(range(10), "quiet"))
    assert "20 stays added" in run_refresh(service, run_cli)

    assert poiformer.rollback(service.model_directory, "cpu").version == first_version
    assert "gained nothing" in run_refresh(service, run_cli)
    assert load_model(service).version == first_version

    poiformer.rollback(service.model_directory, "cpu")  # undoes the first rollback, so those records count again
    service.send_records(make_erasures(range(20, 30)))
    assert "0 were counted anew, as confirmed or ended, and 10 taken out" in run_refresh(service, run_cli)
    assert_visitor_counts(service, busy=30, quiet=10)

    poiformer.rollback(service.model_directory, "cpu")
    service.send_records(make_confirmed_stays(range(50, 55)))
    assert "5 stays added, and 40 skipped" in run_refresh(service, run_cli)
    assert_visitor_counts(service, busy=35, quiet=10)


def test_shifted_feed_sets_drift_metric_and_is_rejected_by_refresh(service, city, run_cli, tmp_path):
    service.model_directory = shutil.copytree(service.model_directory, tmp_path / "model")
    worker = service.start_worker(fault=fault_injection.shorten_drift_interval).wait_until_ready()
    service.send_records(to_records(shift_positions(city.unlabelled, 400, 300)))
    wait_until(lambda: worker.read_metric("feed_warning", code="shifted"), worker.read_log)
    assert worker.read_metric("feed_signal", signal="near_poi", feed="training") > 0.1
    assert "north-east of" in worker.read_log()
    assert "error: Stays lie about 500 m" in run_refresh(service, run_cli)
    assert not (service.model_directory / "manifest.previous.json").exists()
