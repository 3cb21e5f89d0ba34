"""The record layouts of the detector's per-user state and of its output."""

import numpy as np

from poiformer.detection.clusters import CLUSTER

RECENT_LOCATION_COUNT = 32
# A stored track contains these bytes, so a change to a field's type or order needs a new version in state/tracks.py.
DETECTOR_STATE = np.dtype(
    [
        ("stay", CLUSTER),  # the open stay
        ("candidate", CLUSTER),  # the cluster that may become the next stay
        ("previous_candidate", CLUSTER),  # retained, since an outlier may have interrupted it
        ("fix", CLUSTER),  # the latest fix, as a cluster of one
        ("previous_fix", CLUSTER),
        ("interval_ms", "<i8"),  # the time between the stay's last fix and the fix before it
        ("outside_count", "<i8"),  # the number of fixes outside the cluster radius since the stay's last fix
        ("first_outside_ms", "<i8"),  # the time of the first of those
        ("lat_e7", "<i4"),  # the position of the latest fix
        ("lon_e7", "<i4"),
        ("position_changed_ms", "<i8"),  # when `lat_e7` or `lon_e7` last changed
        ("last_lat_e7", "<i4"),  # the position of the stay's last fix; a latitude of 0 means none
        ("last_lon_e7", "<i4"),
        ("stale_lat_e7", "<i4"),  # the same for the previous stay; a fix at this position is a cached copy
        ("stale_lon_e7", "<i4"),
        ("has_jitter", "<i8"),  # whether the phone's fixes differ while it is stationary
        ("jitter_m", "<f8"),
        ("jitter_sample_count", "<i8"),
        ("recent_lat_e7", "<i4", RECENT_LOCATION_COUNT),  # the locations of past stays, most recent first
        ("recent_lon_e7", "<i4", RECENT_LOCATION_COUNT),
    ]
)
DETECTED_STAY = np.dtype(
    [
        ("first_ms", "<i8"),  # the time of the first fix, from which the stay id derives; 0 if the row holds no stay
        ("arrival_ms", "<i8"),
        ("departure_ms", "<i8"),
        ("lat_e7", "<i8"),
        ("lon_e7", "<i8"),
        ("accuracy_m", "<i8"),
    ]
)
