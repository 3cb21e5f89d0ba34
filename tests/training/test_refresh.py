import numpy as np
import polars as pl
import pytest

import poiformer
from poiformer.priors.counts import VISITORS_COLUMN
from poiformer.simulation.city import simulate_stays
from tests.inference.comparison import assert_equal_visits


def add_two_cafes(city, model, quiet_lat):
    """Return `model` with the POIs "busy", at the position of `make_cafe_stays`, and "quiet"."""
    cafes = pl.DataFrame(
        {"poi_id": ["busy", "quiet"], "lat": [41.0, quiet_lat], "lon": -75.0, "categories": [["cafe"]] * 2}
    )
    return poiformer.refresh(model, pois=pl.concat([city.pois, cafes], how="diagonal"))


def make_cafe_stays(user_count):
    return pl.DataFrame({"user_id": range(user_count), "lat": 41.0, "lon": -75.0, "arrival": "2024-05-06T12:00:00Z"})


def get_candidate_probabilities(model, stay):
    return model.attribute(stay)["candidates"][0].struct["probability"]


def get_poi_offsets_m(city, model):
    artifact = model._artifact
    pois = artifact.catalogue.find_ids(city.pois["poi_id"].to_list())
    return artifact.priors.bias_m[artifact.priors.profile_row[pois]]


def test_reordered_catalogue_gives_same_visits(city, model):
    refreshed = poiformer.refresh(model, pois=city.pois.reverse())
    assert_equal_visits(refreshed.attribute(city.unlabelled), model.attribute(city.unlabelled), ["model_version"])


def test_labelled_stays_break_tie_between_new_pois(city, model):
    extended = add_two_cafes(city, model, quiet_lat=41.0)
    stays = make_cafe_stays(30)
    probabilities = get_candidate_probabilities(extended, stays.head(1))
    assert probabilities[0] == probabilities[1] > 0.3
    refreshed = poiformer.refresh(extended, stays=stays.with_columns(confirmed_poi_id=pl.lit("busy")))
    visit = refreshed.attribute(stays.head(1)).row(0, named=True)
    assert visit["poi_id"] == "busy"
    assert visit["probability"] > 0.85


def test_unlabelled_stays_are_counted_by_probability(city, model):
    extended = add_two_cafes(city, model, quiet_lat=41.0006)
    stays = make_cafe_stays(40)
    expected_visitors = 40 * extended.attribute(stays.head(1))["probability"].item()
    assert expected_visitors > 30
    refreshed = poiformer.refresh(extended, stays=stays)
    counts = refreshed._artifact.counts
    [busy] = refreshed._artifact.catalogue.find_ids(["busy"])
    assert counts.by_poi[counts.pois == busy, VISITORS_COLUMN].item() == pytest.approx(expected_visitors, abs=1)

    midpoint = stays.head(1).with_columns(lat=pl.lit(41.0003))
    assert refreshed.attribute(midpoint)["poi_id"].item() == "busy"
    assert (
        get_candidate_probabilities(refreshed, midpoint)[0] > get_candidate_probabilities(extended, midpoint)[0] + 0.25
    )


def test_unlabelled_stays_change_predictions_without_lowering_accuracy(city, model):
    stays = simulate_stays(city.pois, 240, 10, first_user=1000).drop("confirmed_poi_id", "confirmed_no_poi")
    refreshed = poiformer.refresh(model, stays=stays)
    old_poi_ids = model.attribute(city.unlabelled)["poi_id"]
    new_poi_ids = refreshed.attribute(city.unlabelled)["poi_id"]
    assert old_poi_ids.ne_missing(new_poi_ids).mean() > 0.01
    assert poiformer.evaluate(refreshed, city.test).top_1() > poiformer.evaluate(model, city.test).top_1() - 0.01


def test_catalogue_without_any_visited_id_is_rejected(city, model):
    with pytest.raises(poiformer.PoiformerError, match="visited POI ids: train a new model"):
        poiformer.refresh(model, pois=city.pois.with_columns(pl.col("poi_id") + "x"))


def test_cli_prints_counts_of_added_moved_and_removed_pois(city, model_directory, run_cli, tmp_path):
    added = city.pois.head(3).with_columns(pl.col("poi_id") + "-new")
    retained = city.pois.slice(7).with_columns(pl.col("lat") + 0.0005 * (pl.int_range(pl.len()) < 5))
    pl.concat([added, retained]).write_parquet(tmp_path / "pois.parquet")
    result = run_cli("refresh", "--model", model_directory, "--pois", "pois.parquet", "--out", "new")
    assert "3 POIs added, 5 moved and 7 removed" in result.stdout


@pytest.mark.parametrize("case", ["truncated", "busiest_removed", "lat_lon_swapped"])
def test_large_catalogue_loss_is_rejected_unless_allowed(city, model, tmp_path, case):
    visitor_counts = city.train.drop_nulls("confirmed_poi_id").group_by("confirmed_poi_id").n_unique()
    busiest_ids = visitor_counts.top_k(120, by="user_id")["confirmed_poi_id"].implode()
    pois = {
        "truncated": city.pois.head(80),
        "busiest_removed": city.pois.filter(~pl.col("poi_id").is_in(busiest_ids)),
        "lat_lon_swapped": city.pois.rename({"lat": "lon", "lon": "lat"}),
    }[case]
    with pytest.raises(poiformer.PoiformerError, match="--allow-loss"):
        poiformer.refresh(model, pois=pois, out=tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    assert f"{pois.height} POIs" in poiformer.refresh(model, pois=pois, allow_loss=True).describe()


def test_repeated_stays_are_skipped_in_any_order_and_format(city, model, tmp_path):
    first = poiformer.refresh(model, stays=city.test, out=tmp_path / "model")
    assert first.version != model.version
    pl.concat([city.train.head(999), city.test.reverse()]).write_csv(tmp_path / "repeated.csv")
    second = poiformer.refresh(tmp_path / "model", stays=tmp_path / "repeated.csv", out=tmp_path / "model")
    assert second.version == first.version
    assert second.changes == [f"0 stays added, and {999 + city.test.height:,} skipped that it had counted before."]


def test_moved_poi_loses_its_learned_offset(city, model):
    old_offsets_m = get_poi_offsets_m(city, model)
    poi = np.abs(old_offsets_m).sum(axis=1).argmax()
    moved_pois = city.pois.with_columns(pl.col("lat") + 0.0003 * (pl.int_range(pl.len()) == poi))
    new_offsets_m = get_poi_offsets_m(city, poiformer.refresh(model, pois=moved_pois))
    assert old_offsets_m[poi].any()
    assert not new_offsets_m[poi].any()
    np.testing.assert_array_equal(np.delete(new_offsets_m, poi, 0), np.delete(old_offsets_m, poi, 0))


def test_repeated_stays_without_label_or_departure_leave_counts_unchanged(city, model):
    refreshed = poiformer.refresh(model, stays=city.train.drop("confirmed_poi_id", "confirmed_no_poi", "departure"))
    assert refreshed.changes == [f"0 stays added, and {city.train.height:,} skipped that it had counted before."]
    np.testing.assert_array_equal(refreshed._artifact.counts.by_poi, model._artifact.counts.by_poi)


def test_labels_without_stays_are_rejected(city, model):
    with pytest.raises(poiformer.PoiformerError, match="--labels"):
        poiformer.refresh(model, pois=city.pois, labels=city.test)
    with pytest.raises(poiformer.PoiformerError, match="--labels"):
        poiformer.train(city.pois, labels=city.test)
