"""Edge cases that occur in real inputs, and the expected visit or error for each."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.schema.earth import METRES_PER_DEGREE
from tests.inference.comparison import assert_equal_visits

LOCAL_NOON = datetime(2024, 5, 6, 16, tzinfo=UTC)
SITE_NAMES = ["mall", "airport", "dates", "categories", "shop"]
SITE_POSITIONS = {name: (41.0 + index / 10, -75.0) for index, name in enumerate(SITE_NAMES)}


def get_position(site, north_m=0.0, east_m=0.0):
    lat, lon = SITE_POSITIONS[site]
    return {"lat": lat + north_m / METRES_PER_DEGREE, "lon": lon + east_m / METRES_PER_DEGREE / 0.755}


def make_stays(*rows):
    """By default the stays are one user's, at noon on consecutive days."""
    complete_rows = [
        {"user_id": "u", "arrival": LOCAL_NOON + timedelta(days=day)} | row for day, row in enumerate(rows)
    ]
    return pl.DataFrame(complete_rows, infer_schema_length=None)


def make_rows_above_shop(arrivals, dwell, rng):
    return [
        {"arrival": arrival, "departure": arrival + dwell} | get_position("shop", *rng.normal(0, 9, 2))
        for arrival in arrivals
    ]


def make_night_rows(night_count, rng):
    """Return consecutive nights above the shop. The last one ends five hours before LOCAL_NOON."""
    arrivals = [LOCAL_NOON + timedelta(days=day - night_count, hours=8) for day in range(night_count)]
    return make_rows_above_shop(arrivals, timedelta(hours=11), rng)


def get_candidate_probabilities(visit):
    return {candidate["poi_id"]: candidate["probability"] for candidate in visit["candidates"]}


@pytest.fixture(scope="module")
def edge_model(city, model):
    """The city's model, with the POIs of the edge cases added far from the city."""
    many_categories = ["cafe", "bakery", "restaurant", "diner", "bar", "grocery", "bookshop", "pub", "bank", "gym"]
    categories_by_id = {"none": [], "unseen": ["quiddity"], "one": ["cafe"], "many": many_categories}
    added_pois = [
        *(
            {"poi_id": f"m{index}", "categories": ["clothing store"], "confidence": 0.3} | get_position("mall")
            for index in range(300)
        ),
        {"poi_id": "anchor", "categories": ["clothing store"]} | get_position("mall"),
        {"poi_id": "airport", "radius_m": 1500.0} | get_position("airport"),
        {"poi_id": "old", "closed_on": date(2024, 5, 6)} | get_position("dates"),
        {"poi_id": "new", "opened_on": date(2024, 5, 8)} | get_position("dates"),
        {"poi_id": "closed", "closed": True} | get_position("dates"),
        *(
            {"poi_id": poi_id, "categories": categories} | get_position("categories")
            for poi_id, categories in categories_by_id.items()
        ),
        {"poi_id": "shop", "categories": ["grocery"]} | get_position("shop"),
        {"poi_id": "dateline", "lat": -16.8, "lon": 179.99995},
        {"poi_id": "pole", "lat": 89.99995, "lon": 0.0},
    ]
    pois = pl.concat([city.pois, pl.DataFrame(added_pois, infer_schema_length=None)], how="diagonal_relaxed")
    return poiformer.refresh(model, pois=pois, device="cpu")


def test_same_instant_in_any_notation_gives_same_visit(edge_model):
    notations = ["2024-05-06T16:00:00Z", "2024-05-06T12:00:00-04:00", "1715011200", "1715011200000"]
    stays = make_stays(*({"user_id": text, "arrival": text} | get_position("categories") for text in notations))
    visits = edge_model.attribute(stays)
    assert visits.height == 4
    assert visits.drop("user_id").n_unique() == 1


def test_time_without_utc_offset_requires_timezone(edge_model):
    stays = make_stays({"arrival": "2024-05-06 12:00"} | get_position("shop"))
    with pytest.raises(poiformer.PoiformerError, match="--timezone"):
        edge_model.attribute(stays)
    for timezone in ("local", "America/New_York"):
        assert edge_model.attribute(stays, timezone=timezone)["arrival"].item() == LOCAL_NOON


def test_stay_across_clock_change_keeps_elapsed_duration_and_local_date(edge_model):
    stays = make_stays({"arrival": "2024-03-09 23:30", "departure": "2024-03-10 07:30"} | get_position("shop"))
    visit = edge_model.attribute(stays, timezone="local").row(0, named=True)
    assert visit["departure"] - visit["arrival"] == timedelta(hours=7)
    assert visit["local_date"] == date(2024, 3, 9)


def test_ambiguous_local_time_raises_error(edge_model):
    with pytest.raises(poiformer.PoiformerError, match="clock change"):
        edge_model.attribute(make_stays({"arrival": "2024-11-03 01:30"} | get_position("shop")), timezone="local")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"lat": 91.0}, "bad_position"),
        ({"lat": float("nan")}, "bad_position"),
        ({"lat": 0.0, "lon": 0.0}, "bad_position"),
        ({"departure": LOCAL_NOON}, "departure_before_arrival"),
        ({"arrival": datetime(2099, 1, 1, tzinfo=UTC)}, "future_time"),
    ],
)
def test_invalid_stay_is_rejected_with_its_reason(edge_model, fields, reason):
    rejections = []
    stays = make_stays(get_position("shop"), get_position("shop") | fields)
    assert edge_model.attribute(stays, on_rejected=rejections.append).height == 1
    assert [(rejection.row, rejection.reason) for rejection in rejections] == [(2, reason)]


def test_swapped_or_projected_coordinates_raise_error_that_names_the_cause(city, edge_model):
    with pytest.raises(poiformer.PoiformerError, match="swapped"):
        edge_model.attribute(city.unlabelled.rename({"lat": "lon", "lon": "lat"}))
    with pytest.raises(poiformer.PoiformerError, match="projected metres"):
        edge_model.attribute(city.unlabelled.with_columns(pl.col("lat", "lon") * 1e5))


def test_stay_far_from_every_poi_has_outcome_no_poi(edge_model):
    visits = edge_model.attribute(make_stays({"lat": 10.0, "lon": -40.0}))
    assert visits.select("outcome", "poi_id", "probability", "candidates").rows() == [("no_poi", None, 1, [])]


def test_numeric_ids_in_csv_are_kept_as_text(edge_model, tmp_path):
    ids = ["007", "1234567890123456789", "7"]
    stays = make_stays(*({"user_id": text, "stay_id": text} | get_position("shop") for text in ids))
    stays.write_csv(tmp_path / "stays.csv")
    visits = edge_model.attribute(tmp_path / "stays.csv")
    assert visits["user_id"].to_list() == visits["stay_id"].to_list() == ids


def test_shuffled_and_duplicated_rows_give_same_visits(city, model):
    base_stays = city.unlabelled.head(400)
    simultaneous_stays = base_stays.head(40).with_columns(pl.col("stay_id") + "-twin", pl.col("lat") + 1e-4)
    stays = pl.concat([base_stays, simultaneous_stays])
    shuffled_stays = pl.concat([stays, stays.head(99)]).sample(fraction=1, shuffle=True, seed=1)
    assert_equal_visits(model.attribute(shuffled_stays), model.attribute(stays))


def test_last_row_with_same_stay_id_wins_and_keeps_earlier_confirmation(edge_model):
    row = {"stay_id": "s", "arrival": LOCAL_NOON} | get_position("categories")
    departure = LOCAL_NOON + timedelta(hours=1)
    versions = make_stays(row, row | {"confirmed_poi_id": "unseen"}, row | {"departure": departure})
    assert edge_model.attribute(versions).select("poi_id", "departure").rows() == [("unseen", departure)]


def test_nights_above_shop_are_not_shop_visits(edge_model):
    customer_row = {"user_id": "customer", "departure": LOCAL_NOON + timedelta(minutes=20)} | get_position("shop", 3)
    visits = edge_model.attribute(make_stays(customer_row, *make_night_rows(8, np.random.default_rng(0))))
    assert visits["poi_id"].to_list() == ["shop"] + [None] * 8


def test_hourly_fragments_of_day_at_home_above_shop_are_not_shop_visits(edge_model):
    rng = np.random.default_rng(1)
    arrivals = [LOCAL_NOON + timedelta(hours=hour - 5) for hour in range(13)]  # from the end of the last night
    fragments = make_rows_above_shop(arrivals, timedelta(minutes=58), rng)
    assert edge_model.attribute(make_stays(*make_night_rows(8, rng), *fragments))["poi_id"].to_list() == [None] * 21


def test_multi_day_stay_at_home_above_shop_is_not_shop_visit(edge_model):
    times = {"arrival": LOCAL_NOON + timedelta(hours=8), "departure": LOCAL_NOON + timedelta(days=3)}
    stays = make_stays(*make_night_rows(8, np.random.default_rng(1)), times | get_position("shop", 2))
    assert edge_model.attribute(stays)["poi_id"].to_list() == [None] * 9


def test_history_entirely_at_one_poi_is_attributed_to_that_poi(edge_model):
    stays = make_stays(*({"arrival": LOCAL_NOON - timedelta(days=day)} | get_position("shop") for day in range(300)))
    assert edge_model.attribute(stays)["poi_id"].unique().to_list() == ["shop"]


def test_hundreds_of_colocated_pois_share_probability_and_most_probable_ranks_first(edge_model):
    position = get_position("mall")
    stays = make_stays({"user_id": "a"} | position, {"confirmed_poi_id": "m299"} | position, position)
    new_user_visit, _, returning_user_visit = edge_model.attribute(stays, top_k=32).to_dicts()
    assert new_user_visit["candidates"][0]["poi_id"] == "anchor"
    assert max(get_candidate_probabilities(new_user_visit).values()) < 0.05
    first, second, *_ = returning_user_visit["candidates"]
    assert first["poi_id"] == "m299"
    assert first["probability"] > 2 * second["probability"]  # the ratio is 4.5 to 22, depending on the training seed


def test_large_venue_is_found_from_anywhere_inside_it(edge_model):
    stays = make_stays(get_position("airport", 400), get_position("airport", 0, 1400))
    visits = edge_model.attribute(stays).to_dicts()
    assert ["airport" in get_candidate_probabilities(visit) for visit in visits] == [True, True]
    long_stays = stays.with_columns(departure=pl.col("arrival") + timedelta(minutes=90))
    assert edge_model.attribute(long_stays)["poi_id"].to_list() == ["airport"] * 2


@pytest.mark.parametrize("radius_m", [150.0, 400.0, 1500.0])
@pytest.mark.parametrize("dwell", [None, timedelta(minutes=90)])
def test_first_stay_in_venue_larger_than_any_in_training_is_attributed_to_it(city, model, radius_m, dwell):
    venue = pl.DataFrame([{"poi_id": "venue", "radius_m": radius_m} | get_position("airport")])
    refreshed = poiformer.refresh(model, pois=pl.concat([city.pois, venue], how="diagonal"), device="cpu")
    stays = make_stays({"departure": dwell and LOCAL_NOON + dwell} | get_position("airport", 0.6 * radius_m))
    visits = refreshed.attribute(stays)
    assert visits["poi_id"].item() == "venue"
    assert visits["probability"].item() > 0.7


def test_poi_is_candidate_only_between_opening_and_closing_dates(edge_model):
    visits = edge_model.attribute(make_stays(*[get_position("dates")] * 3)).to_dicts()
    assert [list(get_candidate_probabilities(visit)) for visit in visits] == [["old"], [], ["new"]]


def test_unmatched_confirmation_is_logged_and_changes_no_visit(city, model, caplog):
    stays = city.unlabelled.head(400)
    mistyped_ids = pl.Series(["0", None, None, "p1 "] * 100)
    assert_equal_visits(model.attribute(stays.with_columns(confirmed_poi_id=mistyped_ids)), model.attribute(stays))
    assert "200 stays count as unconfirmed" in caplog.text
    assert "'0'" in caplog.text


def test_unmatched_confirmation_is_excluded_from_evaluation(city, model):
    most_visited_id = city.test["confirmed_poi_id"].drop_nulls().mode()[0]
    stays = city.test.with_columns(confirmed_poi_id=pl.col("confirmed_poi_id").replace(most_visited_id, "0"))
    unmatched_count = stays.filter(confirmed_poi_id="0").height
    assert unmatched_count > 0
    assert poiformer.evaluate(model, stays).accuracy.stays == city.test.height - unmatched_count


def test_stays_outside_catalogue_area_are_logged_by_attribute_and_refused_by_training(city, model, caplog):
    outside_stays = city.unlabelled.with_columns(pl.col("lat") + 0.3, pl.col("user_id") + "-away")
    model.attribute(city.unlabelled)
    assert not caplog.text
    model.attribute(pl.concat([city.unlabelled, outside_stays.head(1234)]))
    assert "1,234 stays lie outside the catalogue's area" in caplog.text
    mostly_outside_stays = pl.concat([city.unlabelled.head(50), outside_stays])
    with pytest.raises(poiformer.PoiformerError, match="outside the catalogue's area"):
        poiformer.train(city.pois, mostly_outside_stays, effort=0.01)
    with pytest.raises(poiformer.PoiformerError, match="outside the catalogue's area"):
        poiformer.refresh(model, stays=mostly_outside_stays)


def test_pois_with_no_unseen_or_many_categories_all_get_substantial_probability(edge_model):
    visit = edge_model.attribute(make_stays(get_position("categories"))).row(0, named=True)
    probabilities = get_candidate_probabilities(visit)
    assert len(probabilities) == 4
    assert probabilities["none"] == probabilities["unseen"]
    assert min(probabilities.values()) > 0.05


def test_stays_across_antimeridian_and_pole_find_their_poi(edge_model):
    stays = make_stays({"lat": -16.8, "lon": -179.99998}, {"lat": 89.99998, "lon": 180.0})
    visits = edge_model.attribute(stays.with_columns(pl.col("arrival") + timedelta(hours=8)))  # noon at those positions
    assert visits["poi_id"].to_list() == ["dateline", "pole"]
