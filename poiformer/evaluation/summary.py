"""Formats an evaluation as table rows and sentences, for both the terminal and the HTML report."""

from poiformer.evaluation.evaluate import Evaluation
from poiformer.evaluation.metrics import Result

TABLE_HEADER = ("method", "top-1", "at POIs", "precision", "top-3", "top-5", "count error")


def format_table_rows(evaluation: Evaluation) -> list[tuple[str, ...]]:
    """Return a row of TABLE_HEADER's cells for each method, or no rows if no stay has a label."""
    return [_format_row(result) for result in evaluation.accuracy.results] if evaluation.accuracy else []


def format_notes(evaluation: Evaluation) -> list[str]:
    """Return the lines that follow the table."""
    lines = [
        f"{evaluation.stays:,} stays of {evaluation.users:,} users, model {evaluation.model_version}.",
        f"{evaluation.coverage:.1%} are attributed to a POI. The mean probability of a prediction is "
        f"{evaluation.confidence:.3f}, and {evaluation.agreement_with_nearest:.1%} agree with nearest POI.",
    ]
    delay_note = f"The final pass changed {evaluation.changed_by_delay:.1%} of the provisional predictions."
    accuracy = evaluation.accuracy
    if accuracy is None:
        no_labels_note = "No stay has a label, so accuracy is unknown: poiformer review draws a sample to label."
        return [*lines, delay_note, no_labels_note]

    gain = accuracy.delayed_gain
    calibration_note = f"Expected calibration error: {accuracy.calibration_error:.3f}."
    if accuracy.no_poi_f1 is not None:
        calibration_note += f" F1 of no catalogued place: {accuracy.no_poi_f1:.3f}."
    return [
        *lines,
        f"{delay_note} It changed top-1 by {gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f}).",
        calibration_note,
        "At POIs is top-1 over the stays whose label is a POI. Precision is top-1 over those predicted to be at one.",
        "Count error is the absolute error of visits per POI, summed and divided by all true visits. Counting each "
        f"candidate with its probability gives {accuracy.expected_count_error:.3f}.",
        f"Accuracy is over {accuracy.stays:,} labelled stays; brackets are 95% intervals, bootstrapped over users.",
    ]


def _format_row(result: Result) -> tuple[str, ...]:
    top_1 = f"{result.top_1.value:.3f} ({result.top_1.low:.3f}-{result.top_1.high:.3f})"
    values = (result.at_pois, result.precision, result.top_3.value, result.top_5.value, result.count_error)
    return (result.method, top_1, *("" if value is None else f"{value:.3f}" for value in values))
