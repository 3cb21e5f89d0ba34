"""Rendering of the review page: one HTML file with its data, style and script inline."""

import base64
import hashlib
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import polars as pl

from poiformer.features.windows import Windows
from poiformer.inference.explain import Explanation, explain_targets
from poiformer.inference.visit_builder import VisitBuilder
from poiformer.review.map_layers import MapLayers
from poiformer.review.reasons import list_reasons
from poiformer.review.sampling import ReviewSelection
from poiformer.schema.polars_schemas import STAY_SCHEMA
from poiformer.schema.row_layout import LOOKAHEAD_STAYS
from poiformer.schema.visits import Role
from poiformer.utils.arrays import Ints, Structs
from poiformer.utils.atomic_write import read_file_prefix

_TITLE = "<title>poiformer review</title>"
_NO_POI = -1  # NO_POI in page.js


def is_review_page(path: Path) -> bool:
    return _TITLE.encode() in read_file_prefix(path)


def render_review_page(builder: VisitBuilder, selection: ReviewSelection, is_sample: bool, seed: int) -> str:
    """Return the HTML for `selection`. If `is_sample` is set, the stays are shuffled with `seed`."""
    script, style, body = (
        Path(__file__).with_name(f"page.{extension}").read_text("utf-8") for extension in ("js", "css", "html")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # With this policy the browser blocks every network request, and every script except this one.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; img-src data:"
    data = msgspec.json.encode(_build_page_data(builder, selection, is_sample, seed)).decode().replace("<", "\\u003c")
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{_TITLE}<link rel="icon" href="data:,">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style>{body}'
        f'<script type="application/json" id="data">{data}</script><script>{script}</script>'
    )


def _build_page_data(builder: VisitBuilder, selection: ReviewSelection, is_sample: bool, seed: int) -> dict[str, Any]:
    """Return the JSON data for page.js. `items` are the stays to review, and `stays` are those and their context."""
    trajectories = selection.trajectories
    layers = MapLayers(builder)
    rows = builder.predictor.assign_initial_pois(trajectories.to_rows())
    windows = Windows.from_user_rows(rows, trajectories.compute_user_indexes(), LOOKAHEAD_STAYS)
    targets = trajectories.stays["is_selected"].arg_true().to_numpy().astype(np.int64)
    context_indexes = windows.select(targets).get_covered_indices()
    stays = _predict_stays(builder, selection, windows, context_indexes)
    visible_targets = targets[stays["lat"].is_not_null().to_numpy()[context_indexes.searchsorted(targets)]]
    # The context of a hidden stay is never displayed, so the page must not contain it.
    included_indexes = windows.select(visible_targets).get_covered_indices()
    stays = stays[context_indexes.searchsorted(included_indexes)]
    predicted_pois = stays["predicted_poi"].to_numpy()
    for poi_index in np.unique(predicted_pois[predicted_pois >= 0]).tolist():
        layers.add_poi(poi_index)

    item_indexes = included_indexes.searchsorted(visible_targets)  # into `stays`
    if is_sample:  # shuffled, so that a partly reviewed page is also a random sample
        item_indexes = np.random.default_rng(seed).permutation(item_indexes)
    item_windows = windows.select(included_indexes[item_indexes])
    item_rows = item_windows.rows[item_windows.target]
    item_parts = zip(
        item_indexes.tolist(),
        explain_targets(builder, item_windows),
        layers.add_nearby_pois(item_rows),
        layers.add_nearby_land_cover(item_rows),
        strict=True,
    )
    items = [
        {
            "stayIndex": index,
            "options": _build_options(
                layers, builder, explanation, int(predicted_pois[index]), stays["probability"][index]
            ),
            "nearbyPois": nearby_pois,
            "landCover": land_cover,
        }
        for index, explanation, nearby_pois, land_cover in item_parts
    ]
    return {
        "modelVersion": builder.predictor.artifact.version,
        "isSample": is_sample,
        "eligibleCount": selection.eligible_count,
        "hiddenCount": len(targets) - len(item_indexes),
        "fields": stays.columns,
        "stays": stays.rows(),
        "items": items,
        "pois": layers.pois,
        "landCover": layers.land_cover,
    }


def _predict_stays(builder: VisitBuilder, selection: ReviewSelection, windows: Windows, indexes: Ints) -> pl.DataFrame:
    """Return the stays at `indexes` with their predictions. A stay that redaction hides has no position and no POI."""
    stays = selection.trajectories.stays[indexes]
    ranking, is_confirmed, _, is_revealing = builder.resolve_predictions(windows.select(indexes))
    pois, probabilities = ranking.get_predictions()
    roles = builder.role_classifier.classify_stays(ranking.routines, pois)
    is_hidden = np.zeros(len(indexes), bool)
    if builder.redactor:
        # A visit is redacted on the evidence of at most LOOKAHEAD_STAYS later stays. The page shows all of a user's
        # stays together, so it uses all of them.
        user_indexes = selection.trajectories.compute_user_indexes()[indexes]
        user_windows = _build_user_windows(windows.rows[indexes], user_indexes)
        # A stay at no POI is hidden too. Otherwise, a missing position would identify the withheld stays.
        is_hidden = (pois < 0) | is_revealing | builder.redactor.find_adjacent_stays(user_windows, is_revealing)
        # A confirmed POI that is not in the catalogue has no known category, so its id is removed.
        stays = stays.with_columns(pl.when(pl.Series(is_confirmed)).then("confirmed_poi_id"))
    private_columns = pl.col("lat", "lon", "accuracy_m", "confirmed_poi_id", "confirmed_no_poi")
    return (
        stays.select(*STAY_SCHEMA)
        .drop("history")
        .with_columns(
            pl.when(pl.Series(~is_hidden)).then(private_columns),
            utc_offset_min=windows.rows["utc_offset_min"][indexes].copy(),
            predicted_poi=np.where(is_hidden, _NO_POI, pois),
            probability=np.where(is_hidden, 1, probabilities).round(3),
            role=pl.Series([get_args(Role)[role] if role >= 0 else None for role in roles.tolist()], dtype=pl.String),
        )
    )


def _build_user_windows(rows: Structs, user_indexes: Ints) -> Windows:
    """Return for each of `rows` a window of all rows of its user."""
    starts = user_indexes.searchsorted(user_indexes)
    ends = user_indexes.searchsorted(user_indexes, "right")
    return Windows(rows, rows, starts, np.arange(len(rows)), ends)


def _build_options(
    layers: MapLayers, builder: VisitBuilder, explanation: Explanation, predicted_poi: int, probability: float
) -> list[dict[str, Any]]:
    """Return the outcomes that the page offers for one stay, and add their POIs to `layers`.

    `predicted_poi` comes first. It need not be the most probable outcome: it can be a parent venue or a confirmed POI.
    """
    outcomes = explanation.outcomes
    poi_indexes = builder.predictor.artifact.catalogue.find_ids([outcome.poi_id for outcome in outcomes]).tolist()
    options: dict[int, dict[str, Any]] = {}
    for poi_index, outcome in zip(poi_indexes, outcomes, strict=True):
        if not outcome.parts:
            continue
        if poi_index != _NO_POI:
            layers.add_poi(poi_index)
        options[poi_index] = {
            "poi": poi_index,
            "probability": round(outcome.probability, 3),
            "reasons": list_reasons(outcome, outcomes),
        }
    predicted_option = options.pop(predicted_poi, {"poi": predicted_poi, "reasons": []})
    return [predicted_option | {"probability": round(probability, 3)}, *options.values()]
