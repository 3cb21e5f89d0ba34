"""The terminal output of `poiformer demo`."""

import time

from poiformer.cli.display import print_line, print_table, stdout_console
from poiformer.schema.visits import Visit
from poiformer.utils.time_zones import load_zone

_MIN_LINE_INTERVAL_S = {"provisional": 0.7, "final": 1.5}  # by visit status


class DemoView:
    """Implements DemoListener."""

    def __init__(self) -> None:
        self._last_print_times = dict.fromkeys(_MIN_LINE_INTERVAL_S, 0.0)

    def on_step(self, description: str) -> None:
        print_line(description)

    def on_visit(self, visit: Visit, provisional: Visit | None, is_correct: bool) -> None:
        """Print a rate-limited sample of the provisional visits, and of the final visits that changed their POI."""
        is_unchanged = provisional is not None and provisional.poi_id == visit.poi_id
        if is_unchanged or time.monotonic() < self._last_print_times[visit.status] + _MIN_LINE_INTERVAL_S[visit.status]:
            return
        self._last_print_times[visit.status] = time.monotonic()
        line = (
            f"  {visit.user_id:<4} {_format_arrival(visit)} {_format_dwell(visit):>8}  {visit.status:<11}"
            f"  {_format_poi(visit):<21} {visit.probability:.2f}  {'right' if is_correct else 'wrong'}"
        )
        if provisional:
            line += f"  was {_format_poi(provisional)}"
        stdout_console.print(line, style="bold cyan" if provisional else None, soft_wrap=True)

    def on_result(self, stay_count: int, changed_count: int, accuracy_by_method: dict[str, float]) -> None:
        print_line(
            f"The worker found {stay_count:,} stays and gave each a final visit; "
            f"the delayed pass changed {changed_count}."
        )
        rows = [(method, f"{accuracy:.1%}") for method, accuracy in accuracy_by_method.items()]
        print_table(("method", "right"), rows)


def _format_arrival(visit: Visit) -> str:
    if visit.arrival and visit.timezone:
        return f"{visit.arrival.astimezone(load_zone(visit.timezone)):%a %H:%M}"
    return ""


def _format_dwell(visit: Visit) -> str:
    if visit.arrival and visit.departure:
        return f"{(visit.departure - visit.arrival).total_seconds() / 60:.0f} min"
    return "goes on"


def _format_poi(visit: Visit) -> str:
    return visit.poi_name or "no catalogued place"
