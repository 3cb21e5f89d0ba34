"""Stay detection on realistic pings. Each case runs through the batch path and the streaming path, which must agree."""

import random
from itertools import pairwise

import polars as pl
import pytest

import poiformer
from benchmarks.detection_scores import score_detections
from poiformer.simulation.city import simulate_pings, simulate_pois, simulate_stays
from tests.pings import TrackerDriver, detect_in_batch, make_pings, make_two_stay_pings, summarize_stays

DAY_MIN = 1440


def detect_stays(pings):
    """Return the stays in `pings`, after checking that both paths agree and that no stays overlap."""
    stays = detect_in_batch(pings)
    assert TrackerDriver().send(pings).flush_stays() == stays
    assert all(earlier.departure_ms <= later.arrival_ms for earlier, later in pairwise(stays))
    return stays


def assert_stays(pings, expected, tolerance_min=1.5):
    """Check the stays in `pings` against `expected`, a list of (north_m, arrival_min, departure_min)."""
    actual = summarize_stays(detect_stays(pings))
    assert len(actual) == len(expected), actual
    for (north_m, *minutes), (expected_m, *expected_minutes) in zip(actual, expected, strict=True):
        assert abs(north_m - expected_m) <= 5, actual
        assert minutes == pytest.approx(expected_minutes, abs=tolerance_min), actual


@pytest.mark.parametrize(("interval_s", "tolerance_min"), [(1, 1), (15, 1), (60, 1.5), (300, 3), (1200, 6)])
def test_first_and_last_stay_are_detected_at_any_interval(interval_s, tolerance_min):
    assert_stays(make_two_stay_pings(interval_s), [(0, 0, 60), (800, 70, 130)], tolerance_min)


@pytest.mark.parametrize("gap_min", [40, 9 * 60])
def test_gap_ending_at_same_position_gives_one_stay(gap_min):
    assert_stays(make_pings(0, 0, 2) + make_pings(0, 2 + gap_min, 4 + gap_min), [(0, 0, 4 + gap_min)])


@pytest.mark.parametrize("outlier_m", [100, 400])
def test_gap_after_outlier_gives_one_stay(outlier_m):
    assert_stays(make_pings(0, 0, 10) + make_pings(outlier_m, 11, 11) + make_pings(0, 200, 210), [(0, 0, 210)])


def test_gap_of_years_splits_stay():
    assert_stays(
        make_pings(0, -900 * DAY_MIN, -900 * DAY_MIN + 30) + make_pings(0, 0, 30),
        [(0, -900 * DAY_MIN, -900 * DAY_MIN + 30), (0, 0, 30)],
    )


@pytest.mark.parametrize(("distance_m", "margin_min"), [(2000, 10), (50_000, 0)])
def test_gap_between_two_locations_extends_stays_only_by_margin(distance_m, margin_min):
    assert_stays(
        make_pings(0, 0, 30) + make_pings(distance_m, 90, 120),
        [(0, 0, 30 + margin_min), (distance_m, 90 - margin_min, 120)],
    )


def test_stay_is_inferred_when_phone_reports_only_in_motion():
    assert_stays(make_pings(-800, 0, 10, end_north_m=0) + make_pings(120, 190, 200, end_north_m=920), [(0, 10, 189)])


@pytest.mark.parametrize("interval_s", [10, 60, 1200])
@pytest.mark.parametrize("noise_m", [3, 0])
@pytest.mark.parametrize("outlier_index", [1, 10, -2])
def test_single_outlier_does_not_split_stay(interval_s, noise_m, outlier_index):
    night = make_pings(0, 0, 480, interval_s, noise_m)
    night[outlier_index]["lat"] += 0.0036
    assert_stays(night, [(0, 0, 480)])


def test_stays_are_independent_of_ping_order_and_duplicates():
    pings = make_two_stay_pings(10) + make_pings(6, 20, 25, 10)
    shuffled = random.Random(0).sample(pings + pings[::3], len(pings + pings[::3]))
    expected = detect_stays(sorted(pings, key=lambda ping: ping["time"]))
    assert len(expected) == 2
    assert detect_stays(pings) == expected
    assert detect_stays(shuffled) == expected


def test_day_of_late_pings_gives_same_stays():
    days = [
        make_pings(0, start_min, start_min + 500, 30) + make_pings(900, start_min + 520, start_min + DAY_MIN - 20, 30)
        for start_min in range(0, 4 * DAY_MIN, DAY_MIN)
    ]
    expected = detect_stays(days[0] + days[1] + days[2] + days[3])
    assert len(expected) == 8
    assert detect_stays(days[0] + days[1] + days[3] + days[2]) == expected


@pytest.mark.parametrize("accuracy_m", [-1, 1414, 3000])
def test_fix_with_invalid_or_coarse_accuracy_is_ignored(accuracy_m):
    ignored_pings = make_pings(5000, 21, 39, accuracy_m=accuracy_m) + make_pings(
        0, 50, 50, lat=0.0, lon=0.0, accuracy_m=-1
    )
    assert_stays(make_pings(0, 0, 20) + ignored_pings + make_pings(0, 40, 60), [(0, 0, 60)])


def test_cached_fix_from_previous_stay_is_ignored():
    pings = make_two_stay_pings()
    stale = [pings[60] | {"time": ping["time"]} for ping in make_pings(0, 131, 150)]
    assert_stays(pings + stale + make_pings(800, 151, 170), [(0, 0, 60), (800, 70, 170)])


def test_fix_repeated_until_impossible_jump_gives_no_stay():
    ride = make_pings(500, 31, 35, end_north_m=3000)
    frozen = [ride[-1] | {"time": ping["time"]} for ping in make_pings(0, 36, 45)]
    assert_stays(make_pings(0, 0, 30) + ride + frozen + make_pings(9000, 46, 70), [(0, 0, 30), (9000, 46, 70)])


def test_noiseless_position_gives_stay_on_each_return():
    pings = make_pings(0, 0, 30, noise_m=0) + make_pings(5000, 31, 60, noise_m=0) + make_pings(0, 61, 90, noise_m=0)
    assert_stays(pings, [(0, 0, 30), (5000, 31, 60), (0, 61, 90)])


@pytest.mark.parametrize(("fix_north_m", "expected_north_m"), [(900, [900, 0, 900, 2000]), (1200, [900, 0, 2000])])
def test_single_fix_is_stay_only_at_location_of_past_stay(fix_north_m, expected_north_m):
    earlier_pings = make_pings(900, 0, 40, 1200) + make_pings(0, 60, 120, 1200)
    stays = detect_stays(earlier_pings + make_pings(fix_north_m, 140, 140) + make_pings(2000, 160, 200, 1200))
    assert [north_m for north_m, *_ in summarize_stays(stays)] == pytest.approx(expected_north_m, abs=8)


def test_walk_with_90_second_stop_gives_no_stay():
    first_walk = make_pings(0, 0, 10, 5, end_north_m=700)
    stop = make_pings(700, 10.1, 11.5, 5)
    second_walk = make_pings(700, 11.6, 21, 5, end_north_m=1400)
    assert detect_stays(first_walk + stop + second_walk) == []


@pytest.mark.parametrize(("interval_s", "separation_m"), [(5, 18), (60, 22), (300, 30)])
def test_adjacent_locations_give_two_stays(interval_s, separation_m):
    pings = (
        make_pings(-400, -5, -0.5, interval_s, end_north_m=-40)
        + make_pings(0, 0, 25, interval_s)
        + make_pings(separation_m, 26, 50, interval_s)
    )
    assert_stays(pings, [(0, 0, 25.5), (separation_m, 25.5, 50)], tolerance_min=2 + interval_s / 60)


def test_stay_accuracy_reflects_scatter_and_reported_accuracy():
    [precise] = detect_stays(make_pings(0, 0, 30, 30))
    [noisy] = detect_stays(make_pings(0, 0, 30, 30, noise_m=30))
    [reported_coarse] = detect_stays(make_pings(0, 0, 30, 30, accuracy_m=65))
    assert precise.accuracy_m < 10
    assert noisy.accuracy_m > 1.7 * precise.accuracy_m
    assert reported_coarse.accuracy_m > 1.7 * precise.accuracy_m


def test_stay_on_antimeridian_has_longitude_near_180():
    [stay] = detect_stays([ping | {"lon": (ping["lon"] + 75.165) % 360 - 180} for ping in make_pings(0, 0, 30)])
    assert abs(stay.lon) > 179.9999


@pytest.mark.parametrize(("interval_s", "min_recall"), [(10, 0.97), (300, 0.9)])
def test_simulated_stays_are_detected_without_fragmentation(interval_s, min_recall):
    true_stays = simulate_stays(simulate_pois(300, seed=3), 10, 3, seed=3)
    stays = poiformer.find_stays(simulate_pings(true_stays, interval_s))
    true_stays = true_stays.filter(pl.col("departure") - pl.col("arrival") >= pl.duration(minutes=5))
    assert score_detections(true_stays, stays).stay_recall > min_recall
    assert stays.height < 1.15 * true_stays.height
