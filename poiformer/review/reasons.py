"""The text that the review page shows for the parts of an outcome's score."""

from poiformer.inference.explain import ExplainedOutcome

_MIN_MARGIN = 0.3  # in log odds
_MAX_REASON_COUNT = 3
_DESCRIPTIONS = {
    "distance": "where the stay lies",
    "visitors": "where its confirmed visitors were",
    "popularity": "popularity",
    "time": "the hour and the dwell",
    "history": "this person's other stays",
    "KDE": "how busy such places are around here",
    "sequence": "the stays before and after",
    "category": "the kind of place",
}


def list_reasons(outcome: ExplainedOutcome, outcomes: list[ExplainedOutcome]) -> list[tuple[str, float]]:
    """Return the description and the margin in log odds of the score parts that most affect `outcome`.

    A margin is relative to the best other entry of `outcomes`, and is positive if the part favours `outcome`.
    """
    reference = next((other for other in outcomes if other is not outcome), outcome)
    margins = {_DESCRIPTIONS[name]: round(score - reference.parts[name], 1) for name, score in outcome.parts.items()}
    reasons = [(description, margin) for description, margin in margins.items() if abs(margin) >= _MIN_MARGIN]
    return sorted(reasons, key=lambda reason: -abs(reason[1]))[:_MAX_REASON_COUNT]
