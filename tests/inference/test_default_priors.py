"""Predictions of a model that was trained on a catalogue alone, and so relies on the default priors."""

import polars as pl
import pytest

import poiformer
from tests.factories import make_box, make_poi_frame, make_stay_at

pytestmark = pytest.mark.xdist_group("default priors")
# The position of each site, in metres east of the origin.
CAFE, SHOP, HOTEL, PARK, MALL, HOSPITAL, HOUSE, OFFICE = range(0, 40_000, 5000)


def make_poi(geometry, category, **fields):
    return {"at": geometry, "categories": [category], "name": category} | fields


@pytest.fixture(scope="module")
def prior_model(city):
    pois = make_poi_frame(
        cafe=make_poi((CAFE, 0), "cafe", brand="Beans"),
        shop=make_poi((SHOP, 0), "bookshop", opening_hours="Mo-Sa 09:00-19:00"),
        hotel=make_poi((HOTEL - 10, 0), "hotel"),
        restaurant=make_poi((HOTEL + 6, 0), "restaurant"),
        park=make_poi(make_box(PARK - 400, -15, PARK + 400, 15), "park"),
        **{f"lining{n}": make_poi((PARK + 20 * n - 400, 32 * (-1) ** n), "clothing store") for n in range(40)},
        mall=make_poi(make_box(MALL - 80, -50, MALL + 80, 50), "shopping mall"),
        **{f"tenant{n}": make_poi((MALL - 30, 0), "clothing store") for n in range(60)},
        anchor=make_poi((MALL + 60, 30), "supermarket"),
        hospital=make_poi(make_box(HOSPITAL - 80, -50, HOSPITAL + 80, 50), "hospital"),
        canteen=make_poi((HOSPITAL, 0), "cafe"),
        gallery=make_poi((HOUSE + 8, 0), "art gallery"),
        office=make_poi((OFFICE, 0), "office"),
    )
    return poiformer.train(pl.concat([city.pois, pois], how="diagonal_relaxed"), effort=0.3, device="cpu")


def attribute_stays(model, *stays, **options):
    rows = [
        (stay.user_id, stay.lat, stay.lon, stay.arrival_ms, stay.departure_ms, stay.confirmed_poi_id) for stay in stays
    ]
    columns = ["user_id", "lat", "lon", "arrival", "departure", "confirmed_poi_id"]
    return model.attribute(pl.DataFrame(rows, columns, orient="row"), **options)


def predict_fields(model, *stays, fields=("poi_id", "role"), **options):
    return attribute_stays(model, *stays, **options).select(fields).rows()


def make_night_stays(east_m, days):
    return [make_stay_at(east_m + day % 3, day % 2, 24 * day + 9, 11) for day in days]


def test_90_seconds_outside_cafe_is_passing_and_20_minutes_is_visit(prior_model):
    assert predict_fields(prior_model, make_stay_at(CAFE, 12, dwell_h=0.025)) == [(None, "passing")]
    long_stay = make_stay_at(CAFE, 12, dwell_h=0.33)
    assert predict_fields(prior_model, long_stay, fields=("poi_id", "brand", "role")) == [("cafe", "Beans", None)]


def test_stay_beside_shop_is_visit_only_during_opening_hours(prior_model):
    assert predict_fields(prior_model, make_stay_at(SHOP, 8, 15, 0.33)) == [(None, None)]  # at 03:00
    assert predict_fields(prior_model, make_stay_at(SHOP, 8, 99, 0.33)) == [("shop", None)]


def test_nights_at_hotel_are_hotel_visits_without_home_role(prior_model):
    assert predict_fields(prior_model, *make_night_stays(HOTEL, range(4))) == [("hotel", None)] * 4


def test_stay_in_long_narrow_park_lined_with_shops_is_park_visit(prior_model):
    assert predict_fields(prior_model, make_stay_at(PARK + 330, 4, 3, 0.75)) == [("park", None)]


def test_stay_in_mall_is_mall_visit_unless_one_tenant_is_probable(prior_model):
    visits = attribute_stays(prior_model, make_stay_at(MALL - 30, 3, 3, 1), make_stay_at(MALL + 60, 32, 30, 0.5))
    assert visits.select("poi_id", "parent_poi_id").rows() == [("mall", None), ("anchor", "mall")]
    assert visits["probability"][0] > 0.8
    assert visits["candidates"].list.eval(pl.element().struct["probability"]).list.sum().max() <= 1


def test_tenant_of_redacted_venue_is_redacted(prior_model):
    stay = make_stay_at(HOSPITAL, 0, dwell_h=0.3, confirmed_poi_id="canteen")
    fields = ("poi_id", "parent_poi_id")
    assert predict_fields(prior_model, stay, fields=fields) == [("canteen", "hospital")]
    assert predict_fields(prior_model, stay, fields=fields, redact="health") == [(None, None)]


@pytest.mark.parametrize("status", ["provisional", "final"])
def test_home_role_applies_from_first_night_but_not_to_one_night_elsewhere(prior_model, status):
    stays = make_night_stays(HOUSE, range(6)) + make_night_stays(HOUSE + 900, [6])
    assert predict_fields(prior_model, *stays, status=status) == [(None, "home")] * 6 + [(None, None)]


def test_new_address_gets_home_role_within_ten_days(prior_model):
    stays = make_night_stays(HOUSE, range(200)) + make_night_stays(HOUSE + 900, range(200, 210))
    assert predict_fields(prior_model, *stays)[-1] == (None, "home")


@pytest.mark.parametrize(("east_m", "expected_poi_id"), [(OFFICE, "office"), (OFFICE + 900, None)])
def test_work_role_applies_from_third_long_day(prior_model, east_m, expected_poi_id):
    day_stays = [make_stay_at(east_m, day, 24 * day - 3, 8) for day in range(4)]
    predictions = predict_fields(prior_model, *day_stays, *make_night_stays(HOUSE, range(4)), status="provisional")
    day_predictions = predictions[::2]
    assert [role for _, role in day_predictions] == [None, None, "work", "work"]
    assert day_predictions[-1][0] == expected_poi_id


def test_fragmented_and_multi_day_stays_at_home_all_get_home_role(prior_model):
    fragments = [make_stay_at(HOUSE + hour % 5 * 3, hour % 3 * 4, 24 * 3 - 4 + hour, 0.97) for hour in range(24)]
    multi_day_stay = make_stay_at(HOUSE + 4, 0, 24 * 4 - 4, 60)
    predictions = predict_fields(prior_model, *make_night_stays(HOUSE, range(3)), *fragments, multi_day_stay)
    assert predictions == [(None, "home")] * 28
