"""The review page, driven in Chromium."""

import json
import shutil

import polars as pl
import pytest
from playwright.sync_api import sync_playwright

import poiformer
from poiformer.errors import StayNotFoundError
from tests.factories import offset_to_lat_lon, write_osm_extract
from tests.redaction import CAFE_EAST_M, build_model, build_stays, build_workplace_model, simulate_clinic_worker

pytestmark = pytest.mark.xdist_group("chromium")
MARKUP_INJECTION = '</script><img src="missing.png" onerror="document.title=1"> & <b>'
DESKTOP_VIEWPORT = {"width": 1280, "height": 800}
PHONE_VIEWPORT = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page_path(tmp_path):
    return tmp_path / "review.html"


@pytest.fixture
def open_page(browser, page_path):
    """A function that opens `page_path`. Teardown fails on any network request, script error or console message."""
    errors = []

    def record_request(request):
        if not request.url.startswith(("file:", "blob:")):
            errors.append(request.url)

    def open_in_viewport(viewport=DESKTOP_VIEWPORT):
        page = browser.new_page(viewport=viewport)
        page.on("request", record_request)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(page_path.as_uri())
        return page

    yield open_in_viewport
    assert errors == []


def download_labels(page, directory, trigger_download):
    with page.expect_download() as download:
        trigger_download()
    download.value.save_as(directory / download.value.suggested_filename)
    return directory / "labels.jsonl"


def read_page_data(page_path):
    """Return the page's embedded JSON, with `stays` as a DataFrame."""
    data = json.loads(page_path.read_text().split('id="data">')[1].split("</script>")[0])
    return data | {"stays": pl.DataFrame(data["stays"], data["fields"], orient="row", infer_schema_length=None)}


def test_sample_labelled_by_keyboard_can_be_evaluated_and_trained_on(
    city, model, model_directory, open_page, page_path, run_cli, tmp_path
):
    city.unlabelled.write_parquet(tmp_path / "stays.parquet")
    result = run_cli(
        "review", "--model", model_directory, "--stays", "stays.parquet", "--out", page_path, "--sample", 30
    )
    assert result.returncode == 0, result.stderr
    data = read_page_data(page_path)
    assert len(data["items"]) == 30
    assert data["stays"]["user_id"].n_unique() > 15

    # Correct six predictions, remove the last correction, and confirm the next 15.
    page = open_page()
    for item in data["items"][:6]:
        page.keyboard.press("0" if data["stays"]["predicted_poi"][item["stayIndex"]] >= 0 else "1")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("u")
    page.keyboard.press("ArrowRight")
    for _ in range(15):
        page.keyboard.press("Enter")
    assert page.inner_text("#progress") == "15 confirmed, 5 corrected"
    labels_path = download_labels(page, tmp_path, lambda: page.keyboard.press("d"))

    labels_only = poiformer.evaluate(model, labels_path).accuracy
    with_all_stays = poiformer.evaluate(model, city.unlabelled, labels=labels_path).accuracy
    for accuracy in (labels_only, with_all_stays):
        [top_1] = [result.top_1 for result in accuracy.results if result.method == "final"]
        assert accuracy.stays == 20
        assert top_1.value == 0.75
        assert top_1.low < 0.6
        assert top_1.high > 0.85
    assert poiformer.train(city.pois, labels_path, effort=0.01, device="cpu").labels == "partial"


def test_stays_corrected_by_mouse_become_confirmed_visits_in_worker(
    city, model, open_page, page_path, service, run_cli, tmp_path
):
    model.review(city.unlabelled, page_path, user_id="u3")
    page = open_page()
    first_date = page.inner_text("#date")
    page.click("#next-day")
    assert page.inner_text("#date") != first_date
    page.locator("#timeline button").nth(2).click()
    assert "for: " in page.inner_text("#options")
    page.click("#other-pois summary")
    poi_name = page.locator("#nearby button > :nth-child(2)").first.inner_text()
    page.locator("#nearby button").first.click()
    page.locator("#map .badge").last.click()
    labels_path = download_labels(page, tmp_path, lambda: page.click("#download"))
    labels = pl.read_ndjson(labels_path, infer_schema_length=None).filter(history=False)
    assert labels.height == 2
    assert city.pois.filter(poi_id=labels["confirmed_poi_id"][0])["name"].item() == poi_name

    service.start_worker().wait_until_ready()
    result = run_cli("send", "--stays", labels_path, "--broker", service.address, "--stays-topic", service.topics.stays)
    assert result.returncode == 0, result.stderr
    service.wait_until_committed()
    final_visits = [visit for visit in service.wait_for_visits(4) if visit["status"] == "final"]
    expected = [(*row, True) for row in labels.select("stay_id", "confirmed_poi_id").rows()]
    assert [(visit["stay_id"], visit["poi_id"], visit["confirmed"]) for visit in final_visits] == expected


def test_review_of_unknown_user_raises_error(city, model, page_path):
    with pytest.raises(StayNotFoundError):
        model.review(city.unlabelled, page_path, user_id="unknown")


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_long_names_with_markup_render_as_text_within_viewport(city, model, open_page, page_path, viewport):
    renamed_model = poiformer.refresh(model, city.pois.with_columns(name=pl.lit(MARKUP_INJECTION + "w" * 200)))
    renamed_model.review(city.unlabelled.filter(user_id="u3").with_columns(user_id=pl.lit(MARKUP_INJECTION)), page_path)
    page = open_page(viewport)
    assert MARKUP_INJECTION in page.inner_text("#options")
    assert MARKUP_INJECTION in page.inner_text("#user")
    assert page.title() == "poiformer review"
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
    assert page.locator("#map").bounding_box()["width"] > 300


def test_redacted_page_omits_withheld_pois_and_positions(city, model, open_page, page_path):
    is_cafe = pl.col("categories").list.contains("cafe")
    cafe_visits = model.attribute(city.test).join(city.test, on=["user_id", "stay_id"]).filter(is_cafe)
    assert cafe_visits.height > 0
    model.review(city.test, page_path, user_id=cafe_visits["user_id"].mode().min(), redact=["cafe"])

    html = page_path.read_text()
    assert not [poi_id for poi_id in city.pois.filter(is_cafe)["poi_id"] if f'"{poi_id}"' in html]
    data = read_page_data(page_path)
    visible_stays = data["stays"].drop_nulls("lat")
    assert visible_stays.height > 0
    assert visible_stays.join(cafe_visits, on=["user_id", "stay_id"]).is_empty()
    no_poi_stays = data["stays"].filter(predicted_poi=-1)
    assert no_poi_stays["lat"].null_count() == no_poi_stays.height <= data["hiddenCount"]
    assert set(no_poi_stays["probability"]) == {1}
    assert "cannot be shown" in open_page().inner_text("#summary")


def test_redacted_page_and_labels_omit_stays_near_withheld_workplace(open_page, page_path, tmp_path):
    stays = simulate_clinic_worker()
    build_workplace_model().review(stays, page_path, user_id="worker", redact="health")
    page = open_page()
    page.keyboard.press("Enter")
    labels_path = download_labels(page, tmp_path, lambda: page.keyboard.press("d"))
    cafe_stay_ids = set(stays.filter(pl.col("stay_id").str.starts_with("cafe"))["stay_id"])
    assert set(pl.read_ndjson(labels_path, infer_schema_length=None)["stay_id"]) == cafe_stay_ids
    assert set(read_page_data(page_path)["stays"].drop_nulls("lat")["stay_id"]) == cafe_stay_ids
    assert "kiosk" not in page_path.read_text()


def test_redacted_page_contains_only_users_with_visible_item(city, model, page_path):
    model.review(city.unlabelled, page_path, sample=30, redact="sensitive")
    data = read_page_data(page_path)
    assert 5 < data["hiddenCount"] < 30
    assert set(data["stays"]["user_id"]) == {data["stays"]["user_id"][item["stayIndex"]] for item in data["items"]}


def test_redacted_page_omits_buildings_of_withheld_pois(page_path, tmp_path):
    def build_square(north_m, side_m):
        corners = [(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]
        return [(CAFE_EAST_M + side_m * east / 2, north_m + side_m * north / 2) for east, north in corners]

    extract = write_osm_extract(
        tmp_path,
        ([(CAFE_EAST_M, -70)], {"amenity": "dentist"}),
        (build_square(-70, 16), {"building": "yes"}),
        (build_square(0, 16), {"building": "yes", "amenity": "cafe"}),
        (build_square(80, 50), {"amenity": "hospital"}),
        (build_square(80, 16), {"building": "yes"}),
    )
    map_model = build_model(extract)
    stays = build_stays([(CAFE_EAST_M, 0, 0, 0.4)])
    for terms, expected_north_m in (((), [-70, 0, 80]), ("health", [0])):
        map_model.review(stays, page_path, redact=terms)
        latitudes = sorted(building["lat"] for building in read_page_data(page_path)["landCover"].values())
        expected_latitudes = [offset_to_lat_lon(CAFE_EAST_M, north_m)[0] for north_m in expected_north_m]
        assert latitudes == pytest.approx(expected_latitudes, abs=1e-5)
