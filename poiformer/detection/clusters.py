"""Running statistics of a cluster of fixes: its weighted centre, scatter and time range.

Each cluster parameter is a CLUSTER record. A cluster with a `count` of 0 is empty.
"""

from typing import Any

import numpy as np

from poiformer.geo.coordinates import Vector, add_scaled, compute_norm, subtract_vectors
from poiformer.utils.jit import inlined

CLUSTER = np.dtype(
    [
        ("count", "<i8"),
        ("first_ms", "<i8"),  # the time of the first fix
        ("last_ms", "<i8"),  # the time of the last fix
        ("arrival_ms", "<i8"),
        ("departure_ms", "<i8"),
        ("x_m", "<f8"),
        ("y_m", "<f8"),
        ("z_m", "<f8"),
        ("weight", "<f8"),
        ("squares_m2", "<f8"),  # the weighted sum of the fixes' squared distances from the centre
        ("accuracy_m", "<f8"),  # the weighted mean of the fixes' reported accuracies
    ]
)


@inlined
def merge_cluster(target: Any, source: Any) -> None:
    """Add the fixes of `source` to `target`, which keeps its `first_ms` and `arrival_ms`."""
    share = source["weight"] / (target["weight"] + source["weight"])
    delta_m = subtract_vectors(get_centre_m(source), get_centre_m(target))
    target["squares_m2"] += source["squares_m2"] + compute_norm(delta_m) ** 2 * target["weight"] * share
    target["x_m"], target["y_m"], target["z_m"] = add_scaled(get_centre_m(target), share, delta_m)
    target["accuracy_m"] += share * (source["accuracy_m"] - target["accuracy_m"])
    target["count"] += source["count"]
    target["weight"] += source["weight"]
    target["last_ms"] = target["departure_ms"] = max(target["last_ms"], source["last_ms"])


@inlined
def copy_cluster(target: Any, source: Any) -> None:
    target["count"] = source["count"]
    target["first_ms"] = source["first_ms"]
    target["last_ms"] = source["last_ms"]
    target["arrival_ms"] = source["arrival_ms"]
    target["departure_ms"] = source["departure_ms"]
    target["x_m"], target["y_m"], target["z_m"] = get_centre_m(source)
    target["weight"] = source["weight"]
    target["squares_m2"] = source["squares_m2"]
    target["accuracy_m"] = source["accuracy_m"]


@inlined
def get_centre_m(cluster: Any) -> Vector:
    return cluster["x_m"], cluster["y_m"], cluster["z_m"]


@inlined
def compute_cluster_distance_m(cluster: Any, other: Any) -> float:
    """Return the distance between two clusters' centres, or infinity if either is empty."""
    return compute_point_distance_m(cluster, get_centre_m(other)) if other["count"] else np.inf


@inlined
def compute_point_distance_m(cluster: Any, xyz_m: Vector) -> float:
    """Return the distance from the centre of `cluster` to `xyz_m`, or infinity if the cluster is empty."""
    return compute_norm(subtract_vectors(get_centre_m(cluster), xyz_m)) if cluster["count"] else np.inf
