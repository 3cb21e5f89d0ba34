import polars as pl
import pytest

from poiformer.catalogue.classes import classify_category_sets, find_poi_class, load_poi_classes
from poiformer.priors.default_priors import load_time_use

# Categories by expected class, from Overture, Foursquare, SafeGraph, NAICS, OpenStreetMap and free text.
EXAMPLES = {
    "cafe": ["coffee_shop", "Juice Bar", "Snack and Nonalcoholic Beverage Bars", "722515", "amenity=fast_food"],
    "restaurant": ["thai_restaurant", "Pizzeria", "Full-Service Restaurants", "722511", "dining hall"],
    "bar": ["sports_bar", "Hotel Bar", "Drinking Places (Alcoholic Beverages)", "722410", "amenity=pub"],
    "lodging": ["bed_and_breakfast", "Hotels (except Casino Hotels) and Motels", "721110", "tourism=hotel"],
    "home": ["Home (private)", "Apartment or Condo", "student residence", "home"],
    "store": ["home_goods_store", "Pharmacies and Drug Stores", "448140", "shop=shoes", "retail"],
    "grocery": ["Supermarkets and Other Grocery (except Convenience) Stores", "445110", "shop=supermarket"],
    "practice": [
        "dentist",
        "Doctor's Office",
        "Offices of Physicians (except Mental Health Specialists)",
        "healthcare=yes",
    ],
    "station": ["railway=station", "Metro Station", "airport_terminal"],
    "minor": ["amenity=parking", "historic=memorial"],
    "outdoors": ["leisure=park", "Dog Park"],
    None: ["17", "4bf58dd8d48988d196941735", "Building", ""],
}


@pytest.mark.parametrize("expected", EXAMPLES)
def test_category_maps_to_expected_class(expected):
    assert {name: find_poi_class(name) for name in EXAMPLES[expected]} == dict.fromkeys(EXAMPLES[expected], expected)


def test_category_set_takes_class_of_first_classified_category():
    category_sets = pl.Series([["Cemevi", "Spiritual Center", "Bar"], ["Cemevi"], []])
    assert classify_category_sets(category_sets).to_list() == ["worship", "unknown", "unknown"]


def test_purposes_of_each_class_are_defined_and_sum_to_one():
    totals = [load_time_use().encode_purposes(poi_class.purposes).sum() for poi_class in load_poi_classes().values()]
    assert len(totals) > 20
    assert totals == pytest.approx([1] * len(totals))


def test_no_phrase_belongs_to_two_classes():
    phrases = [
        phrase.strip()
        for poi_class in load_poi_classes().values()
        for phrase in f"{poi_class.phrases},{poi_class.fallback_phrases}".split(",")
        if phrase.strip()
    ]
    assert len(phrases) == len(set(phrases)) > 100
