"""Under --redact, neither a visit nor the user's other stays reveal a withheld place."""

import polars as pl
import pytest

import poiformer
from tests.redaction import CAFE_EAST_M, KIOSK_EAST_M, build_stays, build_workplace_model, simulate_clinic_worker

pytestmark = pytest.mark.xdist_group("redaction")


@pytest.fixture(scope="module")
def cafe_ids(city, model):
    """The ids of the POIs that `redact="cafe"` withholds: the cafes and their tenants."""
    confirmed_stays = city.pois.select("lat", "lon", user_id="poi_id", arrival=1_715_000_000, confirmed_poi_id="poi_id")
    return model.attribute(confirmed_stays, redact="cafe").filter(outcome="no_poi")["user_id"]


@pytest.fixture(scope="module")
def workplace_model():
    return build_workplace_model()


@pytest.mark.parametrize("status", ["provisional", "final"])
def test_stays_at_withheld_workplace_are_not_published_as_adjacent_kiosk(workplace_model, status):
    stays = simulate_clinic_worker()
    unredacted = workplace_model.attribute(stays, status=status)
    assert unredacted.filter(poi_id="kiosk", role="work").height >= 3
    visits = workplace_model.attribute(stays, status=status, redact="health")
    assert set(visits["poi_id"].drop_nulls()) == {"cafe"}
    assert visits.filter(poi_id="cafe").height == unredacted.filter(poi_id="cafe").height


def test_short_stays_at_kiosk_beside_withheld_place_are_published(workplace_model):
    stays = build_stays([(KIOSK_EAST_M + 5, 0, 24 * day, 0.15) for day in range(6)])
    assert workplace_model.attribute(stays, redact="health")["poi_id"].to_list() == ["kiosk"] * 6


def test_confirmed_visit_beside_withheld_workplace_has_no_role(workplace_model):
    stays = simulate_clinic_worker().with_columns(
        confirmed_poi_id=pl.when(pl.col("stay_id") == "work-20").then(pl.lit("kiosk"))
    )
    for terms, expected_role in (((), "work"), ("health", None)):
        visits = workplace_model.attribute(stays, redact=terms).filter(confirmed=True)
        assert visits.select("poi_id", "role").rows() == [("kiosk", expected_role)]


def test_stay_inside_withheld_outline_is_not_published_as_poi_outside(workplace_model):
    stays = build_stays([(2 * CAFE_EAST_M - 3, 0, 0, 0.4)])
    assert workplace_model.attribute(stays)["poi_id"].item() == "bakery"
    assert workplace_model.attribute(stays, redact="corrections")["poi_id"].item() is None


def test_explanation_of_withheld_stay_has_no_position(workplace_model):
    worker_stays = simulate_clinic_worker()
    stay_id = workplace_model.attribute(worker_stays).filter(poi_id="kiosk")["stay_id"][-1]
    confirmed_stays = build_stays([(CAFE_EAST_M, 0, 0, 0.4)]).with_columns(confirmed_poi_id=pl.lit("clinic"))
    for stays, explained_id in ((worker_stays, stay_id), (confirmed_stays, "0")):
        assert workplace_model.explain(stays, "worker", explained_id).outcomes[0].offset_m
        outcomes = workplace_model.explain(stays, "worker", explained_id, redact="health").outcomes
        assert [(outcome.poi_id, outcome.offset_m) for outcome in outcomes] == [(None, None)]


def test_redacted_visit_is_indistinguishable_from_visit_at_no_poi(city, model, cafe_ids):
    stays = city.test.with_columns(pl.when(pl.int_range(pl.len()) % 9 == 0).then("confirmed_poi_id"))
    stays = stays.drop("confirmed_no_poi")
    unredacted = model.attribute(stays)
    redacted = model.attribute(stays, redact="cafe")
    is_at_cafe = unredacted["poi_id"].is_in(cafe_ids.implode()).fill_null(False)
    assert (is_at_cafe & unredacted["confirmed"]).any()
    assert (unredacted["outcome"] == "no_poi").any()
    has_poi = redacted["outcome"] == "poi"
    assert redacted.filter(has_poi)["poi_id"].equals(unredacted.filter(has_poi)["poi_id"])
    assert has_poi.sum() > 0.9 * (~is_at_cafe & (unredacted["outcome"] == "poi")).sum()
    expected_fields = {
        "outcome": "no_poi",
        "poi_id": None,
        "poi_name": None,
        "categories": None,
        "probability": 1,
        "no_poi_probability": 1,
        "confirmed": False,
        "candidates": [],
        "parent_poi_id": None,
        "brand": None,
    }
    assert redacted.filter(is_at_cafe | ~has_poi).select(*expected_fields).unique().to_dicts() == [expected_fields]
    assert not redacted["candidates"].explode().struct["poi_id"].is_in(cafe_ids.implode()).any()


def test_probabilities_beside_redacted_poi_are_renormalized(city, model, cafe_ids):
    def sum_candidates(visits, poi_ids=None):
        probability = pl.element().struct["probability"]
        if poi_ids is not None:
            probability *= pl.element().struct["poi_id"].is_in(poi_ids.implode())
        return visits["candidates"].list.eval(probability).list.sum()

    def compute_unlisted_probability(visits):
        """Some probability always belongs to the POIs that are not candidates."""
        return 1 - sum_candidates(visits) - visits["no_poi_probability"]

    unredacted = model.attribute(city.unlabelled, top_k=32)
    redacted = model.attribute(city.unlabelled, top_k=32, redact="cafe")
    cafe_probability = sum_candidates(unredacted, cafe_ids)
    is_beside_cafe = (cafe_probability > 0.1) & (redacted["outcome"] == "poi")
    assert is_beside_cafe.sum() > 20
    expected = compute_unlisted_probability(unredacted) / (1 - cafe_probability)
    assert (compute_unlisted_probability(redacted) - expected).filter(is_beside_cafe).abs().max() < 0.001


def test_confirmed_poi_removed_from_catalogue_is_not_published(city, model, cafe_ids):
    refreshed = poiformer.refresh(model, pois=city.pois.filter(pl.col("poi_id") != cafe_ids[0]))
    stays = city.unlabelled.head(1).with_columns(confirmed_poi_id=pl.lit(cafe_ids[0]))
    visits = refreshed.attribute(stays, redact="cafe")
    assert visits.height == 1
    assert f'"{cafe_ids[0]}"' not in visits.write_ndjson()


def test_explanation_reveals_no_more_than_redacted_visit(run_cli, city, model, model_directory, cafe_ids, tmp_path):
    redacted = model.attribute(city.unlabelled, redact="cafe")
    unredacted = model.attribute(city.unlabelled).with_row_index()
    second_poi_id = pl.col("candidates").list.get(1, null_on_oob=True).struct["poi_id"]
    is_at_cafe = pl.col("poi_id").is_in(cafe_ids.implode())
    is_beside_cafe = (redacted["outcome"] == "poi") & second_poi_id.is_in(cafe_ids.implode())
    for condition in (is_at_cafe, is_beside_cafe):
        visit = redacted.row(unredacted.filter(condition)["index"][0], named=True)
        outcomes = model.explain(city.unlabelled, visit["user_id"], visit["stay_id"], redact="cafe").outcomes
        assert not any("cafe" in outcome.categories for outcome in outcomes)
        assert outcomes[0].poi_id == visit["poi_id"]
        assert outcomes[0].probability == pytest.approx(visit["probability"], abs=1e-4)

    city.unlabelled.write_parquet(tmp_path / "stays.parquet")
    user_id, stay_id = unredacted.filter(is_at_cafe).select("user_id", "stay_id").row(0)
    options = ("--model", model_directory, "--stays", "stays.parquet", "--redact", "cafe")
    output = run_cli("explain", *options, "--user-id", user_id, "--stay-id", stay_id).stdout
    assert "no catalogued place" in output
    assert "cafe" not in output.lower()
