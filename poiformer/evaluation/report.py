"""Renders an evaluation as a self-contained HTML page."""

import math
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from poiformer.evaluation.evaluate import FINAL_METHOD, Evaluation
from poiformer.evaluation.metrics import Bin
from poiformer.evaluation.summary import TABLE_HEADER, format_notes, format_table_rows
from poiformer.evaluation.visit_summary import MIN_VISITORS, VisitSummary
from poiformer.inference.explain import Explanation
from poiformer.utils.atomic_write import read_file_prefix

_TITLE = "<title>poiformer report</title>"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin: 2rem 0 .3rem; font-size: 1.15rem } p { margin: .3rem 0 }
table { border-collapse: collapse; margin: .8rem 0; font-variant-numeric: tabular-nums }
td, th { padding: .25rem .8rem; text-align: right; border-bottom: 1px solid #dde2ea }
td + td { white-space: nowrap }
td:first-child, th:first-child { text-align: left; padding-left: 0 } tr.main { font-weight: 600; background: #eef4fd }
.row { display: flex; flex-wrap: wrap; gap: 0 3rem } figure { margin: .8rem 0; width: 17rem; font-size: 13px }
.bar { width: 12rem } .bar div { height: 7px; margin: 2px 0; background: #2563c9 }
.bar div + div { background: #aab3c2 }
.warning { background: #fff4dc; border-left: 4px solid #c77700; padding: .5rem .8rem } small { color: #5a6577 }
.wide { overflow-x: auto }
.hours { fill: #2563c9; background: linear-gradient(90deg, #eef1f6 25%, #0000 0 75%, #eef1f6 0) }
svg text { font-size: 11px; fill: #1c2330 } .frame { fill: #f7f9fc; stroke: #dde2ea }
"""


def is_report(path: Path) -> bool:
    return _TITLE.encode() in read_file_prefix(path)


def render_report(
    evaluation: Evaluation, visit_summary: VisitSummary, examples: list[tuple[Explanation, str | None]]
) -> str:
    """Return the page. Each of `examples` has its true POI id: "" for no catalogued place, and None if unlabelled."""
    accuracy = evaluation.accuracy
    parts = ["<h1>Visit attribution report</h1>"]
    parts += [f'<p class="warning"><b>Warning:</b> {escape(warning.message)}' for warning in evaluation.warnings]
    if accuracy:
        rows = (
            _render_row(map(escape, cells), is_highlighted=cells[0] == FINAL_METHOD)
            for cells in format_table_rows(evaluation)
        )
        parts.append(f"<table><tr><th>{'<th>'.join(TABLE_HEADER)}{''.join(rows)}</table>")
    parts += [f"<p>{escape(line)}" for line in format_notes(evaluation)]
    if accuracy:
        parts += [
            f'<div class="row"><div><h2>Reliability</h2>{_render_reliability_diagram(accuracy.reliability)}</div>',
            f"<div><h2>By density</h2>{_render_bin_table('POIs within 50 m', accuracy.by_density)}</div></div>",
            f"<h2>By category</h2>{_render_bin_table('true category', accuracy.by_category)}",
        ]
    parts += [
        *_render_visit_summary(visit_summary),
        "<h2>Example stays</h2><p>The cross is the stay. Blue circles are its candidates, by probability; a green "
        "ring marks the true one. Grey dots are the user's other stays. North is up.",
        f'<div class="row">{"".join(_render_example(*example) for example in examples)}</div>',
    ]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{_TITLE}'
    return f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>\n' + "\n".join(parts)


def _render_row(cells: Iterable[str], is_highlighted: bool = False) -> str:
    """Return a table row. `cells` must be escaped already."""
    return ('<tr class="main">' if is_highlighted else "<tr>") + "".join(f"<td>{cell}</td>" for cell in cells)


def _render_visit_summary(summary: VisitSummary) -> list[str]:
    poi_rows = "".join(
        _render_row([f"{escape(row['name'])} <small>{escape(row['category'])}</small>", *_format_counts(row)])
        for row in summary.pois.to_dicts()
    )
    category_rows = "".join(
        _render_row([escape(row["category"]), *_format_counts(row), _render_hour_histogram(row["arrival_hours"])])
        for row in summary.categories.to_dicts()
    )
    headers = "<th>visits<th>visitors<th>median dwell"
    return [
        f"<h2>Top places</h2><p>By number of visitors, among the places with at least {MIN_VISITORS}. Are these the "
        "busy places that you know?",
        f'<div class="wide"><table><tr><th>place{headers}{poi_rows}</table></div>',
        "<h2>Hours and dwell by category</h2><p>Cafés should fill in the morning and bars in the evening.",
        f'<div class="wide"><table><tr><th>category{headers}<th>arrivals, 0 to 24 h{category_rows}</table></div>',
    ]


def _format_counts(row: dict[str, Any]) -> list[str]:
    dwell = "" if row["dwell_min"] is None else f"{row['dwell_min']:,.0f} min"
    return [f"{row['visits']:,}", f"{row['visitors']:,}", dwell]


def _render_hour_histogram(arrival_hours: list[int]) -> str:
    counts = np.bincount(arrival_hours, minlength=24)
    bars = "".join(
        f'<rect x="{8 * hour}" y="{24 - height:.1f}" width="7" height="{height:.1f}"/>'
        for hour, height in enumerate(24 * counts / counts.max())
    )
    label = f"Most arrive at {counts.argmax()} o'clock"
    return f'<svg class="hours" width="192" height="24" role="img" aria-label="{label}">{bars}</svg>'


def _render_bin_table(heading: str, bins: list[Bin]) -> str:
    """Return a table of the final pass's accuracy and the nearest POI's in each of `bins`, with bars."""
    rows = []
    for bin_ in bins:
        bars = "".join(f'<div style="width:{share:.1%}"></div>' for share in (bin_.accuracy, bin_.reference))
        cells = [
            escape(bin_.label),
            f"{bin_.stays:,}",
            f"{bin_.accuracy:.3f}",
            f"{bin_.reference:.3f}",
            f'<div class="bar">{bars}</div>',
        ]
        rows.append(_render_row(cells))
    return f"<table><tr><th>{heading}<th>stays<th>final<th>nearest<th>{''.join(rows)}</table>"


def _render_reliability_diagram(bins: list[Bin]) -> str:
    """Return an SVG plot of accuracy against predicted probability. A marker's size grows with its bin's stays."""
    max_stay_count = max(bin_.stays for bin_ in bins)
    points = [
        (40 + 240 * bin_.reference, 250 - 240 * bin_.accuracy, 2 + 6 * math.sqrt(bin_.stays / max_stay_count))
        for bin_ in bins
    ]
    polyline = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in points)
    markers = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="#2563c9"/>' for x, y, radius in points)
    ticks = "".join(
        f'<text x="{40 + 240 * tick}" y="264" text-anchor="middle">{tick}</text>'
        f'<text x="35" y="{254 - 240 * tick}" text-anchor="end">{tick}</text>'
        for tick in (0, 0.5, 1)
    )
    return (
        '<svg width="295" height="285" role="img" aria-label="Accuracy against predicted probability">'
        '<rect class="frame" x="40" y="10" width="240" height="240"/>'
        '<path d="M40 250 L280 10" stroke="#aab3c2" stroke-dasharray="4"/>'
        f'<polyline fill="none" stroke="#2563c9" points="{polyline}"/>{markers}{ticks}'
        '<text x="160" y="280" text-anchor="middle">predicted probability</text>'
        '<text transform="translate(11 130) rotate(-90)" text-anchor="middle">accuracy</text></svg>'
    )


def _render_example(explanation: Explanation, true_poi_id: str | None) -> str:
    """Return a map of 270 × 270 pixels centred on the stay, with its three most probable outcomes as the caption."""
    candidates = [
        (rank, outcome, outcome.offset_m) for rank, outcome in enumerate(explanation.outcomes, 1) if outcome.offset_m
    ]
    padded_offsets_m = [1.15 * abs(coordinate_m) for *_, offset_m in candidates for coordinate_m in offset_m]
    half_width_m = 10 * math.ceil(max([15, *padded_offsets_m]) / 10)

    def to_pixels(offset_m: tuple[float, float], shift_px: float = 0) -> tuple[float, float]:
        east_m, north_m = offset_m
        return 135 + 135 * east_m / half_width_m + shift_px, 135 - 135 * north_m / half_width_m - shift_px

    markers = []
    for offset_m in explanation.other_stays_m:
        if max(map(abs, offset_m)) < half_width_m:
            x, y = to_pixels(offset_m)
            markers.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="#8d97a8"/>')
    for rank, outcome, offset_m in candidates:
        radius = 3 + 13 * math.sqrt(outcome.probability)
        ring = ' stroke="#0d8a4a" stroke-width="3"' if outcome.poi_id == true_poi_id else ""
        x, y = to_pixels(offset_m)
        markers.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}" fill="#2563c988"{ring}/>')
        x, y = to_pixels(offset_m, 0.8 * radius)
        markers.append(f'<text x="{x:.1f}" y="{y:.1f}">{rank}</text>')

    caption_lines = []
    for rank, outcome in enumerate(explanation.outcomes[:3], 1):
        name = outcome.name or ", ".join(outcome.categories) or outcome.poi_id or "no catalogued place"
        check_mark = " ✓" if (outcome.poi_id or "") == true_poi_id else ""
        caption_lines.append(f"{rank}. {escape(name)} <b>{outcome.probability:.2f}</b>{check_mark}")
    return (
        '<figure><svg width="270" height="270" role="img" aria-label="A stay among its candidates">'
        f'<rect class="frame" width="270" height="270"/>{"".join(markers)}'
        '<path d="M129 129l12 12m0-12l-12 12" stroke="#c2261d" stroke-width="2.5"/>'
        f'<path d="M10 260h67.5" stroke="#1c2330"/><text x="10" y="255">{half_width_m // 2} m</text></svg>'
        f"<figcaption>{'<br>'.join(caption_lines)}</figcaption></figure>"
    )
