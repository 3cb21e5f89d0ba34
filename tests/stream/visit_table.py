"""The table of current visits that a consumer of the visits topic maintains."""


def select_current_visits(visits):
    """Return the highest revision of each (user_id, stay_id), unless it is withdrawn or an erasure voids it."""
    current = {}
    for visit in sorted(visits, key=lambda visit: visit["revision"]):
        if visit["status"] == "erased":
            current = {key: value for key, value in current.items() if key[0] != visit["user_id"]}
        else:
            current[visit["user_id"], visit["stay_id"]] = visit
    return {key: visit for key, visit in current.items() if visit["status"] != "deleted"}


def list_user_visits(visits, user_id):
    """Return the current visits of `user_id`, sorted by arrival."""
    current = (visit for key, visit in select_current_visits(visits).items() if key[0] == user_id)
    return sorted(current, key=lambda visit: visit["arrival"])
