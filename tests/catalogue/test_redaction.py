"""The selection of the POIs that --redact withholds."""

import logging
from pathlib import Path

import polars as pl
import pytest
import shapely

import poiformer
from poiformer.errors import PoiformerError
from tests.factories import make_box, make_poi_frame, make_polygon, write_osm_extract
from tests.redaction import build_model, find_withheld_ids

pytestmark = pytest.mark.xdist_group("redaction")
SENSITIVE = [
    *("Doctor's Office", "amenity=place_of_worship", "homeless_shelter", "Prison", "Elementary Schools", "education"),
    *("Military Base", "labor_union", "Gay Bar", "Offices of Physicians", "memory_care_facility"),
]
UNCLASSIFIED = [
    *("Zahnarzt", "iglesia", "escuela", "Gymnasium", "Cabinet", "больница", "病院", "مسجد", "Krankenhaus Cafeteria"),
    *("Schwulen Bar", "Recovery Center", "Women's Center", "Children's Home", "Building", "amenity=yes", "cat_17", "-"),
    *("shop=sanitätshaus", "cafe|Zahnarzt", "Family Center|cafe", ""),
]
NONSENSITIVE = [
    *("Coffee Shop", "Café", "credit_union", "Bar", "shop=bakery", "24 hour gym", "skin_care", "Home (private)"),
    *("home", "Full-Service Restaurants", "722511", "cafe|services_and_business", "college_university|education"),
]


def find_withheld_categories(categories, terms):
    """Create one POI for each entry of `categories`, and return the withheld entries. `|` separates categories."""
    pois = {f"={names}": {"at": (500 * index, 0), "categories": names} for index, names in enumerate(categories)}
    return {poi_id[1:] for poi_id in find_withheld_ids(make_poi_frame(**pois), terms)}


def build_poi(position, category, **fields):
    return {"at": position, "categories": category} | fields


def test_sensitive_list_publishes_only_nonsensitive_categories():
    assert find_withheld_categories(SENSITIVE + UNCLASSIFIED + NONSENSITIVE, "sensitive") == {*SENSITIVE, *UNCLASSIFIED}


@pytest.mark.parametrize(
    ("term", "withheld", "published"),
    [
        ("health", ["allergist", "midwife", "tui_na", "AIDS Resource", "cafe|urology", "iglesia"], ["church"]),
        ("health", ["621111", "6214", "446110", "456110.0", "NAICS 622110"], ["722511", "4451", "813110"]),
        ("health", ["Offices of Podiatrists", "shop=optician"], ["religion=sikh", "muslim_place_of_worship"]),
        ("religion", ["mission", "convents_and_monasteries", "Cemevi", "813110"], ["621111", "urology"]),
        ("schools", ["education|college_university", "cafe|place_of_learning"], ["library|education", "hospital"]),
        ("unions", ["813930", "8139"], ["813910", "3d_printing_service"]),
        ("doctor", ["allergist", "pediatric_oncology", ""], ["orthodontist"]),
        ("coffee_SHOP", ["Coffee Shop"], ["shop=bakery"]),
        ("Zahnarzt", ["Zahnarzt"], ["Bäckerei"]),
        ("c_3", ["c_3"], ["c_38", "7"]),
    ],
)
def test_term_withholds_only_matching_or_unclassified_categories(term, withheld, published):
    assert find_withheld_categories(withheld + published, term) == set(withheld)


@pytest.mark.parametrize(
    ("categories", "term", "message"),
    [
        (NONSENSITIVE, "cofee", "matches no category"),
        (["7", "8011", "Q86.10", "cat_17", "4bf58dd8d48988d196941735"], "health", "cannot judge coded categories"),
        ([""], "sensitive", "needs categories"),
    ],
)
def test_inapplicable_term_raises_error(categories, term, message):
    with pytest.raises(PoiformerError, match=message):
        find_withheld_categories(categories, term)


def test_pois_inside_withheld_footprint_are_withheld():
    courtyard = [(2980, -20), (3020, -20), (3020, 20), (2980, 20)]
    withheld = {
        "disc": build_poi((0, 0), "hospital", radius_m=80.0),
        "in_disc": build_poi((70, 0), "cafe"),
        "outline": build_poi(make_box(900, -50, 1100, 50), "hospital"),
        "with_other_parent": build_poi((1000, 0), "cafe", parent_id="chain"),
        "filling_building": build_poi(make_box(902, -48, 1098, 48), "office"),
        "larger_building": build_poi(make_box(890, -55, 1110, 55), "office"),
        "in_larger_building": build_poi((1107, 0), "cafe"),
        "remote_tenant": build_poi((1500, 0), "cafe", parent_id="in_disc"),
        "unclassified": build_poi(make_box(1900, -50, 2100, 50), "Krankenhaus"),
        "in_unclassified": build_poi((2000, 0), "cafe"),
        "ring": build_poi(make_polygon((2950, -50), (3050, -50), (3050, 50), (2950, 50), holes=[courtyard]), "prison"),
        "in_courtyard": build_poi((3000, 0), "cafe"),
        "two_wings": build_poi(
            shapely.MultiPolygon([make_box(3900, 0, 3950, 50), make_box(4050, 0, 4100, 50)]), "school"
        ),
        "in_second_wing": build_poi((4060, 10), "cafe"),
        "pharmacy": build_poi(make_box(4990, -10, 5010, 10), "pharmacy"),
    }
    published = {
        "beside_disc": build_poi((90, 0), "cafe"),
        "chain": build_poi((1300, 0), "office"),
        "overlapping_park": build_poi(make_box(2080, -50, 2400, 50), "park"),
        "between_wings": build_poi((4000, 25), "cafe"),
        "mall_around_pharmacy": build_poi(make_box(4900, -50, 5100, 50), "shopping mall"),
        "in_mall": build_poi((5050, 0), "cafe"),
    }
    assert find_withheld_ids(make_poi_frame(**withheld, **published), "sensitive") == set(withheld)


def test_withheld_disc_extends_across_antimeridian():
    rows = [("hospital", 179.9999, "hospital", 100), ("inside", -179.9998, "cafe", 0), ("outside", -179.99, "cafe", 0)]
    pois = pl.DataFrame(rows, ["poi_id", "lon", "categories", "radius_m"], orient="row").with_columns(lat=-16.8)
    assert find_withheld_ids(pois, "health") == {"hospital", "inside"}


def test_sensitive_osm_tags_and_enclosing_areas_withhold_pois(tmp_path):
    def build_square(east_m):
        return [(east_m - 40, -40), (east_m + 40, -40), (east_m + 40, 40), (east_m - 40, 40), (east_m - 40, -40)]

    nodes = {
        "primary": ((0, 0), {"amenity": "bar", "lgbtq": "primary"}),
        "legacy": ((200, 0), {"amenity": "pub", "gay:women": "yes"}),
        "audience": ((400, 0), {"amenity": "community_centre", "community_centre:for": "lgbtq"}),
        "in_hospital_building": ((1000, 0), {"amenity": "cafe"}),
        "in_military_area": ((2000, 0), {"shop": "kiosk"}),
        "hospital_node": ((2970, 0), {"amenity": "hospital"}),
        "beside_hospital_node": ((3030, 0), {"amenity": "cafe"}),
        "dentist": ((4000, 0), {"amenity": "dentist"}),
        "below_dentist": ((4005, 0), {"amenity": "cafe"}),
        "welcome": ((600, 0), {"amenity": "bar", "lgbtq": "welcome"}),
    }
    areas = {
        1000: {"building": "hospital"},
        2000: {"landuse": "military"},
        3000: {"building": "yes"},
        4000: {"building": "yes"},
    }
    extract = write_osm_extract(
        tmp_path,
        *(([position], tags) for position, tags in nodes.values()),
        *((build_square(east_m), tags) for east_m, tags in areas.items()),
    )
    names = {f"node/{number}": name for number, name in enumerate(nodes, 1)}
    withheld = {names[poi_id] for poi_id in find_withheld_ids(extract, "sensitive", list(names))}
    assert withheld == set(nodes) - {"below_dentist", "welcome"}


def test_api_and_cli_log_withheld_counts(run_cli, caplog, tmp_path):
    pois = make_poi_frame(
        hospital=build_poi((0, 0), "hospital", radius_m=50.0),
        canteen=build_poi((10, 0), "cafe"),
        foreign=build_poi((500, 0), "Zahnarzt"),
        blank=build_poi((1000, 0), None),
        cafe=build_poi((1500, 0), "cafe"),
    )
    expected = (
        "--redact withholds 4 of 5 POIs: 1 match, 2 cannot be judged (such as no category, 'Zahnarzt'), "
        "and 1 lie inside a withheld place"
    )
    stays = pois.select("lat", "lon", user_id="poi_id", arrival=1_715_000_000)
    with caplog.at_level(logging.WARNING, "poiformer"):
        build_model(pois, tmp_path / "model").attribute(stays, redact="health")
    assert expected in caplog.messages
    stays.write_csv(tmp_path / "stays.csv")
    result = run_cli(
        "attribute", "--model", "model", "--stays", "stays.csv", "--out", "visits.csv", "--redact", "health"
    )
    assert expected in result.stderr


@pytest.mark.parametrize("format_name", ["format-1", "format-5"])
def test_redaction_applies_to_earlier_model_formats(format_name):
    directory = Path(__file__).parents[1] / "fixtures" / format_name
    stored_model = poiformer.load(directory / "model", "cpu")
    unredacted = stored_model.attribute(directory / "stays.csv")
    category = unredacted["categories"].drop_nulls()[0][0]
    visits = stored_model.attribute(directory / "stays.csv", redact=["sensitive", category])
    assert visits["poi_id"].count() > 0
    assert category not in visits["categories"].explode()
