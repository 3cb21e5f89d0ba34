"""Generates input for the fault tests: simulated stays and pings, mixed with every other type of record."""

import time
from collections import defaultdict
from datetime import datetime

from poiformer.simulation.pings import simulate_pings
from tests.kafka_harness import to_records

# The relative frequency of each type of record that may follow a stay. None means that no record follows.
_EXTRA_RECORD_WEIGHTS = {
    "correction": 10,
    "confirmed stay": 10,
    "confirmed at no POI": 2,
    "confirmed at unknown POI": 2,
    "withdrawal": 5,
    "retry": 10,
    "confirmation by id": 8,
    "confirmation before its stay": 4,
    "history version": 4,
    "new history stay": 3,
    "backfill": 4,
    "invalid": 5,
    None: 933,
}
_BACKFILL_STAY_COUNT = 30
_BACKFILL_INTERVAL_S = 97
_PROBE_USER_COUNT = 16  # enough to reach every partition
_UPLOAD_PERIOD_S = 7200
_UPLOAD_DELAYS_S = [0] * 8 + [3600, 86_400]


class RecordGenerator:
    """Produces the records of the frame `stays` in arrival order, without their labels, and random related records."""

    def __init__(self, stays, rng):
        self._unsent_stays = to_records(stays)[::-1]  # the next one is last
        self._rng = rng
        self._sent_stays_by_user = defaultdict(list)
        self._last_synthetic_id = 0
        self._poi_ids = stays["confirmed_poi_id"].drop_nulls().unique().sort().to_list()
        self._erased_user_arrivals_s = {}  # by user_id; each further stay of that user arrives after this time

    def generate_records(self, stay_count):
        """Return the next `stay_count` stays, some of them followed by records about an earlier or later stay."""
        records = []
        for _ in range(min(stay_count, len(self._unsent_stays))):
            stay = {name: value for name, value in self._unsent_stays.pop().items() if not name.startswith("confirmed")}
            user_id = stay["user_id"]
            if user_id in self._erased_user_arrivals_s:
                self._erased_user_arrivals_s[user_id] += 10
                stay |= {"arrival": self._erased_user_arrivals_s[user_id], "departure": None}
            self._sent_stays_by_user[user_id].append(stay)
            records.append(stay)
            [record_type] = self._rng.choices(list(_EXTRA_RECORD_WEIGHTS), list(_EXTRA_RECORD_WEIGHTS.values()))
            if record_type:
                records += self._generate_extra_records(user_id, record_type)
        return records

    def generate_probe_stays(self):
        """Return a new stay for each of several synthetic users, so that every partition receives input."""
        self._last_synthetic_id += 1
        template = next(iter(self._sent_stays_by_user.values()))[0]
        stay = template | {"stay_id": f"x{self._last_synthetic_id}", "arrival": 1_700_000_000 + self._last_synthetic_id}
        return [stay | {"user_id": f"probe{index}"} for index in range(_PROBE_USER_COUNT)]

    def generate_erasure(self):
        """Return the erasure of a random user, followed by a retry of that user's last three stays.

        The user's later stays arrive hours in the future, so that they follow the erasure even if its clock is wrong.
        """
        user_id = self._rng.choice(list(self._sent_stays_by_user))
        self._erased_user_arrivals_s.setdefault(user_id, int(time.time()) + 6 * 3600)
        return [{"user_id": user_id, "erase": True}, *self._sent_stays_by_user[user_id][-3:]]

    def _generate_extra_records(self, user_id, record_type):
        # The earlier stay is probably pending, probably in the buffer, or of any age.
        max_age_in_stays = self._rng.choice([3, 250, 10**6])
        stay = self._rng.choice(self._sent_stays_by_user[user_id][-max_age_in_stays:])
        if record_type == "backfill":
            return self._generate_backfill(stay)
        stay_key = {"user_id": user_id, "stay_id": stay["stay_id"]}
        confirmation = stay_key | {"confirmed_poi_id": self._rng.choice(self._poi_ids)}
        unsent_ids = (unsent["stay_id"] for unsent in reversed(self._unsent_stays) if unsent["user_id"] == user_id)
        records_by_type = {
            "confirmation by id": confirmation,
            "confirmation before its stay": confirmation | {"stay_id": next(unsent_ids, "never")},
            "history version": stay | {"lat": stay["lat"] + 2e-4, "history": True},
            "new history stay": stay | {"stay_id": f"{stay['stay_id']}-history", "history": True},
            "correction": stay | {"lat": stay["lat"] + 1e-4},
            "confirmed stay": stay | {"confirmed_poi_id": self._rng.choice(self._poi_ids)},
            "confirmed at no POI": stay | {"confirmed_no_poi": True},
            "confirmed at unknown POI": stay | {"confirmed_poi_id": 0},
            "withdrawal": stay_key | {"delete": True},
            "retry": stay,
            "invalid": self._rng.choice([b"{not json", stay | {"lat": 91}]),
        }
        return [records_by_type[record_type]]

    def _generate_backfill(self, stay):
        """Return new stays at the position of `stay`, which arrive around the same time as it."""
        arrival = stay["arrival"]
        start_s = datetime.fromisoformat(arrival).timestamp() if isinstance(arrival, str) else arrival - 5000
        self._last_synthetic_id += _BACKFILL_STAY_COUNT
        return [
            stay
            | {
                "stay_id": f"b{self._last_synthetic_id + index}",
                "arrival": start_s + index * _BACKFILL_INTERVAL_S,
                "departure": None,
            }
            for index in range(_BACKFILL_STAY_COUNT)
        ]


def generate_unordered_pings(stays, rng, interval_s=120):
    """Return ping records, in send order, of new users who follow the trajectories in `stays`.

    Some pings are out of order, duplicated or invalid, and some are uploaded in a batch up to a day late.
    """
    pings = simulate_pings(stays.sort("user_id", "arrival"), interval_s)
    pings = pings.with_columns(user_id=pings["user_id"] + "-phone", time=pings["time"].dt.epoch("s"))
    upload_delays_s = defaultdict(lambda: rng.choice(_UPLOAD_DELAYS_S))  # by user and upload period
    schedule = []  # (send time in seconds, ping)
    for ping in pings.iter_rows(named=True):
        send_time_s = ping["time"] + upload_delays_s[ping["user_id"], ping["time"] // _UPLOAD_PERIOD_S]
        reordering_delay_s = 400 if rng.random() < 0.02 else 0
        schedule.append((send_time_s + reordering_delay_s, ping))
        if rng.random() < 0.01:
            invalid_ping = ping | {"lat": 91, "accuracy_m": 5}
            schedule.append((send_time_s + 5000, rng.choice([ping, ping, invalid_ping])))
    return [ping for _, ping in sorted(schedule, key=lambda entry: entry[0])]


def split_records(records, chunk_count):
    """Split `records` into `chunk_count` consecutive chunks of nearly equal size."""
    return [
        records[index * len(records) // chunk_count : (index + 1) * len(records) // chunk_count]
        for index in range(chunk_count)
    ]
