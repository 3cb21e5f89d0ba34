"""The activities of the synthetic city's users. They are independent of the time-use table of the default priors."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Activity:
    categories: tuple[str, ...]  # of the POIs that host the activity
    poi_share: float
    peak_hours: tuple[float, ...]  # local hours of the day
    dwell_h: float  # the median
    next_activity: str  # the activity that becomes more likely after this one
    favourite_probability: float  # that a stay is at one of the user's favourite POIs
    opening_hours: tuple[str, ...] = ()  # each POI that has opening hours gets one of these


ACTIVITIES = {
    "work": Activity(
        categories=("office", "studio", "law office"),
        poi_share=0.22,
        peak_hours=(8.5, 13.5),
        dwell_h=3.5,
        next_activity="meal",
        favourite_probability=0.97,
    ),
    "coffee": Activity(
        categories=("cafe", "bakery", "juice bar"),
        poi_share=0.12,
        peak_hours=(8, 15.5),
        dwell_h=0.3,
        next_activity="work",
        favourite_probability=0.7,
        opening_hours=("06:30-14:00", "07:00-19:00"),
    ),
    "meal": Activity(
        categories=("restaurant", "diner", "pizzeria", "noodle shop"),
        poi_share=0.22,
        peak_hours=(12.3, 19),
        dwell_h=0.9,
        next_activity="drinks",
        favourite_probability=0.45,
        opening_hours=("11:00-23:00", "Tu-Su 17:00-23:00", "Mo-Fr 11:00-15:30"),
    ),
    "drinks": Activity(
        categories=("bar", "pub", "music venue"),
        poi_share=0.09,
        peak_hours=(21,),
        dwell_h=1.6,
        next_activity="drinks",
        favourite_probability=0.5,
        opening_hours=("16:00-02:00", "We-Sa 19:00-03:00"),
    ),
    "shopping": Activity(
        categories=("grocery", "clothing store", "bookshop", "pharmacy"),
        poi_share=0.205,
        peak_hours=(11, 17.5),
        dwell_h=0.35,
        next_activity="shopping",
        favourite_probability=0.5,
        opening_hours=("08:00-22:00", "Mo-Sa 10:00-19:00"),
    ),
    "sport": Activity(
        categories=("gym", "yoga studio"),
        poi_share=0.04,
        peak_hours=(7, 18),
        dwell_h=1.1,
        next_activity="coffee",
        favourite_probability=0.95,
        opening_hours=("06:00-22:00",),
    ),
    "errand": Activity(
        categories=("bank", "hairdresser", "clinic", "church"),
        poi_share=0.09,
        peak_hours=(10.5, 15),
        dwell_h=0.6,
        next_activity="shopping",
        favourite_probability=0.6,
        opening_hours=("Mo-Sa 09:00-18:00",),
    ),
    "outing": Activity(
        categories=("park", "shopping mall"),
        poi_share=0.015,
        peak_hours=(15,),
        dwell_h=0.9,
        next_activity="meal",
        favourite_probability=0.7,
    ),
}
ACTIVITY_LIST = list(ACTIVITIES.values())
ACTIVITY_COUNT = len(ACTIVITIES)
WORK_INDEX = 0
